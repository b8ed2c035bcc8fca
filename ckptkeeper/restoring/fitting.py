"""Whether restored arrays fit on the host and on their devices, and making room for them."""

import math

import numpy as np

from ckptkeeper.arrays import devices
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import reading_demand
from ckptkeeper.memory.projection import Demand
from ckptkeeper.restoring.matching import Wanted


def demand(checkpoint: Checkpoint, arrays: list[Wanted]) -> Demand:
    on_accelerator = any(wanted.sharding and not devices.in_host_memory(wanted.sharding) for wanted in arrays)
    reading = reading_demand(checkpoint, [(wanted.item, wanted.leaf) for wanted in arrays])
    return reading.placed(sum(map(_resident, arrays)), on_accelerator)


def device_shortfall(arrays: list[Wanted]) -> tuple[devices.Device, int, int] | None:
    """An accelerator that cannot hold its shards, with the bytes that they need and the bytes that it has free."""
    needs: dict[devices.Device, int] = {}
    for wanted in arrays:
        if wanted.sharding and not devices.in_host_memory(wanted.sharding):
            size = math.prod(wanted.sharding.shard_shape(wanted.leaf.shape)) * wanted.dtype.itemsize
            for device in wanted.sharding.addressable_devices:
                needs[device] = needs.get(device, 0) + size
    for device, need in needs.items():
        stats = devices.memory_stats(device) or {}
        if "bytes_limit" in stats and need > (free := stats["bytes_limit"] - stats.get("bytes_in_use", 0)):
            return device, need, free
    return None


def take_over_targets(arrays: list[Wanted]) -> None:
    """Deletes the target's JAX arrays, and marks its NumPy arrays to be filled where they are."""
    taken: list[np.ndarray] = []
    for wanted in arrays:
        if not wanted.slot or (old := wanted.slot.value()) is None:
            continue
        if wanted.slot.kind == "jax" and not old.is_deleted():
            old.delete()
        elif wanted.slot.kind == wanted.form == "numpy" and old.flags.writeable and old.dtype == wanted.dtype:
            # Memory that is shared, by a broadcast view's elements or by two leaves, can hold only one value.
            is_broadcast = any(
                stride == 0 and length > 1 for stride, length in zip(old.strides, old.shape, strict=True)
            )
            if not is_broadcast and not any(np.shares_memory(old, other) for other in taken):
                wanted.into = old
                taken.append(old)


def _resident(wanted: Wanted) -> int:
    if wanted.sharding:
        return devices.host_bytes(wanted.sharding, wanted.leaf.shape, wanted.dtype)
    return math.prod(wanted.leaf.shape) * wanted.dtype.itemsize if wanted.into is None else 0
