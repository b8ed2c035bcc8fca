"""Getting a save's copies off the devices in time, so that they can never end the job.

An allocation that does not fit waits 10 s for memory to be freed, and then fails. Normally the writer takes the copies
sooner than that. What it would not take in time is moved to host memory, and so is all that is left as soon as a
device seems to be waiting.
"""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ckptkeeper.arrays import devices, fetching
from ckptkeeper.format import chunks
from ckptkeeper.saving.cutting import Chunk
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.placement import SMALL_CHUNK, footprint
from ckptkeeper.threads import Task, map_parallel, try_start

log = logging.getLogger("ckptkeeper")

_DEADLINE_SECONDS = 8.0
_IDLE_SECONDS = 1.0  # longer than a train loop usually leaves its device idle between two steps
_LAST_RESORT_SECONDS = 3.0  # with the 5 s that moving everything may take, this is the deadline
_TICK_SECONDS = 0.05


class _Move(NamedTuple):
    chunk: Chunk
    file: np.ndarray
    done: Future[np.ndarray]

    def run(self) -> None:
        try:
            self.chunk.fill(self.file)
            self.done.set_result(self.file)
        except Exception as error:
            self.done.set_exception(error)


class DeviceCopies:
    """The chunks whose copies are on a device. The writer takes them from the front, and the guard from the back."""

    def __init__(self, held: Sequence[Chunk], host_room: int, bytes_per_second: float, threads: int, job: Job) -> None:
        self._held = dict.fromkeys(held)
        self._effort_left = sum(map(_effort, held))
        self._bytes_left = sum(footprint(chunk.size) for chunk in held)
        self._host_room, self._bytes_per_second, self._threads, self._job = host_room, bytes_per_second, threads, job
        self._watches = [_DeviceWatch(device) for device in {chunk.device for chunk in held}]
        self._moved: dict[Chunk, Future[np.ndarray]] = {}
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._guard: Task | None = None

    @property
    def need_writer(self) -> bool:
        """Whether more is held than could be moved to the host within the budget."""
        return self._bytes_left > max(0, self._host_room)

    def start_guard(self) -> bool:
        """Call just before the train loop goes on. Returns False if it must not, for want of a thread."""
        if self._held:
            deadline = time.monotonic() + _DEADLINE_SECONDS
            self._guard = try_start(lambda: self._keep_deadline(deadline))
        return bool(self._guard or not self._held)

    def take(self, chunk: Chunk) -> np.ndarray | None:
        """Returns the chunk's file if it has been moved to the host. Otherwise the caller must fetch it at once."""
        with self._lock:
            if chunk in self._held:
                self._forget(chunk)
            moved = self._moved.pop(chunk, None)
        return moved.result() if moved else None

    def close(self) -> None:
        self._ended.set()
        if self._guard:
            self._guard.join()
        self._moved.clear()

    def _keep_deadline(self, deadline: float) -> None:
        group: list[_Move] = []
        while self._held and not self._ended.wait(0 if group else _TICK_SECONDS):
            try:
                group = self._next_to_move(deadline)
            except OSError:  # no memory can be mapped, so only the writer can free the device
                group = []
            map_parallel(_Move.run, group, self._threads)

    def _next_to_move(self, deadline: float) -> list[_Move]:
        for watch in self._watches:
            watch.update()
        may_be_waiting = not self._job.caller_is_waiting
        seems_waiting = may_be_waiting and any(watch.idle_seconds >= _IDLE_SECONDS for watch in self._watches)
        time_left = deadline - time.monotonic()
        # Only if the storage has slowed down badly is the host's room too small. The job then matters more than the
        # budget, and no more was held than fits in the free memory.
        is_last_resort = may_be_waiting and any(watch.quiet_seconds >= _LAST_RESORT_SECONDS for watch in self._watches)
        group: list[_Move] = []
        with self._lock:
            while self._held and len(group) < 4 * self._threads:
                chunk = next(reversed(self._held))
                is_late = self._effort_left > self._bytes_per_second * time_left
                fits = footprint(chunk.size) <= self._host_room
                if not (fits and (is_late or seems_waiting)) and not (is_late and is_last_resort):
                    break
                file = chunks.allocate(chunk.size)
                if not fits and self._host_room >= 0:
                    log.warning(
                        "The storage is slow and the device may need its memory, so a save exceeds host_budget."
                    )
                self._host_room -= footprint(chunk.size)
                self._forget(chunk)
                self._moved[chunk] = Future()
                group.append(_Move(chunk, file, self._moved[chunk]))
        return group

    def _forget(self, chunk: Chunk) -> None:
        del self._held[chunk]
        self._effort_left -= _effort(chunk)
        self._bytes_left -= footprint(chunk.size)


class _DeviceWatch:
    """Tells whether a device seems to be waiting for memory: nothing is being allocated, and nothing is running.

    The allocator alone cannot tell, since it is just as quiet while long train steps are queued.
    """

    def __init__(self, device: devices.Device) -> None:
        self._device = device
        self._allocations: int | None = None
        self._quiet_since = self._last_probe_began = time.monotonic()
        self._last_probe_ended: float | None = 0.0

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self._quiet_since

    @property
    def idle_seconds(self) -> float:
        ended = self._last_probe_ended
        return time.monotonic() - ended if ended and self._last_probe_began > self._quiet_since else 0.0

    def update(self) -> None:
        allocations = (devices.memory_stats(self._device) or {}).get("num_allocs")
        if allocations != self._allocations:
            self._allocations, self._quiet_since = allocations, time.monotonic()
        elif self._last_probe_ended is not None and self._last_probe_began <= self._quiet_since:
            self._last_probe_began, self._last_probe_ended = time.monotonic(), None
            try_start(self._probe)

    def _probe(self) -> None:
        try:
            fetching.fetcher_for(self._device).wait_for_queued_steps()
        except Exception as error:  # the deadline holds without it
            log.debug("Cannot tell whether %s is idle: %r", self._device, error)
        else:
            self._last_probe_ended = time.monotonic()


def _effort(chunk: Chunk) -> int:
    return max(chunk.size, SMALL_CHUNK)
