"""Cutting a snapshot's arrays into chunks, and sharing those out among the processes that hold them."""

import functools
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from jax.sharding import Sharding

from ckptkeeper.arrays import devices, mapped, shardings
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Leaf, chunk_key
from ckptkeeper.saving.flattening import Array
from ckptkeeper.units import MiB

_ONE_FILE = MiB  # a leaf this small is not worth a file for each shard


class Piece(msgspec.Struct, gc=False):
    """`source[area]` belongs at `place` in a chunk."""

    source: Any
    """A NumPy array, or a JAX array on one device."""
    area: grid.Region
    place: grid.Region

    @property
    def device(self) -> devices.Device | None:
        return None if isinstance(self.source, np.ndarray) else next(iter(self.source.devices()))

    def copy_to(self, out: np.ndarray) -> None:
        if isinstance(self.source, np.ndarray):
            mapped.read(self.source, self.area, out)
        else:
            whole = grid.extent(self.area) == self.source.shape
            devices.fetch(self.source if whole else devices.cut(self.source, self.area), out)


class Chunk(msgspec.Struct, eq=False, gc=False):
    array: int
    """Which of the snapshot's arrays it is from."""
    leaf: Leaf
    position: int
    item: str
    cell: grid.Shape
    size: int
    """Of its file."""
    pieces: list[Piece]
    """Emptied once copied: on the CPU backend, a view that lives on stops the next step from donating."""
    checksum: int = 0
    nonfinite: int = 0

    @property
    def key(self) -> str:
        return chunk_key(self.item, self.leaf, self.cell)

    @property
    def device(self) -> devices.Device | None:
        """The accelerator that holds all of it, if one does."""
        holders = {piece.device for piece in self.pieces}
        device = holders.pop() if len(holders) == 1 else None
        return device if device and devices.is_accelerator(device) else None

    def elements(self, file: np.ndarray) -> np.ndarray:
        return chunks.elements(file, self.leaf.chunk, chunks.dtype_named(self.leaf.dtype))

    def fill(self, file: np.ndarray) -> None:
        elements = self.elements(file)
        if tuple(side.stop for side in self.pieces[-1].place) != elements.shape:  # an edge chunk is padded
            file.fill(0)
        for piece in self.pieces:
            piece.copy_to(grid.view(elements, piece.place))
        self.pieces = []


def cut_arrays(arrays: list[Array], chunk_bytes: int, process: int, processes: int) -> list[Chunk]:
    """Gives every leaf its grid, and returns the chunks that this process writes.

    The replicas of a shard take turns by the chunk's position, so they need no word between them.
    """
    own: list[Chunk] = []
    with jax.transfer_guard("allow"):
        for index, array in enumerate(arrays):
            leaf = array.leaf
            leaf.chunk = choose_chunk(array, chunk_bytes, processes)
            if 0 in leaf.shape:
                continue
            size, sources = leaf.chunk_bytes, _sources(array)
            for position, cell, parts in _layout(array.sharding, leaf.shape, leaf.chunk):
                turn = index + position
                holders = [part.replicas[turn % len(part.replicas)] for part in parts]
                if holders[0] in sources if array.is_global else turn % processes == process:
                    pieces = [Piece(sources[one], p.area, p.place) for one, p in zip(holders, parts, strict=True)]
                    own.append(Chunk(index, leaf, position, array.item, cell, size, pieces))
    return own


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
        return _Part(holders, grid.within(common, areas[holders[0]]), grid.within(common, area))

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
    has_view = devices.in_host_memory(sharding) and array.leaf.dtype != "int4"  # which is packed
    shape = _shard_shape(sharding, array.leaf.shape)

    def source(shard: Any) -> Any:
        shard = np.asarray(shard) if has_view else shard
        return shard if shard.shape == shape else shard.reshape(shape)  # `pmap` drops the mapped axis from its shards

    if sharding.num_devices == 1:  # `addressable_shards` would tie the array into a reference cycle
        return dict.fromkeys(sharding.addressable_devices, source(value))
    return {shard.device: source(shard.data) for shard in value.addressable_shards}
