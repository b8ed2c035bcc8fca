"""Flax's msgpack files and Orbax's two early layouts."""

import json
import pickle
import tempfile
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import serialization
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, files_below, random_bits, sharding, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore

VALUES = {
    "arrays": {"half": random_bits((16, 9), jnp.bfloat16), "wide": np.arange(5), "empty": np.zeros((0, 2), "f4")},
    "numbers": {"a": -1, "b": 200, "c": -(2**40), "d": 0.5, "e": True, "f": 1 + 2j, "g": np.float32(3)},
    "other": {"text": "é" * 40, "none": None, "nothing": {}, "list": [1, [np.ones(2, "i1")]]},
}


def flax_file(path, state):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialization.to_bytes(state))


def zarr(folder, array):
    """As early Orbax wrote an array: plain zarr v2, with gzip."""
    spec = {"driver": "zarr", "kvstore": f"file://{folder}", "metadata": {"compressor": {"id": "gzip"}}}
    ts.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()


def test_a_flax_file_loads_as_flax_reads_it(location, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)  # Flax cuts up arrays over 1 GiB
    monkeypatch.setattr(LocalStore, "read_size", 64)
    data = serialization.msgpack_serialize(VALUES)
    open_store(location).write("weights", data)
    assert_same(ck.load(f"{location}/weights"), serialization.msgpack_restore(data))
    sharded = ck.load(f"{location}/weights", subtree="arrays/half", shardings=sharding((8,), "x"))
    assert_same(sharded, VALUES["arrays"]["half"])


def test_a_train_state_resumes_from_flaxs_newest_file_which_is_never_touched(run):
    def init():
        return TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=optimizer)

    optimizer = optax.adam(0.1)
    trained = init().apply_gradients(grads={"w": jnp.ones(3)})
    flax_file(run / "checkpoint_90", init())
    flax_file(run / "checkpoint_100", trained)
    before = files_below(run)
    with ck.Keeper(run, link_unchanged=True, keep=ck.Keep(last=1)) as keeper:
        state, step = keeper.resume(init)
        assert_same((state, step), (trained, 100))
        assert isinstance(state.params["w"], jax.Array)
        assert not ck.load(run, step=90)["params"]["w"].any()
        for step in (110, 120):
            keeper.save(step, state)
        assert keeper.resume(init)[1] == 120
    assert step_folders(run) == [120] and before.items() <= files_below(run).items()


@pytest.mark.parametrize("length", [0, 30])
def test_a_resume_falls_back_past_a_cut_file_and_rewinding_starts_afresh(run, length):
    flax_file(run / "checkpoint_1", state_at(1))
    (run / "checkpoint_2").write_bytes(serialization.to_bytes(state_at(2))[:length])
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(state_at(0)), (state_at(1), 1))
        keeper.rewind(0)
        assert keeper.resume(state_at(0))[1] == 0


def test_files_with_another_prefix_are_resumed_only_by_name(run):
    flax_file(run / "ppo_5", state_at(5))
    with ck.Keeper(run) as keeper, pytest.raises(ck.CheckpointError, match=r"step_name='ppo_\{\}'"):
        keeper.resume(state_at(0))
    with ck.Keeper(run, step_name="ppo_{}") as keeper:
        assert keeper.resume(state_at(0))[1] == 5


def test_a_pickle_is_named_and_neither_read_nor_passed_over(run):
    flax_file(run / "checkpoint_1", state_at(1))
    (run / "checkpoint_2").write_bytes(pickle.dumps(state_at(2)))
    with ck.Keeper(run) as keeper, pytest.raises(ck.StateMismatch, match="checkpoint_2 is a pickle"):
        keeper.resume(state_at(0))


@pytest.mark.parametrize("item", ["", "default"])
def test_an_orbax_step_without_metadata_resumes(run, item):
    state = {"params": {"w": np.arange(6, dtype="f4")}, "step": 5, "small": np.ones(2)}
    flax_file(run / "5" / item / "checkpoint", state | {"params": {"w": "PLACEHOLDER://params.w"}})
    zarr(run / "5" / item / "params.w", state["params"]["w"])
    for path in (run, run / "5", run / "5" / item):
        assert_same(ck.load(path), state)
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(jax.tree.map(lambda leaf: 0 * leaf, state)), (state, 5))


def test_aggregated_leaves_come_from_the_msgpack_file(run):
    ocp.PyTreeCheckpointer().save(run, {"large": np.ones(2), "small": [np.zeros(2, "f4"), 0]})
    metadata = json.loads((run / "_METADATA").read_text())
    for name, entry in metadata["tree_metadata"].items():
        entry["value_metadata"]["skip_deserialize"] = "small" in name
    (run / "_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(ck.DamagedCheckpoint, match="checkpoint is missing"):
        ck.load(run)
    flax_file(run / "checkpoint", {"large": "PLACEHOLDER://large", "small": [np.full(2, 7, "f4"), 3]})
    loaded = ck.load(run)
    assert_same(loaded, {"large": np.ones(2), "small": [np.full(2, 7, "f4"), 3]})
    assert type(loaded["small"][0]) is np.ndarray


def array(shape, dtype, data):
    return msgpack.packb({"w": msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x81\xa1a" * 10_000 + b"\x00", "more than 64 levels"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff", "ends in the middle"),
        (b"\x81\xa1a\xdb\xff\xff\xff\xff", "ends in the middle"),
        (b"\x81\x90\x00", "neither text nor integers"),
        (array([2**40], "float32", b""), "fewer bytes"),
        (array([0, 2**62], "float32", b""), "impossible shape"),
        (array([1], "object", b"12345678"), "dtype 'object'"),
        (msgpack.packb({"w": msgpack.ExtType(9, b"x")}), "custom type 9"),
    ],
    ids=range(8),
)
def test_a_hostile_file_is_refused(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(ck.CheckpointError, match=message):
        ck.load(tmp_path / "file")


@settings(max_examples=100)
@given(position=st.integers(0, 10**6), byte=st.integers(0, 255))
def test_a_changed_byte_gives_a_tree_or_one_of_our_errors(position, byte):
    data = bytearray(serialization.msgpack_serialize(VALUES))
    data[position % len(data)] = byte
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "file").write_bytes(data)
        try:
            assert ck.load(Path(folder, "file"), numpy=True)
        except ck.CheckpointError as error:
            assert folder in str(error)


def test_only_what_is_asked_for_is_read_into_memory(tmp_path):
    flax_file(tmp_path / "file", {"large": np.zeros(2**25, "u1"), "small": np.ones(2)})
    tracemalloc.start()
    try:
        assert ck.load(tmp_path / "file", subtree="small").tolist() == [1, 1]
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
