"""Following a run as it trains, with a lease that tells its pruner which steps are still to be seen."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing

from ckptkeeper.errors import CheckpointError, RunLocked
from ckptkeeper.run import layout, lease
from ckptkeeper.run.lease import Position
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step

log = logging.getLogger("ckptkeeper")

POLL_SECONDS = 1.0
BUCKET_POLL_SECONDS = 5.0  # each request is billed


def watch(run: Run, after: int | None, timeout: float) -> Iterator[int]:
    """Yields the steps after `after`, or from the newest on, until none has come for `timeout` seconds."""
    is_bucket = run.store.commits.missing_file(())  # mounted or not, it commits by marker
    pause = BUCKET_POLL_SECONDS if is_bucket else POLL_SECONDS
    with closing(_Watcher(run, after)) as watcher:
        deadline = time.monotonic() + timeout
        while True:
            step = watcher.next_step()
            if step:
                with run.reading(step.step):
                    yield step.step
                watcher.move_past(step)
                deadline = time.monotonic() + timeout
            elif time.monotonic() < deadline:
                time.sleep(max(0, min(pause, deadline - time.monotonic())))
            else:
                return


class _Watcher:
    def __init__(self, run: Run, after: int | None) -> None:
        self._run = run
        self._position = Position(0 if after is None else after + 1)
        self._starts_at_newest = after is None
        self._steps: list[Step] = []
        self._last_seen: Step | None = None
        self._leases: list[lease.Lease] = []
        """The newest is in force. An older one is only here until that is."""
        self._has_warned = False

    def next_step(self) -> Step | None:
        self._hold_position()
        self._steps = [step for step in self._list() if not step.damage]
        if self._starts_at_newest and self._steps:
            self._position = Position(self._steps[-1].step)
            self._hold_position()
        self._starts_at_newest = False
        return next(filter(self._position.awaits, self._steps), None)

    def move_past(self, seen: Step) -> None:
        latest = max(step.saved_at for step in self._steps if step.step <= seen.step)
        self._position, self._last_seen = Position(seen.step + 1, math.ceil(latest * 1000)), seen

    def close(self) -> None:
        for held in self._leases:
            held.release()

    def _list(self) -> list[Step]:
        """Reads only the new steps, unless the last one seen has gone: a rewind may have replaced others too."""
        last = self._last_seen
        if last:
            self._run.forget_steps({last.step})
        listing = self._run.listing(fresh=False)
        now = last and listing.find(last.step)
        if last and not (now and now.saved_at == last.saved_at):
            self._last_seen, listing = None, self._run.listing()
        return listing.steps

    def _hold_position(self) -> None:
        """Makes sure of the lease. Nothing is written until a Keeper has made the run."""
        store = self._run.store
        try:
            if self._is_held() or not store.exists(layout.RUN_ID):
                return
            with self._run.editing():  # so that no prune looks between the old lease and the new
                self._leases.append(lease.Lease(store, self._position.kind))
                self._leases[-1].acquire(None)
                while len(self._leases) > 1:
                    self._leases[0].release()
                    del self._leases[0]
        except (CheckpointError, OSError) as error:
            if not self._has_warned:
                log.warning("The steps of %s may be pruned before this watcher has seen them. %s", store.url, error)
            self._has_warned = True

    def _is_held(self) -> bool:
        if not self._leases or self._leases[-1].holder.kind != self._position.kind:
            return False
        try:
            self._leases[-1].check()
        except RunLocked:
            return False
        return True
