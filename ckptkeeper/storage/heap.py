"""Keeping tensorstore's copies of chunks from piling up in `malloc`'s arenas.

glibc gives each thread an arena, and leaves up to two freed chunks in each for good. With copies made on every
writer thread, four saves of 512 MiB under a budget of 256 MiB left 159 MiB behind, and each peaked higher.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

from ckptkeeper.threads import try_start
from ckptkeeper.units import MiB

T = TypeVar("T")

_WORTH_HANDING_OVER = MiB // 4
_WORTH_TRIMMING = 32 * MiB


class Heap:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests = self._untrimmed = 0
        self._copies: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()

    @contextmanager
    def trimmed_after(self, size: int) -> Iterator[None]:
        """Wraps a request of `size` bytes. When the last of a burst ends, freed memory goes back to the kernel."""
        with self._lock:
            self._requests += 1
            self._untrimmed += size
        try:
            yield
        finally:
            with self._lock:
                self._requests -= 1
                if not self._requests and self._untrimmed >= _WORTH_TRIMMING:
                    self._untrimmed = 0
                    libc = ctypes.CDLL(None)
                    if hasattr(libc, "malloc_trim"):  # only glibc has it
                        libc.malloc_trim(0)

    def run_copy(self, size: int, copy: Callable[[], T]) -> T:
        """Runs every large `copy` on one thread, and so in one arena. Copies hold the GIL, so this costs no speed."""
        with self._lock:
            hand_over = size >= _WORTH_HANDING_OVER and self._has_thread
        if not hand_over:
            return copy()
        result: Future[T] = Future()
        self._copies.put((copy, result))
        return result.result()

    @functools.cached_property
    def _has_thread(self) -> bool:
        return try_start(self._serve, daemon=True) is not None

    def _serve(self) -> None:
        while True:
            _run(*self._copies.get())


def _run(copy: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(copy())
    except BaseException as error:
        result.set_exception(error)
