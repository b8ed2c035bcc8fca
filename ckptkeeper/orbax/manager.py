"""Orbax's `CheckpointManager` interface. It translates; `Keeper` saves and prunes."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from ckptkeeper.arrays.items import Items
from ckptkeeper.config.files import read_environment
from ckptkeeper.config.settings import Settings
from ckptkeeper.format.orbax_files import METRICS_ITEM
from ckptkeeper.hosts.cluster import Cluster, join_cluster
from ckptkeeper.keeper import Keeper
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax import metadata as metadata_files
from ckptkeeper.orbax import takeover
from ckptkeeper.orbax.errors import NoCheckpoint, StepExists, like_orbax
from ckptkeeper.orbax.handlers import Handlers
from ckptkeeper.orbax.options import refuse_unsupported, step_name, wants_save
from ckptkeeper.orbax.policy import Retention, best_step, plain_metrics
from ckptkeeper.orbax.reading import describe_step, read_latest, restore_step
from ckptkeeper.orbax.saving import as_item
from ckptkeeper.orbax.statistics import restore_entry, save_entry
from ckptkeeper.orbax.steps import Info, Steps, read_metrics
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.saving.reports import SaveHandle, SaveReport
from ckptkeeper.storage import Location, open_store
from ckptkeeper.triggers import lifetime

log = logging.getLogger("ckptkeeper")


class CheckpointManager(ocp.AbstractCheckpointManager):
    """Takes the arguments of `orbax.checkpoint.CheckpointManager`, and any `Keeper` setting as a further keyword.

    Settings also come from `CKPTKEEPER_*` environment variables; keywords win. The manager becomes the run's writer
    only when it first saves, deletes, polls for preemption or is asked for `keeper`.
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
        self._given: dict[str, Any] = {"step_name": step_name(options), "host_timeout": timeout}
        self._given |= read_environment() | settings
        self._settings = Settings.parse(self._given)
        self._retention = Retention(options, self._settings.keep)
        self._given.update(keep=self._retention.keep, on_save=self._announce)
        self._directory = epath.Path(directory)
        self._logger = ocp.logging.StandardLogger() if logger is None else logger
        self._root_metadata = metadata if options.save_root_metadata or options.read_only else None
        self._store = store = open_store(directory)
        self._keeper: Keeper | None = None
        self._cluster = Cluster()
        self._handle: SaveHandle | None = None
        self._finished_at: dict[int, float] = {}
        self._catches_signals = self._warned_of_skip = False
        self._declined: int | None = None
        self._preempted_at: int | None = None
        folder = store.local_path("")
        if options.create and folder:
            folder.mkdir(parents=True, exist_ok=True)
        if self._root_metadata is not None and not options.read_only and not jax.process_index():
            metadata_files.write_root(store, self._root_metadata)
        self._steps = Steps(store, self._settings.step_name)
        self.latest_step()  # lists now, while every process still sees the same

    @property
    def directory(self) -> epath.Path:
        return self._directory

    @property
    def keeper(self) -> Keeper:
        """The Keeper underneath, for pins, preflights and rewinds. On several hosts, every process asks for it."""
        if self._options.read_only:
            raise ValueError("A read_only manager has no Keeper. Use ckptkeeper.load, or the command line.")
        keeper, self._steps.keeper_is_lent = self._open(), True
        self.reload()  # the caller may be about to change the run
        return keeper

    def all_steps(self, read: bool = False) -> list[int]:
        if read:
            self.reload()
        return [info.step for info in self._steps.infos]

    def latest_step(self) -> int | None:
        return self._steps.latest

    def best_step(self) -> int | None:
        return best_step(self._steps.infos, self._options) if self._options.best_fn else self.latest_step()

    def reload(self) -> None:
        self._steps.forget()

    def reached_preemption(self, step: int) -> bool:
        """Call at every step. From the first call on, a signal no longer ends the process: the caller does."""
        self._catches_signals = not self._options.read_only
        self._poll(step := int(step))
        # A signal that comes just after `save` has passed over this step must not end the job without a save.
        return self._preempted_at == step and step != self._declined

    def should_save(self, step: int) -> bool:
        step, latest = int(step), self.latest_step()
        if self._options.read_only:
            return False
        if latest is not None and step <= latest:
            if step < latest and not self._warned_of_skip:
                self._warned_of_skip = True
                log.warning("Step %d is not saved, because %s already has step %d.", step, self.directory, latest)
            return False
        due, in_flight = self._poll(step), latest if self.is_saving_in_progress() else None
        wanted = wants_save(self._options, step, self._steps, in_flight, self._preempted_at == step) or due
        self._declined = None if wanted else step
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
        """Whether the step is being saved. Once this returns, the caller may donate or overwrite all that it passed."""
        began, step = time.time(), int(step)
        if items is None and args is None:
            raise ValueError("Must provide `args` for `save`.")
        if self._handlers.single is None:
            self._handlers.single = not isinstance(args, ocp.args.Composite)
        calls = self._handlers.calls(items, save_kwargs, args, saving=True)
        if self._options.read_only or not (force or self.should_save(step)):
            return False
        self._require_later(step)
        keeper, metrics = self._open(), plain_metrics(metrics)
        recorded = flatten_metrics(metrics)[0] if isinstance(metrics, Mapping) else {}
        info = Info(step, datetime.now(UTC), recorded | self._retention.scores(metrics), lambda: metrics)
        written = self._written_metrics(calls.pop(METRICS_ITEM).args.item if METRICS_ITEM in calls else None, metrics)
        state = Items(
            **{
                name: as_item(name, calls[name], self._cluster, bool(self._store.local_path("")))
                for name in sorted(calls)
            }
        )
        if self._retention.pin_rules:
            self.wait_until_finished()
            self._cluster.on_primary("pins", lambda: takeover.update_pins(self._steps, self._retention, info))
        numbers = {name: float("nan") if value is None else value for name, value in info.recorded.items()}
        previous = self._handle.step if self._handle else -1
        try:
            with like_orbax():
                self._handle = keeper.save(
                    step, state, metrics=numbers, custom_metadata=custom_metadata, orbax_metrics=written
                )
        except BaseException:
            self._steps.finished()
            raise
        self._declined, times = None, (began, max(began, self._finished_at.pop(previous, began)), time.time())
        self._steps.started(info, self._handle)
        if blocking := self._handlers.blocking or not self._options.enable_async_checkpointing:
            self.wait_until_finished()
        self._logger.log_entry(save_entry(step, str(self.directory), times, blocking, self._preempted_at == step))
        return True

    def restore(
        self,
        step: int | None,
        items: Any = None,
        restore_kwargs: Any = None,
        directory: Location | None = None,
        args: Any = None,
    ) -> Any:
        """None is the latest step. A damaged step raises: the caller may already have asked which step that is."""
        began = time.time()
        self.wait_until_finished()
        steps = self._steps if directory is None else Steps(open_store(directory), self._settings.step_name)
        preflight = Preflight(steps.store, self._settings)

        def read(number: int) -> Any:
            return restore_step(steps, number, self._handlers, preflight, items, restore_kwargs, args)

        step, restored = read_latest(steps, read) if step is None else (int(step), read(int(step)))
        self._logger.log_entry(restore_entry(step, str(directory or self.directory), began))
        return restored

    def delete(self, step: int) -> None:
        """Refuses a step that someone has pinned."""
        if self._options.read_only:
            log.warning("Step %d of %s is not deleted: this manager is read_only.", step, self.directory)
            return
        if step not in self.all_steps():
            raise NoCheckpoint(f"Requested deleting a non-existent step: {step}.")
        keeper = self.keeper
        self.wait_until_finished()
        self._cluster.on_primary("own", lambda: takeover.make_deletable(self._steps, int(step)))
        with like_orbax():
            keeper.delete(int(step))

    def metadata(self, step: int | None = None) -> Any:
        if step is None:
            return metadata_files.read_root(self._store, self._root_metadata or {})
        self.wait_until_finished()
        return describe_step(self._steps, int(step), self._handlers)

    def item_metadata(self, step: int) -> Any:
        if step is None:
            raise ValueError("`step` must be provided: `item_metadata` only exists at the checkpoint step level.")
        return self.metadata(step).item_metadata

    def metrics(self, step: int) -> Any:
        if self._handle and self._handle.step == step:
            self.wait_until_finished()
        return read_metrics(self._store, self._steps.folder(int(step)))

    def is_saving_in_progress(self) -> bool:
        return self._handle is not None and not self._handle.done()

    def check_for_errors(self) -> None:
        if self._handle and self._handle.unseen_error:
            self.wait_until_finished()

    def wait_until_finished(self) -> None:
        try:
            if self._keeper and not self._keeper.closed:
                self._keeper.wait()
        finally:
            self._steps.finished()

    def cancel(self) -> None:
        """A save cannot be called back. Like Orbax when it is too late for that, this waits for it."""
        self.wait_until_finished()

    def close(self) -> None:
        try:
            self.wait_until_finished()
        finally:
            if self._keeper:
                self._keeper.close()
            self._handlers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> Keeper:
        if self._keeper is None or self._keeper.closed:
            lifetime.close_previous(self._store.url)  # its save in flight must count as a step
            takeover.require_one_series(self._steps)
            keeper = Keeper(self._store.url, **self._given)
            try:
                self._cluster = join_cluster(self._settings.host_timeout)
                self._cluster.on_primary("take over", lambda: takeover.take_over(self._steps, self._retention))
            except BaseException:
                keeper.close()
                raise
            self._keeper = keeper
            self._steps.finished()
            self.reload()
        return self._keeper

    def _poll(self, step: int) -> bool:
        """Notes a preemption. Returns whether the Keeper has a reason of its own to save."""
        due = preempted = False
        if not self._options.read_only and (self._catches_signals or self._settings.save_every):
            due = self._open().is_due(step, catch_signals=self._catches_signals)
            preempted = due and self._open().preempted
        if preempted or (not self._catches_signals and ocp.utils.reached_preemption(step)):
            self._preempted_at = step
        return due

    def _require_later(self, step: int) -> None:
        if (latest := self.latest_step()) is None or step > latest:
            return
        self.wait_until_finished()  # that save may yet fail
        if step in self.all_steps():
            raise StepExists(f"Checkpoint for step {step} already exists.")
        if (latest := self.latest_step()) is not None and step < latest:
            raise StepExists(
                f"ckptkeeper cannot honour force=True for step {step}: {self.directory} already has step {latest}. "
                "Call manager.keeper.rewind(step) to set the later steps aside, or save into another folder."
            )

    def _written_metrics(self, item: Any, metrics: Any) -> Any:
        """Orbax writes them only where something ranks by them."""
        ranks = self._options.best_fn or self._retention.reads_metrics
        if ranks and metrics is not None and not self._options.prevent_write_metrics:
            item = metrics
        return {} if item is None else json.loads(json.dumps(item))

    def _announce(self, report: SaveReport) -> None:
        self._finished_at[report.step] = time.time()
        finalized = self._options.async_options and self._options.async_options.post_finalization_callback
        if finalized and self._cluster.is_primary:
            finalized()
        if self._on_save:
            self._on_save(report)
