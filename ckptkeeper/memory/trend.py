"""Telling a leak from the ordinary ups and downs of a job's memory. Pure."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ckptkeeper.memory.processes import Usage
from ckptkeeper.units import MiB

_FEWEST, _MOST = 8, 256  # samples
_LEAST_GROWTH = 32 * MiB


class Sample(NamedTuple):
    time: float
    room: int
    """What is free under the tightest limit, less the least that a save needs."""
    processes: Sequence[Usage] = ()


class Leak(NamedTuple):
    bytes_per_second: float
    seconds_left: float
    """Until a save no longer fits."""
    growing: list[Usage]
    """How much each process grew, most first. Empty if the growth is outside the job."""


def remember(samples: list[Sample], sample: Sample) -> list[Sample]:
    """Adds a sample. Older ones are thinned, so that a bounded list spans the whole run."""
    if len(samples) >= _MOST:
        half = len(samples) // 2
        spacing = (samples[half].time - samples[0].time) / (half // 2) or 1.0
        old = {int((one.time - samples[0].time) // spacing): one for one in reversed(samples[:half])}
        samples = [*reversed(old.values()), *samples[half:]]
    return [*samples, sample]


def find_leak(samples: Sequence[Sample]) -> Leak | None:
    """The steady loss of room over the shortest recent stretch that shows one.

    A jump (a compilation, an evaluation) is not steady, and a sawtooth gives its room back. Growth that has not yet
    taken half as much as is left may well be a buffer that is filling.
    """
    if len(samples) < _FEWEST:
        return None
    changes = [after.room - before.room for before, after in itertools.pairwise(samples[-64:])]
    usual = statistics.median(changes)
    noise = statistics.median(abs(change - usual) for change in changes)
    length = _FEWEST
    while length < 2 * len(samples):
        leak = _steady_loss(samples[-length:], max(_LEAST_GROWTH, 8 * noise))
        if leak:
            return leak
        length += length // 2
    return None


def _steady_loss(window: Sequence[Sample], least: float) -> Leak | None:
    """A leak, if the most room that each quarter of the window saw falls steadily, by `least` bytes or more."""
    start, span = window[0].time, window[-1].time - window[0].time
    quarters = [
        list(part) for _, part in itertools.groupby(window, lambda s: min(3, int(4 * (s.time - start) / (span or 1))))
    ]
    if len(quarters) < 4:
        return None
    roomiest = [max(quarter, key=lambda sample: sample.room) for quarter in quarters]
    first, last = roomiest[0], roomiest[-1]
    lost, left = first.room - last.room, max(0, window[-1].room)
    steady = all(a.room - b.room >= lost / 8 for a, b in itertools.pairwise(roomiest))
    still_going = window[-1].room < last.room or window[-1] is last
    if lost < max(least, last.room / 2) or not steady or not still_going:
        return None
    before = {process.pid: process.bytes for process in first.processes}
    grown = [process._replace(bytes=process.bytes - before.get(process.pid, 0)) for process in last.processes]
    growing = sorted((process for process in grown if process.bytes > lost / 50), key=lambda process: -process.bytes)
    rate = lost / (last.time - first.time)
    return Leak(rate, left / rate, growing)
