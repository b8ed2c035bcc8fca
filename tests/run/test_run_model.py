"""Any sequence of saves, crashes, restarts, pins, rewinds, damage and prunes, against a model of the run."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from crashing import Disk
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import assert_same, step_folders

import ckptkeeper as ck
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store

policies = st.tuples(st.integers(1, 3), st.sampled_from([None, 3]))
picks = st.integers(0, 1000)


@dataclass
class Saved:
    serial: int
    nan: bool
    pinned: bool = False
    harm: str | None = None

    @property
    def state(self):
        return {"w": np.array([self.serial, np.nan if self.nan else 0.0])}


class RunModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "disk" / "run"
        self.steps, self.aside, self.serial = {}, [], 0

    def teardown(self):
        if hasattr(self, "keeper"):
            self.keeper.close()
        shutil.rmtree(self.folder)

    def pick(self, index):
        return sorted(self.steps)[-1 - index % len(self.steps)]

    def survivors(self, policy):
        """The promise, written without the library."""
        last, every = policy
        readable = [number for number in sorted(self.steps) if self.steps[number].harm != "record"]
        wanted = readable[-last:] + [number for number in readable if every and number % every == 0]
        wanted += [number for number in readable if not self.steps[number].nan][-1:]
        return {n: one for n, one in self.steps.items() if n in wanted or one.pinned or n not in readable}

    def set_aside_after(self, number):
        self.aside += [(later, self.steps.pop(later).pinned) for later in list(self.steps) if later > number]

    @initialize(policy=policies)
    def open(self, policy):
        self.policy, self.keeper = policy, ck.Keeper(self.path, keep=ck.Keep(*policy))

    @rule(nan=st.sampled_from([False, False, True]), count=st.integers(1, 3))
    def save(self, nan, count):
        for _ in range(count):
            self.serial += 1
            number = max(self.steps, default=0) + 1
            self.steps[number] = Saved(self.serial, nan)
            self.keeper.save(number, self.steps[number].state)
            self.steps = self.survivors(self.policy)
        self.keeper.wait()

    @rule(moment=picks)
    def crash_in_a_save(self, moment):
        before, number = dict(self.steps), max(self.steps, default=0) + 1
        with Disk(self.path.parent, only_call=moment % 110).watching() as disk:
            self.save(nan=False, count=1)
        self.keeper.close()
        if disk.crashes:
            shutil.rmtree(self.path.parent)
            disk.crashes[moment % len(disk.crashes)].leave_in(self.path.parent)
        found = set(step_folders(self.path))
        assert found == before.keys() or self.steps.keys() <= found <= {*before, number}
        self.steps = {n: one for n, one in (before | self.steps).items() if n in found}
        self.reopen(None)

    @rule(policy=st.none() | policies)
    def reopen(self, policy):
        self.keeper, self.policy = ck.Keeper(self.path, keep=policy and ck.Keep(*policy)), policy or self.policy
        intact = [number for number, one in self.steps.items() if not one.harm]
        if self.steps and not intact:
            with pytest.raises(ck.DamagedCheckpoint):
                self.keeper.resume(Saved(0, False).state)
            return
        newest = max(intact, default=0)
        assert_same(self.keeper.resume(Saved(0, False).state), (self.steps.get(newest, Saved(0, False)).state, newest))
        self.set_aside_after(newest)
        assert not list(self.path.glob("*tmp*"))

    @precondition(lambda self: self.steps)
    @rule(index=picks, outside=st.booleans())
    def toggle_pin(self, index, outside):
        editor, saved = Run(open_store(self.path)) if outside else self.keeper, self.steps[self.pick(index)]
        (editor.unpin if saved.pinned else editor.pin)(self.pick(index))
        saved.pinned = not saved.pinned

    @precondition(lambda self: self.steps)
    @rule(index=picks)
    def rewind(self, index):
        number = self.pick(index)
        number = 0 if self.steps[number].harm == "record" else number
        self.keeper.rewind(number)
        self.set_aside_after(number)

    @precondition(lambda self: self.steps)
    @rule(index=picks, harm=st.sampled_from(["chunk", "record"]))
    def damage(self, index, harm):
        if not (saved := self.steps[self.pick(index)]).harm:
            saved.harm = harm
            os.truncate(
                self.path / str(self.pick(index)) / ("default/w/c.0" if harm == "chunk" else "ckptkeeper-step.json"), 5
            )

    @rule(policy=policies)
    def prune(self, policy):
        editor = Run(open_store(self.path))
        for leftover in editor.prune(ck.Keep(*policy))[1]:
            editor.delete(leftover)
        self.steps = self.survivors(policy)

    @invariant()
    def the_run_holds_what_the_model_does(self):
        run = Run(open_store(self.path))
        assert {step.step: step.pinned for step in run.listing().steps} == {n: s.pinned for n, s in self.steps.items()}
        assert sorted(one.step for one in run.aside()) == sorted(number for number, _ in self.aside)
        assert {number for number, pinned in self.aside if pinned} <= {a.step for a in run.aside() if not a.deletable}


def test_any_history_leaves_the_steps_that_were_promised(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    run_state_machine_as_test(RunModel, settings=settings(max_examples=20, stateful_step_count=20))
