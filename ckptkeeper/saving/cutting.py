"""Cutting a state's arrays into chunks, and sharing those out among the processes that hold them."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from jax.sharding import Sharding
from msgspec.structs import replace

from ckptkeeper.arrays import devices, fetching, launching, mapped, shardings
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Item, Leaf, chunk_name
from ckptkeeper.saving.encoding import Encoding
from ckptkeeper.saving.flattening import Array, FlatState
from ckptkeeper.units import MiB

_ONE_FILE = MiB  # a leaf this small is not worth a file for each shard


class Piece(msgspec.Struct, gc=False):
    """`source[area]` belongs at `place` in a chunk."""

    source: Any
    """A NumPy array, or a JAX array on one device."""
    area: grid.Region
    place: grid.Region
    box: launching.Box
    """The same as `area`."""
    accelerator: devices.Device | None = None
    """The device that holds `source`, unless that is in host memory."""
    is_our_copy: bool = False

    def copy_to(self, out: np.ndarray) -> None:
        if isinstance(self.source, np.ndarray):
            mapped.read(self.source, self.area, out)
        elif not self.accelerator:
            fetching.fetch_through_jax(self.source, self.area, out)
        elif self.is_our_copy:
            fetching.fetcher_for(self.accelerator).drain(self.source, out)
        else:
            fetching.fetcher_for(self.accelerator).fetch(self.source, self.area, out)


class Chunk(msgspec.Struct, eq=False, gc=False):
    array: int
    """The index of the state's array that it is from."""
    leaf: Leaf
    position: int
    item: str
    cell: grid.Shape
    size: int
    """Its size in memory, which is that of its file if it is stored as it is."""
    pieces: list[Piece]
    """Emptied once copied: on the CPU backend, a view that lives on stops the next step from donating."""
    device: devices.Device | None
    """The accelerator that holds all of it, if one does."""
    checksum: int = 0
    plain_checksum: int = 0
    """What `checksum` would be without compression, so it depends only on the values."""
    nonfinite: int = 0
    stored_size: int = 0
    pack: int = 0
    offset: int = 0
    """If its leaf is packed, where it is in this process's pack number `pack`."""

    @property
    def key(self) -> str:
        return f"{self.item}/{chunk_name(self.leaf, self.cell)}"

    def elements(self, file: np.ndarray) -> np.ndarray:
        return chunks.elements(file, self.leaf.chunk_shape, chunks.dtype_named(self.leaf.dtype))

    def use_copy(self, copy: jax.Array) -> None:
        """From now on reads the chunk from a copy on its device."""
        (piece,) = self.pieces  # which is all of the chunk, so its place has the shape of the copy
        box = launching.Box((0,) * len(piece.place), piece.box.shape)
        self.pieces = [Piece(copy, piece.place, piece.place, box, piece.accelerator, is_our_copy=True)]

    def fill(self, file: np.ndarray) -> None:
        elements = self.elements(file)
        if tuple(side.stop for side in self.pieces[-1].place) != elements.shape:  # an edge chunk is padded
            file.fill(0)
        for piece in self.pieces:
            piece.copy_to(grid.view(elements, piece.place))
        self.pieces = []


def cut_state(
    state: FlatState, chunk_bytes: int, process: int, processes: int, encoding: Encoding | None = None
) -> tuple[dict[str, Item], list[Chunk]]:
    """Returns the state's items with each array's layout in its leaf, and the chunks that this process writes."""
    leaves, own = cut_arrays(state.arrays, chunk_bytes, process, processes, encoding)
    with_chunk_shape = {id(array.leaf): leaf for array, leaf in zip(state.arrays, leaves, strict=True)}
    items = {
        name: replace(item, leaves=[with_chunk_shape.get(id(leaf), leaf) for leaf in item.leaves])
        for name, item in state.items.items()
    }
    return items, own


def cut_arrays(
    arrays: list[Array], chunk_bytes: int, process: int, processes: int, encoding: Encoding | None = None
) -> tuple[list[Leaf], list[Chunk]]:
    """Returns each array's leaf with its chunk shape and encoding, and the chunks that this process writes.

    The replicas of a shard take turns by the chunk's position, so the processes need not talk to share out the work.
    """
    leaves = [replace(array.leaf, chunk_shape=choose_chunk(array, chunk_bytes, processes)) for array in arrays]
    if encoding:
        for leaf, is_packed in zip(leaves, encoding.packs(arrays), strict=True):
            leaf.compressed, leaf.packed = encoding.compresses(leaf.data_bytes), is_packed
    own: list[Chunk] = []
    with jax.transfer_guard("allow"):
        for index, (array, leaf) in enumerate(zip(arrays, leaves, strict=True)):
            if 0 in leaf.shape:
                continue
            size, sources = leaf.chunk_bytes, _sources(array)
            is_on_accelerator = array.sharding is not None and not devices.in_host_memory(array.sharding)
            for position, cell, parts in _layout(array.sharding, leaf.shape, leaf.chunk_shape):
                turn = index + position
                holders = [part.replicas[turn % len(part.replicas)] for part in parts]
                is_ours = holders[0] in sources if array.is_global else turn % processes == process
                if is_ours:
                    pieces = [
                        Piece(sources[holder], part.area, part.place, part.box, holder if is_on_accelerator else None)
                        for holder, part in zip(holders, parts, strict=True)
                    ]
                    device = pieces[0].accelerator if len(pieces) == 1 else None
                    own.append(Chunk(index, leaf, position, array.item, cell, size, pieces, device))
    return leaves, own


def sources_on_accelerators(own: Iterable[Chunk]) -> list[jax.Array]:
    return list(
        {id(piece.source): piece.source for chunk in own for piece in chunk.pieces if piece.accelerator}.values()
    )


def choose_chunk(array: Array, chunk_bytes: int, processes: int) -> grid.Shape:
    leaf = array.leaf
    alone = processes == 1 or not array.is_global
    shard = leaf.shape if alone and leaf.nbytes <= _ONE_FILE else _shard_shape(array.sharding, leaf.shape)
    axes = range(len(leaf.shape))
    # Cutting the axes with the longest strides first keeps each chunk compact in the source.
    order = sorted(axes, key=lambda axis: -abs(array.value.strides[axis])) if leaf.kind == "numpy" else axes
    elements = chunk_bytes // chunks.dtype_named(leaf.dtype).itemsize
    return grid.chunk_shape(leaf.shape, shard, elements, tuple(order), alone)


class _Part(NamedTuple):
    """What one shard gives to a chunk: a Piece, before one of the shard's replicas is chosen."""

    replicas: list[Any]
    area: grid.Region
    place: grid.Region
    box: launching.Box


_Cell = tuple[int, grid.Shape, list[_Part]]


@functools.lru_cache(maxsize=256)  # layers and optimizer moments repeat a few shapes, save after save
def _layout(sharding: Sharding | None, shape: grid.Shape, chunk: grid.Shape) -> list[_Cell]:
    """The position, cell and parts of each chunk that this process holds, in C order."""
    areas = shardings.areas(sharding, shape) if sharding else {None: grid.whole(shape)}
    shard = _shard_shape(sharding, shape)
    replicas: dict[grid.Shape, list[Any]] = {}
    for device in sorted(areas, key=lambda device: device and device.id):
        replicas.setdefault(tuple(s.start // n for s, n in zip(areas[device], shard, strict=True)), []).append(device)

    def part(area: grid.Region, holders: list[Any]) -> _Part:
        common = grid.overlap(area, areas[holders[0]])
        assert common is not None
        in_shard = grid.within(common, areas[holders[0]])
        return _Part(holders, in_shard, grid.within(common, area), launching.Box.of(in_shard))

    local = {grid.origin(areas[one]): areas[one] for one in (sharding.addressable_devices if sharding else [None])}
    found = []
    for cell in sorted({cell for area in local.values() for cell in grid.cells(area, chunk)}):
        area = grid.region(cell, shape, chunk)
        found.append(
            (grid.position(cell, shape, chunk), cell, [part(area, replicas[at]) for at in grid.cells(area, shard)])
        )
    return found


def _shard_shape(sharding: Sharding | None, shape: grid.Shape) -> grid.Shape:
    if not sharding or sharding.num_devices == 1:
        return shape
    return grid.extent(grid.resolve(next(iter(sharding.devices_indices_map(shape).values())), shape))


def _sources(array: Array) -> dict[Any, Any]:
    """This process's shards by device: as views where they are in host memory."""
    value, sharding = array.value, array.sharding
    if sharding is None:
        return {None: value}
    has_view = devices.in_host_memory(sharding) and not devices.is_packed(value.dtype)
    shape = _shard_shape(sharding, array.leaf.shape)

    def source(shard: Any) -> Any:
        shard = np.asarray(shard) if has_view else shard
        return shard if shard.shape == shape else shard.reshape(shape)  # `pmap` drops the mapped axis from its shards

    if sharding.num_devices == 1:  # `addressable_shards` would tie the array into a reference cycle
        return dict.fromkeys(sharding.addressable_devices, source(value))
    return {shard.device: source(shard.data) for shard in value.addressable_shards}
