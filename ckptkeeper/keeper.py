"""The `Keeper`: a facade that wires the package's parts together, and holds no algorithm."""

import logging
import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

from ckptkeeper.arrays.items import Items, Tree
from ckptkeeper.arrays.tracking import Tracker
from ckptkeeper.config.files import read_config
from ckptkeeper.config.settings import DEFAULT_SIGNALS, Settings
from ckptkeeper.errors import (
    InsufficientDisk,
    InsufficientMemory,
    RunLocked,
    StorageError,
)
from ckptkeeper.format.contents import Item
from ckptkeeper.format.orbax_files import METRICS_ITEM
from ckptkeeper.format.selecting import Rename
from ckptkeeper.hosts.cluster import join_cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.processes import Presence
from ckptkeeper.memory.projection import Compression, Projection
from ckptkeeper.restoring import targets
from ckptkeeper.restoring.matching import Options
from ckptkeeper.restoring.resuming import Resumer
from ckptkeeper.run.opening import StepChoice
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.run import Run
from ckptkeeper.run.writer import Writer
from ckptkeeper.saving.budgeting import Budgeter
from ckptkeeper.saving.commit import OrbaxMetadata
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.reports import SaveHandle, SaveReport
from ckptkeeper.saving.saver import Saver
from ckptkeeper.storage import Location, open_store
from ckptkeeper.triggers import lifetime
from ckptkeeper.triggers.monitor import Monitor
from ckptkeeper.triggers.preemption import Preemption
from ckptkeeper.triggers.schedule import Schedule
from ckptkeeper.triggers.signals import SignalListener
from ckptkeeper.units import Duration, Size

log = logging.getLogger("ckptkeeper")

_ORBAX_V1_ITEMS = ("state", "pytree", "items")
"""What Orbax's v1 API, Keras and MaxText call a step's only item."""


class Keeper:
    """Saves, resumes and prunes the checkpoints of one training run, as that run's only writer.

    It works with or without `with`, and is closed at exit. Call it from one thread. On several hosts, every process
    opens it and makes the same calls.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, Keeper(folder, keep=Keep(last=2), save_every=10) as keeper:
    ...     state, done = keeper.resume({"w": 0.0})
    ...     for step in range(done + 1, 31):
    ...         handle = keeper.maybe_save(step, {"w": step / 2})
    ...     keeper.wait()
    ...     keeper.steps()
    [20, 30]

    Args:
        directory: The run's folder, or a `gs://` or `s3://` URL.
        keep: The retention policy, which is stored. None keeps the stored one; with none stored, all steps stay.
        save_every: For `maybe_save`: a number of steps, or a duration like "15m".
        host_budget: A ceiling on extra host memory. "auto" is up to one copy of the state, and at most half of
            this process's share of the free memory.
        device_budget: A ceiling on extra memory on each device. "auto" is half of what is spare; 0 is none.
        scratch: A folder on the node's own disk. What does not fit in memory waits there for slow storage, and a
            resume on the same node reads the newest step from there.
        scratch_budget: A ceiling on what this process keeps in `scratch`. "auto" leaves a fifth of that disk free.
        memory_limit: A cap on the job's total memory on this host, on top of the limits that are detected.
        signals: The signals that mean preemption.
        grace: How long the scheduler waits after the signal.
        on_save: Called with each save's report, on a background thread.
        compression: Lossless. "auto" compresses as hard as the cores allow without holding up training or a
            preemption, "max" always compresses hard, and "none" never does.
        link_unchanged: Shares unchanged arrays between steps, as hard links. A bucket copies them instead.
        lock_timeout: How long to wait for another writer to finish.
        host_timeout: How long to wait for the job's other processes.
        step_name: How step folders are named: "{}", "{:08}" or "checkpoint_{}". By default they are named like the
            run's steps, or with plain numbers in a new run.

    Raises:
        RunLocked: Another writer still has the run after `lock_timeout`.
        NewerFormat: A later version of ckptkeeper wrote the run.
        ValueError: A setting is invalid.
    """

    def __init__(
        self,
        directory: Location,
        *,
        keep: Keep | Mapping[str, Any] | None = None,
        save_every: Duration | None = None,
        host_budget: Size = "auto",
        device_budget: Size = "auto",
        scratch: Location | None = None,
        scratch_budget: Size = "auto",
        memory_limit: Size | None = None,
        signals: Iterable[int | str] | int | str = DEFAULT_SIGNALS,
        grace: Duration | None = None,
        on_save: Callable[[SaveReport], object] | None = None,
        compression: Compression = "auto",
        link_unchanged: bool = False,
        lock_timeout: Duration = Settings.lock_timeout,
        host_timeout: Duration = Settings.host_timeout,
        step_name: str | None = Settings.step_name,
    ) -> None:
        given = locals()
        self._settings = settings = Settings.parse({name: given[name] for name in Settings.__annotations__})
        if on_save is not None and not callable(on_save):
            raise TypeError(f"on_save={on_save!r} must be a function that takes a save's report.")
        self._store = store = open_store(directory)
        self.directory = store.url
        lifetime.close_previous(store.url)
        self._cluster = cluster = join_cluster(settings.host_timeout)
        self._run = Run(store, settings.step_name)
        self._writer: Writer | None = None
        self._tracker, self._on_save = Tracker(), on_save
        self._polling = False
        self.closed, self._pid = False, os.getpid()
        self._cleanups: list[Callable[[], None]] = []
        try:
            presence = Presence(store.url)
            self._cleanups.append(presence.close)
            self._scratch = settings.scratch_for(store.url, cluster.process)
            self._preflight = Preflight(store, settings, presence.peers, self._scratch)
            self._schedule = Schedule(settings, cluster)
            listener = SignalListener(self._schedule.requests)
            self._cleanups.append(listener.close)  # after the lock is released, since it may end the process
            self._cleanups.append(self._schedule.requests.close)
            lock = cluster.on_primary("open", self._open_writer)
            cluster.agree("shared", lambda: self._require_shared(lock))
            if self._scratch:  # only now: until the run is ours, an earlier job may be using its part
                self._cleanups.append(self._scratch.close)
                self._scratch.open()
            self._item_name = cluster.on_primary("item name", self._inherited_item_name)
            self._budgeter = Budgeter(self._preflight, self._writer, cluster, settings)
            self._cleanups.append(self._budgeter.preparer.close)
            history, save_soon = self._writer and self._run.memory, self._schedule.save_soon
            self._saver = Saver(
                store,
                self._writer,
                cluster,
                self._budgeter,
                self._scratch,
                self._tracker,
                settings,
                self._after_save,
                save_soon,
                lambda: self.preempted,
            )
            self._monitor = Monitor(self._preflight, history, save_soon, lambda: self._saver.holds_memory)
            self._cleanups.append(self._monitor.stop)
            self._resumer = Resumer(store, self._writer, cluster, self._preflight, settings.link_unchanged)
            self._preemption = Preemption(
                self._run, cluster, self._saver, self._schedule, listener, self._preflight, settings
            )
            self._cleanups.append(self._preemption.close)
        except BaseException:
            self._release()
            raise
        lifetime.register(store.url, self.close)

    @classmethod
    def from_config(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Opens a Keeper with the settings, and the `directory`, in a TOML file.

        Args:
            file: The file's path.
            **overrides: `directory`, or any setting. These win over the file.

        Returns:
            The open Keeper.

        Raises:
            ValueError: A setting is unknown or invalid, or no directory is named.

        Example::

            keeper = ck.Keeper.from_config("keeper.toml", directory="runs/pi0")
        """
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
        """Starts to save a step, after waiting for the previous save.

        Once this returns, the caller may donate or overwrite all that it passed. Writing goes on in the background,
        and an error there is raised by the next call on this Keeper.

        Args:
            step: A whole number, later than the run's newest step.
            state: A pytree, or `Items`.
            metrics: Single numbers by name, for `Best` rules and reports. Nested dicts give names like `eval/loss`.
            custom_metadata: JSON that stock Orbax's readers get as the step's custom metadata.
            orbax_metrics: JSON that stock Orbax's `best_fn` gets in the place of `metrics`.

        Returns:
            A handle, whose `result()` waits until the step is durable and returns a report.

        Raises:
            StepExists: The run already has this step or a later one.
            StateMismatch: The state is empty, or a leaf cannot be stored.
            InsufficientMemory, InsufficientDisk: The save would not fit. After a preemption signal, it is tried
                however little memory is free.
            RunLocked: This Keeper is closed, or another writer has taken the run.
            StorageError: The storage, or another host, kept failing.

        Example::

            report = keeper.save(100, state, metrics={"loss": loss}).result()
        """
        self._check_open()
        step = _step_number(step)
        if self._item_name and not isinstance(state, Items):
            state = Items(**{self._item_name: Tree(state)})
        for_orbax = OrbaxMetadata(custom_metadata or {}, orbax_metrics)
        handle = self._saver.save(step, state, metrics or {}, for_orbax)
        self._schedule.saved(step)
        return handle

    def maybe_save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None, force: bool = False
    ) -> SaveHandle | None:
        """Saves if a save is due. Call it after every train step.

        A save is due at each `save_every`, before SLURM's time limit, before a leak uses up the memory, and on
        preemption. The first call installs the signal handlers. If one loop calls several Keepers, all of them save
        before the last raises `Preempted`.

        Args:
            step, state, metrics: As for `save`. Neither `state` nor `metrics` is touched unless a save is due.
            force: Saves even if no save is due, unless this step was just saved or resumed.

        Returns:
            The save's handle, or None if none was started.

        Raises:
            Preempted: The job was told to stop, and its last save is durable.
            InsufficientMemory, InsufficientDisk: A forced save, or the third in a row, would not fit. Other refusals
                are logged, and the save is soon tried again.
            CheckpointError: As for `save`, or the previous save failed.

        Example::

            for step in range(done + 1, total + 1):
                state, loss = train_step(state, next(batches))
                keeper.maybe_save(step, state, metrics={"loss": loss}, force=step == total)
        """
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
        """Returns whether `maybe_save` would save now, for a loop that calls `save` itself.

        Args:
            step: The current step. Call this once for each.
            catch_signals: Installs the signal handlers. The caller must then check `preempted`, save, and exit.

        Example::

            if keeper.is_due(step):
                keeper.save(step, build_state())
                if keeper.preempted:
                    raise SystemExit(143)
        """
        due = self._poll(step, catch_signals)
        if self._schedule.signal:
            self._preemption.leave_to_caller(step, self._schedule.signal)
        return due and step != self._saver.newest

    def resume(
        self, init: Any, *, shardings: Any = None, partial: bool = False, cast: bool = False, in_place: bool = False
    ) -> tuple[Any, int]:
        """Restores the newest intact step, or starts a new run.

        A damaged step is passed over and set aside, not deleted. Tracked objects get their saved state. A leaf of
        `init` that only stands in for a later value (a Python number, a NumPy array that jit has replaced, an empty
        list) comes back as it was saved.

        Args:
            init: The initial state, or a function without arguments that makes it. If there is a checkpoint, the
                function is only traced, so two states are never held.
            shardings: One sharding, or a tree of them that is a prefix of the state. It places a new state too.
            partial: Lets the state differ from the saved one. New leaves get their initial values, and saved leaves
                that `init` lacks are dropped. A warning names both.
            cast: Converts saved leaves to the dtypes of `init`.
            in_place: Fills the NumPy arrays of `init` where they are, and deletes its JAX arrays before reading.

        Returns:
            The state and its step. In an empty run, the initial state and 0.

        Raises:
            StateMismatch: `init` does not match the saved state. It lists every difference.
            DamagedCheckpoint: The run has steps, and none is intact.
            InsufficientMemory, InsufficientDisk: The restore, or the first save after it, would not fit.

        Example::

            state, done = keeper.resume(lambda: {"w": jnp.zeros(3)})
            for step in range(done + 1, 1001):
                state = train_step(state)
                keeper.maybe_save(step, state)
        """
        self.wait()
        handed_over = [init]
        del init  # so that a state that the caller made only for this call can be freed
        options = Options(shardings=shardings, partial=partial, cast=cast, in_place=in_place)
        state, resumed, stored = self._resumer.resume(handed_over, options, self._tracker)
        step = resumed.step if resumed else 0
        if resumed:
            self._saver.newest = step
        self._budgeter.untrained = {0, step}
        self._schedule.saved(step)
        self._cluster.agree("preflight", lambda: self._saver.expect(state, resumed, stored))
        return state, step

    def restore(
        self,
        target: Any = None,
        *,
        step: StepChoice = None,
        subtree: str | None = None,
        rename: Rename = None,
        shardings: Any = None,
        partial: bool = False,
        cast: bool = False,
        dtype: Any = None,
        numpy: bool = False,
        in_place: bool = False,
    ) -> Any:
        """Returns one step's state, after waiting for the save in flight.

        Unlike `resume`, it never falls back to another step, and leaves tracked objects alone.

        Args:
            target: A state, real or abstract, whose structure the result takes. Without one, dicts and lists.
            step: A number, "latest" (the default) or "best".
            subtree, rename, shardings, partial, cast, dtype, numpy, in_place: As for `ckptkeeper.load`.

        Returns:
            The state.

        Raises:
            NoCheckpoint: There is no such step or subtree.
            StateMismatch: The target does not match the saved state.
            DamagedCheckpoint: The step is damaged.
            InsufficientMemory: The state does not fit on the host or on its devices.

        Example::

            best = keeper.restore(params, step="best", subtree="params")
        """
        self.wait()
        options = Options(shardings, partial, cast, dtype, numpy, in_place, rename)
        state, restored = self._resumer.restore(target, step, subtree, options)
        self._budgeter.untrained.add(restored)
        return state

    def preflight(self, state: Any) -> Projection:
        """Works out what a save would take on this host now, without writing anything.

        Args:
            state: A state, real or abstract, or a function without arguments that makes one.

        Returns:
            A projection, which has `ok` and `peak_bytes`, and prints as a table.

        Raises:
            StateMismatch: A leaf cannot be stored.

        Example::

            print(keeper.preflight(init_state))
        """
        return self._budgeter.project(
            FlatState(targets.trace(state) if targets.is_initializer(state) else state, abstract=True)
        )

    def track(self, **objects: Any) -> None:
        """Saves the state of data iterators or random generators with each step, for `resume` to put back.

        Call it before or after `resume`. The first object under a name gets the saved state; a later one, such as the
        next epoch's iterator, starts as it is. Each process tracks its own objects.

        Args:
            **objects: By name, objects with `get_state` and `set_state`, or with `state_dict` and `load_state_dict`,
                or NumPy's or Python's random generators.

        Raises:
            TypeError: An object is of none of these kinds.
            StateMismatch: The resumed step's tracked objects were saved by another number of processes.

        Example::

            keeper.track(batches=batches, rng=np.random.default_rng(0))
        """
        self._tracker.add(objects)

    def record(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to a step that is saved already. They count from the next prune on.

        Args:
            step: The step. If it is still being saved, this waits for it.
            metrics: As for `save`. They replace earlier values of the same names.

        Raises:
            NoCheckpoint: The step has been pruned, was never saved, or is not this run's.

        Example::

            keeper.record(100, {"eval/loss": evaluate(state)})
        """
        numbers = self._saver.numbers(metrics)
        self._edit(step, lambda number: self._run.add_metrics(number, numbers))

    def pin(self, step: int, note: str = "") -> None:
        """Keeps a step, with all its items, whatever the policy says.

        Args:
            step: The step. If it is still being saved, this waits for it.
            note: Why it is kept, for `ckptkeeper inspect` to show.

        Raises:
            NoCheckpoint: There is no such step.

        Example::

            keeper.pin(600, "in the paper")
        """
        self._edit(step, lambda number: self._run.pin(number, note))

    def unpin(self, step: int) -> None:
        """Removes the pin from `step`, if it has one. The policy applies to it again from the next prune on.

        Raises:
            NoCheckpoint: There is no such step.

        Example::

            keeper.unpin(600)
        """
        self._edit(step, self._run.unpin)

    def rewind(self, step: int) -> None:
        """Moves the steps after `step` to `.ckptkeeper/aside/`, without deleting them. Call it before `resume`.

        Args:
            step: The step to go on from. 0 sets every step aside, so that the run starts afresh.

        Raises:
            NoCheckpoint: There is no such step, or it is thinned or damaged.

        Example::

            keeper.rewind(700)
            state, done = keeper.resume(init_state)
        """
        self.wait()
        self._cluster.on_primary("rewind", lambda: self._writer.rewind(_step_number(step)) if self._writer else None)
        self._saver.newest = step or None
        self._schedule.saved(step)

    def delete(self, step: int) -> None:
        """Deletes `step` now, whatever the policy says, even if it is the newest.

        Raises:
            NoCheckpoint: There is no such step.
            CheckpointError: The step is pinned, or is not this run's.

        Example::

            keeper.delete(300)
        """
        self.wait()
        self._cluster.on_primary("delete", lambda: self._writer.delete(_step_number(step)) if self._writer else None)
        if self._saver.newest == step:
            self._saver.newest = None

    def steps(self) -> list[int]:
        """Returns the committed steps, oldest first. A save in flight is not among them.

        Raises:
            CheckpointError: The last save failed.

        Example::

            newest = max(keeper.steps(), default=None)
        """
        self._saver.raise_failure()
        return sorted({step.step for step in self._run.listing(fresh=False).steps})

    @property
    def preempted(self) -> bool:
        """Whether a preemption signal has come. On several hosts, it turns true on all at the same step.

        Example::

            for batch in eval_batches:
                if keeper.preempted:
                    break  # and go on to `maybe_save`
        """
        return self._preemption.signalled

    def wait(self) -> None:
        """Waits until the save in flight is durable and pruned steps are deleted.

        Raises:
            CheckpointError: That save failed.

        Example::

            keeper.save(100, state)
            keeper.wait()
        """
        self._check_open()
        self._saver.wait_for_commit()
        if self._writer:
            self._writer.wait()
        self._preemption.record()

    def close(self) -> None:
        """Waits for the save in flight, and releases the run and the signal handlers.

        A `with` block and the interpreter's exit call this, and further calls do nothing. A signal that came after the
        last `maybe_save` then takes effect.

        Raises:
            CheckpointError: The last save failed.
        """
        if self._pid != os.getpid():  # a forked child must not give up its parent's run
            return
        # After a Ctrl-C in here, the save in flight goes on, and the next call or the exit handler does the rest.
        try:
            self._saver.wait_for_commit()
        except Exception:
            self._release()
            raise
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _release(self) -> None:
        """Runs the cleanups, newest first. They can be run again, and are forgotten only once all have run."""
        self.closed = True
        if self._cleanups:
            with ExitStack() as stack:
                for cleanup in self._cleanups:
                    stack.callback(cleanup)
            self._cleanups = []
            lifetime.unregister(self.directory)

    def _open_writer(self) -> str:
        self._writer = writer = Writer(self._run, self._settings.keep, self._settings.lock_timeout)
        self._cleanups.append(writer.close)
        if writer.newest and not writer.newest.thinned:
            self._preflight.learn(writer.newest.plain_bytes or writer.newest.size, writer.newest.save_seconds)
        return writer.lease.holder.key

    def _inherited_item_name(self) -> str | None:
        """The name under which Orbax's v1 API looks for the state, if the run's newest step has it."""
        newest = self._writer.newest if self._writer else None
        names = [name for name in newest.items if name != METRICS_ITEM] if newest else []
        return names[0] if len(names) == 1 and names[0] in _ORBAX_V1_ITEMS else None

    def _require_shared(self, lock: str) -> None:
        """Checks that this process sees the lock file that the primary has just made."""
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
        due, seconds_left = self._schedule.is_due(step), self._schedule.seconds_until_due(step)
        if math.isfinite(seconds_left):
            self._budgeter.preparer.expect(seconds_left)
        return due

    def _after_save(self, report: SaveReport, items: Mapping[str, Item]) -> None:
        self._monitor.sample(record=True)
        self._resumer.check_first_save(items, report.step)
        try:
            if self._on_save:
                self._on_save(report)
        except Exception:
            log.exception("on_save failed for step %d, which is safely saved.", report.step)

    def _edit(self, step: int, change: Callable[[int], None]) -> None:
        """Has the primary call `change` on a step, once that step is committed."""
        self._check_open()
        handle = self._saver.handle
        if handle and handle.step == step:
            self._saver.wait_for_commit()
        self._saver.raise_failure()
        if self._writer:
            change(_step_number(step))


def _step_number(step: int) -> int:
    number = operator.index(step)
    if isinstance(step, bool) or not 0 <= number < 2**63:
        raise ValueError(f"A step is a whole number from 0 up, not {step!r}.")
    return number
