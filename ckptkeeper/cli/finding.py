"""Finding the runs and steps that the command line names. Writes nothing."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptkeeper.cli.output import complain
from ckptkeeper.errors import DamagedCheckpoint, NoCheckpoint, StorageError
from ckptkeeper.format.contents import CONTENTS
from ckptkeeper.format.orbax_files import STEP_METADATA, TREE_METADATA
from ckptkeeper.format.unreadable import explain
from ckptkeeper.run import layout
from ckptkeeper.run.catalog import Catalog
from ckptkeeper.run.flax_files import flax_steps, readable_steps
from ckptkeeper.run.opening import Located, StepChoice, choose, locate
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Entry, Store, open_store, traverse
from ckptkeeper.units import parse_count

_USUAL_STEP = re.compile(r"(checkpoint_|ckpt_|step_)?[0-9]+")


class Runs(NamedTuple):
    runs: list[Run]
    in_folder: bool
    """The path was not a run itself."""


class Found(NamedTuple):
    """A run, a checkpoint, or the temporary folder of one that is being saved or was never finished."""

    url: str
    run: Run | None = None
    is_unfinished: bool = False


def resolve(path: str) -> Located:
    """What is at a path that must exist."""
    store = open_store(path)
    place = locate(store)
    if place.folder is None and not store.entries(""):
        parent, name = store.split()
        problem = "is empty" if any(entry.name == name for entry in parent.entries("")) else "does not exist"
        raise NoCheckpoint(explain(store) or f"{store.url} {problem}. Check the path.")
    # A bare checkpoint among runs makes their folder look like a step, with that checkpoint as an item.
    if place.folder is not None and not place.item and not _has_metadata(store.entries("")) and _has_runs(store):
        return Located(store)
    return place


def find_runs(place: Located) -> Runs:
    """The run at `place`, or else all those below it."""
    store = place.store
    if place.folder is not None:
        raise NoCheckpoint(f"{store.path(place.folder)} is a single step. Give its run: {store.url}")
    if is_single_run(store):
        return Runs([Run(store)], in_folder=False)
    if runs := sorted((found.run for found in search(store) if found.run), key=lambda run: run.store.url):
        return Runs(runs, in_folder=True)
    raise NoCheckpoint(explain(store) or f"There is no run in or below {store.url}. Check the path.")


def find_run(place: Located) -> Run:
    runs, in_folder = find_runs(place)
    if in_folder:
        raise NoCheckpoint(f"{place.store.url} is a folder of runs. Name one, such as {runs[0].store.url}")
    return runs[0]


def find_steps(place: Located, names: Sequence[str]) -> tuple[Run, list[Step]]:
    """The step that `place` is, or those of its steps that `names` choose."""
    if place.folder is None:
        run = find_run(place)
        return run, _chosen(run, names)
    path = place.store.path(place.folder)
    if names:
        raise ValueError(f"{path} is a single step, so {names[0]!r} cannot be chosen from it. Give its run.")
    if step := step_at(place):
        return Run(place.store, step.folder), [step]
    raise NoCheckpoint(f"{path} is a checkpoint, but not a step of a run. Nothing ever prunes it.")


def named_steps(place: Located | Run, names: Sequence[str], verb: str) -> tuple[Run, list[Step]]:
    """Like `find_steps`, for a command that changes them by number. There is at least one."""
    run, steps = (place, _chosen(place, names)) if isinstance(place, Run) else find_steps(place, names)
    if not steps:
        raise ValueError(f"Name the step to {verb}: a number, latest or best.")
    for step in steps:
        if run.find(step.step).folder != step.folder:
            raise ValueError(
                f"{run.store.path(step.folder)} has the number of another step. Nothing ever prunes or changes it."
            )
    return run, steps


def step_at(place: Located) -> Step | None:
    """Returns the step at `place`, or None for a checkpoint outside any run, such as a copy under another name."""
    if place.folder is None or not layout.STEP_NAME.fullmatch(place.folder):
        return None
    return next((step for step in steps_in(place.store, place.folder) if step.folder == place.folder), None)


def steps_in(store: Store, named_like: str | None = None) -> list[Step]:
    """Lists a run's steps, even if its manifest is unreadable. None of them then counts as the run's own."""
    try:
        return readable_steps(Run(store, named_like))
    except DamagedCheckpoint:
        return Catalog(store).scan(None, named_like and layout.series_of(named_like)).steps


def _chosen(run: Run, names: Sequence[str]) -> list[Step]:
    return list({step.folder: step for step in (choose(run, _choice(name)) for name in names)}.values())


def _choice(name: str) -> StepChoice:
    if name.lower() in ("latest", "best"):
        return "latest" if name.lower() == "latest" else "best"
    try:
        return parse_count(name, "step", least=0)
    except ValueError:
        raise ValueError(f"{name!r} is not a step. Give a number, latest or best.") from None


def is_single_run(store: Store) -> bool:
    return _is_run(store, store.entries(""))


def search(top: Store) -> Iterator[Found]:
    """Searches every folder below `top`, except links, hidden folders, checkpoints and steps with plain numbers."""

    def visit(url: str) -> tuple[list[Found], list[str]]:
        try:
            store = top if url == top.url else open_store(url)
            entries = store.entries("")
            is_run = _is_run(store, entries)
            has_weights = any(entry.name.endswith((".safetensors", ".msgpack")) for entry in entries)
            is_model = has_weights and store is not top and not is_run and locate(store).folder is not None
        except StorageError as error:
            complain(f"Skipped {error}")
            return [], []
        if not is_run and _has_metadata(entries):
            return [Found(store.url)], []
        found = [Found(store.url, Run(store) if is_run else None)] if is_run or is_model else []
        names = [entry.name for entry in entries if _is_searched(entry) and not (is_run and entry.name.isdigit())]
        found += [Found(store.path(name), is_unfinished=True) for name in names if layout.TEMPORARY in name]
        return found, [store.path(name) for name in names if layout.TEMPORARY not in name]

    return itertools.chain.from_iterable(traverse(top, top.url, visit))


def _has_runs(store: Store) -> bool:
    inside = (entry.name for entry in store.entries("") if _is_searched(entry) and layout.TEMPORARY not in entry.name)
    return any(found.run for name in inside for found in search(open_store(store.path(name))))


def _is_searched(entry: Entry) -> bool:
    return entry.is_folder and not entry.is_link and not entry.name.startswith(".")


def _has_metadata(entries: list[Entry]) -> bool:
    return any(entry.name in (layout.RECORD, CONTENTS, STEP_METADATA, TREE_METADATA) for entry in entries)


def _is_managed(store: Store, entries: list[Entry]) -> bool:
    names = {entry.name for entry in entries}
    return layout.MANIFEST in names or (layout.PRIVATE in names and store.exists(layout.RUN_ID))


def _is_run(store: Store, entries: list[Entry]) -> bool:
    """An Orbax job that died in its first save has left only a temporary folder, and that counts."""
    if _is_managed(store, entries):
        return True
    numbered = any(entry.is_folder and layout.STEP_NAME.fullmatch(layout.final_name(entry.name)) for entry in entries)
    listing = Catalog(store, finds_links=False).scan(None) if numbered and not _has_metadata(entries) else None
    if listing and (listing.steps or listing.other_series or listing.orbax_leftovers):
        # A folder of runs does not become a run because an export like `ema_150`, or a leftover, lies in it.
        return any(_USUAL_STEP.fullmatch(step.folder) for step in listing.steps) or not _has_runs(store)
    has_flax_names = any(not entry.is_folder and _USUAL_STEP.fullmatch(entry.name) for entry in entries)
    return has_flax_names and bool(flax_steps(Run(store)))
