"""What a caller wants back from a restore: a tree of slots, made from a state or from a function that builds one."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from ckptkeeper.arrays import kinds, shardings, tree
from ckptkeeper.arrays.items import Items, is_json
from ckptkeeper.format import grid


@dataclass(slots=True, eq=False)
class Slot:
    """One leaf of a target. A target may hold these in the place of arrays."""

    path: tree.Path
    kind: kinds.KindName
    value: Callable[[], Any]
    """Returns the caller's leaf, or None if that was released and has been freed."""
    shape: grid.Shape = ()
    dtype: Any = None
    """None takes the stored one."""
    sharding: jax.sharding.Sharding | None = None
    """On an abstract mesh, it stands for the same placement on the current mesh."""
    committed: bool | None = None
    weak_type: bool = False
    follows_mesh: bool = False
    """If it has no sharding, it takes the saved partition spec on the current mesh."""

    def release(self) -> None:
        """Lets the caller's array be freed, once the caller no longer refers to it."""
        if self.kind in ("jax", "numpy") and isinstance(self.value, _Reference):
            self.value.weaken()


class _Reference:
    """A reference that can be made weak. The copies of a slot share it."""

    __slots__ = ("_strong", "_weak")

    def __init__(self, value: Any) -> None:
        self._strong = value
        self._weak: Callable[[], Any] | None = None

    def __call__(self) -> Any:
        return self._weak() if self._weak else self._strong

    def weaken(self) -> None:
        if not self._weak:
            self._weak, self._strong = weakref.ref(self._strong), None


class TargetTree:
    """The target for one item."""

    def __init__(self, target: Any, *, is_json: bool = False) -> None:
        nodes, self.treedef = tree.flatten(target)
        self.slots = [_slot(node) for node in nodes]
        self.is_json = is_json

    @property
    def is_stateless(self) -> bool:
        """Whether it is None, an empty container, or a callback in the place of an item."""
        return len(self.slots) == 1 and not self.slots[0].path and self.slots[0].kind == "other"

    @property
    def is_none(self) -> bool:
        return self.is_stateless and self.slots[0].value() is None

    def as_given(self) -> Any:
        return self.treedef.unflatten(slot.value() for slot in self.slots)


class Target:
    """The target for a whole step. A plain dict may stand for one item, or for several by their names."""

    def __init__(self, target: Any, init: Callable[[], Any] | None = None) -> None:
        """`init` is the function that `target` was traced from. It gives values to leaves that a step lacks."""
        self.init = init
        self.is_items = isinstance(target, Items)
        self.whole = None if target is None or self.is_items else TargetTree(target)
        has_names = self.is_items or (type(target) is dict and all(isinstance(key, str) for key in target))
        self.names = list(target) if has_names else []
        if self.is_items:
            self.by_name = {name: TargetTree(value, is_json=is_json(value)) for name, value in target.items()}

    @functools.cached_property
    def by_name(self) -> dict[str, TargetTree]:
        slots = self.whole.treedef.unflatten(self.whole.slots) if self.whole else {}
        return {name: TargetTree(slots[name]) for name in self.names}

    def release(self) -> None:
        """Lets go of all the caller's arrays, and of `init`."""
        self.init = None
        for item in [self.whole] if self.whole else self.by_name.values():
            for slot in item.slots:
                slot.release()


def is_initializer(init: Any) -> bool:
    """Whether `init` is a function that makes a state. A model can be callable too, but it has array leaves."""
    if isinstance(init, jax.tree_util.Partial):
        return True
    arrays = ("jax", "numpy", "abstract")
    return callable(init) and not any(kinds.kind_of(leaf).name in arrays for leaf in jax.tree.leaves(init))


def trace(init: Callable[[], Any]) -> Any:
    """What `init` would return, with ShapeDtypeStructs for the arrays that it computes."""
    captured: list[Any] = []

    def computed_leaves() -> list[Any]:
        leaves, treedef = jax.tree.flatten(init())
        captured.extend((leaves, treedef))
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(computed_leaves)().jaxpr
    leaves, treedef = captured
    captured.clear()  # JAX's caches may keep the closure alive
    outputs = zip(jaxpr.outvars, shardings.of_outputs(jaxpr), strict=True)

    def next_output() -> jax.ShapeDtypeStruct:
        variable, sharding = next(outputs)
        aval: Any = variable.aval
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

    return treedef.unflatten(next_output() if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves)


def _slot(node: tree.Node) -> Slot:
    if isinstance(node.value, Slot):
        return replace(node.value, path=node.path)
    kind = kinds.kind_of(node.value)
    outline = kind.outline(node.value)
    return Slot(node.path, kind.name, _Reference(node.value), *outline, follows_mesh=kind.name == "abstract")
