"""`copy`: a run, some of its steps or a bare checkpoint, between folders and buckets."""

import sys
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import dataclass, field

from ckptkeeper.cli import output
from ckptkeeper.cli.copy.files import Copier
from ckptkeeper.cli.copy.runs import Outcome, copy_steps, loose_files, open_destination
from ckptkeeper.cli.finding import find_steps, is_single_run, resolve, step_at
from ckptkeeper.cli.options import as_flag
from ckptkeeper.cli.output import count
from ckptkeeper.cli.status import Status, report_error
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import StorageError
from ckptkeeper.run.layout import MANIFEST
from ckptkeeper.run.opening import Located, locate
from ckptkeeper.run.run import Run
from ckptkeeper.saving.destination import Destination
from ckptkeeper.storage import Store, join, open_store
from ckptkeeper.storage.transfer import begin_alike
from ckptkeeper.units import format_size

_RESULTS = {
    "copied": "copied and checked",
    "present": "already there",
    "pruned": "pruned meanwhile",
    "failed": "FAILED",
}


@dataclass
class _Done:
    destination: str
    outcomes: list[Outcome] = field(default_factory=list)
    other_files: int = 0
    differing_files: list[str] = field(default_factory=list)
    written_bytes: int = 0
    warnings: list[str] = field(default_factory=list)


def main(arguments: Namespace) -> Status:
    *names, target = arguments.words
    try:
        settings = Settings.parse({"host_budget": arguments.host_budget})
    except ValueError as error:
        raise as_flag(error) from None
    place, destination = resolve(arguments.path), open_store(target)
    source = place.store.path(place.folder or "")
    if place.item:
        raise ValueError(f"{source}/{place.item} is one item of a step. Copy the step, or use `ckptkeeper export`.")
    _refuse_file(place.store, place.folder or "")
    if f"{destination.url}/".startswith(f"{source}/"):
        raise ValueError(f"{destination.url} is the source, or is inside it. Give another destination.")
    is_bare = place.folder is not None and not names and not step_at(place)
    if is_bare:
        done = _copy_bare(place, destination, settings)
    else:
        done = _copy_run(place, names, destination, settings, quiet=arguments.json)
    status = Status.NO if done.differing_files or any(one.error for one in done.outcomes) else Status.OK
    if arguments.json:
        steps = [{"step": x.step, "result": x.result, "error": x.error and str(x.error)} for x in done.outcomes]
        figures = {name: value for name, value in vars(done).items() if name != "outcomes"}
        output.print_json({"ok": status == Status.OK, "source": source, **figures, "steps": steps})
        return status
    for warning in done.warnings:
        output.say(warning, "yellow")
    results = [one.result for one in done.outcomes]
    tally = [f"{results.count(result):,} {text}" for result, text in _RESULTS.items() if result in results]
    others = f" Copied {count(done.other_files, 'other file')}." if done.other_files else ""
    output.say(f"{count(len(results), 'checkpoint' if is_bare else 'step')}: {', '.join(tally) or 'none'}.{others}")
    output.say(f"Wrote {format_size(done.written_bytes)} to {done.destination}", "red" if status else "green")
    return status


def _refuse_file(store: Store, key: str) -> None:
    if store.exists(key):
        raise ValueError(f"{store.path(key)} is a single file. Copy its folder, or use `ckptkeeper export`.")


def _refuse_folder_of_runs(store: Store, name: str) -> None:
    """`cp` would make a subfolder there. Steps among the runs would instead make all of it one run."""
    folders = [] if is_single_run(store) else [entry.name for entry in store.entries("") if entry.is_folder]
    for folder in folders:
        with suppress(StorageError):  # someone else's folder
            if store.exists(join(folder, MANIFEST)):
                raise ValueError(f"{store.url} is a folder of runs. Name the copy, as in {store.path(name)}")


def _copy_run(place: Located, names: list[str], store: Store, settings: Settings, *, quiet: bool) -> _Done:
    source, named = find_steps(place, names)
    for step in named:
        _refuse_file(source.store, step.folder)
    parent, name = store.split()
    if [step.folder for step in named] == [name]:  # `copy a/100 b/100` means the same as `copy a/100 b`
        store = parent
    if store.url == source.store.url:
        raise ValueError(f"{store.url} is the source. Give another destination.")
    if locate(store).folder is not None:
        raise ValueError(f"{store.url} is a checkpoint. Give the run to copy into, or a new folder.")
    _refuse_folder_of_runs(store, source.store.split()[1])
    listing = source.listing(fresh=False)
    copier, done = Copier(source.store, store, settings), _Done(store.url)
    destination = Run(store, named[0].folder if named else None, finds_links=False)
    with closing(open_destination(source, destination, whole=not named)) as writer:
        for outcome in copy_steps(source, writer, copier, named or listing.steps):
            done.outcomes.append(outcome)
            if outcome.error:
                report_error(outcome.error)
            elif outcome.result == "copied" and not quiet:
                output.say(f"Copied step {outcome.step}.")
                sys.stdout.flush()
        destination.reindex()
        if not named:
            files, links = loose_files(source, listing)
            done.other_files, done.differing_files = copier.copy_loose_files(files)
            left_out = {
                "Symbolic links are not copied": links,
                "The destination has other files of these names, and keeps them": done.differing_files,
                "Steps that are set aside are not copied": [str(aside.step) for aside in source.aside()],
            }
            done.warnings += [f"{text}: {output.some(found)}" for text, found in left_out.items() if found]
    newest = destination.newest()
    if not named and newest and listing.steps and newest.step > listing.steps[-1].step:
        done.warnings.append(f"The destination will resume from its step {newest.step}, which the source lacks.")
    done.written_bytes = copier.written_bytes
    return done


def _copy_bare(place: Located, location: Store, settings: Settings) -> _Done:
    """A checkpoint outside any run gets the name that it is given."""
    assert place.folder is not None
    destination = Destination(location)
    copier, done = Copier(place.store, destination.store, settings), _Done(location.url)
    files = copier.files_of(place.folder)
    present = {file.key: file.size for file in location.walk("")}
    if present and not location.commits.missing_file(present):
        keys = {file.key.removeprefix(f"{place.folder}/"): file for file in files}
        if not all(
            present.get(key) == file.size and begin_alike(place.store, file.key, location, key, file.size)
            for key, file in keys.items()
        ):
            raise ValueError(f"{location.url} holds something else, and is left as it is. Give a new folder.")
        done.outcomes.append(Outcome(None, "present"))
        return done
    copier.require_room(files)
    draft = destination.begin(overwrite=False)
    try:
        copier.copy_checkpoint(place.folder, draft.files, place.folder)
        destination.publish(draft)
    except BaseException:
        destination.abort(draft)
        raise
    done.outcomes.append(Outcome(None, "copied"))
    done.written_bytes = copier.written_bytes
    return done
