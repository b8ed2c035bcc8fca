"""A model of an NVIDIA GPU under JAX, over CPU arrays. It does what was measured on one, or read in the source.

- A launch, and a copy into a newly allocated buffer, wait for every train step that is queued. XLA's allocation model
  for GPUs is `kComputeSynchronized`. `np.asarray` of an array that is ready does not wait.
- An allocation that does not fit waits 10 s for memory to be freed, and then fails, as in XLA's `BFCAllocator`.
- `largest_free_block_bytes` is 0, as in the CUDA plugins of JAX 0.5.3 and 0.10.2.
- The driver's functions have the names and arguments of cuda.h, and need a current context.

A queued step lasts until the test finishes it, so no test depends on how fast the machine is.
"""

import ctypes
import threading
import weakref

import jax
import numpy as np

from ckptkeeper.arrays import cuda, devices, launching
from ckptkeeper.units import MiB

ALLOCATOR_PATIENCE = 10.0
PINNED = object()
INVALID_VALUE, INVALID_CONTEXT = 1, 201


class FakeGpu:
    def __init__(self, monkeypatch):
        self.limit, self.in_use, self.peak, self.allocations = 2048 * MiB, 0, 1024 * MiB, 0
        self.launches = self.pinned_copies = 0
        self.driver = FakeDriver(self)
        self._idle, self._memory_returned = threading.Event(), threading.Condition()
        self._idle.set()
        device_put, sharding_on, compile_batch = jax.device_put, devices.sharding_on, launching._compile

        def put(value, device=None, **options):
            self.wait_for_steps()
            if device is not PINNED:
                return device_put(value, device, **options)
            self.pinned_copies += 1
            with devices.moving(value.dtype):
                return device_put(np.array(value))

        def on(device, memory_kind=None):
            return PINNED if memory_kind == "pinned_host" else sharding_on(device, memory_kind=memory_kind)

        def singly(batch, launch=launching.Batch.launch_singly):
            results = self._launching(launch)(batch)
            self.launches += len(results) - 1
            return results

        monkeypatch.setattr(jax, "device_put", put)
        monkeypatch.setattr(devices, "sharding_on", on)
        monkeypatch.setattr(devices, "has_pinned_memory", lambda device: True)
        monkeypatch.setattr(devices, "memory_stats", lambda device: self.stats())
        monkeypatch.setattr(devices, "cut", self._launching(devices.cut))
        monkeypatch.setattr(launching.Batch, "launch_singly", singly)
        monkeypatch.setattr(launching, "_compile", lambda *arguments: self._launching(compile_batch(*arguments)))
        monkeypatch.setattr(launching, "compiler", launching._Compiler())
        monkeypatch.setattr(cuda, "load_library", self._load_driver)

    def stats(self):
        return {
            "num_allocs": self.allocations,
            "bytes_in_use": self.in_use,
            "peak_bytes_in_use": self.peak,
            "largest_alloc_size": 512 * MiB,
            "bytes_limit": self.limit,
            "bytes_reserved": 0,
            "peak_bytes_reserved": 0,
            "largest_free_block_bytes": 0,
            "pool_bytes": self.limit,
            "peak_pool_bytes": self.limit,
        }

    def queue_steps(self):
        self._idle.clear()

    def finish_steps(self):
        self._idle.set()

    def wait_for_steps(self):
        assert self._idle.wait(60), "something waited for a train step"

    def evaluate(self, temporaries):
        """Dispatches a computation. Its temporaries are allocated and returned at once, as on a GPU."""
        self._allocate(temporaries)
        self._free(temporaries)

    def _launching(self, function):
        def launch(*arguments):
            self.wait_for_steps()
            results = function(*arguments)
            self.launches += 1
            for result in jax.tree.leaves(results):
                self._allocate(result.nbytes)
                weakref.finalize(result, self._free, result.nbytes)
            return results

        return launch

    def _allocate(self, size):
        with self._memory_returned:
            if not self._memory_returned.wait_for(lambda: self.in_use + size <= self.limit, ALLOCATOR_PATIENCE):
                raise RuntimeError(f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size} bytes.")
            self.in_use += size
            self.peak, self.allocations = max(self.peak, self.in_use), self.allocations + 1

    def _free(self, size):
        with self._memory_returned:
            self.in_use -= size
            self._memory_returned.notify_all()

    def _load_driver(self):
        if not self.driver:
            raise OSError("libcuda.so.1: cannot open shared object file: No such file or directory")
        return self.driver


class FakeDriver:
    """Set `fault` to a function, and each copy returns what that returns, after copying."""

    def __init__(self, gpu):
        self._gpu, self._thread = gpu, threading.local()
        self._blocks_on_steps = {}
        self.registered = {}
        self.copies = []
        """The destination and the size of each."""
        self.fault = lambda destination, size: 0

    def cuPointerGetAttribute(self, data, attribute, pointer):
        data._obj.value = 5
        return 0 if attribute == 9 and isinstance(pointer, ctypes.c_uint64) else INVALID_VALUE

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal.value
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 1000 + device.value
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self._contexts.append(context.value)
        return 0 if context.value == 1005 else INVALID_CONTEXT

    def cuCtxPopCurrent_v2(self, context):
        context._obj.value = self._contexts.pop()
        return 0

    def cuStreamCreate(self, stream, flags):
        stream._obj.value = len(self._blocks_on_steps) + 1
        self._blocks_on_steps[stream._obj.value] = not flags & 1
        return 0 if self._contexts else INVALID_CONTEXT

    def cuMemHostRegister_v2(self, pointer, size, flags):
        self.registered[pointer.value] = size.value
        return 0 if self._contexts else INVALID_CONTEXT

    def cuMemHostUnregister(self, pointer):
        self._gpu.wait_for_steps()
        del self.registered[pointer.value]
        return 0 if self._contexts else INVALID_CONTEXT

    def cuMemcpyDtoHAsync_v2(self, destination, source, size, stream):
        """The bytes arrive only when the stream is synchronized."""
        first, end = destination.value, destination.value + size.value
        assert any(start <= first and end <= start + length for start, length in self.registered.copy().items())
        self._thread.pending = first, source.value, size.value
        return 0 if self._contexts else INVALID_CONTEXT

    def cuStreamSynchronize(self, stream):
        if self._blocks_on_steps[stream.value]:
            self._gpu.wait_for_steps()
        destination, _, size = self._thread.pending
        ctypes.memmove(*self._thread.pending)
        self.copies.append((destination, size))
        return self.fault(destination, size)

    @property
    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])
