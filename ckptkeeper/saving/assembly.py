"""Putting together what the processes wrote: the step's table of contents and its other metadata."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ckptkeeper.format import grid, orbax_files
from ckptkeeper.format.checksums import crc32c, require_readable
from ckptkeeper.format.contents import CONTENTS, FINITE, NAN, Item, encode_contents, label
from ckptkeeper.format.reading import METADATA_LIMIT
from ckptkeeper.saving.cutting import Chunk

_ROW = struct.Struct("<IIIB")
_NAMED_LEAVES = 500
"""A record names at most this many leaves that are not finite, the largest first, so that it stays small."""


class Part(msgspec.Struct, array_like=True):
    """What one process made durable. Arrays are numbered in the order of the step's items and leaves."""

    chunks: bytes
    """From `pack`."""
    files: dict[str, tuple[int, int]]
    linkable_items: list[str]


def pack(own: list[Chunk]) -> bytes:
    """Returns a compact row for each chunk. The primary process holds the rows of all processes at once."""
    return b"".join(_ROW.pack(chunk.array, chunk.position, chunk.checksum, chunk.nonfinite) for chunk in own)


class Assembled(NamedTuple):
    files: dict[str, bytes]
    """The metadata files, which are still to be written."""
    contents_crc32c: int
    item_bytes: dict[str, int]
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
    arrays = [(name, leaf) for name, item in items.items() for leaf in item.leaves if leaf.is_array]
    writes = [bytearray(grid.count(leaf.shape, leaf.chunk_shape)) for _, leaf in arrays]
    checksums = [np.zeros(len(counts), "<u4") for counts in writes]
    levels = [FINITE] * len(arrays)
    for part in parts:
        for array, position, checksum, level in _ROW.iter_unpack(part.chunks):
            checksums[array][position] = checksum
            levels[array] = max(levels[array], level)
            writes[array][position] += 1
    if any(counts.count(1) != len(counts) for counts in writes):
        raise AssertionError("The processes did not write each chunk exactly once.")
    nonfinite = {
        label(item, leaf.path): (level, leaf.nbytes)
        for (item, leaf), level in zip(arrays, levels, strict=True)
        if level != FINITE
    }
    largest = sorted(nonfinite.items(), key=lambda entry: -entry[1][1])[:_NAMED_LEAVES]

    files = json_files | orbax_files.step_files(items, metrics, custom_metadata, *times)
    listed = {key: (len(data), crc32c(data)) for key, data in files.items()}
    listed |= {key: entry for part in parts for key, entry in part.files.items()}
    written = zip((array.tobytes() for array in checksums), levels, strict=True)
    files[CONTENTS] = require_readable(encode_contents(items, listed, written), METADATA_LIMIT, "The table of contents")

    sizes = dict.fromkeys(items, 0)
    for key, (size, _) in listed.items():
        item = key.partition("/")[0]
        if item in sizes:
            sizes[item] += size
    for (item, leaf), counts in zip(arrays, writes, strict=True):
        sizes[item] += len(counts) * leaf.chunk_bytes
    linkable = sorted({item for part in parts for item in part.linkable_items})
    return Assembled(files, crc32c(files[CONTENTS]), sizes, levels.count(NAN), dict(largest), linkable)
