"""A state taken apart into items and leaves, or refused before anything is written."""

import json
import math
from typing import Any

import jax
import msgspec
import numpy as np

from ckptkeeper.arrays import devices, shardings, tree
from ckptkeeper.arrays.items import Files, Json, Tree, classify
from ckptkeeper.errors import StateMismatch, bulleted
from ckptkeeper.format import chunks, names
from ckptkeeper.format.contents import EMPTY_KINDS, Item, Leaf, label
from ckptkeeper.format.orbax_files import JSON_FILE
from ckptkeeper.run.layout import MANIFEST
from ckptkeeper.storage import Store

_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class Array(msgspec.Struct, gc=False):
    item: str
    leaf: Leaf
    value: Any
    """A JAX or NumPy array, or in a preflight a ShapeDtypeStruct."""
    sharding: jax.sharding.Sharding | None
    is_global: bool
    """Whether other processes hold parts of it. Otherwise each process has its own whole copy."""


class _Home(msgspec.Struct):
    sharding: jax.sharding.Sharding | None = None
    described: dict[str, Any] | None = None
    is_global: bool = False


class FlatState:
    def __init__(self, state: Any, *, abstract: bool = False) -> None:
        self.items: dict[str, Item] = {}
        self.arrays: list[Array] = []
        self.files: dict[str, bytes] = {}
        self.writers: dict[str, Files] = {}
        self._abstract = abstract
        self._homes: dict[Any, _Home] = {}  # thousands of leaves share a few shardings
        self._problems: list[str] = []
        try:
            for name, item in classify(state).items():
                self._add(name, item)
        except RecursionError:
            self._problems.append("it is nested too deeply, or contains itself")
        if not self.items:
            self._problems.append("it has no items")
        if self._problems:
            raise StateMismatch(bulleted("This state cannot be saved, and nothing was written:", self._problems))

    @property
    def nbytes(self) -> int:
        return sum(array.leaf.nbytes for array in self.arrays)

    def unallocated_host_bytes(self) -> int:
        """What the abstract leaves will take in host memory, once they exist."""
        abstract = (array for array in self.arrays if isinstance(array.value, jax.ShapeDtypeStruct))
        return sum(devices.host_bytes(a.sharding, a.leaf.shape, chunks.dtype_named(a.leaf.dtype)) for a in abstract)

    def uses_accelerator(self) -> bool:
        used = (device for home in self._homes.values() for device in devices.local(home.sharding))
        return any(map(devices.is_accelerator, used))

    def check_savable(self, store: Store, *, has_tracked: bool) -> None:
        """Refuses a state that is empty, or whose names this store cannot tell apart."""
        if not has_tracked and self._is_empty():
            raise StateMismatch(
                "This state holds no arrays, numbers or text, so nothing was written: an empty step would take the "
                "place of real ones. If you passed a function or a method, call it and save its result."
            )
        clashes = names.case_clashes(self.items)
        if clashes and store.exists(MANIFEST.upper()):  # which only a disk that ignores case can find
            raise StateMismatch(bulleted(f"{store.url} ignores the case of names, and nothing was written:", clashes))

    def _is_empty(self) -> bool:
        has_leaves = any(leaf.kind not in EMPTY_KINDS for item in self.items.values() for leaf in item.leaves)
        has_json = any(data not in (b"null", b"{}", b"[]") for data in self.files.values())
        return not (has_leaves or has_json or self.writers)

    def _add(self, name: str, item: Tree | Json | Files) -> None:
        if problem := names.item_problem(name):
            self._problems.append(problem)
        if isinstance(item, Files):
            self.items[name], self.writers[name] = Item("files", handler=item.handler), item
        elif isinstance(item, Json):
            self.items[name], self.files[f"{name}/{JSON_FILE}"] = Item("json"), json.dumps(item.value).encode()
        else:
            leaves = []
            for node in tree.flatten(item.value)[0]:
                try:
                    leaves.append(self._leaf(name, node))
                except _Unstorable as reason:
                    self._problems.append(f"{label(name, node.path)}: {reason}")
            self._problems += names.leaf_problems(name, leaves)
            self.items[name] = Item("tree", leaves, item.handler, item.custom_metadata)

    def _leaf(self, item: str, node: tree.Node) -> Leaf:
        value = node.value
        leaf = Leaf(node.path, node.keys, "none")
        if not _is_utf8(leaf.name + (value if isinstance(value, str) else "")):
            raise _Unstorable("has text that is not valid Unicode")
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
            value = self._jax_array(leaf, value)
        elif isinstance(value, str):
            leaf.kind, leaf.text = "text", str.__str__(value)
            return leaf
        elif isinstance(value, np.ma.MaskedArray):
            raise _Unstorable("is a masked array. Save its data and its mask as two leaves")
        elif isinstance(value, np.ndarray | np.generic):
            leaf.kind, value = (
                ("numpy", value) if isinstance(value, np.ndarray) else ("numpy_scalar", np.asarray(value))
            )
        elif dtype := next((dtype for python, dtype in _SCALARS.items() if isinstance(value, python)), None):
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise _Unstorable("is an integer of more than 64 bits. Put it in a JSON item")
            leaf.kind, value = "scalar", np.asarray(value, dtype)
        elif kind := tree.empty_kind(value):
            leaf.kind = kind
            return leaf
        else:
            advice = (
                "Save nnx.state(model)"
                if "nnx" in str(type(value).__mro__)
                else "Convert it, or register it as a pytree"
            )
            raise _Unstorable(f"is a {type(value).__name__}, not an array, a number or text. {advice}")
        leaf.dtype, leaf.shape = chunks.name_of(value.dtype), tuple(value.shape)
        if leaf.dtype not in chunks.DTYPES:
            raise _Unstorable(f"has the dtype {value.dtype}, which Orbax cannot read. Cast it, or view it as integers")
        home = self._home(value.sharding) if leaf.kind == "jax" else _Home()
        leaf.sharding = home.described
        self.arrays.append(Array(item, leaf, value, home.sharding, home.is_global))
        return leaf

    def _home(self, sharding: Any) -> _Home:
        if (home := self._homes.get(sharding)) is None:
            home = self._homes[sharding] = _Home()
            if shardings.is_concrete(sharding):
                home.sharding, home.described = sharding, shardings.describe(sharding)
                home.is_global = not sharding.is_fully_addressable
        return home

    def _jax_array(self, leaf: Leaf, value: Any) -> Any:
        leaf.kind = "jax"
        is_key = not isinstance(value.dtype, np.dtype) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        if isinstance(value, jax.core.Tracer):
            raise _Unstorable("is a tracer. Save outside jit")
        if isinstance(value, jax.ShapeDtypeStruct):
            if not self._abstract:
                raise _Unstorable("is a ShapeDtypeStruct, which has no values")
            return jax.ShapeDtypeStruct((math.prod(value.shape), 4), np.uint32) if is_key else value
        if value.is_deleted():
            raise _Unstorable("has been donated or deleted. Save the state that the train step returned")
        if is_key:
            leaf.key_impl, value = str(jax.random.key_impl(value)), jax.random.key_data(value)
        leaf.committed, leaf.weak_type = value.committed, value.weak_type
        return value


class _Unstorable(Exception):
    pass


def _is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)
