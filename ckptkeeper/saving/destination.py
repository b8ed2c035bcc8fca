"""The folder of a checkpoint that has no run round it: claiming it, and putting the finished checkpoint there."""

import logging
import re
from contextlib import suppress

from ckptkeeper.errors import CheckpointError, DamagedCheckpoint, StepExists
from ckptkeeper.format.orbax_files import STEP_METADATA, TREE_METADATA
from ckptkeeper.run import layout
from ckptkeeper.run.documents import read_record
from ckptkeeper.run.writer import Draft
from ckptkeeper.storage import MARKER, Store, join
from ckptkeeper.storage.exchange import exchange

log = logging.getLogger("ckptkeeper")


class Destination:
    """A checkpoint that replaces another is committed beside it first, so that the old one is whole until then."""

    def __init__(self, location: Store, *, may_nest: bool = False) -> None:
        """With `may_nest`, it may be added to another checkpoint's folder, and is then deleted with that."""
        self.store, self.name = location.split()
        self.url, self._may_nest = location.url, may_nest
        if not self.name or layout.TEMPORARY in self.name:
            raise ValueError(f"{self.url} cannot be a checkpoint's folder. Give a folder below it, or another name.")
        self._replacement = f"{self.name}{layout.TEMPORARY}-new"
        self._replaced = f"{self.name}.replaced-"
        """With the start of the new checkpoint's token, the old one's name while they change places."""

    def begin(self, overwrite: bool) -> Draft:
        """Clears what a killed save left, and returns where to write."""
        self._discard_unfinished(self.name)
        self._discard(self._replacement)
        self._discard_replaced()
        folder = self._replacement if self._is_taken(overwrite) else self.name
        token = layout.new_token()
        return Draft(0, folder, token, self.store.commits.begin(folder, layout.shadow(folder, token)))

    def publish(self, draft: Draft) -> None:
        if self.store.commits.is_blocked(draft.folder):
            raise StepExists(f"Something else wrote into {self.url} during the save, and is left as it is.")
        self.store.commits.publish(draft.folder, draft.shadow)
        if draft.folder == self.name:
            return
        if exchange(self.store, self.name, self._replacement):
            self._discard(self._replacement)
        else:
            self._replace(self._replaced + draft.token[:8])

    def abort(self, draft: Draft) -> None:
        try:
            if self.store.entries(draft.shadow):  # otherwise a later save has taken over
                self._discard_unfinished(draft.folder)
            record = read_record(self.store, self._replacement)
            if record and record.token == draft.token:
                self._discard(self._replacement)
        except (CheckpointError, OSError) as error:
            log.warning("The unfinished save to %s could not be removed: %s", self.url, error)

    def _is_taken(self, overwrite: bool) -> bool:
        """Raises unless the folder is free, or holds a checkpoint that may be replaced."""
        store = self.store
        names = {entry.name for entry in store.entries(self.name)}
        if store.exists(self.name):
            raise StepExists(f"{self.url} is a file, and a checkpoint is a folder. Give another path.")
        if store.exists(layout.RECORD) and not (self._may_nest and (not names or layout.RECORD in names)):
            raise StepExists(f"{self.url} is inside the checkpoint {store.url}. Give a path outside it.")
        if not names:
            return False
        if names & {layout.MANIFEST, layout.PIN} or self._belongs_to_run(names):
            raise StepExists(f"{self.url} is a run or one of its steps, so it is never overwritten. Give another path.")
        if not names & {layout.RECORD, STEP_METADATA, TREE_METADATA}:
            raise StepExists(f"{self.url} holds other files, so it is never overwritten. Give a new or empty folder.")
        if not overwrite:
            raise StepExists(f"{self.url} already holds a checkpoint. Pass overwrite=True, or give another path.")
        for file in store.walk(self.name):
            if file.key.endswith(f"/{layout.MANIFEST}"):
                run = store.path(file.key.rpartition("/")[0])
                raise StepExists(f"{self.url} holds the run {run}, so it is never overwritten. Give another path.")
        return True

    def _belongs_to_run(self, names: set[str]) -> bool:
        """Whether it is a step of a run that a Keeper manages. What `save` wrote there, like `ema_150`, is not."""
        if not (layout.STEP_NAME.fullmatch(self.name) and self.store.exists(layout.MANIFEST)):
            return False
        record = read_record(self.store, self.name)
        return bool(record.run_id) if record else TREE_METADATA not in names

    def _replace(self, old: str) -> None:
        """A kill in here leaves the old checkpoint whole, under its own name or as `old`."""
        store, commits = self.store, self.store.commits
        if self._is_uncommitted(self.name):  # it was uploaded from a disk, and `old` must not look half copied
            store.write(join(self.name, MARKER), b"")
        commits.move(self.name, old, self._new_shadow(self.name))
        try:
            guard = self._new_shadow(self.name)
            commits.begin(self.name, guard)  # a bucket moves by copying, and this marks half a copy as unfinished
            commits.move(self._replacement, self.name, self._new_shadow(self._replacement))
        except BaseException as error:
            error.add_note(f"If the old checkpoint is no longer at {self.url}, it is at {store.path(old)}.")
            self._discard_unfinished(self.name)
            if not store.entries(self.name):
                commits.move(old, self.name, self._new_shadow(old))
            raise
        store.delete_tree(guard)
        self._discard(old)

    def _discard_replaced(self) -> None:
        """An old checkpoint goes only if it, or the very one that replaced it, is in place. It may be the best left."""
        store = self.store
        names = (layout.final_name(entry.name) for entry in store.entries(""))
        for old in {name for name in names if re.fullmatch(rf"{re.escape(self._replaced)}[0-9]{{8}}", name)}:
            with suppress(DamagedCheckpoint):
                record = read_record(store, self.name)
                is_spare = record and (old == self._replaced + record.token[:8] or record == read_record(store, old))
                if is_spare or self._is_uncommitted(old):
                    self._discard(old)

    def _discard(self, folder: str) -> None:
        """Withdraws a folder first, so that no other process can put half of it in the checkpoint's place."""
        self._discard_unfinished(folder)
        if self.store.entries(folder):
            for left in self.store.commits.withdraw(folder, self._new_shadow(folder)):
                self.store.delete_tree(left)

    def _discard_unfinished(self, folder: str) -> None:
        """Deletes the shadows of `folder`, and in a bucket the uncommitted files that they stand for."""
        store = self.store
        found = (layout.SHADOW_NAME.fullmatch(entry.name) for entry in store.entries(""))
        shadows = [match[0] for match in found if match and match["folder"] == folder]
        if shadows:
            remnants = [folder] if self._is_uncommitted(folder) else []
            store.commits.discard(remnants, shadows, self._new_shadow(folder), is_save=False)

    def _is_uncommitted(self, folder: str) -> bool:
        return bool(self.store.commits.missing_file([entry.name for entry in self.store.entries(folder)]))

    def _new_shadow(self, folder: str) -> str:
        return layout.shadow(folder, layout.new_token())
