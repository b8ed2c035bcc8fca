"""The one process that adds steps to a run."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

from ckptkeeper.errors import CheckpointError, DamagedCheckpoint, NoCheckpoint, StepExists, StorageError
from ckptkeeper.format.checksums import encode_document
from ckptkeeper.run import layout, lease, pruning, strangers, visibility
from ckptkeeper.run.aside import Aside, is_damaged_and_replaced
from ckptkeeper.run.catalog import Leftover, Listing
from ckptkeeper.run.documents import policy_of
from ckptkeeper.run.layout import RECORD, Record
from ckptkeeper.run.policy import Keep, near_misses
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.storage import MARKER, join, together, useful_threads
from ckptkeeper.threads import map_parallel

log = logging.getLogger("ckptkeeper")


class Draft(NamedTuple):
    """A step that is being written."""

    step: int
    folder: str
    token: str
    files: str
    """The folder that its files go in until the commit."""

    @property
    def shadow(self) -> str:
        return layout.shadow(self.folder, self.token)


class Writer:
    """Holds the run's lock, and takes each step from `begin` to `commit` or `abort`."""

    def __init__(
        self, run: Run, policy: Keep | None, patience: float, *, purpose: str = "open", identity: str | None = None
    ) -> None:
        """Takes the writer's lease, stores the policy and clears what dead writers left. Prunes no step.

        Args:
            purpose: The kind of event that the history gets. Only "open" counts as the start of a job.
            identity: The id to give the run, if it has none yet.
        """
        self.run, self._store = run, run.store
        self._deleter = pruning.BackgroundDeleter(run.delete)
        self.newest: Step | None = None
        self._warned: set[str] = set()
        # Listing refuses a newer format before anything is written. A given policy makes up for a damaged manifest.
        with suppress(DamagedCheckpoint) if policy else nullcontext():
            run.newest()
        self.lease = lease.Lease.exclusive(self._store, lease.WRITER, patience)
        run.fence = self.lease.check
        try:
            run.forget_steps(None)  # the previous writer may have gone on until now
            if policy:
                run.manifest_file.set_aside_if_damaged()
            self._step_name = run.step_name = run.step_name or strangers.step_name_in_use(run)
            self._clear_leftovers()
            visibility.mark(self._store)
            run.events.add(purpose, host=self.lease.holder.host, pid=int(self.lease.holder.pid))
            run.manifest_file.backup = manifest = run.store_policy(policy, identity)
            self.run_id, self._policy = manifest.run_id, policy_of(manifest)
            run.events.flush()
        except BaseException:
            self.lease.release()
            raise

    def check_step(self, step: int, metrics: Collection[str] = ()) -> None:
        """Raises unless `step` may be saved next, with metrics of these names. `begin` checks the lease."""
        self._check_metric_names(metrics)
        if self.newest and step <= self.newest.step:
            self.lease.check()
            self._refresh()  # someone may have removed it by hand
        if self.newest and step <= self.newest.step:
            raise StepExists(
                f"Cannot save step {step}: {self._store.url} already has step {self.newest.step}. Call resume() to "
                "continue that run, rewind(step) to set its later steps aside, or save into another folder."
            )

    def check_fresh_start(self) -> None:
        """Raises if a run without steps holds what may be someone's training, which starting over would ignore."""
        strangers.check_fresh_start(self.run, self._step_name)

    def begin(self, step: int, folder: str | None = None) -> Draft:
        """Starts a step, by default in the folder that continues the run's series. Returns where to write its files."""
        folder = folder or self._step_name.format(step)
        looks = partial(self._store.entries, folder), partial(self._store.exists, folder)
        _, entries, is_file = together(self._store, self.lease.check, *looks)
        if entries:
            self.wait()
            self.run.forget_steps(None)
            self._clear_leftovers()
            entries = self._store.entries(folder)
        if entries or is_file:
            raise StepExists(f"Cannot save step {step}: {self._store.path(folder)} is in the way. Move it elsewhere.")
        token = layout.new_token()
        return Draft(step, folder, token, self._store.commits.begin(folder, layout.shadow(folder, token)))

    @contextmanager
    def writing(self, draft: Draft) -> Iterator[None]:
        """Explains an error about a draft's files being missing or there already: usually a second writer did it."""
        try:
            yield
        except (FileNotFoundError, FileExistsError) as error:
            path = str(error.filename or self._store.path(draft.files))
            if not path.startswith(self._store.url):
                raise
            self.lease.check()
            change = "removed" if isinstance(error, FileNotFoundError) else "written"
            raise StorageError(
                f"{path} was {change} by another process during the save of step {draft.step}, perhaps an earlier job "
                "that is still running. Stop it, and save again."
            ) from None

    def commit(self, draft: Draft, files: dict[str, bytes], record: Record, unsynced: Sequence[str] = ()) -> None:
        """Adds `files` and the record to a draft whose other files are durable or `unsynced`, and makes it a step."""
        files = {join(draft.files, key): data for key, data in (files | {RECORD: encode_document(record)}).items()}
        with self.writing(draft):
            threads = useful_threads(self._store, len(files), sum(map(len, files.values())))
            threads = max(threads, 2 * self._store.small_file_threads)  # most are tiny, one for each array
            map_parallel(lambda key: self._store.write(key, files[key]), list(files), threads)
            self._store.sync([*unsynced, *files])
        self.publish(draft)
        self.run.completeness.trust(draft.folder, record.saved_at)
        self.newest = Step(draft.step, draft.folder)

    def publish(self, draft: Draft) -> None:
        """Makes a step of a draft whose files are all there, and durable."""
        with self.writing(draft), self.run.editing():
            if self._store.commits.is_blocked(draft.folder):
                raise StepExists(
                    f"Cannot commit step {draft.step}: something else wrote into {self._store.path(draft.folder)} "
                    "during the save. Call wait() before adding files to a step, or save them as one of its Items."
                )
            self._store.commits.publish(draft.folder, draft.shadow)

    def abort(self, draft: Draft) -> None:
        """Removes what a failed save wrote. What cannot be removed now is a leftover."""
        try:
            leftovers = self._refresh().leftovers
            mine = next((left for left in leftovers if draft.shadow in left.folders), None)
            # A successor may be using the step's folder by now, but never this shadow.
            if mine is None or not self._store.exists(self.lease.holder.key):
                mine = Leftover(draft.step, (draft.shadow,))
            self._discard(mine)
        except (CheckpointError, OSError) as error:
            log.warning("The unfinished step %d could not be removed: %s", draft.step, error)

    def prune(self, give_up: Collection[str] = ()) -> None:
        """Applies the stored policy. The deleting goes on in the background, and its failures only warn."""
        try:
            decision, garbage = self.run.prune(give_up=give_up)
        except (CheckpointError, OSError) as error:  # the step is committed, so its save has not failed
            log.warning("Pruning %s failed, and is tried again after the next save: %s", self._store.url, error)
            return
        damaged = [verdict.step for verdict in decision.verdicts if verdict.step.damage]
        for warning in [
            *(f"Step {step.step} is damaged, and stays: {step.damage}" for step in damaged),
            *decision.warnings,
        ]:
            if warning[:40] not in self._warned:  # only its start counts, since the figures change from save to save
                self._warned.add(warning[:40])
                log.warning("%s: %s", self._store.url, warning)
        self._deleter.add(garbage)

    def make_room(self, shortfall: Callable[[], int]) -> None:
        """Deletes what the run can do without, until `shortfall`, the bytes that a save still lacks, is 0 or less.

        First the policy is applied again. Then damaged steps that have been replaced go, and then steps that are
        only spared, but none of these if the save would be refused all the same.
        """
        self.lease.check()
        self.prune()
        self.wait()
        if not 0 < shortfall() <= self.reclaimable_bytes():
            return
        damaged, spared = self._expendable()
        for aside in damaged:
            if shortfall() > 0:
                self.run.delete_aside(aside)
        for folder in spared:
            if shortfall() > 0:
                self.prune(give_up=[folder])
                self.wait()

    def reclaimable_bytes(self) -> int:
        """Returns the most that `make_room` could free."""
        damaged, spared = self._expendable()
        plan = pruning.plan(self._store, self._refresh().steps, self.run.policy(), self.run.completeness, spared)
        return plan.freed_bytes + self.run.unshared_bytes(aside.folder for aside in damaged)

    def delete(self, number: int) -> None:
        """Deletes one step now, even the newest or a damaged one, but not a pinned or a foreign one."""
        self.wait()
        try:
            for leftover in self.run.remove(number):
                self.run.delete(leftover)
        finally:
            self._refresh()

    def rewind(self, number: int) -> None:
        """Sets aside the steps after `number`. 0 sets aside all of them, and lets the run start afresh."""
        listing = self.run.listing()
        if number and not self.run.find(number).resumable:
            raise NoCheckpoint(f"Step {number} of {self._store.url} is thinned or damaged. Rewind to a whole step.")
        self.set_aside([step for step in listing.steps if step.step > number or number == 0], "rewind")
        if number == 0:
            self.run.ignore(strangers.possible_checkpoints(self._store, self._refresh()))

    def set_aside(self, steps: list[Step], reason: str) -> None:
        self.wait()
        try:
            self.run.set_aside(steps, reason)
        finally:
            self._refresh()

    def wait(self) -> None:
        """Waits until the pruned steps' files are deleted."""
        self._deleter.wait()

    def close(self) -> None:
        try:
            self.wait()
            self.run.events.flush()
            self.run.memory.flush()
        finally:
            self.lease.release()

    def _check_metric_names(self, names: Collection[str]) -> None:
        """Refuses a name that nearly matches a `Best` rule's, unless the run already has the rule's own."""
        for rule in self._policy.best if self._policy else ():
            meant = [] if rule.metric in names else near_misses(rule.metric, names)
            if meant and not any(rule.metric in step.metrics for step in self._refresh().steps):
                raise ValueError(
                    f"The policy of {self._store.url} keeps the best {rule.metric!r}, but this save has no metric of "
                    f"that name. Did you mean {' or '.join(map(repr, meant[:3]))}? Nothing was saved. Correct the "
                    f"rule, or if {rule.metric!r} comes later, pass it as NaN until then."
                )

    def _expendable(self) -> tuple[list[Aside], list[str]]:
        """The damaged steps that are set aside and replaced, and the spared steps' folders, with readers' last."""
        listing = self._refresh()
        resumable = [step for step in listing.steps if step.owned and step.resumable]
        spared = [verdict.step for verdict in self.run.plan(listing, self.run.policy()).verdicts if verdict.spared]
        readers = pruning.Readers(self._store)
        spared.sort(key=readers.are_reading)
        deletable = [aside for aside in self.run.aside() if aside.deletable and resumable]
        damaged = [aside for aside in deletable if is_damaged_and_replaced(self._store, aside, resumable[-1])]
        return damaged, [step.folder for step in spared]

    def _refresh(self) -> Listing:
        """Lists the run, and updates `newest`."""
        listing = self.run.listing(fresh=False)
        self.newest = listing.steps[-1] if listing.steps else None
        return listing

    def _clear_leftovers(self) -> None:
        for leftover in self._refresh().leftovers:
            self.lease.check()
            try:
                self._discard(leftover)
            except (CheckpointError, OSError) as error:
                log.warning("A leftover of step %d could not be removed: %s", leftover.step, error)
        together(self._store, self._restore_marker, self._clear_manifest_drafts, self._clear_dead_readers)

    def _restore_marker(self) -> None:
        """A kill right after the commit's rename leaves the marker out."""
        if self.newest and self.newest.owned and not self._store.exists(join(self.newest.folder, MARKER)):
            with suppress(CheckpointError):
                self._store.write(join(self.newest.folder, MARKER), b"")

    def _clear_manifest_drafts(self) -> None:
        for entry in self._store.entries(""):
            if layout.MANIFEST_DRAFT.fullmatch(entry.name):
                with self.run.editing():
                    self._store.delete(entry.name)

    def _clear_dead_readers(self) -> None:
        for reader in lease.holders(self._store, (lease.READER, lease.WATCHER)):
            if not reader.is_alive(self._store):
                self._store.delete(reader.key)

    def _discard(self, leftover: Leftover) -> None:
        """Deletes a leftover, in such a way that a superseded writer that wakes up cannot publish half of it."""
        shadows = [folder for folder in leftover.folders if layout.TEMPORARY in folder]
        remnants = [folder for folder in leftover.folders if folder not in shadows]
        if not shadows:
            self.run.delete(leftover)
            return
        new_shadow = layout.shadow(layout.final_name(shadows[0]), layout.new_token())
        is_save = not self.newest or leftover.step > self.newest.step
        self._store.commits.discard(remnants, shadows, new_shadow, is_save=is_save)
