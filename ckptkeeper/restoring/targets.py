"""What a caller wants back from a restore, described without holding on to its arrays."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from ckptkeeper.arrays import shardings, tree
from ckptkeeper.arrays.items import Items
from ckptkeeper.format import grid

log = logging.getLogger("ckptkeeper")


@dataclass(frozen=True)
class Slot:
    """One leaf of a target. A target may hold these in the place of arrays."""

    path: tree.Path
    kind: Literal["jax", "numpy", "abstract", "scalar", "text", "other"]
    """`other` holds no state, and is passed through."""
    value: Callable[[], Any]
    shape: grid.Shape = ()
    dtype: Any = None
    """None takes the stored one."""
    sharding: jax.sharding.Sharding | None = None
    committed: bool | None = None


class TargetTree:
    def __init__(self, target: Any, weak: bool) -> None:
        nodes, self.treedef = tree.flatten(target)
        self.slots = [_slot(node, weak) for node in nodes]

    @property
    def is_stateless(self) -> bool:
        """None, or a callback in the place of an item."""
        return len(self.slots) == 1 and not self.slots[0].path and self.slots[0].kind == "other"


class Target:
    def __init__(self, target: Any, *, weak: bool = False) -> None:
        """If `weak`, the target's arrays are freed as soon as the caller lets go of them."""
        self.is_items = isinstance(target, Items)
        self.whole = None if target is None or self.is_items else TargetTree(target, weak)
        self.by_name = {}
        if self.is_items or (type(target) is dict and all(isinstance(key, str) for key in target)):
            self.by_name = {name: TargetTree(value, weak) for name, value in target.items()}


def is_initializer(init: Any) -> bool:
    """A model can be callable too, but it has array leaves."""
    has_arrays = any(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in jax.tree.leaves(init))
    return isinstance(init, jax.tree_util.Partial) or (callable(init) and not has_arrays)


def trace(init: Callable[[], Any]) -> Any:
    """What `init` would return, with ShapeDtypeStructs for the arrays that it computes."""
    if hasattr(init, "eval_shape"):  # jitted, so this keeps its out_shardings
        return init.eval_shape()
    found: list[Any] = []

    def run() -> None:
        leaves, treedef = jax.tree.flatten(init())
        traced = [jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else x for x in leaves]
        found.extend((treedef, traced))

    jax.eval_shape(run)
    treedef, leaves = found
    found.clear()  # JAX's caches may keep `run` alive
    return treedef.unflatten(leaves)


def outline(init: Callable[[], Any]) -> Any:
    """Like `trace`, but an `init` that cannot be traced is run: it worked at the first start, and must at a resume."""
    try:
        return trace(init)
    except Exception as error:
        log.warning("init cannot be traced (%s), so it is run, and its result dropped.", type(error).__name__)
    return init()


def _slot(node: tree.Node, weak: bool) -> Slot:
    path, value = node.path, node.value
    if isinstance(value, Slot):
        return replace(value, path=path)
    held = weakref.ref(value) if weak and isinstance(value, jax.Array | np.ndarray) else lambda: value
    if isinstance(value, jax.Array):
        return Slot(path, "jax", held, value.shape, value.dtype, value.sharding, value.committed)
    if isinstance(value, np.ndarray):
        return Slot(
            path, "numpy", held, value.shape, value.dtype.newbyteorder("=") if not value.dtype.isnative else value.dtype
        )
    if isinstance(value, str):
        return Slot(path, "text", held)
    if isinstance(value, bool | int | float | complex | np.generic):
        return Slot(path, "scalar", held, (), np.asarray(value).dtype)
    if hasattr(value, "shape") and hasattr(value, "dtype") and not tree.empty_kind(value):
        sharding = getattr(value, "sharding", None)
        return Slot(
            path,
            "abstract",
            held,
            tuple(value.shape),
            value.dtype,
            sharding if shardings.is_concrete(sharding) else None,
        )
    return Slot(path, "other", held)


def placed(state: Any, given: Any) -> Any:
    """A fresh state, with its arrays where a resumed one's would be. `given` is a prefix tree of shardings."""
    if given is None:
        return state
    by_path = shardings.by_path(given)
    nodes, treedef = tree.flatten(state)

    def put(node: tree.Node) -> Any:
        prefix = shardings.longest_prefix(by_path, node.path)
        is_array = isinstance(node.value, jax.Array | np.ndarray)
        return jax.device_put(node.value, by_path[prefix]) if is_array and prefix is not None else node.value

    return treedef.unflatten(map(put, nodes))
