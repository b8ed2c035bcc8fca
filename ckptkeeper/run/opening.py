"""The one way to read a step: choose it, hold it against pruning, open it, and try another if that is called for."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar, cast

import msgspec

from ckptkeeper.errors import CheckpointError, DamagedCheckpoint, NoCheckpoint, StateMismatch, bulleted
from ckptkeeper.format import bare, unreadable
from ckptkeeper.format.checksums import reread_if_damaged
from ckptkeeper.format.contents import CONTENTS, DEFAULT_ITEM
from ckptkeeper.format.foreign.recognizing import INDEX_SUFFIX, MSGPACK_FILE, SHARD_NAME, SUFFIX, file_format
from ckptkeeper.format.orbax_files import STEP_METADATA, TREE_METADATA
from ckptkeeper.run import layout
from ckptkeeper.run.documents import read_record, require_record
from ckptkeeper.run.flax_files import readable_steps
from ckptkeeper.run.folders import TREE_FILES, written_by_us
from ckptkeeper.run.retention import rank
from ckptkeeper.run.run import Run, describe_steps
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Entry, Store, join

if TYPE_CHECKING:
    from ckptkeeper.format.reading import Checkpoint
    from ckptkeeper.hosts.cluster import Cluster

log = logging.getLogger("ckptkeeper")

T = TypeVar("T")
StepChoice = int | Literal["latest", "best"] | None
StepFilter = Callable[[Step], bool] | None

_MOST_PRUNED = 20
"""How many steps in a row may be pruned under a reader before it gives up."""


class Located(NamedTuple):
    """A run, a step in it, or an item of that step. A lone step or file counts as being in the folder above it."""

    store: Store
    folder: str | None = None
    item: str | None = None


class StepRead(NamedTuple, Generic[T]):
    value: T
    step: Step
    damaged: list[Step]
    """The newer steps that a fallback passed over, newest first. They are still in the run."""


def read_step(
    run: Run,
    choice: StepChoice | Step,
    read: Callable[["Checkpoint"], T],
    *,
    fall_back: bool = False,
    hold: bool = True,
    among: StepFilter = None,
    cluster: "Cluster | None" = None,
) -> StepRead[T]:
    """Chooses a step, opens it, and calls `read` on it.

    If the step is pruned meanwhile, "latest" and "best" are chosen again. Any other choice raises NoCheckpoint.

    Args:
        choice: A number, "latest" or None, "best", or a step from the run's listing.
        fall_back: After a damaged step, tries the next older one that is not thinned. `choice` must be None.
        hold: Keeps the step from being pruned while it is read, with a lock file in the run.
        among: Only the steps that pass this test can be chosen.
        cluster: The processes that read together. The primary chooses and holds, and an error on one is raised on all.
    """
    damaged: list[Step] = []
    faults: list[str] = []

    def next_step() -> Step | None:
        if fall_back:
            return _newest_unthinned(run, among, below=damaged[-1].step if damaged else None)
        return choice if isinstance(choice, Step) else choose(run, choice, among)

    pruned = 0
    while pruned < _MOST_PRUNED:
        step = msgspec.convert(_on_primary(cluster, "choose", next_step), Step | None)
        if step is None:
            raise _no_intact_step(run, faults) if faults else _no_steps(run)
        try:
            value = read_folder(run, step.folder, read, hold=hold, cluster=cluster, known_damage=step.damage)
            return StepRead(value, step, damaged)
        except CheckpointError as error:
            if _on_primary(cluster, "pruned", partial(_was_pruned, run, step)):
                if choice not in (None, "latest", "best"):
                    raise NoCheckpoint(f"Step {step.step} of {run.store.url} was pruned while it was read.") from None
                pruned += 1
            elif fall_back and isinstance(error, DamagedCheckpoint):
                log.error("Step %d of %s is damaged: %s", step.step, run.store.url, str(error))
                damaged.append(step)
                faults.append(" ".join([f"step {step.step}: {error}", *getattr(error, "__notes__", [])]))
            else:
                raise
        gc.collect()  # the error's traceback is a cycle that holds the half-restored state
    raise NoCheckpoint(f"The steps of {run.store.url} are pruned faster than they can be read. Pin one, or keep more.")


def read_folder(
    run: Run,
    folder: str,
    read: Callable[["Checkpoint"], T],
    *,
    hold: bool = True,
    cluster: "Cluster | None" = None,
    known_damage: str | None = None,
) -> T:
    """One attempt of `read_step`. On its own, it reads a checkpoint that was named by its path."""
    results: list[T] = []  # `agree` would send a returned value to the primary

    def attempt() -> None:
        try:
            if known_damage:
                raise DamagedCheckpoint(known_damage)
            results.append(read(open_step(run.store, folder)))
        except DamagedCheckpoint:
            with suppress(FileNotFoundError):  # the folder is being pruned
                unreadable.refuse_lfs_pointers_below(run.store, folder)
            raise

    holds = hold and (cluster is None or cluster.is_primary)
    with run.reading(step_number(folder) if holds else None):
        if cluster:
            cluster.agree("read", attempt)
        else:
            attempt()
    return results.pop()


def choose(run: Run, choice: StepChoice, among: StepFilter = None) -> Step:
    """The step that a number, "latest" or "best" stands for."""
    is_number = isinstance(choice, Integral) and not isinstance(choice, bool)
    if not is_number and choice not in (None, "latest", "best"):
        raise ValueError(f"step={choice!r} must be a number, 'latest' or 'best'.")
    try:
        if choice != "best" and not among:
            step = run.look_up(cast(int, choice)) if is_number else run.newest()
            if step and not step.damage:
                return step
        steps = list(filter(among, readable_steps(run, fresh=choice == "best")))
    except DamagedCheckpoint:
        unreadable.refuse_lfs_pointers(run.store, [layout.MANIFEST])
        raise
    if not steps:
        raise _no_steps(run)
    if is_number:
        if matching := [step for step in steps if step.step == choice]:
            return matching[-1]
        raise NoCheckpoint(f"{run.store.url} has no step {choice}. {describe_steps(steps)}")
    if choice == "best":
        return _best(run, steps)
    if steps[-1].damage:
        unreadable.refuse_lfs_pointers_below(run.store, steps[-1].folder)
        raise DamagedCheckpoint(f"{steps[-1].damage} Name an older step. {describe_steps(steps)}")
    return steps[-1]


def step_number(folder: str) -> int | None:
    """The number in a folder's name, if it is named like a step."""
    named = layout.STEP_NAME.fullmatch(folder)
    return int(named["step"]) if named else None


def locate(store: Store) -> Located:
    """Tells whether the root of `store` is a run, a step or an item."""
    entries = store.entries("")
    names = {entry.name for entry in entries}
    parent, name = store.split()
    if layout.TEMPORARY in name:
        raise NoCheckpoint(f"{store.url} is an unfinished or half-deleted step. Give the run's folder instead.")
    if not names:
        file = _file_or_index(parent, name)
        return Located(parent, file) if file_format(parent, file) else Located(store)
    if layout.MANIFEST in names:
        return Located(store)
    if not names & {layout.RECORD, CONTENTS} and (parent.exists(layout.RECORD) or parent.exists(CONTENTS)):
        return Located(*parent.split(), name)
    if names & {layout.RECORD, CONTENTS, STEP_METADATA, TREE_METADATA} or _is_model(store, "", entries):
        return Located(parent, name)
    if MSGPACK_FILE in names and file_format(store, MSGPACK_FILE) == "msgpack":
        return Located(parent, name)
    folders = [entry.name for entry in entries if entry.is_folder]
    if not any(map(layout.STEP_NAME.fullmatch, folders)) and any(_is_tree(store, one) for one in folders):
        return Located(parent, name)
    return Located(store)


def open_step(store: Store, folder: str) -> "Checkpoint":
    """Reads a step's metadata, whoever wrote it. It does not hold the step."""
    from ckptkeeper.format.reading import OwnCheckpoint  # NumPy is too slow an import for `inspect RUN`

    record = read_record(store, folder)
    if record is None and written_by_us(store, folder):
        record = require_record(store, folder)
    if record and record.contents_crc32c is not None:
        store = bare.as_step_if_bare(store, folder) if list(record.items) == [DEFAULT_ITEM] else store
        return OwnCheckpoint(store, folder, record.contents_crc32c, record.items)
    return _open_foreign(store, folder, tuple(record.dropped_items) if record else ())


def _open_foreign(store: Store, path: str, dropped: tuple[str, ...]) -> "Checkpoint":
    from ckptkeeper.format.foreign import msgpack, raw, safetensors

    if store.exists(path):
        kind = file_format(store, path)
        if kind == "safetensors":
            return safetensors.SafetensorsCheckpoint(store, path, path)
        if kind is None and store.size(path):
            raise StateMismatch(unreadable.describe_file(store, path))
        return raw.RawCheckpoint(store, path, *reread_if_damaged(lambda: msgpack.read_tree(store, path)))
    entries = store.entries(path)
    if _is_model(store, path, entries):
        file = safetensors.file_in(store, path, [entry.name for entry in entries if not entry.is_folder])
        return safetensors.SafetensorsCheckpoint(store, path, file)
    from ckptkeeper.format.foreign.checkpoint import ForeignCheckpoint  # NumPy is slow to import

    return ForeignCheckpoint(store, path, dropped)


def _file_or_index(store: Store, name: str) -> str:
    """An export in shards goes by the name that one file would have had."""
    return name.removesuffix(SUFFIX) + INDEX_SUFFIX if name.endswith(SUFFIX) and not store.exists(name) else name


def _is_tree(store: Store, folder: str) -> bool:
    return store.exists(join(folder, TREE_METADATA)) or file_format(store, join(folder, MSGPACK_FILE)) == "msgpack"


def _is_model(store: Store, folder: str, entries: list[Entry]) -> bool:
    """Whether a folder is a model in safetensors files. Stray weights must not hide the steps or runs beside them."""
    files = {entry.name for entry in entries if not entry.is_folder}
    if not any(name.endswith((SUFFIX, INDEX_SUFFIX)) for name in files) or files & {STEP_METADATA, *TREE_FILES}:
        return False
    folders = [entry.name for entry in entries if entry.is_folder and not entry.name.startswith(".")]
    if folders and not any(
        name == "config.json" or name.endswith(INDEX_SUFFIX) or SHARD_NAME.fullmatch(name) for name in files
    ):
        return False
    below = (entry.name for name in folders for entry in store.entries(join(folder, name)))
    return not any(layout.STEP_NAME.fullmatch(name) for name in (*folders, *files)) and not any(
        name in (layout.MANIFEST, *TREE_FILES) or name.isdigit() for name in below
    )


def _on_primary(cluster: "Cluster | None", topic: str, action: Callable[[], Any]) -> Any:
    return cluster.on_primary(topic, action) if cluster else action()


def _newest_unthinned(run: Run, among: StepFilter, below: int | None) -> Step | None:
    """The next step for a fallback to try. None if there is none left, or the run is empty."""
    for fresh in (False, True):
        steps = list(filter(among, readable_steps(run, fresh=fresh)))
        found = [step for step in steps if not step.thinned and (below is None or step.step < below)]
        if not found or not found[-1].owned or run.is_unchanged(found[-1]):  # a prune may have thinned it since
            break
    if steps and not found and below is None:
        raise DamagedCheckpoint(
            f"{run.store.url} has only thinned steps, which cannot be resumed. Nothing was changed. "
            "Load their items with ckptkeeper.load, and train in another folder."
        )
    return found[-1] if found else None


def _best(run: Run, steps: list[Step]) -> Step:
    policy = run.policy()
    if not policy or not policy.best:
        raise NoCheckpoint(f"{run.store.url} has no best step: its policy has no Best rule. Name a step instead.")
    if ranked := rank(steps, policy.best[0]):
        return ranked[0]
    raise NoCheckpoint(f"No step of {run.store.url} has a finite {policy.best[0].metric!r}. Name a step instead.")


def _was_pruned(run: Run, step: Step) -> bool:
    """Whether the step has been deleted, replaced or thinned since it was listed."""
    try:
        steps = readable_steps(run)
    except DamagedCheckpoint:  # nothing is pruned while the manifest is unreadable
        return False
    return (step.folder, step.saved_at, step.thinned) not in {(now.folder, now.saved_at, now.thinned) for now in steps}


def _no_steps(run: Run) -> NoCheckpoint:
    return NoCheckpoint(unreadable.explain(run.store) or f"There is no checkpoint at {run.store.url}. Check the path.")


def _no_intact_step(run: Run, faults: list[str]) -> DamagedCheckpoint:
    advice = "No step was changed. Copy in a good step, or to start from scratch call rewind(0) or use another folder."
    return DamagedCheckpoint(bulleted(f"No step of {run.store.url} is intact:", faults, advice))
