"""The two ways to give a new step the file of an earlier one: a hard link, or a copy inside a bucket's service."""

import logging
from collections.abc import Collection, Hashable
from contextlib import suppress

from ckptkeeper.errors import CheckpointError, StorageError
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.storage import Store, join
from ckptkeeper.storage.bucket import BucketStore
from ckptkeeper.threads import map_parallel

log = logging.getLogger("ckptkeeper")


class HardLinks:
    shares_space = True

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def threads(self) -> int:
        return self._store.small_file_threads

    def stamps(self, folder: str, keys: Collection[str]) -> dict[str, Hashable]:
        """For each of the files that exists, something that changes when it is written to."""

        def stamp(key: str) -> float | None:
            with suppress(FileNotFoundError, StorageError):
                return self._store.modified(join(folder, key))
            return None

        found = zip(keys, map_parallel(stamp, list(keys), self.threads), strict=True)
        return {key: modified for key, modified in found if modified is not None}

    def reuse(self, source: str, key: str, size: int, checksum: int, stamp: Hashable) -> bool:
        """Gives `key` the bytes of `source`, if that is as described. Otherwise `key` is left free to be written."""
        if not self._store.link(source, key):
            return False
        with suppress(FileNotFoundError, StorageError):  # under its new name, it cannot be swapped in between
            if _ends_with(self._store, key, size, checksum) and self._store.modified(key) == stamp:
                return True
        self._store.delete(key)
        return False


class Copies:
    shares_space = False
    threads = 64  # the caller waits, and a copy takes none of our bandwidth or memory

    def __init__(self, store: BucketStore) -> None:
        self._store = store
        self._is_failing = False

    def stamps(self, folder: str, keys: Collection[str]) -> dict[str, Hashable]:
        self._is_failing, objects = False, {}
        with suppress(StorageError):
            objects = self._store.objects(folder) if keys else {}
        return {key: objects[join(folder, key)].version for key in keys if join(folder, key) in objects}

    def reuse(self, source: str, key: str, size: int, checksum: int, stamp: Hashable) -> bool:
        if self._is_failing:  # each failure would cost the caller its retries
            return False
        try:
            if self._store.copy_if_unchanged(source, str(stamp), key):
                return True
        except CheckpointError as error:
            if not self._is_failing:
                self._is_failing = True
                log.warning("Unchanged chunks are uploaded again in this save, because a copy failed: %s", error)
        # A copy may have landed although its answer was lost. Any other object there is not ours to delete.
        with suppress(FileNotFoundError):
            return _ends_with(self._store, key, size, checksum)
        return False


def way_to_reuse(store: Store) -> HardLinks | Copies | None:
    if isinstance(store, BucketStore):
        return Copies(store)
    return HardLinks(store) if store.can_link else None


def _ends_with(store: Store, key: str, size: int, checksum: int) -> bool:
    return store.read(key, size - TRAILER, 2 * TRAILER) == checksum.to_bytes(TRAILER, "little")
