"""Orbax's metadata objects, for a run and for a step."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from ckptkeeper.arrays.side_files import local_folder
from ckptkeeper.format.orbax_files import STEP_METADATA, item_files
from ckptkeeper.format.reading import Checkpoint, read_orbax_json
from ckptkeeper.orbax.handlers import TREE_HANDLERS
from ckptkeeper.orbax.restoring import stored_leaves
from ckptkeeper.storage import Store, join

_ROOT_FILE = "metadata/_ROOT_METADATA"
_OLDER_ROOT_FILE = "metadata/metadata"


def write_root(store: Store, custom: Mapping[str, Any]) -> None:
    """Stores the run's metadata, unless it has some already."""
    if not store.exists(_ROOT_FILE):
        store.replace(_ROOT_FILE, json.dumps({"custom_metadata": dict(custom)}).encode(), None)


def read_root(store: Store, default: Mapping[str, Any]) -> Any:
    if store.exists(_ROOT_FILE):
        default = read_orbax_json(store, _ROOT_FILE).get("custom_metadata") or {}
    elif store.exists(_OLDER_ROOT_FILE):
        default = read_orbax_json(store, _OLDER_ROOT_FILE)
    return ocp.metadata.RootMetadata(custom_metadata=dict(default))


def read_step(checkpoint: Checkpoint) -> Any:
    """Orbax's `StepMetadata`, without that of the items."""
    key = join(checkpoint.folder, STEP_METADATA)
    stored = read_orbax_json(checkpoint.store, key) if checkpoint.store.exists(key) else {}
    names = {field.name for field in dataclasses.fields(ocp.metadata.StepMetadata)} - {"performance_metrics"}
    return ocp.metadata.StepMetadata(**{name: value for name, value in stored.items() if name in names and value})


def read_item(checkpoint: Checkpoint, name: str, handler: Any) -> Any:
    is_tree = (handler is None or type(handler) in TREE_HANDLERS) and stored_leaves(checkpoint, name) is not None
    handler = handler or (ocp.PyTreeCheckpointHandler() if is_tree else None)
    return ask_handler(checkpoint, name, handler, is_tree) if hasattr(handler, "metadata") else None


def ask_handler(checkpoint: Checkpoint, name: str, handler: Any, is_tree: bool) -> Any:
    store, item = checkpoint.store, checkpoint.item_folder(name)
    is_remote_tree = is_tree and not store.local_path("")
    with _tree_metadata(checkpoint, name) if is_remote_tree else local_folder(store, item) as folder:
        return handler.metadata(epath.Path(folder))


def ask_checkpointer(checkpoint: Checkpoint, name: str, describe: Callable[[str], Any]) -> Any:
    """Calls the `metadata` method of one of Orbax's checkpointers on a tree in a bucket."""
    with _tree_metadata(checkpoint, name) as folder:
        key = join(checkpoint.folder, STEP_METADATA)
        if checkpoint.store.exists(key):
            epath.Path(folder, STEP_METADATA).write_bytes(checkpoint.store.read(key))
        return describe(folder)


@contextmanager
def _tree_metadata(checkpoint: Checkpoint, name: str) -> Iterator[str]:
    """A local folder that describes a tree. Orbax cannot open every bucket, and the arrays must not be copied."""
    with tempfile.TemporaryDirectory(prefix="ckptkeeper-") as scratch:
        for key, data in item_files(name, checkpoint.items[name]).items():
            epath.Path(scratch, key).parent.mkdir(parents=True, exist_ok=True)
            epath.Path(scratch, key).write_bytes(data)
        yield f"{scratch}/{name}"
