"""Spare device memory. The `accelerator` fixture runs the same code on CPU devices; `gpu` tests need a real one."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, random_bits, sharding

import ckptkeeper as ck
from ckptkeeper.arrays import devices
from ckptkeeper.saving.placement import device_room, footprint, place
from ckptkeeper.saving.transfer import Transfer
from ckptkeeper.units import GiB, MiB


def stats(limit=64, peak=30, free_block=40, largest=10):
    names = ("bytes_limit", "peak_bytes_in_use", "largest_free_block_bytes", "largest_alloc_size")
    return {name: value * GiB for name, value in zip(names, (limit, peak, free_block, largest), strict=True)}


def test_auto_takes_half_of_the_smaller_measure_of_spare_memory():
    assert device_room(stats(), "auto") == 15 * GiB
    assert device_room(stats(peak=60), "auto") == 2 * GiB
    assert device_room(stats(free_block=5), "auto") == 0


def test_a_budget_is_a_ceiling_and_never_takes_all_that_is_spare():
    assert [device_room(stats(), budget * GiB) // GiB for budget in (0, 20, 100)] == [0, 20, 27]


def test_unknown_statistics_mean_no_room():
    assert device_room(None, "auto") == device_room({"bytes_limit": GiB}, GiB) == 0


def test_our_own_copy_does_not_shrink_the_next_but_a_larger_step_does():
    assert device_room(stats(peak=30 + 12), "auto", held_before=12 * GiB) == 12 * GiB
    assert device_room(stats(peak=60), "auto", held_before=12 * GiB) < 4 * GiB


@given(
    chunks=st.lists(st.tuples(st.integers(5, 16 * MiB), st.sampled_from([None, "a", "b"])), max_size=30),
    rooms=st.dictionaries(st.sampled_from(["a", "b"]), st.integers(0, 64 * MiB)),
    host_room=st.integers(0, 64 * MiB),
)
def test_placement_overfills_no_room_and_sends_nothing_to_disk_that_would_fit(chunks, rooms, host_room):
    placed = list(zip(chunks, place(chunks, rooms, host_room), strict=True))
    host_left = host_room - sum(footprint(size) for (size, _), where in placed if where == "host")
    left = {
        one: rooms.get(one, 0) - sum(size for (size, device), where in placed if (where, device) == ("device", one))
        for one in (None, "a", "b")
    }
    assert host_left >= 0 and min(left.values()) >= 0
    assert all(footprint(size) > host_left and size > left[one] for (size, one), where in placed if where == "direct")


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
        ({"device_budget": 600, "host_budget": 0}, {"device", "direct"}),
    ],
)
def test_every_place_is_bit_exact_and_frees_the_callers_arrays(
    run, accelerator, small_chunks, monkeypatch, settings, used
):
    host, state = mixed_state()
    deleted, write = threading.Event(), Transfer._write_file

    def after_deletion(transfer, chunk):
        assert transfer._places[chunk] == "direct" or deleted.wait(30)
        write(transfer, chunk)

    monkeypatch.setattr(Transfer, "_write_file", after_deletion)
    with ck.Keeper(run, **settings) as keeper:
        handle = keeper.save(1, state)
        for array in state.values():
            array.delete()
        deleted.set()
        assert {where for where, size in handle.result().bytes_by_place.items() if size} == used
        assert_same(keeper.restore(), host)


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


@pytest.mark.parametrize(("host_budget", "where"), [("auto", "host"), (0, "direct")])
def test_a_failed_device_allocation_falls_back_to_the_next_place(run, accelerator, monkeypatch, host_budget, where):
    def full_once(array, area, cut=devices.cut):
        monkeypatch.setattr(devices, "cut", cut)
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4194304 bytes.")

    state = {"w": jnp.arange(MiB)}
    monkeypatch.setattr(devices, "cut", full_once)
    with ck.Keeper(run, host_budget=host_budget) as keeper:
        assert keeper.save(1, state).result().bytes_by_place[where] == 4 * MiB
    assert_same(ck.load(run), state)


def test_cuts_compile_once_for_a_shape_and_not_for_each_offset(run, accelerator, small_chunks):
    before = devices._cut._cache_size()
    with ck.Keeper(run) as keeper:
        keeper.save(1, {name: jnp.ones((64, 32)) for name in "abc"})
    assert 1 <= devices._cut._cache_size() - before <= 2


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
