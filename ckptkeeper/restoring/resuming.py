"""Resuming from the newest intact step, in agreement with the job's other processes."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ckptkeeper.arrays.tracking import SavedStates, Tracker, read_states
from ckptkeeper.errors import StateMismatch
from ckptkeeper.format.contents import Item
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.restoring import initial
from ckptkeeper.restoring.loading import note_own_writer, restore
from ckptkeeper.restoring.matching import Options
from ckptkeeper.restoring.request import Request
from ckptkeeper.restoring.targets import Target, is_initializer
from ckptkeeper.run.divergence import rewind_advice
from ckptkeeper.run.flax_files import readable_steps
from ckptkeeper.run.opening import StepChoice, read_step
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.run.writer import Writer
from ckptkeeper.storage import Store

log = logging.getLogger("ckptkeeper")


class Resumed(NamedTuple):
    state: Any
    step: Step | None = None
    """None in an empty run."""
    stored: Mapping[str, Item] = {}


class Resumer:
    """A Keeper's reads. Only the primary process has a `writer`."""

    def __init__(
        self, store: Store, writer: Writer | None, cluster: Cluster, preflight: Preflight, links: bool
    ) -> None:
        self._links = links
        self._store, self._writer, self._cluster, self._preflight = store, writer, cluster, preflight
        self._run = writer.run if writer else Run(store)
        if cluster.processes > 1:
            note_own_writer(self._run)
        self._unchecked: tuple[Target, Options] | None = None
        """What the last resume was given, until a save has been compared with it. It holds no array."""

    def resume(self, handed_over: list[Any], options: Options, tracker: Tracker) -> Resumed:
        """Restores the newest intact step, or in an empty run returns the initial state.

        `init` is taken out of `handed_over`, so that no caller's frame keeps it alive during the restore.
        """
        init = handed_over.pop()
        if self._cluster.on_primary("any step", self._has_steps):
            target = initial.target_of(init, keep_function=options.partial) if is_initializer(init) else Target(init)
            del init
            resumed = self._resume_newest(target, options, tracker)
        else:
            state = init() if is_initializer(init) else init
            target, resumed = Target(state), Resumed(initial.placed(state, options.shardings))
            tracker.forget_saved()
        target.release()
        self._unchecked = target, options
        return resumed

    def restore(self, target: Any, step: StepChoice, subtree: str | None, options: Options) -> tuple[Any, int]:
        """Returns one step's state and number. Never falls back to another step."""

        def read(checkpoint: Checkpoint) -> Any:
            return restore(checkpoint, Target(target), options, self._preflight, self._cluster, subtree=subtree)

        found = read_step(self._run, step, read, cluster=self._cluster)
        return found.value, found.step.step

    def check_first_save(self, items: Mapping[str, Item], step: int) -> None:
        """Warns if a restart of this script would refuse the saved `items`. Only the first call after a resume looks.

        It does not raise, because a step that needs a changed script is far better than no step.
        """
        unchecked, self._unchecked = self._unchecked, None
        if unchecked is None:
            return
        target, options = unchecked
        try:
            Request(f"Step {step}", items, target, replace(options, partial=False), resuming=True)
        except StateMismatch as mismatch:
            log.warning(
                "A restart will not resume %s as it is saved: the state is no longer like the one that resume was "
                "given. Give the initial state the leaves, shapes and dtypes that training gives it. %s",
                self._store.url,
                str(mismatch),
            )

    def _has_steps(self) -> bool:
        """Warns if the step that the run saved last has gone. Raises beside checkpoints that are not steps."""
        steps, manifest = readable_steps(self._run, fresh=False), self._run.manifest()
        last_saved = max(manifest.steps if manifest else (), default=-1)
        if last_saved > (steps[-1].step if steps else -1):
            log.warning("Step %d of %s has gone, and ckptkeeper did not delete it.", last_saved, self._store.url)
        if not steps and self._writer:
            self._writer.check_fresh_start()
        return bool(steps)

    def _resume_newest(self, target: Target, options: Options, tracker: Tracker) -> Resumed:
        """Damaged steps are set aside only once an intact one is restored."""
        cluster = self._cluster

        def read(checkpoint: Checkpoint) -> tuple[Any, SavedStates, Mapping[str, Item]]:
            tracked = read_states(checkpoint, cluster.process, cluster.processes)  # first, so the preflight sees them
            checkpoint.keep_copies_in = filling
            state = restore(checkpoint, target, options, self._preflight, cluster, resuming=True)
            return state, tracked, checkpoint.items

        # No later save writes the chunks that it links, so they are copied into scratch as they are read.
        scratch = self._preflight.scratch
        with scratch.topping_up() if scratch and self._links else nullcontext() as filling:
            found = read_step(self._run, None, read, fall_back=True, cluster=cluster)
        state, tracked, stored = found.value
        cluster.agree("tracked", partial(tracker.restore, tracked))
        cluster.on_primary("settle", partial(self._finish_resume, found.step))
        return Resumed(state, found.step, stored)

    def _finish_resume(self, resumed: Step) -> None:
        """Sets aside the steps that a fallback passed over, and records the resume."""
        assert self._writer
        steps = self._run.listing(fresh=False).steps
        later = [step for step in steps if step.step > resumed.step]
        if later:
            self._writer.set_aside(later, "fallback")
            numbers = [step.step for step in later]
            log.warning("Fell back to step %d. The steps %s were set aside, not deleted.", resumed.step, numbers)
        if advice := rewind_advice(steps, resumed):
            log.warning("%s", advice)
        self._run.note("resume", step=resumed.step)
        log.info("Resumed %s from step %d.", self._store.url, resumed.step)
