"""Hard-linking the arrays that have not changed since this process last saved them."""

import secrets
from contextlib import suppress
from typing import NamedTuple

from ckptkeeper.errors import StorageError
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.saving.cutting import Chunk, sources_on_accelerators
from ckptkeeper.saving.fingerprint import KEY_BYTES, device_batches, fingerprints
from ckptkeeper.saving.job import Job
from ckptkeeper.storage import Store, join
from ckptkeeper.units import KiB

MOST_SAVES = 10
"""A file serves this many steps at most, so that one bad sector cannot take a whole run."""

_WORTH_LINKING = 64 * KiB


class _File(NamedTuple):
    checksum: int
    nonfinite: int
    modified: float


class _Written(NamedTuple):
    """This process's chunks of one array."""

    identity: str
    """Names these files in the records of all the steps that share them."""
    fingerprints: list[bytes]
    saves: int
    files: list[_File]


class Links:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._key = secrets.token_bytes(KEY_BYTES)
        self._folder = ""
        self._last: dict[str, _Written] = {}
        self._next: list[tuple[list[Chunk], _Written]] = []

    def warm_up(self, own: list[Chunk]) -> None:
        """Starts compiling, in the background, the programs that fingerprint such chunks."""
        for batch, _ in device_batches(self._worth_linking(own), self._key):
            batch.prepare()

    def link(self, own: list[Chunk], folder: str, threads: int, job: Job) -> list[Chunk]:
        """Links what it can into `folder`, and returns those chunks."""
        large = self._worth_linking(own)
        arrays: dict[int, list[Chunk]] = {}
        for chunk in large:
            arrays.setdefault(chunk.array, []).append(chunk)
        candidates = {index: self._last.get(group[0].key) for index, group in arrays.items()}
        reusable = {index: last for index, last in candidates.items() if last and last.saves < MOST_SAVES}
        is_linked: dict[int, bool] = {}

        def link_frozen_arrays() -> None:
            """What was linked last time probably will be again. Done now, it costs no training time."""
            for index, last in reusable.items():
                if last.saves > 1 and arrays[index][0].device:
                    is_linked[index] = self._link_all(arrays[index], last, folder)
            job.wait_for_steps(sources_on_accelerators(large))

        found = dict(zip(large, fingerprints(large, self._key, threads, link_frozen_arrays), strict=True))
        self._next, linked = [], []
        for index, group in arrays.items():
            now, last = _Written(secrets.token_hex(8), [found[chunk] for chunk in group], 1, []), reusable.get(index)
            if not last or last.fingerprints != now.fingerprints:
                if is_linked.get(index):
                    self._unlink_all(group, folder)
            elif is_linked[index] if index in is_linked else self._link_all(group, last, folder):
                for chunk, file in zip(group, last.files, strict=True):
                    chunk.checksum, chunk.nonfinite, chunk.pieces = file.checksum, file.nonfinite, []
                now = last._replace(saves=last.saves + 1)
                linked += group
            self._next.append((group, now))
        return linked

    def shared(self, folder: str) -> list[tuple[int, str, int]]:
        """Once the chunks in `folder` are written: each linkable array's index, identity and bytes."""
        for group, written in self._next:
            if not written.files:
                stamps = (self._store.modified(join(folder, chunk.key)) for chunk in group)
                written.files.extend(_File(c.checksum, c.nonfinite, at) for c, at in zip(group, stamps, strict=True))
        return [(group[0].array, written.identity, sum(c.size for c in group)) for group, written in self._next]

    def committed(self, folder: str) -> None:
        self._folder, self._last = folder, {group[0].key: written for group, written in self._next}
        self._next = []

    def _worth_linking(self, own: list[Chunk]) -> list[Chunk]:
        return [chunk for chunk in own if chunk.size >= _WORTH_LINKING] if self._store.can_link else []

    def _link_all(self, group: list[Chunk], last: _Written, folder: str) -> bool:
        is_linked = len(group) == len(last.files) and all(
            self._link_one(chunk, file, join(folder, chunk.key)) for chunk, file in zip(group, last.files, strict=True)
        )
        if not is_linked:
            self._unlink_all(group, folder)
        return is_linked

    def _unlink_all(self, group: list[Chunk], folder: str) -> None:
        for chunk in group:
            self._store.delete(join(folder, chunk.key))

    def _link_one(self, chunk: Chunk, file: _File, key: str) -> bool:
        """The file is checked under its new name, so that it cannot be swapped in between."""
        with suppress(FileNotFoundError, StorageError):
            return (
                self._store.link(join(self._folder, chunk.key), key)
                and self._store.modified(key) == file.modified
                and self._store.read(key, chunk.size - TRAILER, 8) == file.checksum.to_bytes(4, "little")
            )
        return False
