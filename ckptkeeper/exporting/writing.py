"""Writing one safetensors file from chunks of any shape, which arrive in any order."""

import itertools
import math
import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ckptkeeper.exporting.tensors import Tensor
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.foreign.safetensors import encode_header
from ckptkeeper.format.reading import Take
from ckptkeeper.storage import uncached
from ckptkeeper.threads import batches, map_parallel
from ckptkeeper.units import MiB

ReadChunk = Callable[[str, Leaf, grid.Shape, chunks.ThreadBuffer, Take], None]
"""As `Checkpoint.read_chunk`."""

WINDOW = 4 * MiB
"""How much of the file one thread converts or maps at a time."""
_BETWEEN_SYNCS = 256 * MiB  # dirty pages count against the job's memory until they are written out

_Band = tuple[Tensor, int, list[grid.Shape]]
"""A tensor, where it starts in the file, and those of its chunks that share their rows."""


def write_file(
    path: Path,
    tensors: list[Tensor],
    metadata: dict[str, str],
    read_chunk: ReadChunk,
    threads: int,
    progress: Callable[[int], object],
) -> None:
    """Fills an empty file, durably. The header comes last, so that no reader takes a part of the file for all of it."""
    header, buffer = encode_header([tensor.written for tensor in tensors], metadata), chunks.ThreadBuffer()
    starts = list(itertools.accumulate((tensor.written.nbytes for tensor in tensors), initial=len(header)))
    with open(path, "r+b", buffering=0) as file:
        file.truncate(starts[-1])
        if hasattr(os, "posix_fallocate"):  # a full disk would otherwise be a SIGBUS in a mapping
            os.posix_fallocate(file.fileno(), 0, starts[-1])

        def copy(task: tuple[Tensor, int, grid.Shape]) -> None:
            tensor, start, cell = task
            put = partial(_put, file.fileno(), tensor.written, start, progress)
            read_chunk(tensor.item, tensor.source, cell, buffer, put)

        for batch in batches(_bands(tensors, starts), _band_bytes, _BETWEEN_SYNCS):
            map_parallel(copy, [(tensor, start, cell) for tensor, start, cells in batch for cell in cells], threads)
            uncached.sync(str(path))
        _write_at(file.fileno(), memoryview(header), 0)
    uncached.sync(str(path))


def _bands(tensors: list[Tensor], starts: list[int]) -> Iterator[_Band]:
    """A band's chunks share pages of the file, which a sync in its middle would write twice."""
    for tensor, start in zip(tensors, starts, strict=False):
        cells = grid.cells(grid.whole(tensor.source.shape), tensor.source.chunk_shape)
        for _, band in itertools.groupby(cells, lambda cell: cell[:1]):
            yield tensor, start, list(band)


def _band_bytes(band: _Band) -> int:
    return len(band[2]) * band[0].source.chunk_bytes


def _put(
    descriptor: int, leaf: Leaf, start: int, progress: Callable[[int], object], area: grid.Region, values: np.ndarray
) -> None:
    """Writes `values` as a region of the tensor that begins at `start`."""
    dtype = chunks.dtype_named(leaf.dtype)
    strides = [dtype.itemsize * math.prod(leaf.shape[axis + 1 :]) for axis in range(len(leaf.shape))]
    for part in _windows(grid.extent(area), strides):
        piece = grid.view(values, part)
        first = start + sum(
            at * stride for at, stride in zip(grid.origin(grid.moved(part, area)), strides, strict=True)
        )
        span = dtype.itemsize + sum((length - 1) * stride for length, stride in zip(piece.shape, strides, strict=True))
        if span == piece.size * dtype.itemsize:
            _write_at(descriptor, np.ascontiguousarray(piece, dtype).reshape(-1).view(np.uint8).data, first)
        else:  # a shard of columns is thousands of short runs
            lead = first % mmap.ALLOCATIONGRANULARITY
            memory = mmap.mmap(descriptor, lead + span, offset=first - lead)
            np.copyto(np.ndarray(piece.shape, dtype, memory, lead, strides), piece, casting="unsafe")
        progress(piece.size * dtype.itemsize)


def _windows(shape: grid.Shape, strides: list[int]) -> Iterator[grid.Region]:
    """Cuts a region into parts that each lie within about `WINDOW` bytes of the file."""
    step = tuple(max(1, min(length, WINDOW // stride)) for length, stride in zip(shape, strides, strict=True))
    return (grid.region(cell, shape, step) for cell in grid.cells(grid.whole(shape), step))


def _write_at(descriptor: int, data: memoryview, start: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], start + done)
