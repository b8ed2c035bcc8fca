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


class Region(NamedTuple):
    array: jax.Array
    """On one device."""
    area: grid.Region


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
    regions: tuple[tuple[int, grid.Shape, grid.Shape], ...]
    """The array's index, the shape and the corner of each."""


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
            tuple((index[id(array)], grid.extent(area), grid.origin(area)) for array, area in regions),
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
        for position, (array, shape, _) in enumerate(self._signature.regions):
            alike.setdefault((self._signature.arrays[array], shape), []).append(position)
        results: list[Any] = [None] * len(self._regions)

        def launch_all(positions: list[int]) -> None:
            with devices.moving(self._regions[positions[0]].array.dtype), jax.default_device(self._device):
                for position in positions:
                    array, area = self._regions[position]
                    corner, shape = devices.corner(area), grid.extent(area)
                    results[position] = self._kernel.function(array, corner, shape, *self._arguments)

        map_parallel(launch_all, list(alike.values()), min(CORES, 16))
        return results


def split(
    kernel: Kernel, items: Sequence[T], region_of: Callable[[T], Region], arguments: tuple[np.ndarray, ...] = ()
) -> list[tuple[Batch, list[T]]]:
    """Splits items on one device into batches, in order. Fewer items give the same batches, but for the last."""

    def share_of_batch(item: T) -> float:
        array, area = region_of(item)
        return max(math.prod(grid.extent(area)) * array.dtype.itemsize / _BATCH_BYTES, 1 / _BATCH_REGIONS)

    return [(Batch(kernel, list(map(region_of, part)), arguments), part) for part in batches(items, share_of_batch, 1)]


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
            regions = [Region(array, (slice(row, row + 1), slice(0, bits.shape[1]))) for row in range(len(bits))]
            batch = Batch(kernel, regions, arguments)
            together = _compile(batch._signature, arguments)([array], *arguments)
            if not np.array_equal(jax.device_get(together), jax.device_get(batch.launch_singly())):
                raise RuntimeError("a batch and single launches gave different results")
        self._tested.add((kernel, device))


def _compile(signature: _Signature, arguments: tuple[np.ndarray, ...]) -> Any:
    kernel = signature.kernel

    def run(arrays: list[jax.Array], *extra: jax.Array) -> Any:
        results: list[jax.Array] = []
        for (index, shape), regions in groupby(signature.regions, lambda region: region[:2]):
            corners = np.array([corner for _, _, corner in regions], np.uint32)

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
