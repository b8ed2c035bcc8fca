"""Copying from a device to the host, by the best route that has proved to work on that device.

| Route | Waits for queued train steps | Serves |
|---|---|---|
| The CUDA driver | No | NVIDIA GPUs |
| `np.asarray` | No | Throwaway copies only, because JAX keeps the result with the array |
| JAX's pinned memory | Yes, like any copy into a new buffer | Everything |

The last has run on real GPUs. The others must pass a self-test, and one that fails later is given up.
"""

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import jax
import numpy as np

from ckptkeeper.arrays import cuda, devices
from ckptkeeper.format import grid

log = logging.getLogger("ckptkeeper")

_SAMPLE_SHAPE = (1024, 1024)
_SLOW_SECONDS = 0.1
_SHARERS = 32  # so many threads may share the bus, and a copy is not slow for taking that much longer
_SLOW_IN_A_ROW = 24  # one pause of the process delays a copy on each thread, which is fewer than this

_opening = threading.Lock()


@dataclass
class _Route:
    name: str
    copy: Callable[[jax.Array, grid.Region, np.ndarray], bool]
    """Returns False if it does not serve this array."""
    bytes_per_second: float = 0.0
    slow_in_a_row: int = 0


class Fetcher:
    """The routes from one accelerator. Making one runs the self-tests, which wait for queued train steps."""

    def __init__(self, device: devices.Device) -> None:
        self._device = device
        self._driver = _Route("the CUDA driver", lambda *arguments: _driver().copy(*arguments))
        self._numpy = _Route("np.asarray", _copy_with_numpy)
        self._working: list[_Route] = []
        self._token: jax.Array | None = None
        for route in (self._driver, self._numpy):
            try:
                self._self_test(route)
                self._working.append(route)
            except Exception as error:
                log.debug("Copies from %s do not use %s: %r", device, route.name, error)

    @property
    def drain_bytes_per_second(self) -> float:
        """How fast throwaway copies can leave while train steps run. Zero if they would wait for the steps."""
        return min((route.bytes_per_second for route in self._draining()), default=0.0)

    def fetch(self, array: jax.Array, area: grid.Region, out: np.ndarray) -> None:
        """Copies `array[area]` to `out`, and leaves nothing cached on the array."""
        if not self._try(self._driver, array, area, out):
            fetch_through_jax(array, area, out)

    def drain(self, throwaway: jax.Array, out: np.ndarray) -> None:
        """Copies all of an array to `out` without waiting for train steps. The caller then drops the array."""
        area = grid.whole(throwaway.shape)
        for route in self._draining():
            began = time.monotonic()
            if self._try(route, throwaway, area, out):
                is_slow = time.monotonic() - began > _SLOW_SECONDS + _SHARERS * out.nbytes / route.bytes_per_second
                route.slow_in_a_row = route.slow_in_a_row + 1 if is_slow else 0
                if route.slow_in_a_row == _SLOW_IN_A_ROW:
                    log.warning(
                        "Copies from %s by %s wait for train steps, so saves avoid it.", self._device, route.name
                    )
                return
        fetch_through_jax(throwaway, area, out)

    def page_locked(self, memory: np.ndarray) -> AbstractContextManager[None]:
        """Lets the driver, if it works, copy straight into `memory`."""
        return _driver().page_locked(memory, self._device) if self._driver in self._working else nullcontext()

    def wait_for_queued_steps(self) -> None:
        """Returns once the device has run all that was queued. Allocates no device memory."""
        if self._token is not None:
            fetch_through_jax(self._token, grid.whole(self._token.shape), np.empty(1, np.uint32))

    def _draining(self) -> list[_Route]:
        return [route for route in self._working if route.slow_in_a_row < _SLOW_IN_A_ROW]

    def _try(self, route: _Route, array: jax.Array, area: grid.Region, out: np.ndarray) -> bool:
        if route not in self._working:
            return False
        try:
            return route.copy(array, area, out)
        except Exception as error:
            self._working = [other for other in self._working if other is not route]
            log.warning(
                "Copying from %s by %s failed, so saves take another route: %s", self._device, route.name, error
            )
            return False

    def _self_test(self, route: _Route) -> None:
        """Raises unless the route gives back every bit of a sample. Also measures its speed."""
        expected = np.random.default_rng(0).integers(0, 2**32, _SAMPLE_SHAPE, np.uint32)
        with devices.moving():
            self._token = jax.device_put(expected[0, :1], self._device)
            samples = jax.block_until_ready([jax.device_put(expected, self._device) for _ in range(3)])
        area = grid.whole(_SAMPLE_SHAPE)
        if route is self._driver:
            _driver().connect(samples[0])
            area = (slice(3, _SAMPLE_SHAPE[0]), area[1])  # it also copies from the middle of an array
        else:
            host_copy = weakref.ref(_as_numpy(samples.pop()))
            if host_copy() is not None:
                raise RuntimeError("the host's copy outlives the array")
        out = np.empty_like(expected[area])
        for sample in samples:
            out.fill(0)
            began = time.perf_counter()
            is_served = route.copy(sample, area, out)
            route.bytes_per_second = max(route.bytes_per_second, out.nbytes / (time.perf_counter() - began))
            if not (is_served and np.array_equal(out, expected[area])):
                raise RuntimeError("the sample came back changed")


def fetcher_for(device: devices.Device) -> Fetcher:
    with _opening:
        return _fetcher_for(device)


def fetch_through_jax(array: jax.Array, area: grid.Region, out: np.ndarray) -> None:
    """Copies `array[area]`, which is no larger than a chunk, to `out`. Waits for queued train steps."""
    (device,) = array.devices()
    has_pinned_memory = devices.has_pinned_memory(device)
    if grid.extent(area) != array.shape or not has_pinned_memory:
        array = devices.cut(array, area)
    if has_pinned_memory:
        with devices.moving(array.dtype):
            array = jax.device_put(array, devices.sharding_on(device, memory_kind="pinned_host"))
    _copy_with_numpy(array, area, out)


def _copy_with_numpy(throwaway: jax.Array, _: grid.Region, out: np.ndarray) -> bool:
    np.copyto(out, _as_numpy(throwaway).view(out.dtype))
    return True


def _as_numpy(array: jax.Array) -> np.ndarray:
    with jax.transfer_guard("allow"):
        return np.asarray(array)


_fetcher_for = functools.cache(Fetcher)
_driver = functools.cache(cuda.Driver)
