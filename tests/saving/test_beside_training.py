"""Saves beside a train loop, on the model of a GPU in fake_gpu.py."""

import ctypes
import json
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import assert_same, random_bits, sharding

import ckptkeeper as ck
from ckptkeeper.arrays import fetching, launching
from ckptkeeper.orbax import CheckpointManager
from ckptkeeper.saving import evacuation, staging
from ckptkeeper.saving.capture import Captured
from ckptkeeper.storage.local import LocalStore
from ckptkeeper.units import MiB

VALUES = {"w": random_bits((24, MiB // 4), np.float32), "v": random_bits((8, MiB // 2), jnp.bfloat16)}
SIZE = 32 * MiB


@pytest.fixture(autouse=True)
def chunks_of_one_mib(monkeypatch):
    monkeypatch.setattr("ckptkeeper.memory.projection.LARGEST_CHUNK", MiB)


@pytest.fixture(params=["driver", "portable"])
def any_gpu(request, gpu):
    if request.param == "portable":
        gpu.driver = None
    return gpu


def gate(monkeypatch, owner, method, is_held=lambda *_: True):
    """Holds up calls of a method whenever the returned event is clear, as it is at first."""
    opened, real = threading.Event(), getattr(owner, method)

    def held(*arguments):
        assert not is_held(*arguments) or opened.wait(60)
        return real(*arguments)

    monkeypatch.setattr(owner, method, held)
    return opened


@pytest.fixture
def storage(monkeypatch):
    """Takes no chunk until it is set."""
    opened = gate(monkeypatch, LocalStore, "write", lambda store, key, data: len(data) > MiB)
    yield opened
    opened.set()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def on_device():
    return jax.tree.map(jnp.array, VALUES)


def save_from_device(keeper, step, state=None):
    """With no compilation left running, so that all the device's memory in use is the save's."""
    handle = keeper.save(step, state or on_device())
    launching.compiler.wait()
    return handle


def test_the_drain_never_waits_for_train_steps(run, any_gpu, monkeypatch):
    writer = gate(monkeypatch, Captured, "take")
    with ck.Keeper(run) as keeper:
        handle = save_from_device(keeper, 1)
        any_gpu.queue_steps()
        writer.set()
        assert handle.result(30).bytes_by_place["device"] == SIZE
        assert any_gpu.in_use == 0
        any_gpu.finish_steps()
    assert_same(ck.load(run, numpy=True), VALUES)


def test_a_later_save_launches_its_copies_before_it_waits_for_the_loss(run, gpu, monkeypatch):
    loss, launched, item = jnp.float32(0.25), threading.Event(), type(jnp.float32(0)).item

    def launch(batch, real=launching.Batch.launch):
        launched.set()
        return real(batch)

    with ck.Keeper(run) as keeper:
        save_from_device(keeper, 1).result()
        monkeypatch.setattr(launching.Batch, "launch", launch)
        monkeypatch.setattr(type(loss), "item", lambda array: item(array) if launched.wait(20) else -1)
        keeper.save(2, on_device(), metrics={"train": {"loss": loss}})
        loss.delete()
    assert json.loads((run / "2" / "ckptkeeper-step.json").read_text())["metrics"] == {"train/loss": 0.25}


def test_a_late_large_evaluation_gets_its_memory_as_soon_as_the_device_is_idle(run, any_gpu, storage, monkeypatch):
    monkeypatch.setattr(evacuation, "_DEADLINE_SECONDS", 1000)
    monkeypatch.setattr(evacuation, "_IDLE_SECONDS", 0.1)
    with ck.Keeper(run) as keeper:
        handle = save_from_device(keeper, 1)
        any_gpu.evaluate(any_gpu.limit)
        storage.set()
        assert handle.result().bytes_by_place["device"] == SIZE
        assert save_from_device(keeper, 2).result().bytes_by_place["device"] == 0
    assert_same(ck.load(run, step=1, numpy=True), VALUES)


def test_copies_leave_by_the_deadline_though_the_device_never_looks_idle(run, any_gpu, storage, monkeypatch):
    monkeypatch.setattr(evacuation, "_DEADLINE_SECONDS", 0.5)
    with ck.Keeper(run) as keeper:
        save_from_device(keeper, 1)
        any_gpu.queue_steps()
        any_gpu.evaluate(any_gpu.limit)
        any_gpu.finish_steps()
        storage.set()
    assert_same(ck.load(run, numpy=True), VALUES)


@pytest.mark.parametrize("reason", ["long steps are queued", "the caller waits for the save"])
def test_a_quiet_allocator_alone_moves_nothing_to_the_host(run, gpu, storage, monkeypatch, reason):
    monkeypatch.setattr(evacuation, "_DEADLINE_SECONDS", 1000)
    monkeypatch.setattr(evacuation, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(evacuation, "_IDLE_SECONDS", 1000)
    with ck.Keeper(run) as keeper:
        handle = save_from_device(keeper, 1)
        if reason == "long steps are queued":
            gpu.queue_steps()
            gpu.evaluate(MiB)
        else:
            handle.waiting_threads.add(threading.get_ident())
        time.sleep(0.1)
        monkeypatch.setattr(evacuation, "_IDLE_SECONDS", 0.05)
        time.sleep(0.3)
        assert gpu.in_use >= SIZE - keeper._store.threads * MiB
        gpu.finish_steps()
        storage.set()


def test_with_no_host_room_only_what_the_storage_takes_is_held_and_a_stall_ends_no_job(
    run, gpu, storage, monkeypatch, caplog
):
    monkeypatch.setattr(evacuation, "_DEADLINE_SECONDS", 0.3)
    monkeypatch.setattr(evacuation, "_LAST_RESORT_SECONDS", 0.2)
    monkeypatch.setattr("ckptkeeper.saving.budgeting._STORAGE_SECONDS", 1000)
    with ck.Keeper(run, host_budget=0) as keeper:
        storage.set()
        assert save_from_device(keeper, 1).result().bytes_by_place["direct"] == SIZE  # its speed is unknown
        storage.clear()
        handle = save_from_device(keeper, 2)
        gpu.evaluate(gpu.limit)
        storage.set()
        assert handle.result().bytes_by_place["device"] == SIZE
    assert caplog.text.count("exceeds host_budget") == 1
    assert_same(ck.load(run, numpy=True), VALUES)


@pytest.mark.parametrize("placement", [None, sharding((1,)), sharding((2,), "x")])
@pytest.mark.parametrize("link_unchanged", [False, True])
def test_after_resume_even_the_first_save_is_a_few_launches(run, gpu, placement, link_unchanged):
    values = VALUES | {f"bias{index}": np.full(9, index, np.float32) for index in range(20)}
    state = {name: jax.device_put(value, placement if value.ndim == 2 else None) for name, value in values.items()}
    state["weak"], values["weak"] = jnp.asarray(1.5), np.float32(1.5)
    with ck.Keeper(run, link_unchanged=link_unchanged) as keeper:
        state, _ = keeper.resume(state)
        launching.compiler.wait()
        before = gpu.launches
        places = keeper.save(1, state).result().bytes_by_place
        assert places["host"] == 0 and gpu.launches - before <= 5
        if link_unchanged:
            assert keeper.save(2, state).result().bytes_by_place["linked"] == SIZE
    assert_same(ck.load(run, numpy=True), values)


def test_fingerprints_of_single_launches_match_those_of_a_batch(run, gpu):
    with ck.Keeper(run, link_unchanged=True) as keeper:
        save_from_device(keeper, 1).result()
        before, changed = gpu.launches, on_device()
        changed["v"] = changed["v"].at[7, 9].set(3)
        places = keeper.save(2, changed).result().bytes_by_place
        assert places["linked"] == VALUES["w"].nbytes and gpu.launches - before < 32


def test_a_batch_that_fails_its_self_test_is_not_used(run, gpu, monkeypatch):
    def miscompiled(signature, arguments, real=launching._compile):
        program = real(signature, arguments)
        return lambda *inputs: program(*inputs)[::-1]

    monkeypatch.setattr(launching, "_compile", miscompiled)
    with ck.Keeper(run) as keeper:
        for step in (1, 2):
            assert save_from_device(keeper, step).result().bytes_by_place["device"] == SIZE
    assert_same(ck.load(run, numpy=True), VALUES)


def corrupt(destination, size):
    ctypes.memset(destination + size - 1, 0, 1)
    return 0


@pytest.mark.parametrize("fault", [corrupt, lambda *_: 700])
def test_a_driver_that_fails_its_self_test_is_not_used(run, gpu, fault):
    gpu.driver.fault = fault
    with ck.Keeper(run) as keeper:
        assert save_from_device(keeper, 1).result().bytes_by_place["device"] == SIZE
    assert len(gpu.driver.copies) == 1
    assert_same(ck.load(run, numpy=True), VALUES)


@pytest.mark.parametrize("device_budget", ["auto", 0])
def test_a_driver_that_fails_during_a_save_costs_no_step(run, gpu, caplog, device_budget):
    gpu.driver.fault = lambda *copy: 0 if len(gpu.driver.copies) < 10 else corrupt(*copy) or 700
    with ck.Keeper(run, device_budget=device_budget) as keeper:
        save_from_device(keeper, 1)
    assert "cuStreamSynchronize failed with CUDA error 700" in caplog.text
    assert_same(ck.load(run, numpy=True), VALUES)


def test_with_no_route_that_passes_the_proven_one_copies_to_the_host(run, gpu, monkeypatch):
    kept = []
    monkeypatch.setattr(fetching, "_as_numpy", lambda array: kept.append(np.asarray(array)) or kept[-1])
    gpu.driver = None
    with ck.Keeper(run) as keeper:
        assert save_from_device(keeper, 1).result().bytes_by_place["host"] == SIZE
    assert gpu.pinned_copies == 32
    assert_same(ck.load(run, numpy=True), VALUES)


def test_once_every_route_has_proved_to_wait_no_device_copy_is_taken(run, gpu, monkeypatch, caplog):
    monkeypatch.setattr(fetching, "_SLOW_SECONDS", -1000)
    monkeypatch.setattr(fetching, "_SLOW_IN_A_ROW", 4)
    with ck.Keeper(run) as keeper:
        assert [save_from_device(keeper, n).result().bytes_by_place["device"] for n in (1, 2)] == [SIZE, 0]
    assert "np.asarray wait for train steps" in caplog.text
    assert_same(ck.load(run, step=1, numpy=True), VALUES)


@pytest.fixture
def full_gpu(gpu, monkeypatch):
    """No spare memory, and a preparer that takes the test's small state seriously."""
    gpu.peak = gpu.limit
    monkeypatch.setattr(staging, "_WORTH_PREPARING", MiB)
    monkeypatch.setattr(staging, "_BLOCK", 8 * MiB)
    monkeypatch.setattr(staging.chunks, "HUGE_PAGE", 4096)
    monkeypatch.setattr(staging, "_TICK_SECONDS", 0.01)
    return gpu


def page_locked(gpu):
    """Besides the driver route's own buffers, which come first."""
    return dict(list(gpu.driver.registered.copy().items())[1:])


def test_with_no_spare_device_memory_a_due_save_goes_straight_into_prepared_memory(run, full_gpu, monkeypatch):
    monkeypatch.setattr(staging, "_LEAD_SECONDS", 100)
    with ck.Keeper(run, save_every=10**9) as keeper:
        state, _ = keeper.resume(on_device())
        for step in (1, 2):
            keeper.maybe_save(step, state)
        time.sleep(0.1)
        assert not page_locked(full_gpu)
        keeper.maybe_save(10**9 - 1, state)
        eventually(lambda: sum(page_locked(full_gpu).values()) >= SIZE and len(page_locked(full_gpu)) == 4)
        prepared, full_gpu.driver.copies, launches = page_locked(full_gpu), [], full_gpu.launches
        monkeypatch.setattr(staging.Preparer, "expect", lambda *_, **__: None)
        writer = gate(monkeypatch, Captured, "take")
        handle = keeper.maybe_save(10**9, state)
        full_gpu.queue_steps()  # unlocking pages waits for these, and the save must not
        writer.set()
        assert handle.result(30).bytes_by_place["host"] == SIZE and full_gpu.launches == launches
        assert len(full_gpu.driver.copies) == 32
        assert all(any(0 <= at - start < size for start, size in prepared.items()) for at, _ in full_gpu.driver.copies)
        full_gpu.finish_steps()
        eventually(lambda: not page_locked(full_gpu))
    assert_same(ck.load(run, numpy=True), VALUES)


def test_the_stand_in_prepares_by_the_last_interval_and_gives_back_what_no_save_came_for(run, full_gpu, monkeypatch):
    monkeypatch.setattr(staging, "_LEAD_SECONDS", 1000)
    with CheckpointManager(run) as manager:
        for step in (1, 2):
            assert not page_locked(full_gpu)
            manager.save(step, args=ocp.args.StandardSave(on_device()))
            manager.wait_until_finished()
        eventually(lambda: sum(page_locked(full_gpu).values()) >= SIZE)
        manager.keeper._budgeter.preparer.expect(-2000)
        eventually(lambda: not page_locked(full_gpu))


def test_no_more_than_the_budget_is_prepared_and_closing_gives_it_back(run, full_gpu):
    with ck.Keeper(run, host_budget=120 * MiB, save_every="1s") as keeper:
        state, _ = keeper.resume({"w": jnp.ones(32 * MiB)})
        room = keeper.preflight(state).staged_bytes
        keeper.is_due(1)
        eventually(lambda: page_locked(full_gpu))
        time.sleep(0.2)
        assert sum(page_locked(full_gpu).values()) <= room < 120 * MiB
    assert not page_locked(full_gpu)


def test_a_save_works_under_jax_debug_nans(run, any_gpu):
    state = on_device()
    jax.config.update("jax_debug_nans", True)
    try:
        with ck.Keeper(run, link_unchanged=True) as keeper:
            save_from_device(keeper, 1, state)
    finally:
        jax.config.update("jax_debug_nans", False)
    assert_same(ck.load(run, numpy=True), VALUES)
