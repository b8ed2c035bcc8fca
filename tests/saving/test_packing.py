import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import assert_same, flip_bit, random_bits, sharding

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.orbax import CheckpointManager
from ckptkeeper.storage.bucket import BucketStore
from ckptkeeper.units import MiB


def small_leaves(count, step=0):
    return {f"layer{index}": np.full((index % 7 + 1, 3), index + step, np.float32) for index in range(count)}


def mixed_state(step=0):
    """Small arrays of all kinds, beside one that has files of its own."""
    return small_leaves(8, step) | {
        "large": jnp.arange(MiB, dtype=jnp.float32),
        "zeros": jnp.zeros((100, 1000), jnp.bfloat16),
        "noise": random_bits((30_001,), np.uint8),
        "sharded": jax.device_put(np.arange(32.0, dtype=np.float32), sharding((4,), "x")),
        "é: ü/slash": {"key": jax.random.key(step), "complex": np.ones(3, np.complex128)},
        "empty": np.zeros((0, 3)),
        "text": "words",
        "step": step,
    }


def the_pack(folder):
    (pack,) = folder.glob("ckptkeeper-pack-*")
    return pack


def test_500_small_leaves_take_at_most_20_files_and_folders(run):
    state = small_leaves(500) | {"key": jax.random.key(0), "name": "words"}
    with ck.Keeper(run) as keeper:
        keeper.track(rng=np.random.default_rng(0))
        keeper.save(1, state, metrics={"loss": 1.0})
    assert 1 + len(list((run / "1").rglob("*"))) <= 20
    assert_same(ck.load(run), state)


@pytest.mark.parametrize("settings", [{}, {"compression": "none", "host_budget": 0}, {"link_unchanged": True}])
def test_we_and_stock_orbax_read_a_packed_item(run, settings):
    state = mixed_state()
    with ck.Keeper(run, **settings) as keeper:
        keeper.save(1, state).result()
        report = keeper.save(2, state).result()
    assert report.bytes_by_place["linked"] == ("link_unchanged" in settings) * (4 * MiB + 200_000)
    assert the_pack(run / "2/default") and not (run / "2/default/layer0").exists()
    assert_same(ck.load(run), state)
    assert_same(ck.load(run, subtree="layer3"), state["layer3"])
    with ocp.CheckpointManager(run) as manager:
        assert_same(manager.restore(2), state)


def test_chunks_spread_over_many_packs_and_places(run, small_chunks, accelerator):
    state = jax.device_put(small_leaves(20) | {"cut": np.arange(500, dtype=np.float32)})
    with ck.Keeper(run, device_budget=1000) as keeper:
        keeper.save(1, state)
    assert len(list(run.glob("1/default/ckptkeeper-pack-*"))) > 5
    assert_same(ck.load(run), state)
    with ocp.CheckpointManager(run) as manager:
        assert_same(manager.restore(1), state)


def test_a_bare_item_is_packed_and_compressed_and_can_be_overwritten(tmp_path):
    for step in (1, 2):
        ck.save(tmp_path / "item", mixed_state(step), overwrite=True)
        assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "item"), mixed_state(step))
    assert_same(ck.load(tmp_path / "item"), mixed_state(2))
    assert the_pack(tmp_path / "item").stat().st_size < 40_000


def test_an_item_that_is_copied_out_of_its_step_loads(run, tmp_path):
    with ck.Keeper(run) as keeper:
        keeper.save(1, mixed_state())
    assert_same(ck.load(shutil.copytree(run / "1/default", tmp_path / "item")), mixed_state())


def test_a_packed_item_in_a_bucket_is_read_in_one_request_for_each_thread(bucket, monkeypatch):
    state, reads, read = mixed_state() | small_leaves(100), [], BucketStore.read
    with ck.Keeper(bucket) as keeper:
        keeper.save(1, state)
    monkeypatch.setattr(BucketStore, "read", lambda store, key, *part: reads.append(key) or read(store, key, *part))
    assert_same(ck.load(bucket), state)
    assert 0 < sum("ckptkeeper-pack" in key for key in reads) <= BucketStore.threads
    with CheckpointManager(bucket) as manager:
        assert manager.item_metadata(1)["layer3"].shape == (4, 3)


def test_a_leaf_may_be_named_like_a_pack(run):
    state = small_leaves(10) | {"ckptkeeper-pack-0-0": np.zeros(MiB)}
    with ck.Keeper(run) as keeper:
        keeper.save(1, state)
    assert_same(ck.load(run), state)


def test_thinning_leaves_the_other_items_whole(run):
    with ck.Keeper(run, keep=ck.Keep(last=1, every=1, archive_items=["params"])) as keeper:
        for step in (1, 2):
            keeper.save(step, ck.Items(params=small_leaves(10, step), moments=small_leaves(20)))
    assert not (run / "1/moments").exists() and main(["verify", str(run)]) == 0
    assert_same(ck.load(run, step=1).params, small_leaves(10, 1))


HARMS = {
    "a flipped bit": lambda item: flip_bit(the_pack(item), 999),
    "a short pack": lambda item: os.truncate(the_pack(item), 100),
    "a long pack": lambda item: os.truncate(the_pack(item), 10**6),
    "no pack": lambda item: the_pack(item).unlink(),
    "the pack of another step": lambda item: shutil.copy(the_pack(item.parent.parent / "1/default"), item),
    "a damaged index": lambda item: flip_bit(next(item.glob("ckptkeeper-index-*")), 300),
    "no manifest": lambda item: (item / "manifest.ocdbt").unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_verify_finds_damage_and_a_resume_falls_back(run, harm):
    with ck.Keeper(run) as keeper:
        for step in (1, 2):
            keeper.save(step, small_leaves(10, step))
    HARMS[harm](run / "2/default")
    assert main(["verify", str(run), "2"]) == 1
    with ck.Keeper(run) as keeper:
        state, step = keeper.resume(small_leaves(10))
    assert step == 1
    assert_same(state, small_leaves(10, 1))


@pytest.mark.parametrize("harm", ["a short pack", "no pack", "no manifest"])
def test_no_step_is_pruned_in_favour_of_one_with_an_incomplete_pack(run, harm):
    with ck.Keeper(run) as keeper:
        for step in (1, 2):
            keeper.save(step, small_leaves(10, step))
    HARMS[harm](run / "2/default")
    main(["prune", str(run), "--keep-last", "1", "--yes"])
    assert (run / "1").exists()
