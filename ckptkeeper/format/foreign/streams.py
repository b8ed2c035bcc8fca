"""Decoding a stock chunk piece by piece. It can be a whole 2 GB leaf, which tensorstore would hold twice over."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import zstandard

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.checksums import TRAILER, crc32c
from ckptkeeper.format.foreign.layouts import Layout
from ckptkeeper.format.reading import read_required
from ckptkeeper.storage import Store
from ckptkeeper.units import MiB

PIECE = 4 * MiB
"""How much is decoded at a time."""

_INDEX_ENTRY = struct.Struct("<QQ")
_NO_CHUNK = 2**64 - 1


@dataclass
class Stream:
    """The stretch from `start` to `end` of a file, or of `data` if that is at hand. Reading moves `start` on."""

    store: Store
    key: str
    start: int
    end: int
    data: bytes | None = None

    def part(self, start: int, size: int) -> "Stream":
        if not self.start <= start <= self.end - size:
            raise self.damage("is shorter than its index says")
        return Stream(self.store, self.key, start, start + size, self.data)

    def read(self, limit: int = PIECE) -> bytes:
        start, size = self.start, min(limit, self.end - self.start)
        self.start += size
        if self.data is not None or not size:
            return (self.data or b"")[start : start + size]
        data = read_required(self.store, self.key, size, start)
        if len(data) < size:
            raise self.damage(f"is shorter than {self.end} bytes")
        return data

    def readinto(self, out: memoryview) -> int:
        data = self.read(len(out))
        out[: len(data)] = data
        return len(data)

    def damage(self, fault: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self.store.path(self.key)} {fault}.")


def chunk_in(value: Stream, layout: Layout, cell: grid.Shape) -> Stream | None:
    """The chunk's part of the value under its key. None if it was never written."""
    counts = layout.chunks_in_shard
    if counts is None:
        return value
    size = math.prod(counts) * _INDEX_ENTRY.size + TRAILER
    index = value.part(value.end - size, size).read(size)
    if crc32c(index[:-TRAILER]).to_bytes(TRAILER, "little") != index[-TRAILER:]:
        raise value.damage("has a wrong checksum in its index")
    inner = tuple(at % count for at, count in zip(cell, counts, strict=True))
    start, size = _INDEX_ENTRY.unpack_from(index, _INDEX_ENTRY.size * grid.position(inner, counts, (1,) * len(counts)))
    return None if start == _NO_CHUNK else value.part(value.start + start, size)


def pieces(layout: Layout) -> Iterator[grid.Region]:
    """The parts of a chunk, in the order of their bytes."""
    return grid.slabs(layout.chunk_shape, PIECE // chunks.dtype_named(layout.dtype).itemsize)


def decode(chunk: Stream, layout: Layout, buffer: chunks.ThreadBuffer) -> Iterator[tuple[grid.Region, np.ndarray]]:
    """Each of `pieces`, with its elements. They are valid until the next one is asked for."""
    dtype = chunks.dtype_named(layout.dtype)
    reader = zstandard.ZstdDecompressor().stream_reader(chunk, chunk.store.read_size) if layout.compressed else chunk
    try:
        for area in pieces(layout):
            memory, done = buffer.take(math.prod(grid.extent(area)) * dtype.itemsize), 0
            while done < len(memory):
                count = reader.readinto(memory[done:].data)
                if not count:
                    raise chunk.damage("holds a chunk that ends too soon")
                done += count
            yield area, memory.view(dtype).reshape(grid.extent(area))
        if reader.read(1):
            raise chunk.damage("holds a chunk that is longer than its shape")
    except zstandard.ZstdError as error:
        raise chunk.damage(f"holds a chunk that cannot be decoded: {error}") from None
