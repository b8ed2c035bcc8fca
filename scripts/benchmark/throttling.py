"""Slow storage, on a fast disk. It slows ckptkeeper's transfers and the raw ones, but cannot reach Orbax's."""

import threading
import time
from collections.abc import Callable
from typing import Any

import methods

from ckptkeeper.storage.local import LocalStore


class Link:
    """From now on, this process's reads and writes below `directory` queue for one channel of this speed."""

    def __init__(self, directory: str, bytes_per_second: float) -> None:
        self._bytes_per_second, self._lock, self._free_at = bytes_per_second, threading.Lock(), 0.0
        self.carried = 0

        def is_behind_link(owner: Any) -> bool:
            return isinstance(owner, methods.Raw) or owner.url == directory

        def limit(kind: type, name: str, size_of: Callable[[Any, Any], int]) -> None:
            transfer = getattr(kind, name)

            def call(owner: Any, *arguments: Any) -> Any:
                began, result = time.perf_counter(), transfer(owner, *arguments)
                if is_behind_link(owner):
                    self._carry(size_of(arguments[-1], result), began)
                return result

            setattr(kind, name, call)

        for kind, name in ((LocalStore, "write"), (methods.Raw, "_write"), (methods.Raw, "_read")):
            limit(kind, name, lambda data, _: len(data))
        limit(LocalStore, "read", lambda _, data: len(data))
        limit(LocalStore, "read_into", lambda _, size: size)

    def _carry(self, size: int, began: float) -> None:
        with self._lock:
            self.carried += size
            self._free_at = ends_at = max(self._free_at, began) + size / self._bytes_per_second
        time.sleep(max(0, ends_at - time.perf_counter()))
