"""Getting one save's chunks from the caller's arrays to storage."""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from ckptkeeper.engine import devices
from ckptkeeper.engine.cutting import Chunk
from ckptkeeper.engine.placement import Place, footprint, place
from ckptkeeper.format import chunks, grid
from ckptkeeper.memory.processes import own_memory
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import CORES, map_parallel
from ckptkeeper.units import MiB

_WORTH_A_THREAD = MiB


class Transfer:
    """`write` runs in the background while the caller runs `capture`, so the disk is busy during the copies."""

    def __init__(
        self, store: Store, folder: str, own: list[Chunk], threads: int, rooms: Mapping[Hashable, int], host_room: int
    ) -> None:
        self._store, self._folder, self._threads = store, folder, threads
        self._places: dict[Chunk, Place] = {}
        self._staging: dict[Chunk, np.ndarray] = {}
        self._host_room = host_room
        self._assign(own, rooms)
        urgency = ("direct", "host", "device").index
        self._order = sorted(own, key=lambda chunk: (urgency(self._places[chunk]), chunk.size < _WORTH_A_THREAD))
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
            totals[where] += chunk.size - chunks.TRAILER
        return totals

    def capture(self, wait: bool = True) -> None:
        """Takes the copies. With `wait`, returns once no chunk depends on the caller's arrays, or `write` fails."""
        try:
            self._copy_on_devices()
            # Copying small chunks is all Python, where a second thread only fights for the GIL.
            large = sum(chunk.size >= _WORTH_A_THREAD for chunk in self._staging)
            map_parallel(self._stage, list(self._staging), max(1, min(CORES, self._threads, large)))
            self._release(list(self._staging))
            with self._changed:
                self._changed.wait_for(lambda: not wait or not self._uncaptured or self._failure)
        except BaseException as error:
            self.fail(error)
            raise

    def write(self) -> None:
        """Returns once every chunk is written. They are still to be synced."""
        order = self._order
        try:
            map_parallel(self._write, order, self._threads)
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self._staging, self._buffer = {}, chunks.ThreadBuffer()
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
        try:  # one mapping for all, so that it gets huge pages and goes back to the kernel in one piece
            memory = chunks.allocate(sum(footprint(chunk.size) for chunk in staged))
        except OSError:
            self._places |= dict.fromkeys(staged, "direct")
            return
        self._host_room -= len(memory)
        files = {}
        for chunk in sorted(staged, key=lambda chunk: -chunk.size):  # the page-aligned ones first
            files[chunk], memory = memory[: chunk.size], memory[footprint(chunk.size) :]
        self._staging |= {chunk: files[chunk] for chunk in staged}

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
            chunk.pieces = [piece._replace(source=copy, area=grid.whole(copy.shape)) for piece, copy in pieces]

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

    def _write(self, chunk: Chunk) -> None:
        with self._changed:
            self._changed.wait_for(lambda: chunk not in self._uncopied or self._failure)
        if self._failure:
            raise self._failure
        try:
            self._write_file(chunk)
        except BaseException as error:
            self.fail(error)  # wakes the writers that wait for copies
            raise

    def _write_file(self, chunk: Chunk) -> None:
        if (file := self._staging.get(chunk)) is None:
            file = self._buffer.take(chunk.size)
            chunk.fill(file)
            self._release([chunk])
        chunk.has_nan = chunks.has_nan(chunk.elements(file))
        chunk.checksum = chunks.seal(file)
        self._store.write(join(self._folder, chunk.key), file.data)
        if chunk.size >= MiB:
            self.peak_memory = max(self.peak_memory, own_memory())
