"""Running one function on many regions of a device's arrays, in a few launches.

A batch of regions is one XLA program, which takes seconds to compile. That happens in the background, and until it is
done each region is launched by itself. So a train loop never waits for a large compilation.
"""

import logging
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ckptkeeper.arrays import devices
from ckptkeeper.format import grid
from ckptkeeper.threads import CORES, batches, map_parallel, try_start
from ckptkeeper.units import GiB, MiB

log = logging.getLogger("ckptkeeper")

T = TypeVar("T")

_BATCH_BYTES, _BATCH_REGIONS = 2 * GiB, 256
_MOST_PROGRAMS = 256
_MOST_SCRATCH = 256 * MiB  # a program that needs more has probably been compiled to copy whole arrays


class Box(NamedTuple):
    """A part of an array, in a form that can be hashed."""

    corner: grid.Shape
    shape: grid.Shape

    @classmethod
    def of(cls, area: grid.Region) -> "Box":
        return cls(grid.origin(area), grid.extent(area))


Region = tuple[jax.Array, Box]
"""A part of an array that is on one device."""


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., jax.Array]
    """A jitted function of an array, a region's corner, its static shape, and any further arguments."""
    stacks: bool = False
    """Whether the results are small and alike. A batch then loops over its regions, and returns one array."""


class _Signature(NamedTuple):
    """All that a batch's program depends on. It refers to no array."""

    kernel: Kernel
    device: devices.Device
    arrays: tuple[tuple[grid.Shape, np.dtype, bool], ...]
    """The shape, dtype and weak type of each."""
    regions: tuple[tuple[int, Box], ...]
    """Each with its array's index."""


class Batch:
    """Regions of arrays on one device."""

    def __init__(self, kernel: Kernel, regions: Sequence[Region], arguments: tuple[np.ndarray, ...] = ()) -> None:
        self._kernel, self._regions, self._arguments = kernel, regions, arguments
        self._arrays = list({id(array): array for array, _ in regions}.values())
        (self._device,) = self._arrays[0].devices()
        index = {id(array): position for position, array in enumerate(self._arrays)}
        self._signature = _Signature(
            kernel,
            self._device,
            tuple((array.shape, array.dtype, array.weak_type) for array in self._arrays),
            tuple((index[id(array)], box) for array, box in regions),
        )

    def prepare(self) -> bool:
        """Returns whether the batch takes one launch. If it has no program yet, one is compiled in the background."""
        return compiler.program_for(self._signature, self._arguments) is not None

    def launch(self) -> Any:
        """Returns the results in order, as a list or stacked. They may not be ready yet."""
        if program := compiler.program_for(self._signature, self._arguments):
            try:
                with devices.moving(*(array.dtype for array in self._arrays)), jax.default_device(self._device):
                    return program(self._arrays, *self._arguments)
            except (TypeError, ValueError) as error:
                if devices.is_out_of_memory(error):
                    raise
                compiler.reject(self._signature, error)  # the arrays have a layout of their own, for example
        return self.launch_singly()

    def launch_singly(self) -> list[jax.Array]:
        """Launches each region by itself. Each shape compiles a small program, so the shapes get a thread each."""
        alike: dict[Hashable, list[int]] = {}
        for position, (array, box) in enumerate(self._signature.regions):
            alike.setdefault((self._signature.arrays[array], box.shape), []).append(position)
        results: list[Any] = [None] * len(self._regions)

        def launch_all(positions: list[int]) -> None:
            with devices.moving(self._regions[positions[0]][0].dtype), jax.default_device(self._device):
                for position in positions:
                    array, (corner, shape) = self._regions[position]
                    results[position] = self._kernel.function(
                        array, np.array(corner, np.uint32), shape, *self._arguments
                    )

        map_parallel(launch_all, list(alike.values()), min(CORES, 16))
        return results


def split(
    kernel: Kernel, items: Sequence[T], regions: Sequence[Region], arguments: tuple[np.ndarray, ...] = ()
) -> list[tuple[Batch, Sequence[T]]]:
    """Splits items, each with a region on one device, into batches. Fewer give the same batches, but for the last."""
    sizes = (math.prod(box.shape) * array.dtype.itemsize for array, box in regions)
    shares = [max(size / _BATCH_BYTES, 1 / _BATCH_REGIONS) for size in sizes]
    spans = (slice(part[0], part[-1] + 1) for part in batches(range(len(shares)), shares.__getitem__, 1))
    return [(Batch(kernel, regions[span], arguments), items[span]) for span in spans]


class _Compiler:
    """Compiles programs one at a time, on a thread that runs only while there are some to compile."""

    def __init__(self) -> None:
        self._programs: dict[_Signature, Any] = {}  # None for one that is queued, or cannot be used
        self._queue: list[tuple[_Signature, tuple[np.ndarray, ...]]] = []
        self._tested: set[tuple[Kernel, devices.Device]] = set()
        self._changed = threading.Condition()

    def program_for(self, signature: _Signature, arguments: tuple[np.ndarray, ...]) -> Any:
        with self._changed:
            if signature in self._programs:
                return self._programs[signature]
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[signature] = None
            self._queue.append((signature, arguments))
            if len(self._queue) == 1 and not try_start(self._work):
                self._queue.clear()
            return None

    def reject(self, signature: _Signature, reason: Exception) -> None:
        log.debug("A batch on %s is launched region by region: %r", signature.device, reason)
        self._programs[signature] = None

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)

    def _work(self) -> None:
        while True:
            signature, arguments = self._queue[0]
            try:
                if threading.main_thread().is_alive():  # or the process is waiting to exit
                    self._self_test(signature, arguments)
                    self._programs[signature] = _compile(signature, arguments)
            except Exception as error:
                self.reject(signature, error)
            with self._changed:
                del self._queue[0]
                if not self._queue:
                    self._changed.notify_all()
                    return

    def _self_test(self, signature: _Signature, arguments: tuple[np.ndarray, ...]) -> None:
        """Raises unless a small batch gives the same bits as single launches do, NaNs included."""
        kernel, device = signature.kernel, signature.device
        if (kernel, device) in self._tested:
            return
        bits = np.arange(2**16, dtype=np.uint16).reshape(4, -1)
        with devices.moving():
            array = jax.device_put(bits.view(jnp.bfloat16), device)
            regions = [(array, Box((row, 0), (1, bits.shape[1]))) for row in range(len(bits))]
            batch = Batch(kernel, regions, arguments)
            together = _compile(batch._signature, arguments)([array], *arguments)
            if not np.array_equal(jax.device_get(together), jax.device_get(batch.launch_singly())):
                raise RuntimeError("a batch and single launches gave different results")
        self._tested.add((kernel, device))


def _compile(signature: _Signature, arguments: tuple[np.ndarray, ...]) -> Any:
    kernel = signature.kernel

    def run(arrays: list[jax.Array], *extra: jax.Array) -> Any:
        results: list[jax.Array] = []
        for (index, shape), regions in groupby(signature.regions, lambda region: (region[0], region[1].shape)):
            corners = np.array([box.corner for _, box in regions], np.uint32)

            def apply(corner: Any, index: int = index, shape: grid.Shape = shape) -> jax.Array:
                return kernel.function(arrays[index], corner, shape, *extra)

            results += [jax.lax.map(apply, corners)] if kernel.stacks else map(apply, corners)
        return jnp.concatenate(results) if kernel.stacks else results

    sharding = devices.sharding_on(signature.device)
    arrays = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak_type)
        for shape, dtype, weak_type in signature.arrays
    ]
    with devices.moving(*(dtype for _, dtype, _ in signature.arrays)):
        program = jax.jit(run).lower(arrays, *arguments).compile()
    scratch = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
    if scratch > _MOST_SCRATCH:
        raise RuntimeError(f"it needs {scratch} bytes of scratch memory")
    return program


compiler = _Compiler()
