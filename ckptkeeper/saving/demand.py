"""What a save needs of memory and disk, and making room for it on the disk."""

import dataclasses
import math

from msgspec.structs import replace

from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.projection import SMALLEST_CHUNK, Demand, Projection
from ckptkeeper.run.writer import Writer
from ckptkeeper.saving.cutting import choose_chunk
from ckptkeeper.saving.flattening import FlatState


def demand_of(state: FlatState, processes: int, tracked_bytes: int = 0) -> Demand:
    # Between processes a chunk cannot straddle shards, so a shard of nearly prime length is one large chunk.
    spread = (array for array in state.arrays if array.is_global)
    finest = (replace(array.leaf, chunk_shape=choose_chunk(array, SMALLEST_CHUNK, processes)) for array in spread)
    forced = max((leaf.chunk_bytes for leaf in finest), default=0)
    total = state.nbytes + sum(map(len, state.files.values()))
    return Demand(
        bytes=total // processes,
        leaves=len(state.arrays),
        stored_bytes=max(1, total + tracked_bytes),
        fixed_chunk=forced if forced > SMALLEST_CHUNK + TRAILER else 0,
    ).placed(state.unallocated_host_bytes(), state.uses_accelerator())


def make_disk_room(demand: Demand, preflight: Preflight, writer: Writer | None, only_count: bool) -> Projection:
    """Projects a save once the run has freed what it can. With `only_count`, that counts as free but stays."""
    if not writer:  # only the primary process can tell, and it refuses for all
        projection = preflight.save(demand)
        return dataclasses.replace(projection, space=projection.space._replace(bytes=None, files=None))
    writer.wait()  # steps that are still being deleted may make the room
    if not only_count:
        writer.make_room(lambda: _disk_shortfall(preflight.save(demand)))
        return preflight.save(demand)
    projection, reclaimable = preflight.save(demand), writer.reclaimable_bytes()
    if not 0 < _disk_shortfall(projection) <= reclaimable:
        return projection
    free = projection.space.bytes
    space = projection.space._replace(bytes=None if free is None else free + reclaimable, files=None)
    return dataclasses.replace(projection, space=space)


def _disk_shortfall(projection: Projection) -> int:
    """How many bytes of steps would have to go, for the save to have the space and the inodes that it needs."""
    space, needed = projection.space, projection.disk_bytes
    for_bytes = 0 if space.bytes is None else needed - space.bytes
    lacking_files = 0 if space.files is None else projection.disk_files - space.files
    return max(for_bytes, math.ceil(projection.demand.stored_bytes * lacking_files / projection.disk_files))
