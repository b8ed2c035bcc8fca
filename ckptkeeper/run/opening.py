"""From a path and a step's name to a checkpoint that can be read."""

from numbers import Integral
from typing import TYPE_CHECKING, Literal, NamedTuple

from ckptkeeper.errors import DamagedCheckpoint, NoCheckpoint
from ckptkeeper.format.contents import CONTENTS
from ckptkeeper.format.orbax_files import STEP_METADATA, TREE_METADATA
from ckptkeeper.run import layout
from ckptkeeper.run.catalog import written_by_us
from ckptkeeper.run.documents import read_record, require_record
from ckptkeeper.run.retention import Step, rank
from ckptkeeper.run.run import Run, describe_steps
from ckptkeeper.storage import Store, join

if TYPE_CHECKING:
    from ckptkeeper.format.reading import Checkpoint

StepChoice = int | Literal["latest", "best"] | None


class Located(NamedTuple):
    """A run, a step in it, or an item of that step. A step on its own counts as being in the folder above it."""

    store: Store
    folder: str | None = None
    item: str | None = None


def locate(store: Store) -> Located:
    """What the root of `store` is."""
    entries = store.entries("")
    names = {entry.name for entry in entries}
    parent, name = store.split()
    if layout.TEMPORARY in name:
        raise NoCheckpoint(f"{store.url} is an unfinished or half-deleted step. Give the run's folder instead.")
    if layout.MANIFEST in names or not names:
        return Located(store)
    if not names & {layout.RECORD, CONTENTS} and (parent.exists(layout.RECORD) or parent.exists(CONTENTS)):
        return Located(*parent.split(), name)
    if names & {layout.RECORD, CONTENTS, STEP_METADATA, TREE_METADATA}:
        return Located(parent, name)
    folders = [entry.name for entry in entries if entry.is_folder]
    if not any(map(layout.STEP_NAME.fullmatch, folders)) and any(store.exists(join(f, TREE_METADATA)) for f in folders):
        return Located(parent, name)
    return Located(store)


def open_step(store: Store, folder: str) -> "Checkpoint":
    from ckptkeeper.format.reading import OwnCheckpoint  # NumPy is too slow an import for `inspect RUN`

    record = read_record(store, folder)
    if record is None and written_by_us(store, folder):
        record = require_record(store, folder)
    if record and record.contents_crc32c is not None:
        return OwnCheckpoint(store, folder, record.contents_crc32c, record.items)
    from ckptkeeper.format.foreign.checkpoint import ForeignCheckpoint  # tensorstore is slow to import

    return ForeignCheckpoint(store, folder, tuple(record.dropped_items) if record else ())


def choose(run: Run, choice: StepChoice) -> Step:
    if isinstance(choice, Integral) and not isinstance(choice, bool):
        return run.find(int(choice))
    if choice not in (None, "latest", "best"):
        raise ValueError(f"step={choice!r} must be a number, 'latest' or 'best'.")
    if choice != "best" and (newest := run.newest()) and not newest.damage:
        return newest
    steps = run.listing(fresh=choice == "best").steps
    if not steps:
        raise NoCheckpoint(f"There is no checkpoint at {run.store.url}. Check the path.")
    if choice != "best":
        if steps[-1].damage:
            raise DamagedCheckpoint(f"{steps[-1].damage} Name an older step. {describe_steps(steps)}")
        return steps[-1]
    policy = run.policy()
    if not policy or not policy.best:
        raise NoCheckpoint(f"{run.store.url} has no best step: its policy has no Best rule. Name a step instead.")
    if ranked := rank(steps, policy.best[0]):
        return ranked[0]
    raise NoCheckpoint(f"No step of {run.store.url} has a finite {policy.best[0].metric!r}. Name a step instead.")
