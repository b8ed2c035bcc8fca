"""Catching the signals that mean preemption, without ever swallowing one."""

import multiprocessing.util
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ckptkeeper.config.settings import DEFAULT_SIGNALS

_DISMISSAL = signal.SIGURG  # harmless to every other child: by default it is ignored

_installed: "weakref.WeakKeyDictionary[SignalWatch, None]" = weakref.WeakKeyDictionary()


def worker_init_fn(*worker: int, signals: Iterable[int] = DEFAULT_SIGNALS) -> None:
    """For a data loader's `worker_init_fn`: keeps a worker alive when the whole job is signalled.

    Otherwise it dies, and the train loop may never reach its last save. The workers still end with their parent.
    """
    signal.signal(_DISMISSAL, lambda *_: os._exit(0))
    for number in signals:
        signal.signal(number, signal.SIG_IGN)


def _dismiss_workers() -> None:
    for child in multiprocessing.active_children():
        if child.daemon and child.pid:
            with suppress(ProcessLookupError):
                os.kill(child.pid, _DISMISSAL)


def _dismiss_workers_at_exit(_: object = None) -> None:
    """At exit `multiprocessing` sends its daemons SIGTERM, and would wait for ever for those that ignore it."""
    multiprocessing.util.Finalize(None, _dismiss_workers, exitpriority=0)


class SignalWatch:
    def __init__(self, signals: Iterable[int], notify: Callable[[int], None]) -> None:
        """Installs handlers, if this is the main thread: Python allows them nowhere else."""
        self.received: int | None = None
        self.received_at = 0.0
        self.handled = False
        self._notify = notify
        self._previous: dict[int, Any] = {}
        self._closed = False
        self.active = threading.current_thread() is threading.main_thread()
        for number in signals if self.active else ():
            previous = signal.signal(number, self._on_signal)
            self._previous[number] = signal.SIG_DFL if previous is None else previous
        _installed[self] = None

    def close(self) -> None:
        """Puts the old handlers back. A signal that nothing has acted on then takes effect."""
        self._restore()
        if self.received and not self.handled:
            self.handled = True
            is_fatal = signal.getsignal(self.received) == signal.SIG_DFL
            if is_fatal:
                _say_last_words()
            os.kill(os.getpid(), self.received)
            if is_fatal and os.getpid() == 1:  # the kernel spares a container's first process
                raise SystemExit(128 + self.received)

    def _restore(self) -> None:
        self._closed = True
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) in (self._on_signal, _overlook):
                    signal.signal(number, previous)

    def _on_signal(self, number: int, frame: Any) -> None:
        previous = self._previous.get(number)
        if not self._closed:
            # PyTorch's handler raises in the main thread, wherever that is, once the signal has killed a data worker.
            if callable(handler := signal.getsignal(signal.SIGCHLD)) and handler is not _overlook:
                self._previous.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, _overlook))
            for watch in list(_installed):  # every open Keeper in this process must hear of it
                if number in watch._previous and not watch._closed and not watch.received:
                    watch.received_at, watch.received = time.monotonic(), number
                    watch._notify(number)
        elif callable(previous):  # closed off the main thread, or with another handler on top of ours
            previous(number, frame)
        elif previous == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _say_last_words() -> None:
    """Dying of a signal would hide an error that is on its way up, such as a failed save, and drop buffered output."""
    if isinstance(error := sys.exception(), Exception):
        traceback.print_exception(error)
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
        sys.stdout.flush()


def _overlook(number: int, frame: Any) -> None:
    pass


def _restore_in_child() -> None:
    for watch in reversed(list(_installed)):
        watch.received = None
        watch._restore()


os.register_at_fork(after_in_child=_restore_in_child)
_dismiss_workers_at_exit()
multiprocessing.util.register_after_fork(
    _dismiss_workers, _dismiss_workers_at_exit
)  # the trainer may be a child itself
