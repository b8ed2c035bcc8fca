"""How much of each kind of memory a save may use, from readings taken just before it."""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping

from ckptkeeper.engine import devices
from ckptkeeper.engine.cutting import Chunk, choose_chunk
from ckptkeeper.engine.placement import device_room
from ckptkeeper.engine.snapshot import Snapshot
from ckptkeeper.errors import InsufficientDisk
from ckptkeeper.format import chunks
from ckptkeeper.memory.projection import ACCELERATOR_COPIES, SMALLEST_CHUNK, Budget, Demand, Projection
from ckptkeeper.preflight import Preflight
from ckptkeeper.run.writer import Writer

log = logging.getLogger("ckptkeeper")


class Planner:
    def __init__(self, preflight: Preflight, writer: Writer | None, processes: int, device_budget: Budget) -> None:
        self._preflight, self._writer = preflight, writer
        self._processes, self._device_budget = processes, device_budget
        self._held_on_device: Counter[Hashable] = Counter()
        self._accelerator_used = self._warned = False
        self.untrained = {0}
        """Steps at which no train step has run yet, so that its peak device memory is unknown."""

    def project(self, snapshot: Snapshot) -> Projection:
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

    def _demand(self, snapshot: Snapshot) -> Demand:
        # Between processes a chunk cannot straddle shards, so a shard of nearly prime length is one large chunk.
        smallest = [(a.leaf, choose_chunk(a, SMALLEST_CHUNK, self._processes)) for a in snapshot.arrays if a.is_global]
        forced = max((chunks.file_size(chunk, chunks.dtype_named(leaf.dtype)) for leaf, chunk in smallest), default=0)
        on_accelerator = snapshot.uses_accelerator()
        total = snapshot.nbytes + sum(map(len, snapshot.files.values()))
        return Demand(
            bytes=total // self._processes,
            leaves=len(snapshot.arrays),
            stored_bytes=max(1, total),
            resident=snapshot.unallocated_host_bytes(),
            chunk_copies=1 + ACCELERATOR_COPIES * on_accelerator,
            fixed_chunk=forced if forced > SMALLEST_CHUNK + chunks.TRAILER else 0,
            cold_accelerator=on_accelerator and not self._accelerator_used,
        )
