"""The one process that adds steps to a run."""

import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ckptkeeper.errors import CheckpointError, NoCheckpoint, StepExists, StorageError
from ckptkeeper.format.checksums import encode_document
from ckptkeeper.run import layout, lease
from ckptkeeper.run.catalog import Leftover, Listing
from ckptkeeper.run.documents import policy_of
from ckptkeeper.run.layout import RECORD, Record
from ckptkeeper.run.policy import Keep, near_misses
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.storage import MARKER, join, useful_threads
from ckptkeeper.threads import map_parallel, try_start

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
    def __init__(self, run: Run, policy: Keep | None, patience: float) -> None:
        """Takes the writer's lease, stores the policy and clears what dead writers left. Prunes no step."""
        self.run, self._store = run, run.store
        self._janitor = _Janitor(run)
        self.newest: Step | None = None
        self._warned: set[str] = set()
        run.listing()  # refuses a newer format before anything is written
        self.lease = lease.Lease.exclusive(self._store, lease.WRITER, patience)
        run.fence = self.lease.check
        try:
            self._reclaim()
            run.events.add("open", host=self.lease.holder.host, pid=int(self.lease.holder.pid))
            manifest = run.store_policy(policy)
            self.run_id, self._policy = manifest.run_id, policy_of(manifest)
            run.events.flush()
        except BaseException:
            self.lease.release()
            raise

    def check_step(self, step: int, metrics: Collection[str] = ()) -> None:
        """Raises unless `step` may be saved next, with metrics of these names."""
        self.lease.check()
        self._check_metric_names(metrics)
        if self.newest and step <= self.newest.step:
            self._look()  # someone may have removed it by hand
        if self.newest and step <= self.newest.step:
            raise StepExists(
                f"Cannot save step {step}: {self._store.url} already has step {self.newest.step}. Call resume() to "
                "continue that run, rewind(step) to set its later steps aside, or save into another folder."
            )

    def begin(self, step: int, folder: str) -> Draft:
        if self._store.entries(folder):
            self.wait()
            self._reclaim()
        if self._store.entries(folder) or self._store.exists(folder):
            raise StepExists(f"Cannot save step {step}: {self._store.path(folder)} is in the way. Move it elsewhere.")
        token = layout.new_token()
        return Draft(step, folder, token, self._store.commits.begin(folder, layout.shadow(folder, token)))

    @contextmanager
    def writing(self, draft: Draft) -> Iterator[None]:
        """Says why a draft's files have gone, or are there already: usually another writer has been at work."""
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
            map_parallel(lambda key: self._store.write(key, files[key]), list(files), threads)
            self._store.sync([*unsynced, *files])
            with self.run.editing():
                if self._store.commits.is_blocked(draft.folder):
                    raise StepExists(
                        f"Cannot commit step {draft.step}: something else wrote into {self._store.path(draft.folder)} "
                        "during the save. Call wait() before adding files to a step, or save them as one of its Items."
                    )
                self._store.commits.publish(draft.folder, draft.shadow)
        self.newest = Step(draft.step, draft.folder)

    def abort(self, draft: Draft) -> None:
        """Removes what a failed save wrote. What cannot be removed now is a leftover."""
        try:
            leftovers = self._look().leftovers
            mine = next((left for left in leftovers if draft.shadow in left.folders), None)
            # A successor may be using the step's folder by now, but never this shadow.
            if mine is None or not self._store.exists(self.lease.holder.key):
                mine = Leftover(draft.step, (draft.shadow,))
            self._discard(mine)
        except (CheckpointError, OSError) as error:
            log.warning("The unfinished step %d could not be removed: %s", draft.step, error)

    def prune(self) -> None:
        """Applies the stored policy. The deleting goes on in the background, and its failures only warn."""
        try:
            decision, garbage = self.run.prune()
        except (CheckpointError, OSError) as error:  # the step is committed, so its save has not failed
            log.warning("Pruning %s failed, and is tried again after the next save: %s", self._store.url, error)
            return
        for warning in decision.warnings:
            if warning[:40] not in self._warned:  # the figures further on change from save to save
                self._warned.add(warning[:40])
                log.warning("%s: %s", self._store.url, warning)
        self._janitor.take(garbage)

    def delete(self, number: int) -> None:
        """Deletes one step now, even the newest or a damaged one, but not a pinned or a foreign one."""
        self.wait()
        try:
            for leftover in self.run.remove(number):
                self.run.delete(leftover)
        finally:
            self._look()

    def rewind(self, number: int) -> None:
        steps = self.run.listing().steps
        if number and not self.run.find(number).resumable:
            raise NoCheckpoint(f"Step {number} of {self._store.url} is thinned or damaged. Rewind to a whole step.")
        # A damaged step 0 would stand in the way of starting from scratch.
        self.set_aside([step for step in steps if step.step > number or not (number or step.resumable)], "rewind")

    def set_aside(self, steps: list[Step], reason: str) -> None:
        self.wait()
        try:
            self.run.set_aside(steps, reason)
        finally:
            self._look()

    def wait(self) -> None:
        """Until the background deleting is done."""
        self._janitor.wait()

    def close(self) -> None:
        self.wait()
        self.run.events.flush()
        self.run.memory.flush()
        self.lease.release()

    def _check_metric_names(self, names: Collection[str]) -> None:
        """Refuses a name that nearly matches a `Best` rule's, unless the run already has the rule's own."""
        for rule in self._policy.best if self._policy else ():
            meant = [] if rule.metric in names else near_misses(rule.metric, names)
            if meant and not any(rule.metric in step.metrics for step in self._look().steps):
                raise ValueError(
                    f"The policy of {self._store.url} keeps the best {rule.metric!r}, but this save has no metric of "
                    f"that name. Did you mean {' or '.join(map(repr, meant[:3]))}? Nothing was saved. Correct the "
                    f"rule, or if {rule.metric!r} comes later, pass it as NaN until then."
                )

    def _look(self, *, fresh: bool = False) -> Listing:
        listing = self.run.listing(fresh=fresh)
        self.newest = listing.steps[-1] if listing.steps else None
        return listing

    def _reclaim(self) -> None:
        for leftover in self._look(fresh=True).leftovers:
            self.lease.check()
            try:
                self._discard(leftover)
            except (CheckpointError, OSError) as error:
                log.warning("A leftover of step %d could not be removed: %s", leftover.step, error)
        if self.newest and self.newest.owned and not self._store.exists(marker := join(self.newest.folder, MARKER)):
            with suppress(CheckpointError):  # a kill right after the commit's rename leaves it out
                self._store.write(marker, b"")
        for entry in self._store.entries(""):
            if layout.MANIFEST_DRAFT.fullmatch(entry.name):
                with self.run.editing():
                    self._store.delete(entry.name)
        for reader in lease.holders(self._store, lease.READER):
            if not reader.is_alive(self._store):
                self._store.delete(reader.key)

    def _discard(self, leftover: Leftover) -> None:
        """Deletes a leftover, in such a way that a superseded writer that wakes up cannot publish half of it."""
        shadows = [folder for folder in leftover.folders if layout.TEMPORARY in folder]
        remnants = [folder for folder in leftover.folders if folder not in shadows]
        if not shadows:
            self.run.delete(leftover)
            return
        new_shadow = layout.shadow(shadows[0].partition(layout.TEMPORARY)[0], layout.new_token())
        is_save = not self.newest or leftover.step > self.newest.step
        self._store.commits.discard(remnants, shadows, new_shadow, is_save=is_save)


class _Janitor:
    """Deletes folders on a thread, which runs only while there is something to delete."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pending: dict[Leftover, None] = {}
        self._changed = threading.Condition()

    def take(self, garbage: list[Leftover]) -> None:
        with self._changed:
            idle = not self._pending
            self._pending |= dict.fromkeys(garbage)
        if idle and garbage and not try_start(self._work):
            self._work()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending)

    def _work(self) -> None:
        with self._changed:
            leftover = next(iter(self._pending), None)
        while leftover:
            try:
                self._run.delete(leftover)
            except Exception as error:
                log.warning("Deleting step %d failed, and a later prune finishes it: %s", leftover.step, error)
            with self._changed:
                del self._pending[leftover]
                leftover = next(iter(self._pending), None)
                self._changed.notify_all()
