"""Cutting a snapshot's arrays into chunks, and sharing those out among the processes that hold them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from ckptkeeper.engine import devices, mapped, shardings
from ckptkeeper.engine.snapshot import Array
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Leaf, chunk_key
from ckptkeeper.units import MiB

_ONE_FILE = MiB  # a leaf this small is not worth a file for each shard


class Piece(NamedTuple):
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


@dataclass(eq=False, slots=True)
class Chunk:
    array: int
    """Which of the snapshot's arrays it is from."""
    leaf: Leaf
    position: int
    key: str
    size: int
    """Of its file."""
    pieces: list[Piece]
    """Emptied once copied: on the CPU backend, a view that lives on stops the next step from donating."""
    checksum: int = 0
    has_nan: bool = False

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
        if sum(math.prod(grid.extent(piece.place)) for piece in self.pieces) < elements.size:
            file.fill(0)
        for piece in self.pieces:
            piece.copy_to(grid.view(elements, piece.place))
        self.pieces = []


def cut_arrays(arrays: list[Array], chunk_bytes: int, process: int, processes: int) -> list[Chunk]:
    """Gives every leaf its grid, and returns the chunks that this process writes."""
    turns = itertools.count()
    own: list[Chunk] = []
    for index, array in enumerate(arrays):
        leaf = array.leaf
        leaf.chunk = choose_chunk(array, chunk_bytes, processes)
        leaf.checksums = [0] * grid.count(leaf.shape, leaf.chunk)
        size = chunks.file_size(leaf.chunk, chunks.dtype_named(leaf.dtype))
        for position, cell, pieces in _share(array, turns, process, processes) if leaf.checksums else ():
            own.append(Chunk(index, leaf, position, chunk_key(array.item, leaf, cell), size, pieces))
    return own


def choose_chunk(array: Array, chunk_bytes: int, processes: int) -> grid.Shape:
    leaf = array.leaf
    alone = processes == 1 or not array.is_global
    shard = leaf.shape if alone and leaf.nbytes <= _ONE_FILE else _shard_shape(array)
    axes = range(len(leaf.shape))
    # Cutting the axes with the longest strides first keeps each chunk compact in the source.
    order = sorted(axes, key=lambda axis: -abs(array.value.strides[axis])) if leaf.kind == "numpy" else axes
    elements = chunk_bytes // chunks.dtype_named(leaf.dtype).itemsize
    return grid.chunk_shape(leaf.shape, shard, elements, tuple(order), alone)


def _shard_shape(array: Array) -> grid.Shape:
    if not array.sharding or len(array.sharding.device_set) == 1:
        return array.leaf.shape
    return grid.extent(next(iter(shardings.areas(array.sharding, array.leaf.shape).values())))


def _share(
    array: Array, turns: Iterator[int], process: int, processes: int
) -> Iterator[tuple[int, grid.Shape, list[Piece]]]:
    """Every process runs the same count, so the replicas of a shard take turns without a word between them."""
    leaf = array.leaf
    sources = _sources(array)
    layout = shardings.areas(array.sharding, leaf.shape) if array.sharding else {None: grid.whole(leaf.shape)}
    shard = grid.extent(next(iter(layout.values())))
    replicas: dict[grid.Shape, list[Any]] = {}
    for device in sorted(layout, key=lambda device: device and device.id):
        replicas.setdefault(tuple(s.start // n for s, n in zip(layout[device], shard, strict=True)), []).append(device)
    is_global = array.is_global

    for position, cell in enumerate(grid.cells(grid.whole(leaf.shape), leaf.chunk)):
        turn, area = next(turns), grid.region(cell, leaf.shape, leaf.chunk)
        holders = [group[turn % len(group)] for group in map(replicas.__getitem__, grid.cells(area, shard))]
        if holders[0] in sources if is_global else turn % processes == process:
            parts = [(device, grid.overlap(area, layout[device])) for device in holders]
            yield position, cell, [Piece(sources[d], grid.within(p, layout[d]), grid.within(p, area)) for d, p in parts]


def _sources(array: Array) -> dict[Any, Any]:
    """This process's shards by device: as views where they are in host memory."""
    value, sharding = array.value, array.sharding
    if sharding is None:
        return {None: value}
    if len(sharding.device_set) == 1:  # `addressable_shards` would tie the array into a reference cycle
        shards = dict.fromkeys(sharding.device_set, value)
    else:
        shards = {shard.device: shard.data for shard in value.addressable_shards}
    if devices.in_host_memory(sharding) and array.leaf.dtype != "int4":  # packed, so it has no view
        with jax.transfer_guard("allow"):
            shards = {device: np.asarray(shard) for device, shard in shards.items()}
    shape = _shard_shape(array)  # `pmap` drops the mapped axis from its shards
    return {device: shard if shard.shape == shape else shard.reshape(shape) for device, shard in shards.items()}
