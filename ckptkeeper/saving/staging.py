"""The host memory in which copies of chunks wait for the writer."""

import logging
import math
import mmap
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from ckptkeeper.arrays import devices, fetching
from ckptkeeper.format import chunks
from ckptkeeper.saving.placement import footprint
from ckptkeeper.threads import Task, batches, try_start
from ckptkeeper.units import MiB

log = logging.getLogger("ckptkeeper")

_BLOCK = 256 * MiB  # staged copies go back to the kernel in blocks of about this size, as they are written
_WORTH_PREPARING = 64 * MiB
_LEAD_SECONDS = 5.0
_PREPARED_BYTES_PER_SECOND = 1e9  # half of what one core can fault in
_TICK_SECONDS = 0.2

Allocator = Callable[[list[int]], list[np.ndarray | None]]
"""Returns a block for each size, or None where there is no memory for it."""


def without_padding(room: int) -> int:
    """How much of `room` is left for chunks once each block is rounded up to whole huge pages."""
    return room - room // _BLOCK * chunks.HUGE_PAGE


def block_sizes(files: Sequence[int]) -> list[int]:
    """The blocks that files of these sizes are staged in."""
    totals = (sum(map(footprint, block)) for block in batches(files, int, _BLOCK))
    # The kernel aligns a mapping to huge pages only if it is a whole number of them.
    return [total + (-total % chunks.HUGE_PAGE if total >= _BLOCK else 0) for total in totals]


def lay_out(files: Sequence[int], allocate: Allocator) -> list[np.ndarray | None]:
    """Returns memory for a file of each size, or None where there is none. Neighbours share a block."""
    found: list[np.ndarray | None] = [None] * len(files)
    groups = batches(range(len(files)), files.__getitem__, _BLOCK)
    for indices, block in zip(groups, allocate(block_sizes(files)), strict=True):
        start = 0
        for index in sorted(indices, key=lambda index: -files[index]):  # the page-aligned ones first
            found[index] = None if block is None else block[start : start + files[index]]
            start += footprint(files[index])
    return found


def allocate_fresh(sizes: list[int]) -> list[np.ndarray | None]:
    blocks: list[np.ndarray | None] = [None] * len(sizes)
    with suppress(OSError):
        for index, size in enumerate(sizes):
            blocks[index] = chunks.allocate(size)
    return blocks


class Forecast(NamedTuple):
    """What the next save is expected to stage."""

    block_sizes: list[int]
    accelerators: list[devices.Device]


class _Block(NamedTuple):
    memory: np.ndarray
    page_lock: ExitStack


class Preparer:
    """Has staging memory ready shortly before a save from an accelerator is due, and gives it back afterwards.

    A copy into fresh memory runs at the speed of page faults. Into memory that has been touched it takes about half
    the time, and into page-locked memory it runs at the speed of the bus.
    """

    def __init__(self) -> None:
        self._forecast: Callable[[], Forecast] | None = None
        self._lead = _LEAD_SECONDS
        self._due_at, self._slack = math.inf, 0.0
        self._blocks: list[_Block] = []
        self._still_to_prepare: Forecast | None = None
        self._page_locks: list[ExitStack] = []  # of the blocks that a save has taken
        self._is_saving = False
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._task: Task | None = None

    @property
    def prepared_bytes(self) -> int:
        return sum(block.memory.nbytes for block in self._blocks.copy())

    @property
    def holds_memory(self) -> bool:
        return bool(self._blocks or self._page_locks)

    def follow(self, forecast: Callable[[], Forecast], accelerator_bytes: int) -> None:
        """From now on, prepares for saves as `forecast` says. It is asked shortly before each."""
        self._forecast, self._lead = forecast, _LEAD_SECONDS + accelerator_bytes / _PREPARED_BYTES_PER_SECOND
        if accelerator_bytes >= _WORTH_PREPARING and not self._task:
            self._task = try_start(self._watch, daemon=True)

    def expect(self, seconds: float, give_or_take: float = 0.0) -> None:
        self._due_at, self._slack = time.monotonic() + seconds, give_or_take

    def save_began(self) -> None:
        self._is_saving, self._due_at = True, math.inf

    def allocate(self, sizes: list[int]) -> list[np.ndarray | None]:
        """The `Allocator` of a save: prepared blocks where they are large enough, and fresh ones for the rest."""
        with self._lock:
            self._unlock_pages()
            blocks: list[np.ndarray | None] = []
            for size in sizes:
                if not self._blocks or not size <= self._blocks[0].memory.nbytes <= size + size // 8:
                    break
                block = self._blocks.pop(0)
                blocks.append(block.memory)
                self._page_locks.append(block.page_lock)
            self._drop_prepared()
        return blocks + allocate_fresh(sizes[len(blocks) :])

    def save_ended(self) -> None:
        self._is_saving = False

    def give_back(self) -> None:
        """Frees at once all that no save is using."""
        with self._lock:
            self._drop_prepared()
            if not self._is_saving:
                self._unlock_pages()

    def close(self) -> None:
        self._closed.set()
        if self._task:
            self._task.join()

    def _watch(self) -> None:
        is_busy = False
        while not self._closed.wait(0.001 if is_busy else _TICK_SECONDS):  # the pause lets a save take the lock
            try:
                with self._lock:
                    is_busy = not self._is_saving and self._advance()
            except Exception as error:
                log.debug("Memory was not prepared for the next save: %r", error)
                self._still_to_prepare, is_busy = Forecast([], []), False
        self.give_back()

    def _advance(self) -> bool:
        """Prepares one more block if a save is near, and returns whether it did."""
        self._unlock_pages()  # here, because it can wait for train steps, as a writer must not
        if abs(time.monotonic() - self._due_at) > self._lead + self._slack:
            self._drop_prepared()
            return False
        assert self._forecast
        self._still_to_prepare = forecast = self._still_to_prepare or self._forecast()
        if not forecast.block_sizes:
            return False
        block = _Block(chunks.allocate(forecast.block_sizes.pop(0)), ExitStack())
        block.memory[:: mmap.PAGESIZE] = 0
        self._blocks.append(block)
        # Unlocking can hold up launches until a GPU is idle. With several, that could deadlock a collective.
        if len(forecast.accelerators) == 1:
            block.page_lock.enter_context(fetching.fetcher_for(forecast.accelerators[0]).page_locked(block.memory))
        return True

    def _drop_prepared(self) -> None:
        self._still_to_prepare = None
        while self._blocks:
            _unlock(self._blocks.pop().page_lock)

    def _unlock_pages(self) -> None:
        while self._page_locks:
            _unlock(self._page_locks.pop())


def _unlock(page_lock: ExitStack) -> None:
    with suppress(RuntimeError):  # if the driver has failed, the train loop hears of it
        page_lock.close()
