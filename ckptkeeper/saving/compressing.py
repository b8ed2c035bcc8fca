"""Choosing a codec for each chunk, from a sample of it and from how fast the storage is."""

import enum
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from queue import LifoQueue
from typing import NamedTuple

import numpy as np

from ckptkeeper.format import blosc, chunks
from ckptkeeper.format.blosc import FAST, STRONG, Codec
from ckptkeeper.memory.projection import Compression
from ckptkeeper.saving import codec_threads
from ckptkeeper.units import KiB, MiB

_NO_GAIN = 0.97
_FAST_IS_POOR = 1.15  # of the strong codec's size; on real weights the fast one gives 1.03 to 1.08
_SAMPLE_SLICES, _LARGEST_SLICE = 16, 4 * KiB
_REMEMBERED_BYTES = 256 * MiB


class Haste(enum.Enum):
    """Who is waiting for a chunk."""

    BACKGROUND = enum.auto()
    """Nobody, so it is compressed at low priority."""
    AWAITED = enum.auto()
    """Someone who has chosen to wait, so it is compressed at normal priority."""
    URGENT = enum.auto()
    """The train loop, a preemption or a device, so it is compressed only if that is quicker."""


class Trial(NamedTuple):
    """How a codec did on a sample of a chunk."""

    ratio: float
    seconds_per_byte: float


def choose_codec(fast: Trial, strong: Trial, cores: float, storage_speed: float | None, haste: Haste) -> Codec | None:
    """Returns None to store the chunk as it is. `cores` is how many are really to be had."""

    def keeps_ahead(trial: Trial) -> bool:
        # The margin is for copying and checksumming, which need the cores too.
        return trial.seconds_per_byte * (1 + trial.ratio) * (storage_speed or 0) <= cores

    if min(fast.ratio, strong.ratio) > _NO_GAIN:
        return None
    if keeps_ahead(strong) and strong.ratio <= _NO_GAIN:
        return STRONG
    if haste is Haste.URGENT:
        return FAST if keeps_ahead(fast) and fast.ratio <= _NO_GAIN else None
    return FAST if fast.ratio <= min(_NO_GAIN, _FAST_IS_POOR * strong.ratio) else STRONG


class _RecentRatio:
    """The ratio of two sums, which forget the more distant past."""

    def __init__(self) -> None:
        self._sums = (0.0, 0.0)

    @property
    def value(self) -> float | None:
        above, below = self._sums
        return above / below if below else None

    def add(self, above: float, below: float, size: int) -> None:
        kept, sums = math.exp(-size / _REMEMBERED_BYTES), self._sums
        self._sums = (kept * sums[0] + above, kept * sums[1] + below)


class Speeds:
    """What writing and compressing have lately achieved. One save hands it to the next."""

    def __init__(self) -> None:
        self.storage = _RecentRatio()
        """Stored bytes for each second in which the storage was busy."""
        self.slowdown = _RecentRatio()
        """Seconds passed for each second on a core, at low priority."""
        self._lock = threading.Lock()
        self._writes, self._clock, self._changed_at = 0, 0.0, 0.0

    @contextmanager
    def writing(self, size: int) -> Iterator[None]:
        """Times a write. Writes that overlap share the time between them."""
        began = self._count_writes(+1)
        try:
            yield
        finally:
            self.storage.add(size, self._count_writes(-1) - began, size)

    def _count_writes(self, change: int) -> float:
        with self._lock:
            now = time.perf_counter()
            self._clock += (now - self._changed_at) / self._writes if self._writes else 0
            self._writes, self._changed_at = self._writes + change, now
            return self._clock


class Compressor:
    """Compresses the chunks of one save, in a limited number of workspaces."""

    def __init__(self, compression: Compression, workspaces: int, speeds: Speeds) -> None:
        self._compression, self._workspaces, self._speeds = compression, workspaces, speeds
        self._free: LifoQueue[list[np.ndarray]] = LifoQueue()
        for _ in range(workspaces):
            self._free.put([])

    @contextmanager
    def workspace(self, size: int) -> Iterator[np.ndarray]:
        """Waits for a free workspace, and lends `size` bytes of it."""
        held = self._free.get()
        try:
            if not held or len(held[0]) < size:
                held.clear()
                held.append(chunks.allocate(size))
            yield held[0][:size]
        finally:
            self._free.put(held)

    def compress(self, data: np.ndarray, width: int, haste: Haste, out: np.ndarray) -> int | None:
        """As `blosc.compress`, but also returns None if `data` is better stored as it is."""
        if self._compression == "auto" and haste is Haste.URGENT and self._speeds.storage.value is None:
            return None
        work = partial(self._compress, data, width, haste, out)
        return codec_threads.run(work, low_priority=haste is Haste.BACKGROUND)

    def _compress(self, data: np.ndarray, width: int, haste: Haste, out: np.ndarray) -> int | None:
        if self._compression == "max":
            return blosc.compress(data, width, STRONG, out)
        blosc.library()  # so that its import is not timed
        speeds, sample = self._speeds, _sample(data)
        began, began_on_core = time.perf_counter(), time.thread_time()
        trials = {codec: _try(codec, sample, width) for codec in (FAST, STRONG)}
        slowdown = speeds.slowdown.value if haste is Haste.BACKGROUND else None
        codec = choose_codec(
            trials[FAST], trials[STRONG], self._workspaces / (slowdown or 1), speeds.storage.value, haste
        )
        if not codec:
            return None
        size = blosc.compress(data, width, codec, out)
        if haste is Haste.BACKGROUND:
            speeds.slowdown.add(time.perf_counter() - began, time.thread_time() - began_on_core, len(data))
        return size


def _sample(data: np.ndarray) -> np.ndarray:
    """Slices from all over a chunk, since a half-full buffer is not alike throughout."""
    stride = len(data) // _SAMPLE_SLICES // 16 * 16  # whole elements, of any width
    length = min(_LARGEST_SLICE, max(256, stride // 256 * 16))
    return data[: stride * _SAMPLE_SLICES].reshape(_SAMPLE_SLICES, stride)[:, :length].reshape(-1) if stride else data


def _try(codec: Codec, sample: np.ndarray, width: int) -> Trial:
    began = time.perf_counter()
    size = len(blosc.compress_block(sample, width, codec))
    return Trial(size / len(sample), (time.perf_counter() - began) / len(sample))
