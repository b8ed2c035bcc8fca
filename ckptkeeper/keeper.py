"""The facade: it wires the parts together, and holds no algorithm."""

import logging
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

from ckptkeeper.arrays.tracking import Tracker
from ckptkeeper.config.files import read_config
from ckptkeeper.config.settings import DEFAULT_SIGNALS, Settings
from ckptkeeper.errors import (
    InsufficientDisk,
    InsufficientMemory,
    RunLocked,
    StorageError,
)
from ckptkeeper.hosts.cluster import join_cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.processes import Presence
from ckptkeeper.memory.projection import Projection
from ckptkeeper.restoring import targets
from ckptkeeper.restoring.matching import Options
from ckptkeeper.restoring.resuming import Resumer
from ckptkeeper.run.opening import StepChoice
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.run import Run
from ckptkeeper.run.writer import Writer
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.planner import Planner
from ckptkeeper.saving.reports import SaveHandle, SaveReport
from ckptkeeper.saving.save import OrbaxMetadata
from ckptkeeper.saving.saver import Saver
from ckptkeeper.storage import Location, open_store
from ckptkeeper.triggers import lifetime
from ckptkeeper.triggers.monitor import Monitor
from ckptkeeper.triggers.preemption import Preemption
from ckptkeeper.triggers.schedule import Schedule
from ckptkeeper.triggers.signals import SignalListener
from ckptkeeper.units import Duration, Size

log = logging.getLogger("ckptkeeper")


class Keeper:
    """The one writer of a run. It works with or without `with`.

    On several hosts, every process opens it and makes the same calls.

    Args:
        directory: The run's folder, or a `gs://` or `s3://` URL.
        keep: The retention policy, which is stored. None keeps the stored one; with none stored, all steps stay.
        save_every: For `maybe_save`: a number of steps, or a duration like "15m".
        host_budget: A ceiling on extra host memory. "auto" is up to one copy of the state, and at most half of
            this process's share of the free memory.
        device_budget: A ceiling on extra memory on each device. "auto" is half of what is spare; 0 is none.
        memory_limit: A cap on the job's total memory on this host, on top of the limits that are detected.
        signals: The signals that mean preemption.
        grace: How long the scheduler waits after the signal.
        on_save: Called with each save's report, on a background thread.
        link_unchanged: Shares unchanged arrays between steps, as hard links.
        lock_timeout: How long to wait for another writer to finish.
        host_timeout: How long to wait for the job's other processes.
        step_name: How step folders are named: "{}", "{:08}" or "checkpoint_{}".
    """

    def __init__(
        self,
        directory: Location,
        *,
        keep: Keep | Mapping[str, Any] | None = None,
        save_every: Duration | None = None,
        host_budget: Size = "auto",
        device_budget: Size = "auto",
        memory_limit: Size | None = None,
        signals: Iterable[int | str] | int | str = DEFAULT_SIGNALS,
        grace: Duration | None = None,
        on_save: Callable[[SaveReport], object] | None = None,
        link_unchanged: bool = False,
        lock_timeout: Duration = Settings.lock_timeout,
        host_timeout: Duration = Settings.host_timeout,
        step_name: str = Settings.step_name,
    ) -> None:
        given = locals()
        self._settings = settings = Settings.parse({name: given[name] for name in Settings.__annotations__})
        if on_save is not None and not callable(on_save):
            raise TypeError(f"on_save={on_save!r} must be a function that takes a save's report.")
        self._store = store = open_store(directory)
        self.directory = store.url
        lifetime.close_previous(store.url)
        self._cluster = cluster = join_cluster(settings.host_timeout)
        self._run = Run(store)
        self._writer: Writer | None = None
        self._tracker = Tracker()
        self._polling = False
        self.closed, self._pid = False, os.getpid()
        with ExitStack() as self._resources:
            presence = Presence(store.url)
            self._resources.callback(presence.close)
            self._preflight = Preflight(store, settings, presence.peers)
            self._schedule = Schedule(settings, cluster)
            listener = SignalListener(self._schedule.requests)
            self._resources.callback(listener.close)  # after the lock is released, since it may end the process
            self._resources.callback(self._schedule.requests.close)
            lock = cluster.on_primary("open", self._open_writer)
            cluster.agree("shared", lambda: self._require_shared(lock))
            self._monitor = Monitor(self._preflight, self._writer and self._run.memory, self._schedule.save_soon)
            self._resources.callback(self._monitor.stop)
            self._planner = Planner(self._preflight, self._writer, cluster.processes, settings.device_budget)
            self._saver = Saver(store, self._writer, cluster, self._planner, self._monitor, settings, on_save)
            self._resumer = Resumer(store, self._writer, cluster, self._preflight)
            self._preemption = Preemption(
                self._run, cluster, self._saver, self._schedule, listener, self._preflight, settings
            )
            self._resources.callback(self._preemption.close)
            self._resources = self._resources.pop_all()
        lifetime.register(store.url, self.close)

    @classmethod
    def from_config(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads the settings, and `directory`, from a TOML file. Keywords override it."""
        values = read_config(file) | overrides
        if "directory" not in values:
            raise ValueError(f'{file}: it names no directory. Add directory = "runs/name", or pass directory=.')
        return cls(**values)

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        custom_metadata: Mapping[str, Any] | None = None,
        orbax_metrics: Any = None,
    ) -> SaveHandle:
        """Saves a pytree, or `Items`. Once this returns, the caller may donate or overwrite all that it passed.

        The last two arguments are JSON for stock Orbax's readers: the step's custom metadata, and what its `best_fn`
        is given in the place of the flattened `metrics`.
        """
        self._check_open()
        step = _step_number(step)
        for_orbax = OrbaxMetadata(custom_metadata or {}, orbax_metrics)
        handle = self._saver.save(step, state, metrics or {}, for_orbax, self._tracker.capture)
        self._schedule.saved(step)
        return handle

    def maybe_save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None, force: bool = False
    ) -> SaveHandle | None:
        """Call after every train step. Saves if a save is due; on preemption it saves, waits and raises `Preempted`."""
        due = self._poll(step)
        if self._schedule.signal:
            earlier = self._saver.handle
            self._preemption.respond(step, lambda: self.save(step, state, metrics=metrics))
            if self._saver.handle is not earlier:  # another Keeper of this loop has yet to save, and will raise
                return self._saver.handle
            due = False
        self._saver.raise_failure()
        if not (due or force) or step == self._saver.newest:
            return None
        try:
            return self.save(step, state, metrics=metrics)
        except (InsufficientMemory, InsufficientDisk) as refusal:
            # A note marks an error from a save that had begun, which is a failure and not a refusal.
            if force or hasattr(refusal, "__notes__") or not self._schedule.refused(step):
                raise
            log.warning("Step %d was not saved, and another try follows soon. %s", step, refusal)
            return None

    def is_due(self, step: int, *, catch_signals: bool = True) -> bool:
        """For a loop that calls `save` itself: whether `maybe_save` would save now. Call it once for each step.

        With `catch_signals`, it is then up to the caller to check `preempted`, save, and exit.
        """
        due = self._poll(step, catch_signals)
        if self._schedule.signal:
            self._preemption.leave_to_caller(step, self._schedule.signal)
        return due and step != self._saver.newest

    def resume(
        self, init: Any, *, shardings: Any = None, partial: bool = False, cast: bool = False, in_place: bool = False
    ) -> tuple[Any, int]:
        """The newest intact step's state and its number, or in an empty run the initial state and 0.

        `init` is a state, or a function without arguments that makes one. If there is a checkpoint, the function is
        only traced. Raises now if the first save would be refused.
        """
        self.wait()
        handed_over = [init]
        del init  # so that a state that the caller made only for this call can be freed
        options = Options(shardings=shardings, partial=partial, cast=cast, in_place=in_place)
        state, resumed = self._resumer.resume(handed_over, options, self._tracker)
        if resumed is not None:
            self._saver.newest = resumed
        step = resumed or 0
        self._planner.untrained = {0, step}
        self._schedule.saved(step)
        self._cluster.agree("preflight", lambda: self.preflight(state).check())
        return state, step

    def restore(
        self,
        target: Any = None,
        *,
        step: StepChoice = None,
        subtree: str | None = None,
        shardings: Any = None,
        partial: bool = False,
        cast: bool = False,
        dtype: Any = None,
        numpy: bool = False,
        in_place: bool = False,
    ) -> Any:
        """One step's state, as `ckptkeeper.load` gives it. Never falls back to another step."""
        self.wait()
        options = Options(shardings, partial, cast, dtype, numpy, in_place)
        state, restored = self._resumer.restore(target, step, subtree, options)
        self._planner.untrained.add(restored)
        return state

    def preflight(self, state: Any) -> Projection:
        """What saving `state`, which may be abstract, would take on this host now. Has `.ok`; prints as a table."""
        return self._planner.project(
            FlatState(targets.trace(state) if targets.is_initializer(state) else state, abstract=True)
        )

    def track(self, **objects: Any) -> None:
        """Saves these data iterators or random generators with each step, for `resume` to put back."""
        self._tracker.add(objects)

    def record(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to a step that is saved already. They count from the next prune on."""
        numbers = self._saver.numbers(metrics)
        self._edit(step, lambda number: self._run.add_metrics(number, numbers))

    def pin(self, step: int, note: str = "") -> None:
        """Keeps a step, whole, whatever the policy says."""
        self._edit(step, lambda number: self._run.pin(number, note))

    def unpin(self, step: int) -> None:
        self._edit(step, self._run.unpin)

    def rewind(self, step: int) -> None:
        """Sets aside, without deleting them, the steps after `step`. `rewind(0)` is allowed in any run."""
        self.wait()
        self._cluster.on_primary("rewind", lambda: self._writer.rewind(_step_number(step)) if self._writer else None)
        self._saver.newest = step or None
        self._schedule.saved(step)

    def delete(self, step: int) -> None:
        """Deletes one step now, even the newest, unless it is pinned or is not this run's."""
        self.wait()
        self._cluster.on_primary("delete", lambda: self._writer.delete(_step_number(step)) if self._writer else None)
        if self._saver.newest == step:
            self._saver.newest = None

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        self._saver.raise_failure()
        return sorted({step.step for step in Run(self._store).listing().steps})

    @property
    def preempted(self) -> bool:
        """Whether a signal has come: time to cut an evaluation short and call `maybe_save`."""
        return self._preemption.signalled

    def wait(self) -> None:
        """Until the save in flight is durable and pruned steps are deleted. Raises if that save failed."""
        self._check_open()
        self._saver.wait_for_commit()
        if self._writer:
            self._writer.wait()
        self._preemption.record()

    def close(self) -> None:
        """Waits, and gives up the run and the signal handlers. Raises if the last save failed."""
        if not self.closed and self._pid == os.getpid():  # a forked child must not give up its parent's run
            with self._resources:
                try:
                    self._saver.wait_for_commit()
                finally:
                    self.closed = True
                    lifetime.unregister(self.directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _open_writer(self) -> str:
        self._writer = writer = Writer(self._run, self._settings.keep, self._settings.lock_timeout)
        self._resources.callback(writer.close)
        if writer.newest and not writer.newest.thinned:
            self._preflight.learn(writer.newest.size, writer.newest.save_seconds)
        return writer.lease.holder.key

    def _require_shared(self, lock: str) -> None:
        if not self._store.exists(lock):
            raise StorageError(f"{self.directory} is not the folder that process 0 sees. Use storage that all share.")

    def _check_open(self) -> None:
        if self.closed:
            raise RunLocked(f"This Keeper is closed, or a newer one has opened {self.directory}. Use an open one.")

    def _poll(self, step: int, catch_signals: bool = True) -> bool:
        self._check_open()
        if not self._polling:
            self._polling = True
            self._schedule.requests.start()
            self._monitor.start()
        if catch_signals:
            self._preemption.watch(step)
        return self._schedule.is_due(step)

    def _edit(self, step: int, change: Callable[[int], None]) -> None:
        self._check_open()
        handle = self._saver.handle
        if handle and handle.step == step:
            self._saver.wait_for_commit()
        self._saver.raise_failure()
        if self._writer:
            change(_step_number(step))


def _step_number(step: int) -> int:
    if isinstance(step, bool) or not 0 <= (number := operator.index(step)) < 2**63:
        raise ValueError(f"A step is a whole number from 0 up, not {step!r}.")
    return number
