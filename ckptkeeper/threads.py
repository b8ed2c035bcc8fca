"""Running work on threads. Unlike an executor, this still works while the interpreter exits."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_parallel(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Returns `work` of each item. They start in order. After an error no more start, and it is raised at the end.

    The work runs outside the caller's thread, and so outside any JAX mesh or trace that is active there. With no
    `threads`, it runs on the caller's.
    """
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    pending = enumerate(items)

    def drain() -> None:
        try:
            for index, item in pending:
                if errors:
                    return
                results[index] = work(item)
        except BaseException as error:
            errors.append(error)

    workers = [worker for _ in range(min(threads, len(items))) if (worker := try_start(drain))]
    if not workers:
        drain()
    try:
        for worker in workers:
            worker.join()
    except BaseException as interruption:  # a signal handler raised in the caller's thread
        errors.insert(0, interruption)
        for worker in workers:
            worker.join()
    if errors:
        raise errors[0]
    return results


def batches(items: Iterable[T], weight: Callable[[T], float], full: float) -> Iterator[list[T]]:
    """Groups the items, in order. A batch ends with the one that brings its weight to `full`."""
    batch: list[T] = []
    total = 0.0
    for item in items:
        batch.append(item)
        total += weight(item)
        if total >= full:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


class Task:
    """A running thread. Before Python 3.13, `Thread.join` takes a thread for ended once a signal interrupts it."""

    def __init__(self, work: Callable[[], object], daemon: bool) -> None:
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=([work],), name="ckptkeeper", daemon=daemon).start()

    def join(self) -> None:
        self._ended.wait()

    def _run(self, work: list[Callable[[], object]]) -> None:
        try:
            work.pop()()  # so that nothing the work refers to outlives `join`
        finally:
            self._ended.set()


@contextmanager
def waiting_in(threads: set[int]) -> Iterator[None]:
    """Keeps this thread's id in `threads` during the block."""
    try:
        threads.add(threading.get_ident())
        yield
    finally:
        threads.discard(threading.get_ident())


def try_start(work: Callable[[], object], *, daemon: bool = False) -> Task | None:
    """Starts a thread. Returns None if none can be had: at a limit, or at exit from Python 3.12 on."""
    with suppress(RuntimeError):
        return Task(work, daemon)
    return None
