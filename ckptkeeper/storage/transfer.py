"""Copying and comparing files between two stores, a block at a time."""

import io
from collections.abc import Callable
from typing import BinaryIO, cast

from ckptkeeper.errors import StorageError
from ckptkeeper.storage.base import FileOperations
from ckptkeeper.units import MiB

BLOCK = 8 * MiB

Advance = Callable[[int], object]
"""Is told of the bytes that have just been read."""


def open_file(store: FileOperations, key: str, size: int, advance: Advance) -> BinaryIO:
    """Returns the first `size` bytes of a file as a stream. A log may go on growing meanwhile."""
    return cast(BinaryIO, _Stream(store, key, size, advance))


def begin_alike(store: FileOperations, key: str, other: FileOperations, other_key: str, size: int) -> bool:
    """Returns whether two files have the same first `size` bytes."""
    blocks = ((start, min(BLOCK, size - start)) for start in range(0, size, BLOCK))
    return all(store.read(key, *block) == other.read(other_key, *block) for block in blocks)


class _Stream(io.RawIOBase):
    def __init__(self, store: FileOperations, key: str, size: int, advance: Advance) -> None:
        self._store, self._key, self._size, self._advance = store, key, size, advance
        self._position = 0

    def read(self, limit: int | None = -1) -> bytes:
        left = self._size - self._position
        wanted = left if limit is None or limit < 0 else min(limit, left)
        block = self._store.read(self._key, self._position, wanted) if wanted else b""
        if len(block) < wanted:
            raise StorageError(f"{self._store.path(self._key)} became shorter while it was read. Try again.")
        self._position += wanted
        self._advance(wanted)
        return block

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position
