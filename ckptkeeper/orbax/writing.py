"""The Keeper behind a manager, with the changes to the run that make our policy act as Orbax's options would."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptkeeper.errors import CheckpointError
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.keeper import Keeper
from ckptkeeper.orbax import takeover
from ckptkeeper.orbax.policy import SCORE, Retention
from ckptkeeper.orbax.steps import StepInfo, Steps
from ckptkeeper.run import layout, pruning
from ckptkeeper.run.aside import Aside
from ckptkeeper.run.completeness import CompletenessCheck
from ckptkeeper.run.step import Step
from ckptkeeper.run.writer import Writer
from ckptkeeper.triggers import lifetime
from ckptkeeper.triggers.holding import Hold

log = logging.getLogger("ckptkeeper")


class ManagerKeeper(Keeper):
    """All processes call its methods. The primary makes the changes, and only while it holds the writer's lock."""

    def __init__(self, steps: Steps, retention: Retention, settings: dict[str, Any], trash: str | None) -> None:
        """Becomes the run's writer, clears stock Orbax's unfinished saves, and adopts the steps it would rotate."""
        lifetime.close_previous(steps.store.url)  # its save in flight must count as a step
        takeover.require_one_series(steps)
        settings = {**settings, "step_name": steps.step_name, "keep": retention.policy(steps.run.policy())}
        self._steps, self._retention = steps, retention
        super().__init__(steps.store.url, **settings)
        self._run.trash = trash
        try:
            self._saver.newest = self._cluster.on_primary("take over", self._take_over)
        except BaseException:
            self.close()
            raise

    @property
    def cluster(self) -> Cluster:
        return self._cluster

    def close(self) -> None:
        """As in `Keeper`. Many trainers never close their manager, so a normal exit counts as the run's end too."""
        try:
            if lifetime.is_exiting:
                self.finish()
        finally:
            super().close()

    def finish(self) -> None:
        """If the run is ending normally, drops the step that stayed only in case the run was interrupted."""
        if self.closed or self._pid != os.getpid() or not self._saver.handle or not self._retention.may_drop_newest:
            return
        self.wait()
        if self._writer and not (self.preempted or self._saver.handle.failed or lifetime.is_failing()):
            try:
                self._drop_unwanted_newest(self._writer)
            except (CheckpointError, OSError) as error:  # every save has succeeded
                log.warning("The newest step of %s stays, though no rule wants it: %s", self.directory, error)

    def is_due_holding(self, step: int, hold: Hold) -> tuple[bool, bool]:
        """Like `is_due`, for a program that knows nothing of signals. Also returns whether this is the last save."""
        self._preemption.limit_hold(hold)
        due = self._poll(step)
        number = self._schedule.signal
        if number and self._preemption.postpones(step):
            return False, False
        if number:
            self._preemption.leave_to_caller(step, number)
        return due and step != self._saver.newest, bool(number)

    def stop_holding(self) -> None:
        """From now on the program itself asks for preemption."""
        self._preemption.limit_hold(None)

    def pass_signal_on(self) -> None:
        try:
            if not self.closed:
                self.wait()
        finally:
            self._steps.save_awaited()
            self._preemption.pass_on(self.close)

    @contextmanager
    def replacing(self, number: int) -> Iterator[None]:
        """Sets the newest step aside while it is saved again. It is then deleted, or put back if that has failed."""
        self.make_deletable(number)
        former = self._cluster.on_primary("replace", lambda: self._set_aside_former(number))
        self._saver.newest = None
        self._steps.forget()
        try:
            yield
        finally:
            if self._writer and not self.closed:
                self._settle_former(Aside(*former))
            self._steps.forget()

    def update_rule_pins(self, coming: StepInfo) -> None:
        """Call before each save, whose prune then sees the pins. Until then the newest step is safe without one."""
        self._cluster.on_primary("pins", lambda: self._update_rule_pins([coming]))
        self._steps.forget_pins()

    def make_deletable(self, number: int) -> None:
        """Adopts a step that the caller has asked to delete, and removes a rule's pin from it."""

        def change() -> None:
            for step in self._stored():
                if step.step == number:
                    self._remove_rule_pin(step)
                    self._run.adopt(folders=[step.folder])

        self._cluster.on_primary("make deletable", change)

    def set_aside_damaged(self) -> None:
        """Moves the steps that a restore fell back from out of the run, so that their numbers can be saved again."""
        self._cluster.on_primary("set aside", self._set_aside_damaged)

    def note_preemption(self, step: int, signal: int) -> None:
        """For a signal that the manager learnt of from JAX, and not from this Keeper."""
        self._preemption.leave_to_caller(step, signal)

    def _stored(self) -> list[Step]:
        return list(filter(self._steps.is_named, self._run.listing().steps))

    def _set_aside_former(self, number: int) -> Aside:
        assert self._writer
        steps, before = [step for step in self._stored() if step.step == number], self._run.aside()
        if not steps or steps[0].pinned:
            why = "is pinned. Unpin it first" if steps else "has just been removed. Save it again"
            raise CheckpointError(f"Step {number} of {self.directory} cannot be overwritten: it {why}.")
        self._writer.set_aside(steps, "overwrite")
        return next(aside for aside in self._run.aside() if aside not in before)

    def _settle_former(self, former: Aside) -> None:
        folder = self._steps.folder(former.step)
        try:
            self._saver.wait_for_commit()  # a Ctrl-C does not stop it
        finally:
            if any(step.step == former.step for step in self._stored()):
                self._run.delete_aside(former)
            else:
                with self._run.editing():
                    self._store.commits.move(former.folder, folder, layout.shadow(former.folder, layout.new_token()))
                self._run.reindex()

    def _drop_unwanted_newest(self, writer: Writer) -> None:
        self._update_rule_pins([])
        verdicts = self._run.plan(self._run.listing(), self._run.policy()).verdicts
        newest = [verdict.step for verdict in verdicts if verdict.reasons in (("newest",), ("newest", "last 1"))]
        # The steps that it gives way to. Without one, it stays.
        best = [v.step for v in verdicts if any(reason.startswith(f"best {SCORE}") for reason in v.reasons)]
        if not self._retention.ranks:
            best = [v.step for v in verdicts if v.action == "keep" and v.step not in newest][-1:]
        has_diverged = any("last before NaN" in verdict.reasons for verdict in verdicts)
        readers = pruning.Readers(self._store)
        if not newest or not best or has_diverged or readers.are_reading(newest[0]) or readers.are_awaiting(newest[0]):
            return
        check = CompletenessCheck(self._store)  # the run's own trusts the steps that this process wrote
        if all(step.resumable and not check.fault(step) for step in best):
            writer.delete(newest[0].step)
            self._steps.forget()

    def _take_over(self) -> int | None:
        """Returns the newest step."""
        self._set_aside_damaged()
        for folder in takeover.unfinished_saves(self._steps):
            self._run.fence()
            self._store.delete_tree(folder)
        if self._retention.rotates:
            self._adopt()
            self._update_rule_pins([])
        return max((step.step for step in self._stored()), default=None)

    def _adopt(self) -> None:
        intact = [step for step in self._stored() if not step.damage]
        # The caller's best_fn may raise, so it runs before any step becomes ours to delete.
        scores = {step.step: self._retention.outdated_scores(self._steps.describe(step)) for step in intact}
        self._run.adopt(folders=[step.folder for step in intact])
        for step in self._stored():
            if step.owned and scores.get(step.step):
                self._run.add_metrics(step.step, scores[step.step])

    def _set_aside_damaged(self) -> None:
        damaged = list(filter(self._steps.is_passed_over, self._stored())) if self._steps.passed_over else []
        if damaged and self._writer:
            self._writer.set_aside(damaged, "fallback")

    def _update_rule_pins(self, coming: list[StepInfo]) -> None:
        intact = [step for step in self._stored() if not step.damage]
        rule_by_step = self._retention.steps_to_pin([*map(self._steps.describe, intact), *coming])
        for step in intact:
            if step.step not in rule_by_step:
                self._remove_rule_pin(step)
            elif step.owned and not step.pinned:
                self._run.pin(step.step, layout.RULE_PIN + rule_by_step[step.step])

    def _remove_rule_pin(self, step: Step) -> None:
        """Leaves a pin that a person set."""
        if step.pinned and self._run.pin_note(step).startswith(layout.RULE_PIN):
            self._run.unpin(step.step)
