"""Streaming stored chunks into their arrays."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from ckptkeeper.arrays import devices, shardings
from ckptkeeper.errors import StateMismatch
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.format.contents import FRAME_HEADER, label
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.projection import LARGEST_CHUNK, Projection
from ckptkeeper.restoring import blocks
from ckptkeeper.restoring.fitting import Destinations
from ckptkeeper.restoring.matching import ArrayPlan
from ckptkeeper.storage import useful_threads
from ckptkeeper.threads import batches, map_parallel
from ckptkeeper.units import MiB

T = TypeVar("T")

_SMALL = 2 * MiB
"""An array up to this size is put together in host memory, in a batch with others."""

_Shards = list[tuple[grid.Region, Any]]


def read_arrays(
    checkpoint: Checkpoint,
    plans: list[ArrayPlan],
    files: list[str],
    destinations: Destinations,
    projection: Projection,
    progress: Callable[[int], object],
) -> dict[ArrayPlan, Any]:
    """Returns each plan's array, and checks `files`. Reads only the chunks that local shards overlap, each once."""
    # The largest chunks go first: each keeps one thread busy, and may need memory that the state has not yet taken.
    large = sorted((plan for plan in plans if plan.leaf.nbytes > _SMALL), key=lambda plan: -plan.leaf.chunk_bytes)
    small = [plan for plan in plans if plan.leaf.nbytes <= _SMALL]
    large_shards = _outside_mesh(_large_shards, large, destinations) if large else {}
    reader, finishing = _ChunkReader(checkpoint, projection, progress), threading.Lock()
    threads = useful_threads(checkpoint.store, len(plans) + len(files), projection.demand.bytes)
    if projection.demand.fixed_chunk <= FRAME_HEADER + LARGEST_CHUNK + TRAILER:  # a larger must not hold back the rest
        threads = min(threads, projection.threads)
    results: dict[ArrayPlan, Any] = {}

    def read_small(batch: list[ArrayPlan]) -> None:
        shards = {}
        for plan in batch:
            number = reader.inexact_number(plan) if plan.only_if_exact else None
            if number is not None:
                results[plan] = number
                continue
            shards[plan] = _numpy_shards(plan, destinations) or _small_shards(plan)
            for cell, overlapping in _shards_by_cell(plan, shards[plan]).items():
                reader.read(plan, cell, overlapping)
        with finishing:  # it is all Python, so two at once would only fight for the GIL
            results.update(_finish(shards))

    def share_of_batch(plan: ArrayPlan) -> float:
        """There are enough batches to keep the threads busy, and none holds more than a few MiB."""
        size = plan.leaf.nbytes * (len(plan.sharding.addressable_devices) if plan.sharding else 1)
        return max(size / _SMALL, threads / len(small), 1 / 64)

    tasks = [
        functools.partial(reader.read, plan, cell, overlapping)
        for plan in large
        for cell, overlapping in _shards_by_cell(plan, large_shards[plan]).items()
    ]
    tasks += [functools.partial(read_small, batch) for batch in batches(small, share_of_batch, 1)]
    tasks += [functools.partial(checkpoint.check_file, key) for key in files]
    map_parallel(lambda task: task(), tasks, threads)
    if large:
        results.update(_outside_mesh(_finish, large_shards))
    return results


def check_arrays(checkpoint: Checkpoint, plans: list[ArrayPlan], files: list[str], projection: Projection) -> None:
    """Reads what `read_arrays` would, and raises what it would, but keeps nothing."""
    reader = _ChunkReader(checkpoint, projection, lambda _: None)
    tasks = [functools.partial(checkpoint.check_file, key) for key in files]
    for plan in plans:
        areas = _areas(plan).values() if plan.sharding else [grid.whole(plan.leaf.shape)]
        cells = {cell for area in areas for cell in grid.cells(area, plan.leaf.chunk_shape)}
        tasks += [functools.partial(reader.read, plan, cell, []) for cell in cells]
    map_parallel(lambda task: task(), tasks, projection.threads)


class _ChunkReader:
    """Copies chunks into the shards that they overlap, from any number of threads."""

    def __init__(self, checkpoint: Checkpoint, projection: Projection, progress: Callable[[int], object]) -> None:
        self._checkpoint, self._progress = checkpoint, progress
        self._buffer = chunks.ThreadBuffer()
        self._in_flight = _ByteLimit(projection.working_bytes // projection.demand.chunk_copies)

    def read(self, plan: ArrayPlan, cell: grid.Shape, shards: _Shards) -> None:
        def take(area: grid.Region, values: np.ndarray) -> None:
            if values.dtype != plan.dtype:
                self._refuse_overflow(plan, grid.view(values, grid.within(area, area)))
            for shard, block in shards:
                common = grid.overlap(area, shard)
                if common is not None:
                    block.put(grid.within(common, shard), grid.view(values, grid.within(common, area)))
            self._progress(math.prod(grid.extent(area)) * values.itemsize)

        with self._in_flight.taken(self._checkpoint.piece_bytes(plan.item, plan.leaf)):
            out = _place_to_decode(plan, cell, shards)
            if out is None:
                self._checkpoint.read_chunk(plan.item, plan.leaf, cell, self._buffer, take)
            else:
                self._checkpoint.decode_into(plan.item, plan.leaf, cell, self._buffer, out)
                self._progress(out.nbytes)

    def inexact_number(self, plan: ArrayPlan) -> Any:
        """The stored number, if converting it to the plan's dtype would change it. Otherwise None."""
        pieces: list[Any] = []
        self._checkpoint.read_chunk(plan.item, plan.leaf, (), self._buffer, lambda _, one: pieces.append(one[()]))
        number = pieces[-1]
        with np.errstate(all="ignore"):
            converted = (number if plan.dtype.kind == "c" else number.real).astype(plan.dtype)
        if converted.item() == number.item() or (np.isnan(converted) and np.isnan(number)):
            return None
        return number.item() if plan.leaf.kind == "scalar" else number

    def _refuse_overflow(self, plan: ArrayPlan, values: np.ndarray) -> None:
        """A cast may round, but an integer that wraps round is another number altogether."""
        if values.dtype.kind not in "iu" or plan.dtype.kind not in "iu":
            return
        limits = np.iinfo(plan.dtype)
        for value in (int(values.min()), int(values.max())):
            if not limits.min <= value <= limits.max:
                raise StateMismatch(
                    f"{label(plan.item, plan.leaf.path)} of {self._checkpoint.path} holds {value}, which does not "
                    f"fit in {plan.dtype}. Give the target a NumPy array or a dtype that is wide enough."
                )


class _ByteLimit:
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


def _place_to_decode(plan: ArrayPlan, cell: grid.Shape, shards: _Shards) -> np.ndarray | None:
    """Where a compressed chunk belongs, if it can be decompressed right there, which saves a copy."""
    leaf = plan.leaf
    if not leaf.compressed or len(shards) != 1:
        return None
    ((shard, block),), area = shards, grid.region(cell, leaf.shape, leaf.chunk_shape)
    if (
        block.memory is None
        or block.memory.dtype != chunks.dtype_named(leaf.dtype)
        or grid.overlap(area, shard) != area
    ):
        return None
    out = grid.view(block.memory, grid.within(area, shard))
    return out if out.shape == leaf.chunk_shape and out.flags.c_contiguous else None


def _outside_mesh(function: Callable[..., T], *arguments: Any) -> T:
    """Calls it on a new thread, where the caller's mesh and trace do not apply."""
    (result,) = map_parallel(lambda _: function(*arguments), [None], 1)
    return result


def _large_shards(plans: list[ArrayPlan], destinations: Destinations) -> dict[ArrayPlan, _Shards]:
    shards = {plan: _numpy_shards(plan, destinations) for plan in plans}
    by_device: dict[devices.Device, list[tuple[ArrayPlan, grid.Region]]] = {}
    for plan in plans:
        for device, area in _areas(plan).items():
            by_device.setdefault(device, []).append((plan, area))
    for device, parts in by_device.items():
        made = blocks.large_blocks([(grid.extent(area), plan.dtype) for plan, area in parts], device)
        for (plan, area), block in zip(parts, made, strict=True):
            shards[plan].append((area, block))
    return shards


def _numpy_shards(plan: ArrayPlan, destinations: Destinations) -> _Shards:
    if plan.form == "jax":
        return []
    array = destinations[plan] if plan in destinations else np.empty(plan.leaf.shape, plan.dtype)
    return [(grid.whole(array.shape), blocks.NumpyBlock(array))]


def _small_shards(plan: ArrayPlan) -> _Shards:
    areas = _areas(plan).items()
    return [(area, blocks.SmallBlock(grid.extent(area), plan.dtype, one, plan.committed)) for one, area in areas]


def _areas(plan: ArrayPlan) -> dict[devices.Device, grid.Region]:
    return _local_areas(plan.sharding, plan.leaf.shape) if plan.sharding else {}


@functools.lru_cache(maxsize=256)
def _local_areas(sharding: Sharding, shape: grid.Shape) -> dict[devices.Device, grid.Region]:
    return {one: area for one, area in shardings.areas(sharding, shape).items() if one in sharding.addressable_devices}


def _shards_by_cell(plan: ArrayPlan, shards: _Shards) -> dict[grid.Shape, _Shards]:
    """For each chunk that is needed, the shards that it overlaps."""
    overlapping: dict[grid.Shape, _Shards] = {}
    for area, block in shards:
        for cell in grid.cells(area, plan.leaf.chunk_shape):
            overlapping.setdefault(cell, []).append((area, block))
    return overlapping


def _finish(shards: dict[ArrayPlan, _Shards]) -> dict[ArrayPlan, Any]:
    with devices.moving(*(plan.dtype for plan in shards if plan.sharding)):
        results = {plan: _assembled(plan, [block.finish() for _, block in own]) for plan, own in shards.items()}
        jax.block_until_ready([result for plan, result in results.items() if plan.sharding])
    return results


def _assembled(plan: ArrayPlan, parts: list[Any]) -> Any:
    leaf, sharding, value = plan.leaf, plan.sharding, parts[0]
    if plan.form == "scalar":
        return value.item()
    if plan.form == "numpy_scalar":
        return value[()]
    if sharding is None:
        return value
    if plan.committed and not (value.committed and value.sharding == sharding):
        value = jax.make_array_from_single_device_arrays(leaf.shape, sharding, [_as_shard(p, plan) for p in parts])
    if (leaf.weak_type or leaf.kind == "scalar") and leaf.dtype != "bool":
        value = _weakened(value, plan.committed)
    return jax.random.wrap_key_data(value, impl=plan.key_impl) if plan.key_impl else value


def _as_shard(part: jax.Array, plan: ArrayPlan) -> jax.Array:
    assert plan.sharding
    if part.sharding.memory_kind != plan.sharding.memory_kind:
        part = jax.device_put(part, devices.sharding_on(*part.devices(), memory_kind=plan.sharding.memory_kind))
    shape = plan.sharding.shard_shape(plan.leaf.shape)  # `pmap` drops the mapped axis from its shards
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
