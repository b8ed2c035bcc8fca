"""Finding the runs and steps that the command line names. Writes nothing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptkeeper.cli.output import complain
from ckptkeeper.errors import DamagedCheckpoint, NoCheckpoint, StorageError
from ckptkeeper.format.unreadable import explain
from ckptkeeper.run import layout
from ckptkeeper.run.catalog import Catalog
from ckptkeeper.run.opening import Located, StepChoice, choose, locate
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Entry, Store, open_store
from ckptkeeper.units import parse_count


class Runs(NamedTuple):
    runs: list[Run]
    in_folder: bool
    """The path was not a run itself."""


def resolve(path: str) -> Located:
    """What is at a path that must exist."""
    store = open_store(path)
    if not store.entries(""):
        parent, name = store.split()
        problem = "is empty" if any(entry.name == name for entry in parent.entries("")) else "does not exist"
        raise NoCheckpoint(explain(store) or f"{store.url} {problem}. Check the path.")
    return locate(store)


def find_runs(place: Located) -> Runs:
    """The run at `place`, or else all those below it."""
    store = place.store
    if place.folder is not None:
        raise NoCheckpoint(f"{store.path(place.folder)} is a single step. Give its run: {store.url}")
    if _is_run(store, store.entries("")):
        return Runs([Run(store)], in_folder=False)
    if runs := sorted(_runs_below(store), key=lambda run: run.store.url):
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
        return run, list({step.folder: step for step in (choose(run, _choice(name)) for name in names)}.values())
    path = place.store.path(place.folder)
    if names:
        raise ValueError(f"{path} is a single step, so {names[0]!r} cannot be chosen from it. Give its run.")
    if step := step_at(place):
        return Run(place.store, step.folder), [step]
    raise NoCheckpoint(f"{path} is a checkpoint, but not a step of a run. Nothing ever prunes it.")


def named_steps(place: Located, names: Sequence[str], verb: str) -> tuple[Run, list[Step]]:
    """Like `find_steps`, for a command that changes them by number. There is at least one."""
    run, steps = find_steps(place, names)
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
        return Run(store, named_like).listing().steps
    except DamagedCheckpoint:
        return Catalog(store).scan(None, named_like and layout.series_of(named_like)).steps


def _choice(name: str) -> StepChoice:
    if name.lower() in ("latest", "best"):
        return "latest" if name.lower() == "latest" else "best"
    try:
        return parse_count(name, "step", least=0)
    except ValueError:
        raise ValueError(f"{name!r} is not a step. Give a number, latest or best.") from None


def _is_run(store: Store, entries: list[Entry]) -> bool:
    if any(entry.name == layout.MANIFEST for entry in entries) or store.exists(layout.RUN_ID):
        return True
    numbered = any(entry.is_folder and layout.STEP_NAME.fullmatch(entry.name) for entry in entries)
    listing = Catalog(store).scan(None) if numbered else None
    return bool(listing and (listing.steps or listing.other_series))


def _runs_below(top: Store) -> Iterator[Run]:
    """Searches every folder below `top`, except links, hidden folders and checkpoints."""
    pending = [top]
    while pending:
        store = pending.pop()
        try:
            entries = store.entries("")
            is_run = _is_run(store, entries)
            if not is_run and locate(store).folder is not None:
                continue
        except StorageError as error:
            complain(f"Skipped {error}")
            continue
        if is_run:
            yield Run(store)
        for name in (entry.name for entry in entries if entry.is_folder and not entry.is_link):
            if not (name.startswith(".") or layout.TEMPORARY in name or (is_run and name.isdigit())):
                pending.append(open_store(store.path(name)))
