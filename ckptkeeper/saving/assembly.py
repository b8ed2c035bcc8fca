"""Putting together what the processes wrote: the step's table of contents and its other metadata."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ckptkeeper.format import grid, orbax_files
from ckptkeeper.format.checksums import TRAILER, crc32c, require_readable
from ckptkeeper.format.contents import (
    CONTENTS,
    FINITE,
    INFINITE,
    NAN,
    PACK_PLACE,
    SIZE,
    Item,
    Leaf,
    encode_contents,
    label,
    pack_name,
)
from ckptkeeper.format.reading import METADATA_LIMIT
from ckptkeeper.saving.cutting import Chunk

_ROW = struct.Struct("<IIIBQII")
_NAMED_LEAVES = 500
"""A record names at most this many leaves that are not finite, the largest first, so that it stays small."""


class Part(msgspec.Struct, array_like=True):
    """What one process made durable. Arrays are numbered in the order of the step's items and leaves."""

    chunks: bytes
    """From `rows_of`."""
    files: dict[str, tuple[int, int]]
    linkable_items: list[str]


def rows_of(own: list[Chunk]) -> bytes:
    """Returns a compact row for each chunk. The primary process holds the rows of all processes at once."""
    rows = ((x.array, x.position, x.checksum, x.nonfinite, x.stored_size, x.pack, x.offset) for x in own)
    return b"".join(_ROW.pack(*row) for row in rows)


class Assembled(NamedTuple):
    files: dict[str, bytes]
    """The metadata files, which are still to be written."""
    contents_crc32c: int
    item_bytes: dict[str, int]
    compression_gain: int
    nan_leaves: int
    nonfinite: dict[str, tuple[int, int]]
    linkable_items: list[str]


def assemble(
    items: dict[str, Item],
    json_files: dict[str, bytes],
    parts: list[Part],
    metrics: Any,
    custom_metadata: Mapping[str, Any],
    times: tuple[float, float],
) -> Assembled:
    """Returns the step's metadata, from its `items` and the processes' `parts`. Changes neither."""
    items = _as_stored(items, parts)
    faulty = [(name, leaf) for name, item in items.items() for leaf in item.leaves if leaf.has_nan or leaf.has_inf]
    nonfinite = {label(name, leaf.path): (NAN if leaf.has_nan else INFINITE, leaf.nbytes) for name, leaf in faulty}
    largest = sorted(nonfinite.items(), key=lambda entry: -entry[1][1])[:_NAMED_LEAVES]

    files = json_files | orbax_files.step_files(items, metrics, custom_metadata, *times)
    listed = {key: (len(data), crc32c(data)) for key, data in files.items()}
    listed |= {key: entry for part in parts for key, entry in part.files.items()}
    files[CONTENTS] = require_readable(encode_contents(items, listed), METADATA_LIMIT, "The table of contents")

    sizes = {name: sum(size for _, size in item.chunk_files()) for name, item in items.items()}
    for key, (size, _) in listed.items():
        item = key.partition("/")[0]
        if item in sizes:
            sizes[item] += size
    compressed = (leaf for item in items.values() for leaf in item.leaves if leaf.compressed)
    gain = sum(leaf.chunk_bytes - size for leaf in compressed for (size,) in SIZE.iter_unpack(leaf.sizes))
    linkable = sorted({item for part in parts for item in part.linkable_items})
    nan_leaves = sum(leaf.has_nan for _, leaf in faulty)
    return Assembled(files, crc32c(files[CONTENTS]), sizes, gain, nan_leaves, dict(largest), linkable)


class _ArrayTable:
    """Collects what is known of an array's chunks."""

    def __init__(self, item: str, leaf: Leaf) -> None:
        count = grid.count(leaf.shape, leaf.chunk_shape)
        self.item, self.leaf, self.level = item, leaf, FINITE
        self.writes, self.checksums = bytearray(count), bytearray(TRAILER * count)
        self.sizes = bytearray(SIZE.size * count * leaf.compressed)
        self.places = bytearray(PACK_PLACE.size * count * leaf.packed)

    def stored_leaf(self) -> Leaf:
        if self.writes.count(1) != len(self.writes):
            raise AssertionError("The processes did not write each chunk exactly once.")
        return replace(
            self.leaf,
            checksums=bytes(self.checksums),
            sizes=bytes(self.sizes),
            places=bytes(self.places),
            has_nan=self.level == NAN,
            has_inf=self.level == INFINITE,
        )


def _as_stored(items: dict[str, Item], parts: list[Part]) -> dict[str, Item]:
    """Returns the items with their packs, and with each chunk's checksum, size and place."""
    tables = [_ArrayTable(name, leaf) for name, item in items.items() for leaf in item.leaves if leaf.is_array]
    packs: dict[str, dict[tuple[int, int], list[int]]] = {name: {} for name in items}  # each one's index and size
    for process, part in enumerate(parts):
        for array, position, checksum, level, size, number, offset in _ROW.iter_unpack(part.chunks):
            table = tables[array]
            table.writes[position] += 1
            table.level = max(table.level, level)
            SIZE.pack_into(table.checksums, TRAILER * position, checksum)
            if table.sizes:
                SIZE.pack_into(table.sizes, SIZE.size * position, size)
            if table.places:
                pack = packs[table.item].setdefault((process, number), [len(packs[table.item]), 0])
                pack[1] += size
                PACK_PLACE.pack_into(table.places, PACK_PLACE.size * position, pack[0], offset)
    stored = (table.stored_leaf() for table in tables)
    return {
        name: replace(
            item,
            leaves=[next(stored) if leaf.is_array else leaf for leaf in item.leaves],
            packs=[(pack_name(*pack), size) for pack, (_, size) in packs[name].items()],
        )
        for name, item in items.items()
    }
