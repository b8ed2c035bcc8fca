"""Cutting an array into a regular grid of chunks."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

Shape = tuple[int, ...]
Region = tuple[slice, ...]
"""A box in an array. Every slice has a start and a stop."""


@functools.lru_cache(maxsize=1024)
def chunk_shape(shape: Shape, shard: Shape, elements: int, axes: Shape, may_straddle: bool) -> Shape:
    """A chunk of about `elements` or fewer, from cutting `shard` along `axes` in turn.

    Lengths that divide the shard are preferred, because edge chunks are padded on disk. Unless `may_straddle`, a
    chunk lies within one shard, even if that leaves it larger than asked.
    """
    chunk = [max(1, length) for length in shard]
    for axis in axes:
        if math.prod(chunk) <= elements:
            break
        length = chunk[axis]
        wanted = max(1, elements * length // math.prod(chunk))
        divisors = [d for low in range(1, math.isqrt(length) + 1) if length % low == 0 for d in (low, length // low)]
        chunk[axis] = max(d for d in divisors if d <= wanted)
        if 2 * chunk[axis] >= wanted:
            continue
        if may_straddle or length == shape[axis]:
            chunk[axis] = _padded_length(length, wanted, chunk[axis])
        elif 16 * chunk[axis] < wanted:  # a nearly prime length would make millions of files
            chunk[axis] = min(d for d in divisors if d > wanted)
    return tuple(chunk)


def _padded_length(length: int, wanted: int, divisor: int) -> int:
    """A chunk length near `wanted` that pads by 1% at most. Failing that, `divisor`, unless it is far too small."""
    fewest = math.ceil(length / wanted)
    sizes = [math.ceil(length / pieces) for pieces in range(fewest, fewest + min(fewest, 64) + 1)]
    for size in sizes:
        padding = -length % size
        if 100 * padding <= length:
            return size
    return divisor if 64 * divisor >= wanted else sizes[0]


def count(shape: Shape, chunk: Shape) -> int:
    """How many chunks the array has."""
    return math.prod(-(-length // step) for length, step in zip(shape, chunk, strict=True))


def cells(area: Region, chunk: Shape) -> Iterator[Shape]:
    """The grid position of every chunk that overlaps `area`, in C order."""
    spans = zip(area, chunk, strict=True)
    return itertools.product(*(range(side.start // step, -(-side.stop // step)) for side, step in spans))


def position(cell: Shape, shape: Shape, chunk: Shape) -> int:
    """Which chunk `cell` is, counting in C order."""
    index = 0
    for at, length, step in zip(cell, shape, chunk, strict=True):
        index = index * -(-length // step) + at
    return index


def region(cell: Shape, shape: Shape, chunk: Shape) -> Region:
    """The part of the array that a chunk holds."""
    sides = zip(cell, shape, chunk, strict=True)
    return tuple(slice(at * step, min((at + 1) * step, length)) for at, length, step in sides)


def slabs(shape: Shape, elements: int) -> Iterator[Region]:
    """Cuts an array into regions of `elements` or fewer, which are contiguous and in C order."""
    step = chunk_shape(shape, shape, elements, tuple(range(len(shape))), True)
    return (region(cell, shape, step) for cell in cells(whole(shape), step))


def view(array: Any, area: Region) -> Any:
    """`array[area]`, which stays an array even when it has no axes."""
    return array[(*area, ...)]


def whole(shape: Sequence[int]) -> Region:
    return tuple(slice(0, length) for length in shape)


def resolve(index: Sequence[slice | int], shape: Shape) -> Region:
    """A shard's index as JAX gives it: with open ends, and under `pmap` with integers."""
    sides = (side if isinstance(side, slice) else slice(side, side + 1) for side in index)
    return tuple(slice(*side.indices(length)[:2]) for side, length in zip(sides, shape, strict=True))


def extent(area: Region) -> Shape:
    return tuple(side.stop - side.start for side in area)


def origin(area: Region) -> Shape:
    return tuple(side.start for side in area)


def overlap(one: Region, other: Region) -> Region | None:
    """What two regions have in common, if anything."""
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return common if all(side.start < side.stop for side in common) else None


def moved(inner: Region, outer: Region) -> Region:
    """`inner`, which was measured from the corner of `outer`, in the whole array's coordinates."""
    return tuple(slice(a.start + b.start, a.stop + b.start) for a, b in zip(inner, outer, strict=True))


def within(inner: Region, outer: Region) -> Region:
    """`inner`, measured from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
