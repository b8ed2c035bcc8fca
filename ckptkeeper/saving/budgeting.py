"""How much of each kind of memory a save may use, from readings taken just before it."""

import dataclasses
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Hashable, Sequence

from ckptkeeper.arrays import devices, fetching
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import InsufficientDisk, InsufficientMemory
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.projection import Demand, Projection
from ckptkeeper.run.writer import Writer
from ckptkeeper.saving import staging
from ckptkeeper.saving.compressing import Speeds
from ckptkeeper.saving.cutting import Chunk
from ckptkeeper.saving.demand import demand_of, fit_on_disk
from ckptkeeper.saving.encoding import Encoding
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.placement import SMALL_CHUNK, Room, device_room, place
from ckptkeeper.saving.plan import Budget, copy_batches
from ckptkeeper.saving.reuse import way_to_reuse
from ckptkeeper.saving.write import Written
from ckptkeeper.threads import CORES, try_start

log = logging.getLogger("ckptkeeper")

_STORAGE_SECONDS = 3.0  # of the storage's last speed: it may then be well under half as fast, and still be in time
_EVACUATED_BYTES_PER_SECOND = 0.6e9  # for each thread, into fresh memory: half of what an H100's host did
_MOST_SLACK_SECONDS = 30.0


class Budgeter:
    def __init__(self, preflight: Preflight, writer: Writer | None, cluster: Cluster, settings: Settings) -> None:
        self._preflight, self._writer = preflight, writer
        self._cluster, self._device_budget = cluster, settings.device_budget
        self._held_on_device: Counter[Hashable] = Counter()
        self._written_bytes_per_second = 0.0
        self._last_save_at: float | None = None
        self.accelerator_is_warm = self._warned = self._advised = False
        self.preparer, self.speeds = staging.Preparer(), Speeds()
        self.encoding = Encoding(settings.compression, settings.link_unchanged and bool(way_to_reuse(preflight.store)))
        self.untrained = {0}
        """Steps at which no train step has run yet, so that its peak device memory is unknown."""

    def project(self, state: FlatState, tracked_bytes: int = 0, *, skip_scratch: bool = False) -> Projection:
        """The preflight of a save. Before it refuses one, it frees what memory and disk it can."""
        demand = dataclasses.replace(self._demand(state, tracked_bytes), skips_scratch=skip_scratch)
        projection = self._preflight.save(demand)
        if isinstance(projection.refusal, InsufficientMemory) and self.preparer.holds_memory:
            self.preparer.give_back()
            projection = self._preflight.save(demand)
        if isinstance(projection.refusal, InsufficientDisk):
            projection = fit_on_disk(state, demand, self._preflight, self._writer, self._cluster)
        if projection.warnings and not self._warned:
            self._warned = True
            log.warning("%s", " ".join(projection.warnings))
        return projection

    def budget(self, step: int, state: FlatState, projection: Projection, chunk_bytes: int) -> Budget:
        """What the save that begins now may use."""
        self.preparer.save_began()
        accelerators = _accelerators(state)
        self.accelerator_is_warm |= bool(accelerators)
        now, previous = time.monotonic(), self._last_save_at
        self._last_save_at = now
        if previous:  # for a trainer that does not say when its next save is due
            self.preparer.expect(now - previous, give_or_take=min(_MOST_SLACK_SECONDS, (now - previous) / 20))
        room = self._room(projection, [] if step in self.untrained else accelerators)
        # Prepared memory was within the budget, but now counts as in use.
        room = room._replace(host=max(room.host, self.preparer.prepared_bytes))
        return Budget.of(projection, room, self.encoding)._replace(chunk_bytes=chunk_bytes)

    def learn(self, projection: Projection, written: Written, seconds: float) -> None:
        """Takes from a committed save what the next can use."""
        self._preflight.learn(projection.demand.stored_bytes, seconds - written.avoidable_seconds)
        self._preflight.learn_scratch(written.bytes_by_place["scratch"], written.spool_seconds)
        self._advise(projection, written)
        self._held_on_device |= Counter(written.held_on_device)
        self._written_bytes_per_second = written.bytes_per_second
        self._prepare_for(projection.demand, written.chunks)

    def warm_up(self, state: FlatState, own: Sequence[Chunk]) -> None:
        """Starts the self-tests and compilations for saves of such a state. They hold none of its arrays."""
        accelerators = _accelerators(state)
        # No train step has run, so this room is the most that a save could get.
        rooms = {one: device_room(devices.memory_stats(one), self._device_budget) for one in accelerators}
        places = place([(chunk.size, chunk.device) for chunk in own], Room(0, rooms, math.inf, sys.maxsize))
        for batch, _ in copy_batches([chunk for chunk, where in zip(own, places, strict=True) if where == "device"]):
            batch.prepare()
        if accelerators:
            try_start(lambda: [fetching.fetcher_for(one) for one in accelerators])
        self._last_save_at = time.monotonic()
        self._prepare_for(self._demand(state), own)

    def _advise(self, projection: Projection, written: Written) -> None:
        """Says once what would have spared the train loop a long wait for the storage."""
        speed = self._preflight.bytes_per_second
        advice = (
            None if projection.demand.skips_scratch else projection.advice_for(written.bytes_by_place["direct"], speed)
        )
        if advice and not self._advised:
            self._advised = True
            log.warning("%s", advice)

    def _room(self, projection: Projection, accelerators: Sequence[devices.Device]) -> Room:
        host = staging.without_padding(projection.staged_bytes)
        budget, held = self._device_budget, self._held_on_device
        rooms = {one: device_room(devices.memory_stats(one), budget, held[one]) for one in accelerators}
        bus = min((fetching.fetcher_for(one).drain_bytes_per_second for one in rooms if rooms[one]), default=0)
        if not bus:
            return Room(host, scratch=projection.spooled_room)
        evacuation = min(bus / 2, _EVACUATED_BYTES_PER_SECOND * min(CORES, projection.threads))
        # Should the storage stall, what was left to it must still fit in the memory that is free beyond the budget.
        beyond_budget = (projection.binding.share - projection.fixed_bytes) * 9 // 10 - projection.budget
        storage = min(int(self._written_bytes_per_second * _STORAGE_SECONDS), beyond_budget)
        return Room(host, rooms, evacuation, max(0, storage), projection.spooled_room)

    def _prepare_for(self, demand: Demand, own: Sequence[Chunk]) -> None:
        """Has staging memory prepared for a next save of chunks like these."""
        sizes = [(chunk.size, chunk.device) for chunk in own]
        accelerators = list({device for _, device in sizes} - {None})

        def forecast() -> staging.Forecast:
            projection = self._preflight.save(dataclasses.replace(demand, cold_accelerator=False, skips_scratch=False))
            places = place(sizes, self._room(projection, accelerators))
            staged = [size for (size, _), where in zip(sizes, places, strict=True) if where == "host"]
            staged.sort(key=lambda size: size < SMALL_CHUNK)  # as they are written
            return staging.Forecast(staging.block_sizes(staged), accelerators)

        self.preparer.follow(forecast, sum(size for size, device in sizes if device))

    def _demand(self, state: FlatState, tracked_bytes: int = 0) -> Demand:
        demand = demand_of(state, self._cluster.processes, self.encoding, tracked_bytes)
        return dataclasses.replace(demand, cold_accelerator=False) if self.accelerator_is_warm else demand


def _accelerators(state: FlatState) -> list[devices.Device]:
    used = {array.sharding for array in state.arrays if array.sharding}
    return list({device for one in used if not devices.in_host_memory(one) for device in devices.local(one)})
