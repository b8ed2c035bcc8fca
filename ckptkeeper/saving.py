"""One save from start to finish: preflight, capture, and the background write, commit and prune."""

import json
import logging
import math
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import msgspec

from ckptkeeper.cluster import Cluster
from ckptkeeper.engine import devices, uniformity
from ckptkeeper.engine.assembly import Part, assemble
from ckptkeeper.engine.cutting import Chunk, choose_chunk, cut_arrays
from ckptkeeper.engine.links import Links
from ckptkeeper.engine.placement import device_room
from ckptkeeper.engine.side_files import store_files
from ckptkeeper.engine.snapshot import Snapshot
from ckptkeeper.engine.transfer import Transfer
from ckptkeeper.errors import InsufficientDisk
from ckptkeeper.format import chunks
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.format.contents import tracked_key
from ckptkeeper.memory.processes import own_memory
from ckptkeeper.memory.projection import LARGEST_CHUNK, SMALLEST_CHUNK, Demand, Projection
from ckptkeeper.monitor import Monitor
from ckptkeeper.preflight import Preflight
from ckptkeeper.reports import SaveHandle, SaveReport
from ckptkeeper.run.layout import Record
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.run.writer import Draft, Writer
from ckptkeeper.settings import Settings
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import try_start

log = logging.getLogger("ckptkeeper")


@dataclass
class _Save:
    """What the caller's thread hands to the background."""

    handle: SaveHandle
    waited: float
    metrics: dict[str, float | None] = field(default_factory=dict)
    orbax_metrics: Any = None
    custom_metadata: Mapping[str, Any] = field(default_factory=dict)
    tracked: bytes | None = None
    began: float = 0.0
    stall: float = 0.0
    memory_before: int = 0
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    own: list[Chunk] = field(default_factory=list)
    linked: list[Chunk] = field(default_factory=list)
    captured: threading.Event = field(default_factory=threading.Event)
    snapshot: Snapshot = field(init=False)
    projection: Projection = field(init=False)
    draft: Draft = field(init=False)
    transfer: Transfer = field(init=False)


class Saver:
    """Keeps at most one save in flight. Only the primary process has a `writer`."""

    def __init__(
        self,
        store: Store,
        writer: Writer | None,
        cluster: Cluster,
        preflight: Preflight,
        monitor: Monitor,
        settings: Settings,
        on_save: Callable[[SaveReport], object] | None,
    ) -> None:
        self._store, self._writer, self._cluster, self._settings = store, writer, cluster, settings
        self._preflight, self._monitor, self._on_save = preflight, monitor, on_save
        self._links = Links(store) if settings.link_unchanged else None
        self._thread: threading.Thread | None = None
        self._held_on_device: Counter[Hashable] = Counter()
        self._accelerator_used = False
        self._said: set[str] = set()
        self.handle: SaveHandle | None = None
        """The latest save's."""
        self.finished_at = -math.inf
        self.newest: int | None = None
        """The step that was last saved or resumed, or is in flight."""
        self.untrained: set[int] = {0}
        """Steps at which no train step has run yet, so that its peak device memory is unknown."""

    def project(self, snapshot: Snapshot) -> Projection:
        processes = self._cluster.processes
        largest = max(
            (
                chunks.file_size(choose_chunk(a, SMALLEST_CHUNK, processes), chunks.dtype_named(a.leaf.dtype))
                for a in snapshot.arrays
                if a.is_global
            ),
            default=0,
        )
        on_accelerator = snapshot.uses_accelerator()
        total = snapshot.nbytes + sum(map(len, snapshot.files.values()))
        demand = Demand(
            bytes=total // processes,
            leaves=len(snapshot.arrays),
            stored_bytes=max(1, total),
            resident=snapshot.unallocated_host_bytes(),
            chunk_copies=1 + 2 * on_accelerator,
            fixed_chunk=largest if largest > SMALLEST_CHUNK + chunks.TRAILER else 0,
            cold_accelerator=on_accelerator and not self._accelerator_used,
        )
        projection = self._preflight.save(demand)
        if isinstance(projection.refusal, InsufficientDisk) and self._writer:
            self._writer.wait()  # steps that are still being deleted may make the room
            projection = self._preflight.save(demand)
        for warning in projection.warnings:
            self._warn_once("grace", warning)
        return projection

    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None,
        custom_metadata: Mapping[str, Any] | None,
        tracked: Callable[[], bytes | None],
    ) -> SaveHandle:
        called = time.monotonic()
        self.wait_for_commit()
        save = _Save(SaveHandle(step), time.monotonic() - called)

        def prepare() -> tuple[int, dict[str, str]]:
            save.snapshot = Snapshot(state)
            jax.block_until_ready([array.value for array in save.snapshot.arrays])
            save.began, save.memory_before = time.monotonic(), own_memory()
            self._take_metadata(save, metrics or {}, custom_metadata or {})
            save.tracked = tracked()
            if self._writer:
                self._writer.check_step(step)
            save.projection = self.project(save.snapshot)
            save.projection.check()
            digests = uniformity.digests(save.snapshot) if self._cluster.processes > 1 else {}
            return save.projection.chunk_bytes, {"the step's number": str(step), **digests}

        draft, chunk_bytes = self._cluster.agree("begin", prepare, lambda offers: self._begin(step, offers))
        save.draft = Draft(*draft)
        self._capture(save, chunk_bytes)
        return save.handle

    def wait_for_commit(self) -> None:
        """Raises the error of a save that failed, once."""
        if self._thread and self._thread is not threading.current_thread():  # `on_save` may call the Keeper
            self._thread.join()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.handle and self.handle.unseen_error:
            self.handle.result()

    def _take_metadata(self, save: _Save, metrics: Mapping[str, Any], custom_metadata: Mapping[str, Any]) -> None:
        """Copied now: the caller may donate or change them as soon as `save` returns."""
        save.metrics = self.numbers(metrics)
        save.orbax_metrics = {name: math.nan if value is None else value for name, value in save.metrics.items()}
        save.custom_metadata = json.loads(json.dumps(custom_metadata))

    def numbers(self, metrics: Mapping[str, Any]) -> dict[str, float | None]:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict of names and numbers, not a {type(metrics).__name__}.")
        with jax.transfer_guard("allow"):
            numbers, skipped = flatten_metrics(metrics)
        for name in skipped:
            self._warn_once(f"metric {name}", f"The metric {name!r} is not a single number, so it is not recorded.")
        return numbers

    def _begin(self, step: int, offers: list[Any]) -> tuple[Draft, int]:
        assert self._writer
        uniformity.require_uniform([digests for _, digests in offers])
        chunk_bytes = min(LARGEST_CHUNK, *(chunk_bytes for chunk_bytes, _ in offers))
        return self._writer.begin(step, self._settings.step_name.format(step)), chunk_bytes

    def _capture(self, save: _Save, chunk_bytes: int) -> None:
        """From here on the background thread ends the save, even if it fails: the other processes expect to hear."""
        failure = None
        self._monitor.saving = True
        self.handle = save.handle
        try:
            self._plan_transfer(save, chunk_bytes)
        except BaseException as error:
            failure = error
        save.snapshot.arrays = []
        previous, self.newest = self.newest, save.draft.step
        self._thread = try_start(lambda: self._finish(save, failure, previous))
        try:
            if not failure:
                save.transfer.capture(wait=self._thread is not None)
        except BaseException as error:
            failure = error
        save.stall = save.waited + time.monotonic() - save.began
        save.captured.set()
        if not self._thread:  # no thread to be had: a save that blocks is better than none
            self._finish(save, failure, previous)
        if failure or save.transfer.failed:
            self.wait_for_commit()
        if failure:
            raise failure

    def _plan_transfer(self, save: _Save, chunk_bytes: int) -> None:
        store, cluster, folder, projection = self._store, self._cluster, save.draft.files, save.projection
        for item, files in save.snapshot.writers.items():
            if cluster.is_primary or files.every_process:
                save.files |= store_files(store, folder, item, files)
        if tracked := save.tracked:
            store.write(join(folder, tracked_key(cluster.process)), tracked)
            save.files[tracked_key(cluster.process)] = len(tracked), crc32c(tracked)
        save.own = cut_arrays(save.snapshot.arrays, chunk_bytes, cluster.process, cluster.processes)
        if self._links:
            save.linked = self._links.link(save.own, folder, projection.threads)
        unlinked = [chunk for chunk in save.own if chunk.pieces]
        rooms = (
            self._device_rooms(save.draft.step, unlinked) if projection.demand.chunk_copies > 1 + store.copies else {}
        )
        save.transfer = Transfer(store, folder, unlinked, projection.threads, rooms, projection.staged_bytes)

    def _device_rooms(self, step: int, own: list[Chunk]) -> dict[Hashable, int]:
        self._accelerator_used = True
        used = set() if step in self.untrained else {chunk.device for chunk in own} - {None}
        budget = self._settings.device_budget
        return {one: device_room(devices.memory_stats(one), budget, self._held_on_device[one]) for one in used}

    def _finish(self, save: _Save, failure: BaseException | None, previous: int | None) -> None:
        outcome: SaveReport | BaseException
        try:
            self._cluster.agree("commit", lambda: self._write(save, failure), lambda parts: self._commit(save, parts))
            outcome = self._report(save)
            if self._writer:
                self._writer.prune()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the staged copy of the state
            error.add_note(f"This happened while step {save.draft.step} was being saved to {self._store.url}.")
            outcome, self.newest = error, previous
            if self._writer:
                self._writer.abort(save.draft)
        for chunk in save.own:
            chunk.pieces = []
        self._monitor.saving, self.finished_at = False, time.monotonic()
        save.handle.finish(outcome)
        if isinstance(outcome, SaveReport):
            self._announce(outcome, save)

    def _write(self, save: _Save, failure: BaseException | None) -> Part:
        if failure:
            raise failure
        folder = save.draft.files
        save.transfer.write()
        if others := [*save.files, *(chunk.key for chunk in save.linked)]:
            self._store.sync([join(folder, key) for key in others])
        save.captured.wait()
        written = [(chunk.array, chunk.position, chunk.checksum, chunk.has_nan) for chunk in save.own]
        return Part(written, save.files, self._links.shared(folder) if self._links else [])

    def _commit(self, save: _Save, parts: list[Any]) -> None:
        assert self._writer
        draft, now, seconds = save.draft, time.time(), time.monotonic() - save.began
        parts = msgspec.convert(parts, list[Part])
        step = assemble(
            save.snapshot.items,
            save.snapshot.files,
            parts,
            save.orbax_metrics,
            save.custom_metadata,
            (now - seconds, now),
        )
        record = Record(
            run_id=self._writer.run_id,
            step=draft.step,
            folder=draft.folder,
            token=draft.token,
            saved_at=now,
            items=step.item_bytes,
            contents_crc32c=step.contents_crc32c,
            save_seconds=seconds,
            metrics=save.metrics,
            nan_leaves=step.nan_leaves,
            shared=step.shared,
        )
        self._writer.commit(draft, step.files, record)

    def _report(self, save: _Save) -> SaveReport:
        duration = time.monotonic() - save.began
        self._preflight.learn(save.projection.demand.stored_bytes, duration)
        self._held_on_device |= save.transfer.held_on_device
        if self._links:
            self._links.committed(save.draft.folder)
        places = dict.fromkeys(("linked", "device", "host", "direct"), 0) | save.transfer.bytes_by_place()
        places["linked"] = sum(chunk.size - chunks.TRAILER for chunk in save.linked)
        return SaveReport(
            step=save.draft.step,
            path=self._store.path(save.draft.folder),
            stall_seconds=save.stall,
            waited_seconds=save.waited,
            duration_seconds=duration,
            bytes_by_place=places,
            peak_memory_bytes=max(0, save.transfer.peak_memory - save.memory_before),
            projected_memory_bytes=save.projection.peak_bytes,
        )

    def _announce(self, report: SaveReport, save: _Save) -> None:
        log.info("%s", report)
        if self._writer:
            self._writer.run.note("save", **report.scalars(""), metrics=save.metrics)
        self._monitor.sample(record=True)
        try:
            if self._on_save:
                self._on_save(report)
        except Exception:
            log.exception("on_save failed for step %d, which is safely saved.", report.step)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            log.warning("%s", message)
