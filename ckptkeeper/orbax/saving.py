"""Orbax's save arguments, as the items of a Keeper's save."""

import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from ckptkeeper.arrays import tree
from ckptkeeper.arrays.items import Files, Items, Json, Tree
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.orbax.handlers import TREE_HANDLERS, Call, type_name

log = logging.getLogger("ckptkeeper")

_PLAIN_LEAVES = (jax.Array, np.ndarray, np.number, np.bool_, int, float, complex, str)
_NEED_ONE_FOLDER = (*TREE_HANDLERS, ocp.ArrayCheckpointHandler, ocp.JaxRandomKeyCheckpointHandler)


def as_items(calls: Mapping[str, Call], cluster: Cluster, shared_disk: bool) -> Items:
    return Items(**{name: _as_item(name, calls[name], cluster, shared_disk) for name in sorted(calls)})


def as_tree(name: str, call: Call) -> Tree | None:
    """None unless the item is a tree that we can store ourselves."""
    if type(call.handler) not in TREE_HANDLERS or not is_plain_tree(name, call.args.item):
        return None
    custom = json.loads(json.dumps(getattr(call.args, "custom_metadata", None)))
    return Tree(_cast(call.args.item, call.args.save_args), type_name(call.handler), custom)


def is_plain_tree(name: str, value: Any) -> bool:
    nodes, _ = tree.flatten(value)
    for node in nodes:
        if not isinstance(node.value, _PLAIN_LEAVES) and not tree.empty_kind(node.value):
            _warn_once(name, type(node.value).__name__)
            return False
    return bool(nodes[0].path)  # a bare leaf has no path


def _as_item(name: str, call: Call, cluster: Cluster, shared_disk: bool) -> Tree | Json | Files:
    """A tree or JSON where we can store the item ourselves, and otherwise the files that its handler writes."""
    handler, args = call.handler, call.args
    streamed = as_tree(name, call)
    if streamed:
        return streamed
    if type(handler) is ocp.JsonCheckpointHandler and vars(handler) == vars(ocp.JsonCheckpointHandler()):
        return Json(args.item)
    if cluster.processes > 1 and not shared_disk and isinstance(handler, _NEED_ONE_FOLDER):
        raise ValueError(
            f"Item {name!r}: ckptkeeper cannot run {type(handler).__name__} for several processes and a bucket. "
            "Put its arrays or keys in a dict, and save that with StandardSave."
        )
    return Files(functools.partial(_write, call, cluster, shared_disk), type_name(handler), every_process=True)


def _write(call: Call, cluster: Cluster, shared_disk: bool, scratch: Path) -> None:
    """Runs an item's handler. Handlers expect the processes to share one folder: on a disk, the primary's."""
    folder = epath.Path(cluster.on_primary("folder", lambda: str(scratch)) if shared_disk else scratch)

    def save() -> None:
        call.run("save", folder)

    def finalize() -> None:
        if hasattr(call.handler, "finalize"):
            call.handler.finalize(folder)

    cluster.agree("handler", save, lambda _: finalize())


def _cast(state: Any, save_args: Any) -> Any:
    """Applies the dtypes in a tree of Orbax's `SaveArgs`."""
    given = tree.flatten(save_args)[0]
    dtypes = {node.path: node.value.dtype for node in given if getattr(node.value, "dtype", None) is not None}
    if not dtypes:
        return state

    def cast(path: tree.Path, value: Any) -> Any:
        if path not in dtypes or isinstance(value, str) or tree.empty_kind(value):
            return value
        return value.astype(dtypes[path]) if hasattr(value, "astype") else np.asarray(value, dtypes[path])[()]

    nodes, treedef = tree.flatten(state)
    return treedef.unflatten(cast(node.path, node.value) for node in nodes)


@functools.cache
def _warn_once(item: str, kind: str) -> None:
    log.warning("Item %r holds a %s, so Orbax's own handler saves it, outside the memory budget.", item, kind)
