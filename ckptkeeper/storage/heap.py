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
        self._borrowers = self._borrowed = 0
        self._copies: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()

    @contextmanager
    def borrowed(self, size: int) -> Iterator[None]:
        """Freed memory goes back to the kernel when the last of a burst of requests ends."""
        with self._lock:
            self._borrowers, self._borrowed = self._borrowers + 1, self._borrowed + size
        try:
            yield
        finally:
            with self._lock:
                self._borrowers -= 1
                if not self._borrowers and self._borrowed >= _WORTH_TRIMMING:
                    self._borrowed = 0
                    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)

    def copying(self, size: int, copy: Callable[[], T]) -> T:
        """Runs every large `copy` on one thread, and so in one arena. They hold the GIL, so nothing is lost."""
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
            _settle(*self._copies.get())


def _settle(copy: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(copy())
    except BaseException as error:
        result.set_exception(error)
