"""Tracked objects' states as JSON, without pickling.

JSON's own values stand for themselves. Any other is an object with one key, which names its type. The data of arrays
and bytes is in the document as base64 while there is little of it. The rest is attached: it is joined into one stream,
which is stored in blocks, and the document gives its offset and size.
"""

import base64
import functools
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ckptkeeper.arrays import devices, kinds, mapped
from ckptkeeper.errors import StateMismatch
from ckptkeeper.format import chunks, dtypes, grid
from ckptkeeper.units import KiB, MiB

BLOCK = 4 * MiB
"""The size of each block of the attached stream but the last. It is part of the format."""

_INLINE_LIMIT = 256 * KiB
_ATTACHED = "ckptkeeper-attached"


class Encoder:
    """Encodes the values of one document."""

    def __init__(self) -> None:
        self.attached_bytes = 0
        self._attached: list[Any] = []
        self._inline_room = _INLINE_LIMIT

    def encode(self, value: Any, where: str) -> Any:
        """`where` names the value in an error."""
        if isinstance(value, np.generic):
            return {"numpy_scalar": self._array(np.asarray(value), where)}
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, bytes | bytearray):
            return {"bytes": self._data(np.frombuffer(value, np.uint8))}
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, where), self.encode(one, f"{where}/{key}")] for key, one in value.items()]
            return {"dict": pairs}
        for container in (list, tuple, set):
            if isinstance(value, container):
                return {container.__name__: [self.encode(one, f"{where}/{at}") for at, one in enumerate(value)]}
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return {"torch": self._array(value.detach().cpu().numpy(), where)}
        if isinstance(value, jax.Array) and kinds.is_key(value.dtype):
            return {"jax_key": [str(jax.random.key_impl(value)), self._array(jax.random.key_data(value), where)]}
        if isinstance(value, jax.Array):
            return {"jax": self._array(value, where)}
        if isinstance(value, np.ndarray):
            return self._array(value, where)
        raise _unstorable(where, type(value).__name__)

    def blocks(self) -> Iterator[memoryview]:
        """The attached stream. Each block is valid until the next one is asked for."""
        if not self._attached:
            return
        block, filled = chunks.allocate(BLOCK), 0
        for array in self._attached:
            for area in grid.slabs(array.shape, BLOCK // array.dtype.itemsize):
                data = _bytes_of(array, area)
                while len(data):
                    count = min(len(data), BLOCK - filled)
                    block[filled : filled + count] = data[:count]
                    data, filled = data[count:], filled + count
                    if filled == BLOCK:
                        yield block.data
                        filled = 0
        if filled:
            yield block[:filled].data

    def _array(self, array: Any, where: str) -> Any:
        if chunks.name_of(array.dtype) not in dtypes.NAMES:
            raise _unstorable(where, f"{type(array).__name__} of {array.dtype}")
        return {"array": [chunks.name_of(array.dtype), array.shape, self._data(array)]}

    def _data(self, array: Any) -> Any:
        size = array.size * array.dtype.itemsize
        if size <= self._inline_room:
            self._inline_room -= size
            return base64.b64encode(_bytes_of(array, grid.whole(array.shape)).data).decode()
        self._attached.append(array)
        self.attached_bytes += size
        return {_ATTACHED: [self.attached_bytes - size, size]}


def parse(document: bytes, read_block: Callable[[int], bytes]) -> dict[str, Any]:
    """A document's encoded values, with their attached data read in, one block at a time."""
    cached_block = functools.lru_cache(maxsize=1)(read_block)

    def read_attached(found: dict[str, Any]) -> Any:
        if _ATTACHED not in found:
            return found
        offset, size = found[_ATTACHED]
        data, filled = np.empty(size, np.uint8), 0
        while filled < size:
            index, start = divmod(offset + filled, BLOCK)
            count = min(size - filled, BLOCK - start)
            data[filled : filled + count] = np.frombuffer(cached_block(index), np.uint8, count, start)
            filled += count
        return data

    return json.loads(document, object_hook=read_attached)


def decode(value: Any) -> Any:
    """One of the values from `parse`, as it was before it was encoded."""
    if not isinstance(value, dict):
        return value
    ((tag, body),) = value.items()
    return _DECODERS[tag](body)


def _bytes_of(array: Any, area: grid.Region) -> np.ndarray:
    """A copy of part of an array, in C order and in this machine's byte order."""
    copy = np.empty(grid.extent(area), chunks.dtype_named(chunks.name_of(array.dtype)))
    if isinstance(array, np.ndarray):
        mapped.read(array, area, copy)
    else:
        with devices.moving(array.dtype):
            copy[...] = array if copy.shape == array.shape else array[area]
    return copy.reshape(-1).view(np.uint8)


def _unstorable(where: str, what: str) -> StateMismatch:
    return StateMismatch(
        f"The tracked state {where!r} is a {what}, which could only be stored by pickling. "
        "Return numbers, text, bytes, arrays, lists and dicts."
    )


def _decode_data(data: str | np.ndarray) -> np.ndarray:
    return np.frombuffer(bytearray(base64.b64decode(data)), np.uint8) if isinstance(data, str) else data


def _decode_array(body: list[Any]) -> np.ndarray:
    dtype, shape, data = body
    return _decode_data(data).view(chunks.dtype_named(dtype)).reshape(shape)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": lambda body: _decode_data(body).tobytes(),
    "dict": lambda body: {decode(key): decode(one) for key, one in body},
    "list": lambda body: list(map(decode, body)),
    "tuple": lambda body: tuple(map(decode, body)),
    "set": lambda body: set(map(decode, body)),
    "array": _decode_array,
    "numpy_scalar": lambda body: decode(body)[()],
    "torch": lambda body: sys.modules["torch"].from_numpy(decode(body)),
    "jax": lambda body: jax.numpy.asarray(decode(body)),
    "jax_key": lambda body: jax.random.wrap_key_data(decode(body[1]), impl=body[0]),
}
