"""Slow storage, on a fast disk. It slows ckptkeeper's writes and the raw ones, but cannot reach Orbax's."""

import threading
import time
from collections.abc import Callable

import methods

from ckptkeeper.storage import uncached


def limit_writes(bytes_per_second: float) -> None:
    """From now on, this process's writes queue for one channel of this speed."""
    lock, free_at = threading.Lock(), 0.0

    def limited(write: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            nonlocal free_at
            with lock:
                free_at = ends_at = max(free_at, time.perf_counter()) + len(arguments[-1]) / bytes_per_second
            write(*arguments)
            time.sleep(max(0, ends_at - time.perf_counter()))

        return call

    uncached.write, methods.Raw._write = limited(uncached.write), limited(methods.Raw._write)
