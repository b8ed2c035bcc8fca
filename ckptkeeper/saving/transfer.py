"""Getting one save's chunks from the caller's arrays to storage."""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from ckptkeeper.arrays import devices
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.memory.processes import own_memory
from ckptkeeper.saving.cutting import Chunk, Piece
from ckptkeeper.saving.placement import Place, footprint, place
from ckptkeeper.storage import Store, join, useful_threads
from ckptkeeper.threads import CORES, batches, map_parallel
from ckptkeeper.units import MiB

_WORTH_A_THREAD = MiB
_MAPPING = 256 * MiB  # copies go back to the kernel in such parts, as the save goes on


class Transfer:
    """`write` runs in the background while the caller runs `capture`, so the disk is busy during the copies."""

    def __init__(
        self, store: Store, folder: str, own: list[Chunk], threads: int, rooms: Mapping[Hashable, int], host_room: int
    ) -> None:
        self._store, self._folder = store, folder
        self._threads = min(threads, useful_threads(store, len(own), sum(chunk.size for chunk in own)))
        self._in_flight = threading.Semaphore(self._threads)
        self._places: dict[Chunk, Place] = {}
        self._staging: dict[Chunk, np.ndarray] = {}
        self._written: list[np.ndarray | None] = []
        self._host_room = host_room - host_room // _MAPPING * chunks.HUGE_PAGE
        own = sorted(own, key=lambda chunk: chunk.size < _WORTH_A_THREAD)  # copied, written and freed in this order
        self._assign(own, rooms)
        urgency = ("direct", "host", "device").index
        self._order = sorted(own, key=lambda chunk: urgency(self._places[chunk]))
        self._buffer = chunks.ThreadBuffer()
        self._changed = threading.Condition()
        self._uncaptured = set(own)
        self._uncopied = {chunk for chunk, where in self._places.items() if where != "direct"}
        self._failure: BaseException | None = None
        self.held_on_device: Counter[Hashable] = Counter()
        self.peak_memory = own_memory()

    def bytes_by_place(self) -> dict[str, int]:
        totals = dict.fromkeys(("device", "host", "direct"), 0)
        for chunk, where in self._places.items():
            totals[where] += chunk.size - TRAILER
        return totals

    def capture(self, wait: bool = True) -> None:
        """Takes the copies. With `wait`, returns once no chunk depends on the caller's arrays, or `write` fails."""
        try:
            self._copy_on_devices()
            staged = list(self._staging)
            # Small chunks are all Python, and a thread only costs time, unless JAX must run outside the caller's mesh.
            needs_jax = any(piece.device for chunk in staged for piece in chunk.pieces)
            large = sum(chunk.size >= _WORTH_A_THREAD for chunk in staged)
            map_parallel(self._stage, staged, max(needs_jax, min(CORES, self._threads, large)))
            self._release(staged)
            with self._changed:
                self._changed.wait_for(lambda: not wait or not self._uncaptured or self._failure)
        except BaseException as error:
            self.fail(error)
            raise

    def write(self) -> None:
        """Returns once every chunk is written. They are still to be synced."""
        order = self._order
        try:
            for first in order[:1]:
                self._await_copy(first)  # starting the threads sooner would only slow the caller
            # Writes tend to end together. Spare threads have the next chunks checked by then, and need no buffer.
            has_spares = self._threads > 1 and all(where == "host" for where in self._places.values())
            map_parallel(self._write, order, self._threads * (1 + has_spares))
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self._staging, self._written, self._buffer = {}, [], chunks.ThreadBuffer()
            for chunk in order:
                chunk.pieces = []

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def _assign(self, group: list[Chunk], rooms: Mapping[Hashable, int]) -> None:
        places = place([(chunk.size, chunk.device if rooms else None) for chunk in group], rooms, self._host_room)
        self._places |= zip(group, places, strict=True)
        staged = [chunk for chunk in group if self._places[chunk] == "host"]
        for batch in batches(staged, lambda chunk: chunk.size, _MAPPING):
            size = sum(footprint(chunk.size) for chunk in batch)
            try:  # the kernel aligns a mapping to huge pages only if it is a whole number of them
                memory = chunks.allocate(size + (-size % chunks.HUGE_PAGE if size >= _MAPPING else 0))
            except OSError:
                self._places |= dict.fromkeys(batch, "direct")
                continue
            self._host_room -= size
            files, start = {}, 0
            for chunk in sorted(batch, key=lambda chunk: -chunk.size):  # the page-aligned ones first
                files[chunk] = memory[start : start + chunk.size]
                start += footprint(chunk.size)
            self._staging |= {chunk: files[chunk] for chunk in batch}

    def _copy_on_devices(self) -> None:
        """Cut now, because a cut that is launched later can queue behind train steps."""
        copied = [chunk for chunk, where in self._places.items() if where == "device"]
        by_shape: dict[Hashable, list[Chunk]] = {}
        for chunk in copied:
            by_shape.setdefault((chunk.leaf.shape, chunk.leaf.dtype, chunk.device), []).append(chunk)
        map_parallel(self._copy_group, list(by_shape.values()), min(CORES, 16))  # each shape compiles its own cut
        with self._changed:  # all at once: a writer that started early would compete with the cuts for the GIL
            self._uncopied.difference_update(chunk for chunk in copied if self._places[chunk] == "direct")
            self._release([chunk for chunk in copied if self._places[chunk] == "device"])

    def _copy_group(self, group: list[Chunk]) -> None:
        try:
            cuts = jax.block_until_ready([[devices.cut(p.source, p.area) for p in chunk.pieces] for chunk in group])
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            with self._changed:
                self._assign(group, {})
            return
        with self._changed:
            self.held_on_device[group[0].device] += sum(chunk.size for chunk in group)
        for chunk, copies in zip(group, cuts, strict=True):
            pieces = zip(chunk.pieces, copies, strict=True)
            chunk.pieces = [Piece(copy, grid.whole(copy.shape), piece.place) for piece, copy in pieces]

    def _stage(self, chunk: Chunk) -> None:
        if (file := self._staging.get(chunk)) is not None and not self._failure:
            chunk.fill(file)
            if chunk.size >= _WORTH_A_THREAD:  # the writers would slow the copying of small ones, so those wait
                self._release([chunk])

    def _release(self, captured: list[Chunk]) -> None:
        with self._changed:
            self._uncaptured.difference_update(captured)
            self._uncopied.difference_update(captured)
            self._changed.notify_all()

    def _await_copy(self, chunk: Chunk) -> None:
        with self._changed:
            self._changed.wait_for(lambda: chunk not in self._uncopied or self._failure)
        if self._failure:
            raise self._failure

    def _write(self, chunk: Chunk) -> None:
        self._await_copy(chunk)
        try:
            self._write_file(chunk)
        except BaseException as error:
            self.fail(error)  # wakes the writers that wait for copies
            raise
        self._written.append(self._staging.pop(chunk, None))
        if not self._uncopied:  # unmapping stops the page faults of the copies, which the caller is waiting for
            self._written = []

    def _write_file(self, chunk: Chunk) -> None:
        if (file := self._staging.get(chunk)) is None:
            file = self._buffer.take(chunk.size)
            chunk.fill(file)
            self._release([chunk])
        chunk.nonfinite = chunks.scan(chunk.elements(file))
        chunk.checksum = chunks.seal(file)
        with self._in_flight:
            self._store.write(join(self._folder, chunk.key), file.data)
        if chunk.size >= MiB:
            self.peak_memory = max(self.peak_memory, own_memory())
