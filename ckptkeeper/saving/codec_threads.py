"""The threads that compress: some at the job's own priority, and some below it.

They last as long as the process. A thread cannot get its priority back, so there are two kinds. And glibc keeps what
a codec frees in the arena of each thread that ran it, so new threads for each save would keep more and more.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from ckptkeeper.threads import try_start

T = TypeVar("T")

_NICENESS = 10  # a tenth of a contested core. At 19, a chunk that the caller has begun to wait for would take seconds.

_Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
_idle: dict[tuple[int, bool], list[_Inbox]] = {}  # by process id too, since a forked child has none of the threads


def run(work: Callable[[], T], *, low_priority: bool) -> T:
    """Runs `work` on an idle thread, or a new one. If there can be none, it runs on the caller's."""
    idle = _idle.setdefault((os.getpid(), low_priority), [])
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        if not try_start(lambda: _serve(inbox, low_priority), daemon=True):
            return work()
    result: Future[T] = Future()
    inbox.put((work, result))
    try:
        return result.result()
    finally:
        idle.append(inbox)


def _serve(inbox: _Inbox, low_priority: bool) -> None:
    if low_priority and sys.platform == "linux":  # elsewhere, niceness is the whole process's
        with suppress(OSError):
            os.nice(_NICENESS)
    while True:
        _carry_out(*inbox.get())


def _carry_out(work: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(work())
    except BaseException as error:
        result.set_exception(error)
