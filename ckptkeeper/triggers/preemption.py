"""What a Keeper does about preemption: it listens for the signal, makes a last save, and tells the program to exit."""

import itertools
import logging
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import Preempted
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.run.run import Run
from ckptkeeper.saving.saver import Saver
from ckptkeeper.triggers.holding import Hold
from ckptkeeper.triggers.schedule import Schedule
from ckptkeeper.triggers.signals import SignalListener

log = logging.getLogger("ckptkeeper")

# Another Keeper counts as part of the same train loop if it was polled during this many of our own latest polls.
_RECENT_POLLS = 10


class _ThreadState(threading.local):
    """The Keepers that one thread polls. Its calls come in the same order on every process of a job."""

    def __init__(self) -> None:
        self.watchers: list[Preemption] = []
        self.ticks = itertools.count()


_this_thread = _ThreadState()


class Preemption:
    def __init__(
        self,
        run: Run,
        cluster: Cluster,
        saver: Saver,
        schedule: Schedule,
        listener: SignalListener,
        preflight: Preflight,
        settings: Settings,
    ) -> None:
        self._run, self._cluster, self._saver, self._schedule = run, cluster, saver, schedule
        self._listener, self._preflight = listener, preflight
        self._signals, self._grace = settings.signals, settings.grace
        self._watchers: list[Preemption] = []
        self._poll_ticks: deque[int] = deque(maxlen=_RECENT_POLLS)
        self._polled_step: int | None = None
        self._jax_catches_sigterm = signal.SIGTERM in settings.signals
        self._postponed_at: int | None = None
        self._saved = self._recorded = False
        self._failure: Exception | None = None
        self._event: tuple[int, int] | None = None
        """The step and the signal of the preemption, for the run's history."""

    @property
    def signalled(self) -> bool:
        """Whether a signal has come. On several hosts, one that only this host has seen must not steer the program."""
        known_to_all = self._schedule.signal or self._event
        return bool(known_to_all or (self._cluster.processes == 1 and self._listener.received))

    def watch(self, step: int) -> None:
        """Call at each step, before the schedule is asked. The first call installs the signal handlers.

        They are not installed sooner, because a signal that nothing polls for would be swallowed.
        """
        if self._jax_catches_sigterm:
            self._jax_catches_sigterm = self._schedule.requests.follow_jax(step)
        if not self._poll_ticks:
            self._start_listening()
        self._listener.run_pending_handlers()
        self._poll_ticks.append(next(_this_thread.ticks))
        self._polled_step = step

    def respond(self, step: int, save: Callable[[], object]) -> None:
        """Makes the last save and raises `Preempted`, or the error of a save that failed.

        If the loop has other Keepers, the last of them to save raises, and the others return.
        """
        number = self._schedule.signal
        assert number
        if self.postpones(step):
            return
        others = self._others_in_loop(number)
        waiting = [other for other in others if not other._saved]
        if not self._saved or not waiting:
            self._save_last(step, number, save)
        if waiting:
            return
        self._listener.mark_handled()
        failures = [one._failure for one in (*others, self) if one._failure]
        for one in (*others, self):
            one._failure = None
        raise failures[0] if failures else Preempted(number, self._saver.newest or 0)

    def postpones(self, step: int) -> bool:
        """Tells the loop's other Keepers of the signal. Returns whether the last save must wait for the next step."""
        number = self._schedule.signal
        assert number
        others = self._others_in_loop(number)
        for other in others:
            other._schedule.signal = other._schedule.signal or number
        # If the signal came after another Keeper had passed this step, all the runs can end together at the next.
        has_passed = any(other._polled_step == step and not other._saved for other in others)
        if self._postponed_at is None and has_passed and not self._saved:
            self._postponed_at = step
        return self._postponed_at == step and not self._saved

    def limit_hold(self, hold: Hold | None) -> None:
        """Sets how long a signal may be held back. None is for a program that has asked for signals to be caught."""
        self._listener.hold = hold

    def pass_on(self, close: Callable[[], None]) -> None:
        """After the last save, closes the Keeper so that a signal that was held back takes effect.

        If the loop has other Keepers that have yet to save, they hold it in turn.
        """
        number = self._schedule.signal
        assert number
        if self._cluster.processes == 1:
            close()
            return
        # Not every process has had the signal, and JAX's own handler would swallow it.
        self._listener.mark_handled()
        is_last = all(other._saved for other in self._others_in_loop(number))
        close()
        if is_last and not isinstance(sys.exception(), Exception):  # the error of a failed save ends the job instead
            raise Preempted(number, self._saver.newest or 0)

    def leave_to_caller(self, step: int, number: int) -> None:
        """Notes that the program has been told of the signal at this step, and will save and exit by itself."""
        if not self._listener.hold:
            self._listener.mark_handled()
        self._saved = True
        self._event = self._event or (step, number)

    def record(self, *, closing: bool = False) -> None:
        """Adds the preemption to the run's history, once its step is saved or the Keeper closes."""
        if self._recorded or not self._event:
            return
        step, number = self._event
        newest = self._saver.newest or 0
        if closing or newest >= step:
            self._recorded = True
            name = signal.Signals(number).name
            log.warning("Preempted by %s. Step %d is saved in %s.", name, newest, self._run.store.url)
            if self._cluster.is_primary:
                self._run.note("preempt", step=newest, signal=name)

    def close(self) -> None:
        if self in self._watchers:
            self._watchers.remove(self)
        self.record(closing=True)

    def _start_listening(self) -> None:
        self._watchers = _this_thread.watchers
        self._watchers.append(self)
        ours = [number for number in self._signals if not (number == signal.SIGTERM and self._jax_catches_sigterm)]
        if self._signals and not self._listener.start(ours) and ours:
            log.warning("maybe_save is not on the main thread, so it cannot catch signals or save on preemption.")

    def _others_in_loop(self, number: int) -> list["Preemption"]:
        since = self._poll_ticks[0] if self._poll_ticks else 0
        listening = [other for other in self._watchers if other is not self and number in other._signals]
        return [other for other in listening if other._poll_ticks and other._poll_ticks[-1] > since]

    def _save_last(self, step: int, number: int, save: Callable[[], object]) -> None:
        """Keeps a failure for later, so that it does not cost the loop's other Keepers their saves."""
        self._saved = True
        try:
            self._saver.wait_for_commit()
        except Exception as error:
            self._fail(error)  # all the more reason to try once more
        try:
            if step != self._saver.newest and self._cluster.agree("grace", self._should_try, all):
                save()
            self._saver.wait_for_commit()
        except Exception as error:
            self._fail(error)
            return
        self._event = step, number
        self.record(closing=True)

    def _fail(self, error: Exception) -> None:
        log.error("A save to %s failed during a preemption: %s", self._run.store.url, error)
        self._failure = error

    def _should_try(self) -> bool:
        """False only if a save has finished since the signal, and another would not finish within the grace period."""
        signalled_at = self._schedule.requests.signalled_at or time.monotonic()
        if self._failure or self._grace is None or self._saver.finished_at < signalled_at:
            return True
        return time.monotonic() + (self._preflight.save_seconds or 0) <= signalled_at + self._grace
