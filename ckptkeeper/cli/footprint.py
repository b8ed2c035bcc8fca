"""What a run takes on disk, as `du` counts it."""

from collections.abc import Collection
from typing import NamedTuple

from ckptkeeper.run.catalog import Listing
from ckptkeeper.run.layout import MANIFEST, PRIVATE
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, nested_threads
from ckptkeeper.threads import map_parallel

MOST_MEASURED = 100
"""Of more steps than this, a sample is measured. Looking at every file of 10,000 steps takes seconds or minutes."""
_SAMPLES = 10


class Footprint(NamedTuple):
    bytes: int
    others: dict[str, int]
    """By name, the bytes of whatever is in the run's folder besides its steps, leftovers and bookkeeping."""
    is_exact: bool


def measure_run(
    store: Store, listing: Listing, *, exact: bool, seen: set[tuple[int, int]] | None = None, skip: Collection[str] = ()
) -> Footprint:
    """`seen` and `skip` are as for `store.measure`. Unless `exact`, the steps of a long run are estimated."""
    seen = set() if seen is None else seen
    steps = {step.folder for step in listing.steps}
    leftovers = {*listing.orbax_leftovers, *(folder for left in listing.leftovers for folder in left.folders)}
    others = {entry.name for entry in store.entries("")} - steps - leftovers - {MANIFEST, PRIVATE, *skip}
    if exact or len(steps) <= MOST_MEASURED:
        own, exact = store.measure("", seen, {*skip, *others}), True
    else:
        own = store.measure("", seen, {*skip, *others, *steps}) + _estimate(store, listing.steps)
    sizes = {name: store.measure(name, seen, skip) for name in sorted(others)}
    return Footprint(own + sum(sizes.values()), sizes, exact)


def _estimate(store: Store, steps: list[Step]) -> int:
    """Measures what some steps add to the one before, which they may share files with, and scales that up."""

    def added_at(position: int) -> int:
        seen: set[tuple[int, int]] = set()
        store.measure(steps[position - 1].folder, seen)
        return store.measure(steps[position].folder, seen)

    positions = [1 + (2 * sample + 1) * (len(steps) - 1) // (2 * _SAMPLES) for sample in range(_SAMPLES)]
    added = sum(map_parallel(added_at, positions, nested_threads(store)))
    recorded = sum(steps[position].size + 1 for position in positions)
    return store.measure(steps[0].folder, set()) + added * sum(step.size + 1 for step in steps[1:]) // recorded
