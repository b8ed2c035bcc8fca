"""Orbax's `CheckpointManager` interface. It translates; `Keeper` saves and prunes."""

import functools
import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from ckptkeeper.config.files import read_environment
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import CheckpointError
from ckptkeeper.format.orbax_files import METRICS_ITEM
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.hosts.cluster import Cluster, join_cluster
from ckptkeeper.keeper import Keeper
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax import metadata as metadata_files
from ckptkeeper.orbax import reading
from ckptkeeper.orbax.errors import NoCheckpoint, StepExists, like_orbax
from ckptkeeper.orbax.handlers import Call, Handlers
from ckptkeeper.orbax.options import refuse_unsupported, step_name, trash_folder, wants_save
from ckptkeeper.orbax.policy import Retention, best_step
from ckptkeeper.orbax.saving import as_items
from ckptkeeper.orbax.statistics import restore_entry, save_entry
from ckptkeeper.orbax.steps import Steps, read_metrics
from ckptkeeper.orbax.writing import ManagerKeeper
from ckptkeeper.saving.reports import SaveHandle, SaveReport
from ckptkeeper.storage import Location, open_store
from ckptkeeper.triggers.holding import Hold
from ckptkeeper.units import format_duration

log = logging.getLogger("ckptkeeper")


class CheckpointManager(ocp.CheckpointManager):
    """A stand-in for `orbax.checkpoint.CheckpointManager` that saves and prunes through a `Keeper`.

    It becomes the run's writer only when it first saves, deletes, polls for preemption or is asked for `keeper`, so
    an evaluator can open a live trainer's folder. Its errors derive from both ckptkeeper's and Orbax's classes.

    Args:
        directory: The run's folder, or a `gs://` or `s3://` URL.
        checkpointers: Orbax's older way to declare items: a `Checkpointer`, or a dict of them.
        options: Orbax's `CheckpointManagerOptions`.
        metadata: JSON that describes the whole run. What was stored first stays.
        item_names: The names of the items in each step.
        item_handlers: A handler, or a dict of them by item.
        logger: An Orbax logger, which gets the statistics of each save and restore.
        handler_registry: An Orbax registry of handlers.
        **settings: Any `Keeper` setting. They also come from `CKPTKEEPER_*` environment variables; keywords win.

    Raises:
        ValueError: An option cannot be honoured, or a setting is invalid.

    Example::

        with CheckpointManager("runs/a", options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
            manager.save(1, args=ocp.args.StandardSave(state))
            state = manager.restore(None, args=ocp.args.StandardRestore(state))
    """

    def __init__(
        self,
        directory: Location,
        checkpointers: Any = None,
        options: Any = None,
        metadata: Mapping[str, Any] | None = None,
        item_names: Sequence[str] | None = None,
        item_handlers: Any = None,
        logger: Any = None,
        handler_registry: Any = None,
        **settings: Any,
    ) -> None:
        self._options = options = options or ocp.CheckpointManagerOptions()
        if not options.read_only:
            refuse_unsupported(options)
        self._handlers = Handlers(checkpointers, item_names, item_handlers, handler_registry)
        self._on_save = settings.pop("on_save", None)
        timeout = options.async_options.timeout_secs if options.async_options else None
        self._keeper_settings: dict[str, Any] = {"step_name": step_name(options), "host_timeout": timeout}
        self._keeper_settings |= read_environment() | settings
        self._settings = Settings.parse(self._keeper_settings)
        self._retention = Retention(options, self._settings.keep)
        self._directory = epath.Path(directory)
        self._logger = ocp.logging.StandardLogger() if logger is None else logger
        self._root_metadata = metadata if options.save_root_metadata or options.read_only else None
        self._store = store = open_store(directory)
        self._trash = trash_folder(options, store)
        self._hold: Hold | None = Hold(self._settings.grace) if self._settings.signals else None
        """For a program that does not ask `reached_preemption`. None once a signal has been passed on."""
        self._is_holding = self._warned_of_signals = self._owes_signal = False
        self._saved_for_signal: int | None = None
        self._keeper: ManagerKeeper | None = None
        self._handle: SaveHandle | None = None
        self._commit_times: dict[int, float] = {}
        self._catches_signals = self._warned_of_skip = False
        self._declined_step: int | None = None
        self._preempted_step: int | None = None
        folder = store.local_path("")
        if options.create and folder:
            folder.mkdir(parents=True, exist_ok=True)
        if self._root_metadata is not None and not options.read_only and not jax.process_index():
            metadata_files.write_root(store, self._root_metadata)
        self._steps = Steps(store, self._settings.step_name or "{}")
        # This lists the run now, while every process still sees the same. Any later step is another writer's.
        self._last_expected_step = max(self.all_steps(), default=-1)

    @property
    def directory(self) -> epath.Path:
        """The run's folder."""
        return self._directory

    @property
    def keeper(self) -> Keeper:
        """The `Keeper` underneath, as in `manager.keeper.pin(100)`. On several hosts, every process asks for it.

        Raises:
            ValueError: The manager is `read_only`.
            RunLocked: Another writer has the run.
        """
        if self._options.read_only:
            raise ValueError("A read_only manager has no Keeper. Use ckptkeeper.load, or the command line.")
        keeper = self._open()
        self._steps.keeper_is_shared = True
        self.reload()  # the caller may be about to change the run
        return keeper

    def all_steps(self, read: bool = False) -> list[int]:
        """Returns the steps, oldest first, with the one that is being saved.

        Args:
            read: Lists the folder again, to see what other processes have changed.
        """
        if read:
            self.reload()
        return [info.step for info in self._steps.infos]

    def latest_step(self) -> int | None:
        """Returns the newest step, or None. After `restore(None)`, that is the step that was restored."""
        return self._steps.latest

    def best_step(self) -> int | None:
        """Returns the step that `best_fn` ranks first, or without that option the newest. None if there is none."""
        return best_step(self._steps.infos, self._options) if self._options.best_fn else self.latest_step()

    def reload(self) -> None:
        """Lists the folder again, to see what other processes have changed."""
        self._steps.forget()

    def reached_preemption(self, step: int) -> bool:
        """Returns whether the job has been told to stop. Call it at every step, on every process.

        From the first call on, a signal no longer ends the process. When this returns True, the caller must exit.

        Args:
            step: The current step.

        Example::

            manager.save(step, args=ocp.args.StandardSave(state))  # a preemption makes it save
            if manager.reached_preemption(step):
                manager.wait_until_finished()
                raise SystemExit(143)
        """
        step = int(step)
        self._catches_signals = not self._options.read_only
        if self._is_holding and self._keeper:
            self._keeper.stop_holding()
        self._hold, self._is_holding, self._owes_signal = None, False, False
        self._poll(step)
        # A signal that comes just after `save` has passed over this step must not end the job without a save.
        return self._preempted_step == step and step != self._declined_step

    def should_save(self, step: int) -> bool:
        """Returns whether `save` would save `step`: because of the options, `save_every` or a preemption."""
        step = int(step)
        if self._options.read_only:
            return False
        if self._is_too_old(step):
            if self._is_holding:
                self._poll(step)
            if self._owes_signal:
                self._pass_signal_on()  # there is nothing to save
            return False
        due = self._poll(step)
        in_flight = self.latest_step() if self.is_saving_in_progress() else None
        wanted = wants_save(self._options, step, self._steps, in_flight, self._preempted_step == step) or due
        self._declined_step = None if wanted else step
        if self._hold and not wanted:
            self._hold.note_declined()
        return wanted

    def save(
        self,
        step: int,
        items: Any = None,
        save_kwargs: Any = None,
        metrics: Any = None,
        force: bool | None = False,
        args: Any = None,
        custom_metadata: dict[str, Any] | None = None,
    ) -> bool:
        """Starts a save, if one is due. Once this returns, the caller may donate or overwrite all that it passed.

        Args:
            step: The step's number.
            items: Orbax's older way to pass what is saved: a value, or a dict of them by item.
            save_kwargs: Keywords for the handlers of `items`.
            metrics: What `best_fn` is given. Its single numbers are also recorded with the step.
            force: Saves even if no save is due.
            args: What to save, such as `ocp.args.StandardSave(state)` or a `Composite`.
            custom_metadata: JSON that is stored with the step.

        Returns:
            Whether the step is being saved. It is not if another job has saved it or a later step meanwhile.

        Raises:
            StepExists: `force` was given for a step that is not later than the newest.
            CheckpointError: As for `Keeper.save`.

        Example::

            manager.save(step, args=ocp.args.StandardSave(state), metrics={"loss": loss})
        """
        if items is None and args is None:
            raise ValueError("Must provide `args` for `save`.")
        self._handlers.infer_single(not isinstance(args, ocp.args.Composite))
        calls = self._handlers.calls(items, save_kwargs, args, saving=True)
        return self._save(int(step), lambda: calls, metrics, bool(force), custom_metadata)

    def _save(
        self, step: int, make_calls: Callable[[], dict[str, Call]], metrics: Any, force: bool, custom_metadata: Any
    ) -> bool:
        """`save`, for every API. After the save for a signal that was held back, that signal takes effect."""
        called_at = time.time()
        if self._options.read_only or not (force or self.should_save(step)):
            return False
        if step == self._saved_for_signal:  # the program's own handler has had the signal since, and wants this step
            return True
        if force and self._hold:
            self._poll(step)
        if not (self._hold and self._owes_signal):
            is_saved = self._start_save(step, make_calls(), metrics, custom_metadata, called_at)
            self._warn_of_signals()
            return is_saved
        self._hold.is_saving = True
        try:
            is_saved = self._start_save(step, make_calls(), metrics, custom_metadata, called_at)
            self.wait_until_finished()
            self._saved_for_signal = step if is_saved else None
            return is_saved
        finally:
            self._pass_signal_on()

    def _overwrite(
        self, step: int, make_calls: Callable[[], dict[str, Call]], metrics: Any, force: bool, custom_metadata: Any
    ) -> bool:
        """Like `_save`, for a step that exists."""
        self.wait_until_finished()
        earlier = [info for info in self._steps.infos if info.step != step]
        if earlier and earlier[-1].step > step:
            if force:
                raise StepExists(
                    f"ckptkeeper cannot honour overwrite=True for step {step}: {self.directory} already has step "
                    f"{earlier[-1].step}. Call keeper.rewind(step) to set the later steps aside."
                )
            return not self._is_too_old(step)
        if not (force or wants_save(self._options, step, SimpleNamespace(infos=earlier), None, False)):
            return False
        calls = make_calls()
        with self._open().replacing(step):
            self.reload()
            self._start_save(step, calls, metrics, custom_metadata, time.time())
            self.wait_until_finished()
        return True

    def _start_save(
        self, step: int, calls: dict[str, Call], metrics: Any, custom_metadata: Any, called_at: float
    ) -> bool:
        self._declined_step = None
        keeper = self._open()
        # A requeued job's predecessor may have committed a later step. That stays, and training catches up with it.
        if step > self._last_expected_step and self._is_too_old(step):
            return False
        self._require_later(step)
        preempted = self._preempted_step == step
        if preempted and not (self._catches_signals or self._owes_signal):
            keeper.note_preemption(step, signal.SIGTERM)
        earlier_failure = None
        if preempted:
            try:
                self.wait_until_finished()
            except CheckpointError as error:
                earlier_failure = error  # raised below, so that it does not cost the last save

        info = self._retention.describe_save(step, metrics)
        metrics_item = calls.pop(METRICS_ITEM).args.item if METRICS_ITEM in calls else None
        state = as_items(calls, keeper.cluster, shared_disk=bool(self._store.local_path("")))
        if self._retention.pin_rules:
            self.wait_until_finished()
            keeper.update_rule_pins(info)
        try:
            with like_orbax():
                self._handle = keeper.save(
                    step,
                    state,
                    metrics={name: float("nan") if value is None else value for name, value in info.recorded.items()},
                    custom_metadata=custom_metadata,
                    orbax_metrics=self._retention.metrics_to_write(info, metrics_item),
                )
        except BaseException:
            self._steps.save_awaited()
            raise
        previous_step, self._last_expected_step = self._last_expected_step, step
        self._steps.save_started(info, self._handle)

        blocking = self._handlers.blocking or not self._options.enable_async_checkpointing
        times = called_at, max(called_at, self._commit_times.pop(previous_step, 0.0)), time.time()
        if blocking or earlier_failure:
            self.wait_until_finished()
        if earlier_failure:
            raise earlier_failure
        self._logger.log_entry(save_entry(step, str(self.directory), times, blocking, preempted))
        return True

    def restore(
        self,
        step: int | None,
        items: Any = None,
        restore_kwargs: Any = None,
        directory: Location | None = None,
        args: Any = None,
    ) -> Any:
        """Restores one step, after waiting for the save in flight.

        Args:
            step: A step's number, or None for the newest intact step. Damaged steps that None passes over are no
                longer reported, and are set aside when this manager becomes the writer.
            items: Orbax's older way to pass targets: one, or a dict of them by item.
            restore_kwargs: Keywords for the handlers of `items`.
            directory: Another run's folder, to read from instead.
            args: What to restore, such as `ocp.args.StandardRestore(target)`. Without it, every item.

        Returns:
            The item, or a `Composite` of several.

        Raises:
            NoCheckpoint: There is no such step. It is also a `FileNotFoundError`.
            KeyError: The step has no such item.
            StateMismatch: The target does not match what was saved. It is also a `ValueError`.
            DamagedCheckpoint: The step that was named is damaged, or with None, every step is.

        Example::

            state = manager.restore(None, args=ocp.args.StandardRestore(state))
            first_step = manager.latest_step() + 1
        """
        read = functools.partial(
            reading.restore_items, handlers=self._handlers, items=items, keywords=restore_kwargs, args=args
        )
        return self._restore(step, read, directory)

    def _restore(
        self, step: int | None, restore: Callable[[Checkpoint, Preflight], Any], directory: Location | None = None
    ) -> Any:
        called_at = time.time()
        self.wait_until_finished()
        steps = self._steps if directory is None else Steps(open_store(directory), self._steps.step_name)

        def read(checkpoint: Checkpoint) -> Any:
            return restore(checkpoint, Preflight(steps.store, self._settings))

        if step is None:
            all_read = self._options.multiprocessing_options.active_processes is None
            cluster = join_cluster(self._settings.host_timeout) if all_read else Cluster()
            step, restored = reading.read_latest(steps, read, cluster)
            if self._keeper and not self._keeper.closed:
                self._keeper.set_aside_damaged()
        else:
            restored = reading.read_numbered(steps, int(step), read)
        self._logger.log_entry(restore_entry(int(step), str(directory or self.directory), called_at))
        return restored

    def delete(self, step: int) -> None:
        """Deletes `step` now. A `read_only` manager only warns.

        Raises:
            NoCheckpoint: There is no such step. It is also a `FileNotFoundError`.
            CheckpointError: Someone has pinned the step.
        """
        if self._options.read_only:
            log.warning("Step %d of %s is not deleted: this manager is read_only.", step, self.directory)
            return
        if step not in self.all_steps():
            raise NoCheckpoint(f"Requested deleting a non-existent step: {step}.")
        keeper = self._open()
        self.wait_until_finished()
        self.reload()
        keeper.make_deletable(int(step))
        with like_orbax():
            keeper.delete(int(step))

    def metadata(self, step: int | None = None) -> Any:
        """Returns Orbax's `StepMetadata` for `step`, or without one the run's `RootMetadata`.

        Raises:
            NoCheckpoint: There is no such step.
            DamagedCheckpoint: The step's metadata is damaged.
        """
        if step is None:
            return metadata_files.read_root(self._store, self._root_metadata or {})
        self.wait_until_finished()
        describe = functools.partial(reading.describe_step, handlers=self._handlers)
        return reading.read_numbered(self._steps, int(step), describe)

    def item_metadata(self, step: int) -> Any:
        """Returns the shapes, dtypes and shardings in `step`, for its item or as a `Composite`. See `metadata`."""
        if step is None:
            raise ValueError("`step` must be provided: `item_metadata` only exists at the checkpoint step level.")
        return self.metadata(step).item_metadata

    def metrics(self, step: int) -> Any:
        """Returns the metrics that were written with `step` for `best_fn` to rank, or None."""
        if self._handle and self._handle.step == step:
            self.wait_until_finished()
        return read_metrics(self._store, self._steps.folder(int(step)))

    def is_saving_in_progress(self) -> bool:
        """Returns whether a save is still being written."""
        return self._handle is not None and not self._handle.done()

    def check_for_errors(self) -> None:
        """Raises the error of a save that has failed, once. It does not wait for a save in flight."""
        if self._handle and self._handle.unseen_error:
            self.wait_until_finished()

    def wait_until_finished(self) -> None:
        """Waits until the save in flight is durable and pruned steps are deleted. Raises if that save failed."""
        try:
            if self._keeper and not self._keeper.closed:
                self._keeper.wait()
        finally:
            self._steps.save_awaited()

    def cancel(self) -> None:
        """Waits for the save in flight, which cannot be cancelled. Orbax does so too when it is too late."""
        self.wait_until_finished()

    def close(self) -> None:
        """Waits for the save in flight, and releases the run and the signal handlers. Raises if that save failed.

        Unless an error or a signal is ending the run, the newest step goes if Orbax's options would not keep it.
        """
        try:
            self.wait_until_finished()
            if self._keeper:
                self._keeper.finish()
        finally:
            if self._keeper:
                self._keeper.close()
            self._handlers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> ManagerKeeper:
        """Becomes the run's writer, unless it is already."""
        if self._keeper is None or self._keeper.closed:
            settings = self._keeper_settings | {"on_save": self._after_commit}
            self._keeper = ManagerKeeper(self._steps, self._retention, settings, self._trash)
            self._steps.save_awaited()
            self.reload()
        return self._keeper

    def _poll(self, step: int) -> bool:
        """Looks for a preemption. Returns whether the Keeper has a reason of its own to save."""
        due = preempted = False
        if self._hold and not self._options.read_only:
            self._hold.note_call(step)
            # This depends on step numbers alone, so all processes begin at the same call.
            self._is_holding |= self._hold.is_every_step and threading.current_thread() is threading.main_thread()
        if self._hold and self._is_holding:
            due, preempted = self._open().is_due_holding(step, self._hold)
            self._owes_signal = preempted
        elif not self._options.read_only and (self._catches_signals or self._settings.save_every):
            keeper = self._open()
            due = keeper.is_due(step, catch_signals=self._catches_signals)
            preempted = due and keeper.preempted
        if preempted or (not self._catches_signals and ocp.utils.reached_preemption(step)):
            self._preempted_step = step
        return due

    def _pass_signal_on(self) -> None:
        assert self._keeper
        self._hold, self._is_holding, self._owes_signal = None, False, False
        try:
            self.wait_until_finished()
        finally:
            self._keeper.pass_signal_on()

    def _warn_of_signals(self) -> None:
        """Call after a save. The program may yet ask `reached_preemption`, so one call alone tells nothing."""
        hold = self._hold
        if hold and hold.stride and not hold.expects_call and not self._warned_of_signals:
            self._warned_of_signals = True
            log.warning(
                "A signal will end this job without a save to %s, because the program calls too seldom: %s. To save "
                "first, call save at every step and leave the interval to Orbax's options, or ask reached_preemption "
                "at every step. If a step takes longer than %s, set `grace` as well.",
                self.directory,
                f"after {hold.stride} steps and {format_duration(hold.gap)}",
                format_duration(hold.patience),
            )

    def _is_too_old(self, step: int) -> bool:
        """Whether the run has this step or a later one. Warns the first time that it has a later one."""
        latest = self.latest_step()
        if latest is None or step > latest:
            return False
        if step < latest and not self._warned_of_skip:
            self._warned_of_skip = True
            log.warning("Step %d is not saved, because %s already has step %d.", step, self.directory, latest)
        return True

    def _require_later(self, step: int) -> None:
        latest = self.latest_step()
        if latest is None or step > latest:
            return
        self.wait_until_finished()  # the save of that step may yet fail
        if step in self.all_steps():
            raise StepExists(f"Checkpoint for step {step} already exists.")
        latest = self.latest_step()
        if latest is not None and step < latest:
            raise StepExists(
                f"ckptkeeper cannot honour force=True for step {step}: {self.directory} already has step {latest}. "
                "Call manager.keeper.rewind(step) to set the later steps aside, or save into another folder."
            )

    def _after_commit(self, report: SaveReport) -> None:
        self._commit_times[report.step] = time.time()
        callback = self._options.async_options and self._options.async_options.post_finalization_callback
        if callback and not jax.process_index():
            callback()
        if self._on_save:
            self._on_save(report)
