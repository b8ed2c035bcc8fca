"""Taking the readings that a projection needs. No JAX, so the command line uses it too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from ckptkeeper.errors import InsufficientMemory
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.limits import Limit, read_limits
from ckptkeeper.memory.processes import Peer
from ckptkeeper.memory.projection import LOCAL_DISK_BYTES_PER_SECOND, Budget, Compression, Demand, Projection, project
from ckptkeeper.storage import Space, Store
from ckptkeeper.storage.scratch import Scratch
from ckptkeeper.units import MiB

_WORTH_TIMING = 64 * MiB


class MemorySettings(Protocol):
    """The settings that a preflight reads."""

    @property
    def host_budget(self) -> Budget: ...
    @property
    def memory_limit(self) -> int | None: ...
    @property
    def grace(self) -> float | None: ...
    @property
    def compression(self) -> Compression: ...


def reading_demand(checkpoint: Checkpoint, arrays: Sequence[tuple[str, Leaf]]) -> Demand:
    """What it takes to read these arrays, each given with its item's name, without keeping them."""
    largest = max((checkpoint.piece_bytes(item, leaf) for item, leaf in arrays), default=1)
    return Demand(
        bytes=sum(leaf.nbytes for _, leaf in arrays),
        leaves=len(arrays),
        resident=checkpoint.retained_bytes(largest),
        chunk_copies=checkpoint.chunk_copies,
        fixed_chunk=largest,
    )


class Preflight:
    """Projects saves and restores on one store, with fresh readings each time."""

    def __init__(
        self,
        store: Store,
        settings: MemorySettings,
        peers: Callable[[], Sequence[Peer]] = tuple,
        scratch: Scratch | None = None,
        *,
        only_looks: bool = False,
    ) -> None:
        self.store, self._settings, self._peers, self.scratch = store, settings, peers, scratch
        self._only_looks = only_looks
        self.save_seconds: float | None = None
        self.bytes_per_second: float | None = None
        self._spool_bytes_per_second = LOCAL_DISK_BYTES_PER_SECOND

    def learn(self, size: int, seconds: float | None) -> None:
        """Takes the storage's speed from a step that was saved."""
        if seconds:
            self.save_seconds, self.bytes_per_second = seconds, size / seconds

    def learn_scratch(self, size: int, seconds: float) -> None:
        if size >= _WORTH_TIMING and seconds:
            self._spool_bytes_per_second = size / seconds

    @property
    def compresses(self) -> bool:
        return self._settings.compression != "none"

    def limits(self) -> list[Limit]:
        return read_limits(self._settings.memory_limit, self._peers())

    def save(self, demand: Demand) -> Projection:
        return self._unless_scratch_is_in_the_way(lambda: self._save(demand))

    def restore(self, path: str, demand: Demand) -> Projection:
        budget, threads = self._settings.host_budget, self.store.threads
        return self._unless_scratch_is_in_the_way(
            lambda: project("restore", path, demand, self.limits(), Space(), budget, threads)
        )

    def _unless_scratch_is_in_the_way(self, work_out: Callable[[], Projection]) -> Projection:
        """Copies that take memory, or the run's own disk, are given up before they cause a refusal."""
        projection = work_out()
        if not self.scratch or self._only_looks or projection.ok:
            return projection
        room = self.scratch.room()
        lacks_memory = isinstance(projection.refusal, InsufficientMemory)
        is_in_the_way = room.in_memory if lacks_memory else room.shared_with_run is not None
        return work_out() if is_in_the_way and self.scratch.give_back() else projection

    def _save(self, demand: Demand) -> Projection:
        store, settings = self.store, self._settings
        demand = replace(demand, compresses=self.compresses)
        projection = project(
            "save to",
            store.url,
            demand,
            self.limits(),
            store.space(),
            settings.host_budget,
            store.threads,
            self.bytes_per_second,
            settings.grace,
            self.scratch.room() if self.scratch and not demand.skips_scratch else None,
        )
        return replace(projection, spool_bytes_per_second=self._spool_bytes_per_second)
