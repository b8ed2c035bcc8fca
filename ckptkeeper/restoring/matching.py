"""Deciding what each stored leaf becomes, or listing every way in which a target differs."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding

from ckptkeeper.arrays import devices, shardings, tree
from ckptkeeper.format import chunks
from ckptkeeper.format.contents import EMPTY_KINDS, Leaf, label
from ckptkeeper.restoring.targets import Slot, TargetTree


@dataclass(frozen=True)
class Options:
    shardings: Any = None
    partial: bool = False
    cast: bool = False
    dtype: Any = None
    numpy: bool = False
    in_place: bool = False


@dataclass(eq=False)
class Wanted:
    """A stored array, and what to make of it."""

    item: str
    leaf: Leaf
    form: Literal["jax", "numpy", "numpy_scalar", "scalar"]
    dtype: np.dtype
    slot: Slot | None = None
    sharding: Sharding | None = None
    committed: bool = True
    key_impl: Any = None
    defaulted: bool = False
    """It goes to the default device only because the saved ones are not here."""
    into: np.ndarray | None = field(default=None, repr=False)
    """The caller's array, if it is to be filled in place."""
    result: Any = field(default=None, repr=False)


class Matcher:
    def __init__(self, options: Options) -> None:
        self.wanted: list[Wanted] = []
        self.problems: list[str] = []
        self.absent: list[str] = []
        """The target's leaves that a partial restore leaves as they are."""
        self._options = options
        self._default = devices.sharding_on(devices.default_device())
        self._given = shardings.by_path(options.shardings)
        self._unused = set(self._given) - {()}
        self._recreate = functools.cache(lambda saved: shardings.recreate(json.loads(saved)))

    def with_target(self, item: str, leaves: list[Leaf], target: TargetTree, prefix: tree.Path) -> list[Any]:
        """A value or a Wanted for each slot. `prefix` is where the item is in the `shardings` tree."""
        stored = {leaf.path: leaf for leaf in leaves if leaf.kind not in EMPTY_KINDS}
        values = []
        for slot in target.slots:
            self._sharding_given(prefix + slot.path)
            if slot.kind == "other" and slot.value() is ...:  # Orbax's mark for a leaf to skip
                stored.pop(slot.path, None)
            leaf = None if slot.kind == "other" else stored.pop(slot.path, None)
            if leaf is None and slot.kind != "other":
                name = label(item, slot.path)
                self.absent.append(name)
                if not self._options.partial:
                    self.problems.append(f"{name}: in the target, but not in the checkpoint")
            values.append(self._value(item, leaf, slot, prefix) if leaf else slot.value())
        if not self._options.partial:
            self.problems += [f"{label(item, path)}: in the checkpoint, but not in the target" for path in stored]
        return values

    def without_target(self, item: str, leaves: list[Leaf], prefix: tree.Path) -> list[Any]:
        empty = tree.EMPTY_TYPES
        return [empty[leaf.kind]() if leaf.kind in empty else self._value(item, leaf, None, prefix) for leaf in leaves]

    def unused_shardings(self) -> list[str]:
        return [f"shardings has {'/'.join(path)!r}, which is no part of the state" for path in sorted(self._unused)]

    def _value(self, item: str, leaf: Leaf, slot: Slot | None, prefix: tree.Path) -> Any:
        given = self._sharding_given(prefix + leaf.path)
        try:
            if leaf.kind == "text" or (slot and slot.kind == "text"):
                if slot and (slot.kind == "text") != (leaf.kind == "text"):
                    raise _Differs("is text on one side, and an array on the other")
                return leaf.text
            wanted = self._array(item, leaf, slot, given)
        except _Differs as difference:
            self.problems.append(f"{label(item, leaf.path)}: {difference}")
            return None
        self.wanted.append(wanted)
        return wanted

    def _array(self, item: str, leaf: Leaf, slot: Slot | None, given: Sharding | None) -> Wanted:
        sharding = given or (slot.sharding if slot else None)
        form: Any
        if self._options.numpy:
            form = "numpy" if leaf.kind == "jax" else leaf.kind
        elif slot and slot.kind in ("jax", "numpy"):
            form = "jax" if given else slot.kind
        else:  # the target does not say, so it comes back as it was saved
            form = (
                "jax"
                if sharding and (leaf.kind in ("jax", "numpy") or (slot and slot.kind == "abstract"))
                else leaf.kind
            )
        wanted = Wanted(item, leaf, form, chunks.dtype_named(leaf.dtype), slot, key_impl=leaf.key_impl)
        if slot:
            self._fit(wanted, slot)
        if self._options.dtype is not None and chunks.is_float(wanted.dtype) and form in ("jax", "numpy"):
            wanted.dtype = np.dtype(self._options.dtype)
        if form == "jax":
            self._place(wanted, sharding, slot.committed if slot and not given else None)
        return wanted

    def _fit(self, wanted: Wanted, slot: Slot) -> None:
        leaf, shape, stored = wanted.leaf, slot.shape, wanted.dtype
        if slot.dtype is None:
            pass
        elif jax.dtypes.issubdtype(slot.dtype, jax.dtypes.prng_key):
            impl, trailing = _key_layout(slot.dtype)
            if leaf.dtype != "uint32" or leaf.key_impl not in (None, impl):
                raise _Differs(f"is a {impl} key in the target, but {leaf.key_impl or leaf.dtype} in the checkpoint")
            wanted.key_impl, shape = impl, shape + trailing
        elif leaf.key_impl and wanted.form == "jax":
            if not self._options.cast:
                raise _Differs(f"is a {leaf.key_impl} key in the checkpoint, but {slot.dtype} in the target")
            wanted.key_impl, wanted.dtype = None, np.dtype(slot.dtype)
        elif slot.kind == "scalar":  # `step=0` in a fresh state is an int32 array after one train step
            if chunks.is_float(stored) != chunks.is_float(slot.dtype) and not self._options.cast and leaf.kind == "jax":
                raise _Differs(
                    f"is {stored} in the checkpoint, but a Python {type(slot.value()).__name__} in the target"
                )
        elif (dtype := np.dtype(slot.dtype)) != stored:
            # Tracing narrows 64-bit NumPy arrays, and a Python number has no width of its own.
            narrowed = jax.dtypes.canonicalize_dtype(stored) == dtype and leaf.kind != "jax"
            if narrowed and wanted.form != "jax" and slot.kind == "abstract" and not self._options.cast:
                dtype = stored
            elif not (self._options.cast or self._options.dtype is not None or (narrowed and leaf.kind == "scalar")):
                raise _Differs(f"is {stored} in the checkpoint, but {dtype} in the target")
            wanted.dtype = dtype
        if shape != leaf.shape:
            raise _Differs(f"has the shape {leaf.shape} in the checkpoint, but {shape} in the target")

    def _place(self, wanted: Wanted, sharding: Sharding | None, committed: bool | None) -> None:
        leaf = wanted.leaf
        if (narrow := jax.dtypes.canonicalize_dtype(wanted.dtype)) != wanted.dtype:
            if not self._options.cast:
                raise _Differs(f"is {wanted.dtype}, which JAX would narrow. Enable jax_enable_x64, or pass numpy=True")
            wanted.dtype = narrow
        if sharding is None and leaf.committed is not False:
            sharding = self._recreate(json.dumps(leaf.sharding))
            wanted.defaulted = sharding is None and leaf.kind == "jax" and "device_str" not in (leaf.sharding or {})
        if committed is None:
            committed = sharding is not None and (leaf.committed or sharding != self._default)
        wanted.sharding, wanted.committed = sharding or self._default, committed
        try:
            wanted.sharding.shard_shape(leaf.shape)
        except (ValueError, IndexError, AssertionError):
            raise _Differs(f"has the shape {leaf.shape}, which {wanted.sharding} cannot divide") from None

    def _sharding_given(self, path: tree.Path) -> Sharding | None:
        if (prefix := shardings.longest_prefix(self._given, path)) is None:
            return None
        self._unused.discard(prefix)
        return self._given[prefix]


class _Differs(Exception):
    pass


@functools.cache
def _key_layout(dtype: Any) -> tuple[str, tuple[int, ...]]:
    """A typed key's implementation, and the shape of its data."""
    names = []

    def probe(key: jax.Array) -> jax.Array:
        names.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    shape = jax.eval_shape(probe, jax.ShapeDtypeStruct((), dtype)).shape
    return names[0], shape
