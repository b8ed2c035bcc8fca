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
from ckptkeeper.run import layout, lease, pruning
from ckptkeeper.run.catalog import Catalog, Leftover, Listing
from ckptkeeper.run.documents import (
    ensure_manifest,
    policy_of,
    read_manifest,
    read_record,
    swap,
    update_manifest,
    update_record,
)
from ckptkeeper.run.history import History
from ckptkeeper.run.layout import PIN, RECORD, Manifest, Record
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.retention import Decision, Step, Verdict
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
        return self._catalog.scan(self.manifest())

    def newest(self) -> Step | None:
        """Usually without reading the older ones."""
        steps = self._catalog.scan(self.manifest(), newest_only=True).steps
        return steps[-1] if steps else None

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
        return pruning.plan(self.store, listing, policy)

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
                hold = lease.Lease(self.store, lease.reader(number))
        try:
            yield
        finally:
            if hold:
                hold.release()

    # Changing

    @contextmanager
    def editing(self) -> Iterator[Callable[[], None]]:
        """Excludes other editors, for a moment. Not re-entrant. Yields a check that the right still holds."""
        lock = None
        with suppress(InsufficientDisk):  # where no file can be made, no pin or manifest can be either
            lock = lease.Lease.exclusive(self.store, lease.EDITOR, _EDIT_PATIENCE)

        def fence() -> None:
            self.fence()
            if lock:
                lock.check()

        try:
            self.fence()
            yield fence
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
            if note or before is None or before.startswith(layout.RULE_PIN.encode()):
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

    def adopt(self, numbers: Collection[int] | None = None, *, folders: Collection[str] | None = None) -> list[Step]:
        """Makes foreign steps (by default all) the run's own, so that its policy may delete them. Returns them."""
        with self.editing():
            run_id = ensure_manifest(self.store).run_id
            links = {entry.name for entry in self.store.entries("") if entry.is_link}
            foreign = [s for s in self.listing().steps if not s.owned and not s.damage and s.folder not in links]
            adopted = [step for step in foreign if numbers is None or step.step in numbers]
            adopted = [step for step in adopted if folders is None or step.folder in folders]
            for step in adopted:
                self._adopt(step, run_id)
            self._reindex(self.listing().steps)
        if adopted:
            self.note("adopt", steps=[step.step for step in adopted[-100:]], count=len(adopted))
        return adopted

    def set_aside(self, steps: Iterable[Step], reason: str) -> None:
        """Moves steps out of the run without deleting them. `reason` is one word."""
        with self.editing() as fence:
            ensure_manifest(self.store)
            for step in sorted(steps, key=lambda step: -step.step):
                fence()
                whose = "own" if self._is_own(step) else "foreign"
                folder = join(layout.ASIDE, f"{step.step}-{reason}-{whose}-{secrets.token_hex(4)}")
                self.store.commits.move(step.folder, folder, pruning.shadow_of(self.store, step))
                self._catalog.forget([step.folder])
                self.note("aside", step=step.step, reason=reason, folder=folder)
            self._reindex(self.listing(fresh=False).steps)

    def prune(self, policy: Keep | None = None, only: Collection[str] | None = None) -> tuple[Decision, list[Leftover]]:
        """Takes out of the run what `policy` (by default the stored one) does not keep.

        `only` limits that to the folders of a plan that someone has approved. Returns what was done, and what is
        left to hand to `delete`: the slow part, which needs no lock.
        """
        with self.editing() as fence:
            manifest = self.manifest()
            decision, listing = pruning.confirmed_plan(
                self.store, self._catalog, manifest, policy or policy_of(manifest)
            )
            if only is not None:
                verdicts = [v for v in decision.verdicts if v.action == "keep" or v.step.folder in only]
                decision = Decision(verdicts, decision.warnings)
            return self._carry_out(decision, listing, fence)

    def remove(self, number: int) -> list[Leftover]:
        """Takes out one step that the user has named, whatever the policy says. Returns what to hand to `delete`."""
        with self.editing() as fence:
            self._editable(number)
            listing = self.listing(fresh=False)
            step = self.find(number)
            if step.pinned or not (step.owned or step.damage):
                why = "is pinned. Unpin it first" if step.pinned else "is not this run's. Adopt it first"
                raise CheckpointError(f"Step {number} of {self.store.url} {why}.")
            done, garbage = self._carry_out(Decision([Verdict(step, "drop", ("deleted by name",))]), listing, fence)
        if done.warnings:
            raise StorageError(done.warnings[0])
        return garbage

    def delete(self, leftover: Leftover) -> None:
        pruning.delete(self.store, leftover)

    def delete_aside(self, aside: Aside) -> None:
        if aside.deletable:
            self.note("delete", step=aside.step, reason=f"was set aside ({aside.reason})")
            self.store.delete_tree(aside.folder)

    def _carry_out(
        self, decision: Decision, listing: Listing, fence: Callable[[], None]
    ) -> tuple[Decision, list[Leftover]]:
        leftovers = self.reclaimable(listing)  # now, while no writer can commit one of them
        dropped = {verdict.step.folder for verdict in decision.changes if verdict.action == "drop"}
        with suppress(InsufficientDisk):  # the index can wait; a full disk needs the prune
            self._reindex([step for step in listing.steps if step.folder not in dropped])
        try:
            done, garbage = pruning.carry_out(self.store, decision, self.events, fence)
        finally:
            self._catalog.forget([verdict.step.folder for verdict in decision.changes])
        return done, leftovers + garbage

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

    def _is_own(self, step: Step) -> bool:
        """Only the index can vouch for a step whose record is damaged."""
        return step.owned or (step.damage is not None and step.step in self._catalog.indexed)

    def _reindex(self, steps: Iterable[Step]) -> None:
        index = [step.step for step in steps if step.owned or self._is_own(step)]
        if index or self._catalog.indexed:
            update_manifest(self.store, lambda manifest: replace(manifest, steps=index))


def describe_steps(steps: list[Step]) -> str:
    numbers = [str(step.step) for step in steps]
    shown = numbers if len(numbers) <= 10 else [*numbers[:2], "...", *numbers[-7:]]
    return f"Its steps are {', '.join(shown)}." if numbers else "It has no steps."
