"""The first stage of a save: cutting the state into chunks, linking the unchanged ones, and placing the rest."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ckptkeeper.arrays import devices, launching
from ckptkeeper.format.contents import Item
from ckptkeeper.memory.projection import Projection
from ckptkeeper.saving.cutting import Chunk, cut_state
from ckptkeeper.saving.encoding import Encoding
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.links import Links
from ckptkeeper.saving.placement import SMALL_CHUNK, Place, Room, place

_COPY = launching.Kernel(devices.copy_region)


class Budget(NamedTuple):
    """What one process may use for a save."""

    chunk_bytes: int
    threads: int
    room: Room
    encoding: Encoding
    workspaces: int
    """How many chunks may be compressed, or packs be filled, at once."""
    stalls_training: bool = True
    """False if the caller has chosen to wait for the whole save."""
    spool_threads: int = 0
    """How many chunks may be on their way to scratch at once."""

    @classmethod
    def of(cls, projection: Projection, room: Room, encoding: Encoding) -> "Budget":
        if projection.demand.compression_gain:  # it fits on the disk only once compressed
            encoding = encoding._replace(compression="max")
        budget = cls(projection.chunk_bytes, projection.threads, room, encoding, max(1, projection.workspaces))
        return budget._replace(spool_threads=projection.spool_threads)


class Plan(NamedTuple):
    items: dict[str, Item]
    """With each leaf's chunk shape and encoding."""
    places: dict[Chunk, Place]
    """This process's chunks that are to be written."""
    linked: list[Chunk]
    budget: Budget


def plan(
    state: FlatState, folder: str, budget: Budget, job: Job, process: int, processes: int, links: Links | None
) -> Plan:
    """Takes the arrays out of `state`: from here on only the chunks refer to them."""
    items, own = cut_state(state, budget.chunk_bytes, process, processes, budget.encoding)
    state.arrays = []
    linked = links.link(own, folder, budget.threads, job) if links else []
    unlinked = [chunk for chunk in own if chunk.pieces]
    places = choose_places(unlinked, budget.room)
    return Plan(items, dict(zip(unlinked, places, strict=True)), linked, budget)


def choose_places(own: Sequence[Chunk], room: Room) -> list[Place]:
    # A small chunk is not worth a compilation of its own, so it is copied on the device only as part of a batch.
    small = [chunk for chunk in own if chunk.size < SMALL_CHUNK and room.devices.get(chunk.device)]
    are_ready = [batch.prepare() for batch, _ in copy_batches(small)]
    return place([(chunk.size, chunk.device) for chunk in own], room, small_on_device=all(are_ready))


def copy_batches(copied: Sequence[Chunk]) -> list[tuple[launching.Batch, Sequence[Chunk]]]:
    """Groups chunks that are to be copied on their devices into launches.

    They come in the order in which they are placed, so that a save with less room uses the same programs.
    """
    groups: dict[Hashable, list[Chunk]] = {}
    for chunk in sorted(copied, key=lambda chunk: chunk.size):
        groups.setdefault((chunk.device, chunk.size < SMALL_CHUNK), []).append(chunk)
    found = []
    for group in groups.values():
        found += launching.split(_COPY, group, [(chunk.pieces[0].source, chunk.pieces[0].box) for chunk in group])
    return found
