"""Any sequence of saves, crashes, restarts, pins, rewinds, watchers, damage and prunes, against a model of the run.

The model states the rules without the library: nothing good is deleted, a resume gives the state as it was saved, and
a save is refused only if it cannot fit. `MODEL_EXAMPLES` sets how many histories are tried.
"""

import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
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
from support import assert_same, files_below, flip_bit, step_folders

import ckptkeeper as ck
from ckptkeeper.cli.survey import Survey
from ckptkeeper.memory.projection import Projection
from ckptkeeper.run import facade
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.base import Space
from ckptkeeper.storage.local import LocalStore

WEIGHTS = 1000
STEP_BYTES = 4 * WEIGHTS
RANK = {"0": 0, "inf": 1, "nan": 2}

policies = st.tuples(st.integers(1, 3), st.sampled_from([None, 10]))
ages = st.integers(0, 3)
values = st.sampled_from(["0", "0", "0", "inf", "nan"])


@dataclass
class Saved:
    serial: int
    weights: str = "0"
    statistic: str = "0"
    jitted: bool = False
    """A jitted step has turned the NumPy and Python leaves into JAX arrays of another dtype."""
    pinned: bool = False
    harm: str | None = None
    """A flipped `bit` shows only to a reader, a `short` file to a prune too, and a broken `record` to any listing."""

    @property
    def state(self):
        weights = np.full(WEIGHTS, self.serial, np.float32)
        weights[-1] = float(self.weights)
        small = {"statistic": np.array([float(self.statistic)]), "total": self.serial}
        if self.jitted:
            small = {name: jnp.asarray(leaf, jnp.float32) for name, leaf in small.items()}
        return {"w": weights, "mask": np.full(2 * WEIGHTS, -np.inf, np.float32), **small}

    def has_turned(self, since, leaf):
        return RANK[getattr(self, leaf)] > RANK[getattr(since, leaf)]


class RunModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "disk" / "run"
        self.steps, self.aside, self.serial = {}, [], 0
        self.readers, self.strangers, self.room = {}, {}, None
        self.watcher, self.watched = None, None
        self.patches = ExitStack()
        # The disk is measured in steps, by their weights alone.
        self.patches.enter_context(mock.patch.object(LocalStore, "space", lambda store: self.space()))
        self.patches.enter_context(mock.patch.object(Projection, "disk_bytes", STEP_BYTES))

    def teardown(self):
        with self.patches:
            self.stop_reading()
            self.stop_watching()
            if hasattr(self, "keeper"):
                self.keeper.close()
        shutil.rmtree(self.folder)

    def space(self):
        used = len(list(self.path.glob("**/default/w/zarr.json")))
        return Space(None if self.room is None else max(0, self.room - used) * STEP_BYTES)

    def pick(self, index):
        return sorted(self.steps)[-1 - index % len(self.steps)]

    def set_aside_after(self, number, reason):
        self.aside += [(later, self.steps.pop(later), reason) for later in sorted(self.steps) if later > number]

    def must_stay(self, policy):
        """The rules' promise. A step that a prune can tell is damaged does not count for any rule."""
        last, every = policy
        whole = [n for n, saved in sorted(self.steps.items()) if saved.harm not in ("record", "short")]
        wanted = {*whole[-last:], *(n for n, saved in self.steps.items() if saved.pinned or saved.harm == "record")}
        if every:
            wanted |= {
                min(n for n in whole if n >= multiple) for multiple in range(every, max(whole, default=0) + 1, every)
            }
        if whole:
            newest = self.steps[whole[-1]]
            turned = [n for n in whole if newest.has_turned(self.steps[n], "weights")]
            best = min((RANK[self.steps[n].weights] for n in turned), default=0)
            wanted.update([n for n in turned if RANK[self.steps[n].weights] == best][-1:])
        return wanted

    def may_stay(self, number):
        """A half-copied step may stay, and so may one from before any leaf turned."""
        whole = [saved for _, saved in sorted(self.steps.items()) if saved.harm not in ("record", "short")]
        saved = self.steps[number]
        return saved.harm == "short" or any(whole[-1].has_turned(saved, leaf) for leaf in ("weights", "statistic"))

    def awaited(self):
        """The step that the watcher is at, the later ones, and those that were saved after a rewind."""
        if not self.watcher:
            return set()
        number, seen = self.watched
        return {n for n, saved in self.steps.items() if n >= number or (seen is not None and saved.serial > seen)}

    def check_prune(self, policy, *, readers_stay=True):
        """Compares the steps on disk with the promise, and forgets those that have gone."""
        found, wanted = set(step_folders(self.path)), self.must_stay(policy)
        being_read = (self.readers.keys() | self.awaited()) & self.steps.keys()
        assert wanted | (being_read if readers_stay else set()) <= found <= self.steps.keys()
        extra = found - wanted - being_read
        assert all(map(self.may_stay, extra)) and sum(self.steps[n].harm != "short" for n in extra) <= 2
        self.steps = {number: saved for number, saved in self.steps.items() if number in found}

    def save_one(self, gap, saved):
        number, was_full = max(self.steps, default=0) + gap, self.space().bytes == 0
        newest = max((one.serial for one in self.steps.values() if one.harm != "record"), default=0)
        replaced = [a for a in self.aside if a[2] == "fallback" and not a[1].pinned and a[1].serial < newest]
        try:
            self.keeper.save(number, saved.state)
        except ck.InsufficientDisk:
            self.keeper.wait()
            self.check_prune(self.policy)
            sound = [one for one in replaced if one[1].harm != "record"]
            spared = [n for n in self.steps.keys() - self.must_stay(self.policy) if not self.may_stay(n)]
            assert len(self.steps) + len(self.aside) - len(sound) - len(spared) >= self.room
            return
        self.keeper.wait()
        if was_full:
            left = [one.step for one in Run(open_store(self.path)).aside()]
            for one in list(self.aside):
                kept = [other for other in self.aside if other[0] == one[0]]
                if one in replaced and left.count(one[0]) < len(kept):
                    self.aside.remove(one)
            gone = self.steps.keys() - set(step_folders(self.path))
            needed = self.must_stay(self.policy)
            self.steps = {n: one for n, one in self.steps.items() if n not in gone - needed}
        self.steps[number] = saved
        self.check_prune(self.policy, readers_stay=not was_full)

    @initialize(policy=policies, tight=st.booleans())
    def open(self, policy, tight):
        self.policy, self.keeper = policy, ck.Keeper(self.path, keep=ck.Keep(*policy))
        self.room = policy[0] + 1 if tight else None
        self.save([(1,)] * policy[0])

    @rule(
        saves=st.lists(st.tuples(st.sampled_from([1, 3, 7, 12]), values, values, st.booleans()), min_size=1, max_size=3)
    )
    def save(self, saves):
        for gap, *facts in saves:
            self.serial += 1
            self.save_one(gap, Saved(self.serial, *facts))

    @precondition(lambda self: self.room is None)
    @rule(moment=st.integers(0, 1000))
    def crash_in_a_save(self, moment):
        self.stop_reading()
        self.stop_watching()
        before, number = dict(self.steps), max(self.steps, default=0) + 1
        with Disk(self.path.parent, only_call=moment % 160).watching() as disk:
            self.save([(1,)])
        self.keeper.close()
        if disk.crashes:
            shutil.rmtree(self.path.parent)
            disk.crashes[moment % len(disk.crashes)].leave_in(self.path.parent)
        found = set(step_folders(self.path))
        assert found == before.keys() or self.steps.keys() <= found <= {*before, number}
        self.steps = {n: one for n, one in (before | self.steps).items() if n in found}
        self.restart(None)

    @rule(policy=st.none() | policies)
    def restart(self, policy):
        self.keeper, self.policy = ck.Keeper(self.path, keep=policy and ck.Keep(*policy)), policy or self.policy
        room, self.room = self.room, None
        self.resume()
        self.room = room
        assert not list(self.path.glob("*tmp*"))

    def resume(self):
        initial, intact = Saved(0), [number for number, one in self.steps.items() if not one.harm]
        if self.steps and not intact:
            with pytest.raises(ck.DamagedCheckpoint):
                self.keeper.resume(initial.state)
            return
        if not self.steps and any(accepted is False for accepted in self.strangers.values()):
            with pytest.raises(ck.CheckpointError, match="may be a checkpoint"):
                self.keeper.resume(initial.state)
            return
        newest = max(intact, default=0)
        assert_same(self.keeper.resume(initial.state), (self.steps.get(newest, initial).state, newest))
        self.set_aside_after(newest, "fallback")

    @precondition(lambda self: self.steps)
    @rule(index=ages, outside=st.booleans())
    def toggle_pin(self, index, outside):
        editor, saved = Run(open_store(self.path)) if outside else self.keeper, self.steps[self.pick(index)]
        (editor.unpin if saved.pinned else editor.pin)(self.pick(index))
        saved.pinned = not saved.pinned

    @rule(index=ages | st.none())
    def rewind(self, index):
        number = 0 if index is None or not self.steps else self.pick(index)
        number = 0 if number and self.steps[number].harm == "record" else number
        self.keeper.rewind(number)
        self.set_aside_after(number, "rewind")
        if number == 0:
            self.strangers = {name: None if accepted is None else True for name, accepted in self.strangers.items()}

    @precondition(lambda self: self.steps)
    @rule(index=ages, harm=st.sampled_from(["bit", "short", "record"]))
    def damage(self, index, harm):
        saved, folder = self.steps[self.pick(index)], self.path / str(self.pick(index))
        if saved.harm:
            return
        saved.harm = harm
        if harm == "bit":
            flip_bit(folder / "default/w/c.0")
        else:
            os.truncate(folder / ("default/w/c.0" if harm == "short" else "ckptkeeper-step.json"), 5)
        if harm == "short":  # an interrupted copy is found by a process that did not write the step
            self.keeper = ck.Keeper(self.path)

    @rule(policy=policies)
    def prune(self, policy):
        editor = Run(open_store(self.path))
        for leftover in editor.prune(ck.Keep(*policy))[1]:
            editor.delete(leftover)
        self.check_prune(policy)

    @precondition(lambda self: self.steps)
    @rule(index=ages)
    def start_reading(self, index):
        number = self.pick(index)
        self.readers.setdefault(number, ExitStack()).enter_context(Run(open_store(self.path)).reading(number))

    @precondition(lambda self: self.readers)
    @rule()
    def stop_reading(self):
        while self.readers:
            self.readers.popitem()[1].close()

    @precondition(lambda self: self.steps and not any(saved.harm for saved in self.steps.values()))
    @rule()
    def watch_one_step(self):
        if self.watcher:
            number, seen = self.current
            unseen = [n for n, saved in self.steps.items() if n > number or saved.serial > seen]
            expected = min(unseen, default=None)
        else:
            self.watcher, expected, seen = facade.Run(self.path).watch(timeout=0), max(self.steps), None
        assert next(self.watcher, None) == expected
        if expected is None:
            self.stop_watching()
        else:
            self.watched = (expected if seen is None else number + 1, seen)
            self.current = (expected, self.steps[expected].serial)

    @precondition(lambda self: self.watcher)
    @rule()
    def stop_watching(self):
        if self.watcher:
            self.watcher.close()
        self.watcher = None

    @rule(spare=st.none() | st.integers(0, 2))
    def resize_the_disk(self, spare):
        self.room = None if spare is None else len(self.steps) + len(self.aside) + spare

    @rule(kind=st.sampled_from(["eval_{}/plot.png", "ema_{}/_METADATA", "checkpoint_{}"]), number=st.integers(0, 40))
    def add_a_stranger(self, kind, number):
        file = self.path / kind.format(number)
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"\x81\xa1w\x00")
        # None is harmless. Any other stops a fresh start until rewind(0) accepts it.
        self.strangers.setdefault(kind.format(number), None if kind.startswith("eval") else False)

    @precondition(lambda self: self.steps)
    @rule(truncate=st.booleans())
    def lose_the_manifest(self, truncate):
        manifest = self.path / "ckptkeeper.json"
        os.truncate(manifest, 9) if truncate else manifest.unlink()
        self.keeper = ck.Keeper(self.path, keep=ck.Keep(*self.policy))
        self.strangers = {name: accepted and False for name, accepted in self.strangers.items()}

    # Trouble often shows only in what follows it, which chance alone would seldom try.

    @precondition(lambda self: self.steps)
    @rule(index=ages, policy=policies)
    def prune_a_half_copied_run(self, index, policy):
        self.damage(index, "short")
        self.prune(policy)

    @precondition(lambda self: self.steps)
    @rule(trouble=st.sampled_from(["rewind", "reader", "fallback"]))
    def train_on_after(self, trouble):
        if trouble == "rewind":
            self.rewind(1)
        elif trouble == "reader":
            self.start_reading(-1)
        else:
            self.damage(0, "bit")
            self.restart(None)
        self.save([(1,)] * 2)

    @precondition(lambda self: self.steps and not any(saved.harm for saved in self.steps.values()))
    @rule(rewind=st.booleans())
    def train_ahead_of_a_watcher(self, rewind):
        self.watch_one_step()
        if rewind:
            self.rewind(1)
        self.save([(1,)] * 3)
        if self.steps:
            self.watch_one_step()

    @invariant()
    def the_run_holds_what_the_model_does(self):
        run = Run(open_store(self.path))
        steps = {step.step: step.pinned for step in run.listing().steps if step.folder.isdigit()}
        assert steps == {number: saved.pinned for number, saved in self.steps.items()}
        assert sorted(one.step for one in run.aside()) == sorted(number for number, _, _ in self.aside)
        pinned = {number for number, saved, _ in self.aside if saved.pinned}
        assert pinned <= {one.step for one in run.aside() if not one.deletable}
        assert self.strangers.keys() <= files_below(self.path).keys()

    @precondition(lambda self: self.steps)
    @invariant()
    def inspect_names_a_step_whose_files_are_there(self):
        whole = [number for number, saved in self.steps.items() if saved.harm in (None, "bit")]
        resume = Survey(Run(open_store(self.path))).resume
        assert (resume and resume.step) == max(whole, default=None)


def test_any_history_leaves_the_steps_that_were_promised(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    examples = int(os.environ.get("MODEL_EXAMPLES", 15))
    run_state_machine_as_test(RunModel, settings=settings(max_examples=examples, stateful_step_count=20))
