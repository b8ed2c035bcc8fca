"""Checking that all of a step's files are there, at their lengths. An interrupted copy leaves a step that is not.

No array data is read. `ckptkeeper verify` does that.
"""

from collections.abc import Iterator
from contextlib import suppress

from ckptkeeper.errors import DamagedCheckpoint, StateMismatch
from ckptkeeper.format import bare
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.format.contents import CONTENTS, decode_contents
from ckptkeeper.run.documents import read_record
from ckptkeeper.run.layout import Record
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, join


class CompletenessCheck:
    """Remembers the steps that have passed, so that each is checked once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._passed: dict[str, float] = {}

    def trust(self, folder: str, saved_at: float) -> None:
        """Skips the check of a step that this process wrote."""
        self._passed[folder] = saved_at

    def forget(self, folders: list[str]) -> None:
        for folder in folders:
            self._passed.pop(folder, None)

    def fault(self, step: Step) -> str | None:
        """Returns what is missing from the step, or None."""
        if self._passed.get(step.folder) == step.saved_at:
            return None
        try:
            record = read_record(self._store, step.folder)
            if record and record.contents_crc32c is not None:
                _check_own_step(bare.as_step_if_bare(self._store, step.folder), step.folder, record)
            else:
                _check_orbax_step(self._store, step.folder, record)
        except DamagedCheckpoint as error:
            return str(error)
        self.trust(step.folder, step.saved_at)
        return None


def _check_own_step(store: Store, folder: str, record: Record) -> None:
    sizes = {file.key: file.size for file in store.walk(folder)}
    for name, expected in _expected_files(store, folder, record):
        key = join(folder, name)
        try:
            # The walk does not follow symbolic links, so ask again before calling it damage.
            if sizes.get(key) != expected and (size := store.size(key)) != expected:
                raise DamagedCheckpoint(f"{store.path(key)} has {size} bytes instead of {expected}.")
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{store.path(key)} is missing.") from None


def _expected_files(store: Store, folder: str, record: Record) -> Iterator[tuple[str, int]]:
    """The path and size of each file, from the step's table of contents."""
    key, data = join(folder, CONTENTS), b""
    with suppress(FileNotFoundError):
        data = store.read(key)
    if crc32c(data) != record.contents_crc32c:
        raise DamagedCheckpoint(f"{store.path(key)} {'has a wrong checksum' if data else 'is missing or empty'}.")
    contents = decode_contents(data, store.path(key))
    for name, (size, _) in contents.files.items():
        if name.partition("/")[0] not in record.dropped_items:
            yield name, size
    for name, item in contents.items.items():
        if name not in record.dropped_items:
            yield from ((join(name, file), size) for file, size in item.chunk_files())


def _check_orbax_step(store: Store, folder: str, record: Record | None) -> None:
    from ckptkeeper.format.foreign.checkpoint import ForeignCheckpoint  # tensorstore is slow to import

    with suppress(StateMismatch):  # it has a type that only Orbax reads, so there is no telling
        ForeignCheckpoint(store, folder, tuple(record.dropped_items) if record else ()).check_lengths()
