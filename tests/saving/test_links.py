"""`link_unchanged`: what is shared between steps, and what must never be."""

import errno
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import assert_same, flip_bit, random_bits, save_steps, step_folders

import ckptkeeper as ck
from ckptkeeper.run.retention import decide
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import total_bytes
from ckptkeeper.saving.cutting import cut_arrays
from ckptkeeper.saving.fingerprint import fingerprints
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.storage import open_store

FROZEN = random_bits((300, 1000), jnp.bfloat16)


def lora(step):
    return {"frozen": jnp.asarray(FROZEN), "adapter": jnp.full(30_000, step, jnp.float32)}


def linked(keeper, step, state=None):
    return keeper.save(step, state or lora(step)).result().bytes_by_place["linked"]


def print_of(array, key=bytes(range(32))):
    _, own = cut_arrays(FlatState({"w": jax.device_put(array)}).arrays, 2**24, 0, 1)
    return fingerprints(own, key, 1)[0]


@pytest.fixture(params=["host", "device"])
def anywhere(request):
    if request.param == "device":
        request.getfixturevalue("accelerator")


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.complex64])
def test_the_fingerprint_sees_every_bit_every_swap_and_paired_sign_flips(anywhere, dtype):
    base = np.arange(1, 9).astype(dtype)
    variants = [base]
    for position in range(8 * base.nbytes):
        variants.append(base.copy())
        variants[-1].view(np.uint8)[position // 8] ^= 1 << position % 8
    for first in range(8):
        for second in range(first):
            swapped, negated = base.copy(), base.copy()
            swapped[[first, second]] = base[[second, first]]
            negated[[first, second]] = -base[[first, second]]
            variants += [swapped, negated]
    prints = [print_of(variant) for variant in variants]
    assert len(set(prints)) == len({variant.tobytes() for variant in variants})
    assert len(prints[0]) == 16 and print_of(base.copy()) == prints[0]


def test_the_fingerprint_covers_shape_dtype_and_key(anywhere):
    zeros = np.zeros(12, np.float32)
    prints = [print_of(x) for x in (zeros, zeros.reshape(3, 4), zeros.view(np.int32), -zeros, zeros[:11])]
    assert len({*prints, print_of(zeros, key=bytes(range(1, 33)))}) == 6


@pytest.mark.gpu
def test_gpu_fingerprints_tell_one_changed_bit(run):
    changed = FROZEN.copy()
    changed.view(np.uint16)[299, 999] ^= 1
    with ck.Keeper(run, link_unchanged=True) as keeper:
        states = [{"w": jnp.asarray(array)} for array in (FROZEN, FROZEN, changed)]
        assert [linked(keeper, step, state) for step, state in enumerate(states, 1)] == [0, FROZEN.nbytes, 0]


def test_unchanged_leaves_are_linked_and_each_step_stays_whole(run, anywhere):
    with ck.Keeper(run, keep=ck.Keep(last=1), link_unchanged=True) as keeper:
        assert [linked(keeper, step) for step in (1, 2, 3)] == [0, FROZEN.nbytes, FROZEN.nbytes]
    assert step_folders(run) == [3]
    assert_same(ck.load(run), lora(3))
    assert_same(ocp.StandardCheckpointer().restore(run / "3" / "default", lora(0)), lora(3))
    assert Run(open_store(run)).find(3).nan_leaves == 1


@pytest.mark.parametrize("thawed", [FROZEN[::-1], FROZEN[:200], FROZEN.view(np.int16)])
def test_an_array_that_was_linked_and_then_changes_is_written_and_leaves_older_steps_alone(run, anywhere, thawed):
    with ck.Keeper(run, link_unchanged=True) as keeper:
        assert [linked(keeper, step) for step in (1, 2)] == [0, FROZEN.nbytes]
        assert linked(keeper, 3, lora(3) | {"frozen": jnp.asarray(thawed)}) == 0
        assert_same(keeper.restore(), lora(3) | {"frozen": thawed})
        assert_same(keeper.restore(step=2), lora(2))


def test_an_array_changed_in_place_is_written_again(run):
    state = {"buffer": np.zeros(100_000)}
    with ck.Keeper(run, link_unchanged=True) as keeper:
        linked(keeper, 1, state)
        state["buffer"][-1] = 1
        assert linked(keeper, 2, state) == 0
        assert_same(keeper.restore(), state)


def test_nothing_is_linked_by_default_which_is_pointed_out_once(run, caplog):
    with ck.Keeper(run, compression="none") as keeper:
        assert [linked(keeper, step) for step in (1, 2, 3)] == [0, 0, 0]
    (advice,) = caplog.messages
    assert "585.9 KiB of the 703.1 KiB" in advice and "link_unchanged=True" in advice


def test_no_advice_is_given_when_less_than_a_quarter_is_unchanged(run, caplog):
    save_steps(run, [1, 2], lambda step: {"frozen": np.zeros(100_000), "w": random_bits((9000,), np.int64, step)})
    assert not caplog.messages


def test_the_unchanged_chunks_of_a_changing_array_are_linked(run, anywhere, monkeypatch):
    monkeypatch.setattr("ckptkeeper.saving.saver.LARGEST_CHUNK", 2**16)
    replay, saved = random_bits((40, 2**16), np.uint8).copy(), {}
    with ck.Keeper(run, link_unchanged=True) as keeper:
        for step in (1, 2, 3, 4):
            replay[step, 5] += 1
            saved[step] = replay.copy()
            assert linked(keeper, step, {"replay": jnp.array(replay)}) == (39 * 2**16 if step > 1 else 0)
    for step, expected in saved.items():
        assert_same(ck.load(run, step=step), {"replay": expected})
    assert_same(ocp.StandardCheckpointer().restore(run / "4" / "default", {"replay": replay}), {"replay": replay})


def test_six_requeues_keep_one_copy_of_the_frozen_weights(run, anywhere):
    finite = {"frozen": jnp.nan_to_num(FROZEN)}
    for _ in range(6):
        with ck.Keeper(run, link_unchanged=True) as keeper:
            state, done = keeper.resume(lora(0) | finite)
            for step in range(done + 1, done + 4):
                keeper.save(step, state | {"adapter": lora(step)["adapter"]})
    assert len({path.stat().st_ino for path in run.glob("*/default/frozen/c*")}) == 1
    assert_same(ck.load(run), lora(18) | finite)


def test_nothing_is_linked_from_a_step_that_was_not_read_or_came_back_changed(run):
    save_steps(run, [1], lambda _: {"w": jnp.full(30_000, 1.1)}, link_unchanged=True)
    with ck.Keeper(run, link_unchanged=True) as keeper:
        assert linked(keeper, 2, {"w": jnp.full(30_000, 1.1)}) == 0
    with ck.Keeper(run, link_unchanged=True) as keeper:
        state, _ = keeper.resume({"w": jnp.zeros(30_000, jnp.int32), "new": jnp.ones(30_000)}, cast=True, partial=True)
        assert linked(keeper, 3, state) == 0
    with ck.Keeper(run, link_unchanged=True) as keeper:
        state, _ = keeper.resume(state)
        assert linked(keeper, 4, state | {"w": state["w"] + 1}) == 120_000
    assert_same(ck.load(run), {"w": jnp.full(30_000, 2), "new": jnp.ones(30_000)})


def test_silent_damage_to_a_shared_file_is_found_within_ten_saves_and_written_afresh(run, monkeypatch, caplog):
    monkeypatch.setattr("ckptkeeper.saving.saver.LARGEST_CHUNK", 2**16)
    state = {"frozen": random_bits((30, 2**16), np.uint8)}
    with ck.Keeper(run, link_unchanged=True, keep=ck.Keep(last=1), save_every=1000) as keeper:
        linked(keeper, 1, state)
        before = (file := run / "1/default/frozen/c.29.0").stat()
        flip_bit(file, 99)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert {linked(keeper, step, state) for step in range(2, 12)} == {30 * 2**16}
        keeper.wait()
        assert "c.29.0 has a wrong checksum" in caplog.text
        assert keeper.maybe_save(12, state).result().bytes_by_place["linked"] == 29 * 2**16
    assert_same(ck.load(run), state)


@pytest.mark.parametrize("alter", [flip_bit, os.unlink, lambda path: os.truncate(path, 10)])
def test_an_altered_file_is_not_linked(run, alter):
    with ck.Keeper(run, link_unchanged=True) as keeper:
        linked(keeper, 1)
        alter(run / "1/default/frozen/c.0.0")
        assert linked(keeper, 2) == 0
        assert_same(keeper.restore(), lora(2))


def test_where_links_are_impossible_it_writes_normally(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with ck.Keeper(run, link_unchanged=True) as keeper:
        assert [linked(keeper, step) for step in (1, 2)] == [0, 0]
        assert_same(keeper.restore(), lora(2))


def test_sizes_count_shared_files_once(run):
    with ck.Keeper(run, keep=ck.Keep(max_bytes=1_000_000), link_unchanged=True, compression="none") as keeper:
        for step in range(1, 6):
            linked(keeper, step)
    assert step_folders(run) == [3, 4, 5]
    steps = Run(open_store(run)).listing().steps
    on_disk = {path.stat().st_ino: path.stat().st_size for path in run.glob("*/default/**/*") if path.is_file()}
    assert total_bytes(steps) == sum(on_disk.values())
    assert decide(steps, ck.Keep(last=1)).freed_bytes == pytest.approx(2 * 120_000, rel=0.05)


def test_sizes_follow_a_copy_that_broke_the_links(run, tmp_path):
    save_steps(run, [1, 2, 3], lora, link_unchanged=True, compression="none")
    copy = shutil.copytree(run, tmp_path / "copy")
    on_disk = sum(path.stat().st_size for path in copy.glob("*/default/**/*") if path.is_file())
    steps = Run(open_store(copy)).listing().steps
    assert total_bytes(steps) == on_disk > 3 * FROZEN.nbytes
    assert decide(steps, ck.Keep(last=1)).freed_bytes == on_disk * 2 // 3
    save_steps(copy, [4], lora, link_unchanged=True, keep=ck.Keep(max_bytes=1_500_000))
    assert step_folders(copy) == [3, 4]
