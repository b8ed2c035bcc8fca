"""Catching the signals that mean preemption, without ever swallowing one."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_installed: "weakref.WeakKeyDictionary[SignalWatch, None]" = weakref.WeakKeyDictionary()


def worker_init_fn(worker_id: int = 0, signals: Iterable[int] = DEFAULT_SIGNALS) -> None:
    """For PyTorch's `DataLoader(worker_init_fn=...)`: keeps a worker alive when the whole job is signalled.

    Otherwise it dies, and PyTorch raises in the main thread in the middle of the last save. The workers still end
    with their parent.
    """
    for number in signals:
        signal.signal(number, signal.SIG_IGN)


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
            os.kill(os.getpid(), self.received)

    def _restore(self) -> None:
        self._closed = True
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, previous)

    def _on_signal(self, number: int, frame: Any) -> None:
        previous = self._previous.get(number)
        if not self._closed:
            if not self.received:
                self.received_at, self.received = time.monotonic(), number
                self._notify(number)
            # Another open Keeper in this process must hear of it too.
            if isinstance(other := getattr(previous, "__self__", None), SignalWatch) and not other._closed:
                other._on_signal(number, frame)
        elif callable(previous):  # closed off the main thread, or with another handler on top of ours
            previous(number, frame)
        elif previous == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _restore_in_child() -> None:
    for watch in reversed(list(_installed)):
        watch.received = None
        watch._restore()


os.register_at_fork(after_in_child=_restore_in_child)
