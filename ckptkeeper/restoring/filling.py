"""Streaming stored chunks into their arrays."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from ckptkeeper.arrays import devices, shardings
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.projection import LARGEST_CHUNK, Projection
from ckptkeeper.restoring import blocks
from ckptkeeper.restoring.matching import Wanted
from ckptkeeper.storage import useful_threads
from ckptkeeper.threads import batches, map_parallel
from ckptkeeper.units import MiB

_SMALL = 2 * MiB

_Shards = list[tuple[grid.Region, Any]]


def read_arrays(
    checkpoint: Checkpoint,
    arrays: list[Wanted],
    files: list[str],
    projection: Projection,
    progress: Callable[[int], object],
) -> None:
    """Sets each array's result, and checks `files`. Reads only the chunks that local shards overlap, each once."""
    # The largest chunks go first: each keeps one thread busy, and may need memory that the state has not yet taken.
    large = sorted((one for one in arrays if one.leaf.nbytes > _SMALL), key=lambda one: -one.leaf.chunk_bytes)
    small = [wanted for wanted in arrays if wanted.leaf.nbytes <= _SMALL]
    (shards,) = map_parallel(_large_shards, [large], 1) if large else ({},)  # outside the caller's mesh
    buffer, finishing = chunks.ThreadBuffer(), threading.Lock()
    room = _Room(projection.working_bytes // projection.demand.chunk_copies)
    threads = useful_threads(checkpoint.store, len(arrays) + len(files), projection.demand.bytes)
    if projection.demand.fixed_chunk <= LARGEST_CHUNK + TRAILER:  # a larger one must not hold back all the others
        threads = min(threads, projection.threads)

    def read(wanted: Wanted, cell: grid.Shape, needing: _Shards) -> None:
        def take(area: grid.Region, values: np.ndarray) -> None:
            for shard, block in needing:
                if (common := grid.overlap(area, shard)) is not None:
                    block.put(grid.within(common, shard), grid.view(values, grid.within(common, area)))
            progress(math.prod(grid.extent(area)) * values.itemsize)

        with room.taken(checkpoint.piece_bytes(wanted.item, wanted.leaf)):
            checkpoint.read_chunk(wanted.item, wanted.leaf, cell, buffer, take)

    def read_small(batch: list[Wanted]) -> None:
        own = {wanted: _numpy_shards(wanted) or _small_shards(wanted) for wanted in batch}
        for wanted in batch:
            for cell, needing in _cells(wanted, own[wanted]).items():
                read(wanted, cell, needing)
        with finishing:  # it is all Python, so two at once would only fight for the GIL
            _finish(own)

    def share_of_batch(wanted: Wanted) -> float:
        """There are enough batches to keep the threads busy, and none holds more than a few MiB."""
        size = wanted.leaf.nbytes * (len(wanted.sharding.addressable_devices) if wanted.sharding else 1)
        return max(size / _SMALL, threads / len(small), 1 / 64)

    tasks = [functools.partial(read, w, *entry) for w in large for entry in _cells(w, shards[w]).items()]
    tasks += [functools.partial(read_small, batch) for batch in batches(small, share_of_batch, 1)]
    tasks += [functools.partial(checkpoint.check_file, key) for key in files]
    map_parallel(lambda task: task(), tasks, threads)
    map_parallel(_finish, [shards] if shards else [], 1)


class _Room:
    """Limits the bytes of the chunks in flight. A chunk that is alone always fits."""

    def __init__(self, size: int) -> None:
        self._size, self._used, self._changed = size, 0, threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= self._size)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


def _large_shards(arrays: list[Wanted]) -> dict[Wanted, _Shards]:
    shards = {wanted: _numpy_shards(wanted) for wanted in arrays}
    by_device: dict[devices.Device, list[tuple[Wanted, grid.Region]]] = {}
    for wanted in arrays:
        for device, area in _areas(wanted).items():
            by_device.setdefault(device, []).append((wanted, area))
    for device, parts in by_device.items():
        made = blocks.large_blocks([(grid.extent(area), wanted.dtype) for wanted, area in parts], device)
        for (wanted, area), block in zip(parts, made, strict=True):
            shards[wanted].append((area, block))
    return shards


def _numpy_shards(wanted: Wanted) -> _Shards:
    if wanted.form == "jax":
        return []
    array = np.empty(wanted.leaf.shape, wanted.dtype) if wanted.into is None else wanted.into
    return [(grid.whole(array.shape), blocks.NumpyBlock(array))]


def _small_shards(wanted: Wanted) -> _Shards:
    areas = _areas(wanted).items()
    return [(area, blocks.SmallBlock(grid.extent(area), wanted.dtype, one, wanted.committed)) for one, area in areas]


def _areas(wanted: Wanted) -> dict[devices.Device, grid.Region]:
    return _local_areas(wanted.sharding, wanted.leaf.shape) if wanted.sharding else {}


@functools.lru_cache(maxsize=256)
def _local_areas(sharding: Sharding, shape: grid.Shape) -> dict[devices.Device, grid.Region]:
    return {one: area for one, area in shardings.areas(sharding, shape).items() if one in sharding.addressable_devices}


def _cells(wanted: Wanted, shards: _Shards) -> dict[grid.Shape, _Shards]:
    needing: dict[grid.Shape, _Shards] = {}
    for shard in shards:
        for cell in grid.cells(shard[0], wanted.leaf.chunk):
            needing.setdefault(cell, []).append(shard)
    return needing


def _finish(shards: dict[Wanted, _Shards]) -> None:
    with devices.moving(*(wanted.dtype for wanted in shards if wanted.sharding)):
        for wanted, own in shards.items():
            wanted.result = _assembled(wanted, [block.finish() for _, block in own])
        jax.block_until_ready([wanted.result for wanted in shards if wanted.sharding])


def _assembled(wanted: Wanted, parts: list[Any]) -> Any:
    leaf, sharding, value = wanted.leaf, wanted.sharding, parts[0]
    if sharding is None:
        return value.item() if wanted.form == "scalar" else value[()] if wanted.form == "numpy_scalar" else value
    if wanted.committed and not (value.committed and value.sharding == sharding):
        value = jax.make_array_from_single_device_arrays(leaf.shape, sharding, [_as_shard(p, wanted) for p in parts])
    if (leaf.weak_type or leaf.kind == "scalar") and leaf.dtype != "bool":
        value = _weakened(value, wanted.committed)
    return jax.random.wrap_key_data(value, impl=wanted.key_impl) if wanted.key_impl else value


def _as_shard(part: jax.Array, wanted: Wanted) -> jax.Array:
    assert wanted.sharding
    if part.sharding.memory_kind != wanted.sharding.memory_kind:
        part = jax.device_put(part, devices.sharding_on(*part.devices(), memory_kind=wanted.sharding.memory_kind))
    shape = wanted.sharding.shard_shape(wanted.leaf.shape)  # `pmap` drops the mapped axis from its shards
    return part if part.shape == shape else part.reshape(shape)


def _weakened(value: jax.Array, committed: bool) -> jax.Array:
    """Without its weak type, a learning rate would promote bfloat16 to float32."""
    zero = np.zeros((), value.dtype).item()
    if jnp.result_type(zero) != value.dtype:  # only the default dtypes are ever weak
        return value
    placed: dict[str, Any] = {"out_shardings": value.sharding} if committed else {}
    return jax.jit(_weaken, static_argnums=1, donate_argnums=0, **placed)(value, zero)


def _weaken(value: jax.Array, zero: complex) -> jax.Array:
    return jax.lax.full_like(zero, zero, shape=value.shape).at[...].set(value)  # an update keeps its operand's type
