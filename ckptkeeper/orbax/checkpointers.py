"""Stand-ins for Orbax's checkpointers, which save one tree to one path. What we cannot do, their base classes do."""

import inspect
from contextlib import suppress
from typing import Any

import jax
import orbax.checkpoint as ocp

from ckptkeeper.config.settings import SETTINGS
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax.errors import CannotHonour
from ckptkeeper.orbax.handlers import TREE_HANDLERS, Call
from ckptkeeper.orbax.metadata import ask_checkpointer
from ckptkeeper.orbax.one_shot import NotForUs, parse_settings, read_path, save_path, warn_of_stock
from ckptkeeper.orbax.options import refuse_unsupported
from ckptkeeper.orbax.restoring import restore_item, stored_leaves
from ckptkeeper.orbax.saving import as_tree
from ckptkeeper.saving.standalone import PendingSave
from ckptkeeper.storage import Location, open_store


class _OneShot(ocp.Checkpointer):
    """Comes before an Orbax checkpointer among the bases."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._settings = parse_settings(_take_settings(keywords))
        self._pending: PendingSave | None = None
        super().__init__(*args, **keywords)
        self._arguments = inspect.signature(super().__init__).bind(*args, **keywords).arguments

    def save(
        self, directory: Location, *args: Any, force: bool = False, custom_metadata: Any = None, **keywords: Any
    ) -> None:
        """As in Orbax. With `force`, the old checkpoint stays whole until the new one is.

        Raises:
            StepExists: `directory` is taken and `force` is not given, or it is a run or one of its steps. It is
                also a `ValueError`.
            InsufficientMemory, InsufficientDisk: The save does not fit.
        """
        is_async = isinstance(self, ocp.AsyncCheckpointer)
        self._wait()
        try:
            self._refuse_unsupported()
            given = {name: value for name, value in keywords.items() if name != "save_context"}
            item = as_tree(str(directory), self._call(args, given, saving=True))
            if item is None or not jax.tree.leaves(item.value):
                raise CannotHonour("Its state is not a tree of arrays, numbers and text.")
            self._pending = save_path(directory, item, self._settings, force, custom_metadata, background=is_async)
        except CannotHonour as reason:
            warn_of_stock(f"A save by {type(self).__name__}", str(reason))
            super().save(directory, *args, force=force, custom_metadata=custom_metadata, **keywords)
        if not is_async:
            self._wait()

    def restore(self, directory: Location, *args: Any, **keywords: Any) -> Any:
        """As in Orbax, within the memory budget.

        Raises:
            FileNotFoundError: There is no checkpoint.
            StateMismatch: The target does not match what was saved. It is also a `ValueError`.
            DamagedCheckpoint: The checkpoint is damaged.
        """

        def read(checkpoint: Checkpoint, item: str | None, preflight: Preflight) -> Any:
            if item is None:
                raise NotForUs
            return restore_item(checkpoint, item, self._call(args, keywords, saving=False), preflight)

        self._wait()
        if type(self.handler) in TREE_HANDLERS:
            with suppress(NotForUs):
                return read_path(directory, self._settings, read)
        return super().restore(directory, *args, **keywords)

    def metadata(self, directory: Location) -> Any:
        """As in Orbax, and also in a bucket that Orbax has no client for."""
        in_stock = super().metadata

        def read(checkpoint: Checkpoint, item: str | None, preflight: Preflight) -> Any:
            if item is None or stored_leaves(checkpoint, item) is None:
                raise NotForUs
            return ask_checkpointer(checkpoint, item, in_stock)

        if type(self.handler) in TREE_HANDLERS and not open_store(directory).local_path(""):
            with suppress(NotForUs):
                return read_path(directory, self._settings, read)
        return in_stock(directory)

    def _wait(self) -> None:
        """Waits for the save in flight, and raises its error once."""
        try:
            if self._pending:
                self._pending.wait()
        finally:
            if self._pending and self._pending.done():
                self._pending = None

    def _call(self, args: tuple[Any, ...], keywords: dict[str, Any], *, saving: bool) -> Call:
        given = [one for one in (*args, *keywords.values()) if isinstance(one, ocp.args.CheckpointArgs)]
        save_args, restore_args = ocp.args.get_registered_args_cls(self.handler)
        return Call(self.handler, given[0] if given else (save_args if saving else restore_args)(*args, **keywords))

    def _refuse_unsupported(self) -> None:
        if type(self.handler) not in TREE_HANDLERS:
            raise CannotHonour(f"Its handler is a {type(self.handler).__name__}.")
        for name, value in self._arguments.items():
            if name.endswith("_options") and value is not None:
                refuse_unsupported(value, f"{name}.")
            is_other_host = name == "primary_host" and value != 0
            is_custom = name in ("temporary_path_class", "checkpoint_metadata_store") and value is not None
            if is_other_host or is_custom or getattr(value, "post_finalization_callback", None):
                raise CannotHonour(f"ckptkeeper cannot honour its {name}.")


class Checkpointer(_OneShot):
    """A stand-in for `orbax.checkpoint.Checkpointer`. It takes Orbax's arguments, and our settings.

    Example::

        Checkpointer(ocp.PyTreeCheckpointHandler()).save("exports/a", params)
    """


class PyTreeCheckpointer(_OneShot, ocp.PyTreeCheckpointer):
    """A stand-in for `orbax.checkpoint.PyTreeCheckpointer`. It takes Orbax's arguments, and our settings.

    Example::

        PyTreeCheckpointer(host_budget="1GiB").save("exports/a", params, force=True)
    """


class AsyncCheckpointer(_OneShot, ocp.AsyncCheckpointer):
    """A stand-in for `orbax.checkpoint.AsyncCheckpointer`. It takes Orbax's arguments, and our settings.

    Example::

        with AsyncCheckpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            checkpointer.save("exports/a", params)
    """

    def wait_until_finished(self) -> None:
        """Waits until the save in flight is durable. Raises if it failed."""
        self._wait()

    def check_for_errors(self) -> None:
        """Raises the error of a save that has failed, once. It does not wait for a save in flight."""
        if self._pending and self._pending.done():
            self._wait()
        super().check_for_errors()

    def cancel(self) -> None:
        """Waits for the save in flight, which cannot be cancelled."""
        self.wait_until_finished()

    def _wait(self) -> None:
        super()._wait()
        ocp.AsyncCheckpointer.wait_until_finished(self)  # for a save that was left to stock Orbax


class StandardCheckpointer(ocp.StandardCheckpointer, AsyncCheckpointer):
    """A stand-in for `orbax.checkpoint.StandardCheckpointer`. It takes Orbax's arguments, and our settings.

    Example::

        with StandardCheckpointer() as checkpointer:
            checkpointer.save("exports/a", state)
            state = checkpointer.restore("exports/a", state)
    """

    def __init__(self, **keywords: Any) -> None:
        settings = _take_settings(keywords)
        super().__init__(**keywords)
        self._settings = parse_settings(settings)


def _take_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in (*SETTINGS, "on_save") if name in keywords}
