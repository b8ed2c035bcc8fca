"""The kinds of leaf that a state can hold: how each is stored, and what it asks for when it is part of a target."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ckptkeeper.arrays import tree
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.grid import Shape

KindName = Literal["jax", "abstract", "numpy", "scalar", "text", "other"]
"""`abstract` has a shape and a dtype but no values. `other` holds no state, or cannot be stored."""

_PYTHON_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class Unstorable(Exception):
    """Its message follows the leaf's path, and says what to do."""


class Outline(NamedTuple):
    """What a target's leaf says about the array that it wants."""

    shape: Shape = ()
    dtype: Any = None
    sharding: Any = None
    committed: bool | None = None
    weak_type: bool = False


class Kind(NamedTuple):
    name: KindName
    matches: Callable[[Any], bool]
    """Gives the same answer for all values of one type."""
    store: Callable[[tree.Node], tuple[Leaf, Any]]
    """Returns the leaf's description, still without dtype and shape, and the array to write, if there is one."""
    outline: Callable[[Any], Outline]


def kind_of(value: Any) -> Kind:
    """The row of the table that `value` belongs to."""
    kind = _BY_TYPE.get(type(value))  # a state has thousands of leaves, and only a few types
    if kind is None:
        kind = _BY_TYPE[type(value)] = next(kind for kind in _KINDS if kind.matches(value))
    return kind


def is_key(dtype: Any) -> bool:
    """Whether this is the dtype of a typed PRNG key."""
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _store_jax(node: tree.Node) -> tuple[Leaf, Any]:
    array = _alive(node.value)
    return Leaf(node.path, node.keys, "jax", committed=array.committed, weak_type=array.weak_type), array


def _store_key(node: tree.Node) -> tuple[Leaf, Any]:
    data, implementation = jax.random.key_data(_alive(node.value)), str(jax.random.key_impl(node.value))
    return Leaf(node.path, node.keys, "jax", committed=data.committed, key_impl=implementation), data


def _store_abstract(node: tree.Node) -> tuple[Leaf, Any]:
    """Only a preflight goes on with the result. It takes a key to be as large as the largest kind."""
    value = node.value
    if is_key(value.dtype):
        value = jax.ShapeDtypeStruct((math.prod(value.shape), 4), np.uint32)
    return Leaf(node.path, node.keys, "jax"), value


def _store_numpy(node: tree.Node) -> tuple[Leaf, Any]:
    if isinstance(node.value, np.ma.MaskedArray):
        raise Unstorable("is a masked array. Save its data and its mask as two leaves")
    return Leaf(node.path, node.keys, "numpy"), node.value


def _store_numpy_scalar(node: tree.Node) -> tuple[Leaf, Any]:
    return Leaf(node.path, node.keys, "numpy_scalar"), np.asarray(node.value)


def _store_number(node: tree.Node) -> tuple[Leaf, Any]:
    dtype = next(dtype for python_type, dtype in _PYTHON_NUMBERS.items() if isinstance(node.value, python_type))
    if dtype is np.int64 and not -(2**63) <= node.value < 2**63:
        raise Unstorable("is an integer of more than 64 bits. Put it in a JSON item")
    return Leaf(node.path, node.keys, "scalar"), np.asarray(node.value, dtype)


def _store_text(node: tree.Node) -> tuple[Leaf, Any]:
    return Leaf(node.path, node.keys, "text", text=str.__str__(node.value)), None


def _store_other(node: tree.Node) -> tuple[Leaf, Any]:
    empty_kind, value_type = tree.empty_kind(node.value), type(node.value)
    if empty_kind:
        return Leaf(node.path, node.keys, empty_kind), None
    advice = "Save nnx.state(model)" if "nnx" in str(value_type.__mro__) else "Convert it, or register it as a pytree"
    raise Unstorable(f"is a {value_type.__name__}, not an array, a number or text. {advice}")


def _refuse_tracer(node: tree.Node) -> tuple[Leaf, Any]:
    raise Unstorable("is a tracer. Save outside jit")


def _alive(array: Any) -> Any:
    if array.is_deleted():
        raise Unstorable("has been donated or deleted. Save the state that the train step returned")
    return array


def _outline_jax(array: Any) -> Outline:
    return Outline(array.shape, array.dtype, array.sharding, array.committed, getattr(array, "weak_type", False))


def _outline_abstract(value: Any) -> Outline:
    sharding, weak_type = getattr(value, "sharding", None), getattr(value, "weak_type", False)
    return Outline(tuple(value.shape), value.dtype, sharding, None, weak_type)


def _outline_host(value: Any) -> Outline:
    array = np.asarray(value)
    return Outline(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))


def _no_outline(value: Any) -> Outline:
    return Outline()


def _instance_of(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


def _describes_array(value: Any) -> bool:
    """Such as the metadata objects that Orbax returns."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not tree.empty_kind(value)


# The first row that matches counts: a tracer and a key are JAX arrays too, and NumPy's text is a NumPy scalar.
_KINDS = (
    Kind("abstract", _instance_of(jax.core.Tracer), _refuse_tracer, _outline_abstract),
    Kind("jax", lambda value: isinstance(value, jax.Array) and is_key(value.dtype), _store_key, _outline_jax),
    Kind("jax", _instance_of(jax.Array), _store_jax, _outline_jax),
    Kind("abstract", _instance_of(jax.ShapeDtypeStruct), _store_abstract, _outline_abstract),
    Kind("text", _instance_of(str), _store_text, _no_outline),
    Kind("numpy", _instance_of(np.ndarray), _store_numpy, _outline_host),
    Kind("scalar", _instance_of(np.generic), _store_numpy_scalar, _outline_host),
    Kind("scalar", _instance_of(*_PYTHON_NUMBERS), _store_number, _outline_host),
    Kind("abstract", _describes_array, _store_other, _outline_abstract),
    Kind("other", _instance_of(object), _store_other, _no_outline),
)
_BY_TYPE: dict[type, Kind] = {}
