"""Holding a signal back for a program that never asked for that: only until its next call, and never for long."""

import functools
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from ckptkeeper.threads import try_start

DEFAULT_PATIENCE = 30.0
"""Without `grace`, the seconds that a signal waits for the next call. Kubernetes and SLURM give as much by default."""


class Hold:
    """Learns from a program's calls whether it makes one at every step, and when the next is to be expected."""

    def __init__(self, grace: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._grace, self._clock = grace, clock
        self.patience = DEFAULT_PATIENCE if grace is None else grace
        self._step: int | None = None
        self.stride: int | None = None
        self.gap = 0.0
        """The last two calls were `stride` steps and `gap` seconds apart."""
        self.called_at = 0.0
        self.is_every_step = self.is_saving = self.has_ended = False

    @property
    def expects_call(self) -> bool:
        """Whether any signal that comes now or before the next call would be held back."""
        return self.is_every_step and self.gap <= self.patience

    def note_call(self, step: int) -> None:
        if step == self._step:
            return
        now = self._clock()
        if self._step is not None:
            stride = step - self._step
            self.is_every_step = stride == 1 or (self.is_every_step and stride == self.stride)
            self.stride, self.gap = stride, now - self.called_at
        self._step, self.called_at = step, now

    def note_declined(self) -> None:
        """A program that is told not to save leaves the schedule to us, even if it counts frames and not steps."""
        self.is_every_step = self.stride is not None and self.stride > 0

    def allows(self, signalled_at: float) -> bool:
        """Whether a signal that came then may still be held back."""
        waited = self._clock() - signalled_at
        if self.has_ended:
            return False
        if self.is_saving:
            return self._grace is None or waited < self._grace
        expected_at = self.called_at if self.called_at > signalled_at else self.called_at + self.gap
        is_call_near = abs(expected_at - signalled_at) <= self.patience
        return self.is_every_step and is_call_near and waited < self.patience


class SignalWatcher:
    """Calls a function on a thread for each signal, even while the main thread is in C code and runs no handler."""

    def __init__(self, react: Callable[[int], None]) -> None:
        self._react = react
        self._pipes = functools.cache(self._open_pipe)  # by process: a forked child needs a thread of its own
        self._is_on = False

    def start(self) -> None:
        """Call on the main thread. A wakeup descriptor of the program's own stays, and `tell` then has to do."""
        pipe = self._pipes(os.getpid())
        previous = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
        self._is_on = previous in (-1, pipe)
        if not self._is_on:
            signal.set_wakeup_fd(previous)
        self._pipe = pipe

    def stop(self) -> None:
        """Call on the main thread."""
        if self._is_on:
            self._is_on = False
            current = signal.set_wakeup_fd(-1)
            if current != self._pipe:
                signal.set_wakeup_fd(current)

    def tell(self, number: int) -> None:
        with suppress(BlockingIOError):
            os.write(self._pipe, bytes([number]))

    def _open_pipe(self, pid: int) -> int:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)

        def watch() -> None:
            while True:
                self._react(os.read(reading, 1)[0])

        try_start(watch, daemon=True)
        return writing
