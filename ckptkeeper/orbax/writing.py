"""The Keeper behind a manager, with the changes to the run that make our policy act as Orbax's options would."""

from typing import Any

from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.keeper import Keeper
from ckptkeeper.orbax import takeover
from ckptkeeper.orbax.policy import Retention
from ckptkeeper.orbax.steps import StepInfo, Steps
from ckptkeeper.run import layout
from ckptkeeper.run.step import Step
from ckptkeeper.triggers import lifetime


class ManagerKeeper(Keeper):
    """All processes call its methods. The primary makes the changes, and only while it holds the writer's lock."""

    def __init__(self, steps: Steps, retention: Retention, settings: dict[str, Any]) -> None:
        """Becomes the run's writer, clears stock Orbax's unfinished saves, and adopts the steps it would rotate."""
        lifetime.close_previous(steps.store.url)  # its save in flight must count as a step
        takeover.require_one_series(steps)
        settings = {**settings, "step_name": steps.step_name, "keep": retention.policy(steps.run.policy())}
        super().__init__(steps.store.url, **settings)
        self._steps, self._retention = steps, retention
        try:
            self._saver.newest = self._cluster.on_primary("take over", self._take_over)
        except BaseException:
            self.close()
            raise

    @property
    def cluster(self) -> Cluster:
        return self._cluster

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
