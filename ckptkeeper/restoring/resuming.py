"""Finding and restoring the newest intact step, in agreement with the job's other processes."""

import logging
from functools import partial
from typing import Any

from ckptkeeper.arrays.tracking import Tracker
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.restoring import targets
from ckptkeeper.restoring.loading import restore
from ckptkeeper.restoring.matching import Options
from ckptkeeper.restoring.targets import Target
from ckptkeeper.run.divergence import rewind_advice
from ckptkeeper.run.opening import StepChoice, read_step
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.run.writer import Writer
from ckptkeeper.storage import Store

log = logging.getLogger("ckptkeeper")


class Resumer:
    """Only the primary process has a `writer`."""

    def __init__(self, store: Store, writer: Writer | None, cluster: Cluster, preflight: Preflight) -> None:
        self._store, self._writer, self._cluster, self._preflight = store, writer, cluster, preflight
        self._run = writer.run if writer else Run(store)

    def resume(self, handed_over: list[Any], options: Options, tracker: Tracker) -> tuple[Any, int | None]:
        """Returns the newest intact step's state and number, or in an empty run the initial state and None.

        `init` is taken out of `handed_over`, so that no caller's frame keeps it alive during the restore.
        """
        init = handed_over.pop()
        is_function = targets.is_initializer(init)
        if not self._cluster.on_primary("any step", self._has_steps):
            return targets.placed(init() if is_function else init, options.shardings), None
        target = Target(targets.outline(init) if is_function else init, weak=True)
        del init
        read = partial(self._read, target, options)
        (state, tracked, problem), step, _ = read_step(self._run, None, read, fall_back=True, cluster=self._cluster)
        self._cluster.agree("tracked", partial(tracker.restore, tracked, problem))
        self._cluster.on_primary("settle", partial(self._settle, step))
        return state, step.step

    def restore(self, target: Any, step: StepChoice, subtree: str | None, options: Options) -> tuple[Any, int]:
        """Returns one step's state and number. Never falls back to another step."""

        def read(checkpoint: Checkpoint) -> Any:
            return restore(checkpoint, Target(target), options, self._preflight, self._cluster, subtree=subtree)

        found = read_step(self._run, step, read, cluster=self._cluster)
        return found.value, found.step.step

    def _has_steps(self) -> bool:
        """Also warns if the step that the run saved last is no longer there."""
        steps, manifest = self._run.listing().steps, self._run.manifest()
        last_saved = max(manifest.steps if manifest else (), default=-1)
        if last_saved > (steps[-1].step if steps else -1):
            log.warning("Step %d of %s has gone, and ckptkeeper did not delete it.", last_saved, self._store.url)
        return bool(steps)

    def _read(self, target: Target, options: Options, checkpoint: Checkpoint) -> tuple[Any, bytes | None, str | None]:
        state = restore(checkpoint, target, options, self._preflight, self._cluster, resuming=True)
        saved_by, running = checkpoint.tracked_processes(), self._cluster.processes
        if saved_by in (0, running):
            return state, checkpoint.read_tracked(self._cluster.process) if saved_by else None, None
        problem = (
            f"{checkpoint.path} has tracked objects for {saved_by} processes, but this job has {running}. "
            f"Resume with {saved_by}, or without track() to start the data afresh."
        )
        return state, None, problem

    def _settle(self, resumed: Step) -> None:
        assert self._writer
        steps = self._run.listing(fresh=False).steps
        if later := [step for step in steps if step.step > resumed.step]:
            self._writer.set_aside(later, "fallback")
            numbers = [step.step for step in later]
            log.warning("Fell back to step %d. The steps %s were set aside, not deleted.", resumed.step, numbers)
        if advice := rewind_advice(steps, resumed):
            log.warning("%s", advice)
        self._run.note("resume", step=resumed.step)
        log.info("Resumed %s from step %d.", self._store.url, resumed.step)
