"""The second stage of a save: making every chunk independent of the caller's arrays.

The writer starts while copies are still being made, so that the storage is never idle. A `direct` chunk is captured
when the writer takes it.
"""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np

from ckptkeeper.arrays import devices
from ckptkeeper.format import chunks
from ckptkeeper.saving import staging
from ckptkeeper.saving.cutting import Chunk, sources_on_accelerators
from ckptkeeper.saving.evacuation import DeviceCopies
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.placement import SMALL_CHUNK, Place, Room, footprint, place
from ckptkeeper.saving.plan import Plan, copy_batches
from ckptkeeper.saving.spool import Spool
from ckptkeeper.storage.scratch import Filling
from ckptkeeper.threads import CORES, Task, map_parallel, try_start


@contextmanager
def capture(plan: Plan, job: Job, allocate: staging.Allocator, scratch: Filling | None) -> Iterator["Captured"]:
    """Releases the job's caller as soon as it can. On leaving, all copies and threads are gone."""
    captured = None
    try:
        captured = Captured(plan, job, allocate, scratch)
        captured.start_copying()
        yield captured
    except BaseException as error:
        job.cancel(error)
        raise
    finally:
        if captured:
            captured.close()
        for chunk in plan.places:
            chunk.pieces = []


class Captured:
    """Hands the writer each chunk's bytes, from wherever they are."""

    def __init__(self, plan: Plan, job: Job, allocate: staging.Allocator, scratch: Filling | None) -> None:
        self.plan, self._job = plan, job
        self._threads, room = min(CORES, plan.budget.threads), plan.budget.room
        self.places = plan.places | _copy_on_devices(plan, job)
        """Where each chunk really went."""
        staged = in_writing_order(self.places, "host")
        files = zip(staged, staging.lay_out([chunk.size for chunk in staged], allocate), strict=True)
        self._staged = {chunk: file for chunk, file in files if file is not None}
        self.places |= {chunk: "direct" for chunk in staged if chunk not in self._staged}
        spooled = in_writing_order(self.places, "scratch")
        self._spool = Spool(spooled, scratch) if scratch and spooled else None
        self.places |= {chunk: "direct" for chunk in spooled if not (self._spool and chunk in self._spool)}
        spooled = in_writing_order(self.places, "scratch")
        direct, held = in_writing_order(self.places, "direct"), in_writing_order(self.places, "device")
        self.order = [*direct, *held, *self._staged, *spooled]
        """In which to write: first what the caller waits for, and then what takes up the dearest memory."""
        self.held_on_device: Counter[Hashable] = Counter()
        for chunk in held:
            self.held_on_device[chunk.device] += chunk.size
        host_left = room.host - sum(footprint(chunk.size) for chunk in self._staged)
        self._on_device = DeviceCopies(held, host_left, room.evacuation_bytes_per_second, self._threads, job)
        self._changed = threading.Condition()
        self._uncopied = {*self._staged, *spooled}
        self._uncaptured = {*direct, *self._uncopied}
        self._kept: list[np.ndarray] = []
        self._buffer = chunks.ThreadBuffer()
        self._copier: Task | None = None
        self._spooler: Task | None = None
        self.spool_seconds = 0.0

    @property
    def device_needs_writer(self) -> bool:
        return self._on_device.need_writer

    def start_copying(self) -> None:
        """Starts the copies to the host and to scratch, and returns once the writer has something to do."""
        staged = list(self._staged)
        # Small chunks are all Python's work, which more threads only slow down.
        threads = min(self._threads, sum(chunk.size >= SMALL_CHUNK for chunk in staged))
        if not self._uncaptured:
            self._release_caller()
        elif threads or self.order[0] not in self._staged:
            self._copier = try_start(lambda: self._stage_all(staged, threads))
        if not self._copier:
            self._stage_all(staged, 0)
        if self._spool:
            self._spooler = try_start(self._spool_all)
            if not self._spooler:
                self._spool_all()
        for first in self.order[:1]:
            self._wait_for_copy(first)

    def take(self, chunk: Chunk) -> np.ndarray:
        """Returns the chunk's file, with only its elements set. This thread may use it until it takes another."""
        self._wait_for_copy(chunk)
        file = self._staged.pop(chunk, None)
        if file is not None and self._uncopied:
            self._kept.append(file)  # unmapping would hold up the page faults of the copies that the caller waits for
        if file is None:
            file = self._on_device.take(chunk)
        if file is None and self._spool and chunk in self._spool:
            file = self._spool.take(chunk, self._buffer)
        if file is None:
            file = self._buffer.take(chunk.size)
            chunk.fill(file)
            self._mark_captured([chunk])
        if not self._uncopied:
            self._kept = []
        return file

    def close(self) -> None:
        for task in filter(None, (self._copier, self._spooler)):
            task.join()
        if self._spool:
            self._spool.close()
        self._on_device.close()
        self._staged, self._kept, self._buffer = {}, [], chunks.ThreadBuffer()

    def _stage_all(self, staged: list[Chunk], threads: int) -> None:
        try:
            map_parallel(self._stage, staged, threads)
        except BaseException as error:
            self._job.cancel(error)
        self._mark_captured(staged)  # after a failure this wakes the writers, which then see it

    def _stage(self, chunk: Chunk) -> None:
        self._job.check()
        chunk.fill(self._staged[chunk])
        if chunk.size >= SMALL_CHUNK:  # the writers would slow the copying of small ones, so those wait for the last
            self._mark_captured([chunk])

    def _spool_all(self) -> None:
        spooled, buffer, began = in_writing_order(self.places, "scratch"), chunks.ThreadBuffer(), time.monotonic()
        try:
            map_parallel(lambda chunk: self._spool_one(chunk, buffer), spooled, self.plan.budget.spool_threads)
        except BaseException as error:
            self._job.cancel(error)
            self._mark_captured(spooled)
        self.spool_seconds = time.monotonic() - began

    def _spool_one(self, chunk: Chunk, buffer: chunks.ThreadBuffer) -> None:
        assert self._spool
        self._job.check()
        if self._spool.put(chunk, buffer):
            self._mark_captured([chunk])
            return
        with self._changed:
            self.places[chunk] = "direct"
            self._uncopied.discard(chunk)
            self._changed.notify_all()

    def _mark_captured(self, captured: list[Chunk]) -> None:
        with self._changed:
            was_waiting = bool(self._uncaptured)
            self._uncaptured.difference_update(captured)
            self._uncopied.difference_update(captured)
            if was_waiting and not self._uncaptured:
                self._release_caller()
            self._changed.notify_all()

    def _release_caller(self) -> None:
        if not self._job.error and self._on_device.start_guard():
            self._job.release_caller()

    def _wait_for_copy(self, chunk: Chunk) -> None:
        with self._changed:
            self._changed.wait_for(lambda: chunk not in self._uncopied)
        self._job.check()


def in_writing_order(places: dict[Chunk, Place], where: Place) -> list[Chunk]:
    """The chunks of one place, large ones first."""
    return sorted((chunk for chunk in places if places[chunk] == where), key=lambda chunk: chunk.size < SMALL_CHUNK)


def _copy_on_devices(plan: Plan, job: Job) -> dict[Chunk, Place]:
    """Makes the copies now, as a later launch could queue behind train steps. Returns new places for any that fail."""
    launched = []
    failed: list[Chunk] = []
    for batch, group in copy_batches([chunk for chunk, where in plan.places.items() if where == "device"]):
        job.check()
        with _unless_out_of_memory(group, failed):
            if failed:  # each attempt would wait 10 s
                failed += group
            else:
                launched.append((group, batch.launch()))
    job.wait_for_steps(sources_on_accelerators(plan.places))
    for group, copies in launched:
        with _unless_out_of_memory(group, failed):
            for chunk, copy in zip(group, jax.block_until_ready(copies), strict=True):
                chunk.use_copy(copy)
    return _place_off_device(failed, plan) if failed else {}


@contextmanager
def _unless_out_of_memory(group: Sequence[Chunk], failed: list[Chunk]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        failed += group


def _place_off_device(failed: list[Chunk], plan: Plan) -> dict[Chunk, Place]:
    used: Counter[Place] = Counter()
    for chunk in plan.places.keys() - failed:
        used[plan.places[chunk]] += footprint(chunk.size)
    room = plan.budget.room
    host_left = room.host - used["host"] - max(0, used["device"] - room.storage)
    left = Room(host_left, scratch=room.scratch - used["scratch"])
    return dict(zip(failed, place([(chunk.size, None) for chunk in failed], left), strict=True))
