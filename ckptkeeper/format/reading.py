"""Reading a step that ckptkeeper wrote, with every byte checked."""

import json
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ckptkeeper.errors import DamagedCheckpoint, StorageError
from ckptkeeper.format import blosc, chunks, dtypes, grid
from ckptkeeper.format.checksums import TRAILER, crc32c, reread_if_damaged
from ckptkeeper.format.contents import (
    CONTENTS,
    FRAME_HEADER,
    PACK_PLACE,
    SIZE,
    Contents,
    Item,
    Leaf,
    decode_contents,
    tracked_key,
)
from ckptkeeper.format.ocdbt import Extent
from ckptkeeper.format.orbax_files import JSON_FILE
from ckptkeeper.storage import Store, join
from ckptkeeper.storage.scratch import Copies, Filling, copy_name
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB

METADATA_LIMIT = 512 * MiB
_BLOCK = 4 * MiB
_PACK_WINDOW = MiB

Take = Callable[[grid.Region, np.ndarray], object]
"""Receives a region of an array and its elements. They may be padded at their ends, and must not be kept."""


def read_required(store: Store, key: str, limit: int = METADATA_LIMIT, start: int = 0) -> bytes:
    """Reads a file that a step must have."""
    try:
        return store.read(key, start, limit)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{store.path(key)} is missing.") from None


def read_orbax_json(store: Store, key: str) -> Any:
    def read() -> Any:
        try:
            return json.loads(read_required(store, key))  # Orbax writes NaN, which msgspec refuses
        except (ValueError, RecursionError) as error:
            raise DamagedCheckpoint(f"{store.path(key)} is unreadable: {error}.") from None

    return reread_if_damaged(read)


class Checkpoint(ABC):
    """The items of one step, whoever wrote it."""

    store: Store
    folder: str
    items: Mapping[str, Item]
    checksummed: bool
    chunk_copies: int
    """How many times its size in host memory reading a piece takes."""
    copies: Copies | None = None
    """In scratch. A copy is read in place of the run's file only if the step has a checksum to hold it to."""
    keep_copies_in: Filling | None = None
    """Is given each chunk's file that had to be read from the run."""

    @property
    def path(self) -> str:
        return self.store.path(self.folder)

    def item_folder(self, item: str) -> str:
        return join(self.folder, item)

    def arrays(self, only: str | None = None) -> list[tuple[str, Leaf]]:
        """Each with its item's name. `only` picks one item."""
        names = [name for name in self.items if only in (None, name)]
        return [(name, leaf) for name in names for leaf in self.items[name].leaves if leaf.is_array]

    @abstractmethod
    def read_chunk(self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        """Hands the chunk to `take`, in one piece or several. A piece may come again, to replace a faulty one."""

    def decode_into(
        self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, out: np.ndarray
    ) -> None:
        """Like `read_chunk`, for a compressed array. `out` is contiguous, and has the chunk's shape and dtype."""
        self.read_chunk(item, leaf, cell, buffer, lambda _, values: np.copyto(out, values))

    def piece_bytes(self, item: str, leaf: Leaf) -> int:
        """The size of the largest piece that is read at once."""
        return leaf.chunk_bytes

    def retained_bytes(self, largest_piece: int) -> int:
        """The host memory that reading leaves behind."""
        return 0

    def files(self, items: Collection[str]) -> Iterator[tuple[str, int]]:
        """The path and size of every file of the step and of `items` that has a checksum and is not a chunk."""
        return iter(())

    def check_file(self, key: str) -> None:
        raise KeyError(key)

    def check_files(self, items: Collection[str]) -> None:
        map_parallel(self.check_file, [key for key, _ in self.files(items)], self.store.threads)

    def read_json(self, item: str) -> Any:
        return read_orbax_json(self.store, join(self.item_folder(item), JSON_FILE))

    def tracked_processes(self) -> int:
        """How many processes saved tracked objects."""
        return 0

    def read_file(self, key: str) -> bytes:
        """The checked content of one of `files`."""
        raise KeyError(key)


class _Window(threading.local):
    """The part of a pack that this thread read last. Neighbouring arrays are usually read one after another."""

    key, start = "", 0
    data = np.empty(0, np.uint8)


class OwnCheckpoint(Checkpoint):
    checksummed = True

    def __init__(self, store: Store, folder: str, checksum: int, items: Collection[str]) -> None:
        """`checksum` and `items` come from the step's record. A thinned step has fewer items than it lists."""
        self.store, self.folder = store, folder
        contents = reread_if_damaged(lambda: self._read_contents(checksum))
        self.items = {name: item for name, item in contents.items.items() if name in items}
        self._files = contents.files
        self._all_items = contents.items
        self.chunk_copies = 1 + any(leaf.compressed for _, leaf in self.arrays())
        self._pack_sizes = {join(name, pack): size for name, item in self.items.items() for pack, size in item.packs}
        self._window = _Window()

    def _read_contents(self, checksum: int) -> Contents:
        key = join(self.folder, CONTENTS)
        data = read_required(self.store, key)
        if crc32c(data) != checksum:
            raise DamagedCheckpoint(f"{self.store.path(key)} has a wrong checksum.")
        contents = decode_contents(data, self.store.path(key))
        arrays = [leaf for item in contents.items.values() for leaf in item.leaves if leaf.is_array]
        paths = [*contents.items, *contents.files, *(leaf.name for leaf in arrays if leaf.name)]
        paths += [pack for item in contents.items.values() for pack, _ in item.packs]
        are_consistent = (
            _is_consistent(x, item) for item in contents.items.values() for x in item.leaves if x.is_array
        )
        if not all(map(stays_inside, paths)) or not all(are_consistent):
            raise DamagedCheckpoint(f"{self.store.path(key)} describes files that cannot be a part of the step.")
        return contents

    def read_chunk(self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        values = self._read(item, leaf, cell, buffer).view(chunks.dtype_named(leaf.dtype))
        take(grid.region(cell, leaf.shape, leaf.chunk_shape), values.reshape(leaf.chunk_shape))

    def decode_into(
        self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, out: np.ndarray
    ) -> None:
        target = out.reshape(-1).view(np.uint8)
        data = self._read(item, leaf, cell, buffer, target)
        if not np.may_share_memory(data, target):  # it was stored as it is
            target[:] = data

    def _read(
        self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the checked bytes of a chunk's elements. If they must be decompressed, they go into `out`."""
        position = grid.position(cell, leaf.shape, leaf.chunk_shape)
        extent = self._all_items[item].extent(leaf, cell, position)
        in_step, checksum = join(item, extent.file), leaf.checksum(position)
        room = 0 if leaf.packed else chunks.room_to_read(leaf.chunk_bytes)
        memory = buffer.take(room + (leaf.data_bytes if leaf.compressed and out is None else 0))
        decoded = memory[room:] if out is None else out

        def read(store: Store, key: str) -> np.ndarray:
            try:
                if leaf.packed:
                    file = self._read_packed(store, key, self._pack_sizes[in_step], extent)
                else:
                    file = memory[: store.read_into(key, memory[: chunks.room_to_read(extent.size)].data)]
                fault = chunks.fault(file, extent.size, checksum)
                if not fault:
                    data = file[:-TRAILER]
                    return blosc.decompress(data, leaf.data_bytes, decoded) if leaf.compressed else data
            except FileNotFoundError:
                fault = "is missing"
            except chunks.ChunkFault as error:
                fault = str(error)
            self._window.key = ""  # so that a second read is a real one
            raise DamagedCheckpoint(f"{store.path(key)} {fault}.")

        def read_from_run() -> np.ndarray:
            return reread_if_damaged(lambda: read(self.store, join(self.folder, in_step)))

        if not self.copies:
            return read_from_run()
        if leaf.packed:
            name = copy_name(in_step, self._pack_sizes[in_step])
        else:
            name = copy_name(in_step, extent.size, int.from_bytes(checksum, "little"))
        if copy := self.copies.find(name):
            try:
                return read(self.copies.store, copy)
            except (DamagedCheckpoint, StorageError):
                self.copies.discard(name)
        data = read_from_run()
        if self.keep_copies_in and not leaf.packed:
            self.keep_copies_in.add(name, memory[: extent.size].data)
        return data

    def retained_bytes(self, largest_piece: int) -> int:
        windows = self.store.threads * _PACK_WINDOW
        return min(windows, self.store.threads * max(self._pack_sizes.values(), default=0))

    def _read_packed(self, store: Store, key: str, size: int, extent: Extent) -> np.ndarray:
        window = self._window
        if window.key != key or not window.start <= extent.start <= window.start + len(window.data) - extent.size:
            start = 0 if size < _PACK_WINDOW else extent.start
            wanted = max(_PACK_WINDOW, extent.size + 1)  # the spare byte shows up a pack that is too long
            window.key, window.start, window.data = (
                "",
                start,
                np.frombuffer(store.read(key, start, wanted), np.uint8),
            )
            if len(window.data) != min(wanted, size - start):
                raise chunks.ChunkFault(
                    f"is {'shorter' if start + len(window.data) < size else 'longer'} than its {size} bytes"
                )
            window.key = key
        return window.data[extent.start - window.start :][: extent.size]

    def files(self, items: Collection[str]) -> Iterator[tuple[str, int]]:
        for key, (size, _) in self._files.items():
            top = key.partition("/")[0]
            if top in items or top not in self._all_items:
                yield key, size

    def check_file(self, key: str) -> None:
        reread_if_damaged(lambda: deque(self._blocks(key), maxlen=0))

    def read_json(self, item: str) -> Any:
        return json.loads(self.read_file(join(item, JSON_FILE)))

    def read_file(self, key: str) -> bytes:
        return reread_if_damaged(lambda: b"".join(self._blocks(key)))

    def _blocks(self, key: str) -> Iterator[bytes]:
        """Yields a file in blocks, and raises at the end if it is not as it was written."""
        size, expected = self._files[key]
        key, length, checksum = join(self.folder, key), 0, 0
        while length <= size:
            block = read_required(self.store, key, _BLOCK, length)
            yield block
            length, checksum = length + len(block), crc32c(block, checksum)
            if len(block) < _BLOCK:
                break
        if (length, checksum) != (size, expected):
            raise DamagedCheckpoint(f"{self.store.path(key)} has a wrong {'checksum' if length == size else 'length'}.")

    def tracked_processes(self) -> int:
        count = 0
        while tracked_key(count) in self._files:
            count += 1
        return count


def stays_inside(path: str) -> bool:
    """Whether a relative path from a step's metadata cannot lead out of the step."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def _is_consistent(leaf: Leaf, item: Item) -> bool:
    if leaf.dtype not in dtypes.NAMES or len(leaf.keys) != len(leaf.path) or len(leaf.chunk_shape) != len(leaf.shape):
        return False
    if not all(step > 0 for step in leaf.chunk_shape):
        return False
    count = grid.count(leaf.shape, leaf.chunk_shape)
    return (
        len(leaf.checksums) == TRAILER * count
        and len(leaf.sizes) == SIZE.size * count * leaf.compressed
        and len(leaf.places) == PACK_PLACE.size * count * leaf.packed
        and all(FRAME_HEADER + TRAILER < size <= leaf.chunk_bytes for (size,) in SIZE.iter_unpack(leaf.sizes))
        and all(pack < len(item.packs) for pack, _ in PACK_PLACE.iter_unpack(leaf.places))
    )
