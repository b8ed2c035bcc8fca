"""Requests to save, which one process may make at any moment, and all processes must act on at the same step."""

import itertools
import signal
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptkeeper.threads import Task, try_start

if TYPE_CHECKING:
    from ckptkeeper.hosts.cluster import DistributedCluster

PLAIN_SAVE = 0
"""The code of a request to save and train on. Any other code is the number of a preemption signal."""

_POLL_SECONDS = 0.2
# XLA sets this key in the coordination service when any process gets SIGTERM.
_JAX_PREEMPTION_KEY = "RECEIVED_PREEMPTION_NOTICE"


class SaveRequests:
    """The requests of a job that has one process."""

    def __init__(self) -> None:
        self._codes: deque[int] = deque(maxlen=64)
        self.signalled_at: float | None = None
        """When this process first heard of a preemption, which `poll` may not have returned yet."""

    def start(self) -> None:
        """Call before the first `poll`."""

    def add(self, code: int) -> None:
        """Makes a request. Safe on any thread, and in a signal handler."""
        self._codes.append(code)
        if code != PLAIN_SAVE:
            self.signalled_at = self.signalled_at or time.monotonic()

    def poll(self) -> int | None:
        """Returns the highest code that is to be acted on now, if any. Every process calls this once for each step."""
        return self._take() if self._codes else None

    def follow_jax(self, step: int) -> bool:
        """Turns a SIGTERM that JAX caught into a request. Call before `poll`. Returns whether JAX catches SIGTERM."""
        return False

    def close(self) -> None:
        pass

    def _take(self) -> int:
        return max((self._codes.popleft() for _ in range(len(self._codes))), default=-1)


class DistributedRequests(SaveRequests):
    """The requests of a job that has several processes.

    Each process counts its calls to `poll`, and has a background thread. A process with a request sets a flag in the
    coordination service. Every thread that sees the flag freezes its process's count and reports it, and the request
    is then returned by the first call that no process has made yet. The training threads never wait for one another,
    since one of them may be inside a collective.
    """

    def __init__(self, cluster: "DistributedCluster") -> None:
        super().__init__()
        self._cluster = cluster
        self._changed = threading.Condition()
        self._calls = 0
        self._code_by_call: dict[int, int] = {}
        self._follows_jax = self._signal_agreed = False
        self._failure: Exception | None = None
        self._closed = threading.Event()
        self._thread: Task | None = None

    def start(self) -> None:
        self._thread = try_start(self._watch, daemon=True)

    def poll(self) -> int | None:
        with self._changed:
            if self._failure:
                raise self._failure
            self._calls += 1
            return self._code_by_call.pop(self._calls, None)

    def follow_jax(self, step: int) -> bool:
        """Asks JAX's sync point, and has the background thread look for JAX's notice as well.

        The sync point remembers the last number that any caller in the process gave it, and is true only for the
        highest of those plus one. So it misses a signal if steps skip numbers, or if the signal came before the first
        call; and if other callers count differently, it can be true on some processes only. It therefore decides
        nothing. Asking it makes us save at the very step at which other code that asks it may exit.
        """
        from jax.experimental import multihost_utils

        try:
            reached = multihost_utils.reached_preemption_sync_point(int(step) % 2**31)  # it takes a C int
        except RuntimeError:  # JAX's preemption service is off
            return False
        self._follows_jax = True
        if reached and self._thread and not self._signal_agreed:
            self.add(signal.SIGTERM)
            with self._changed:
                self._changed.wait_for(lambda: self._signal_agreed or self._failure)
        return True

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _watch(self) -> None:
        try:
            for turn in itertools.count():
                flag = f"{self._cluster.prefix}/requested/{turn}"
                while not self._is_requested(flag):
                    if self._closed.wait(_POLL_SECONDS):
                        return
                self._agree_on_call(flag)
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _is_requested(self, flag: str) -> bool:
        looks_for_notice = self._follows_jax and self._cluster.is_primary and not self._signal_agreed
        if looks_for_notice and self._is_set(_JAX_PREEMPTION_KEY):
            self.add(signal.SIGTERM)
        return bool(self._codes) or self._is_set(flag)

    def _is_set(self, key: str) -> bool:
        with suppress(RuntimeError):  # the key is missing, or the service has gone, which the next save reports
            self._cluster.client.key_value_try_get_bytes(key)
            return True
        return False

    def _agree_on_call(self, flag: str) -> None:
        cluster = self._cluster
        cluster.client.key_value_set_bytes(flag, b"1", allow_overwrite=True)
        with self._changed:
            calls, code = cluster.agree("request", lambda: (self._calls, self._take()), _highest, cancel=self._closed)
            self._code_by_call[calls + 1] = max(code, self._code_by_call.get(calls + 1, code))
            if code > PLAIN_SAVE:
                self._signal_agreed = True
                self.signalled_at = self.signalled_at or time.monotonic()
            self._changed.notify_all()
        if cluster.is_primary:
            cluster.client.key_value_delete(flag)


def _highest(rows: list[tuple[int, int]]) -> list[int]:
    return [max(column) for column in zip(*rows, strict=True)]
