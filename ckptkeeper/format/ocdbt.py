"""Writing the index of a packed item, in OCDBT, the key-value format that stock Orbax uses by default.

The index is a manifest and one B+tree node. It only points into files that are already written, so no array data
passes through it and the processes need not talk. tensorstore documents the format, and cross-read tests guard it.
"""

import functools
import secrets
import struct
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ckptkeeper.format.checksums import TRAILER, crc32c

MANIFEST = "manifest.ocdbt"

MANIFEST_MAGIC, NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
HEADER = struct.Struct("<4sQBB")
ZSTD = 1
_INLINE_LIMIT, _NODE_LIMIT, _ARITY_LOG2 = 1024, 100_000_000, 4  # as Orbax sets them; they bind only later writers


class Extent(NamedTuple):
    """Some bytes of a file."""

    file: str
    start: int
    size: int


def index_files(values: Mapping[str, bytes | Extent]) -> dict[str, bytes]:
    """Returns the files of a database with these values, by name. An extent's file is relative to their folder."""
    entries = sorted((key.encode(), value) for key, value in values.items())
    extents = [value for _, value in entries if isinstance(value, Extent)]
    numbers = {file: number for number, file in enumerate(dict.fromkeys(extent.file for extent in extents))}
    node = _enveloped(
        NODE_MAGIC,
        b"\0",  # the height of a leaf node
        _file_table(list(numbers)),
        _varints([len(entries)]),
        bytes(len(entries) - 1),  # no key shares a prefix with the one before; zstd makes up for that
        _varints(len(key) for key, _ in entries),
        *(key for key, _ in entries),
        _varints(value.size if isinstance(value, Extent) else len(value) for _, value in entries),
        bytes(isinstance(value, Extent) for _, value in entries),
        _varints(numbers[extent.file] for extent in extents),
        _varints(extent.start for extent in extents),
        *(value for _, value in entries if not isinstance(value, Extent)),
    )
    identity = secrets.token_bytes(16)
    node_file = f"ckptkeeper-index-{identity[:8].hex()}"  # tensorstore caches nodes by name, and a path may be reused
    manifest = _enveloped(
        MANIFEST_MAGIC,
        identity,
        _varints([0, _INLINE_LIMIT, _NODE_LIMIT, _ARITY_LOG2, ZSTD]),  # 0: this file lists the versions itself
        bytes(4),  # zstd's default level
        _file_table([node_file]),
        _varints([1, 1, 0]),  # one version, of generation 1, whose root has height 0
        _varints([0, 0, len(node)]),  # the root's file, offset and size
        _varints([len(entries), len(node), sum(extent.size for extent in extents)]),
        struct.pack("<Q", time.time_ns()),
        b"\0",  # no older versions
    )
    return {MANIFEST: manifest, node_file: node}


def _file_table(files: list[str]) -> bytes:
    names = [file.encode() for file in files]
    no_prefixes, no_base_paths = bytes(max(0, len(names) - 1)), bytes(len(names))
    return b"".join([_varints([len(names)]), no_prefixes, _varints(map(len, names)), no_base_paths, *names])


def _enveloped(magic: bytes, *parts: bytes) -> bytes:
    import zstandard  # the command line imports this module, and never writes an index

    body = zstandard.compress(b"".join(parts), 1)
    data = HEADER.pack(magic, HEADER.size + len(body) + TRAILER, 0, ZSTD) + body
    return data + crc32c(data).to_bytes(TRAILER, "little")


def _varints(numbers: Iterable[int]) -> bytes:
    return b"".join(map(_varint, numbers))


@functools.lru_cache(maxsize=4096)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
