"""Keeping the program's SIGCHLD handler from raising during a preemption.

PyTorch's handler raises in the main thread, wherever that is, when a data worker dies. If the preemption signal killed
the worker, that error would end the job before its last save. The two signals come in either order, so the handler is
wrapped in advance.
"""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ckptkeeper.threads import try_start

# How long after a data worker's death the trainer may still hear of the signal that killed it. Schedulers signal one
# process after another, and on several hosts JAX looks for SIGTERM only once a second.
_SIGNAL_DELAY_SECONDS = 3.0
_CHECK_SECONDS = 0.05
# Only the main thread may change a handler. This signal, which is ignored by default, makes it do so.
_WAKE_UP = signal.SIGURG


class ChildExitGuard:
    """Between `start` and `stop`, wraps whatever SIGCHLD handler the program has or installs."""

    def __init__(self, is_preempted: Callable[[FrameType | None], bool]) -> None:
        self._is_preempted = is_preempted
        self._active: object = None
        """A token that is new at each start. An Event would not do: a forked child could inherit its lock held."""
        self._waiting = False

    def start(self) -> None:
        """Call on the main thread."""
        if not self._active:
            self._active = token = object()
            if signal.getsignal(_WAKE_UP) == signal.SIG_DFL:
                signal.signal(_WAKE_UP, self.wrap_handler)
            try_start(lambda: self._watch(token), daemon=True)
        self.wrap_handler()

    def stop(self) -> None:
        self._active = None
        if threading.current_thread() is not threading.main_thread():
            return  # our handlers stay, and pass everything through
        if signal.getsignal(_WAKE_UP) == self.wrap_handler:
            signal.signal(_WAKE_UP, signal.SIG_DFL)
        handler = signal.getsignal(signal.SIGCHLD)
        if isinstance(handler, _Wrapper):
            signal.signal(signal.SIGCHLD, handler.wrapped)

    def wrap_handler(self, *_: object) -> None:
        """Call on the main thread."""
        handler = self._unwrapped_handler()
        if handler:
            signal.signal(signal.SIGCHLD, _Wrapper(handler, self._is_caused_by_preemption))

    def _unwrapped_handler(self) -> Callable[..., Any] | None:
        handler = signal.getsignal(signal.SIGCHLD)
        return handler if self._active and callable(handler) and not isinstance(handler, _Wrapper) else None

    def _watch(self, token: object) -> None:
        """Looks for a new handler, such as that of a loader that is made for an evaluation."""
        while self._active is token:
            if self._unwrapped_handler() and signal.getsignal(_WAKE_UP) == self.wrap_handler:
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_UP)
            time.sleep(_CHECK_SECONDS)

    def _is_caused_by_preemption(self, frame: FrameType | None) -> bool:
        """Waits a little for the preemption signal, if it has not come yet."""
        if not self._active:
            return False
        if self._waiting or self._is_preempted(frame):  # when a wait is under way, that one decides
            return True
        self._waiting = True
        try:
            deadline = time.monotonic() + _SIGNAL_DELAY_SECONDS
            # Handlers that are queued behind this one run before it returns only if a further signal arrives.
            signal.raise_signal(signal.SIGCHLD)
            while not self._is_preempted(frame) and time.monotonic() < deadline:
                time.sleep(0.01)
            return self._is_preempted(frame)
        finally:
            self._waiting = False


class _Wrapper:
    """A signal handler that calls another, and drops its error if `ignore_error` says so."""

    def __init__(self, wrapped: Callable[..., Any], ignore_error: Callable[[FrameType | None], bool]) -> None:
        self.wrapped, self._ignore_error = wrapped, ignore_error

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.wrapped(number, frame)
        except Exception:
            if not self._ignore_error(frame):
                raise
