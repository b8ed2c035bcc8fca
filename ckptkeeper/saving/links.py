"""Hard-linking the chunks that have not changed since they were last saved or resumed."""

import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptkeeper.errors import StorageError
from ckptkeeper.format import chunks
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.format.contents import FINITE, Item, Leaf
from ckptkeeper.saving import encoding
from ckptkeeper.saving.cutting import Chunk, sources_on_accelerators
from ckptkeeper.saving.fingerprint import KEY_BYTES, device_batches, fingerprints
from ckptkeeper.saving.job import Job
from ckptkeeper.storage import Store, join
from ckptkeeper.units import format_size

log = logging.getLogger("ckptkeeper")

_SAVES_FOR_A_FULL_CHECK = 10


class _File(NamedTuple):
    """A chunk's file in the last step."""

    fingerprint: bytes
    size: int
    checksum: int
    nonfinite: int
    modified: float
    is_shared: bool = False


class Links:
    """Only files that this process has written, or has read and checked, are linked."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._key = secrets.token_bytes(KEY_BYTES)
        self._folder = ""
        self._files: dict[str, _File] = {}  # by key in the step; those that were checked longest ago come first
        self._fingerprints: dict[Chunk, bytes] = {}  # of the save in flight, like the next
        self._next_files: dict[str, _File] = {}

    def warm_up(self, own: Sequence[Chunk]) -> None:
        """Starts compiling, in the background, the programs that fingerprint such chunks."""
        for batch, _ in device_batches(_worth_linking(own, self._store), self._key):
            batch.prepare()

    def resumed(self, own: Sequence[Chunk], stored: Mapping[str, Item], folder: str, threads: int) -> None:
        """Takes a step that has just been restored as the one to link from. `own` is cut from the restored state."""
        leaves = {(name, leaf.path): leaf for name, item in stored.items() for leaf in item.leaves}
        pairs = ((chunk, leaves.get((chunk.item, chunk.leaf.path))) for chunk in _worth_linking(own, self._store))
        same = {chunk: leaf for chunk, leaf in pairs if leaf and _is_stored_alike(chunk.leaf, leaf)}
        self._folder, self._files = folder, {}
        for (chunk, leaf), fingerprint in zip(same.items(), fingerprints(list(same), self._key, threads), strict=True):
            checksum = int.from_bytes(leaf.checksum(chunk.position), "little")
            key = join(folder, chunk.key)
            with suppress(FileNotFoundError, StorageError):
                size, modified = leaf.stored_size(chunk.position), self._store.modified(key)
                self._files[chunk.key] = _File(fingerprint, size, checksum, FINITE, modified)

    def link(self, own: Sequence[Chunk], folder: str, threads: int, job: Job) -> list[Chunk]:
        """Links what it can into `folder`, and returns those chunks."""
        large = _worth_linking(own, self._store)
        known = {chunk: self._files[key] for chunk in large if (key := chunk.key) in self._files}
        tried_early: dict[Chunk, bool] = {}

        def link_frozen_chunks() -> None:
            """What was linked last time probably will be again. Done now, that costs no training time."""
            for chunk, file in known.items():
                if file.is_shared and chunk.device:
                    tried_early[chunk] = self._link_one(chunk.key, file, folder)
            job.wait_for_steps(sources_on_accelerators(large))

        self._fingerprints = dict(zip(large, fingerprints(large, self._key, threads, link_frozen_chunks), strict=True))
        linked = []
        for chunk, file in known.items():
            if file.fingerprint != self._fingerprints[chunk]:
                if tried_early.get(chunk):
                    self._store.delete(join(folder, chunk.key))
            elif tried_early[chunk] if chunk in tried_early else self._link_one(chunk.key, file, folder):
                chunk.checksum, chunk.nonfinite, chunk.pieces = file.checksum, file.nonfinite, []
                chunk.stored_size = file.size
                linked.append(chunk)
        keys = {chunk.key for chunk in linked}
        self._next_files = {key: file._replace(is_shared=True) for key, file in self._files.items() if key in keys}
        return linked

    def written(self, folder: str) -> list[str]:
        """Call once the chunks in `folder` are written. Returns the items whose files other steps may share."""
        for chunk, fingerprint in self._fingerprints.items():
            if chunk.key not in self._next_files:
                modified = self._store.modified(join(folder, chunk.key))
                file = _File(fingerprint, chunk.stored_size, chunk.checksum, chunk.nonfinite, modified)
                self._next_files[chunk.key] = file
        return sorted({chunk.item for chunk in self._fingerprints})

    def committed(self, folder: str) -> None:
        self._folder, self._files, self._fingerprints = folder, self._next_files, {}

    def check_some(self) -> bool:
        """Rereads a share of the shared files, since one bad sector would otherwise take every later step.

        Returns False if one is damaged. The next save then writes it afresh.
        """
        shared = [key for key, file in self._files.items() if file.is_shared]
        buffer, is_intact = chunks.ThreadBuffer(), True
        for key in shared[: math.ceil(len(shared) / _SAVES_FOR_A_FULL_CHECK)]:
            file, path = self._files.pop(key), join(self._folder, key)
            memory = buffer.take(chunks.room_to_read(file.size))
            try:
                data = memory[: self._store.read_into(path, memory.data)]
                fault = chunks.fault(data, file.size, file.checksum.to_bytes(TRAILER, "little"))
            except (FileNotFoundError, StorageError) as error:
                fault = f"cannot be read ({error})"
            if fault:
                is_intact = False
                log.error(
                    "%s %s, so every step that shares it is damaged. The next save writes it afresh.",
                    self._store.path(path),
                    fault,
                )
            else:
                self._files[key] = file
        return is_intact

    def _link_one(self, key: str, file: _File, folder: str) -> bool:
        """The file is checked under its new name, so that it cannot be swapped in between."""
        link = join(folder, key)
        if not self._store.link(join(self._folder, key), link):
            return False
        with suppress(FileNotFoundError, StorageError):
            trailer = self._store.read(link, file.size - TRAILER, 2 * TRAILER)
            if trailer == file.checksum.to_bytes(TRAILER, "little") and self._store.modified(link) == file.modified:
                return True
        self._store.delete(link)
        return False


class LinkAdvice:
    """Says once when `link_unchanged` would save a quarter of a step or more. Equal checksums tell."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._checksums: dict[tuple[int, int], int] | None = {}

    def compare(self, written: Sequence[Chunk]) -> None:
        if self._checksums is None:
            return
        previous, large = self._checksums, _worth_linking(written, self._store)
        self._checksums = {(chunk.array, chunk.position): chunk.plain_checksum for chunk in large}
        unchanged = sum(x.stored_size for x in large if previous.get((x.array, x.position)) == x.plain_checksum)
        total = sum(chunk.stored_size for chunk in written)
        if unchanged and 4 * unchanged >= total:
            self._checksums = None
            log.warning(
                "%s of the %s saved to %s had not changed. With link_unchanged=True, the steps would share it on disk.",
                format_size(unchanged),
                format_size(total),
                self._store.url,
            )


def _worth_linking(own: Sequence[Chunk], store: Store) -> list[Chunk]:
    return [chunk for chunk in own if chunk.leaf.data_bytes >= encoding.WORTH_LINKING] if store.can_link else []


def _is_stored_alike(restored: Leaf, stored: Leaf) -> bool:
    """Whether saving the restored array would give the stored files. A step does not say which chunks are finite."""
    is_finite = not (stored.has_nan or stored.has_inf)
    layouts = [(leaf.dtype, leaf.shape, leaf.chunk_shape, leaf.compressed, leaf.packed) for leaf in (restored, stored)]
    return is_finite and layouts[0] == layouts[1]
