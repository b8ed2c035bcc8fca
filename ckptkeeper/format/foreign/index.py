"""Reading the index of an OCDBT database, as tensorstore documents it: a manifest, and a B+tree of keys."""

import io
import itertools
import re
import struct
from typing import NamedTuple

import zstandard

from ckptkeeper.errors import DamagedCheckpoint, StateMismatch
from ckptkeeper.format.checksums import TRAILER, crc32c
from ckptkeeper.format.foreign.streams import Stream
from ckptkeeper.format.ocdbt import HEADER, MANIFEST, MANIFEST_MAGIC, NODE_MAGIC, ZSTD
from ckptkeeper.format.reading import read_required, stays_inside
from ckptkeeper.storage import Store, join
from ckptkeeper.units import MiB

_LARGEST_NODE = 256 * MiB  # Orbax splits a node at 100 MB
_NUMBERED_MANIFEST = re.compile(r"manifest\.[0-9a-f]{16}")
_NO_ROOT = 2**64 - 1


class _File(NamedTuple):
    path: str
    base: str
    """The start of `path`, which also goes before the paths that a node in this file names."""


class _Node(NamedTuple):
    file: _File
    start: int
    size: int
    prefix: bytes = b""
    """What all its keys begin with, which it leaves out."""


def read_index(store: Store, folder: str) -> dict[str, Stream]:
    """Where the newest version of the database keeps each value."""
    index: dict[str, Stream] = {}
    seen: set[tuple[str, int]] = set()
    try:
        pending = _roots(store, folder, MANIFEST)
        while pending:
            node = pending.pop()
            if (node.file.path, node.start) in seen:
                raise ValueError("it is not a tree")
            seen.add((node.file.path, node.start))
            pending += _read_node(store, folder, node, index)
    except (ValueError, IndexError, OverflowError, struct.error, zstandard.ZstdError) as error:
        raise DamagedCheckpoint(f"{store.path(folder)} has an OCDBT index that cannot be read: {error}.") from None
    return index


def _roots(store: Store, folder: str, name: str) -> list[_Node]:
    """The newest version's root, unless the database is empty."""
    fields = _Fields(store, join(folder, name), MANIFEST_MAGIC, 0, _LARGEST_NODE)
    fields.take(16)  # the database's id
    is_numbered = fields.numbers(3)[0]  # and two limits
    fields.take(1)  # the arity of the tree of versions
    if fields.number() == ZSTD:
        fields.take(4)  # its level
    if is_numbered and name == MANIFEST:
        names = [entry.name for entry in store.entries(folder) if _NUMBERED_MANIFEST.fullmatch(entry.name)]
        return _roots(store, folder, max(names)) if names else []
    files, count = fields.files(""), fields.number()
    fields.numbers(count)  # the generations
    fields.take(count)  # the heights
    file, start, size = (fields.numbers(count)[-1] for _ in range(3))
    return [] if size == _NO_ROOT else [_Node(files[file], start, size)]


def _read_node(store: Store, folder: str, node: _Node, index: dict[str, Stream]) -> list[_Node]:
    """Adds a leaf's values to `index`. Returns the children of any other node."""
    fields = _Fields(store, join(folder, node.file.path), NODE_MAGIC, node.start, min(node.size, _LARGEST_NODE))
    height, files, count = fields.take(1)[0], fields.files(node.file.base), fields.number()
    shared, rest = fields.numbers(count - 1), fields.numbers(count)
    common = fields.numbers(count) if height else []
    keys = fields.names(shared, rest)
    if height:
        columns = zip(keys, common, *(fields.numbers(count) for _ in range(3)), strict=True)
        return [_Node(files[file], at, size, node.prefix + key[:length]) for key, length, file, at, size in columns]
    sizes, in_files = fields.numbers(count), list(map(bool, fields.take(count)))
    places = zip(*(fields.numbers(sum(in_files)) for _ in range(2)), strict=True)
    for key, size, is_in_a_file in zip(keys, sizes, in_files, strict=True):
        name = (node.prefix + key).decode(errors="replace")
        if is_in_a_file:
            file, start = next(places)
            index[name] = Stream(store, join(folder, files[file].path), start, start + size)
        else:
            index[name] = Stream(store, join(folder, name), 0, size, fields.take(size))
    return []


class _Fields:
    """The checked and unpacked body of a manifest or a node, read from front to back."""

    def __init__(self, store: Store, key: str, magic: bytes, start: int, limit: int) -> None:
        data, self._path = read_required(store, key, limit, start), store.path(key)
        if not data.startswith(magic) or crc32c(data[:-TRAILER]).to_bytes(TRAILER, "little") != data[-TRAILER:]:
            raise DamagedCheckpoint(f"{self._path} cannot be read: it is cut short, or has a wrong checksum.")
        _, _, version, compression = HEADER.unpack_from(data)
        if version or compression > ZSTD:
            raise StateMismatch(f"{self._path} is in a newer OCDBT format. Restore it with Orbax, or upgrade.")
        body = data[HEADER.size : -TRAILER]
        if compression:
            blocks = zstandard.ZstdDecompressor().read_to_iter(body)
            body = b"".join(itertools.islice(blocks, _LARGEST_NODE // zstandard.DECOMPRESSION_RECOMMENDED_OUTPUT_SIZE))
        self._body = io.BytesIO(body)

    def take(self, size: int) -> bytes:
        data = self._body.read(size)
        if len(data) < size:
            raise ValueError("it ends too soon")
        return data

    def number(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    def numbers(self, count: int) -> list[int]:
        return [self.number() for _ in range(count)]

    def names(self, shared: list[int], rest: list[int]) -> list[bytes]:
        """Each begins with `shared` bytes of the one before."""
        names = [b""]
        for length, more in zip([0, *shared], rest, strict=False):
            names.append(names[-1][:length] + self.take(more))
        return names[1:]

    def files(self, base: str) -> list[_File]:
        count = self.number()
        shared, rest, bases = self.numbers(count - 1), self.numbers(count), self.numbers(count)
        paths = zip(self.names(shared, rest), bases, strict=True)
        files = [_File(base + path.decode(), base + path[:length].decode()) for path, length in paths]
        if not all(stays_inside(file.path) for file in files if file.path):
            raise DamagedCheckpoint(f"{self._path} names a file outside its folder.")
        return files
