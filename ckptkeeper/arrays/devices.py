"""Where a device's memory is, how much of it is in use, and bit-exact copies of parts of its arrays."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.experimental
import numpy as np
from jax import lax
from jax.sharding import Sharding

from ckptkeeper.format import chunks, grid
from ckptkeeper.format.dtypes import is_narrow

Device = Any

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
sharding_on = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding


def is_accelerator(device: Device) -> bool:
    return device.platform != "cpu"


def memory_stats(device: Device) -> Mapping[str, int] | None:
    return device.memory_stats()


def has_pinned_memory(device: Device) -> bool:
    return any(memory.kind == "pinned_host" for memory in device.addressable_memories())


def default_device() -> Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def local(sharding: Sharding | None) -> list[Device]:
    return list(sharding.addressable_devices) if sharding else [default_device()]


def in_host_memory(sharding: Sharding) -> bool:
    """True on the CPU backend, and for arrays offloaded from an accelerator."""
    device: Device = next(iter(sharding.device_set))
    return not is_accelerator(device) or (device.platform != "cpu" and "host" in (sharding.memory_kind or ""))


def host_bytes(sharding: Sharding | None, shape: grid.Shape, dtype: np.dtype) -> int:
    """What an array with this sharding takes in this process's host memory."""
    sharding = sharding or sharding_on(default_device())
    if not in_host_memory(sharding):
        return 0
    return math.prod(sharding.shard_shape(shape)) * dtype.itemsize * len(sharding.addressable_devices)


def is_packed(dtype: np.dtype) -> bool:
    """Whether a device may keep several elements in one byte, where NumPy gives each a byte of its own."""
    return is_narrow(chunks.name_of(dtype))


def bits_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which to move an array. XLA may widen a small float to move it, which rewrites its NaNs."""
    is_small_float = chunks.is_float(dtype) and dtype.itemsize < 4 and not is_packed(dtype)  # a packed one has no NaN
    return np.dtype(f"uint{8 * dtype.itemsize}") if is_small_float else dtype


@contextmanager
def moving(*dtypes: np.dtype) -> Iterator[None]:
    """Lets this thread transfer arrays of these dtypes, whatever guards and precision the program has set."""
    with ExitStack() as stack:
        stack.enter_context(jax.transfer_guard("allow"))
        stack.enter_context(jax.debug_nans(False))
        stack.enter_context(jax.debug_infs(False))
        if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in set(dtypes)):
            stack.enter_context(enable_x64(True))
        yield


def corner(area: grid.Region) -> np.ndarray:
    """Offsets are an argument, not a constant, so that all chunks of one shape share a compilation."""
    return np.array(grid.origin(area), np.uint32)


def slice_bits(array: jax.Array, start: jax.Array, size: grid.Shape) -> jax.Array:
    bits = bits_dtype(array.dtype)
    return lax.dynamic_slice(array if bits == array.dtype else array.view(bits), list(start), size)


@functools.partial(jax.jit, static_argnums=2)
def copy_region(array: jax.Array, start: jax.Array, size: grid.Shape) -> jax.Array:
    return jax.numpy.copy(slice_bits(array, start, size))  # without the copy, jit may hand back a whole input as it is


def cut(array: jax.Array, area: grid.Region) -> jax.Array:
    """A copy of part of a single-device array, on the same device, as `bits_dtype`."""
    with moving(array.dtype), jax.default_device(*array.devices()):  # or jit would move an uncommitted array
        return copy_region(array, corner(area), grid.extent(area))


def is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
