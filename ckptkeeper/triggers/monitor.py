"""A background thread that requests a save before a memory leak or SLURM's time limit ends the job."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable

from ckptkeeper.memory import trend
from ckptkeeper.memory.limits import Limit, commit_charge
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.processes import tree_usage
from ckptkeeper.memory.projection import ALLOWANCE, SMALLEST_CHUNK
from ckptkeeper.run.history import History
from ckptkeeper.threads import try_start
from ckptkeeper.triggers import slurm
from ckptkeeper.units import format_duration, format_size, printable

log = logging.getLogger("ckptkeeper")

_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 20.0
_PAUSE_PER_COST = 200  # so that sampling takes half a percent of one core at most
_RECORD_SECONDS = 30.0
_MARGIN_SECONDS = 60.0


class Monitor:
    def __init__(
        self,
        preflight: Preflight,
        history: History | None,
        save_soon: Callable[[], None],
        is_saving: Callable[[], bool],
    ) -> None:
        self._is_saving = is_saving  # a save's own memory is not growth, so nothing is sampled meanwhile
        self._preflight, self._history, self._save_soon = preflight, history, save_soon
        self._samples: list[trend.Sample] = []
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._recorded_at = -math.inf
        self._room_at_warning = self._room_at_save = math.inf

    def start(self) -> None:
        try_start(self._watch, daemon=True)

    def stop(self) -> None:
        self._stop.set()
        with self._lock:
            self._history = None

    def sample(self, *, record: bool = False) -> None:
        """Measures memory and looks for a leak. Writes to the history every 30 s, or now if `record` is set."""
        with self._lock:
            limit = min(self._preflight.limits(), key=lambda limit: limit.share)
            processes = tree_usage([os.getpid()])
            if self._is_saving():
                return
            now = time.monotonic()
            room = limit.free - limit.trainers * (ALLOWANCE + SMALLEST_CHUNK)
            self._samples = trend.remember(self._samples, trend.Sample(now, room, processes))
            leak = trend.find_leak(self._samples)
            if leak:
                self._handle_leak(leak, limit, max(room, 0))
            if self._history and (record or now - self._recorded_at >= _RECORD_SECONDS):
                self._recorded_at = now
                charge, commit_limit = commit_charge() or (None, None)
                self._history.add(
                    "sample",
                    job=sum(process.bytes for process in processes),
                    processes=len(processes),
                    used=limit.used,
                    limit=limit.total,
                    limit_name=limit.name,
                    commit=charge,
                    commit_limit=commit_limit,
                )
                self._history.flush()

    def _watch(self) -> None:
        is_primary = self._history is not None  # one process is enough to watch the time limit
        end = (slurm.job_end_time() if is_primary else None) or math.inf
        pause = 0.0
        while not self._stop.wait(pause):
            if end - time.time() < self._margin():
                log.warning("SLURM ends this job in %s, so it saves now.", format_duration(max(0, end - time.time())))
                self._save_soon()
                end = math.inf
            began = time.thread_time()
            if not self._is_saving():
                self.sample()
            pause = max(_SHORTEST_PAUSE, min(_LONGEST_PAUSE, _PAUSE_PER_COST * (time.thread_time() - began)))

    def _margin(self) -> float:
        """How long before the end to request a save: time for a train step, a save in flight and one more."""
        return _MARGIN_SECONDS + 3 * (self._preflight.save_seconds or _MARGIN_SECONDS)

    def _handle_leak(self, leak: trend.Leak, limit: Limit, room: int) -> None:
        """Warns of a leak, and requests a save if time is short. Each is repeated when the free memory has halved."""
        if room < self._room_at_warning / 2:
            self._room_at_warning = room
            growing = [f"{printable(one.name)} (pid {one.pid}, +{format_size(one.bytes)})" for one in leak.growing[:5]]
            log.warning(
                "Memory use is growing by %s a minute. In about %s a save will no longer fit under %s (%s). "
                "Growing: %s. Look there for a leak.",
                format_size(60 * leak.bytes_per_second),
                format_duration(leak.seconds_left),
                limit.name,
                format_size(limit.total),
                ", ".join(growing) or "processes outside this job",
            )
        if leak.seconds_left < self._margin() and 0 < room < self._room_at_save / 2:
            self._room_at_save = room
            self._save_soon()
