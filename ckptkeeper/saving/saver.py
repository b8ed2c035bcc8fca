"""Running a run's saves one at a time, in step with the job's other processes, and never losing an error."""

import json
import logging
import math
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import msgspec

from ckptkeeper.arrays.tracking import TrackedState, Tracker
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import InsufficientMemory
from ckptkeeper.format.contents import Item
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.processes import own_memory
from ckptkeeper.memory.projection import LARGEST_CHUNK, Projection
from ckptkeeper.run.metrics import check_metrics, flatten_metrics
from ckptkeeper.run.step import Step
from ckptkeeper.run.writer import Draft, Writer
from ckptkeeper.saving import uniformity
from ckptkeeper.saving.assembly import Part
from ckptkeeper.saving.budgeting import Budgeter
from ckptkeeper.saving.commit import Description, OrbaxMetadata, commit
from ckptkeeper.saving.cutting import cut_state
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.links import LinkAdvice, Links
from ckptkeeper.saving.pipeline import Share, write_items
from ckptkeeper.saving.reports import SaveHandle, SaveReport
from ckptkeeper.storage import Store
from ckptkeeper.storage.scratch import Filling, Scratch

log = logging.getLogger("ckptkeeper")


class _Request(NamedTuple):
    """A save that has passed its checks. Nothing is written yet."""

    state: FlatState
    for_orbax: OrbaxMetadata
    read_metrics: Callable[[], dict[str, float | None]]
    tracked: TrackedState | None
    projection: Projection
    memory_before: int
    is_urgent: bool


class Saver:
    """Only the primary process has a `writer`."""

    def __init__(
        self,
        store: Store,
        writer: Writer | None,
        cluster: Cluster,
        budgeter: Budgeter,
        scratch: Scratch | None,
        tracker: Tracker,
        settings: Settings,
        after_save: Callable[[SaveReport, Mapping[str, Item]], None],
        save_soon: Callable[[], None],
        is_preempted: Callable[[], bool],
    ) -> None:
        self._store, self._writer, self._cluster, self._budgeter = store, writer, cluster, budgeter
        self._tracker, self._after_save, self._save_soon = tracker, after_save, save_soon
        self._scratch, self._is_preempted = scratch, is_preempted
        self._links = Links(store) if settings.link_unchanged else None
        self._link_advice = None if settings.link_unchanged or not cluster.is_primary else LinkAdvice(store)
        self._job: Job | None = None
        self._skipped_metrics: set[str] = set()
        self.handle: SaveHandle | None = None
        """The latest save's."""
        self.finished_at = -math.inf
        self.newest: int | None = None
        """The step that was last saved or resumed, or is in flight."""

    @property
    def holds_memory(self) -> bool:
        return bool(self.handle and not self.handle.done()) or self._budgeter.preparer.holds_memory

    def save(self, step: int, state: Any, metrics: Mapping[str, Any], for_orbax: OrbaxMetadata) -> SaveHandle:
        """Returns once the save no longer needs `state`. After a preemption, it is tried however short memory is."""
        called = time.monotonic()
        if self._job:
            self._job.holds_up_next_save = True
        self.wait_for_commit()
        waited, handle = time.monotonic() - called, SaveHandle(step)
        job = Job(handle.waiting_threads, self._is_preempted)
        request: _Request

        def offer() -> tuple[int, dict[str, str]]:
            nonlocal request
            request = self._check(step, state, metrics, for_orbax, job)
            encoding = str(self._budgeter.encoding)
            digests = uniformity.digests(request.state) if self._cluster.processes > 1 else {}
            return request.projection.chunk_bytes, {
                "the step's number": str(step),
                "their settings": encoding,
                **digests,
            }

        draft, chunk_bytes = self._cluster.agree("begin", offer, partial(self._begin, step))
        # From here on the job ends the save, even one that has failed: the other processes expect to hear.
        if not job.run(partial(self._run, job, handle, request, Draft(*draft), chunk_bytes, waited)):
            self.wait_for_commit()
        return handle

    def expect(self, state: Any, step: Step | None, stored: Mapping[str, Item]) -> None:
        """Raises if a save of the state that `resume` returns would be refused, and gets ready for that save.

        `step` is the one that was resumed, if any, and `stored` has its items.
        """
        flat = FlatState(state, abstract=True)
        projection = self._budgeter.project(flat)
        projection.check()
        is_real = not any(isinstance(array.value, jax.ShapeDtypeStruct) for array in flat.arrays)
        if not (is_real and (self._links or flat.uses_accelerator())):
            return
        chunk_bytes = min(LARGEST_CHUNK, projection.chunk_bytes)
        _, own = cut_state(flat, chunk_bytes, self._cluster.process, self._cluster.processes, self._budgeter.encoding)
        self._budgeter.warm_up(flat, own)
        if self._links:
            self._links.warm_up(own)
        may_share = step and (step.shared or not self._store.can_link)  # hard links are counted only if it says so
        if self._links and step and step.owned and may_share and step.nonfinite is not None:
            self._links.resumed(own, stored, step.folder, projection.threads)

    def wait_for_commit(self) -> None:
        """Raises the error of a save that failed, once."""
        if self._job:
            self._job.join()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.handle and self.handle.unseen_error:
            self.handle.result()

    def numbers(self, metrics: Mapping[str, Any]) -> dict[str, float | None]:
        """Flattens metrics into names and numbers, and warns once of each that is not a number."""
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict of names and numbers, not a {type(metrics).__name__}.")
        with jax.transfer_guard("allow"):
            numbers, skipped = flatten_metrics(metrics)
        check_metrics(numbers)
        new = sorted(set(skipped) - self._skipped_metrics)
        if new:
            self._skipped_metrics.update(new)
            log.warning("These metrics are not single numbers, so they are not recorded: %s.", new)
        return numbers

    def _check(self, step: int, state: Any, metrics: Mapping[str, Any], for_orbax: OrbaxMetadata, job: Job) -> _Request:
        """Takes the state apart, and raises unless it can be saved now. Runs on the caller's thread."""
        flat, tracked, urgent = FlatState(state), self._tracker.snapshot(), self._is_preempted()
        flat.check_savable(self._store, has_tracked=bool(tracked))
        # With an accelerator, the save is planned while the queued steps run. The first must test the device.
        if not self._budgeter.accelerator_is_warm:
            job.wait_for_steps([array.value for array in flat.arrays])
        names = self.numbers(_without_device_values(metrics))
        if self._writer:
            self._writer.check_step(step, () if urgent else names)  # a misspelt metric must not cost the last save
        memory_before = own_memory() - self._budgeter.preparer.prepared_bytes
        projection = self._budgeter.project(flat, tracked.nbytes if tracked else 0, skip_scratch=urgent)
        if not (urgent and isinstance(projection.refusal, InsufficientMemory)):
            projection.check()
        for_orbax = OrbaxMetadata(*json.loads(json.dumps(for_orbax)))  # a copy: the caller may change its own
        read_metrics = cache(job.ask_caller(lambda: self.numbers(metrics)))
        return _Request(flat, for_orbax, read_metrics, tracked, projection, memory_before, urgent)

    def _begin(self, step: int, offers: list[Any]) -> tuple[Draft, int]:
        assert self._writer
        uniformity.require_uniform([digests for _, digests in offers])
        chunk_bytes = min(LARGEST_CHUNK, *(chunk_bytes for chunk_bytes, _ in offers))
        return self._writer.begin(step), chunk_bytes

    def _run(
        self, job: Job, handle: SaveHandle, request: _Request, draft: Draft, chunk_bytes: int, waited: float
    ) -> None:
        """The job's work. Whatever happens, it ends with a finished handle."""
        previous, self.newest, self._job, self.handle = self.newest, draft.step, job, handle
        try:
            scratch = None if request.is_urgent else self._scratch
            with scratch.filling(request.projection.scratch_room) if scratch else nullcontext() as filling:
                share = self._write_and_commit(job, request, draft, chunk_bytes, filling)
            report = self._report(job, request, draft, share, waited)
        except BaseException as error:
            try:
                self._give_up(error, request, draft)
            finally:
                self.newest = previous
                self._ended(handle, error, is_seen=job.caller_has_error)
            return
        self._ended(handle, report)
        log.info("%s", report)
        if self._writer:
            self._writer.run.note("save", **report.scalars(""), metrics=request.read_metrics())
        if self._link_advice:
            self._link_advice.compare(share.written.chunks)
        self._after_save(report, share.written.items)
        if self._links and not request.is_urgent and not self._links.check_some():
            self._save_soon()

    def _write_and_commit(
        self, job: Job, request: _Request, draft: Draft, chunk_bytes: int, scratch: Filling | None
    ) -> Share:
        store, writer, cluster, budgeter = self._store, self._writer, self._cluster, self._budgeter
        tracked = request.tracked
        share: Share

        def write_share() -> Part:
            nonlocal share
            share = write_items(
                request.state,
                store,
                draft.files,
                budgeter.budget(draft.step, request.state, request.projection, chunk_bytes),
                job,
                process=cluster.process,
                processes=cluster.processes,
                links=self._links,
                write_more=partial(tracked.write, store, draft.files, cluster.process) if tracked else None,
                allocate=budgeter.preparer.allocate,
                speeds=budgeter.speeds,
                scratch=scratch,
            )
            if not writer:
                store.sync(share.unsynced)
            return share.part

        def commit_all(parts: list[Any]) -> None:
            assert writer
            description = Description(request.state.files, request.read_metrics(), request.for_orbax)
            commit(writer, draft, share, msgspec.convert(parts, list[Part]), description, job.began)
            writer.prune()  # before the others hear, so that all processes then see the same steps

        with writer.writing(draft) if writer else nullcontext():
            cluster.agree("commit", write_share, commit_all)
        if self._links:
            self._links.committed(draft.folder)
        budgeter.learn(request.projection, share.written, time.monotonic() - job.began)
        return share

    def _report(self, job: Job, request: _Request, draft: Draft, share: Share, waited: float) -> SaveReport:
        now = time.monotonic()
        return SaveReport(
            step=draft.step,
            path=self._store.path(draft.folder),
            stall_seconds=waited + (job.released_at or now) - job.began,
            waited_seconds=waited,
            duration_seconds=now - job.began,
            bytes_by_place=share.written.bytes_by_place,
            peak_memory_bytes=max(0, share.written.peak_memory - request.memory_before),
            projected_memory_bytes=request.projection.peak_bytes,
        )

    def _give_up(self, error: BaseException, request: _Request, draft: Draft) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the staged copy of the state
        error.add_note(f"This happened while step {draft.step} was being saved to {self._store.url}.")
        request.state.arrays = []
        if self._writer:
            self._writer.abort(draft)

    def _ended(self, handle: SaveHandle, outcome: SaveReport | BaseException, is_seen: bool = False) -> None:
        self._budgeter.preparer.save_ended()
        self.finished_at = time.monotonic()
        handle.finish(outcome, is_seen)


def _without_device_values(metrics: Any) -> Any:
    """The metrics with a stand-in for each JAX array, so that checking their names waits for no train step."""
    if isinstance(metrics, Mapping):
        return {name: _without_device_values(value) for name, value in metrics.items()}
    return (0.0 if metrics.size == 1 else None) if isinstance(metrics, jax.Array) else metrics
