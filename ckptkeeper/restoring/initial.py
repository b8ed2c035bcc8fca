"""The initial state that `resume` is given: placing it in a new run, and taking from it what a step lacks."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from ckptkeeper.arrays import kinds, shardings, tree
from ckptkeeper.errors import StateMismatch
from ckptkeeper.restoring.targets import Slot, Target, trace

log = logging.getLogger("ckptkeeper")


def target_of(init: Callable[[], Any], *, keep_function: bool) -> Target:
    """Traces `init`. One that cannot be traced is run: it worked at the first start, and must work at a resume."""
    try:
        return Target(trace(init), init if keep_function else None)
    except Exception as error:
        log.warning("init cannot be traced (%s), so it is run, and its result dropped.", type(error).__name__)
    return Target(init())


def placed(state: Any, given: Any) -> Any:
    """A new state, with its arrays where a resumed one's would be. `given` is a prefix tree of shardings."""
    if given is None:
        return state
    by_prefix = shardings.by_path(given)
    nodes, treedef = tree.flatten(state)
    return treedef.unflatten(_put(node.value, node.path, by_prefix) for node in nodes)


def new_leaves(target: Target, missing: Mapping[tree.Path, Slot], given: Any) -> dict[tree.Path, Any]:
    """The initial values of the leaves that a step lacks, by their paths in the state."""
    values = {path: slot.value() for path, slot in missing.items()}
    traced = {path: slot for path, slot in missing.items() if slot.kind == "abstract"}
    if traced and target.init:
        values |= _compute(target.init, traced, shardings.by_path(given))
    for path, value in values.items():
        kind = kinds.kind_of(value).name
        if kind in ("abstract", "other") or (kind == "jax" and value.is_deleted()):
            raise StateMismatch(
                f"{'/'.join(path)!r} is not in the checkpoint, and what resume was given has no value for it. "
                "Pass a function that makes the initial state."
            )
    by_prefix = shardings.by_path(given)
    return {path: _put(value, path, by_prefix) for path, value in values.items()}


def _compute(
    init: Callable[[], Any], slots: Mapping[tree.Path, Slot], by_prefix: dict[tree.Path, Sharding]
) -> dict[tree.Path, Any]:
    """Runs `init` under jit for a few of its leaves. The compiler drops the rest, so they take no memory."""

    def chosen_leaves() -> list[Any]:
        values = {node.path: node.value for node in tree.flatten(init())[0]}
        return [values[path] for path in slots]

    def sharding_for(path: tree.Path) -> Sharding | None:
        prefix, own = shardings.longest_prefix(by_prefix, path), slots[path].sharding
        if prefix is not None:
            return by_prefix[prefix]
        return own if shardings.is_concrete(own) else None

    # They are made in their shards, since one device may not hold them whole. Host memory is a second move.
    places = [sharding_for(path) for path in slots]
    made = jax.jit(chosen_leaves, out_shardings=[place and shardings.in_default_memory(place) for place in places])()
    moved = (jax.device_put(value, place) if place else value for value, place in zip(made, places, strict=True))
    return dict(zip(slots, jax.block_until_ready(list(moved)), strict=True))


def _put(value: Any, path: tree.Path, by_prefix: dict[tree.Path, Sharding]) -> Any:
    prefix, kind = shardings.longest_prefix(by_prefix, path), kinds.kind_of(value).name
    if prefix is None or kind not in ("jax", "numpy") or (kind == "numpy" and _would_overflow(value)):
        return value
    return jax.device_put(value, by_prefix[prefix])


def _would_overflow(array: np.ndarray) -> bool:
    """Whether JAX, which narrows 64-bit integers by default, would change a value."""
    if array.dtype.kind not in "iu" or not array.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return not limits.min <= int(array.min()) <= int(array.max()) <= limits.max
