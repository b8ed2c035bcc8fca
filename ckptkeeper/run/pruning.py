"""Carrying out what `retention.decide` says. Steps are withdrawn under the editor's lock, and deleted without it."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ckptkeeper.errors import DamagedCheckpoint, InsufficientDisk, RunLocked, StorageError
from ckptkeeper.run import layout, lease
from ckptkeeper.run.catalog import Catalog, Leftover, Listing
from ckptkeeper.run.documents import read_record, update_record
from ckptkeeper.run.history import History
from ckptkeeper.run.layout import PIN, Manifest, Record
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.retention import Decision, Step, Verdict, decide
from ckptkeeper.storage import MARKER, Store, join

_RELIED_ON = 5  # not all that stay: a run may keep thousands


def plan(store: Store, listing: Listing, policy: Keep | None) -> Decision:
    """The policy's verdicts, except that a step stays while someone reads it."""
    decision = decide(listing.steps, policy)
    if not decision.changes:
        return decision
    held = {one.kind for one in lease.holders(store, lease.READER) if one.is_alive(store)}
    return decision.overriding(
        Verdict(v.step, "keep", ("being read",), spared=True)
        for v in decision.changes
        if lease.reader(v.step.step) in held
    )


def confirmed_plan(
    store: Store, catalog: Catalog, manifest: Manifest | None, policy: Keep | None
) -> tuple[Decision, Listing]:
    """A plan that rests on no stale memory of a pin, of a doomed step, or of the newest steps that outrank it."""
    confirmed: set[str] = set()
    while True:
        listing = catalog.scan(manifest)
        decision = plan(store, listing, policy)
        doubtful = [verdict.step for verdict in decision.changes]
        doubtful += [step for step in listing.steps[-_RELIED_ON:] if step.owned and doubtful]
        stale = [step.folder for step in doubtful if step.folder not in confirmed and not catalog.confirm(step)]
        pinned = [step.folder for step in listing.steps if step.pinned and step.folder not in confirmed]
        stale += [folder for folder in pinned if not store.exists(join(folder, PIN))]
        if not stale:
            return decision, listing
        confirmed.update(stale)
        catalog.forget(stale)


def carry_out(
    store: Store, decision: Decision, events: History, fence: Callable[[], None]
) -> tuple[Decision, list[Leftover]]:
    """A step that cannot be changed stays, with a warning, and does not hold up the others."""
    for verdict in decision.changes:
        kind, step = "thin" if verdict.action == "thin" else "delete", verdict.step
        events.add(kind, step=step.step, bytes=step.size, metrics=step.metrics, reason=", ".join(verdict.reasons))
    events.flush()
    garbage, failed, warnings = [], [], []
    for verdict in sorted(decision.changes, key=lambda verdict: verdict.action):  # drops make room to thin
        fence()
        try:
            garbage += _thin(store, verdict, fence) if verdict.action == "thin" else _drop(store, verdict.step, fence)
        except (StorageError, InsufficientDisk, DamagedCheckpoint, OSError) as error:
            failed.append(Verdict(verdict.step, "keep", ("could not be removed",)))
            warnings.append(f"Step {verdict.step.step} could not be pruned, and the next prune tries again: {error}")
            events.add("prune-failed", step=verdict.step.step, reason=str(error))
    events.flush()
    return decision.overriding(failed, warnings), garbage


def delete(store: Store, leftover: Leftover) -> None:
    """The slow part. By now a step of the same number may have been saved again, and that one is left alone."""
    for folder in leftover.folders:
        step, _, item = folder.partition("/")
        if layout.TEMPORARY in folder:
            store.delete_tree(folder)
        elif item:
            if (record := read_record(store, step)) and item in record.dropped_items:
                store.delete_tree(folder)
        elif not store.exists(join(folder, MARKER)):
            store.delete_tree(folder, leftover.folders[-1])


def shadow_of(store: Store, step: Step) -> str:
    """The shadow that marks what is left of this step as a leftover."""
    record = None if step.damage else read_record(store, step.folder)
    return layout.shadow(step.folder, record.token if record else layout.new_token())


def _drop(store: Store, step: Step, fence: Callable[[], None]) -> list[Leftover]:
    shadow = shadow_of(store, step)
    store.delete_tree(shadow)  # a backup that was synced twice can hold both
    folders = store.commits.withdraw(step.folder, shadow)
    _undo_if_superseded(fence, lambda: store.commits.reinstate(step.folder, shadow, layout.RECORD))
    return [Leftover(step.step, tuple(folders))]


def _thin(store: Store, verdict: Verdict, fence: Callable[[], None]) -> list[Leftover]:
    """The record goes first: from then on the step is not resumed, and its extra items are leftovers."""
    step, dropped = verdict.step, verdict.dropped_items

    def thinned(record: Record) -> Record:
        return replace(
            record,
            items={item: size for item, size in record.items.items() if item not in dropped},
            shared={item: arrays for item, arrays in record.shared.items() if item not in dropped},
            dropped_items=[*record.dropped_items, *dropped],
        )

    whole = update_record(store, step.folder, thinned)
    _undo_if_superseded(fence, lambda: update_record(store, step.folder, lambda _: whole))
    garbage = []
    for item in dropped:
        with suppress(FileNotFoundError):  # an item without files has no folder
            folders = store.commits.withdraw(join(step.folder, item), layout.shadow(step.folder, layout.new_token()))
            garbage.append(Leftover(step.step, tuple(folders)))
    return garbage


def _undo_if_superseded(fence: Callable[[], None], undo: Callable[[], object]) -> None:
    """A process can be frozen between a check and its act, while its successor comes to rely on the step."""
    try:
        fence()
    except RunLocked:
        undo()
        raise
