"""Orbax's restore arguments, as targets for our own restore. What only Orbax can do goes to the item's own handler."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from msgspec.structs import replace

from ckptkeeper.arrays import shardings, tree
from ckptkeeper.arrays.side_files import local_folder
from ckptkeeper.errors import StateMismatch
from ckptkeeper.format.contents import EMPTY_KINDS, Leaf, label
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax.handlers import TREE_HANDLERS, Call
from ckptkeeper.restoring.loading import restore
from ckptkeeper.restoring.matching import Options
from ckptkeeper.restoring.targets import Slot, Target

_SCALARS = (bool, int, float, complex, np.generic)


class _LeafRequest(NamedTuple):
    """What the caller asks of one leaf. None is as it was saved."""

    kind: type | None = None
    dtype: Any = None
    shape: tuple[int, ...] | None = None
    sharding: Any = None
    strict: bool = True


class AbstractTree(NamedTuple):
    """Restore arguments for the v1 API, where the target's leaves say all."""

    item: Any
    strict: bool
    partial_restore: bool


@dataclass(frozen=True)
class _OfType:
    """Stands for a leaf of a v1 target that is a type, like `int`, and would otherwise be taken for a function."""

    kind: type


class _NeedsOrbax(Exception):
    """The arguments ask for something that only the item's own handler can do."""


def restore_item(
    checkpoint: Checkpoint, name: str, call: Call, preflight: Preflight, fallback: Call | None = None
) -> Any:
    """If only Orbax can do what `call` asks, it runs that call, or `fallback` if there is one."""
    try:
        read = _plan(checkpoint, name, call, preflight)
    except _NeedsOrbax:
        checkpoint.check_files([name])
        with local_folder(checkpoint.store, checkpoint.item_folder(name)) as folder:
            return (fallback or call).run("restore", epath.Path(folder))
    return read()


def stored_leaves(checkpoint: Checkpoint, name: str) -> list[Leaf] | None:
    """None unless the item is a tree that we can read ourselves."""
    try:
        item = checkpoint.items.get(name)
    except StateMismatch:  # it has leaves of a custom type
        return None
    return item.leaves if item and item.kind == "tree" else None


def _plan(checkpoint: Checkpoint, name: str, call: Call, preflight: Preflight) -> Callable[[], Any]:
    """Returns a function that restores the item, or raises `_NeedsOrbax` before anything is read."""
    args = call.args
    leaves = stored_leaves(checkpoint, name) if type(call.handler) in TREE_HANDLERS else None
    if leaves is None:
        raise _NeedsOrbax
    transforms = getattr(args, "transforms", None)
    omits = transforms == {} and args.transforms_default_to_original  # the older spelling of partial_restore
    has_transforms = (transforms is not None and not omits) or getattr(args, "legacy_transform_fn", None)
    if has_transforms or getattr(args, "support_layout", None):
        raise _NeedsOrbax
    partial = omits or getattr(args, "partial_restore", False)

    stored = {leaf.path: leaf for leaf in leaves if leaf.kind not in EMPTY_KINDS}
    nodes, treedef = tree.flatten(_structure(leaves) if args.item is None else args.item)
    if isinstance(args, ocp.args.StandardRestore):
        requests = {node.path: _from_target(node.value, args.strict) for node in nodes}
    elif isinstance(args, AbstractTree):
        nodes = [replace(node, value=_OfType(node.value)) if isinstance(node.value, type) else node for node in nodes]
        requests = {node.path: _from_abstract(node.value, args.strict) for node in nodes}
    else:
        given = tree.flatten(args.restore_args)[0]
        requests = {node.path: _from_args(node.value) for node in given if isinstance(node.value, ocp.RestoreArgs)}
        stray = sorted(requests.keys() - {node.path for node in nodes})
        if stray and not partial:
            raise StateMismatch(f"restore_args has {label(name, stray[0])}, which is no part of the state.")
    has_devices = functools.cache(lambda saved: shardings.recreate(json.loads(saved)) is not None)

    def slot(node: tree.Node) -> Any:
        if node.value is ... or tree.empty_kind(node.value):
            return node.value
        leaf = stored.get(node.path)
        if leaf is None:
            return Slot(node.path, "abstract", lambda: node.value)
        request = requests.get(node.path, _LeafRequest())
        fallback = getattr(args, "fallback_sharding", None) or getattr(node.value, "sharding", None)
        if request.sharding is None and shardings.is_concrete(fallback) and leaf.kind == "jax":
            request = request if has_devices(json.dumps(leaf.sharding)) else request._replace(sharding=fallback)
        return _slot(leaf, request)

    def as_requested_type(node: tree.Node) -> Any:
        """Orbax returns scalars as Python numbers."""
        if isinstance(node.value, _OfType):  # a partial restore left it as it was
            return node.value.kind
        if node.path not in stored or not isinstance(node.value, np.ndarray | np.generic):
            return node.value
        kind = requests.get(node.path, _LeafRequest()).kind
        if kind and issubclass(kind, _SCALARS):
            return node.value.item() if issubclass(kind, np.generic) else kind(node.value.item())
        return node.value.item() if isinstance(node.value, np.generic) else node.value

    target = Target(treedef.unflatten(map(slot, nodes)))
    options = Options(partial=partial, cast=True)

    def read() -> Any:
        restored, _ = tree.flatten(restore(checkpoint, target, options, preflight, item=name))
        return treedef.unflatten(map(as_requested_type, restored))

    return read


def _structure(leaves: list[Leaf]) -> Any:
    """The structure that Orbax gives without a target: dicts with text keys, and lists."""
    named = [replace(leaf, keys=leaf.keys.replace("i", "n")) for leaf in leaves]
    return tree.rebuild((x, tree.EMPTY_TYPES[x.kind]() if x.kind in EMPTY_KINDS else object()) for x in named)


def _from_target(value: Any, strict: bool) -> _LeafRequest:
    if isinstance(value, (*_SCALARS, str)):
        return _LeafRequest(type(value))
    if not hasattr(value, "shape"):
        return _LeafRequest()
    sharding = _sharding(getattr(value, "sharding", None))
    kind = jax.Array if sharding else np.ndarray if isinstance(value, np.ndarray) else None
    return _LeafRequest(kind, value.dtype, tuple(value.shape), sharding, strict)


def _from_abstract(value: Any, strict: bool) -> _LeafRequest:
    """In the v1 API a leaf may be a type. Any array with a `sharding`, even None, is JAX's, and any other NumPy's."""
    if isinstance(value, _OfType):
        return _LeafRequest(jax.Array if value.kind is jax.ShapeDtypeStruct else value.kind)
    if isinstance(value, (*_SCALARS, str)) or not hasattr(value, "shape"):
        return _from_target(value, strict)
    if not hasattr(value, "sharding"):
        return _LeafRequest(np.ndarray, value.dtype)
    sharding = value.sharding
    if isinstance(sharding, jax.sharding.NamedSharding) and not shardings.is_concrete(sharding):
        sharding = jax.sharding.NamedSharding(jax.sharding.get_mesh(), sharding.spec)
    return _LeafRequest(jax.Array, value.dtype, value.shape, _sharding(sharding), strict)


def _from_args(args: Any) -> _LeafRequest:
    if not isinstance(args, ocp.ArrayRestoreArgs):
        return _LeafRequest(args.restore_type, args.dtype)
    sharding = args.sharding
    if sharding is None and args.mesh is not None and args.mesh_axes is not None:
        sharding = jax.sharding.NamedSharding(args.mesh, args.mesh_axes)
    return _LeafRequest(args.restore_type, args.dtype, args.global_shape, _sharding(sharding), args.strict)


def _sharding(given: Any) -> jax.sharding.Sharding | None:
    if isinstance(given, ocp.metadata.ShardingMetadata):
        return given.to_jax_sharding()
    if given is not None and not isinstance(given, jax.sharding.Sharding):  # a device layout
        raise _NeedsOrbax
    return given if shardings.is_concrete(given) else None


def _slot(leaf: Leaf, request: _LeafRequest) -> Slot:
    kind: Any
    if request.kind is None:
        kind = "text" if leaf.kind == "text" else "abstract"
    elif request.kind is jax.Array:
        kind = "jax"
    elif isinstance(request.kind, type) and issubclass(request.kind, (np.ndarray, *_SCALARS, str)):
        kind = "text" if issubclass(request.kind, str) else "numpy"
    else:
        raise _NeedsOrbax
    dtype, shape = request.dtype, leaf.shape if request.shape is None else tuple(request.shape)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        shape = leaf.shape[:-1] if request.shape is None else shape
    elif leaf.key_impl:  # Orbax describes a key by its data, and still returns a key
        dtype, shape = None, leaf.shape
    elif shape != leaf.shape and not request.strict:  # to be padded or cut
        raise _NeedsOrbax
    return Slot(leaf.path, kind, lambda: None, shape, dtype, None if kind == "numpy" else request.sharding)
