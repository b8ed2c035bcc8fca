"""Decoding a zarr array of any layout. tensorstore does that in memory, and never reaches the storage itself."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format import grid
from ckptkeeper.format.foreign.streams import Stream

_DETAILS = re.compile(r" \[(?:source locations|\w+)=")


class AnyLayout:
    """A chunk here is all that is stored under one key, which in zarr v3 can be a shard."""

    def __init__(self, path: str, metadata_name: str, metadata: bytes, stores_fill: bool) -> None:
        self._path, self._name, self._metadata, self._stores_fill = path, metadata_name, metadata, stores_fill
        self._is_v3 = metadata_name == "zarr.json"

    @property
    def dtype(self) -> str:
        return self._empty.dtype.name

    @property
    def shape(self) -> grid.Shape:
        return tuple(self._empty.shape)

    @property
    def chunk_shape(self) -> grid.Shape:
        return tuple(max(1, length) for length in self._empty.chunk_layout.write_chunk.shape or ())

    def key(self, cell: grid.Shape) -> str:
        metadata, indices = self._empty.spec().to_json()["metadata"], list(map(str, cell))
        if not self._is_v3:
            return metadata.get("dimension_separator", ".").join(indices) or "0"
        encoding = metadata["chunk_key_encoding"]
        separator = encoding.get("configuration", {}).get("separator")
        if encoding["name"] == "v2":
            return (separator or ".").join(indices) or "0"
        return (separator or "/").join(["c", *indices])

    def decode(self, cell: grid.Shape, value: Stream | None, area: grid.Region) -> np.ndarray:
        """The elements in `area`, given what is stored for its `cell`."""
        array = self._open() if value else self._empty
        if value:
            array.kvstore[self.key(cell)] = value.read(value.end - value.start)
        with self._reporting_damage():
            return np.asarray(array[area].read().result())

    @functools.cached_property
    def _empty(self) -> Any:
        return self._open()

    def _open(self) -> Any:
        import tensorstore as ts  # it is slow to import, and the usual layouts do without it

        context = ts.Context()  # each has a memory store of its own
        ts.KvStore.open("memory://", context=context).result()[self._name] = self._metadata
        spec = {"driver": "zarr3" if self._is_v3 else "zarr", "fill_missing_data_reads": not self._stores_fill}
        with self._reporting_damage():
            return ts.open(spec | {"kvstore": "memory://"}, context=context, open=True, read=True).result()

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DamagedCheckpoint(f"{self._path} cannot be read: {_DETAILS.split(str(error))[0]}.") from error
