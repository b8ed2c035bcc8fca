"""How much of each kind of memory a save may use, from readings taken just before it."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Hashable, Mapping

from msgspec.structs import replace

from ckptkeeper.arrays import devices
from ckptkeeper.errors import InsufficientDisk
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.projection import SMALLEST_CHUNK, Budget, Demand, Projection
from ckptkeeper.run.writer import Writer
from ckptkeeper.saving.cutting import Chunk, choose_chunk
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.placement import device_room

log = logging.getLogger("ckptkeeper")


class Planner:
    def __init__(self, preflight: Preflight, writer: Writer | None, processes: int, device_budget: Budget) -> None:
        self._preflight, self._writer = preflight, writer
        self._processes, self._device_budget = processes, device_budget
        self._held_on_device: Counter[Hashable] = Counter()
        self._accelerator_used = self._warned = False
        self.untrained = {0}
        """Steps at which no train step has run yet, so that its peak device memory is unknown."""

    def project(self, snapshot: FlatState) -> Projection:
        demand = self._demand(snapshot)
        projection = self._preflight.save(demand)
        if isinstance(projection.refusal, InsufficientDisk):
            projection = self._make_room(demand, only_count=snapshot.abstract)
        if projection.warnings and not self._warned:
            self._warned = True
            log.warning("%s", " ".join(projection.warnings))
        return projection

    def device_rooms(self, step: int, own: list[Chunk]) -> dict[Hashable, int]:
        used = {chunk.device for chunk in own} - {None}
        self._accelerator_used |= bool(used)
        if step in self.untrained:
            return {}
        budget = self._device_budget
        return {one: device_room(devices.memory_stats(one), budget, self._held_on_device[one]) for one in used}

    def learn(self, projection: Projection, seconds: float, held_on_device: Mapping[Hashable, int]) -> None:
        self._preflight.learn(projection.demand.stored_bytes, seconds)
        self._held_on_device |= Counter(held_on_device)

    def _make_room(self, demand: Demand, only_count: bool) -> Projection:
        """Projects again once the run has freed what it can. With `only_count`, that counts as free but stays."""
        writer = self._writer
        if not writer:  # only the primary process can tell, and it refuses for all
            projection = self._preflight.save(demand)
            return dataclasses.replace(projection, space=projection.space._replace(bytes=None, files=None))
        writer.wait()  # steps that are still being deleted may make the room
        if not only_count:
            writer.make_room(lambda: _disk_shortfall(self._preflight.save(demand)))
        projection = self._preflight.save(demand)
        reclaimable, free = writer.reclaimable_bytes() if only_count else 0, projection.space.bytes
        if 0 < _disk_shortfall(projection) <= reclaimable:
            space = projection.space._replace(bytes=None if free is None else free + reclaimable, files=None)
            return dataclasses.replace(projection, space=space)
        return projection

    def _demand(self, snapshot: FlatState) -> Demand:
        # Between processes a chunk cannot straddle shards, so a shard of nearly prime length is one large chunk.
        spread = (array for array in snapshot.arrays if array.is_global)
        finest = (replace(one.leaf, chunk=choose_chunk(one, SMALLEST_CHUNK, self._processes)) for one in spread)
        forced = max((leaf.chunk_bytes for leaf in finest), default=0)
        total = snapshot.nbytes + sum(map(len, snapshot.files.values()))
        demand = Demand(
            bytes=total // self._processes,
            leaves=len(snapshot.arrays),
            stored_bytes=max(1, total),
            fixed_chunk=forced if forced > SMALLEST_CHUNK + TRAILER else 0,
        ).placed(snapshot.unallocated_host_bytes(), snapshot.uses_accelerator())
        return dataclasses.replace(demand, cold_accelerator=False) if self._accelerator_used else demand


def _disk_shortfall(projection: Projection) -> int:
    """How many bytes of steps would have to go, for the save to have the space and the inodes that it needs."""
    space, needed = projection.space, projection.disk_bytes
    for_bytes = 0 if space.bytes is None else needed - space.bytes
    lacking_files = 0 if space.files is None else projection.disk_files - space.files
    return max(for_bytes, math.ceil(projection.demand.stored_bytes * lacking_files / projection.disk_files))
