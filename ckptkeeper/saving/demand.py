"""What a save needs of memory and disk, and making room for it on the disk."""

import bisect
import dataclasses
import itertools
import math

import jax
from msgspec.structs import replace

from ckptkeeper.format import blosc, chunks
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.projection import SMALLEST_CHUNK, Demand, Projection
from ckptkeeper.run.writer import Writer
from ckptkeeper.saving.cutting import Chunk, choose_chunk, cut_arrays
from ckptkeeper.saving.encoding import Encoding
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.threads import map_parallel

_SAMPLED_CHUNKS = 32


def demand_of(state: FlatState, processes: int, encoding: Encoding, tracked_bytes: int = 0) -> Demand:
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
        packed_leaves=sum(encoding.packs(state.arrays)),
    ).placed(state.unallocated_host_bytes(), state.uses_accelerator())


def fit_on_disk(
    state: FlatState, demand: Demand, preflight: Preflight, writer: Writer | None, cluster: Cluster
) -> Projection:
    """Projects a save for which the disk is short, with what compression gains and what the run can free."""
    if writer:
        writer.wait()  # steps that are still being deleted may make the room
    gains = [0]
    if preflight.compresses and _disk_shortfall(preflight.save(demand)) > 0:
        gains = _compression_gains(state, cluster)
    # Room is made for the least gain if that can be done, and the save is refused only if the most would not do.
    for gain in gains:
        demand = dataclasses.replace(demand, compression_gain=gain)
        projection = _make_disk_room(demand, preflight, writer, only_count=state.abstract)
        if _disk_shortfall(projection) <= 0:
            break
    if cluster.is_primary:  # only it can tell what the run would free, and it refuses for all
        return projection
    return dataclasses.replace(projection, space=projection.space._replace(bytes=None, files=None))


def _compression_gains(state: FlatState, cluster: Cluster) -> list[int]:
    """The least and the most bytes that compression should save, from a sample of this process's chunks."""
    if any(isinstance(array.value, jax.ShapeDtypeStruct) for array in state.arrays):
        return [0]
    _, own = cut_arrays(state.arrays, SMALLEST_CHUNK, cluster.process, cluster.processes, Encoding("max"))
    ends = list(itertools.accumulate(chunk.size for chunk in own))
    if len(own) > _SAMPLED_CHUNKS:  # evenly spaced bytes, each of which stands for an equal share
        picks = [bisect.bisect(ends, ends[-1] * (at + 0.5) / _SAMPLED_CHUNKS) for at in range(_SAMPLED_CHUNKS)]
        shares = {own[pick]: picks.count(pick) / _SAMPLED_CHUNKS for pick in picks}
    else:
        shares = {chunk: chunk.size / ends[-1] for chunk in own}
    source, out = chunks.ThreadBuffer(), chunks.ThreadBuffer()

    def gain_of(chunk: Chunk) -> float:
        if not chunk.leaf.compressed:
            return 0
        file = source.take(chunk.size)
        chunk.fill(file)
        data = file[-TRAILER - chunk.leaf.data_bytes : -TRAILER]
        size = blosc.compress(data, chunk.leaf.itemsize, blosc.STRONG, out.take(chunk.size))
        return shares[chunk] * (1 - size / len(data)) if size else 0

    gain = sum(map_parallel(gain_of, list(shares), 1))
    if not gain:
        return [0]
    error = 1 / _SAMPLED_CHUNKS if len(shares) < len(own) else 0
    return [int(state.nbytes * min(1, max(gain / 2, gain + sign * error))) for sign in (-1, 1)]


def _make_disk_room(demand: Demand, preflight: Preflight, writer: Writer | None, only_count: bool) -> Projection:
    """Projects a save once the run has freed what it can. With `only_count`, that counts as free but stays."""
    if not writer:
        return preflight.save(demand)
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
