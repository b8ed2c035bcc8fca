"""Deciding what an export holds: its tensors, their names and dtypes, and the shard that each goes in. Pure."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptkeeper.errors import StateMismatch, bulleted
from ckptkeeper.format import chunks, selecting
from ckptkeeper.format.contents import DEFAULT_ITEM, Item, Leaf, label
from ckptkeeper.format.foreign.safetensors import CODES, METADATA_KEY

log = logging.getLogger("ckptkeeper")


class Tensor(NamedTuple):
    item: str
    source: Leaf
    written: Leaf
    """Its one key is the tensor's name."""


def float_name(dtype: Any) -> str | None:
    """Parses the `dtype` argument."""
    floats = [name for name in CODES if "float" in name]
    name = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
    if name is not None and name not in floats:
        raise ValueError(f"An export cannot convert to the dtype {name!r}. Choose from {', '.join(floats)}.")
    return name


def choose_tensors(
    where: str,
    items: Mapping[str, Item],
    item: str | None,
    subtree: str | None,
    renamer: selecting.Renamer,
    dtype: str | None,
) -> list[Tensor]:
    """Returns the arrays below `subtree`, in the tree's order. Raises StateMismatch if any cannot be written."""
    item, subtree = selecting.split_subtree(where, items, item, subtree)
    names = [item] if item else list(items)
    tensors: dict[str, Tensor] = {}
    problems, skipped = [], [f"item {name!r}" for name in names if items[name].kind != "tree"]
    for name in names:
        leaves = selecting.below_subtree(where, items[name].leaves, subtree)
        variables = selecting.variables(leaf.path for leaf in leaves)
        skipped += [label(name, leaf.path) for leaf in leaves if leaf.kind == "text"]
        for leaf in (leaf for leaf in leaves if leaf.is_array):
            path = ((name,) if len(names) > 1 and name != DEFAULT_ITEM else ()) + leaf.path
            is_variable = leaf.path in variables and len(path) > 1
            path = renamer(path or leaf.above[-1:] or (name,), is_variable)
            key = ".".join(path[:-1] if is_variable and path[1:][-1:] == (selecting.VARIABLE_KEY,) else path)
            is_converted = "float" in leaf.dtype and leaf.kind in ("jax", "numpy")
            written = Leaf((key,), "n", "numpy", dtype if dtype and is_converted else leaf.dtype, leaf.shape)
            first = tensors.setdefault(key, Tensor(name, leaf, written))
            if first.source is not leaf:
                other = label(first.item, first.source.path)
                problems.append(f"{label(name, leaf.path)}: would be named {key!r}, as {other} is. Rename one")
            elif key == METADATA_KEY:
                problems.append(f"{label(name, leaf.path)}: safetensors keeps the name {key!r} for itself. Rename it")
            elif written.dtype not in CODES:
                problems.append(f"{label(name, leaf.path)}: is {leaf.dtype}, which an export cannot hold. Convert it")
    if not tensors:
        problems.append("there is no array in it")
    if problems:
        raise StateMismatch(bulleted(f"{where} cannot be exported, and nothing was written:", problems))
    if skipped:
        log.warning("Safetensors holds only arrays, so these are left out: %s.", _first_few(skipped))
    if renamer.unused:
        log.warning("These patterns of rename match no whole path: %s", _first_few(renamer.unused))
    return list(tensors.values())


def in_shards(tensors: Iterable[Tensor], most_bytes: float = math.inf) -> list[list[Tensor]]:
    """A tensor is never split, so one that is larger than `most_bytes` has a shard to itself."""
    shards: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        if not shards or size + tensor.written.nbytes > most_bytes:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.written.nbytes
    # With the widest dtypes first, every tensor is aligned.
    return [sorted(shard, key=lambda one: -chunks.dtype_named(one.written.dtype).itemsize) for shard in shards]


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
