"""Linking the chunks that have not changed since they were last saved or resumed. In a bucket, a link is a copy."""

import logging
import math
import random
import secrets
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ckptkeeper.errors import StorageError
from ckptkeeper.format import chunks
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.format.contents import FINITE, Item, Leaf
from ckptkeeper.saving import encoding
from ckptkeeper.saving.cutting import Chunk, sources_on_accelerators
from ckptkeeper.saving.fingerprint import KEY_BYTES, device_batches, fingerprints
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.reuse import way_to_reuse
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import format_size

log = logging.getLogger("ckptkeeper")

_SAVES_FOR_A_FULL_CHECK = 10


class _File(NamedTuple):
    """A chunk's file in the last step."""

    fingerprint: bytes
    size: int
    checksum: int
    nonfinite: int
    stamp: Hashable = None
    is_linked: bool = False
    is_checked: bool = False


class Links:
    """Only files that this process has written or resumed from, and that have not been written to since, are linked."""

    def __init__(self, store: Store) -> None:
        self._store, self._way = store, way_to_reuse(store)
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
        files = []
        for (chunk, leaf), fingerprint in zip(same.items(), fingerprints(list(same), self._key, threads), strict=True):
            checksum = int.from_bytes(leaf.checksum(chunk.position), "little")
            files.append((chunk.key, _File(fingerprint, leaf.stored_size(chunk.position), checksum, FINITE)))
        # They may have come from scratch, unread. In a new order each time, even short jobs check them all in the end.
        random.SystemRandom().shuffle(files)
        self._folder, self._files = folder, self._stamped(folder, dict(files))

    def link(self, own: Sequence[Chunk], folder: str, threads: int, job: Job) -> list[Chunk]:
        """Links what it can into `folder`, and returns those chunks."""
        large = _worth_linking(own, self._store)
        known = {chunk: self._files[key] for chunk in large if (key := chunk.key) in self._files}
        is_linked: dict[Chunk, bool] = {}

        def link_frozen_chunks() -> None:
            """What was linked last time probably will be again. Done now, that costs no training time."""
            frozen = [chunk for chunk, file in known.items() if file.is_linked and chunk.device]
            if self._shares_space:  # a wrong guess would cost a bucket a copy and a deletion
                is_linked.update(self._link_all(frozen, folder, job))
            job.wait_for_steps(sources_on_accelerators(large))

        self._fingerprints = dict(zip(large, fingerprints(large, self._key, threads, link_frozen_chunks), strict=True))
        unchanged = {chunk: file for chunk, file in known.items() if file.fingerprint == self._fingerprints[chunk]}
        wrong = [join(folder, chunk.key) for chunk in is_linked if is_linked[chunk] and chunk not in unchanged]
        map_parallel(self._store.delete, wrong, self._store.small_file_threads)
        is_linked |= self._link_all([chunk for chunk in unchanged if chunk not in is_linked], folder, job)
        linked = [chunk for chunk in unchanged if is_linked[chunk]]
        for chunk in linked:
            file = known[chunk]
            chunk.checksum, chunk.nonfinite, chunk.pieces = file.checksum, file.nonfinite, []
            chunk.stored_size = file.size
        keys = {chunk.key for chunk in linked}
        self._next_files = {key: file._replace(is_linked=True) for key, file in self._files.items() if key in keys}
        return linked

    def written(self, folder: str) -> list[str]:
        """Call once the chunks in `folder` are written. Returns the items whose files other steps may share."""
        new = {
            chunk.key: _File(fingerprint, chunk.stored_size, chunk.checksum, chunk.nonfinite)
            for chunk, fingerprint in self._fingerprints.items()
            if chunk.key not in self._next_files
        }
        if not self._shares_space:  # a copy has a stamp of its own
            self._next_files = self._stamped(folder, self._next_files | new)
            return []
        self._next_files |= self._stamped(folder, new)
        return sorted({chunk.item for chunk in self._fingerprints})

    def committed(self, folder: str) -> None:
        self._folder, self._files, self._fingerprints = folder, self._next_files, {}

    def check_some(self) -> bool:
        """Rereads a share of the linked files, since one bad sector would otherwise take every later step.

        A service checks what it stores and copies, so there each is read once, for a fault in its first upload.

        Returns False if one is damaged. The next save then writes it afresh.
        """
        linked = [key for key, file in self._files.items() if file.is_linked]
        due = [key for key in linked if self._shares_space or not self._files[key].is_checked]
        buffer, is_intact = chunks.ThreadBuffer(), True
        for key in due[: math.ceil(len(linked) / _SAVES_FOR_A_FULL_CHECK)]:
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
                    "%s %s, so every step that shares it, or has a copy, is damaged. The next save writes it afresh.",
                    self._store.path(path),
                    fault,
                )
            else:
                self._files[key] = file._replace(is_checked=True)
        return is_intact

    @property
    def _shares_space(self) -> bool:
        return bool(self._way and self._way.shares_space)

    def _stamped(self, folder: str, files: dict[str, _File]) -> dict[str, _File]:
        stamps = self._way.stamps(folder, files) if self._way else {}
        return {key: file._replace(stamp=stamps[key]) for key, file in files.items() if key in stamps}

    def _link_all(self, unchanged: list[Chunk], folder: str, job: Job) -> dict[Chunk, bool]:
        def link(chunk: Chunk) -> bool:
            assert self._way
            job.check()
            key, file = chunk.key, self._files[chunk.key]
            return self._way.reuse(join(self._folder, key), join(folder, key), file.size, file.checksum, file.stamp)

        return dict(zip(unchanged, map_parallel(link, unchanged, self._way.threads if self._way else 0), strict=True))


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
                "%s of the %s saved to %s had not changed. With link_unchanged=True, the steps would %s.",
                format_size(unchanged),
                format_size(total),
                self._store.url,
                "share it on disk" if self._store.can_link else "copy it inside the service",
            )


def _worth_linking(own: Sequence[Chunk], store: Store) -> list[Chunk]:
    return [chunk for chunk in own if chunk.leaf.data_bytes >= encoding.WORTH_LINKING] if way_to_reuse(store) else []


def _is_stored_alike(restored: Leaf, stored: Leaf) -> bool:
    """Whether saving the restored array would give the stored files. A step does not say which chunks are finite."""
    is_finite = not (stored.has_nan or stored.has_inf)
    layouts = [(leaf.dtype, leaf.shape, leaf.chunk_shape, leaf.compressed, leaf.packed) for leaf in (restored, stored)]
    return is_finite and layouts[0] == layouts[1]
