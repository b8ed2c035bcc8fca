"""The projection, and what a refusal does."""

import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, save_steps, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.memory.limits import Limit
from ckptkeeper.memory.projection import SMALLEST_CHUNK, Demand, project
from ckptkeeper.storage import Space
from ckptkeeper.storage.local import LocalStore
from ckptkeeper.units import GiB, MiB


def limit(free, trainers=1):
    return Limit("the test's limit", 64 * GiB, 64 * GiB - free, "buy more", trainers)


def projection(size, free, budget="auto", space=None, trainers=1, **options):
    demand = Demand(size, 200, size)
    return project(
        "save to", "run", demand, [limit(60 * GiB), limit(free, trainers)], space or Space(), budget, 4, **options
    )


@pytest.fixture
def free(monkeypatch):
    """Set `.bytes` to change the free memory that Keepers see."""

    def read_limits(*_):
        return [limit(read_limits.bytes)]

    read_limits.bytes = 32 * GiB
    monkeypatch.setattr("ckptkeeper.memory.preflight.read_limits", read_limits)
    return read_limits


@given(
    size=st.integers(1, 2**36),
    leaves=st.integers(1, 2000),
    room=st.integers(0, 2**35) | st.integers(0, 100 * MiB),
    budget=st.integers(0, 2**34) | st.just("auto"),
    threads=st.sampled_from([4, 8, 16]),
    trainers=st.sampled_from([1, 4, 30]),
)
def test_a_projection_respects_the_budget_and_refuses_only_when_nothing_fits(
    size, leaves, room, budget, threads, trainers
):
    result = project("save to", "run", Demand(size, leaves, size), [limit(room, trainers)], Space(), budget, threads)
    assert result.peak_bytes <= (room // 2 if budget == "auto" else budget) + 64 * MiB
    assert result.ok == (result.peak_bytes <= room)
    assert result.ok or room < 64 * MiB
    assert result.ok or (result.chunk_bytes, result.threads, result.staged_bytes) == (SMALLEST_CHUNK, 1, 0)


def test_auto_takes_one_copy_of_the_state_and_at_most_half_of_what_is_free():
    assert GiB <= projection(GiB, 32 * GiB).staged_bytes < 1.05 * GiB
    assert 3.8 * GiB < projection(50 * GiB, 8 * GiB).staged_bytes < 4 * GiB


def test_four_trainers_needs_are_summed():
    assert projection(50 * GiB, 8 * GiB, trainers=4).peak_bytes < 1.1 * GiB


def test_idle_keepers_shrink_the_budget_but_refuse_nothing_that_fits():
    def restore(free):
        demand = Demand(GiB, 200, resident=GiB, fixed_chunk=16 * MiB)
        return project("restore", "run", demand, [limit(22 * GiB, trainers=30), limit(free)], Space(), "auto", 4)

    assert restore(22 * GiB).ok and restore(22 * GiB).budget == 0
    assert "1.0 GiB is free" in str(restore(GiB).refusal)


@pytest.mark.parametrize("unknown", [-1, 2**64 - 1])
def test_a_count_of_inodes_that_the_filesystem_does_not_know_refuses_nothing(run, monkeypatch, unknown):
    stats = list(os.statvfs("."))
    stats[5:8] = 1000, unknown, unknown  # CephFS gives the files in use as the total
    monkeypatch.setattr(os, "statvfs", lambda folder: os.statvfs_result(stats))
    save_steps(run, [1])
    assert step_folders(run) == [1]


def test_a_folder_on_tmpfs_counts_as_memory():
    assert "tmpfs" in str(projection(2 * GiB, GiB, space=Space(in_memory=True)).refusal)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_a_real_tmpfs_is_recognised_and_works():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as run, ck.Keeper(run) as keeper:
        state = {"w": np.arange(2**20)}
        assert keeper.preflight(state).space.in_memory
        keeper.save(1, state)
        assert_same(keeper.restore(), state)


def test_grace_is_compared_with_the_measured_save_time(run, caplog):
    assert "takes about 100 s, but grace is 30 s" in str(projection(10**11, GiB, bytes_per_second=1e9, grace=30))
    assert not projection(10**10, GiB, bytes_per_second=1e9, grace=30).warnings
    save_steps(run, [1])
    with ck.Keeper(run, grace=1e-6) as keeper:
        keeper.resume(state_at(0))
    assert "a save on preemption may be cut off" in caplog.text


def test_a_refusal_gives_figures_and_a_remedy_and_writes_nothing(run):
    with ck.Keeper(run, memory_limit="10MiB") as keeper, pytest.raises(ck.InsufficientMemory) as caught:
        keeper.save(1, state_at(1))
    for part in (str(run), "it needs 40.0 MiB", "0 B is free under memory_limit", "of 10.0 MiB", "raise memory_limit"):
        assert part in str(caught.value)
    assert sorted(os.listdir(run)) == [".ckptkeeper", "ckptkeeper.json"]


@pytest.mark.parametrize(("space", "lack"), [(Space(bytes=1000), "of disk space"), (Space(files=3), "inodes")])
def test_too_little_disk_is_refused_although_a_prune_would_make_room(run, monkeypatch, space, lack):
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(1, state_at(1)).result()
        monkeypatch.setattr(LocalStore, "space", lambda store: space)
        with pytest.raises(ck.InsufficientDisk, match=f"{lack}.*Older steps stay"):
            keeper.save(2, state_at(2))
    assert step_folders(run) == [1]


def test_a_second_save_uses_less_when_free_memory_has_shrunk(run, free):
    state = {"w": np.ones(80 * MiB, np.uint8)}
    with ck.Keeper(run, host_budget="1GiB") as keeper:
        assert keeper.save(1, state).result().bytes_by_place["direct"] == 0
        free.bytes = 100 * MiB
        report = keeper.save(2, state).result()
    assert report.bytes_by_place["direct"] > 0 and report.projected_memory_bytes < 100 * MiB


def test_the_projection_does_not_depend_on_the_values(run, free):
    with ck.Keeper(run) as keeper:
        zeros, noise = (keeper.preflight({"w": w}) for w in (np.zeros(2**20), np.random.default_rng(0).random(2**20)))
    assert zeros.peak_bytes == noise.peak_bytes and zeros.disk_bytes == noise.disk_bytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only on CPU is the state itself in host memory")
def test_an_abstract_state_is_projected_without_being_made(run, free, monkeypatch):
    def init():
        return {"w": jnp.zeros((2**17, 2**17)), "key": jax.random.key(0)}

    monkeypatch.setattr(LocalStore, "space", lambda store: Space())
    with ck.Keeper(run) as keeper:
        for abstract in (init, jax.eval_shape(init)):
            result = keeper.preflight(abstract)
            assert not result.ok
            assert "64.0 GiB of that is the state itself" in str(result) and "(tightest)" in str(result)


def test_resume_fails_at_start_up_if_the_first_save_would(run, free):
    free.bytes = MiB
    with ck.Keeper(run, save_every=1000) as keeper, pytest.raises(ck.InsufficientMemory):
        keeper.resume(state_at(0))


def test_maybe_save_tries_again_soon_and_raises_on_the_third_refusal_in_a_row(run, free, caplog):
    with ck.Keeper(run, save_every=100) as keeper:
        with pytest.raises(ck.InsufficientMemory):
            for step in range(1, 1000):
                free.bytes = GiB if step == 120 else MiB
                keeper.maybe_save(step, state_at(step))
        assert step == 220
        with pytest.raises(ck.InsufficientMemory):
            keeper.maybe_save(221, state_at(221), force=True)
    assert [message.split()[1] for message in caplog.messages] == ["100", "110", "200", "210"]
    assert step_folders(run) == [120]


def test_a_restore_that_cannot_fit_is_refused(run, free):
    save_steps(run, [1], lambda _: {"w": np.ones(40 * MiB, np.uint8)})
    free.bytes = 80 * MiB
    with pytest.raises(ck.InsufficientMemory, match=r"Cannot restore .* 40\.0 MiB of that is the state itself"):
        ck.load(run)
    assert ck.load(run, {"w": np.zeros(40 * MiB, np.uint8)}, in_place=True)["w"].all()
