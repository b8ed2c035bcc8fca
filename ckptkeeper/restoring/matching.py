"""Deciding what one stored leaf becomes: its kind, its dtype and its devices."""

import functools
import json
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from ckptkeeper.arrays import devices, kinds, shardings
from ckptkeeper.format import chunks
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.selecting import Rename
from ckptkeeper.restoring.targets import Slot

Remedy = Literal["partial", "cast", "shape"] | None


@dataclass(frozen=True)
class Options:
    """The arguments of `load`, `restore` and `resume` that shape the result."""

    shardings: Any = None
    partial: bool = False
    cast: bool = False
    dtype: Any = None
    numpy: bool = False
    in_place: bool = False
    rename: Rename = None


@dataclass(slots=True, eq=False)
class ArrayPlan:
    """A stored array, and what to make of it."""

    item: str
    leaf: Leaf
    form: str
    """The kind of leaf to return: "jax", "numpy", "numpy_scalar" or "scalar"."""
    dtype: np.dtype
    slot: Slot | None = None
    key_impl: Any = None
    sharding: Sharding | None = None
    committed: bool = True
    only_if_exact: bool = False
    """It is a single number, and comes back as it was saved if `dtype` cannot hold it exactly."""
    lost_its_devices: bool = False
    """It goes to the default device only because the saved ones are not here."""


class Difference(Exception):
    """A leaf does not match its slot. The message follows the leaf's path."""

    def __init__(self, message: str, remedy: Remedy = None) -> None:
        super().__init__(message)
        self.remedy = remedy


class LeafMatcher:
    def __init__(self, options: Options, resuming: bool) -> None:
        self._options, self._resuming = options, resuming
        self._default = devices.sharding_on(devices.default_device())
        self._mesh = shardings.current_mesh()
        # Thousands of leaves share a few shardings.
        self._as_saved = functools.cache(lambda saved: shardings.recreate(json.loads(saved)))
        self._on_mesh = functools.cache(lambda mesh, asked, saved: shardings.on_mesh(mesh, asked, json.loads(saved)))

    def match(self, item: str, leaf: Leaf, slot: Slot | None, given: Sharding | None) -> ArrayPlan | str:
        """Returns the leaf's text, or a plan for its array. `given` is its entry in the `shardings` argument."""
        if slot and (slot.kind == "text") != (leaf.kind == "text"):
            raise Difference("is text on one side, and an array on the other")
        if leaf.kind == "text":
            return leaf.text
        if slot and self._resuming:
            slot, given = self._allow_for_training(leaf, slot, given)
        plan = ArrayPlan(item, leaf, self._form(leaf, slot, given), chunks.dtype_named(leaf.dtype), slot, leaf.key_impl)
        if slot:
            self._fit(plan, slot)
        if self._options.dtype is not None and chunks.is_float(plan.dtype) and plan.form in ("jax", "numpy"):
            plan.dtype, plan.only_if_exact = np.dtype(self._options.dtype), False
        if plan.form == "jax":
            self._narrow(plan)
            self._place(plan, given)
        return plan

    def _allow_for_training(self, leaf: Leaf, slot: Slot, given: Sharding | None) -> tuple[Slot, Sharding | None]:
        """Drops what a slot asks for if the initial value only stood in for what train steps made of it."""
        stored, cast = chunks.dtype_named(leaf.dtype), self._options.cast
        if leaf.kind == "numpy" and not cast and jax.dtypes.canonicalize_dtype(stored) != stored:
            given = None  # a device would narrow it
        if slot.kind == "scalar":  # `loss_sum=0` becomes whatever is added to it
            return Slot(slot.path, "scalar", slot.value, leaf.shape, follows_mesh=True), given
        if leaf.kind != "jax" or leaf.key_impl or slot.dtype is None or slot.dtype == stored:
            return slot, given
        if slot.kind == "numpy" and not cast:  # jit turns `np.zeros(3)` into a JAX float32
            return Slot(slot.path, "abstract", slot.value, slot.shape, follows_mesh=True), given
        if slot.weak_type and not (cast and chunks.is_float(stored) == chunks.is_float(slot.dtype)):
            return replace(slot, dtype=None), given  # like a Python number, `jnp.array(0)` adapts
        return slot, given

    def _form(self, leaf: Leaf, slot: Slot | None, given: Sharding | None) -> str:
        if self._options.numpy:
            return "numpy" if leaf.kind == "jax" else leaf.kind
        if slot and slot.kind in ("jax", "numpy"):
            return "jax" if given else slot.kind
        if slot and slot.kind == "abstract" and (given or shardings.is_concrete(slot.sharding)):
            return "jax"
        # Tracing under a mesh gives every leaf a sharding, so only one that splits the array asks for devices.
        is_split = self._mesh and slot and slot.sharding and not slot.sharding.is_fully_replicated
        return "jax" if leaf.kind == "numpy" and (given or is_split) else leaf.kind

    def _fit(self, plan: ArrayPlan, slot: Slot) -> None:
        """Gives the plan the slot's dtype, and checks the shape."""
        leaf, shape = plan.leaf, slot.shape
        if slot.dtype is None:
            pass
        elif not isinstance(slot.dtype, np.dtype) and kinds.is_key(slot.dtype):
            impl, data_shape = _key_layout(slot.dtype)
            if leaf.dtype != "uint32" or leaf.key_impl not in (None, impl):
                raise Difference(f"is a {impl} key in the target, but {leaf.key_impl or leaf.dtype} in the checkpoint")
            plan.key_impl, shape = impl, shape + data_shape
        elif leaf.key_impl and plan.form == "jax":
            self._require_cast(f"is a {leaf.key_impl} key in the checkpoint, but {slot.dtype} in the target")
            plan.key_impl, plan.dtype = None, np.dtype(slot.dtype)
        elif slot.kind == "scalar":  # `step=0` in a new state is an int32 array after one train step
            if leaf.kind == "jax" and chunks.is_float(plan.dtype) != chunks.is_float(slot.dtype):
                python_type = type(slot.value()).__name__
                self._require_cast(f"is {plan.dtype} in the checkpoint, but a Python {python_type} in the target")
        elif slot.dtype != plan.dtype:
            self._convert(plan, slot)
        if shape != leaf.shape:
            raise Difference(f"has the shape {leaf.shape} in the checkpoint, but {shape} in the target", "shape")

    def _convert(self, plan: ArrayPlan, slot: Slot) -> None:
        """For a slot whose dtype is not the stored one."""
        leaf, stored, asked = plan.leaf, plan.dtype, np.dtype(slot.dtype)
        is_narrowed = leaf.kind != "jax" and jax.dtypes.canonicalize_dtype(stored) == asked
        is_number = leaf.kind in ("scalar", "numpy_scalar")
        if self._options.cast:
            plan.dtype = asked
        elif is_narrowed and slot.kind == "abstract" and plan.form != "jax":
            pass  # only tracing has narrowed the target: the caller's own value has 64 bits
        elif (leaf.kind == "scalar" and is_narrowed) or (is_number and self._resuming):
            if plan.form != leaf.kind:  # otherwise it stays a number
                plan.dtype, plan.only_if_exact = asked, True
        elif self._options.dtype is not None and chunks.is_float(stored) and chunks.is_float(asked):
            plan.dtype = asked
        else:
            raise Difference(f"is {stored} in the checkpoint, but {asked} in the target", "cast")

    def _narrow(self, plan: ArrayPlan) -> None:
        narrow = jax.dtypes.canonicalize_dtype(plan.dtype)
        if narrow != plan.dtype:
            self._require_cast(f"is {plan.dtype}, which JAX would narrow unless jax_enable_x64 is set")
            plan.dtype = narrow

    def _place(self, plan: ArrayPlan, given: Sharding | None) -> None:
        """Takes the sharding from the `shardings` argument, else from the target, else from the checkpoint."""
        leaf, slot = plan.leaf, plan.slot
        sharding = given or (self._from_slot(leaf, slot) if slot else None)
        if sharding is None and leaf.committed is not False:
            sharding = self._as_saved(json.dumps(leaf.sharding))
            was_on_one_device = "device_str" in (leaf.sharding or {})
            plan.lost_its_devices = sharding is None and leaf.kind == "jax" and not was_on_one_device
        if slot and not given and slot.committed is not None:
            plan.committed = slot.committed
        else:
            plan.committed = sharding is not None and bool(leaf.committed or sharding != self._default)
        plan.sharding = sharding or self._default
        if shardings.is_unreduced(plan.sharding):
            raise Difference("has an unreduced sharding in the target, but a checkpoint holds no partial sums")
        if not shardings.divides(plan.sharding, leaf.shape):
            raise Difference(f"has the shape {leaf.shape}, which {plan.sharding} cannot divide")

    def _from_slot(self, leaf: Leaf, slot: Slot) -> Sharding | None:
        if shardings.is_concrete(slot.sharding):
            return slot.sharding
        if not (self._mesh and slot.follows_mesh):
            return None
        sharding = self._on_mesh(self._mesh, slot.sharding, json.dumps(leaf.sharding))
        if sharding and not slot.sharding and not shardings.divides(sharding, leaf.shape):
            return NamedSharding(self._mesh, jax.sharding.PartitionSpec())  # the saved spec was only a hint
        return sharding

    def _require_cast(self, difference: str) -> None:
        if not self._options.cast:
            raise Difference(difference, "cast")


@functools.cache
def _key_layout(dtype: Any) -> tuple[str, tuple[int, ...]]:
    """A typed key's implementation, and the shape of its data."""
    names = []

    def probe(key: jax.Array) -> jax.Array:
        names.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    shape = jax.eval_shape(probe, jax.ShapeDtypeStruct((), dtype)).shape
    return names[0], shape
