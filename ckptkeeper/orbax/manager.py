"""Orbax's `CheckpointManager` interface. It translates, and `ManagedRun` does the work."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import orbax.checkpoint as ocp
from etils import epath

from ckptkeeper.keeper import Keeper
from ckptkeeper.orbax import reading
from ckptkeeper.orbax.handlers import Handlers
from ckptkeeper.orbax.managing import ManagedRun, SaveRequest
from ckptkeeper.orbax.policy import best_step
from ckptkeeper.orbax.steps import read_metrics
from ckptkeeper.storage import Location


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
        self._handlers = Handlers(checkpointers, item_names, item_handlers, handler_registry)
        self._options = options or ocp.CheckpointManagerOptions()
        self._managed = ManagedRun(directory, self._options, metadata, logger, settings)

    @property
    def directory(self) -> epath.Path:
        """The run's folder."""
        return self._managed.directory

    @property
    def keeper(self) -> Keeper:
        """The `Keeper` underneath, as in `manager.keeper.pin(100)`. On several hosts, every process asks for it.

        Raises:
            ValueError: The manager is `read_only`.
            RunLocked: Another writer has the run.
        """
        return self._managed.share_keeper()

    def all_steps(self, read: bool = False) -> list[int]:
        """Returns the steps, oldest first, with the one that is being saved.

        Args:
            read: Lists the folder again, to see what other processes have changed.
        """
        if read:
            self.reload()
        return self._managed.steps.numbers

    def latest_step(self) -> int | None:
        """Returns the newest step, or None. After `restore(None)`, that is the step that was restored."""
        return self._managed.steps.latest

    def best_step(self) -> int | None:
        """Returns the step that `best_fn` ranks first, or without that option the newest. None if there is none."""
        return best_step(self._managed.steps.infos, self._options) if self._options.best_fn else self.latest_step()

    def reload(self) -> None:
        """Lists the folder again, to see what other processes have changed."""
        self._managed.steps.forget()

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
        return self._managed.preemption.ask(int(step))

    def should_save(self, step: int) -> bool:
        """Returns whether `save` would save `step`: because of the options, `save_every` or a preemption."""
        return self._managed.should_save(int(step))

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
        request = SaveRequest(int(step), lambda: calls, metrics, custom_metadata, bool(force), self._handlers.blocking)
        return self._managed.save(request, self.should_save)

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
        return self._managed.restore(step, read, directory)

    def delete(self, step: int) -> None:
        """Deletes `step` now. A `read_only` manager only warns.

        Raises:
            NoCheckpoint: There is no such step. It is also a `FileNotFoundError`.
            CheckpointError: Someone has pinned the step.
        """
        self._managed.delete(int(step))

    def metadata(self, step: int | None = None) -> Any:
        """Returns Orbax's `StepMetadata` for `step`, or without one the run's `RootMetadata`.

        Raises:
            NoCheckpoint: There is no such step.
            DamagedCheckpoint: The step's metadata is damaged.
        """
        if step is None:
            return self._managed.root_metadata()
        self.wait_until_finished()
        describe = functools.partial(reading.describe_step, handlers=self._handlers)
        return reading.read_numbered(self._managed.steps, int(step), describe)

    def item_metadata(self, step: int) -> Any:
        """Returns the shapes, dtypes and shardings in `step`, for its item or as a `Composite`. See `metadata`."""
        if step is None:
            raise ValueError("`step` must be provided: `item_metadata` only exists at the checkpoint step level.")
        return self.metadata(step).item_metadata

    def metrics(self, step: int) -> Any:
        """Returns the metrics that were written with `step` for `best_fn` to rank, or None."""
        handle, steps = self._managed.handle, self._managed.steps
        if handle and handle.step == step:
            self.wait_until_finished()
        return read_metrics(steps.store, steps.folder(int(step)))

    def is_saving_in_progress(self) -> bool:
        """Returns whether a save is still being written."""
        return self._managed.is_saving

    def check_for_errors(self) -> None:
        """Raises the error of a save that has failed, once. It does not wait for a save in flight."""
        if self._managed.handle and self._managed.handle.unseen_error:
            self.wait_until_finished()

    def wait_until_finished(self) -> None:
        """Waits until the save in flight is durable and pruned steps are deleted. Raises if that save failed."""
        self._managed.wait()

    def cancel(self) -> None:
        """Waits for the save in flight, which cannot be cancelled. Orbax does so too when it is too late."""
        self.wait_until_finished()

    def close(self) -> None:
        """Waits for the save in flight, and releases the run and the signal handlers. Raises if that save failed.

        Unless an error or a signal is ending the run, the newest step goes if Orbax's options would not keep it.
        """
        try:
            self._managed.close(self.wait_until_finished)
        finally:
            self._handlers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
