"""Stand-ins for the v1 API's free functions. They take Orbax's arguments, and our settings."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
from etils import epath
from orbax.checkpoint import v1

from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.hosts.cluster import join_cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax.errors import CannotHonour, NoCheckpoint
from ckptkeeper.orbax.one_shot import NotForUs, parse_settings, read_path, save_path, warn_of_stock
from ckptkeeper.orbax.restoring import stored_leaves
from ckptkeeper.orbax.saving import as_items
from ckptkeeper.orbax.v1 import stock
from ckptkeeper.orbax.v1.checkpointables import STATE, describe, load_items, main_tree, manager_options, save_calls
from ckptkeeper.orbax.v1.responses import Response
from ckptkeeper.storage import Location, open_store


def save(path: Location, state: Any, *, checkpointable_name: str = STATE, **keywords: Any) -> None:
    """Saves one tree to `path`, and returns once it is durable. See `save_checkpointables`."""
    stock.validate_state(state)
    save_checkpointables(path, {checkpointable_name: state}, **keywords)


def save_async(path: Location, state: Any, *, checkpointable_name: str = STATE, **keywords: Any) -> Any:
    """Like `save`, but returns a response as soon as `state` may be changed or donated."""
    stock.validate_state(state)
    return save_checkpointables_async(path, {checkpointable_name: state}, **keywords)


def save_checkpointables(path: Location, checkpointables: dict[str, Any], **keywords: Any) -> None:
    """Saves named things to `path`, and returns once they are durable.

    Args:
        path: A new folder or bucket URL.
        checkpointables: By name: trees, JSON, stateful objects, or whatever the context has a handler for.
        **keywords: Orbax's `overwrite` and `custom_metadata`, and settings such as `host_budget`.

    Raises:
        StepExists: `path` is taken and `overwrite` is not given, or it is a run or one of its steps. It is also a
            `ValueError`.
        InsufficientMemory, InsufficientDisk: The save does not fit.

    Example::

        save_checkpointables("exports/a", {"state": state, "data": iterator}, overwrite=True)
    """
    _start(path, checkpointables, False, **keywords).result()


def save_checkpointables_async(path: Location, checkpointables: dict[str, Any], **keywords: Any) -> Any:
    """Like `save_checkpointables`, but returns a response as soon as the caller may change what it passed."""
    return _start(path, checkpointables, True, **keywords)


def load(
    path: Location,
    abstract_state: Any = None,
    *,
    checkpointable_name: str | None = stock.AUTO_CHECKPOINTABLE_KEY,
    **settings: Any,
) -> Any:
    """Returns one tree of the checkpoint at `path`. See `load_checkpointables`."""
    target = _without_wrapper(abstract_state)
    stock.validate_abstract_state(target)

    def read(checkpoint: Checkpoint, item: str | None, preflight: Preflight) -> Any:
        name = _tree_name(checkpoint, item, checkpointable_name)
        return load_items(checkpoint, preflight, {name: target})[name]

    return _read(path, settings, read, lambda: stock.load(path, target, checkpointable_name=checkpointable_name))


def load_checkpointables(path: Location, abstract_checkpointables: Any = None, **settings: Any) -> dict[str, Any]:
    """Returns the named things at `path`, reading trees within the memory budget.

    Args:
        path: One checkpoint, by either library.
        abstract_checkpointables: A target, or None, for each thing that is wanted. By default, all as they were saved.
        **settings: Such as `host_budget`.

    Raises:
        KeyError: The checkpoint has nothing of that name.
        StateMismatch: A target does not match what was saved. It is also a `ValueError`.
        DamagedCheckpoint: The checkpoint is damaged.

    Example::

        state = load_checkpointables("exports/a", {"state": state, "data": iterator})["state"]
    """
    targets = _without_wrapper(abstract_checkpointables)
    stock.validate_abstract_checkpointables(targets)

    def read(checkpoint: Checkpoint, item: str | None, preflight: Preflight) -> Any:
        if item:
            raise NotForUs
        return load_items(checkpoint, preflight, targets)

    return _read(path, settings, read, lambda: stock.load_checkpointables(path, targets))


def metadata(path: Location, checkpointable_name: str | None = stock.AUTO_CHECKPOINTABLE_KEY, **settings: Any) -> Any:
    """Returns Orbax's `CheckpointMetadata` for one tree of the checkpoint at `path`."""

    def read(checkpoint: Checkpoint, item: str | None, preflight: Preflight) -> Any:
        name = _tree_name(checkpoint, item, checkpointable_name)
        return v1.CheckpointMetadata(path=epath.Path(path), **describe(checkpoint, name))

    return _read(path, settings, read, lambda: stock.metadata(path, checkpointable_name))


def checkpointables_metadata(path: Location, **settings: Any) -> Any:
    """Returns Orbax's `CheckpointMetadata` for all that the checkpoint at `path` holds."""

    def read(checkpoint: Checkpoint, item: str | None, preflight: Preflight) -> Any:
        if item:
            raise NotForUs
        return v1.CheckpointMetadata(path=epath.Path(path), **describe(checkpoint))

    return _read(path, settings, read, lambda: stock.checkpointables_metadata(path))


def _start(
    path: Location,
    checkpointables: dict[str, Any],
    background: bool,
    *,
    overwrite: bool = False,
    custom_metadata: Any = None,
    **given: Any,
) -> Any:
    stock.validate_save_checkpointables(checkpointables)
    settings = parse_settings(given)
    try:
        manager_options(stock.get_context())
        if not jax.tree.leaves(checkpointables):
            raise CannotHonour("It is empty.")
        is_disk = bool(open_store(path).local_path(""))
        items = as_items(save_calls(checkpointables), join_cluster(settings.host_timeout), shared_disk=is_disk)
        pending = save_path(path, items, settings, overwrite, custom_metadata, background)
    except CannotHonour as reason:
        warn_of_stock("A save through the v1 API", str(reason))
        return stock.save_checkpointables_async(
            path, checkpointables, overwrite=overwrite, custom_metadata=custom_metadata
        )

    def wait(timeout: float | None) -> None:
        if timeout is not None:
            deadline = time.monotonic() + timeout
            while not pending.done():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{path} is still being saved after {timeout} s.")
                time.sleep(0.01)
        pending.wait()

    return Response(wait)


def _read(
    path: Location,
    settings: Mapping[str, Any],
    read: Callable[[Checkpoint, str | None, Preflight], Any],
    in_stock: Callable[[], Any],
) -> Any:
    try:
        manager_options(stock.get_context())
        with suppress(NotForUs):
            return read_path(path, parse_settings(settings), read)
    except NoCheckpoint as error:
        raise v1.errors.InvalidLayoutError(str(error)) from None
    except CannotHonour as reason:
        warn_of_stock("A load through the v1 API", str(reason))
    return in_stock()


def _tree_name(checkpoint: Checkpoint, item: str | None, asked: str | None) -> str:
    """`item` is given if the path is itself a tree, which the v1 API calls None."""
    name = asked
    if item:
        name = item if asked in (None, stock.AUTO_CHECKPOINTABLE_KEY) else None
    elif asked == stock.AUTO_CHECKPOINTABLE_KEY:
        name = main_tree(checkpoint)
    if name is None or stored_leaves(checkpoint, name) is None:
        raise NotForUs
    return name


def _without_wrapper(abstract: Any) -> Any:
    return abstract.metadata if isinstance(abstract, v1.CheckpointMetadata) else abstract
