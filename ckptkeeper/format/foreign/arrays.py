"""The arrays of one item that stock Orbax wrote: streamed if their layout is known, else read by tensorstore."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
import numpy as np
import tenacity
import tensorstore as ts
from msgspec import structs

from ckptkeeper.errors import DamagedCheckpoint, StorageError
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.foreign import streams
from ckptkeeper.format.foreign.layouts import Layout, read_layout
from ckptkeeper.format.foreign.streams import Stream
from ckptkeeper.format.reading import Take, stays_inside
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import map_parallel

T = TypeVar("T")

_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "INVALID_ARGUMENT", "OUT_OF_RANGE", "FAILED_PRECONDITION")
_OUTSIDE_FAULT = re.compile(r"OS error (?!2\b)\d|os_error_code='(?!2')|http_response_code='(?!404|416)")
_DETAILS = re.compile(r" \[(?:source locations|\w+)=")
_LOCATION = re.compile(r"[^:]*:(?P<folder>[^:]*):(?P<name>[^:]*):(?P<start>[0-9]+):(?P<size>[0-9]+)")


# The parts of `tensorstore.ocdbt.dump` that are used.


class _Root(msgspec.Struct):
    location: str


class _Version(msgspec.Struct):
    root: _Root
    root_height: int


class _Manifest(msgspec.Struct):
    versions: list[_Version]


class _Entry(msgspec.Struct):
    key: bytes
    inline_value: bytes | None = None
    indirect_value: str = ""


class _Node(msgspec.Struct):
    entries: list[_Entry]


class Arrays:
    def __init__(self, store: Store, folder: str, *, ocdbt: bool, zarr3: bool, stores_fill: bool) -> None:
        """Unless `stores_fill`, a chunk that is missing is all fill values, and no damage."""
        self._store, self._folder = store, folder
        self._zarr3, self._stores_fill = zarr3, stores_fill
        self._index = self._attempt("", self._read_index) if ocdbt else None
        self._layouts: dict[str, Layout] = {}
        self._opened: dict[str, Any] = {}

    def described(self, leaf: Leaf) -> Leaf:
        """The leaf with its dtype, shape and chunk shape."""
        metadata = self._value(join(leaf.name, "zarr.json" if self._zarr3 else ".zarray"))
        layout = read_layout(metadata.read(), self._zarr3) if metadata else None
        if layout:
            self._layouts[leaf.name] = layout
            return structs.replace(leaf, dtype=layout.dtype, shape=layout.shape, chunk_shape=layout.chunk_shape)
        array = self._open(leaf)
        chunk = tuple(max(1, length) for length in array.chunk_layout.read_chunk.shape or ())
        return structs.replace(leaf, dtype=array.dtype.name, shape=tuple(array.shape), chunk_shape=chunk)

    def is_streamed(self, leaf: Leaf) -> bool:
        return leaf.name in self._layouts

    def read_chunk(self, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        area, layout = grid.region(cell, leaf.shape, leaf.chunk_shape), self._layouts.get(leaf.name)
        if layout is None:
            take(area, self._read_area(leaf, area))
            return
        value = self._value(join(leaf.name, layout.key(cell)))
        chunk = streams.chunk_in(value, layout, cell) if value else None
        pieces = streams.decode(chunk, layout, buffer) if chunk else ((one, None) for one in streams.pieces(layout))
        for piece, values in pieces:
            inside = grid.overlap(grid.moved(piece, area), grid.whole(leaf.shape))  # an edge chunk is padded
            if inside is not None:
                # tensorstore knows whether a missing chunk stands for fill values, or is damage.
                take(inside, self._read_area(leaf, inside) if values is None else values)

    def check_lengths(self, leaves: list[Leaf]) -> None:
        """Raises if a file that holds chunks is missing, or is shorter than OCDBT's index says. Reads no chunk."""
        least_sizes: dict[str, int] = {}
        for value in (self._index or {}).values():
            if value.data is None:
                least_sizes[value.key] = max(value.end, least_sizes.get(value.key, 0))
        if self._index is None and self._stores_fill:
            for leaf in filter(self.is_streamed, leaves):
                cells = grid.cells(grid.whole(leaf.shape), leaf.chunk_shape)
                least_sizes |= {join(self._folder, leaf.name, self._layouts[leaf.name].key(cell)): 1 for cell in cells}

        def check(key: str) -> None:
            try:
                if self._store.size(key) < least_sizes[key]:
                    raise DamagedCheckpoint(f"{self._store.path(key)} is shorter than {least_sizes[key]} bytes.")
            except FileNotFoundError:
                raise DamagedCheckpoint(f"{self._store.path(key)} is missing.") from None

        map_parallel(check, list(least_sizes), self._store.small_file_threads)

    def _value(self, key: str) -> Stream | None:
        if self._index is not None:
            return replace(self._index[key]) if key in self._index else None
        file = join(self._folder, key)
        with suppress(FileNotFoundError):
            return Stream(self._store, file, 0, self._store.size(file))
        return None

    def _read_index(self) -> dict[str, Stream]:
        """Where an OCDBT database keeps each value. If it is empty, tensorstore reads every array.

        tensorstore does not promise the form of its dump, so one that is not as expected gives an empty index. So
        does a tree of more than one node, which Orbax does not write.
        """
        base = ts.KvStore.open(self._store.kvstore(self._folder)).result()
        try:
            root = msgspec.convert(ts.ocdbt.dump(base).result(), _Manifest).versions[-1]
            if root.root_height:
                return {}
            entries = msgspec.convert(ts.ocdbt.dump(base, root.root.location).result(), _Node).entries
        except (msgspec.ValidationError, IndexError, AttributeError, TypeError):
            return {}
        index = {}
        for entry in entries:
            key, data = entry.key.decode(errors="replace"), entry.inline_value
            location = _LOCATION.fullmatch(entry.indirect_value)
            if data is not None:
                index[key] = Stream(self._store, join(self._folder, key), 0, len(data), data)
            elif location:
                file, start = unquote(location["folder"] + location["name"]), int(location["start"])
                if not stays_inside(file):
                    raise DamagedCheckpoint(f"{self._store.path(self._folder)} names a file outside its folder.")
                index[key] = Stream(self._store, join(self._folder, file), start, start + int(location["size"]))
            else:
                return {}
        return index

    @functools.cached_property
    def _context(self) -> Any:
        return ts.Context({"cache_pool#index": {"total_bytes_limit": 16_000_000}})

    def _open(self, leaf: Leaf) -> Any:
        if leaf.name not in self._opened:
            if self._index is None:
                kvstore = self._store.kvstore(join(self._folder, leaf.name))
            else:
                base = self._store.kvstore(self._folder)
                kvstore = {"driver": "ocdbt", "base": base, "path": leaf.name, "cache_pool": "cache_pool#index"}
            driver = "zarr3" if self._zarr3 else "zarr"
            spec = {"driver": driver, "kvstore": kvstore, "fill_missing_data_reads": not self._stores_fill}
            opening = functools.partial(ts.open, spec, open=True, read=True, context=self._context)
            self._opened[leaf.name] = self._attempt(leaf.name, lambda: opening().result())
        return self._opened[leaf.name]

    def _read_area(self, leaf: Leaf, area: grid.Region) -> np.ndarray:
        part = self._open(leaf)[area]
        return np.asarray(self._attempt(leaf.name, lambda: part.read().result()))

    def _attempt(self, name: str, operation: Callable[[], T]) -> T:
        """Tries twice if the data seems damaged, and four times if the storage fails."""

        def is_last(state: Any) -> bool:
            return state.attempt_number >= (2 if _is_damage(state.outcome.exception()) else 4)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ValueError),
            stop=is_last,
            wait=tenacity.wait_exponential(multiplier=0.1),
            reraise=True,
        )
        try:
            return retrying(operation)
        except ValueError as error:
            problem = f"{self._store.path(join(self._folder, name))} cannot be read: {_DETAILS.split(str(error))[0]}."
            raise (DamagedCheckpoint if _is_damage(error) else StorageError)(problem) from error


def _is_damage(error: BaseException | None) -> bool:
    """tensorstore files some failures of the system and of servers under the same codes as bad data."""
    return str(error).startswith(_DAMAGE) and not _OUTSIDE_FAULT.search(str(error))
