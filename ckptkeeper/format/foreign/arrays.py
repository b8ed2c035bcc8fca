"""The arrays of one item that stock Orbax wrote: streamed if their layout is known, else read by tensorstore."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np
import tenacity
import tensorstore as ts

from ckptkeeper.errors import DamagedCheckpoint, StorageError
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.foreign import streams
from ckptkeeper.format.foreign.layouts import Layout, read_layout
from ckptkeeper.format.foreign.streams import Stream
from ckptkeeper.format.reading import Take, stays_inside
from ckptkeeper.storage import Store, join

T = TypeVar("T")

_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "INVALID_ARGUMENT", "OUT_OF_RANGE", "FAILED_PRECONDITION")
_OUTSIDE_FAULT = re.compile(r"OS error (?!2\b)\d|os_error_code='(?!2')|http_response_code='(?!404|416)")
_DETAILS = re.compile(r" \[(?:source locations|\w+)=")


class Arrays:
    def __init__(self, store: Store, folder: str, *, ocdbt: bool, zarr3: bool, stores_fill: bool) -> None:
        """Unless `stores_fill`, a chunk that is missing is all fill values, and no damage."""
        self._store, self._folder = store, folder
        self._zarr3, self._stores_fill = zarr3, stores_fill
        self._index = self._attempt("", self._read_index) if ocdbt else None
        self._layouts: dict[str, Layout] = {}
        self._opened: dict[str, Any] = {}

    def describe(self, leaf: Leaf) -> None:
        """Sets its dtype, shape and chunk."""
        metadata = self._value(join(leaf.name, "zarr.json" if self._zarr3 else ".zarray"))
        if layout := metadata and read_layout(metadata.read(), self._zarr3):
            self._layouts[leaf.name] = layout
            leaf.dtype, leaf.shape, leaf.chunk = layout.dtype, layout.shape, layout.chunk
        else:
            array = self._open(leaf)
            leaf.dtype, leaf.shape = array.dtype.name, tuple(array.shape)
            leaf.chunk = tuple(max(1, length) for length in array.chunk_layout.read_chunk.shape or ())

    def is_streamed(self, leaf: Leaf) -> bool:
        return leaf.name in self._layouts

    def read_chunk(self, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        area, layout = grid.region(cell, leaf.shape, leaf.chunk), self._layouts.get(leaf.name)
        if layout is None:
            take(area, self._read_area(leaf, area))
            return
        value, whole = self._value(join(leaf.name, layout.key(cell))), grid.whole(leaf.shape)
        chunk = value and streams.chunk_in(value, layout, cell)
        # tensorstore knows what a missing chunk stands for.
        pieces = streams.decode(chunk, layout, buffer) if chunk else ((one, None) for one in streams.pieces(layout))
        for piece, values in pieces:
            if (inside := grid.overlap(grid.moved(piece, area), whole)) is not None:  # an edge chunk is padded
                take(inside, self._read_area(leaf, inside) if values is None else values)

    def _value(self, key: str) -> Stream | None:
        if self._index is not None:
            return replace(self._index[key]) if key in self._index else None
        with suppress(FileNotFoundError):
            return Stream(self._store, file := join(self._folder, key), 0, self._store.size(file))
        return None

    def _read_index(self) -> dict[str, Stream]:
        """Where an OCDBT database has its values. Empty unless its tree is one node, as Orbax's is."""
        base = ts.KvStore.open(self._store.kvstore(self._folder)).result()
        versions = (ts.ocdbt.dump(base).result() or {}).get("versions")
        if not versions or versions[-1]["root_height"] or "location" not in versions[-1]["root"]:
            return {}
        index = {}
        for entry in ts.ocdbt.dump(base, versions[-1]["root"]["location"]).result()["entries"]:
            key = entry["key"].decode(errors="replace")
            if (data := entry.get("inline_value")) is not None:
                index[key] = Stream(self._store, join(self._folder, key), 0, len(data), data)
                continue
            _, folder, name, start, size = entry["indirect_value"].split(":")
            if not stays_inside(file := unquote(folder + name)):
                raise DamagedCheckpoint(f"{self._store.path(self._folder)} names a file outside its folder.")
            index[key] = Stream(self._store, join(self._folder, file), int(start), int(start) + int(size))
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
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ValueError),
            stop=lambda state: state.attempt_number >= (2 if _is_damage(state.outcome.exception()) else 4),  # type: ignore[union-attr]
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
