"""The third stage of a save: checksumming the captured chunks, and writing them."""

import threading
import time
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ckptkeeper.format import chunks
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.format.contents import Item
from ckptkeeper.memory.processes import own_memory
from ckptkeeper.saving.capture import Captured
from ckptkeeper.saving.cutting import Chunk
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.placement import SMALL_CHUNK
from ckptkeeper.storage import Store, join, useful_threads
from ckptkeeper.threads import map_parallel


class Written(NamedTuple):
    """What one process has written. The files are still to be synced."""

    items: dict[str, Item]
    chunks: list[Chunk]
    linked: list[Chunk]
    bytes_by_place: dict[str, int]
    held_on_device: Mapping[Hashable, int]
    bytes_per_second: float
    peak_memory: int


def write(captured: Captured, store: Store, folder: str, job: Job) -> Written:
    plan, order = captured.plan, captured.order
    size, began = sum(chunk.size for chunk in order), time.monotonic()
    threads = min(plan.budget.threads, useful_threads(store, len(order), size))
    in_flight, peak_memory = threading.Semaphore(threads), own_memory()

    def write_chunk(chunk: Chunk) -> None:
        nonlocal peak_memory
        try:
            file = captured.take(chunk)
            chunk.nonfinite = chunks.scan(chunk.elements(file))
            chunk.checksum = chunks.seal(file)
            with in_flight:
                store.write(join(folder, chunk.key), file.data)
        except BaseException as error:
            job.cancel(error)  # stops the copies too
            raise
        if chunk.size >= SMALL_CHUNK:
            peak_memory = max(peak_memory, own_memory())

    # Writes tend to end together. Spare threads have the next chunks checksummed by then, and need no buffer.
    has_spares = threads > 1 and all(where == "host" for where in captured.places.values())
    map_parallel(write_chunk, order, 2 * threads if has_spares else threads)
    job.check()

    by_place = {"linked": sum(chunk.size - TRAILER for chunk in plan.linked), "device": 0, "host": 0, "direct": 0}
    for chunk, where in captured.places.items():
        by_place[where] += chunk.size - TRAILER
    speed = size / (time.monotonic() - began)
    return Written(plan.items, list(plan.places), plan.linked, by_place, captured.held_on_device, speed, peak_memory)
