"""The v1 API's `training.Checkpointer`. It translates, and `ManagedRun` does the work."""

import functools
import operator
import threading
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import v1

from ckptkeeper import errors
from ckptkeeper.format.orbax_files import METRICS_ITEM
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.orbax import reading
from ckptkeeper.orbax.handlers import Call
from ckptkeeper.orbax.manager import CheckpointManager
from ckptkeeper.orbax.managing import SaveRequest
from ckptkeeper.orbax.steps import StepInfo
from ckptkeeper.orbax.v1 import stock
from ckptkeeper.orbax.v1.checkpointables import describe, load_items, main_tree, manager_options, save_calls
from ckptkeeper.orbax.v1.responses import Response
from ckptkeeper.storage import Location

_saving, _keeping = v1.training.save_decision_policies, v1.training.preservation_policies


class StepExists(errors.StepExists, v1.training.errors.StepAlreadyExistsError):
    pass


class NoCheckpoint(errors.NoCheckpoint, v1.training.errors.StepNotFoundError):
    pass


class Checkpointer(v1.training.Checkpointer):
    """A stand-in for `orbax.checkpoint.v1.training.Checkpointer` that saves and prunes through a `Keeper`.

    Its methods are Orbax's. `save`, `load` and their variants are inherited, and end in the ones here.

    Args:
        directory: The run's folder, or a `gs://` or `s3://` URL.
        context: Orbax's `Context`. By default, the active one.
        save_decision_policy, preservation_policy, step_name_format, custom_metadata, logger: As in Orbax.
        cleanup_tmp_directories, lightweight_initialize: They have no effect.
        **settings: Any `Keeper` setting. They also come from `CKPTKEEPER_*` environment variables; keywords win.

    Raises:
        ValueError: An option cannot be honoured, or a setting is invalid.

    Example::

        with Checkpointer("runs/a", preservation_policy=ocp.training.preservation_policies.LatestN(2)) as checkpointer:
            checkpointer.save(1, state)
            state = checkpointer.load(None, state)
    """

    def __init__(
        self,
        directory: Location,
        *,
        context: Any = None,
        save_decision_policy: Any = None,
        preservation_policy: Any = None,
        step_name_format: Any = None,
        custom_metadata: Any = None,
        cleanup_tmp_directories: bool = False,
        lightweight_initialize: bool = False,
        logger: Any = None,
        **settings: Any,
    ) -> None:
        self._context = context = v1.Context(context or stock.get_context())
        save_decision_policy = save_decision_policy or _saving.ContinuousCheckpointingPolicy()
        options = ocp.CheckpointManagerOptions(
            save_decision_policy=save_decision_policy,
            preservation_policy=preservation_policy or _default_preservation(save_decision_policy),
            step_name_format=step_name_format,
            todelete_full_path=context.deletion.gcs_deletion_options.todelete_full_path,
            prevent_write_metrics=True,  # they are an item of each save
            **manager_options(context),
        )
        # Orbax's has a `_manager` too, and trainers use it to delete steps.
        self._manager = CheckpointManager(
            directory, options=options, metadata=custom_metadata, logger=logger, **settings
        )
        self._managed = self._manager._managed

    @property
    def directory(self) -> epath.Path:
        """The run's folder."""
        return self._managed.directory

    @property
    def keeper(self) -> Any:
        """The `Keeper` underneath, as in `checkpointer.keeper.pin(100)`."""
        return self._managed.share_keeper()

    @property
    def checkpoints(self) -> list[Any]:
        """The steps, oldest first, with the one that is being saved."""
        return [self._summary(info) for info in self._managed.steps.infos]

    @property
    def latest(self) -> Any:
        """The newest of `checkpoints`, or None."""
        infos = self._managed.steps.infos
        return self._summary(infos[-1]) if infos else None

    def should_save(self, step: Any) -> bool:
        """Returns whether `step` would be saved: because of the policy, `save_every` or a preemption."""
        return self._managed.should_save(_number(step))

    def save_checkpointables(self, step: int, checkpointables: dict[str, Any], **keywords: Any) -> bool:
        """Like `save_checkpointables_async`, but waits. Returns whether the step was saved."""
        is_saved = self.save_checkpointables_async(step, checkpointables, **keywords) is not None
        if is_saved:
            self.wait()
        return is_saved

    def save_checkpointables_async(
        self,
        step: int,
        checkpointables: dict[str, Any],
        *,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> Response | None:
        """Starts a save, if one is due. Once this returns, the caller may donate or change all that it passed.

        Args:
            step: The step's number.
            checkpointables: By name: trees, JSON, stateful objects, or whatever the context has a handler for.
            force: Saves even if no save is due.
            overwrite: Replaces the newest step, and waits. The old one is deleted only once the new one is durable.
            metrics: JSON for the preservation policy. Its single numbers are also recorded with the step.
            custom_metadata: JSON that is stored with the step.

        Returns:
            A response, or None if no save was started.

        Raises:
            StepExists: The run has this step, or `force` or `overwrite` was given for a step before the newest.
            CheckpointError: As for `Keeper.save`, or the step to overwrite is pinned.
        """
        stock.validate_save_checkpointables(checkpointables)
        managed, step = self._managed, _number(step)

        def make_calls() -> dict[str, Call]:
            calls = save_calls(checkpointables)
            if metrics:
                calls[METRICS_ITEM] = Call(None, ocp.args.JsonSave(metrics))
            return calls

        request, latest = SaveRequest(step, make_calls, metrics, custom_metadata, force), managed.steps.latest
        exists = latest is not None and step <= latest and step in managed.steps.numbers
        if exists and not overwrite and managed.caller_knows_of(step):
            raise StepExists(f"Step {step} already exists.")
        with stock.get_context(self._context):
            is_saved = managed.overwrite(request) if exists and overwrite else managed.save(request, self.should_save)
        return Response(functools.partial(self._await, managed.handle, threading.get_ident())) if is_saved else None

    def load_checkpointables(self, step: Any = None, abstract_checkpointables: Any = None) -> dict[str, Any]:
        """Returns what a step holds, after waiting for the save in flight.

        Args:
            step: A number, one of `checkpoints`, or None for the newest intact step.
            abstract_checkpointables: A target, or None, for each thing that is wanted. By default, all.

        Raises:
            NoCheckpoint: There is no such step. It is also Orbax's `StepNotFoundError`.
            KeyError: The step has nothing of that name.
            StateMismatch: A target does not match what was saved. It is also a `ValueError`.
            DamagedCheckpoint: The step that was named is damaged, or with None, every step is.
        """
        targets = abstract_checkpointables
        targets = targets.metadata if isinstance(targets, v1.CheckpointMetadata) else targets
        stock.validate_abstract_checkpointables(targets)
        number = self._find(step).step
        with stock.get_context(self._context):
            read = functools.partial(load_items, abstract=targets)
            return self._managed.restore(None if step is None else number, read)

    def metadata(self, step: Any = None) -> Any:
        """Returns Orbax's `CheckpointMetadata` for the main tree of a step, by default the newest."""

        def read(checkpoint: Checkpoint) -> dict[str, Any]:
            name = main_tree(checkpoint)
            if name is None:
                raise v1.errors.InvalidLayoutError(f"{checkpoint.path} holds no tree. Use checkpointables_metadata.")
            return describe(checkpoint, name)

        return self._describe(step, read)

    def checkpointables_metadata(self, step: Any = None) -> Any:
        """Returns Orbax's `CheckpointMetadata` for all that a step holds, by default the newest."""
        return self._describe(step, describe)

    def root_metadata(self) -> Any:
        """Returns Orbax's `RootMetadata`, with the run's `custom_metadata`."""
        custom = self._managed.root_metadata().custom_metadata
        return v1.training.RootMetadata(directory=self.directory, custom_metadata=custom)

    def delete(self, step: Any, *, checkpointable_name: str | None = None, missing_ok: bool = False) -> bool:
        """Deletes a whole step now. Returns whether there was one.

        Raises:
            NoCheckpoint: There is no such step, and `missing_ok` is not given.
            ValueError: `checkpointable_name` is given.
            CheckpointError: Someone has pinned the step.
        """
        if checkpointable_name is not None:
            raise ValueError(
                "ckptkeeper cannot honour checkpointable_name in delete. To thin old steps, keep `archive_items`."
            )
        self.wait()
        if missing_ok and _number(step) not in self._managed.steps.numbers:
            return False
        self._managed.delete(self._find(_number(step)).step)
        return True

    def delete_async(self, step: Any, **keywords: Any) -> Response:
        """Like `delete`. The response is ready at once."""
        existed = self.delete(step, **keywords)
        return Response(lambda timeout: existed)

    def cancel(self, step: Any = None) -> None:
        """Waits for the save in flight, which cannot be cancelled. Then deletes `step`, if one is given."""
        self.wait()
        if step is not None:
            self.delete(step, missing_ok=True)

    def reload(self) -> None:
        """Lists the folder again, to see what other processes have changed."""
        self._managed.steps.forget()

    def is_saving_in_progress(self) -> bool:
        """Returns whether a save is still being written."""
        return self._managed.is_saving

    def wait(self) -> None:
        """Waits until the save in flight is durable and pruned steps are deleted. Raises if that save failed."""
        self._managed.wait()

    def close(self) -> None:
        """As for `CheckpointManager.close`."""
        self._manager.close()

    def _await(self, handle: Any, saving_thread: int, timeout: float | None) -> bool:
        try:
            handle.result(timeout)
        finally:
            if threading.get_ident() == saving_thread and handle.done() and handle is self._managed.handle:
                self.wait()  # for the pruning
        return True

    def _find(self, step: Any) -> StepInfo:
        infos = [info for info in self._managed.steps.infos if step is None or info.step == _number(step)]
        if not infos:
            which = "" if step is None else f" at step {_number(step)}"
            raise NoCheckpoint(f"No checkpoint found{which} in {self.directory}.")
        return infos[-1]

    def _describe(self, step: Any, read: Any) -> Any:
        self.wait()
        info = self._find(step)
        with stock.get_context(self._context):
            return self._summary(info, **reading.read_numbered(self._managed.steps, info.step, read))

    def _summary(self, info: StepInfo, **details: Any) -> Any:
        path = self.directory / self._managed.steps.folder(info.step)
        details = details or {"metadata": None, "commit_timestamp_nsecs": int(info.time.timestamp() * 1e9)}
        return v1.training.CheckpointMetadata(info.step, path=path, metrics=info.metrics, **details)


def _number(step: Any) -> int:
    return step.step if isinstance(step, v1.training.CheckpointMetadata) else operator.index(step)


def _default_preservation(saving: Any) -> Any:
    """Orbax keeps all, unless saving is continuous with a target interval: then those steps, and the last two."""
    policies = saving.policies if isinstance(saving, _saving.AnySavePolicy) else [saving]
    continuous = [one for one in policies if isinstance(one, _saving.ContinuousCheckpointingPolicy)]
    intervals = [one.target_interval_steps for one in continuous if getattr(one, "target_interval_steps", None)]
    if len(intervals) > 1:
        raise ValueError(f"At most one `ContinuousCheckpointingPolicy` may have target_interval_steps: {intervals}.")
    if not intervals:
        return _keeping.PreserveAll()
    return _keeping.AnyPreservationPolicy([_keeping.LatestN(2), _keeping.EveryNSteps(intervals[0])])
