"""Pytrees as Orbax sees them: text key paths, with childless nodes counted as leaves."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import msgspec
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from ckptkeeper.format.contents import Leaf, LeafKind

Path = tuple[str, ...]

EMPTY_TYPES: dict[str, type] = {"none": type(None), "dict": dict, "list": list, "tuple": tuple}


class Node(msgspec.Struct, gc=False):
    path: Path
    keys: str
    """As in `Leaf.keys`."""
    value: Any


def flatten(tree: Any) -> tuple[list[Node], Any]:
    """The leaves and childless nodes, and a treedef that takes a value for each."""
    flat, treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_childless)
    nodes = []
    for path, value in flat:
        texts, kinds = zip(*map(_key, path), strict=True) if path else ((), ())
        nodes.append(Node(texts, "".join(kinds), value))
    return nodes, treedef


def rebuild(entries: Iterable[tuple[Leaf, Any]]) -> Any:
    """A tree of dicts and lists, for a restore without a target."""
    root: dict[Any, Any] = {}
    for leaf, value in entries:
        parent: Any = root
        key: Any = None
        for text, kind in zip(leaf.path, leaf.keys, strict=True):
            parent = parent.setdefault(key, _Sequence() if kind == "s" else _Named())
            key = text if kind == "n" else int(text)
        parent[key] = value
    return _plain(root.get(None, {}))


def empty_kind(value: Any) -> LeafKind | None:
    """How a value that holds no state is recorded. None if it does hold some."""
    if isinstance(value, jax.Array | np.ndarray):
        return None
    if not _is_childless(value):
        return "none" if is_function(value) else None
    if isinstance(value, Mapping):
        return "dict"
    if isinstance(value, list):
        return "list"
    return "tuple" if isinstance(value, tuple) and not hasattr(value, "_fields") else "none"


def is_function(value: Any) -> bool:
    """Activation functions and the like are code, not state. An object that is merely callable may be state."""
    if isinstance(value, functools.partial) and not isinstance(value, jax.tree_util.Partial):
        return is_function(value.func)
    if not callable(value) or not jax.tree_util.all_leaves([value]):
        return False
    return inspect.isroutine(inspect.unwrap(value)) or isinstance(value, type | np.ufunc | jax.numpy.ufunc)


class _Named(dict[Any, Any]):
    """A dict that `rebuild` is filling, as opposed to an empty one that is a leaf."""


class _Sequence(dict[Any, Any]):
    """A list that `rebuild` is filling, by index."""


def _plain(node: Any) -> Any:
    if isinstance(node, _Sequence):
        return [_plain(node[index]) for index in sorted(node)]
    return {key: _plain(child) for key, child in node.items()} if isinstance(node, _Named) else node


def _is_childless(value: Any) -> bool:
    level = jax.tree_util.default_registry.flatten_one_level(value)
    return level is not None and not list(level[0])


def _key(key: Any) -> tuple[str, str]:
    if isinstance(key, DictKey):
        return str(key.key), "i" if type(key.key) is int else "n"
    if isinstance(key, GetAttrKey):
        return key.name, "n"
    if isinstance(key, SequenceKey | FlattenedIndexKey):
        return str(key.idx if isinstance(key, SequenceKey) else key.key), "s"
    return str(key), "n"
