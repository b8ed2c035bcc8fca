"""Carrying out what `retention.decide` says. Steps are withdrawn under the editor's lock, and deleted without it."""

import logging
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial

from msgspec.structs import replace

from ckptkeeper.errors import DamagedCheckpoint, InsufficientDisk, RunLocked, StorageError
from ckptkeeper.run import layout, lease
from ckptkeeper.run.catalog import Catalog, Leftover, Listing
from ckptkeeper.run.completeness import CompletenessCheck
from ckptkeeper.run.documents import read_record, update_record
from ckptkeeper.run.history import History
from ckptkeeper.run.layout import PIN, Record
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.retention import Decision, Verdict, decide, with_last_thinned
from ckptkeeper.run.step import Step
from ckptkeeper.storage import MARKER, Store, join, nested_threads, together
from ckptkeeper.threads import map_parallel, try_start

log = logging.getLogger("ckptkeeper")

_NEWEST_CONFIRMED = 5
"""A prune reads the records of this many of the newest steps again. It cannot read all: a run may keep thousands."""


def plan(
    store: Store,
    steps: list[Step],
    policy: Keep | None,
    check: CompletenessCheck | None = None,
    give_up: Collection[str] = (),
    thin_last: Sequence[str] = (),
) -> Decision:
    """Returns the policy's verdicts, except that a step stays while someone reads it or a watcher awaits it.

    Args:
        check: If given, no step is deleted in favour of one that fails it.
        give_up: Folders that are no longer spared, because a save needs their room.
        thin_last: The items to thin the last step to, unless the run is training. It can then not be resumed.
    """
    readers = Readers(store)
    if thin_last and lease.live_writer(store):
        thin_last = ()

    def is_awaited(step: Step) -> bool:
        return step.folder not in give_up and readers.are_awaiting(step)

    while True:
        decision = decide(steps, policy, is_awaited)
        if thin_last and steps and not is_awaited(steps[-1]):
            decision = with_last_thinned(decision, thin_last)
        given_up = [v.step for v in decision.verdicts if v.spared and v.step.folder in give_up]
        decision = decision.overriding(Verdict(step, "drop", ("a save needs its room",)) for step in given_up)
        if not decision.changes:
            break
        found = map_parallel(check.fault, decision.relied_on, nested_threads(store)) if check else []
        faults = {step.folder: fault for step, fault in zip(decision.relied_on, found, strict=False)}
        if not any(faults.values()):
            break
        steps = [replace(step, damage=faults[step.folder]) if faults.get(step.folder) else step for step in steps]

    held = [v.step for v in decision.changes if v.step.folder not in give_up and readers.are_reading(v.step)]
    return decision.overriding(Verdict(step, "keep", ("being read",), spared=True) for step in held)


class Readers:
    """A run's live readers and watchers. They are looked up once, and only if a question comes."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def are_reading(self, step: Step) -> bool:
        return lease.reader(step.step) in self._kinds

    def are_awaiting(self, step: Step) -> bool:
        return any(position.awaits(step) for position in self._positions)

    @cached_property
    def _kinds(self) -> set[str]:
        holders = lease.holders(self._store, (lease.READER, lease.WATCHER))
        return {holder.kind for holder in holders if holder.is_alive(self._store)}

    @cached_property
    def _positions(self) -> list[lease.Position]:
        return list(filter(None, map(lease.Position.of, self._kinds)))


def confirmed_plan(
    store: Store, catalog: Catalog, scan: Callable[[], Listing], make_plan: Callable[[list[Step]], Decision]
) -> tuple[Decision, Listing]:
    """Plans again until the cache is right about the pins, the steps that go, and the newest steps."""
    reread: set[str] = set()
    while True:
        listing = scan()
        decision = make_plan(listing.steps)
        doubtful = [verdict.step for verdict in decision.changes]
        if doubtful:
            doubtful += [step for step in listing.steps[-_NEWEST_CONFIRMED:] if step.owned]
        checks = {x.folder: partial(store.exists, join(x.folder, PIN)) for x in listing.steps if x.pinned}
        checks |= {step.folder: partial(catalog.confirm, step) for step in doubtful}
        checks = {folder: check for folder, check in checks.items() if folder not in reread}
        stale = [folder for folder, holds in zip(checks, together(store, *checks.values()), strict=True) if not holds]
        if not stale:
            return decision, listing
        reread.update(stale)
        catalog.forget(stale)


def carry_out(
    store: Store, decision: Decision, events: History, fence: Callable[[], None], trash: str | None = None
) -> tuple[Decision, list[Leftover]]:
    """Takes steps and items out of the run. Returns what was done, and the folders that are left for `delete`.

    A step that cannot be changed stays, with a warning, and does not hold up the others. With `trash`, a folder of
    the run, dropped steps are moved there.
    """
    for verdict in decision.changes:
        step = verdict.step
        kind = "thin" if verdict.action == "thin" else "delete"
        events.add(kind, step=step.step, bytes=step.size, metrics=step.metrics, reason=", ".join(verdict.reasons))
    events.flush()
    garbage, failed, warnings = [], [], []
    for verdict in sorted(decision.changes, key=lambda verdict: verdict.action):  # drops make room to thin
        fence()
        try:
            if verdict.action == "thin":
                garbage += _thin(store, verdict, fence)
            else:
                garbage += _drop(store, verdict.step, fence, trash)
        except (StorageError, InsufficientDisk, DamagedCheckpoint, OSError) as error:
            failed.append(Verdict(verdict.step, "keep", ("could not be removed",)))
            warnings.append(f"Step {verdict.step.step} could not be pruned, and the next prune tries again: {error}")
            events.add("prune-failed", step=verdict.step.step, reason=str(error))
    events.flush()
    return decision.overriding(failed, warnings), garbage


def delete(store: Store, leftover: Leftover) -> None:
    """Deletes a leftover's files. If a step of the same number has been saved again since, that is left alone."""
    for folder in leftover.folders:
        step, _, item = folder.partition("/")
        if layout.TEMPORARY in folder:
            store.delete_tree(folder)
        elif item:
            record = read_record(store, step)
            if record and item in record.dropped_items:
                store.delete_tree(folder)
        elif not store.exists(join(folder, MARKER)):
            store.delete_tree(folder, leftover.folders[-1])


def shadow_of(store: Store, step: Step) -> str:
    """Returns the name of the shadow that marks a partly deleted `step` as a leftover."""
    record = None if step.damage else read_record(store, step.folder)
    return layout.shadow(step.folder, record.token if record else layout.new_token())


def _drop(store: Store, step: Step, fence: Callable[[], None], trash: str | None) -> list[Leftover]:
    shadow = shadow_of(store, step)
    store.delete_tree(shadow)  # a backup that was synced twice can hold both
    if trash:
        destination = join(trash, step.folder)
        if store.entries(destination):  # a step of this number was dropped before
            destination += f".{layout.new_token()[:8]}"
        store.commits.move(step.folder, destination, shadow)
        return []
    folders = store.commits.withdraw(step.folder, shadow)
    _undo_if_superseded(fence, lambda: store.commits.reinstate(step.folder, shadow, layout.RECORD))
    return [Leftover(step.step, tuple(folders))]


def _thin(store: Store, verdict: Verdict, fence: Callable[[], None]) -> list[Leftover]:
    """Rewrites the record first. From then on the step is not resumed, and its extra items are leftovers."""
    step, dropped = verdict.step, verdict.dropped_items

    def thinned(record: Record) -> Record:
        return replace(
            record,
            items={item: size for item, size in record.items.items() if item not in dropped},
            shared={item: {} for item in record.shared if item not in dropped},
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
    """Undoes a change if this process has lost the run. It may have been suspended just before it made the change."""
    try:
        fence()
    except RunLocked:
        undo()
        raise


class BackgroundDeleter:
    """Deletes folders on a thread, which runs only while there is something to delete."""

    def __init__(self, delete: Callable[[Leftover], None]) -> None:
        self._delete = delete
        self._pending: list[Leftover] = []
        self._working = threading.Lock()

    def add(self, garbage: list[Leftover]) -> None:
        new = [leftover for leftover in garbage if leftover not in self._pending]
        self._pending.extend(new)
        if new and not try_start(self.wait):
            self.wait()

    def wait(self) -> None:
        """Returns once nothing is pending. It does the deleting itself, so it never waits for a thread that is gone."""
        with self._working:
            while self._pending:
                leftover = self._pending[0]
                try:
                    self._delete(leftover)
                except Exception as error:
                    log.warning("Deleting step %d failed, and a later prune finishes it: %s", leftover.step, error)
                del self._pending[0]
