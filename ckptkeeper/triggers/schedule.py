"""When `maybe_save` saves: at a step, on a timer, on request, or again after a refusal."""

import math
import time
from collections.abc import Callable

from ckptkeeper.config.settings import Interval, Settings
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.hosts.requests import PLAIN_SAVE

_MOST_REFUSALS = 3
_RETRY_SECONDS = 30.0


class Schedule:
    def __init__(self, settings: Settings, cluster: Cluster, clock: Callable[[], float] = time.monotonic) -> None:
        self._interval = settings.save_every or Interval()
        self._cluster, self._clock = cluster, clock
        self.requests = cluster.save_requests()
        self.signal: int | None = None
        """The preemption signal. All processes learn of it at the same step."""
        self._next_step: float | None = None
        self._deadline = math.inf
        self._refusals = 0
        self._requested = False
        self._pace_from: tuple[int, float] | None = None
        self._restart_timer(self._interval.seconds)

    def is_due(self, step: int) -> bool:
        """Whether to save now. Every process calls this once for each step."""
        if self._clock() >= self._deadline:
            self._deadline = math.inf
            self.save_soon()
        code = self.requests.poll()
        if code is not None:
            self._requested = True
            if code > PLAIN_SAVE and not self.signal:
                self.signal = code
        if self._next_step is None:
            self._next_step = self._multiple_after(step - 1)
        return step >= self._next_step or self._requested or self.signal is not None

    def seconds_until_due(self, step: int) -> float:
        """An estimate, from the pace of the steps since the last save. Infinite if there is none."""
        now = self._clock()
        first_step, first_time = self._pace_from = self._pace_from or (step, now)
        by_steps = math.inf
        if self._next_step and step > first_step:
            by_steps = (self._next_step - step) * (now - first_time) / (step - first_step)
        return min(by_steps, self._deadline - now)

    def save_soon(self) -> None:
        """Makes a save due on all processes. Any thread of any one process may call this."""
        self.requests.add(PLAIN_SAVE)

    def saved(self, step: int) -> None:
        """Starts the next interval at a step that was saved or resumed."""
        self._next_step = self._multiple_after(step)
        self._pace_from = None
        self._refusals = 0
        self._requested = False
        self._restart_timer(self._interval.seconds)

    def refused(self, step: int) -> bool:
        """Schedules another try, after a tenth of the interval or 30 s. Returns False if there have been too many."""
        self._refusals += 1
        self._requested = False
        every = self._interval.steps
        self._next_step = min(self._multiple_after(step), step + max(1, every // 10)) if every else math.inf
        self._restart_timer(min(_RETRY_SECONDS, self._interval.seconds or math.inf))
        return self._refusals < _MOST_REFUSALS

    def _multiple_after(self, step: int) -> float:
        every = self._interval.steps
        return (step // every + 1) * every if every else math.inf

    def _restart_timer(self, seconds: float | None) -> None:
        # Only the primary keeps time. Otherwise each process would request a save of its own.
        self._deadline = self._clock() + seconds if seconds and self._cluster.is_primary else math.inf
