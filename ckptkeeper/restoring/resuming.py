"""Finding and restoring the newest intact step, in agreement with the job's other processes."""

import gc
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ckptkeeper.arrays.tracking import Tracker
from ckptkeeper.errors import DamagedCheckpoint, bulleted
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.restoring import targets
from ckptkeeper.restoring.loading import restore
from ckptkeeper.restoring.matching import Options
from ckptkeeper.restoring.targets import Target
from ckptkeeper.run.opening import StepChoice, choose, open_step
from ckptkeeper.run.retention import Step, last_good
from ckptkeeper.run.run import Run
from ckptkeeper.run.writer import Writer
from ckptkeeper.storage import Store

log = logging.getLogger("ckptkeeper")


class Resumer:
    """Only the primary process has a `writer`."""

    def __init__(self, store: Store, writer: Writer | None, cluster: Cluster, preflight: Preflight) -> None:
        self._store, self._writer, self._cluster, self._preflight = store, writer, cluster, preflight

    def resume(self, handed_over: list[Any], options: Options, tracker: Tracker) -> tuple[Any, int | None]:
        """Returns the newest intact step's state and number, or in an empty run the initial state and None.

        `init` is taken out of `handed_over`, so that no caller's frame keeps it alive during the restore.
        """
        init = handed_over.pop()
        is_function = targets.is_initializer(init)
        newest = self.candidate()
        if newest is None:
            return targets.placed(init() if is_function else init, options.shardings), None
        target = Target(targets.outline(init) if is_function else init, weak=True)
        del init
        return self._resume_from(newest, target, options, tracker)

    def restore(self, target: Any, step: StepChoice, subtree: str | None, options: Options) -> tuple[Any, int]:
        """Returns one step's state and number. Never falls back to another step."""
        run = self._run if self._writer else Run(self._store)
        chosen = msgspec.convert(self._cluster.on_primary("choose", lambda: choose(run, step)), Step)

        def read() -> Any:
            checkpoint = open_step(self._store, chosen.folder)
            return restore(checkpoint, Target(target), options, self._preflight, self._cluster, subtree=subtree)

        with run.reading(chosen.step if self._writer else None):
            return self.together(read), chosen.step

    def candidate(self, below: int | None = None) -> Step | None:
        """The newest step that is whole or might be, as the primary sees it."""

        def find() -> Step | None:
            steps = self._run.listing().steps
            found = [step for step in steps if not step.thinned and (below is None or step.step < below)]
            if below is None:
                self._warn_of_vanished(steps)
            if steps and not found and below is None:
                raise DamagedCheckpoint(
                    f"{self._store.url} has only thinned steps, which cannot be resumed. Nothing was changed. "
                    "Load their items with ckptkeeper.load, and train in another folder."
                )
            return found[-1] if found else None

        return msgspec.convert(self._cluster.on_primary("candidate", find), Step | None)

    def _resume_from(self, step: Step | None, target: Target, options: Options, tracker: Tracker) -> tuple[Any, int]:
        """Tries `step`, then older ones. Damaged steps are set aside only once an intact one is restored."""
        damage: list[str] = []
        oldest = None
        while step:
            try:
                state, tracked, problem = self.together(partial(self._read, step, target, options))
            except DamagedCheckpoint as error:
                log.error("Step %d of %s is damaged: %s", step.step, self._store.url, str(error))
                damage.append(f"step {step.step}: {error}")
            else:
                self._cluster.agree("tracked", partial(tracker.restore, tracked, problem))
                self._cluster.on_primary("settle", partial(self._settle, step))
                return state, step.step
            gc.collect()  # the error's traceback is a cycle that holds the half-restored state
            oldest, step = step, self.candidate(below=step.step)
        restart = "call rewind(0)"
        if oldest and oldest.step == 0:  # which a rewind to 0 keeps
            restart = f"move {self._store.path(oldest.folder)} away and {restart}"
        advice = f"Nothing was changed. Copy in a good step, or to start from scratch {restart} or use another folder."
        raise DamagedCheckpoint(bulleted(f"No step of {self._store.url} is intact:", damage, advice))

    def together(self, read: Callable[[], Any]) -> Any:
        """Runs `read`. If it fails on any process, it fails on all."""
        results = []
        self._cluster.agree("restore", lambda: results.append(read()))
        return results.pop()

    @property
    def _run(self) -> Run:
        assert self._writer
        return self._writer.run

    def _warn_of_vanished(self, steps: list[Step]) -> None:
        manifest, newest = self._run.manifest(), steps[-1].step if steps else -1
        if gone := [number for number in (manifest.steps if manifest else ()) if number > newest]:
            log.warning("Step %d of %s has gone, and ckptkeeper did not delete it.", max(gone), self._store.url)

    def _read(self, step: Step, target: Target, options: Options) -> tuple[Any, bytes | None, str | None]:
        if step.damage:
            raise DamagedCheckpoint(step.damage)
        with Run(self._store).reading(step.step if self._writer else None):
            checkpoint = open_step(self._store, step.folder)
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
        good = last_good([step for step in steps if step.step <= resumed.step])
        if good and resumed.nan_leaves and good.step != resumed.step:
            log.warning(
                "Step %d holds NaN in %d leaves. To go back to the last good state, call rewind(%d) before resume.",
                resumed.step,
                resumed.nan_leaves,
                good.step,
            )
        self._run.note("resume", step=resumed.step)
        log.info("Resumed %s from step %d.", self._store.url, resumed.step)
