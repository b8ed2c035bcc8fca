"""When `maybe_save` saves: on a step or a timer, early, again after a refusal, or on preemption."""

import itertools
import logging
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from jax.experimental import multihost_utils

from ckptkeeper.config.settings import Interval, Settings
from ckptkeeper.hosts.cluster import Cluster, Rendezvous
from ckptkeeper.triggers.signals import SignalWatch

log = logging.getLogger("ckptkeeper")

MOST_REFUSALS = 3
_RETRY_SECONDS = 30.0
_SAVE = 0  # the code of a plain wish to save; any higher code is a signal

_sync_point_calls = itertools.count()


class Schedule:
    def __init__(self, settings: Settings, cluster: Cluster, clock: Callable[[], float] = time.monotonic) -> None:
        self._interval, self._signals = settings.save_every or Interval(), settings.signals
        self._cluster, self._clock = cluster, clock
        self._rendezvous = Rendezvous()
        self._watch: SignalWatch | None = None
        self._uses_sync_point = False
        self._next_step: float | None = None
        self._deadline = math.inf
        self._refusals = 0
        self._wished = self.polling = self.catching_signals = False
        self.preemption: int | None = None
        """The signal, once every process knows of it at the same step."""
        self._restart_timer(self._interval.seconds)

    @property
    def signalled(self) -> bool:
        """On several hosts a signal that only this one has seen must not steer the program."""
        return bool(self.preemption or (self._cluster.processes == 1 and self._watch and self._watch.received))

    @property
    def signalled_at(self) -> float:
        return self._watch.received_at if self._watch else 0.0

    def start_polling(self) -> None:
        self._rendezvous, self.polling = self._cluster.rendezvous(), True

    def catch_signals(self) -> None:
        """Only once something polls for them: a signal would otherwise be swallowed."""
        self.catching_signals = True
        signals = set(self._signals)
        if self._cluster.processes > 1 and signal.SIGTERM in signals:
            with suppress(RuntimeError):  # JAX catches SIGTERM itself, unless its preemption service is off
                self._poll_sync_point()
                signals.remove(signal.SIGTERM)
            self._uses_sync_point = signal.SIGTERM not in signals
        self._watch = SignalWatch(signals, self._rendezvous.wish)
        if signals and not self._watch.active:
            log.warning("maybe_save is not on the main thread, so it cannot catch signals or save on preemption.")

    def is_due(self, step: int) -> bool:
        """Called once for each step, by every process alike."""
        if self._clock() >= self._deadline:
            self._deadline = math.inf
            self.save_soon()
        if (code := self._rendezvous.poll()) is not None:
            self._wished = True
            if code > _SAVE:
                self._preempt(code)
        if self._uses_sync_point:
            self._poll_sync_point()
        if self._next_step is None:
            self._next_step = self._multiple_after(step - 1)
        return step >= self._next_step or self._wished or self.preemption is not None

    def save_soon(self) -> None:
        """From any thread of any one process."""
        self._rendezvous.wish(_SAVE)

    def saved(self, step: int) -> None:
        """Counts on from a step that was saved or resumed."""
        self._next_step, self._refusals, self._wished = self._multiple_after(step), 0, False
        self._restart_timer(self._interval.seconds)

    def refused(self, step: int) -> bool:
        """Arranges another try. False if there have been too many."""
        self._refusals, self._wished = self._refusals + 1, False
        every = self._interval.steps
        self._next_step = min(self._multiple_after(step), step + max(1, every // 10)) if every else math.inf
        self._restart_timer(min(_RETRY_SECONDS, self._interval.seconds or math.inf))
        return self._refusals < MOST_REFUSALS

    def signal_handled(self) -> None:
        if self._watch:
            self._watch.handled = True

    def close(self) -> None:
        self._rendezvous.close()
        if self._watch:
            self._watch.close()

    def _poll_sync_point(self) -> None:
        if multihost_utils.reached_preemption_sync_point(next(_sync_point_calls)):
            self._preempt(signal.SIGTERM)

    def _preempt(self, number: int) -> None:
        self.preemption = self.preemption or number
        if self._watch and not self._watch.received_at:
            self._watch.received_at = time.monotonic()

    def _multiple_after(self, step: int) -> float:
        every = self._interval.steps
        return (step // every + 1) * every if every else math.inf

    def _restart_timer(self, seconds: float | None) -> None:
        """Only the primary's clock counts, or each process would ask for its own save."""
        self._deadline = self._clock() + seconds if seconds and self._cluster.is_primary else math.inf
