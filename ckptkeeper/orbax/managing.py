"""What the managers of both of Orbax's APIs do with a run: they save when its options say so, through a `Keeper`."""

import logging
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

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
from ckptkeeper.orbax.handlers import Call
from ckptkeeper.orbax.options import refuse_unsupported, step_name, trash_folder, wants_save
from ckptkeeper.orbax.policy import Retention
from ckptkeeper.orbax.preemption import PreemptionWatch
from ckptkeeper.orbax.saving import as_items
from ckptkeeper.orbax.statistics import restore_entry, save_entry
from ckptkeeper.orbax.steps import Steps
from ckptkeeper.orbax.writing import ManagerKeeper
from ckptkeeper.saving.reports import SaveHandle, SaveReport
from ckptkeeper.storage import Location, open_store

log = logging.getLogger("ckptkeeper")


class SaveRequest(NamedTuple):
    step: int
    make_calls: Callable[[], dict[str, Call]]
    metrics: Any
    custom_metadata: Any
    force: bool
    blocking: bool = False


class ManagedRun:
    """It becomes the run's writer only when it must, so that an evaluator can open a live trainer's folder."""

    def __init__(
        self, directory: Location, options: Any, metadata: Any, logger: Any, settings: Mapping[str, Any]
    ) -> None:
        if not options.read_only:
            refuse_unsupported(options)
        self.options, self.directory = options, epath.Path(directory)
        timeout = options.async_options.timeout_secs if options.async_options else None
        self._given = {"step_name": step_name(options), "host_timeout": timeout, **read_environment(), **settings}
        self._on_save = self._given.pop("on_save", None)
        self._settings = Settings.parse(self._given)
        self._retention = Retention(options, self._settings.keep)
        self._logger = ocp.logging.StandardLogger() if logger is None else logger
        self._root_metadata = metadata if options.save_root_metadata or options.read_only else None
        self._store = store = open_store(directory)
        self._trash = trash_folder(options, store)
        self.preemption = PreemptionWatch(self._settings, self._open, read_only=options.read_only)
        self._keeper: ManagerKeeper | None = None
        self.handle: SaveHandle | None = None
        """The latest save's."""
        self._saved_for_signal: int | None = None
        self._commit_times: dict[int, float] = {}
        self._warned_of_skip = False
        folder = store.local_path("")
        if options.create and folder:
            folder.mkdir(parents=True, exist_ok=True)
        if self._root_metadata is not None and not options.read_only and not jax.process_index():
            metadata_files.write_root(store, self._root_metadata)
        self.steps = Steps(store, self._settings.step_name or "{}")
        # This lists the run now, while every process still sees the same. Any later step is another writer's.
        self._last_expected_step = max(self.steps.numbers, default=-1)

    def share_keeper(self) -> Keeper:
        """Returns the Keeper, for a caller who may then change the run at any time."""
        if self.options.read_only:
            raise ValueError("A read_only manager has no Keeper. Use ckptkeeper.load, or the command line.")
        keeper = self._open()
        self.steps.keeper_is_shared = True
        self.steps.forget()
        return keeper

    def root_metadata(self) -> Any:
        return metadata_files.read_root(self._store, self._root_metadata or {})

    @property
    def is_saving(self) -> bool:
        return self.handle is not None and not self.handle.done()

    def caller_knows_of(self, step: int) -> bool:
        """False for a step that a signal made us save, or that a requeued job's predecessor saved."""
        return step <= self._last_expected_step and step != self._saved_for_signal

    def should_save(self, step: int) -> bool:
        if self.options.read_only:
            return False
        if self._is_too_old(step):
            self.preemption.poll_unsavable(step)
            return False
        due = self.preemption.poll(step)
        in_flight = self.steps.latest if self.is_saving else None
        wanted = wants_save(self.options, step, self.steps, in_flight, self.preemption.step == step) or due
        self.preemption.note_answer(step, wanted)
        return wanted

    def save(self, request: SaveRequest, should_save: Callable[[int], bool]) -> bool:
        """A signal that was held back takes effect after its save. `should_save` may be a subclass's."""
        step, called_at = request.step, time.time()
        if self.options.read_only or not (request.force or should_save(step)):
            return False
        if step == self._saved_for_signal:  # the program's own handler has had the signal since, and wants this step
            return True
        if request.force:
            self.preemption.poll_forced(step)
        if not self.preemption.owes_signal:
            is_saved = self._start_save(request, called_at)
            self.preemption.warn_if_unprotected(str(self.directory))
            return is_saved
        with self.preemption.last_save():
            is_saved = self._start_save(request._replace(blocking=True), called_at)
            self._saved_for_signal = step if is_saved else None
            return is_saved

    def overwrite(self, request: SaveRequest) -> bool:
        """Like `save`, for a step that exists. It waits until the new one is durable."""
        step, keeper = request.step, self._open()
        self.wait()
        others = [info for info in self.steps.infos if info.step != step]
        if others and others[-1].step > step:
            if request.force:
                raise StepExists(
                    f"ckptkeeper cannot honour overwrite=True for step {step}: {self.directory} already has step "
                    f"{others[-1].step}. Call keeper.rewind(step) to set the later steps aside."
                )
            return not self._is_too_old(step)
        if not (request.force or wants_save(self.options, step, SimpleNamespace(infos=others), None, False)):
            return False
        with keeper.replacing(step):
            return self._start_save(request._replace(blocking=True), time.time())

    def restore(
        self, step: int | None, restore: Callable[[Checkpoint, Preflight], Any], directory: Location | None = None
    ) -> Any:
        """Calls `restore` on a step, or with None on the newest intact one."""
        called_at = time.time()
        self.wait()
        steps = self.steps if directory is None else Steps(open_store(directory), self.steps.step_name)

        def read(checkpoint: Checkpoint) -> Any:
            return restore(checkpoint, reading.preflight(steps.store, self._settings))

        if step is None:
            all_read = self.options.multiprocessing_options.active_processes is None
            cluster = join_cluster(self._settings.host_timeout) if all_read else Cluster()
            step, restored = reading.read_latest(steps, read, cluster)
            if self._keeper and not self._keeper.closed:
                self._keeper.set_aside_damaged()
        else:
            restored = reading.read_numbered(steps, int(step), read)
        self._logger.log_entry(restore_entry(int(step), str(directory or self.directory), called_at))
        return restored

    def delete(self, step: int) -> None:
        if self.options.read_only:
            log.warning("Step %d of %s is not deleted: this manager is read_only.", step, self.directory)
            return
        if step not in self.steps.numbers:
            raise NoCheckpoint(f"Requested deleting a non-existent step: {step}.")
        keeper = self._open()
        self.wait()
        self.steps.forget()
        keeper.make_deletable(step)
        with like_orbax():
            keeper.delete(step)

    def wait(self) -> None:
        try:
            if self._keeper and not self._keeper.closed:
                self._keeper.wait()
        finally:
            self.steps.save_awaited()

    def close(self, wait: Callable[[], None]) -> None:
        """A subclass may have more to `wait` for."""
        try:
            wait()
            if self._keeper:
                self._keeper.finish()
        finally:
            if self._keeper:
                self._keeper.close()

    def _open(self) -> ManagerKeeper:
        """Becomes the run's writer, unless it is already."""
        if self._keeper is None or self._keeper.closed:
            settings = self._given | {"on_save": self._after_commit}
            self._keeper = ManagerKeeper(self.steps, self._retention, settings, self._trash)
            self.steps.save_awaited()
            self.steps.forget()
        return self._keeper

    def _start_save(self, request: SaveRequest, called_at: float) -> bool:
        step, calls, keeper = request.step, request.make_calls(), self._open()
        preempted = self.preemption.note_save(step, keeper)
        # A requeued job's predecessor may have committed a later step. That stays, and training catches up with it.
        if step > self._last_expected_step and self._is_too_old(step):
            return False
        self._require_later(step)
        earlier_failure = None
        if preempted:
            try:
                self.wait()
            except CheckpointError as error:
                earlier_failure = error  # raised below, so that it does not cost the last save

        info = self._retention.describe_save(step, request.metrics)
        metrics_item = calls.pop(METRICS_ITEM).args.item if METRICS_ITEM in calls else None
        state = as_items(calls, keeper.cluster, shared_disk=bool(self._store.local_path("")))
        if self._retention.pin_rules:
            self.wait()
            keeper.update_rule_pins(info)
        try:
            with like_orbax():
                self.handle = keeper.save(
                    step,
                    state,
                    metrics={name: float("nan") if value is None else value for name, value in info.recorded.items()},
                    custom_metadata=request.custom_metadata,
                    orbax_metrics=self._retention.metrics_to_write(info, metrics_item),
                )
        except BaseException:
            self.steps.save_awaited()
            raise
        previous_step, self._last_expected_step = self._last_expected_step, step
        self.steps.save_started(info, self.handle)

        blocking = request.blocking or not self.options.enable_async_checkpointing
        times = called_at, max(called_at, self._commit_times.pop(previous_step, 0.0)), time.time()
        if blocking or earlier_failure:
            self.wait()
        if earlier_failure:
            raise earlier_failure
        self._logger.log_entry(save_entry(step, str(self.directory), times, blocking, preempted))
        return True

    def _is_too_old(self, step: int) -> bool:
        """Whether the run has this step or a later one. Warns the first time that it has a later one."""
        latest = self.steps.latest
        if latest is None or step > latest:
            return False
        if step < latest and not self._warned_of_skip:
            self._warned_of_skip = True
            log.warning("Step %d is not saved, because %s already has step %d.", step, self.directory, latest)
        return True

    def _require_later(self, step: int) -> None:
        latest = self.steps.latest
        if latest is None or step > latest:
            return
        self.wait()  # the save of that step may yet fail
        if step in self.steps.numbers:
            raise StepExists(f"Checkpoint for step {step} already exists.")
        latest = self.steps.latest
        if latest is not None and step < latest:
            raise StepExists(
                f"ckptkeeper cannot honour force=True for step {step}: {self.directory} already has step {latest}. "
                "Call manager.keeper.rewind(step) to set the later steps aside, or save into another folder."
            )

    def _after_commit(self, report: SaveReport) -> None:
        self._commit_times[report.step] = time.time()
        callback = self.options.async_options and self.options.async_options.post_finalization_callback
        if callback and not jax.process_index():
            callback()
        if self._on_save:
            self._on_save(report)
