"""Where chunks wait in scratch for the writer.

The files have no names, so a purge of the folder cannot take a chunk that exists nowhere else, and a kill leaves
nothing behind.
"""

import itertools
import threading
from collections.abc import Sequence

import numpy as np

from ckptkeeper.errors import StorageError
from ckptkeeper.format import chunks
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.saving.cutting import Chunk
from ckptkeeper.saving.placement import whole_pages
from ckptkeeper.storage.scratch import Filling, NamelessFile
from ckptkeeper.threads import batches

_FILES = 32  # each takes a descriptor, and gives its room back only when all its chunks have been taken


class Spool:
    """Holds as many of `spooled` as it can reserve room for. Other jobs that fill the disk cannot take that room."""

    def __init__(self, spooled: Sequence[Chunk], filling: Filling) -> None:
        self._filling, self._lock = filling, threading.Lock()
        self._slots: dict[Chunk, tuple[NamelessFile, int]] = {}
        self._checksums: dict[Chunk, int] = {}
        self._chunks_left: dict[NamelessFile, int] = {}
        for group in batches(spooled, _slot_size, sum(map(_slot_size, spooled)) / _FILES):
            *offsets, size = itertools.accumulate(map(_slot_size, group), initial=0)
            file = self._reserve(size)
            if file:
                self._slots |= {chunk: (file, offset) for chunk, offset in zip(group, offsets, strict=True)}
                self._chunks_left[file] = len(group)

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._slots

    def put(self, chunk: Chunk, buffer: chunks.ThreadBuffer) -> bool:
        """Copies a chunk to the disk. If the disk fails, returns False, and the chunk is as it was."""
        (file, offset), pieces, slot = self._slots[chunk], chunk.pieces, buffer.take(_slot_size(chunk))
        chunk.fill(slot[: chunk.size])
        self._checksums[chunk] = crc32c(slot.data)
        try:
            file.write(slot.data, offset)
        except OSError:
            chunk.pieces = pieces
            self._free(chunk)
        return chunk in self._slots

    def take(self, chunk: Chunk, buffer: chunks.ThreadBuffer) -> np.ndarray:
        """Reads a chunk's file back, with only its elements set."""
        slot = buffer.take(_slot_size(chunk))
        fault = self._read(chunk, slot) and self._read(chunk, slot)  # only a second read confirms a fault
        if fault:
            self._filling.fault = fault
            raise StorageError(
                f"The scratch folder {self._filling.folder} has lost a part of {chunk.key}: {fault}. Nothing was "
                "committed. Save again, which is done without scratch, and have that disk checked."
            )
        self._free(chunk)
        return slot[: chunk.size]

    def close(self) -> None:
        for chunk in list(self._slots):
            self._free(chunk)

    def _reserve(self, size: int) -> NamelessFile | None:
        if not self._filling.reserve(size, before_kept=True):
            return None
        try:
            return NamelessFile(self._filling.folder, size)
        except OSError:
            self._filling.release(size)
            return None

    def _read(self, chunk: Chunk, slot: np.ndarray) -> str | None:
        """Returns what went wrong, if anything."""
        file, offset = self._slots[chunk]
        try:
            file.read_into(slot.data, offset)
        except OSError as error:
            return error.strerror or str(error)
        return None if crc32c(slot.data) == self._checksums[chunk] else "it read back with a wrong checksum"

    def _free(self, chunk: Chunk) -> None:
        with self._lock:
            file, _ = self._slots.pop(chunk)
            self._chunks_left[file] -= 1
            is_last = not self._chunks_left[file]
        if is_last:
            file.close()
            self._filling.release(file.size)


def _slot_size(chunk: Chunk) -> int:
    return whole_pages(chunk.size)
