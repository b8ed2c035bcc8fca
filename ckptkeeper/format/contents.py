"""A step's table of contents: its items, their leaves, and the checksum of every file."""

import functools
import math
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ckptkeeper.format import grid
from ckptkeeper.format.checksums import TRAILER, decode_json
from ckptkeeper.format.grid import Shape
from ckptkeeper.format.ocdbt import Extent

CONTENTS = "ckptkeeper-contents.json"
DEFAULT_ITEM = "default"

FRAME_HEADER = 16
"""The size of the blosc header that starts each chunk of a compressed array."""
SIZE = struct.Struct("<I")
PACK_PLACE = struct.Struct("<II")
"""An index into the item's packs, and an offset in that pack."""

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
    compressed: bool = False
    """Whether its chunks are blosc frames. A frame may also hold its data as it is."""
    sizes: bytes = b""
    """If it is compressed, each chunk's `SIZE` as stored."""
    packed: bool = False
    """Whether its chunks are in its item's packs, and not in a file each."""
    places: bytes = b""
    """If it is packed, each chunk's `PACK_PLACE`."""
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
    def itemsize(self) -> int:
        return _itemsize(self.dtype)

    @property
    def data_bytes(self) -> int:
        """The size of each chunk's elements."""
        return math.prod(self.chunk_shape) * _itemsize(self.dtype)

    @property
    def chunk_bytes(self) -> int:
        """The size of a chunk that is stored as it is. A compressed one is smaller."""
        return FRAME_HEADER * self.compressed + self.data_bytes + TRAILER

    def stored_size(self, position: int) -> int:
        return SIZE.unpack_from(self.sizes, SIZE.size * position)[0] if self.compressed else self.chunk_bytes

    def checksum(self, position: int) -> bytes:
        return self.checksums[TRAILER * position : TRAILER * (position + 1)]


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
    packs: list[tuple[str, int]] = []
    """The name and size of each file that holds the chunks of small arrays."""

    def extent(self, leaf: Leaf, cell: Shape, position: int) -> Extent:
        """Returns where a chunk is stored, relative to the item's folder."""
        if not leaf.packed:
            return Extent(chunk_name(leaf, cell), 0, leaf.stored_size(position))
        pack, offset = PACK_PLACE.unpack_from(leaf.places, PACK_PLACE.size * position)
        return Extent(self.packs[pack][0], offset, leaf.stored_size(position))

    def chunk_files(self) -> Iterator[tuple[str, int]]:
        """Yields the name and size of each file that holds chunks."""
        yield from self.packs
        for leaf in self.leaves:
            if leaf.is_array and not leaf.packed:
                for position, cell in enumerate(grid.cells(grid.whole(leaf.shape), leaf.chunk_shape)):
                    yield chunk_name(leaf, cell), leaf.stored_size(position)


class Contents(msgspec.Struct):
    items: dict[str, Item]
    files: dict[str, tuple[int, int]]
    """The size and CRC32C of every file that holds no chunks, by its path in the step."""
    shardings: list[dict[str, Any]] = []


def encode_contents(items: dict[str, Item], files: dict[str, tuple[int, int]]) -> bytes:
    distinct = {id(leaf.sharding): leaf.sharding for item in items.values() for leaf in item.leaves if leaf.sharding}
    indices = {identity: index for index, identity in enumerate(distinct)}

    def stored(leaf: Leaf) -> Leaf:
        return replace(leaf, sharding=None, sharding_index=indices.get(id(leaf.sharding)))

    items = {name: replace(item, leaves=list(map(stored, item.leaves))) for name, item in items.items()}
    return msgspec.json.encode(Contents(items, files, list(distinct.values())))


def decode_contents(data: bytes, path: str) -> Contents:
    contents = decode_json(data, Contents, path)
    shardings: dict[int | None, dict[str, Any]] = dict(enumerate(contents.shardings))
    for item in contents.items.values():
        for leaf in item.leaves:
            leaf.sharding = shardings.get(leaf.sharding_index)
    return contents


def in_array_folder(leaf: Leaf, file: str) -> str:
    """Returns the path, in its item, of one of an array's files."""
    name = leaf.name
    return f"{name}/{file}" if name else file


def chunk_name(leaf: Leaf, cell: Shape) -> str:
    """Returns a chunk's path in its item. `c.0.1`, unlike `c/0/1`, needs no folder to be made for each axis."""
    return in_array_folder(leaf, ".".join(["c", *map(str, cell)]))


def pack_name(process: int, number: int) -> str:
    return f"ckptkeeper-pack-{process}-{number}"


def tracked_key(process: int) -> str:
    return f"ckptkeeper-tracked-{process}.json"


def label(item: str, path: Iterable[str]) -> str:
    """Returns a leaf's name for messages."""
    return repr("/".join(path if item == DEFAULT_ITEM else (item, *path)) or item)
