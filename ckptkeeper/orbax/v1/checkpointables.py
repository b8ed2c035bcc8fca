"""The v1 API's checkpointables, as the calls that the other stand-ins make. All of it follows the active `Context`."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import v1

from ckptkeeper.format.orbax_files import HANDLERS, METRICS_ITEM
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax import metadata
from ckptkeeper.orbax.errors import CannotHonour
from ckptkeeper.orbax.handlers import Call
from ckptkeeper.orbax.options import refuse_unsupported
from ckptkeeper.orbax.restoring import AbstractTree, restore_item, stored_leaves
from ckptkeeper.orbax.saving import is_plain_tree
from ckptkeeper.orbax.v1 import stock

log = logging.getLogger("ckptkeeper")

STATE = "state"
_tree_handler = functools.cache(ocp.PyTreeCheckpointHandler)


class _Folder(NamedTuple):
    """Orbax's `PathAwaitingCreation`, for a folder that is there already."""

    path: epath.Path

    def __truediv__(self, name: str) -> "_Folder":
        return _Folder(self.path / name)

    async def await_creation(self) -> epath.Path:
        return self.path


class _Blocking(NamedTuple):
    """A v1 handler, with the blocking methods of a v0 handler."""

    handler: Any

    def save(self, folder: epath.Path, value: Any) -> None:
        # Under the id of a stock save that failed, a handler would wait for ever for that save's folder.
        stock.OperationIdGenerator.next_operation_id()
        stock.run_sync(_in_both_stages(self.handler.save(_Folder(folder), value)))

    def restore(self, folder: epath.Path, abstract: Any) -> Any:
        return stock.run_sync(_in_both_stages(self.handler.load(folder, abstract)))

    def metadata(self, folder: epath.Path) -> Any:
        return stock.run_sync(self.handler.metadata(folder))

    def typestr(self) -> str:
        return stock.typestr(type(self.handler))


async def _in_both_stages(blocking_stage: Any) -> Any:
    return await (await blocking_stage)


def manager_options(context: Any) -> dict[str, Any]:
    """What a context says, as `CheckpointManagerOptions`. Raises `CannotHonour` for what only stock Orbax has."""
    transport = context.pathways.checkpointing_impl
    if transport is not None and transport.name != "NO_DISPATCHER":
        raise CannotHonour(f"ckptkeeper cannot honour the context's pathways.checkpointing_impl={transport.name}.")
    if context.file.path_class is not epath.Path:
        raise CannotHonour(f"ckptkeeper cannot honour the context's file.path_class={context.file.path_class!r}.")
    if context.checkpoint_layout is v1.options.CheckpointLayout.SAFETENSORS:
        raise CannotHonour("ckptkeeper cannot honour the context's checkpoint_layout=SAFETENSORS.")
    options = {
        "async_options": context.asynchronous.v0(),
        "file_options": context.file.v0(),
        "multiprocessing_options": context.multiprocessing.v0(),
        "atomicity_options": context.atomicity.v0(),
    }
    for name, group in options.items():
        refuse_unsupported(group, f"{name}.")
    return options


def save_calls(checkpointables: Mapping[str, Any]) -> dict[str, Call]:
    context, calls = stock.get_context(), {}
    for name, value in checkpointables.items():
        handler = stock.resolve_handler_for_save(context.checkpointables.registry, value, name=name)
        if type(handler) is v1.handlers.PyTreeHandler and is_plain_tree(name, value):
            calls[name] = Call(_tree_handler(), ocp.args.PyTreeSave(value, _save_args(value, context.array.saving)))
        else:
            calls[name] = Call(_Blocking(handler), plain=(value,))
    return calls


def load_items(checkpoint: Checkpoint, preflight: Preflight, abstract: Mapping[str, Any] | None) -> dict[str, Any]:
    """Without `abstract`, every item as it was saved."""
    context, names = stock.get_context(), item_names(checkpoint)
    missing = sorted((abstract or {}).keys() - names)
    if missing:
        raise KeyError(f"The checkpointables {missing} were not found in {checkpoint.path}. It has {names}.")
    loaded = {}
    for name, target in (abstract or dict.fromkeys(names)).items():
        handler = _reader(checkpoint, name, target)
        call = own_call = Call(_Blocking(handler), plain=(target,))
        if type(handler) is v1.handlers.PyTreeHandler:
            handler.validate_abstract_leaves_handleable(target)
            strict = not context.array.loading.enable_padding_and_truncation
            call = Call(_tree_handler(), AbstractTree(target, strict, context.pytree.loading.partial_load))
        loaded[name] = restore_item(checkpoint, name, call, preflight, fallback=own_call)
    return loaded


def describe(checkpoint: Checkpoint, only: str | None = None) -> dict[str, Any]:
    """The keywords for Orbax's `CheckpointMetadata`: of one item, or of all by name."""
    items = {name: _describe_item(checkpoint, name) for name in ([only] if only else item_names(checkpoint))}
    step = metadata.read_step(checkpoint)
    return {
        "metadata": items[only] if only else items,
        "init_timestamp_nsecs": step.init_timestamp_nsecs,
        "commit_timestamp_nsecs": step.commit_timestamp_nsecs,
        "custom_metadata": step.custom_metadata or None,
    }


def item_names(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.items if name != METRICS_ITEM]


def main_tree(checkpoint: Checkpoint) -> str | None:
    """The item that Orbax takes when none is named."""
    trees = [name for name in item_names(checkpoint) if stored_leaves(checkpoint, name) is not None]
    return STATE if STATE in trees else min(trees, default=None)


def _describe_item(checkpoint: Checkpoint, name: str) -> Any:
    handler = _reader(checkpoint, name, None)
    is_tree = stored_leaves(checkpoint, name) is not None
    try:
        return metadata.ask_handler(checkpoint, name, _Blocking(handler), is_tree)
    except Exception as error:  # a stateful object has no metadata, and Orbax gives None for whatever goes wrong
        log.info("Item %r of %s has no metadata: %r", name, checkpoint.path, error)
        return None


def _reader(checkpoint: Checkpoint, name: str, target: Any) -> Any:
    """The handler that Orbax would read the item with."""
    written_by = metadata.read_step(checkpoint).item_handlers
    written_by = written_by.get(name) if isinstance(written_by, dict) else written_by
    if written_by is None and stored_leaves(checkpoint, name) is not None:
        written_by = HANDLERS["tree"]
    registry = stock.get_context().checkpointables.registry
    try:
        return stock.resolve_handler_for_load(registry, target, name=name, handler_typestr=written_by)
    except stock.NoEntryError:
        if not registry.has(STATE):
            raise
        return registry.get(STATE)()


def _save_args(value: Any, saving: Any) -> Any:
    """The dtypes that the context asks to store the leaves in."""
    for_all, for_leaf = getattr(saving.storage_options, "dtype", None), saving.scoped_storage_options_creator
    if for_all is None and for_leaf is None:
        return None

    def save_args(path: Any, leaf: Any) -> Any:
        dtype = getattr(for_leaf and for_leaf(path, leaf), "dtype", None)
        return ocp.SaveArgs(dtype=for_all if dtype is None else dtype)

    return jax.tree_util.tree_map_with_path(save_args, value)
