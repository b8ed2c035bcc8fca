"""A chunk on disk: its elements in C order, padded to the full chunk shape, then a little-endian CRC32C.

In a compressed array, a blosc frame takes the place of the elements.
"""

import functools
import math
import mmap
import sys
import threading
from contextlib import suppress

import ml_dtypes
import numpy as np

from ckptkeeper.errors import NewerFormat
from ckptkeeper.format.checksums import TRAILER, crc32c
from ckptkeeper.format.contents import FINITE, INFINITE, NAN
from ckptkeeper.format.grid import Shape
from ckptkeeper.units import MiB

HUGE_PAGE = 2 * MiB

_MADV_WIPEONFORK = 18
_HALF_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00}


class ChunkFault(Exception):
    """Says what is wrong with a file of chunks, in words that follow its path."""


@functools.cache
def dtype_named(name: str) -> np.dtype:
    if not hasattr(ml_dtypes, name) and name not in np.sctypeDict:
        raise NewerFormat(f"ml_dtypes {ml_dtypes.__version__} lacks the dtype {name}. Upgrade it to read such arrays.")
    return np.dtype(getattr(ml_dtypes, name, name))


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """Returns `dtype.name`, which is worth caching: NumPy works it out in Python."""
    return dtype.name


def is_float(dtype: np.dtype) -> bool:
    return "float" in name_of(dtype)


def elements(file: np.ndarray, chunk: Shape, dtype: np.dtype) -> np.ndarray:
    """Returns a view of the array inside the bytes of a chunk that is stored as it is."""
    return np.ndarray(chunk, dtype, file, len(file) - TRAILER - math.prod(chunk) * dtype.itemsize)


def seal(file: np.ndarray) -> int:
    """Writes the checksum into the last bytes of `file`, and returns it."""
    checksum = crc32c(file[:-TRAILER].data)
    file.data[-TRAILER:] = checksum.to_bytes(TRAILER, "little")
    return checksum


def room_to_read(size: int) -> int:
    """How large a buffer to read a chunk's file into. The spare room shows up a file that is too long."""
    return (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE


def fault(file: np.ndarray, size: int, expected: bytes) -> str | None:
    """Returns what is wrong with a chunk file that should have `size` bytes and the checksum `expected`, or None."""
    if len(file) != size:
        return f"is {'shorter' if len(file) < size else 'longer'} than its {size} bytes"
    checksum = crc32c(file[:-TRAILER].data).to_bytes(TRAILER, "little")
    if checksum != file.data[-TRAILER:]:
        return "has a wrong checksum"
    return None if checksum == expected else "holds a chunk that belongs elsewhere"


def scan(array: np.ndarray) -> int:
    """Returns the worst that a contiguous array holds: `FINITE`, `INFINITE` or `NAN`.

    It uses reductions, which need no temporary array and run at memory speed.
    """
    flat, name = array.reshape(-1), name_of(array.dtype)
    if name in _HALF_INFINITY:
        # NumPy's 16-bit floats are slow. Without the sign bit, NaNs are the bit patterns above infinity.
        largest = max(int(flat.view(np.int16).max()), int(flat.view(np.uint16).max()) - 0x8000)
        return NAN if largest > _HALF_INFINITY[name] else INFINITE if largest == _HALF_INFINITY[name] else FINITE
    if name.startswith(("float4", "float6_", "float8")):
        blocks = (flat[start : start + MiB] for start in range(0, flat.size, MiB))
        faulty = (block for block in blocks if not np.isfinite(block).all())
        return max((NAN if np.isnan(block).any() else INFINITE for block in faulty), default=FINITE)
    if array.dtype.kind not in "fc":
        return FINITE
    reals = flat.view(flat.real.dtype)
    with np.errstate(all="ignore"):
        if math.isfinite(np.einsum("i->", reals)):  # one pass, and twice as fast as `sum`
            return FINITE
        extremes = reals.max(), reals.min()  # the sum may only have overflowed
    return NAN if math.isnan(extremes[0]) else INFINITE if any(map(math.isinf, extremes)) else FINITE


def allocate(size: int) -> np.ndarray:
    """Returns page-aligned bytes that go back to the kernel when they are freed. `malloc` often keeps its memory."""
    populate = getattr(mmap, "MAP_POPULATE", 0) if size < HUGE_PAGE else 0  # one call, and not a fault for each page
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | populate)
    # A data worker that is forked during a save would otherwise keep the staged state alive.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK) if sys.platform == "linux" else ():
        with suppress(OSError):
            memory.madvise(advice)
    return np.frombuffer(memory, np.uint8)


class ThreadBuffer(threading.local):
    """One reusable buffer for each thread."""

    _memory = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if len(self._memory) < size:
            self._memory = ThreadBuffer._memory  # so that the old and the new are never held together
            self._memory = allocate(size)
        return self._memory[:size]
