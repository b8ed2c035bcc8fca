"""A run, as anyone may read and edit it: the trainer, the command line, an evaluator."""

import logging
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from ckptkeeper.errors import CheckpointError, InsufficientDisk, NoCheckpoint, StorageError
from ckptkeeper.format.checksums import encode_document
from ckptkeeper.retention import Decision, Keep, Step, Verdict, decide
from ckptkeeper.run import layout, lease
from ckptkeeper.run.catalog import Catalog, Leftover, Listing
from ckptkeeper.run.documents import (
    ensure_manifest,
    policy_of,
    read_manifest,
    read_record,
    require_record,
    swap,
    update_manifest,
    update_record,
)
from ckptkeeper.run.history import History
from ckptkeeper.run.layout import PIN, RECORD, Manifest, Record
from ckptkeeper.storage import Store, join

log = logging.getLogger("ckptkeeper")

_EDIT_PATIENCE = 120.0
_ASIDE_NAME = re.compile(r"(?P<step>[0-9]{1,19})-(?P<reason>[a-z]+)-(?P<whose>own|foreign)-[0-9a-f]+")


class Aside(NamedTuple):
    """A step that a rewind or a fallback moved out of the way."""

    step: int
    folder: str
    reason: str
    deletable: bool
    """It is the run's own, and is not pinned."""


class Run:
    """Reading needs no lock. The methods that change something take the editor's lock themselves."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.events = History(store, "events")
        self.memory = History(store, "memory")
        self.fence: Callable[[], None] = lambda: None
        """Raises if this process has lost the right to change the run."""
        self._catalog = Catalog(store)
        self._indexed: set[int] = set()

    # Reading

    def manifest(self) -> Manifest | None:
        """None for a run that only stock Orbax has written."""
        return read_manifest(self.store)

    def policy(self) -> Keep | None:
        return policy_of(self.manifest())

    def listing(self, *, fresh: bool = True) -> Listing:
        """Unless `fresh`, the steps that were read before are not read again."""
        if fresh:
            self._catalog.forget()
        return self._scan(self.manifest())

    def find(self, number: int) -> Step:
        listing = self.listing(fresh=False)
        if step := listing.find(number):
            return step
        raise NoCheckpoint(f"{self.store.url} has no step {number}. {describe_steps(listing.steps)}")

    def writer(self) -> lease.Holder | None:
        return next((one for one in lease.holders(self.store, lease.WRITER) if one.is_alive(self.store)), None)

    def aside(self) -> list[Aside]:
        found = []
        for entry in self.store.entries(layout.ASIDE):
            if entry.is_folder and not entry.is_link and (match := _ASIDE_NAME.fullmatch(entry.name)):
                folder = join(layout.ASIDE, entry.name)
                deletable = match["whose"] == "own" and not self.store.exists(join(folder, PIN))
                found.append(Aside(int(match["step"]), folder, match["reason"], deletable))
        return sorted(found)

    def pin_note(self, step: Step) -> str:
        with suppress(FileNotFoundError):
            return self.store.read(join(step.folder, PIN), 0, 4096).decode(errors="replace")
        return ""

    def plan(self, listing: Listing, policy: Keep | None) -> Decision:
        """The policy's verdicts, except that a step stays while someone reads it."""
        decision = decide(listing.steps, policy)
        if not decision.changes:
            return decision
        held = {one.kind for one in lease.holders(self.store, lease.READER) if one.is_alive(self.store)}
        verdicts = [
            Verdict(v.step, "keep", ("being read",)) if v.action != "keep" and _reader(v.step.step) in held else v
            for v in decision.verdicts
        ]
        return Decision(verdicts, decision.warnings)

    def reclaimable(self, listing: Listing) -> list[Leftover]:
        """The leftovers that cannot be a live writer's save in flight."""
        if listing.leftovers and self.writer():
            return [left for left in listing.leftovers if listing.steps and left.step <= listing.steps[-1].step]
        return listing.leftovers

    @contextmanager
    def reading(self, number: int | None) -> Iterator[None]:
        """Keeps a step from being pruned, if the run is one of ours and can be written to."""
        hold = None
        with suppress(CheckpointError, OSError):
            if number is not None and self.store.exists(layout.RUN_ID):
                hold = lease.Lease(self.store, _reader(number))
        try:
            yield
        finally:
            if hold:
                hold.release()

    # Changing

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Excludes other editors, for a moment. Not re-entrant."""
        lock = None
        with suppress(InsufficientDisk):  # where no file can be made, no pin or manifest can be either
            lock = lease.Lease.exclusive(self.store, lease.EDITOR, _EDIT_PATIENCE)
        try:
            self.fence()
            yield
        finally:
            if lock:
                lock.release()

    def store_policy(self, policy: Keep | None) -> Manifest:
        """Makes sure that there is a manifest. A policy replaces the stored one; None leaves it."""
        with self.editing():
            before = self.policy()
            if policy is None or policy == before:
                return ensure_manifest(self.store)
            manifest = update_manifest(self.store, lambda manifest: replace(manifest, policy=policy.to_json()))
        if before:
            log.warning("%s: the retention policy changes from '%s' to '%s'.", self.store.url, before, policy)
        self.note("policy", policy=str(policy), before=before and str(before))
        return manifest

    def pin(self, number: int, note: str = "") -> None:
        with self.editing():
            step = self._editable(number)
            key = join(step.folder, PIN)
            before = self.store.read(key) if self.store.exists(key) else None
            if note or before is None:
                swap(self.store, key, note.encode(errors="replace"), before)
        self.note("pin", step=number, note=note)

    def unpin(self, number: int) -> None:
        with self.editing():
            self.store.delete(join(self._editable(number).folder, PIN))
        self.note("unpin", step=number)

    def add_metrics(self, number: int, metrics: dict[str, float | None]) -> None:
        with self.editing():
            step = self._editable(number)
            if not step.owned:
                raise NoCheckpoint(f"Step {number} of {self.store.url} is not this run's. Adopt it first.")
            self._rewrite_record(step, lambda record: replace(record, metrics=record.metrics | metrics))

    def adopt(self, numbers: Collection[int] | None = None) -> list[Step]:
        """Makes foreign steps (by default all) the run's own, so that its policy may delete them. Returns them."""
        with self.editing():
            run_id = ensure_manifest(self.store).run_id
            links = {entry.name for entry in self.store.entries("") if entry.is_link}
            foreign = [s for s in self.listing().steps if not s.owned and not s.damage and s.folder not in links]
            adopted = [step for step in foreign if numbers is None or step.step in numbers]
            for step in adopted:
                self._adopt(step, run_id)
            self._reindex(self.listing().steps)
        if adopted:
            self.note("adopt", steps=[step.step for step in adopted[-100:]], count=len(adopted))
        return adopted

    def set_aside(self, steps: Iterable[Step], reason: str) -> None:
        """Moves steps out of the run without deleting them. `reason` is one word."""
        with self.editing():
            ensure_manifest(self.store)
            for step in sorted(steps, key=lambda step: -step.step):
                whose = "own" if step.owned or (step.damage and step.step in self._indexed) else "foreign"
                folder = join(layout.ASIDE, f"{step.step}-{reason}-{whose}-{secrets.token_hex(4)}")
                self.store.move(step.folder, folder)
                self._catalog.forget([step.folder])
                self.note("aside", step=step.step, reason=reason, folder=folder)
            self._reindex(self.listing(fresh=False).steps)

    def prune(self, policy: Keep | None = None, only: Collection[str] | None = None) -> tuple[Decision, list[Leftover]]:
        """Takes out of the run what `policy` (by default the stored one) does not keep.

        `only` limits that to the folders of a plan that someone has approved. Returns what was done, and what is
        left to hand to `delete`: the slow part, which needs no lock.
        """
        with self.editing():
            decision, listing = self._confirmed_plan(policy)
            if only is not None:
                verdicts = [v for v in decision.verdicts if v.action == "keep" or v.step.folder in only]
                decision = Decision(verdicts, decision.warnings)
            dropped = {verdict.step.folder for verdict in decision.changes if verdict.action == "drop"}
            with suppress(InsufficientDisk):  # the index can wait; a full disk needs the prune
                self._reindex(step for step in listing.steps if step.folder not in dropped)
            for verdict in decision.changes:
                kind = "thin" if verdict.action == "thin" else "delete"
                self.events.add(kind, **_particulars(verdict.step), reason=", ".join(verdict.reasons))
            self.events.flush()
            garbage = []
            for verdict in sorted(decision.changes, key=lambda verdict: verdict.action):  # drops make room to thin
                self.fence()
                garbage += self._thin(verdict) if verdict.action == "thin" else [self._withdraw(verdict.step)]
                self._catalog.forget([verdict.step.folder])
        return decision, self.reclaimable(listing) + garbage

    def delete(self, leftover: Leftover) -> None:
        for folder in leftover.folders:
            self.store.delete_tree(folder)

    def delete_aside(self, aside: Aside) -> None:
        if aside.deletable:
            self.store.delete_tree(aside.folder)
            self.note("delete", step=aside.step, reason=f"was set aside ({aside.reason})")

    def _confirmed_plan(self, policy: Keep | None) -> tuple[Decision, Listing]:
        """A plan whose pinned and doomed steps have been read again since the lock was taken."""
        manifest = self.manifest()
        policy = policy or policy_of(manifest)
        listing = self._scan(manifest)
        confirmed: set[str] = set()
        while True:
            decision = self.plan(listing, policy)
            doubtful = [v.step for v in decision.verdicts if v.action != "keep" or v.step.pinned]
            doubtful = [step for step in doubtful if step.folder not in confirmed]
            confirmed.update(step.folder for step in doubtful)
            if all(self._catalog.confirm(step, manifest.run_id if manifest else None) for step in doubtful):
                return decision, listing
            self._catalog.forget(step.folder for step in doubtful)
            listing = self._scan(manifest)

    def _withdraw(self, step: Step) -> Leftover:
        shadow = layout.shadow(step.folder, require_record(self.store, step.folder).token)
        self.store.delete_tree(shadow)  # a backup that was synced twice can hold both
        return Leftover(step.step, tuple(self.store.withdraw(step.folder, shadow)))

    def _thin(self, verdict: Verdict) -> list[Leftover]:
        """The record goes first: from then on the step is not resumed, and its extra items are leftovers."""
        step, dropped = verdict.step, verdict.dropped_items

        def thinned(record: Record) -> Record:
            return replace(
                record,
                items={item: size for item, size in record.items.items() if item not in dropped},
                shared={item: arrays for item, arrays in record.shared.items() if item not in dropped},
                dropped_items=[*record.dropped_items, *dropped],
            )

        self._rewrite_record(step, thinned)
        shadows = {item: layout.shadow(step.folder, layout.new_token()) for item in dropped}
        return [Leftover(step.step, tuple(self.store.withdraw(join(step.folder, i), shadows[i]))) for i in dropped]

    def _adopt(self, step: Step, run_id: str) -> None:
        if read_record(self.store, step.folder):
            identity = {"run_id": run_id, "step": step.step, "folder": step.folder}
            self._rewrite_record(step, lambda record: replace(record, **identity, shared={}))
        else:
            record = Record(run_id, step.step, step.folder, layout.new_token(), step.saved_at, step.items)
            swap(self.store, join(step.folder, RECORD), encode_document(replace(record, metrics=step.metrics)), None)

    def _rewrite_record(self, step: Step, change: Callable[[Record], Record]) -> None:
        update_record(self.store, step.folder, change)
        self._catalog.forget([step.folder])

    def _editable(self, number: int) -> Step:
        step = self.find(number)
        if not step.owned and any(entry.is_link for entry in self.store.entries("") if entry.name == step.folder):
            raise StorageError(f"{self.store.path(step.folder)} is a symbolic link. It is never changed or pruned.")
        self._catalog.forget([step.folder])
        return step

    def note(self, kind: str, **details: object) -> None:
        """Adds to the run's history of events."""
        self.events.add(kind, **details)
        self.events.flush()

    def _scan(self, manifest: Manifest | None) -> Listing:
        indexed = set(manifest.steps if manifest else ())
        if news := indexed - self._indexed:  # perhaps adopted by another process
            self._catalog.forget_foreign(news)
        self._indexed = indexed
        return self._catalog.scan(manifest.run_id if manifest else None)

    def _reindex(self, steps: Iterable[Step]) -> None:
        index = [step.step for step in steps if step.owned or (step.damage and step.step in self._indexed)]
        if index or self._indexed:
            update_manifest(self.store, lambda manifest: replace(manifest, steps=index))


def describe_steps(steps: list[Step]) -> str:
    numbers = [str(step.step) for step in steps]
    shown = numbers if len(numbers) <= 10 else [*numbers[:2], "...", *numbers[-7:]]
    return f"Its steps are {', '.join(shown)}." if numbers else "It has no steps."


def _reader(number: int) -> str:
    return f"{lease.READER}-{number}"


def _particulars(step: Step) -> dict[str, object]:
    return {"step": step.step, "bytes": step.size, "metrics": step.metrics}
