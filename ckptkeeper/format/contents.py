"""A step's table of contents: its items, their leaves, and the checksum of every file."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from ckptkeeper.format.grid import Shape

CONTENTS = "ckptkeeper-contents.json"
DEFAULT_ITEM = "default"

LeafKind = Literal["jax", "numpy", "numpy_scalar", "scalar", "text", "none", "dict", "list", "tuple"]
EMPTY_KINDS = ("none", "dict", "list", "tuple")


class Leaf(msgspec.Struct, omit_defaults=True):
    """One leaf of a tree, or one node without children."""

    path: tuple[str, ...]
    keys: str
    """A letter for each part of the path: `n` for a name, `i` for an integer key, `s` for a sequence index."""
    kind: LeafKind
    dtype: str = ""
    shape: Shape = ()
    chunk: Shape = ()
    checksums: list[int] = []
    """One for each chunk, in C order. They tie a chunk to its place."""
    sharding: dict[str, Any] | None = None
    """As in Orbax's `_sharding` file."""
    committed: bool | None = True
    """None if stock Orbax wrote it, which does not say."""
    weak_type: bool = False
    key_impl: str | None = None
    """Set for a typed PRNG key. The dtype and shape are then those of its key data."""
    text: str = ""
    has_nan: bool = False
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
        from ckptkeeper.format.chunks import dtype_named  # NumPy is too slow an import for `inspect RUN`

        return math.prod(self.shape) * dtype_named(self.dtype).itemsize if self.is_array else 0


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


def array_folder(item: str, leaf: Leaf) -> str:
    return f"{item}/{leaf.name}" if leaf.name else item


def chunk_key(item: str, leaf: Leaf, cell: Shape) -> str:
    """Chunks are named `c.0.1`, not `c/0/1`: it saves making and syncing a folder for each axis."""
    return f"{array_folder(item, leaf)}/{'.'.join(['c', *map(str, cell)])}"


def tracked_key(process: int) -> str:
    return f"ckptkeeper-tracked-{process}.json"


def label(item: str, path: Iterable[str]) -> str:
    """A leaf as messages name it."""
    return repr("/".join(path if item == DEFAULT_ITEM else (item, *path)) or item)
