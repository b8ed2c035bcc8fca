"""The stages of one save, in the order in which they run."""

import json
import math
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import msgspec

from ckptkeeper.arrays.side_files import store_files
from ckptkeeper.format.checksums import TRAILER, crc32c
from ckptkeeper.format.contents import tracked_key
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.processes import own_memory
from ckptkeeper.run.layout import Record
from ckptkeeper.run.writer import Draft, Writer
from ckptkeeper.saving.assembly import Part, assemble, pack
from ckptkeeper.saving.cutting import Chunk, cut_arrays
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.links import Links
from ckptkeeper.saving.planner import Planner
from ckptkeeper.saving.reports import SaveReport
from ckptkeeper.saving.transfer import Transfer
from ckptkeeper.storage import Store, join


class OrbaxMetadata(NamedTuple):
    custom: Mapping[str, Any]
    metrics: Any


class Save:
    """`plan` and `capture` run on the caller's thread. `write`, `commit` and `report` run in the background."""

    draft: Draft
    _transfer: Transfer

    def __init__(
        self,
        store: Store,
        planner: Planner,
        links: Links | None,
        state: Any,
        metrics: dict[str, float | None],
        for_orbax: OrbaxMetadata,
        tracked: bytes | None,
    ) -> None:
        """Takes the state apart and projects the save. Writes nothing."""
        self._store, self._planner, self._links = store, planner, links
        self.snapshot = FlatState(state)
        self.snapshot.check_savable(store, has_tracked=bool(tracked))
        jax.block_until_ready([array.value for array in self.snapshot.arrays])
        self._began, self._memory_before = time.monotonic(), own_memory()
        self.metrics, self._tracked = metrics, tracked
        self._for_orbax = OrbaxMetadata(*json.loads(json.dumps(for_orbax)))  # a copy: the caller may change its own
        self.projection = planner.project(self.snapshot)
        self._files: dict[str, tuple[int, int]] = {}
        self._own: list[Chunk] = []
        self._linked: list[Chunk] = []
        self._captured = threading.Event()
        self._stall = 0.0

    def plan(self, cluster: Cluster, chunk_bytes: int) -> None:
        """Stores the side files, links what is unchanged, and gives every other chunk its place."""
        store, folder, projection = self._store, self.draft.files, self.projection
        arrays, self.snapshot.arrays = self.snapshot.arrays, []
        for item, files in self.snapshot.writers.items():
            if cluster.is_primary or files.every_process:
                self._files |= store_files(store, folder, item, files)
        if self._tracked:
            store.write(join(folder, tracked_key(cluster.process)), self._tracked)
            self._files[tracked_key(cluster.process)] = len(self._tracked), crc32c(self._tracked)
        self._own = cut_arrays(arrays, chunk_bytes, cluster.process, cluster.processes)
        if self._links:
            self._linked = self._links.link(self._own, folder, projection.threads)
        unlinked = [chunk for chunk in self._own if chunk.pieces]
        rooms = self._planner.device_rooms(self.draft.step, unlinked) if self.snapshot.uses_accelerator() else {}
        self._transfer = Transfer(store, folder, unlinked, projection.threads, rooms, projection.staged_bytes)

    def capture(self, wait: bool) -> bool:
        """False if the save has failed already."""
        try:
            self._transfer.capture(wait)
        finally:
            self._stall = time.monotonic() - self._began
            self._captured.set()
        return not self._transfer.failed

    def write(self, commits: bool) -> Part:
        """Makes this process's files durable. The process that `commits` syncs them with the metadata instead."""
        folder = self.draft.files
        self._transfer.write()
        if not commits:
            self._store.sync(self._written())
        self._captured.wait()
        return Part(pack(self._own), self._files, self._links.shared(folder) if self._links else [])

    def commit(self, writer: Writer, parts: list[Any]) -> None:
        draft, snapshot, now, seconds = self.draft, self.snapshot, time.time(), time.monotonic() - self._began
        custom, metrics = self._for_orbax
        if metrics is None:
            metrics = {name: math.nan if value is None else value for name, value in self.metrics.items()}
        parts = msgspec.convert(parts, list[Part])
        step = assemble(snapshot.items, snapshot.files, parts, metrics, custom, (now - seconds, now))
        record = Record(
            run_id=writer.run_id,
            step=draft.step,
            folder=draft.folder,
            token=draft.token,
            saved_at=now,
            items=step.item_bytes,
            contents_crc32c=step.contents_crc32c,
            save_seconds=seconds,
            metrics=self.metrics,
            nan_leaves=step.nan_leaves,
            nonfinite=step.nonfinite,
            shared=step.shared,
        )
        writer.commit(draft, step.files, record, self._written())

    def report(self, waited: float) -> SaveReport:
        """Once committed. Also passes on what the next save can use."""
        duration = time.monotonic() - self._began
        self._planner.learn(self.projection, duration, self._transfer.held_on_device)
        if self._links:
            self._links.committed(self.draft.folder)
        linked = sum(chunk.size - TRAILER for chunk in self._linked)
        return SaveReport(
            step=self.draft.step,
            path=self._store.path(self.draft.folder),
            stall_seconds=waited + self._stall,
            waited_seconds=waited,
            duration_seconds=duration,
            bytes_by_place={"linked": linked, **self._transfer.bytes_by_place()},
            peak_memory_bytes=max(0, self._transfer.peak_memory - self._memory_before),
            projected_memory_bytes=self.projection.peak_bytes,
        )

    def release(self) -> None:
        """After a failure, lets go of the caller's arrays."""
        for chunk in self._own:
            chunk.pieces = []

    def _written(self) -> list[str]:
        return [join(self.draft.files, key) for key in (*self._files, *(chunk.key for chunk in self._own))]
