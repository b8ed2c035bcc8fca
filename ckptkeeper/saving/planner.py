"""How much of each kind of memory a save may use, from readings taken just before it."""

import dataclasses
import logging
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
        if isinstance(projection.refusal, InsufficientDisk) and self._writer:
            self._writer.wait()  # steps that are still being deleted may make the room
            projection = self._preflight.save(demand)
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
