"""Giving each chunk the cheapest place that has room. Pure."""

import mmap
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

from ckptkeeper.memory.projection import Budget
from ckptkeeper.units import KiB, MiB

Place = Literal["linked", "device", "host", "direct"]

_WORTH_A_COMPILATION = MiB
_STATS = ("bytes_limit", "peak_bytes_in_use", "largest_free_block_bytes", "largest_alloc_size")


def device_room(stats: Mapping[str, int] | None, budget: Budget, held_before: int = 0) -> int:
    """How much of a device's memory a copy may hold while train steps run.

    `stats` must be read after a train step has finished, so that they include its peak.
    """
    if not stats or not all(name in stats for name in _STATS):
        return 0
    # Without preallocation the first term overstates what the next step could get in one block.
    spare = min(
        stats["bytes_limit"] - stats["peak_bytes_in_use"],
        stats["largest_free_block_bytes"] - stats["largest_alloc_size"],
    )
    # Our last copy is part of the peak. Halving what it left would shrink the room at every save.
    wanted = max(spare // 2, held_before) if budget == "auto" else budget
    return max(0, min(wanted, spare * 9 // 10))


def place(chunks: Sequence[tuple[int, Hashable]], rooms: Mapping[Hashable, int], host_room: int) -> list[Place]:
    """A place for each chunk, which is given as its size and the accelerator that holds it, or None."""
    places: list[Place] = ["direct"] * len(chunks)
    left = dict(rooms)
    # Small files cost the disk the most time for their size, so they are the first to be put off.
    for index in sorted(range(len(chunks)), key=lambda index: chunks[index][0]):
        size, device = chunks[index]
        fits_host, fits_device = footprint(size) <= host_room, size <= left.get(device, 0)
        if fits_device and (size >= _WORTH_A_COMPILATION or not fits_host):
            places[index] = "device"
            left[device] -= size
        elif fits_host:
            places[index] = "host"
            host_room -= footprint(size)
    return places


def footprint(size: int) -> int:
    """What a chunk takes in host memory. Large ones fill whole pages, so that each starts on one, for O_DIRECT."""
    unit = mmap.PAGESIZE if size >= 128 * KiB else 64
    return -(-size // unit) * unit
