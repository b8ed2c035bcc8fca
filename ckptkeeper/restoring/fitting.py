"""Whether restored arrays fit on the host and on their devices, and reusing the target's memory for them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptkeeper.arrays import devices
from ckptkeeper.errors import InsufficientMemory
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import reading_demand
from ckptkeeper.memory.projection import Demand
from ckptkeeper.restoring.matching import ArrayPlan
from ckptkeeper.units import format_size

Destinations = Mapping[ArrayPlan, np.ndarray]
"""The caller's NumPy arrays that are filled where they are."""


def demand(checkpoint: Checkpoint, plans: list[ArrayPlan], destinations: Destinations) -> Demand:
    """The host memory that reading these arrays takes, and keeping them."""
    on_accelerator = any(plan.sharding and not devices.in_host_memory(plan.sharding) for plan in plans)
    reading = reading_demand(checkpoint, [(plan.item, plan.leaf) for plan in plans])
    return reading.placed(sum(_host_bytes(plan) for plan in plans if plan not in destinations), on_accelerator)


def device_refusal(path: str, plans: list[ArrayPlan]) -> InsufficientMemory | None:
    """The error to raise if an accelerator cannot hold its shards."""
    needs: Counter[devices.Device] = Counter()
    for plan in plans:
        if plan.sharding and not devices.in_host_memory(plan.sharding):
            size = math.prod(plan.sharding.shard_shape(plan.leaf.shape)) * plan.dtype.itemsize
            needs.update(dict.fromkeys(plan.sharding.addressable_devices, size))
    for device, need in needs.items():
        stats = devices.memory_stats(device) or {}
        free = stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)
        if need > free:
            return InsufficientMemory(
                f"Cannot restore {path}: it needs {format_size(need)} on {device}, and {format_size(int(free))} is "
                "free. Spread it with shardings=NamedSharding(mesh, PartitionSpec(...)) or a tree of those, or load "
                "it with numpy=True."
            )
    return None


def delete_jax_targets(plans: list[ArrayPlan]) -> int:
    """Frees the target's JAX arrays that the restored ones replace. Returns how many there were."""
    deleted = 0
    for plan in plans:
        array = plan.slot.value() if plan.slot and plan.slot.kind == "jax" else None
        if array is not None and not array.is_deleted():
            array.delete()
            deleted += 1
    return deleted


def numpy_destinations(plans: list[ArrayPlan]) -> Destinations:
    """The target's NumPy arrays that can be filled in place. Memory that is shared can hold only one value."""
    destinations = {}
    by_owner: dict[int | None, list[np.ndarray]] = defaultdict(list)
    for plan in plans:
        array = plan.slot.value() if plan.slot and plan.slot.kind == plan.form == "numpy" else None
        if array is None or not array.flags.writeable or array.dtype != plan.dtype or _is_broadcast(array):
            continue
        neighbours = by_owner[_owner(array)]
        if not any(np.shares_memory(array, other) for other in neighbours):
            destinations[plan] = array
            neighbours.append(array)
    return destinations


def _is_broadcast(array: np.ndarray) -> bool:
    return any(stride == 0 and length > 1 for stride, length in zip(array.strides, array.shape, strict=True))


def _owner(array: Any) -> int | None:
    """Identifies the array that allocated the memory. None if something other than NumPy did."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array) if array.flags.owndata else None


def _host_bytes(plan: ArrayPlan) -> int:
    if plan.sharding:
        return devices.host_bytes(plan.sharding, plan.leaf.shape, plan.dtype)
    return math.prod(plan.leaf.shape) * plan.dtype.itemsize
