"""Signal handlers: they turn a preemption signal into a request to save, and never swallow one."""

import functools
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection
from contextlib import suppress
from types import FrameType
from typing import Any

from ckptkeeper.hosts.requests import SaveRequests
from ckptkeeper.triggers.child_exits import ChildExitGuard
from ckptkeeper.triggers.holding import Hold, SignalWatcher

log = logging.getLogger("ckptkeeper")

_POLL_SECONDS = 0.05
_listeners: list["SignalListener"] = []


class SignalListener:
    """One Keeper's signal handlers. With several Keepers, the newest handler informs them all."""

    def __init__(self, requests: SaveRequests) -> None:
        self.requests = requests
        self.received: int | None = None
        """The first signal that this process got."""
        self.hold: Hold | None = None
        """Set if the program did not ask for its signals to be caught. It says how long they may be held back."""
        self._handled = False
        self._previous: dict[int, Any] = {}

    def start(self, signals: Collection[int]) -> bool:
        """Installs the handlers. Returns False off the main thread, where Python allows none."""
        if not _on_main_thread():
            return False
        _register_fork_hook()
        _listeners.append(self)
        _guard.start()
        if self.hold:
            _watcher.start()
        for number in signals:
            self._previous[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, self._on_signal)
        return True

    def run_pending_handlers(self) -> None:
        """Python may put off the handler of a signal that another thread took, until this one next releases the GIL."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [])  # changes nothing, but checks for signals

    def mark_handled(self) -> None:
        """Notes that the program has been told to stop, so that closing a Keeper does not send the signal again."""
        for listener in (self, *_listeners):
            listener._handled = True

    def close(self) -> None:
        """Puts the old handlers back. A signal that nothing has acted on then takes effect."""
        self._stop()
        if self.received and not self._handled:
            self._handled = True
            _send_again(self.received)

    def _stop(self) -> None:
        if self not in _listeners:
            return
        for number, previous in self._previous.items():
            if _on_main_thread() and signal.getsignal(number) == self._on_signal:
                signal.signal(number, previous)
        if _listeners == [self]:
            _guard.stop()
            if _on_main_thread():
                _watcher.stop()
        _listeners.remove(self)  # last, so that an interrupted call can be made again

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # Python may run another handler in the middle of this one. If that is a SIGCHLD handler that was installed
        # a moment ago, it is not wrapped yet and may raise here, once for each worker.
        for _ in range(100):
            try:
                _guard.wrap_handler()
                heard = _inform_listeners(number)
                break
            except Exception:
                heard = True
        if heard:
            return
        # The Keeper was closed off the main thread, or beneath another handler, so ours could not be removed.
        previous = self._previous[number]
        if callable(previous):
            previous(number, frame)
        elif previous == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _is_preempted(frame: FrameType | None) -> bool:
    """Whether a preemption signal has come, or `frame` is part of the handler that is about to say so."""
    in_handler = any(caller.f_code is SignalListener._on_signal.__code__ for caller, _ in traceback.walk_stack(frame))
    return in_handler or any(listener.requests.signalled_at for listener in _listeners)


_guard = ChildExitGuard(_is_preempted)


def _inform_listeners(number: int) -> bool:
    """Passes a signal to every open Keeper that listens for it. Returns whether there is one."""
    now = time.monotonic()
    listeners = [one for one in _listening_for(number) if not one.hold or one.hold.allows(now)]
    for listener in listeners:
        if not listener.received:
            listener.requests.add(number)
            listener.received = number
            if listener.hold:
                _watcher.tell(number)
    return bool(listeners)


def _listening_for(number: int) -> list[SignalListener]:
    return [listener for listener in _listeners if number in listener._previous]


def _limit_hold(number: int) -> None:
    """Runs on a thread when a signal comes, and lets it take effect once no listener may hold it back any longer."""
    signalled_at = time.monotonic()
    while True:
        listeners = _listening_for(number)
        holds = [listener.hold for listener in listeners if listener.hold]
        is_held = any(listener.received == number for listener in listeners)
        # A call since then would have run our handler. So the signal was a forked child's, or has been passed on.
        is_stale = not is_held and any(hold.called_at > signalled_at for hold in holds)
        if not holds or len(holds) < len(listeners) or is_stale:
            return
        if not any(hold.allows(signalled_at) for hold in holds):
            break
        time.sleep(_POLL_SECONDS)
    if is_held:
        log.warning("%s cannot wait for a save any longer, and takes effect now.", signal.Signals(number).name)
        for listener, hold in zip(listeners, holds, strict=True):
            listener.received, hold.has_ended = None, True
        os.kill(os.getpid(), number)
    time.sleep(_POLL_SECONDS)
    is_ours = signal.getsignal(number) in [listener._on_signal for listener in listeners]
    if is_ours and _is_fatal(number) and not any(listener.received for listener in listeners):
        os._exit(128 + number)  # the main thread, which alone can restore the default action, is in C code


_watcher = SignalWatcher(_limit_hold)


def _send_again(number: int) -> None:
    # Dying of the signal would hide an error that is on its way up, such as a failed save, and drop buffered output.
    error = sys.exception()
    is_fatal = not _listening_for(number) and _is_fatal(number)
    if is_fatal and isinstance(error, Exception):
        traceback.print_exception(error)
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
        sys.stdout.flush()
    os.kill(os.getpid(), number)
    if is_fatal and os.getpid() == 1:  # the kernel spares a container's first process
        raise SystemExit(128 + number)


def _is_fatal(number: int) -> bool:
    """Whether the signal now has its default effect, perhaps by way of the handlers of closed Keepers."""
    handler: Any = signal.getsignal(number)
    while isinstance(getattr(handler, "__self__", None), SignalListener):
        handler = handler.__self__._previous[number]
    return bool(handler == signal.SIG_DFL)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@functools.cache
def _register_fork_hook() -> None:
    """Gives forked children the program's own handlers back."""

    def stop_listeners() -> None:
        for listener in _listeners[::-1]:
            listener.received = None
            listener._stop()

    os.register_at_fork(after_in_child=stop_listeners)
