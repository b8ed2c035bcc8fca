"""Arrays that lie in a file as plain C-order bytes, as in safetensors and msgpack files. They are read in slabs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.checksums import reread_if_damaged
from ckptkeeper.format.contents import DEFAULT_ITEM, Item, Leaf, LeafKind
from ckptkeeper.format.reading import Checkpoint, Take
from ckptkeeper.storage import Store
from ckptkeeper.units import KiB

_MOST_AXES = 32  # NumPy 1's limit
_MOST_ELEMENTS = 2**48
_WIDE = ("int64", "uint64", "float64", "complex128")


class Span(NamedTuple):
    key: str
    start: int
    size: int


Source = Sequence[Span] | bytes
"""Where an array's bytes are, or for a single number the bytes themselves."""
Sources = Mapping[tuple[str, ...], Source]
"""By the leaves' paths."""


def kind_for(dtype: str) -> LeafKind:
    """What an array comes back as if its file does not say. JAX would narrow 64 bits, so those stay with NumPy."""
    return "numpy" if dtype in _WIDE else "jax"


def is_possible(shape: Sequence[Any]) -> bool:
    """Whether a shape from a file could be an array's. The file's size does not bound that of an empty array."""
    are_lengths = len(shape) <= _MOST_AXES and all(type(length) is int and length >= 0 for length in shape)
    return are_lengths and math.prod(filter(None, shape)) <= _MOST_ELEMENTS


def array_leaf(store: Store, path: tuple[str, ...], keys: str, dtype: str, shape: grid.Shape) -> Leaf:
    leaf = Leaf(path, keys, kind_for(dtype), dtype, shape, tuple(max(1, length) for length in shape), committed=False)
    if leaf.nbytes > store.read_size:
        elements = store.read_size * math.prod(shape) // leaf.nbytes
        leaf.chunk_shape = grid.chunk_shape(shape, shape, elements, tuple(range(len(shape))), True)
    return leaf


def read_slab(
    store: Store, sources: Sources, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take
) -> None:
    area, dtype = grid.region(cell, leaf.shape, leaf.chunk_shape), chunks.dtype_named(leaf.dtype)
    source, shape = sources[leaf.above + leaf.path], grid.extent(area)
    start = grid.position(grid.origin(area), leaf.shape, (1,) * len(shape)) * dtype.itemsize
    parts = [] if isinstance(source, bytes) else _parts(source, start, math.prod(shape) * dtype.itemsize)
    if len(parts) == 1:
        data: bytes | memoryview = _read(store, parts[0], buffer)
    else:
        data = source if isinstance(source, bytes) else b"".join(bytes(_read(store, part, buffer)) for part in parts)
    take(area, np.frombuffer(data, dtype).reshape(shape))


def _parts(spans: Sequence[Span], start: int, size: int) -> list[Span]:
    """Where a stretch of an array's bytes is."""
    parts = []
    for span in spans:
        if size and start < span.size:
            parts.append(Span(span.key, span.start + start, min(size, span.size - start)))
            size -= parts[-1].size
        start = max(0, start - span.size)
    return parts


def _read(store: Store, span: Span, buffer: chunks.ThreadBuffer) -> memoryview:
    def read() -> memoryview:
        try:
            data = store.read_range(span.key, span.start, span.size, buffer.take(span.size + 8 * KiB).data)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{store.path(span.key)} is missing.") from None
        if len(data) < span.size:
            raise DamagedCheckpoint(f"{store.path(span.key)} is shorter than {span.start + span.size} bytes.")
        return data

    return reread_if_damaged(read)


class RawCheckpoint(Checkpoint):
    """One tree, as its default item. `folder` is a file, or a folder of them."""

    checksummed = False

    def __init__(self, store: Store, folder: str, leaves: list[Leaf], sources: Sources, metadata: Any = None) -> None:
        self.store, self.folder, self._sources = store, folder, sources
        self.chunk_copies = 1
        self.items = {DEFAULT_ITEM: Item("tree", leaves, custom_metadata=metadata)}

    @property
    def keys(self) -> set[str]:
        """The files that hold its arrays."""
        return {span.key for source in self._sources.values() if not isinstance(source, bytes) for span in source}

    def read_chunk(self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        read_slab(self.store, self._sources, leaf, cell, buffer, take)
