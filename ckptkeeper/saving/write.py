"""The third stage of a save: compressing and checksumming the captured chunks, and writing them."""

import itertools
import threading
import time
from collections.abc import Hashable, Mapping
from typing import NamedTuple, get_args

import numpy as np

from ckptkeeper.format import blosc, chunks
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.format.contents import FRAME_HEADER, Item, pack_name
from ckptkeeper.memory.processes import own_memory
from ckptkeeper.saving.capture import Captured
from ckptkeeper.saving.compressing import Compressor, Haste, Speeds
from ckptkeeper.saving.cutting import Chunk
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.placement import SMALL_CHUNK, Place
from ckptkeeper.storage import Store, join, useful_threads
from ckptkeeper.storage.scratch import Filling, copy_name
from ckptkeeper.threads import map_parallel


class Written(NamedTuple):
    """What one process has written. The files are still to be synced."""

    items: dict[str, Item]
    chunks: list[Chunk]
    linked: list[Chunk]
    keys: list[str]
    """The files of `chunks`."""
    bytes_by_place: dict[str, int]
    held_on_device: Mapping[Hashable, int]
    bytes_per_second: float
    """How fast the next save can count on chunks being taken, however well they compress."""
    avoidable_seconds: float
    """How much sooner an urgent save would have been done."""
    peak_memory: int
    spool_seconds: float
    """How long the copying to scratch took."""


def write(
    captured: Captured, store: Store, folder: str, job: Job, process: int, speeds: Speeds, scratch: Filling | None
) -> Written:
    plan, files = captured.plan, _files(captured, process)
    size, began = sum(chunk.size for chunk in captured.order), time.monotonic()
    threads = min(plan.budget.threads, useful_threads(store, len(files), size))
    writer = _FileWriter(captured, store, folder, job, threads, speeds, scratch)
    # Writes tend to end together. Spare threads have the next chunks ready by then, and need no buffer.
    has_spares = threads > 1 and all(where == "host" for where in captured.places.values())
    map_parallel(lambda key: writer.write(key, files[key]), list(files), 2 * threads if has_spares else threads)
    job.check()

    by_place = {"linked": sum(chunk.leaf.data_bytes for chunk in plan.linked)} | dict.fromkeys(get_args(Place), 0)
    for chunk, where in captured.places.items():
        by_place[where] += chunk.leaf.data_bytes
    seconds = time.monotonic() - began
    plain_seconds = size / (speeds.storage.value or 1)
    return Written(
        items=plan.items,
        chunks=list(plan.places),
        linked=plan.linked,
        keys=list(files),
        bytes_by_place=by_place,
        held_on_device=captured.held_on_device,
        bytes_per_second=size / max(seconds, plain_seconds),
        avoidable_seconds=max(0, seconds - plain_seconds) if writer.took_its_time else 0,
        peak_memory=writer.peak_memory,
        spool_seconds=captured.spool_seconds,
    )


def _files(captured: Captured, process: int) -> dict[str, list[Chunk]]:
    """Returns the chunks of each file, in writing order. A pack's chunks are from one place, and fill a workspace."""
    files: dict[str, list[Chunk]] = {}
    open_packs: dict[tuple[str, str], tuple[int, list[Chunk], int]] = {}
    numbers = itertools.count()
    for chunk in captured.order:
        if not chunk.leaf.packed:
            files[chunk.key] = [chunk]
            continue
        kind = (chunk.item, captured.places[chunk])
        number, packed, room = open_packs.get(kind, (0, [], 0))
        if chunk.size > room:
            number, packed, room = next(numbers), [], captured.plan.budget.chunk_bytes
            files[join(chunk.item, pack_name(process, number))] = packed
        chunk.pack = number
        packed.append(chunk)
        open_packs[kind] = number, packed, room - chunk.size
    return files


class _FileWriter:
    """Writes files of chunks, from any number of threads."""

    def __init__(
        self,
        captured: Captured,
        store: Store,
        folder: str,
        job: Job,
        threads: int,
        speeds: Speeds,
        scratch: Filling | None,
    ) -> None:
        self._captured, self._store, self._folder, self._job, self._speeds = captured, store, folder, job, speeds
        self._budget = budget = captured.plan.budget
        self._compressor = Compressor(budget.encoding.compression, budget.workspaces, speeds)
        self._in_flight, self._scratch = threading.Semaphore(threads), scratch
        self.peak_memory = own_memory()
        self.took_its_time = False
        """Whether any chunk was compressed that an urgent save might have stored as it is."""

    def write(self, key: str, own: list[Chunk]) -> None:
        try:
            if own[0].leaf.packed:
                with self._compressor.workspace(sum(chunk.size for chunk in own)) as pack:
                    self._write(key, self._fill_pack(pack, own))
            else:
                self._write(key, self._own_file(*own), own[0].checksum)
        except BaseException as error:
            self._job.cancel(error)  # stops the copies too
            raise
        if self._job.progress:
            self._job.progress(sum(chunk.leaf.data_bytes for chunk in own))

    def _own_file(self, chunk: Chunk) -> np.ndarray:
        file = self._take(chunk)
        if chunk.leaf.compressed:
            with self._compressor.workspace(chunk.size) as out:
                if self._compress(chunk, file, out):  # moved back, so that the write holds no workspace
                    file[: chunk.stored_size] = out[: chunk.stored_size]
        return file[: chunk.stored_size]

    def _fill_pack(self, pack: np.ndarray, own: list[Chunk]) -> np.ndarray:
        end = 0
        for chunk in own:
            file = self._take(chunk)
            if not (chunk.leaf.compressed and self._compress(chunk, file, pack[end:])):
                pack[end : end + chunk.size] = file
            chunk.offset, end = end, end + chunk.stored_size
        return pack[:end]

    def _take(self, chunk: Chunk) -> np.ndarray:
        """Returns the chunk's file as it is stored without compression."""
        file = self._captured.take(chunk)
        chunk.nonfinite = chunks.scan(chunk.elements(file))
        if chunk.leaf.compressed:
            file.data[:FRAME_HEADER] = blosc.stored_header(chunk.leaf.data_bytes)
        chunk.checksum = chunk.plain_checksum = chunks.seal(file)
        chunk.stored_size = chunk.size
        return file

    def _compress(self, chunk: Chunk, file: np.ndarray, out: np.ndarray) -> bool:
        """Puts the chunk's compressed file at the start of `out`, unless it is better stored as it is."""
        self._job.check()
        haste = self._haste(chunk)
        self.took_its_time |= haste is not Haste.URGENT and self._budget.encoding.compression == "auto"
        size = self._compressor.compress(file[FRAME_HEADER:-TRAILER], chunk.leaf.itemsize, haste, out)
        if size:
            chunk.stored_size = size + TRAILER
            chunk.checksum = chunks.seal(out[: chunk.stored_size])
        return bool(size)

    def _haste(self, chunk: Chunk) -> Haste:
        is_direct = self._captured.places[chunk] == "direct"
        if self._job.is_urgent or self._captured.device_needs_writer or (is_direct and self._budget.stalls_training):
            return Haste.URGENT
        return Haste.AWAITED if is_direct or self._job.caller_is_waiting else Haste.BACKGROUND

    def _write(self, key: str, file: np.ndarray, checksum: int = 0) -> None:
        with self._in_flight, self._speeds.writing(len(file)):
            self._store.write(join(self._folder, key), file.data)
        if self._scratch and not self._job.is_preempted():
            self._scratch.add(copy_name(key, len(file), checksum), file.data)
        if len(file) >= SMALL_CHUNK or self.took_its_time:
            self.peak_memory = max(self.peak_memory, own_memory())
