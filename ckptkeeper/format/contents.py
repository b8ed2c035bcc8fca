"""A step's table of contents: its items, their leaves, and the checksum of every file."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ckptkeeper.format.checksums import TRAILER, decode_json
from ckptkeeper.format.grid import Shape

CONTENTS = "ckptkeeper-contents.json"
DEFAULT_ITEM = "default"

LeafKind = Literal["jax", "numpy", "numpy_scalar", "scalar", "text", "none", "dict", "list", "tuple"]
EMPTY_KINDS = ("none", "dict", "list", "tuple")

FINITE, INFINITE, NAN = 0, 1, 2
"""The worst value that an array holds, as levels that can be compared."""


class Leaf(msgspec.Struct, omit_defaults=True, gc=False):
    """One leaf of a tree, or one node without children."""

    path: tuple[str, ...]
    keys: str
    """A letter for each part of the path: `n` for a name, `i` for an integer key, `s` for a sequence index."""
    kind: LeafKind
    dtype: str = ""
    shape: Shape = ()
    chunk_shape: Shape = msgspec.field(default=(), name="chunk")
    """The shape of each chunk."""
    checksums: bytes = b""
    """Each chunk's checksum, in C order, so that a chunk in the wrong place is noticed."""
    sharding: dict[str, Any] | None = None
    """As in Orbax's `_sharding` file. It names every device, so it is stored once, as `sharding_index`."""
    sharding_index: int | None = None
    committed: bool | None = True
    """None if stock Orbax wrote it, which does not say."""
    weak_type: bool = False
    key_impl: str | None = None
    """Set for a typed PRNG key. The dtype and shape are then those of its key data."""
    text: str = ""
    has_nan: bool = False
    has_inf: bool = False
    """Set only if it has no NaN."""
    above: tuple[str, ...] = ()
    """Never stored. When a subtree is restored, the start of the path, which `path` then lacks."""

    @property
    def name(self) -> str:
        """The array's folder, as Orbax names it."""
        return ".".join(self.above + self.path)

    @property
    def is_array(self) -> bool:
        return bool(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _itemsize(self.dtype) if self.dtype else 0

    @property
    def chunk_bytes(self) -> int:
        """The size of each chunk's file."""
        return math.prod(self.chunk_shape) * _itemsize(self.dtype) + TRAILER


@functools.cache
def _itemsize(dtype: str) -> int:
    """Reads the size from the name, since NumPy is too slow an import for `inspect`. Narrow types take a byte."""
    bits = re.search(r"[0-9]+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


class Item(msgspec.Struct, omit_defaults=True):
    kind: Literal["tree", "json", "files"]
    leaves: list[Leaf] = []
    handler: str | None = None
    """The name of the Orbax handler that reads it, if that is not the usual one for its kind."""
    custom_metadata: Any = None


class Contents(msgspec.Struct):
    items: dict[str, Item]
    files: dict[str, tuple[int, int]]
    """The size and CRC32C of every file that is not a chunk, by its path in the step."""
    shardings: list[dict[str, Any]] = []


def encode_contents(
    items: dict[str, Item], files: dict[str, tuple[int, int]], written: Iterator[tuple[bytes, int]]
) -> bytes:
    """`written` gives the chunks' checksums and the level (`FINITE` to `NAN`) of each array, in the items' order."""
    distinct = {id(leaf.sharding): leaf.sharding for item in items.values() for leaf in item.leaves if leaf.sharding}
    indices = {identity: index for index, identity in enumerate(distinct)}

    def stored(leaf: Leaf) -> Leaf:
        checksums, level = next(written) if leaf.is_array else (b"", FINITE)
        return replace(
            leaf,
            sharding=None,
            sharding_index=indices.get(id(leaf.sharding)),
            checksums=checksums,
            has_nan=level == NAN,
            has_inf=level == INFINITE,
        )

    items = {name: replace(item, leaves=list(map(stored, item.leaves))) for name, item in items.items()}
    return msgspec.json.encode(Contents(items, files, list(distinct.values())))


def decode_contents(data: bytes, path: str) -> Contents:
    contents = decode_json(data, Contents, path)
    shardings: dict[int | None, dict[str, Any]] = dict(enumerate(contents.shardings))
    for item in contents.items.values():
        for leaf in item.leaves:
            leaf.sharding = shardings.get(leaf.sharding_index)
    return contents


def array_folder(item: str, leaf: Leaf) -> str:
    return f"{item}/{leaf.name}" if leaf.name else item


def chunk_key(item: str, leaf: Leaf, cell: Shape) -> str:
    """Returns a chunk's path in its step. `c.0.1`, unlike `c/0/1`, needs no folder to be made for each axis."""
    return f"{array_folder(item, leaf)}/{'.'.join(['c', *map(str, cell)])}"


def tracked_key(process: int) -> str:
    return f"ckptkeeper-tracked-{process}.json"


def label(item: str, path: Iterable[str]) -> str:
    """Returns a leaf's name for messages."""
    return repr("/".join(path if item == DEFAULT_ITEM else (item, *path)) or item)
