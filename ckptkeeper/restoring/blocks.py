"""The memory that a restore fills: for each array, one block for each shard that this process holds."""

import ctypes
import functools
import math
import mmap
import threading
import warnings
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ckptkeeper.arrays import devices, mapped
from ckptkeeper.format import grid
from ckptkeeper.memory.projection import LARGEST_CHUNK

_MADV_HUGEPAGE = 14


class Block(Protocol):
    @property
    def memory(self) -> np.ndarray | None:
        """The block's elements, if they may be written where they are instead of through `put`."""

    def put(self, area: grid.Region, values: np.ndarray) -> None:
        """Copies `values`, cast to the block's dtype. Threads may put disjoint areas at once."""

    def finish(self) -> jax.Array | np.ndarray:
        """Returns the array. Call it inside `devices.moving`."""


class NumpyBlock:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.memory = None if mapped.is_mapped(array) else array

    def put(self, area: grid.Region, values: np.ndarray) -> None:
        mapped.write(self._array, area, values)

    def finish(self) -> np.ndarray:
        return self._array


class SmallBlock:
    """Put together in host memory and sent to its device whole, which needs no compilation."""

    def __init__(self, shape: grid.Shape, dtype: np.dtype, device: devices.Device, committed: bool) -> None:
        self._committed = committed
        # The CPU backend aliases a well-aligned buffer, and an array that aliases one cannot be donated.
        memory = np.empty(math.prod(shape) * dtype.itemsize + 16, np.uint8)
        start = (8 - memory.ctypes.data) % 16
        self.memory, self._device = memory[start : start - 16].view(dtype).reshape(shape), device

    def put(self, area: grid.Region, values: np.ndarray) -> None:
        np.copyto(grid.view(self.memory, area), values, casting="unsafe")

    def finish(self) -> jax.Array:
        if self._committed:
            return jax.device_put(self.memory, self._device)
        with jax.default_device(self._device):
            return jax.device_put(self.memory)


class FilledBlock:
    """A fresh CPU array, written through its address: no second copy, and still donatable."""

    def __init__(self, array: jax.Array) -> None:
        self._array = array
        address, size = array.unsafe_buffer_pointer(), array.size * array.dtype.itemsize
        page = address // mmap.PAGESIZE * mmap.PAGESIZE
        # First touches are most of a restore's time, and huge pages need a 500th as many.
        _libc().madvise(ctypes.c_void_p(page), ctypes.c_size_t(address - page + size), _MADV_HUGEPAGE)
        memory = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))
        self.memory = memory.view(array.dtype).reshape(array.shape)

    def put(self, area: grid.Region, values: np.ndarray) -> None:
        np.copyto(grid.view(self.memory, area), values, casting="unsafe")

    def finish(self) -> jax.Array:
        return self._array


class UpdatedBlock:
    """An array on any device, updated in place one chunk at a time."""

    memory = None

    def __init__(self, shape: grid.Shape, dtype: np.dtype, device: devices.Device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device
        self._lock = threading.Lock()
        self._bits: jax.Array | None = None

    def put(self, area: grid.Region, values: np.ndarray) -> None:
        bits = devices.bits_dtype(self._dtype)
        with devices.moving(self._dtype), jax.default_device(self._device):
            for part in grid.slabs(values.shape, LARGEST_CHUNK // bits.itemsize):  # a foreign chunk can be gigabytes
                piece = jax.device_put(np.ascontiguousarray(values[part], self._dtype).view(bits)).block_until_ready()
                with self._lock:
                    before = jnp.zeros(self._shape, bits) if self._bits is None else self._bits
                    start = devices.corner(area) + devices.corner(part)
                    self._bits = _update(before, piece, start).block_until_ready()

    def finish(self) -> jax.Array:
        bits, self._bits = self._bits, None
        assert bits is not None
        with jax.default_device(self._device), warnings.catch_warnings():
            # Older JAX cannot donate across dtypes. It copies this one shard, which is nothing for a user to mend.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return bits if bits.dtype == self._dtype else _reinterpret(bits, self._dtype).block_until_ready()


def large_blocks(specs: Sequence[tuple[grid.Shape, np.dtype]], device: devices.Device) -> list[Block]:
    """Blocks for all of one device's large shards."""
    can_fill = not devices.is_accelerator(device) and _can_fill_in_place(device)
    filled = [index for index, (_, dtype) in enumerate(specs) if can_fill and not devices.is_packed(dtype)]
    fresh = dict(zip(filled, _fresh_arrays([specs[index] for index in filled], device), strict=True))
    return [FilledBlock(fresh[i]) if i in fresh else UpdatedBlock(*spec, device) for i, spec in enumerate(specs)]


def _fresh_arrays(specs: Sequence[tuple[grid.Shape, np.dtype]], device: devices.Device) -> list[jax.Array]:
    if not specs:
        return []
    with devices.moving(*(dtype for _, dtype in specs)), jax.default_device(device):
        try:
            from jax.experimental.buffer_callback import buffer_callback
        except ImportError:  # older JAX can only make arrays by writing to every page
            return jax.block_until_ready([jnp.zeros(shape, dtype) for shape, dtype in specs])
        return jax.block_until_ready(_untouched(buffer_callback, tuple(specs)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _untouched(buffer_callback, specs: tuple[tuple[grid.Shape, np.dtype], ...]) -> list[jax.Array]:  # type: ignore[no-untyped-def]
    return buffer_callback(lambda *_: None, [jax.ShapeDtypeStruct(*spec) for spec in specs])()


@functools.cache
def _can_fill_in_place(device: devices.Device) -> bool:
    """Writing through an address is outside JAX's contract, so it is tried once before it is trusted."""
    values = np.arange(2 * 24, dtype=np.float32).reshape(2, 2, 3, 4)
    try:
        blocks = [FilledBlock(array) for array in _fresh_arrays([((2, 3, 4), values.dtype)] * 2, device)]
        for block, part in zip(blocks, values, strict=True):
            block.put(grid.whole(part.shape), part)
        with devices.moving(values.dtype):
            return np.array_equal([np.asarray(block.finish()) for block in blocks], values)
    except (RuntimeError, AttributeError, TypeError, ValueError):
        return False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.partial(jax.jit, donate_argnums=0)
def _update(array: jax.Array, piece: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(array, piece, list(start))


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def _reinterpret(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    return bits.view(dtype)
