"""The arrays of one item that stock Orbax wrote: streamed if their layout is known, else decoded by tensorstore."""

from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.foreign import streams
from ckptkeeper.format.foreign.any_layout import AnyLayout
from ckptkeeper.format.foreign.index import read_index
from ckptkeeper.format.foreign.layouts import Layout, read_layout
from ckptkeeper.format.foreign.streams import Stream
from ckptkeeper.format.reading import Take
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import map_parallel


class Arrays:
    def __init__(self, store: Store, folder: str, *, ocdbt: bool, zarr3: bool, stores_fill: bool) -> None:
        """Unless `stores_fill`, a chunk that is missing is all fill values, and no damage."""
        self._store, self._folder = store, folder
        self._zarr3, self._stores_fill = zarr3, stores_fill
        self._index = read_index(store, folder) if ocdbt else None
        self._layouts: dict[str, Layout] = {}
        self._any_layouts: dict[str, AnyLayout] = {}

    def described(self, leaf: Leaf) -> Leaf:
        """The leaf with its dtype, shape and chunk shape."""
        path, name = self._store.path(join(self._folder, leaf.name)), "zarr.json" if self._zarr3 else ".zarray"
        value = self._value(join(leaf.name, name))
        if value is None:
            raise DamagedCheckpoint(f"{path} cannot be read: its {name} is missing.")
        metadata = value.read()
        any_layout = self._any_layouts[leaf.name] = AnyLayout(path, name, metadata, self._stores_fill)
        layout = read_layout(metadata, self._zarr3)
        if layout:
            self._layouts[leaf.name] = layout
        found = layout or any_layout
        return structs.replace(leaf, dtype=found.dtype, shape=found.shape, chunk_shape=found.chunk_shape)

    def is_streamed(self, leaf: Leaf) -> bool:
        return leaf.name in self._layouts

    def read_chunk(self, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        area, layout = grid.region(cell, leaf.shape, leaf.chunk_shape), self._layouts.get(leaf.name)
        any_layout = self._any_layouts[leaf.name]
        value = self._value(join(leaf.name, (layout or any_layout).key(cell)))
        if layout is None:
            take(area, any_layout.decode(cell, value, area))
            return
        chunk = streams.chunk_in(value, layout, cell) if value else None
        pieces = streams.decode(chunk, layout, buffer) if chunk else ((one, None) for one in streams.pieces(layout))
        for piece, values in pieces:
            inside = grid.overlap(grid.moved(piece, area), grid.whole(leaf.shape))  # an edge chunk is padded
            if inside is not None:
                # tensorstore knows the fill value, and whether a missing chunk stands for it.
                take(inside, any_layout.decode(cell, None, inside) if values is None else values)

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
