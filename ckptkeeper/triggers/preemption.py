"""The save that answers a preemption."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from ckptkeeper.errors import CheckpointError, Preempted
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.run.run import Run
from ckptkeeper.saving.saver import Saver
from ckptkeeper.triggers.schedule import Schedule

log = logging.getLogger("ckptkeeper")


@dataclass(frozen=True)
class LastSave:
    run: Run
    cluster: Cluster
    saver: Saver
    schedule: Schedule
    preflight: Preflight
    grace: float | None

    def make(self, step: int, save: Callable[[], object]) -> BaseException:
        """Returns what to raise: a failed save outranks `Preempted`."""
        assert self.schedule.preemption
        failure = None
        try:
            self.saver.wait_for_commit()
        except CheckpointError as error:
            failure = error  # all the more reason to try once more
        self.schedule.signal_handled()
        if step != self.saver.newest and self.cluster.agree("grace", lambda: bool(failure) or self._has_time(), all):
            save()
        self.saver.wait_for_commit()
        preempted = Preempted(self.schedule.preemption, self.saver.newest or 0)
        name, url = preempted.signal.name, self.run.store.url
        log.warning("Preempted by %s. Step %d is saved in %s.", name, preempted.step, url)
        if self.cluster.is_primary:
            self.run.note("preempt", step=preempted.step, signal=name)
        return failure or preempted

    def _has_time(self) -> bool:
        """False only if a save has finished since the signal, and another would not."""
        signalled_at = self.schedule.signalled_at
        if self.grace is None or self.saver.finished_at < signalled_at:
            return True
        return time.monotonic() + (self.preflight.save_seconds or 0) <= signalled_at + self.grace
