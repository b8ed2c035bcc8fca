"""Copying steps into a run, as its writer, each with the commit that a save has."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from ckptkeeper.cli.copy.files import Copier
from ckptkeeper.errors import CheckpointError, DamagedCheckpoint, StepExists
from ckptkeeper.run import layout
from ckptkeeper.run.catalog import Listing
from ckptkeeper.run.layout import MANIFEST, PRIVATE, TEMPORARY
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.run.writer import Writer
from ckptkeeper.storage import MARKER, File, join


class Outcome(NamedTuple):
    step: int | None
    result: Literal["copied", "present", "pruned", "failed"]
    error: CheckpointError | None = None


def open_destination(source: Run, destination: Run, *, whole: bool) -> Writer:
    """Takes the writer's lock. A new run gets the source's identity, so that the copied steps are its own."""
    ours, theirs, steps = source.manifest(), destination.manifest(), destination.listing().steps
    is_same_run = bool(ours and theirs and ours.run_id == theirs.run_id)
    if whole and steps and not is_same_run:
        known = {(step.folder, step.saved_at) for step in source.listing(fresh=False).steps}
        # Stock Orbax's steps name no run, so only a step that both have can tell.
        if any(step.owned for step in steps) or known.isdisjoint((step.folder, step.saved_at) for step in steps):
            raise ValueError(
                f"{destination.store.url} is another run, and the two would be mixed up. Give a new folder, or name "
                "the steps to copy."
            )
    writer = Writer(destination, None, 0, purpose="copy", identity=ours.run_id if ours and not steps else None)
    try:
        if whole and ours and destination.policy() is None:
            destination.store_policy(source.policy())
    except BaseException:
        writer.close()
        raise
    return writer


def copy_steps(source: Run, writer: Writer, copier: Copier, steps: list[Step]) -> Iterator[Outcome]:
    """The newest goes first, so that a copy which is cut short already resumes from the right step."""
    listing = writer.run.listing()
    present = {step.folder for step in listing.steps}
    for step in steps:
        there = listing.find(step.step)
        if there and step.shared and _is_same(step, there):
            copier.remember(step.folder)
    copier.require_room(file for step in steps if step.folder not in present for file in copier.files_of(step.folder))
    for step in sorted(steps, key=lambda step: -step.step):
        try:
            there = listing.find(step.step)
            if there:
                _update(source, writer.run, step, there)
            else:
                _copy(source, writer, copier, step)
            yield Outcome(step.step, "present" if there else "copied")
        except (DamagedCheckpoint, StepExists, FileNotFoundError) as error:
            if not source.store.entries(step.folder) or source.listing().find(step.step) is None:
                yield Outcome(step.step, "pruned")
            elif isinstance(error, CheckpointError):
                yield Outcome(step.step, "failed", error)
            else:
                raise


def loose_files(source: Run, listing: Listing) -> tuple[list[File], list[str]]:
    """Returns the run's history and the files beside its steps, and the symbolic links, which are not copied."""
    store = source.store
    known = {MANIFEST, PRIVATE, *(step.folder for step in listing.steps)}
    known |= {folder for leftover in listing.leftovers for folder in leftover.folders}
    series = {layout.series_of(step.folder) for step in listing.steps}
    files, links = [*store.walk(join(PRIVATE, "events")), *store.walk(join(PRIVATE, "memory"))], []
    for entry in store.entries(""):
        name = entry.name
        if name in known or TEMPORARY in name or layout.MANIFEST_DRAFT.fullmatch(name):
            continue
        if entry.is_link:
            links.append(name)
        elif not entry.is_folder:
            files += [File(name, store.size(name))] if store.exists(name) else []
        elif not (layout.STEP_NAME.fullmatch(name) and layout.series_of(name) in series and _is_new_step(source, name)):
            files += store.walk(name)
    files = [file for file in files if not _is_transient(file.key)]
    return [file for file in files if not file.is_link], links + [file.key for file in files if file.is_link]


def _is_transient(key: str) -> bool:
    """A run inside this one has locks and unfinished steps too."""
    return TEMPORARY in key or f"/{layout.LOCKS}/" in key or (key.startswith(PRIVATE) and key.endswith(".draft"))


def _is_new_step(source: Run, folder: str) -> bool:
    """Whether a live trainer has saved, or is saving, this folder since the run was listed."""
    store = source.store
    return any(step.folder == folder for step in source.listing().steps) or bool(
        store.commits.missing_file(()) and not store.exists(join(folder, MARKER))
    )


def _copy(source: Run, writer: Writer, copier: Copier, step: Step) -> None:
    # The second lease tells a prune of the destination that this old step's unfinished folder is in use.
    with source.reading(step.step), writer.run.reading(step.step):
        fault = step.damage or source.completeness.fault(step)
        if fault:
            raise DamagedCheckpoint(f"Step {step.step} is damaged, and was not copied: {fault}")
        _clear_uncommitted(writer, step.folder, copier.is_partial_copy)
        draft = writer.begin(step.step, step.folder)
        try:
            copier.copy_checkpoint(step.folder, draft.files, f"step {step.step}")
            if not source.store.exists(join(step.folder, MARKER)) and source.listing().find(step.step) is None:
                raise DamagedCheckpoint("Stock Orbax, which heeds no lease, has begun to delete it.")
            writer.publish(draft)
        except BaseException:
            writer.abort(draft)
            with suppress(CheckpointError, OSError):
                _clear_uncommitted(writer, step.folder, lambda _: True)
            raise
    if step.shared:
        copier.remember(step.folder)


def _clear_uncommitted(writer: Writer, folder: str, is_ours: Callable[[str], bool]) -> None:
    """In a bucket, the writer itself leaves an uncommitted step alone if it has a pin, or stock Orbax's metadata."""
    store = writer.run.store
    names = [entry.name for entry in store.entries(folder)]
    if names and store.commits.missing_file(names) and is_ours(folder):
        writer.lease.check()
        store.delete_tree(folder)


def _update(source: Run, destination: Run, step: Step, there: Step) -> None:
    """Gives a step that was copied before the pin and the metrics that it has gained since."""
    path = destination.store.path(there.folder)
    fault = there.damage or destination.completeness.fault(there)
    if fault:
        raise DamagedCheckpoint(f"{fault} To replace the step, run `ckptkeeper rm {path}`, and copy again.")
    if not _is_same(step, there):
        raise StepExists(f"{path} is another step {step.step}, and is left as it is. Remove it, or copy elsewhere.")
    lacking = sorted(step.items.keys() - there.items.keys()) if there.thinned else []
    if lacking:
        raise StepExists(
            f"{path} is thinned, and lacks {', '.join(lacking)}. To replace it, run `ckptkeeper rm {path}`, and copy "
            "again."
        )
    if step.pinned and not there.pinned:
        destination.pin(step.step, source.pin_note(step))
    if there.owned and step.metrics.items() - there.metrics.items():
        destination.add_metrics(step.step, step.metrics)


def _is_same(step: Step, other: Step) -> bool:
    """Early versions of Orbax stored no time, so there the sizes must do."""
    is_dated_alike = (step.folder, step.saved_at) == (other.folder, other.saved_at)
    return is_dated_alike and bool(step.saved_at or step.items == other.items)
