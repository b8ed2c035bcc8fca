"""Where copies go. Tests that are marked `gpu` need a real one; the others imitate it on CPU devices."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, random_bits, sharding

import ckptkeeper as ck
from ckptkeeper.arrays import devices, fetching, launching
from ckptkeeper.saving.capture import Captured
from ckptkeeper.saving.placement import EVACUATION_SECONDS, SMALL_CHUNK, Room, device_room, footprint, place
from ckptkeeper.units import GiB, MiB

NAMES = ("bytes_in_use", "peak_bytes_in_use", "largest_alloc_size", "bytes_limit", "largest_free_block_bytes")


def readings(*values, **others):
    return {"bytes_reserved": 0, "peak_bytes_reserved": 0} | dict(zip(NAMES, values, strict=True)) | others


# Public dumps of `memory_stats()`.
PREALLOCATED = readings(3897557504, 32087482368, 25232940032, 35714334720, 0, pool_bytes=35714334720)
GROWING = readings(14983168, 2431167744, 2415922432, 12701761536, 0, pool_bytes=3228616192)
TPU = readings(2353927680, 2353927680, 44040192, 16909332480, 14555338240, peak_bytes_reserved=66560)


def test_a_preallocated_gpu_gives_half_of_what_its_peak_leaves():
    assert device_room(PREALLOCATED, "auto") == (35714334720 - 32087482368) // 2


def test_a_growing_pool_is_never_made_to_grow():
    assert device_room(GROWING, "auto") == (3228616192 - 2431167744) // 2
    assert 0 < device_room(GROWING, 100 * GiB) < 3228616192 - 2431167744


def test_a_tpus_reserved_temporaries_and_largest_free_block_count():
    assert device_room(TPU, "auto") == (14555338240 - 44040192) // 2
    assert device_room(TPU | {"peak_bytes_reserved": 12 * GiB}, "auto") == (16909332480 - 2353927680 - 12 * GiB) // 2


def test_a_budget_is_a_ceiling_and_never_takes_all_that_is_spare():
    spare = 35714334720 - 32087482368
    assert [device_room(PREALLOCATED, budget * GiB) for budget in (0, 3, 100)] == [0, 3 * GiB, spare * 9 // 10]


def test_statistics_that_are_missing_or_zero_mean_no_room():
    without_a_pool = PREALLOCATED | {"pool_bytes": 0}
    unknown = [None, {"bytes_limit": GiB}, without_a_pool, PREALLOCATED | {"peak_bytes_in_use": 0}]
    assert [device_room(stats, GiB) for stats in unknown] == [0] * 4


def test_our_own_copy_does_not_shrink_the_next_but_a_larger_step_does():
    def after(peak):
        return device_room(PREALLOCATED | {"peak_bytes_in_use": peak}, "auto", held_before=GiB + GiB // 2)

    assert after(32087482368 + GiB + GiB // 2) == GiB + GiB // 2
    assert after(35 * 10**9) < GiB


@given(
    chunks=st.lists(st.tuples(st.integers(5, 16 * MiB), st.sampled_from([None, "a", "b"])), max_size=30),
    room=st.builds(
        Room,
        host=st.integers(0, 64 * MiB),
        devices=st.dictionaries(st.sampled_from(["a", "b"]), st.integers(0, 64 * MiB)),
        evacuation_bytes_per_second=st.integers(0, 20 * MiB),
        storage=st.integers(0, 32 * MiB),
    ),
    small_on_device=st.booleans(),
)
def test_placement_overfills_no_room_and_holds_only_what_can_leave_in_time(chunks, room, small_on_device):
    placed = list(zip(chunks, place(chunks, room, small_on_device), strict=True))
    held = [(size, device) for (size, device), where in placed if where == "device"]
    host_left = room.host - sum(footprint(size) for (size, _), where in placed if where == "host")
    for one in (None, "a", "b"):
        assert sum(size for size, device in held if device == one) <= room.devices.get(one, 0)
    assert sum(max(size, SMALL_CHUNK) for size, _ in held) <= room.evacuation_bytes_per_second * EVACUATION_SECONDS
    assert host_left >= 0 and sum(size for size, _ in held) <= host_left + room.storage
    unclaimed = host_left - sum(footprint(size) for size, _ in held)
    assert all(footprint(size) > unclaimed for (size, _), where in placed if where == "direct")


def mixed_state():
    host = {
        "half": random_bits((16, 53), jnp.bfloat16),
        "single": random_bits((8, 40), np.float32),
        "eighth": random_bits((333,), jnp.float8_e4m3fn),
        "packed": random_bits((401,), jnp.int4),
        "flags": random_bits((400,), bool),
        "complex": random_bits((50,), np.complex64),
        "count": random_bits((), np.int32),
        "whole": random_bits((32,), np.float32),
    }
    placements = {"half": sharding((2, 4), "y"), "single": sharding((8,))}
    return host, {name: jax.device_put(array, placements.get(name)) for name, array in host.items()}


@pytest.mark.parametrize(
    ("settings", "used"),
    [
        ({}, {"device", "host"}),
        ({"device_budget": 0}, {"host"}),
        ({"device_budget": 600}, {"device", "host"}),
        ({"host_budget": 0}, {"direct"}),
        ({"host_budget": 0, "scratch_budget": "64MiB"}, {"scratch"}),
    ],
)
@pytest.mark.parametrize("has_driver", [True, False])
def test_every_place_is_bit_exact_and_frees_the_callers_arrays(
    run, gpu, small_chunks, monkeypatch, settings, used, has_driver
):
    gpu.driver = gpu.driver if has_driver else None
    settings = settings | {"scratch": run.with_name("scratch") if "scratch_budget" in settings else None}
    host, state = mixed_state()
    deleted, take = threading.Event(), Captured.take

    def after_deletion(captured, chunk):
        assert captured.places[chunk] == "direct" or deleted.wait(30)
        return take(captured, chunk)

    monkeypatch.setattr(Captured, "take", after_deletion)
    with ck.Keeper(run, **settings) as keeper:
        handle = keeper.save(1, state)
        for array in state.values():
            array.delete()
        deleted.set()
        assert {where for where, size in handle.result().bytes_by_place.items() if size} == used
        assert_same(keeper.restore(numpy=True), host)


def test_batched_copies_are_bit_exact(run, gpu, small_chunks):
    host, state = mixed_state()
    with ck.Keeper(run) as keeper:
        keeper.save(1, state).result()
        launching.compiler.wait()
        assert all(launching.compiler._programs.values())
        assert keeper.save(2, state).result().bytes_by_place["device"] > 0
        assert_same(keeper.restore(numpy=True), host)


def test_no_device_memory_is_taken_before_a_train_step_has_shown_its_peak(run, accelerator):
    def on_device(keeper, step):
        return keeper.save(step, state).result().bytes_by_place["device"] > 0

    state = {"w": jnp.ones(MiB)}
    with ck.Keeper(run) as keeper:
        assert [on_device(keeper, step) for step in (0, 1)] == [False, True]
    with ck.Keeper(run) as keeper:
        keeper.restore(step=1)
        keeper.rewind(0)
        assert [on_device(keeper, step) for step in (1, 2)] == [False, True]


def test_a_failed_device_allocation_falls_back_to_the_host(run, accelerator, monkeypatch):
    def full(batch):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4194304 bytes.")

    state = {"w": jnp.arange(MiB)}
    monkeypatch.setattr(launching.Batch, "launch", full)
    with ck.Keeper(run) as keeper:
        assert keeper.save(1, state).result().bytes_by_place["host"] == 4 * MiB
    assert_same(ck.load(run), state)


def test_single_launches_compile_once_for_a_shape_and_not_for_each_offset(run, accelerator, small_chunks, monkeypatch):
    monkeypatch.setattr(launching.compiler, "program_for", lambda *_: None)
    before = devices.copy_region._cache_size()
    with ck.Keeper(run) as keeper:
        keeper.save(1, {name: jnp.ones((64, 32)) for name in "abc"})
    # Without pinned memory, asking whether the device is idle makes a small copy too.
    assert devices.copy_region._cache_size() - before in (1, 2)


@pytest.mark.gpu
def test_gpu_routes_pass_their_self_tests():
    fetcher = fetching.fetcher_for(jax.devices()[0])
    assert [route.name for route in fetcher._working] == ["the CUDA driver", "np.asarray"]


@pytest.mark.gpu
def test_gpu_copies_leave_while_a_long_step_runs(run):
    @jax.jit
    def long_step(a):
        product = a
        for _ in range(200):
            product = product @ a
        return product

    matrix = jnp.full((16384, 16384), 1 / 16384, jnp.bfloat16)
    jax.block_until_ready([long_step(matrix), jnp.ones(GiB)])
    with ck.Keeper(run) as keeper:
        handle = keeper.save(1, {"w": jnp.ones(32 * MiB)})
        queued = [long_step(matrix) for _ in range(2)]
        assert handle.result().bytes_by_place["device"] > 0 and not queued[-1].is_ready()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"device_budget": 0}, {"device_budget": 0, "host_budget": 0}])
def test_gpu_round_trip_is_bit_exact_while_steps_donate(run, settings):
    host = {name: random_bits((37, 4099, 257), dtype) for name, dtype in (("w", np.float32), ("v", jnp.bfloat16))}
    state = jax.device_put(host)
    with ck.Keeper(run, **settings) as keeper:
        keeper.save(1, state)
        jax.block_until_ready(jax.jit(lambda s: jax.tree.map(jnp.zeros_like, s), donate_argnums=0)(state))
        assert_same(keeper.restore(), host)


@pytest.mark.gpu
def test_gpu_copies_use_spare_device_memory_and_give_it_back(run):
    device = jax.devices()[0]
    jnp.ones(GiB // 2).block_until_ready()  # as a train step would, leaves a large free block behind
    jax.block_until_ready([jnp.ones(GiB // 4) for _ in range(8)])
    state = {"w": jnp.ones(64 * MiB)}
    before = device.memory_stats()["bytes_in_use"]
    with ck.Keeper(run) as keeper:
        assert keeper.save(1, state).result().bytes_by_place["device"] > 0
    assert device.memory_stats()["bytes_in_use"] <= before + MiB
