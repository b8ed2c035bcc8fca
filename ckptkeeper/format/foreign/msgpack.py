"""The tree in a msgpack file that Flax or early Orbax wrote.

Their readers import JAX and hold the whole file twice over. This one notes where each array lies, and skips it.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ckptkeeper.errors import DamagedCheckpoint, StateMismatch
from ckptkeeper.format import dtypes
from ckptkeeper.format.contents import Leaf, LeafKind
from ckptkeeper.format.foreign import raw
from ckptkeeper.format.reading import read_required
from ckptkeeper.storage import Store
from ckptkeeper.units import KiB, MiB, format_size

DEEPEST = 64
MOST_VALUES = 250_000
MOST_TEXT = 16 * MiB

_BLOCK = 64 * KiB
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZED = {  # what follows, and the format of its length
    **{0xC4 + at: ("bytes", form) for at, form in enumerate("BHI")},
    **{0xC7 + at: ("extension", form) for at, form in enumerate("BHI")},
    **{0xD9 + at: ("text", form) for at, form in enumerate("BHI")},
    **{0xDC + at: ("list", form) for at, form in enumerate("HI")},
    **{0xDE + at: ("map", form) for at, form in enumerate("HI")},
}
_ARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4
_CUT_UP = "__msgpack_chunked_array__"
"""Marks a map that stands for one array, which was too large for msgpack."""
_EMPTY: dict[type, LeafKind] = {type(None): "none", dict: "dict", list: "list", tuple: "tuple"}


class _Array(NamedTuple):
    dtype: str
    shape: list[Any]
    spans: list[raw.Span]
    is_scalar: bool = False


class Tree(NamedTuple):
    leaves: list[Leaf]
    sources: dict[tuple[str, ...], raw.Source]


def read_tree(store: Store, key: str) -> Tree:
    parser = _Parser(store, key)
    root = parser.value(0)
    if parser.position != parser.size:
        raise parser.damage("has bytes after its tree")
    tree = Tree([], {})
    for path, keys, value in _flatten(root, (), ""):
        leaf, source = _leaf(parser, path, keys, value)
        tree.leaves.append(leaf)
        tree.sources[path] = source
    return tree


def _flatten(value: Any, path: tuple[str, ...], keys: str) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    if type(value) not in _EMPTY or not value:
        yield path, keys, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        kind = "s" if not isinstance(value, dict) else "i" if type(key) is int else "n"
        yield from _flatten(child, (*path, str(key)), keys + kind)


def _leaf(parser: "_Parser", path: tuple[str, ...], keys: str, value: Any) -> tuple[Leaf, raw.Source]:
    name = repr("/".join(path))
    if type(value) in _EMPTY:
        return Leaf(path, keys, _EMPTY[type(value)]), b""
    if isinstance(value, str):
        return Leaf(path, keys, "text", text=value), b""
    if isinstance(value, raw.Span):
        raise parser.refusal(f"holds plain bytes as {name}")
    if not isinstance(value, _Array):
        number = np.asarray(value)
        return Leaf(path, keys, "scalar", number.dtype.name), number.tobytes()
    if value.dtype not in dtypes.NAMES:
        raise parser.refusal(f"holds {name} with the dtype {value.dtype[:40]!r}")
    if not raw.is_possible(value.shape):
        raise parser.damage(f"gives {name} an impossible shape")
    if Leaf(path, keys, "numpy", value.dtype, tuple(value.shape)).nbytes != sum(span.size for span in value.spans):
        raise parser.damage(f"gives {name} more or fewer bytes than its shape needs")
    leaf = raw.array_leaf(parser.store, path, keys, value.dtype, tuple(value.shape))
    if value.is_scalar and not leaf.shape:
        leaf.kind = "numpy_scalar"
    return leaf, value.spans


class _Parser:
    def __init__(self, store: Store, key: str) -> None:
        self.store, self._key = store, key
        self.position, self.size = 0, store.size(key)
        self._block, self._block_start = b"", 0
        self._values = self._text = 0

    def damage(self, fault: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self.store.path(self._key)} {fault}.")

    def refusal(self, reason: str) -> StateMismatch:
        return StateMismatch(
            f"{self.store.path(self._key)} {reason}, which ckptkeeper does not read. "
            "If you trust the file, read it with flax.serialization.msgpack_restore."
        )

    def value(self, depth: int) -> Any:
        """The next value. Bytes come as a Span, and are not read."""
        self._values += 1
        if depth > DEEPEST or self._values > MOST_VALUES:
            raise self.refusal(f"has more than {DEEPEST} levels or {MOST_VALUES:,} values")
        first = self._read(1)[0]
        if first < 0x80 or first >= 0xE0:
            return first if first < 0x80 else first - 0x100
        if first in _CONSTANTS:
            return _CONSTANTS[first]
        if first in _NUMBERS:
            return self._number(_NUMBERS[first])
        kind, length = self._kind_and_length(first)
        if kind == "list":
            return [self.value(depth + 1) for _ in range(length)]
        if kind == "map":
            return self._map(length, depth + 1)
        if kind == "text":
            return self._string(length)
        if kind == "bytes":
            return raw.Span(self._key, self._skip(length), length)
        return self._extension(length, depth + 1)

    def _kind_and_length(self, first: int) -> tuple[str, int]:
        if first < 0xA0:
            return "map" if first < 0x90 else "list", first & 0x0F
        if first < 0xC0:
            return "text", first & 0x1F
        if first in _SIZED:
            return _SIZED[first][0], self._number(_SIZED[first][1])
        if first == 0xC1:
            raise self.damage(f"is not msgpack at byte {self.position - 1}")
        return "extension", 1 << (first - 0xD4)

    def _map(self, length: int, depth: int) -> Any:
        pairs = [(self.value(depth), self.value(depth)) for _ in range(length)]
        if not all(type(key) in (str, int) for key, _ in pairs) or len({str(key) for key, _ in pairs}) < length:
            raise self.damage("has keys that are repeated, or are neither text nor integers")
        found = dict(pairs)
        match found:
            case {"shape": dict(shape), "chunks": dict(parts)} if _CUT_UP in found and parts:
                if not all(isinstance(part, _Array) for part in parts.values()):
                    raise self.damage("has a large array whose parts are not arrays")
                spans = [span for part in parts.values() for span in part.spans]
                return _Array(next(iter(parts.values())).dtype, list(shape.values()), spans)
        return found

    def _extension(self, length: int, depth: int) -> Any:
        code, end = self._number("b"), self.position + length
        if code not in (_ARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE):
            raise self.refusal(f"holds a value of the custom type {code}")
        match self.value(depth):
            case _ if self.position != end:
                pass
            case [list(shape), str(dtype), raw.Span() as span] if code in (_ARRAY, _NUMPY_SCALAR):
                return _Array(dtype, shape, [span], code == _NUMPY_SCALAR)
            case [float(real), float(imaginary)] if code == _COMPLEX:
                return complex(real, imaginary)
            case list(members) if code == _TUPLE:
                return tuple(members)
        raise self.damage(f"has an unreadable value before byte {end}")

    def _string(self, length: int) -> str:
        self._text += length
        if self._text > MOST_TEXT and self.position + length <= self.size:
            raise self.refusal(f"has more than {format_size(MOST_TEXT)} of text")
        try:
            return self._read(length).decode()
        except UnicodeDecodeError:
            raise self.damage(f"has text that is not UTF-8 before byte {self.position}") from None

    def _number(self, form: str) -> Any:
        return struct.unpack(f">{form}", self._read(struct.calcsize(f">{form}")))[0]

    def _skip(self, length: int) -> int:
        """Returns the position that it moved on from."""
        self.position += length
        if self.position > self.size:
            raise self.damage(f"ends in the middle of its tree, after {self.size} bytes")
        return self.position - length

    def _read(self, length: int) -> bytes:
        start = self._skip(length)
        if self.position > self._block_start + len(self._block):
            self._block, self._block_start = read_required(self.store, self._key, max(length, _BLOCK), start), start
            if len(self._block) < length:
                raise self.damage(f"is shorter than {self.size} bytes")
        return self._block[start - self._block_start : self.position - self._block_start]
