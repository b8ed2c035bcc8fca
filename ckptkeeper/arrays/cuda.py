"""Copying from an NVIDIA GPU through the CUDA driver, on a stream of our own.

Such a copy waits for nothing that XLA has queued, needs no device memory, and can fill page-locked memory directly.
JAX does not promise that an array's address may be used like this, so `fetching` tests it before it relies on it.
"""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np

from ckptkeeper.arrays import devices
from ckptkeeper.format import chunks, grid
from ckptkeeper.units import MiB

# The bus can only write to page-locked memory. Any other destination is filled through one of these buffers.
_BOUNCE_BUFFERS, _BOUNCE_BYTES = 8, 8 * MiB

# From cuda.h.
_ATTRIBUTE_DEVICE_ORDINAL = 9
_STREAM_NON_BLOCKING = 1
_REGISTER_FOR_ALL_CONTEXTS = 1


class DriverError(RuntimeError):
    pass


def load_library() -> Any:
    """Raises OSError on a machine without NVIDIA's driver."""
    return ctypes.CDLL("libcuda.so.1")


class Driver:
    """One for each process. Any number of threads may copy at once."""

    def __init__(self) -> None:
        self._library = load_library()
        self._contexts: dict[devices.Device, c_void_p] = {}
        self._streams: dict[devices.Device, c_void_p] = {}
        self._bounce_buffers: SimpleQueue[np.ndarray] = SimpleQueue()
        self._page_locked: dict[int, int] = {}  # from the first address to the end

    def connect(self, array: jax.Array) -> None:
        """Opens a stream to the GPU that holds `array`. JAX's numbering of GPUs need not be the driver's."""
        (device,) = array.devices()
        ordinal, handle, context, stream = c_int(), c_int(), c_void_p(), c_void_p()
        address = c_uint64(array.unsafe_buffer_pointer())
        self._call("cuPointerGetAttribute", byref(ordinal), _ATTRIBUTE_DEVICE_ORDINAL, address)
        self._call("cuDeviceGet", byref(handle), ordinal)
        self._call("cuDevicePrimaryCtxRetain", byref(context), handle)
        self._contexts[device] = context
        with self._using(device):
            self._call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
            if not self._streams:
                memory = chunks.allocate(_BOUNCE_BUFFERS * _BOUNCE_BYTES)
                self._lock_pages(memory)
                for buffer in np.split(memory, _BOUNCE_BUFFERS):
                    self._bounce_buffers.put(buffer)
        self._streams[device] = stream

    def copy(self, array: jax.Array, area: grid.Region, out: np.ndarray) -> bool:
        """Copies `array[area]` to `out`. Returns False, and copies nothing, unless it is one run of bytes."""
        offset = _offset_of_run(array, area)
        if offset is None:
            return False
        (device,) = array.devices()
        address = array.block_until_ready().unsafe_buffer_pointer() + offset
        with self._using(device):
            if self._is_page_locked(out):
                self._transfer(device, address, out)
                return True
            bounce = self._bounce_buffers.get()
            try:
                for slab in grid.slabs(out.shape, len(bounce) // out.itemsize):
                    part = grid.view(out, slab)
                    self._transfer(device, address, bounce[: part.nbytes])
                    np.copyto(part, bounce[: part.nbytes].view(out.dtype).reshape(part.shape))
                    address += part.nbytes
            finally:
                self._bounce_buffers.put(bounce)
        return True

    @contextmanager
    def page_locked(self, memory: np.ndarray, device: devices.Device) -> Iterator[None]:
        """Lets copies into `memory` run at the speed of the bus. Leaving may wait for all that the GPU has queued."""
        with self._using(device):
            self._lock_pages(memory)
        try:
            yield
        finally:
            del self._page_locked[memory.ctypes.data]
            with self._using(device):
                self._call("cuMemHostUnregister", c_void_p(memory.ctypes.data))

    def _lock_pages(self, memory: np.ndarray) -> None:
        start = memory.ctypes.data
        self._call("cuMemHostRegister_v2", c_void_p(start), c_size_t(memory.nbytes), _REGISTER_FOR_ALL_CONTEXTS)
        self._page_locked[start] = start + memory.nbytes

    def _is_page_locked(self, out: np.ndarray) -> bool:
        first = out.ctypes.data
        ranges = self._page_locked.copy().items()
        return out.flags.c_contiguous and any(start <= first and first + out.nbytes <= end for start, end in ranges)

    def _transfer(self, device: devices.Device, address: int, out: np.ndarray) -> None:
        stream = self._streams[device]
        self._call("cuMemcpyDtoHAsync_v2", c_void_p(out.ctypes.data), c_uint64(address), c_size_t(out.nbytes), stream)
        self._call("cuStreamSynchronize", stream)

    @contextmanager
    def _using(self, device: devices.Device) -> Iterator[None]:
        """XLA remembers which context each thread has, so the old one is put back."""
        self._call("cuCtxPushCurrent_v2", self._contexts[device])
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise DriverError(f"{function} failed with CUDA error {code}")


def _offset_of_run(array: Any, area: grid.Region) -> int | None:
    """The byte at which `area` starts in the array's buffer, if its elements follow one another there in C order."""
    layout = array.format.layout if hasattr(array, "format") else array.layout.device_local_layout
    is_plain = layout is not None and layout.major_to_minor == tuple(range(array.ndim))
    if not is_plain or devices.is_packed(array.dtype) or array.on_device_size_in_bytes() != array.nbytes:
        return None
    single = (1,) * array.ndim
    first = grid.position(grid.origin(area), array.shape, single)
    last = grid.position(tuple(side.stop - 1 for side in area), array.shape, single)
    return first * array.dtype.itemsize if last - first + 1 == math.prod(grid.extent(area)) else None
