"""Copying to and from memory-mapped arrays without leaving their pages in this process's memory."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ckptkeeper.format import grid
from ckptkeeper.units import MiB

_SLAB = 2 * MiB
_FAULT_AROUND = 2 * MiB  # a page fault maps the neighbours too, up to a huge page
_MADV_PAGEOUT = 21


def read(array: np.ndarray, area: grid.Region, out: np.ndarray) -> None:
    """Copies `array[area]` to `out`."""
    part = grid.view(array, area)
    for index in _slabs(array, part, dirty=False):
        np.copyto(out[index], part[index])


def write(array: np.ndarray, area: grid.Region, values: np.ndarray) -> None:
    """Copies `values` to `array[area]`, casting if need be."""
    part = grid.view(array, area)
    for index in _slabs(array, part, dirty=True):
        np.copyto(part[index], values[index], casting="unsafe")


def is_mapped(array: np.ndarray) -> bool:
    return _file_behind(array) is not None


def _slabs(array: np.ndarray, part: np.ndarray, dirty: bool) -> Iterator[Any]:
    """Indices that cover `part`. Each slab's pages are let go once the caller has used it."""
    owner = _file_behind(array)
    if not owner:
        yield ...
        return
    file, mode = owner
    start = np.frombuffer(file, np.uint8).ctypes.data
    for index in _halves(part, grid.whole(part.shape)):
        yield index
        low, high = _bounds(part[index])
        offset = max(0, (low - start - _FAULT_AROUND) // mmap.PAGESIZE * mmap.PAGESIZE)
        length = min(high - start + _FAULT_AROUND, len(file)) - offset
        if dirty:
            file.flush(offset, length)
        with suppress(OSError):  # dropping a copy-on-write mapping's pages would lose its changes
            file.madvise(_MADV_PAGEOUT if mode == "c" else mmap.MADV_DONTNEED, offset, length)


def _halves(array: np.ndarray, area: grid.Region) -> Iterator[Any]:
    """Splits `area` until each part spans little of the file."""
    low, high = _bounds(grid.view(array, area))
    if high - low <= _SLAB:
        yield (*area, ...)
        return
    axis = max((a for a, side in enumerate(area) if side.stop - side.start > 1), key=lambda a: abs(array.strides[a]))
    middle = (area[axis].start + area[axis].stop) // 2
    for side in (slice(area[axis].start, middle), slice(middle, area[axis].stop)):
        yield from _halves(array, (*area[:axis], side, *area[axis + 1 :]))


def _bounds(array: np.ndarray) -> tuple[int, int]:
    """The lowest address that the array uses, and the one after its highest."""
    reach = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    first = array.ctypes.data
    return first + sum(r for r in reach if r < 0), first + sum(r for r in reach if r > 0) + array.itemsize


def _file_behind(array: Any) -> tuple[mmap.mmap, str] | None:
    while array is not None:
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array.base, array.mode
        array = getattr(array, "base", None)
    return None
