"""Giving each chunk the cheapest place that has room. Pure."""

import mmap
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

from ckptkeeper.memory.projection import Budget
from ckptkeeper.units import KiB, MiB

Place = Literal["device", "host", "scratch", "direct"]

SMALL_CHUNK = MiB
"""Moving a smaller chunk takes as long as moving one of this size: the time goes into calls, not bytes."""

EVACUATION_SECONDS = 5.0
"""All device copies must be able to reach the host in this time, half of the 10 s for which XLA waits for memory."""


class Room(NamedTuple):
    """Where a save may keep copies of chunks."""

    host: int
    devices: Mapping[Hashable, int] = {}
    evacuation_bytes_per_second: float = 0.0
    """How fast copies can be moved from all devices together to the host."""
    storage: int = 0
    """How much of the device copies the storage will take in time. Host room is set aside for the rest."""
    scratch: int = 0


def device_room(stats: Mapping[str, int] | None, budget: Budget, held_before: int = 0) -> int:
    """How much of a device's memory a copy may hold while train steps run.

    `stats` must be read after a train step has run, so that they include its peak. A statistic of 0 is one that the
    allocator does not report. `held_before` is the most that an earlier save held.
    """
    reported = {name: value for name, value in (stats or {}).items() if value > 0}
    if not ({"bytes_limit", "peak_bytes_in_use"} <= reported.keys()):
        return 0
    # A TPU counts a program's temporaries as reserved, and not as in use.
    peak = reported["peak_bytes_in_use"] + reported.get("peak_bytes_reserved", 0)
    estimates = []
    if "pool_bytes" in reported:
        # With preallocation the pool is the limit. Without, a copy must not make the pool grow: it never shrinks,
        # and regions that were added for small chunks are of no use to a step's one large buffer.
        estimates.append(reported["pool_bytes"] - peak)
    if "largest_free_block_bytes" in reported:
        estimates.append(reported["largest_free_block_bytes"] - reported.get("largest_alloc_size", 0))
    if not estimates:
        return 0
    spare = min(reported["bytes_limit"] - peak, *estimates)
    # Our last copy is part of the peak. Halving what it left would shrink the room at every save.
    wanted = max(spare // 2, held_before) if budget == "auto" else budget
    return max(0, min(wanted, spare * 9 // 10))


def place(chunks: Sequence[tuple[int, Hashable]], room: Room, small_on_device: bool = True) -> list[Place]:
    """Returns a place for each chunk, which is given as its size and the accelerator that holds it, or None.

    Without `small_on_device`, small chunks go to the host if they fit there.
    """
    places: list[Place] = ["direct"] * len(chunks)
    host_left, storage_left, device_left = room.host, room.storage, dict(room.devices)
    scratch_left = room.scratch
    movable_left = room.evacuation_bytes_per_second * EVACUATION_SECONDS
    # Small files cost the disk the most time for their size, so they are the first to be put off.
    for index in sorted(range(len(chunks)), key=lambda index: chunks[index][0]):
        size, device = chunks[index]
        in_memory, effort = footprint(size), max(size, SMALL_CHUNK)
        fits_host, fits_storage = in_memory <= host_left, effort <= storage_left
        fits_device = size <= device_left.get(device, 0) and effort <= movable_left and (fits_host or fits_storage)
        if fits_device and (small_on_device or size >= SMALL_CHUNK or not fits_host):
            places[index] = "device"
            device_left[device] -= size
            movable_left -= effort
            if fits_storage:
                storage_left -= effort
            else:
                host_left -= in_memory
        elif fits_host:
            places[index] = "host"
            host_left -= in_memory
        elif whole_pages(size) <= scratch_left:
            places[index] = "scratch"
            scratch_left -= whole_pages(size)
    return places


def footprint(size: int) -> int:
    """What a chunk takes in host memory. Large ones fill whole pages, so that each starts on one, for O_DIRECT."""
    return whole_pages(size) if size >= 128 * KiB else size + -size % 64


def whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
