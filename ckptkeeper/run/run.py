"""Reading and editing a run, which any process may do: the trainer, the command line, an evaluator."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from ckptkeeper.errors import CheckpointError, InsufficientDisk, NoCheckpoint, StorageError
from ckptkeeper.format.checksums import encode_document
from ckptkeeper.run import layout, lease, pruning, visibility
from ckptkeeper.run.aside import Aside, list_aside, new_aside_folder
from ckptkeeper.run.catalog import Catalog, Leftover, Listing, Only
from ckptkeeper.run.completeness import CompletenessCheck
from ckptkeeper.run.documents import (
    policy_of,
    read_record,
    swap,
    update_record,
)
from ckptkeeper.run.history import History
from ckptkeeper.run.layout import PIN, RECORD, Manifest, Record
from ckptkeeper.run.manifest import ManifestFile
from ckptkeeper.run.metrics import check_metrics
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.rescoring import Rescored
from ckptkeeper.run.retention import Decision, Verdict
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, join, together
from ckptkeeper.units import check_text

log = logging.getLogger("ckptkeeper")

_EDIT_PATIENCE = 120.0


class Run:
    """Reading needs no lock. The methods that change something take the editor's lock themselves."""

    def __init__(self, store: Store, step_name: str | None = None, *, finds_links: bool = True) -> None:
        """`step_name`, a template or one step's name, picks the series. Without it, the run's folders tell.

        Without `finds_links`, listing is quicker, but sums of sizes count shared files again. Never prune that way.
        """
        self.store, self.step_name = store, step_name
        self.events = History(store, "events")
        self.memory = History(store, "memory")
        self.fence: Callable[[], None] = lambda: None
        """Raises if this process has lost the right to change the run."""
        self.trash: str | None = None
        """A folder of the run. If set, steps that are pruned or removed are moved there, and not deleted."""
        self.completeness = CompletenessCheck(store)
        self.manifest_file = ManifestFile(store)
        self._catalog = Catalog(store, finds_links=finds_links)
        self._rescored = Rescored(store)

    # Reading

    def manifest(self) -> Manifest | None:
        """Returns None for a run that only stock Orbax has written."""
        return self.manifest_file.read()

    def policy(self) -> Keep | None:
        return policy_of(self.manifest())

    def listing(self, *, fresh: bool = True) -> Listing:
        """Lists the run. Unless `fresh`, the steps that were read before are not read again."""
        if fresh:
            self._catalog.forget()
        return self._scan(self.manifest())

    def forget_steps(self, numbers: Collection[int] | None) -> None:
        """Has the next listing read these steps again. None stands for all."""
        if numbers is None:
            self._catalog.forget()
        elif numbers:
            self._catalog.forget_steps(numbers)

    def newest(self) -> Step | None:
        """Returns the newest step, usually without reading the older ones."""
        steps = self._scan(self.manifest(), only="newest").steps
        return steps[-1] if steps else None

    def look_up(self, number: int) -> Step | None:
        """Returns a step, usually without reading the others."""
        return self._scan(self.manifest(), only=number).find(number)

    def is_unchanged(self, step: Step) -> bool:
        """Returns whether one of the run's own steps still is as it was listed."""
        return self._catalog.confirm(step)

    def find(self, number: int) -> Step:
        listing = self.listing(fresh=False)
        step = listing.find(number)
        if step:
            return step
        raise NoCheckpoint(f"{self.store.url} has no step {number}. {describe_steps(listing.steps)}")

    def writer(self) -> lease.Holder | None:
        return lease.live_writer(self.store)

    def aside(self) -> list[Aside]:
        return list_aside(self.store)

    def unshared_bytes(self, folders: Iterable[str]) -> int:
        """Returns what deleting the folders would free. A hard-linked file lives on in another step."""
        return sum(file.size for folder in folders for file in self.store.walk(folder) if file.links == 1)

    def pin_note(self, step: Step) -> str:
        with suppress(FileNotFoundError):
            return self.store.read(join(step.folder, PIN), 0, 4096).decode(errors="replace")
        return ""

    def plan(self, listing: Listing, policy: Keep | None) -> Decision:
        """Returns the policy's verdicts, except that a step stays while someone reads it."""
        return pruning.plan(self.store, listing.steps, policy)

    def adoptable(self, listing: Listing) -> list[Step]:
        """Returns the foreign steps, except symbolic links and those of another series than the run's own steps."""
        links = {entry.name for entry in self.store.entries("") if entry.is_link}
        series = {layout.series_of(step.folder) for step in listing.steps if step.owned}
        foreign = [step for step in listing.steps if not step.owned and not step.damage and step.folder not in links]
        return [step for step in foreign if not series or layout.series_of(step.folder) in series]

    def reclaimable(self, listing: Listing) -> list[Leftover]:
        """Returns the leftovers that cannot be in flight: a live writer's save or copy, or an export beside it."""
        if not (listing.leftovers and self.writer()):
            return listing.leftovers
        if not listing.steps:
            return []
        newest, readers = listing.steps[-1], pruning.Readers(self.store)
        return [
            left
            for left in listing.leftovers
            if left.step <= newest.step
            and layout.series_of(left.step_folder) == layout.series_of(newest.folder)
            and not readers.are_reading(Step(left.step, left.step_folder))
        ]

    def reading(self, number: int | None) -> AbstractContextManager[object]:
        """Keeps a step from being pruned, if the run is one of ours and can be written to."""
        with suppress(CheckpointError, OSError):
            if number is not None and self.store.exists(layout.RUN_ID):
                return lease.hold(self.store, lease.reader(number), unless=(CheckpointError, OSError))
        return nullcontext()

    # Changing

    @contextmanager
    def editing(self) -> Iterator[Callable[[], None]]:
        """Excludes other editors, for a moment. Not re-entrant. Yields a check that the right still holds."""
        # Where no file can be made, no pin or manifest can be either, and a prune must go ahead without the lock.
        with lease.hold(self.store, lease.EDITOR, _EDIT_PATIENCE, unless=(InsufficientDisk,)) as check_lock:

            def fence() -> None:
                together(self.store, self.fence, check_lock)

            self.fence()
            yield fence

    def store_policy(self, policy: Keep | None, identity: str | None = None) -> Manifest:
        """Makes sure that there is a manifest, with `identity` if it is new. A policy replaces the stored one."""
        with self.editing():
            if identity and self.manifest() is None:
                self.manifest_file.update(run_id=identity)
            before = self.policy()
            if policy is None or policy == before:
                return self.manifest_file.update()
            manifest = self.manifest_file.update(policy=policy.to_json())
        if before:
            log.warning("%s: the retention policy changes from '%s' to '%s'.", self.store.url, before, policy)
        self.note("policy", policy=str(policy), before=before and str(before))
        return manifest

    def reindex(self) -> None:
        """Brings the manifest's index of steps up to date."""
        with self.editing():
            self._reindex(self.listing(fresh=False).steps)

    def ignore(self, names: list[str]) -> None:
        """Records that the user has chosen to start afresh beside these files and folders."""
        with self.editing():
            self.manifest_file.update(ignored=names)

    def pin(self, number: int, note: str = "") -> None:
        check_text(note, "The note")
        with self.editing():
            step = self._editable(number)
            key = join(step.folder, PIN)
            before = self.store.read(key) if self.store.exists(key) else None
            if note or before is None or before.startswith(layout.RULE_PIN.encode()):
                swap(self.store, key, note.encode(), before)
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

            def scored(record: Record) -> Record:
                check_metrics(record.metrics | metrics)
                return replace(record, metrics=record.metrics | metrics)

            self._rescored.add(number)
            self._rewrite_record(step, scored)

    def adopt(self, *, folders: Collection[str] | None = None) -> list[Step]:
        """Makes foreign steps (by default all) the run's own, so that its policy may delete them. Returns them."""
        with self.editing():
            run_id = self.manifest_file.update().run_id
            adopted = [step for step in self.adoptable(self.listing()) if folders is None or step.folder in folders]
            for step in adopted:
                self._adopt(step, run_id)
            self._reindex(self.listing().steps)
        if adopted:
            self.note("adopt", steps=[step.step for step in adopted[-100:]], count=len(adopted))
        return adopted

    def set_aside(self, steps: Iterable[Step], reason: str) -> None:
        """Moves steps out of the run without deleting them. `reason` is one word."""
        with self.editing() as fence:
            self.manifest_file.update()
            for step in sorted(steps, key=lambda step: -step.step):
                fence()
                folder = new_aside_folder(step.step, reason, self._is_own(step))
                self.store.commits.move(step.folder, folder, pruning.shadow_of(self.store, step))
                self._catalog.forget([step.folder])
                self.note("aside", step=step.step, reason=reason, folder=folder)
            self._reindex(self.listing(fresh=False).steps)

    def prune(
        self,
        policy: Keep | None = None,
        only: Collection[str] | None = None,
        give_up: Collection[str] = (),
        thin_last: Sequence[str] = (),
    ) -> tuple[Decision, list[Leftover]]:
        """Takes out of the run what `policy` (by default the stored one) does not keep.

        Args:
            only: Limits the prune to the folders of a plan that someone has approved.
            give_up: Folders that are no longer spared, because a save needs their room.
            thin_last: The items to thin the last step to, unless the run is training.

        Returns:
            What was done, and the leftovers to pass to `delete`, which is slow but needs no lock.
        """
        with self.editing() as fence:
            manifest = self.manifest()
            rules = policy or policy_of(manifest)
            if rules and rules.best:
                self.forget_steps(self._rescored.news())
            plan = partial(
                pruning.plan, self.store, policy=rules, check=self.completeness, give_up=give_up, thin_last=thin_last
            )
            decision, listing = pruning.confirmed_plan(self.store, self._catalog, partial(self._scan, manifest), plan)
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
            # An exit must not wait for the index, which the next prune rebuilds. But it must not name a lost last step.
            if not self.manifest_file.is_resting or any(last.folder in dropped for last in listing.steps[-1:]):
                self._reindex([step for step in listing.steps if step.folder not in dropped])
        try:
            done, garbage = pruning.carry_out(self.store, decision, self.events, fence, self.trash)
        finally:
            self._catalog.forget([verdict.step.folder for verdict in decision.changes])
            self.completeness.forget(list(dropped))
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
        """A step whose record is damaged is the run's own if the manifest's index lists it."""
        return step.owned or (step.damage is not None and step.step in self._catalog.indexed)

    def _reindex(self, steps: Iterable[Step]) -> None:
        index = [step.step for step in steps if self._is_own(step)]
        if index or self._catalog.indexed:
            self.manifest_file.update(steps=index)

    def _scan(self, manifest: Manifest | None, *, only: Only = None) -> Listing:
        series = None if self.step_name is None else layout.series_of(self.step_name)
        listing = self._catalog.scan(manifest, series, only=only)
        visibility.check(self.store, manifest, listing)
        return listing


def describe_steps(steps: list[Step]) -> str:
    numbers = [str(step.step) for step in steps]
    shown = numbers if len(numbers) <= 10 else [*numbers[:2], "...", *numbers[-7:]]
    return f"Its steps are {', '.join(shown)}." if numbers else "It has no steps."
