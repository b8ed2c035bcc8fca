"""Taking the readings that a projection needs. No JAX, so the command line uses it too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.limits import Limit, read_limits
from ckptkeeper.memory.processes import Peer
from ckptkeeper.memory.projection import Budget, Compression, Demand, Projection, project
from ckptkeeper.storage import Space, Store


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

    def __init__(self, store: Store, settings: MemorySettings, peers: Callable[[], Sequence[Peer]] = tuple) -> None:
        self.store, self._settings, self._peers = store, settings, peers
        self.save_seconds: float | None = None
        self._bytes_per_second: float | None = None

    def learn(self, size: int, seconds: float | None) -> None:
        """Takes the storage's speed from a step that was saved."""
        if seconds:
            self.save_seconds, self._bytes_per_second = seconds, size / seconds

    @property
    def compresses(self) -> bool:
        return self._settings.compression != "none"

    def limits(self) -> list[Limit]:
        return read_limits(self._settings.memory_limit, self._peers())

    def save(self, demand: Demand) -> Projection:
        store, settings = self.store, self._settings
        demand = replace(demand, chunk_copies=demand.chunk_copies + store.copies, compresses=self.compresses)
        return project(
            "save to",
            store.url,
            demand,
            self.limits(),
            store.space(),
            settings.host_budget,
            store.threads,
            self._bytes_per_second,
            settings.grace,
        )

    def restore(self, path: str, demand: Demand) -> Projection:
        return project("restore", path, demand, self.limits(), Space(), self._settings.host_budget, self.store.threads)
