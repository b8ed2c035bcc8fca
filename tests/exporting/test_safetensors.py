"""Safetensors in and out, checked against the `safetensors` package."""

import json
import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import DTYPES, assert_same, files_below, flip_bit, random_bits, save_steps, sharding, state_at

import ckptkeeper as ck
from ckptkeeper.exporting.export import Export
from ckptkeeper.format import chunks
from ckptkeeper.format.foreign.safetensors import CODES
from ckptkeeper.run.opening import open_step
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore

WEIGHTS = {f"model.layers.{at}.weight": random_bits((8, 24), np.float32, at) for at in range(3)}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def raw_tensors(path):
    return {name: (x["dtype"], x["shape"], bytes(x["data"])) for name, x in safetensors.deserialize(path.read_bytes())}


def test_every_dtype_and_odd_shape_goes_in_and_out_bit_for_bit(file, tmp_path):
    shapes = [(), (0,), (4, 0), (7, 3)]
    names = sorted(DTYPES & CODES.keys())
    state = {f"{name}{shape}": random_bits(shape, chunks.dtype_named(name)) for name in names for shape in shapes}
    save_file(state, file)
    loaded = ck.load(file)
    assert_same(loaded, state)
    assert isinstance(loaded["bfloat16(7, 3)"], jax.Array) and isinstance(loaded["int64(7, 3)"], np.ndarray)
    ck.save(tmp_path / "again.safetensors", loaded)
    assert raw_tensors(tmp_path / "again.safetensors") == raw_tensors(file)


def test_a_hugging_face_folder_of_links_streams_into_the_targets_shardings(tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(LocalStore, "read_size", 200)
    model = tmp_path / "snapshot"
    (model / "1_Pooling").mkdir(parents=True)
    homes = {name: f"model-{at + 1:05}-of-00003.safetensors" for at, name in enumerate(WEIGHTS)}
    for at, (name, shard) in enumerate(homes.items()):
        save_file({name: WEIGHTS[name]}, tmp_path / f"blob{at}")
        (model / shard).symlink_to(tmp_path / f"blob{at}")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    placed = [sharding((2, 4), "x", "y"), sharding((8,), None, "x"), sharding((8,))]
    target = {"blocks": [{"w": jax.ShapeDtypeStruct((8, 24), np.float32, sharding=one)} for one in placed]}
    loaded = ck.load(model, target, rename={r"model\.layers\.(\d+)\.weight": r"blocks/\1/w"})
    assert_same(loaded, {"blocks": [{"w": weight} for weight in WEIGHTS.values()]})
    assert [block["w"].sharding for block in loaded["blocks"]] == placed
    assert list(ck.load(model / shard)) == [name]
    (tmp_path / "blob2").unlink()
    with pytest.raises(ck.DamagedCheckpoint, match=r"00003-of-00003\.safetensors is missing"):
        ck.load(model)
    (model / "model.safetensors.index.json").unlink()
    with pytest.raises(ck.DamagedCheckpoint, match="not their index"):
        ck.load(model)


def test_weights_beside_a_runs_steps_do_not_hide_them(run):
    ck.save(run / "5", state_at(5))
    save_file(WEIGHTS, run / "model.safetensors")
    (run / "config.json").write_text("{}")
    assert ck.load(run)["step"] == 5


def test_shards_with_a_subtree_a_dtype_and_renames(location):
    params = {"blocks": [{"w": jnp.full((8, 8), at + 0.5)} for at in range(3)], "ids": np.arange(2)}
    options = {"subtree": "params", "dtype": jnp.bfloat16, "rename": {r"blocks/(\d)/w": r"h.\1.weight"}}
    ck.save(f"{location}/model.safetensors", {"params": params, "step": 1}, max_shard_size="300 B", **options)
    store = open_store(location)
    index = json.loads(store.read("model.safetensors.index.json"))
    assert index["metadata"] == {"total_size": 3 * 128 + 16} and len(store.entries("")) == 3
    for name, shard in index["weight_map"].items():
        assert name in dict(safetensors.deserialize(store.read(shard)))
    expected = {f"h.{at}.weight": np.full((8, 8), at + 0.5, jnp.bfloat16) for at in range(3)} | {"ids": np.arange(2)}
    for path in (location, f"{location}/model.safetensors"):
        assert_same(ck.load(path), expected)
    with pytest.raises(ck.StepExists):
        ck.save(f"{location}/model.safetensors", params)
    ck.save(f"{location}/model.safetensors", {"w": np.ones(1)}, overwrite=True)
    assert list(ck.load(location)) == ["w"] and len(store.entries("")) == 1


@settings(max_examples=10)
@given(
    shape=st.lists(st.sampled_from([4, 8, 20]), min_size=1, max_size=3),
    axes=st.permutations(["x", "y", None]),
    window=st.sampled_from([16, 200, 2**22]),
)
def test_chunks_of_any_grid_land_in_c_order(small_chunks, monkeypatch, shape, axes, window):
    monkeypatch.setattr("ckptkeeper.exporting.writing.WINDOW", window)
    monkeypatch.setattr("ckptkeeper.exporting.state.SMALLEST_CHUNK", 100)
    values = {"a": np.ones(3, np.float32), "w": random_bits(shape, np.float32)}
    state = values | {"w": jax.device_put(values["w"], sharding((2, 4), *axes[: len(shape)]))}
    with tempfile.TemporaryDirectory() as folder:
        ck.save(f"{folder}/live.safetensors", state)
        ck.save(f"{folder}/item", state)
        Export(f"{folder}/stored.safetensors").from_checkpoint(open_step(open_store(folder), "item"))
        for name in ("live", "stored"):
            assert_same(load_file(f"{folder}/{name}.safetensors"), values)


def test_overwriting_leaves_no_old_shard_and_writes_through_no_link(file, tmp_path):
    ck.save(file, WEIGHTS, max_shard_size=1)
    ck.save(file, {"w": np.ones(2)}, overwrite=True)
    assert os.listdir(tmp_path) == [file.name]
    (tmp_path / "link.safetensors").symlink_to(file)
    ck.save(tmp_path / "link.safetensors", WEIGHTS, overwrite=True)
    assert list(load_file(file)) == ["w"]


def test_a_damaged_source_leaves_the_old_export_and_nothing_else(run, tmp_path):
    save_steps(run, [1], lambda _: {"a": np.ones(9), "z": random_bits((2**18,), np.float32)})
    out = tmp_path / "out/model.safetensors"
    ck.save(out, WEIGHTS, max_shard_size=1)
    before = files_below(out.parent)
    flip_bit(run / "1/default/z/c.0", 4000)
    with pytest.raises(ck.DamagedCheckpoint):
        Export(out, max_shard_size=1, overwrite=True).from_checkpoint(open_step(open_store(run), "1"))
    assert files_below(out.parent) == before and len(os.listdir(out.parent)) == len(before)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"w": jnp.zeros(2, jnp.int4)}, {}, "'w': is int4"),
        ({"a": np.ones(1), "b": np.ones(1)}, {"rename": {".": "c"}}, "would be named 'c'"),
        ({"__metadata__": np.ones(1)}, {}, "keeps the name"),
        ({"a": "text"}, {}, "no array"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused_by_path(file, state, options, message):
    with pytest.raises(ck.StateMismatch, match=message):
        ck.save(file, state, **options)
    assert not os.listdir(file.parent)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(shape, offsets, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff" * 8 + b"{}", "claims a header"),
        (b"abc", "cut short"),
        (with_header(b"{" + b"," * 2**20), "1,000,000 values"),
        (with_header(dict.fromkeys(range(100_001), 0)), "100,000 tensors"),
        (with_header(b'{"a":' + b"[" * 10**6), "unreadable"),
        (with_header({"a": tensor([4], [0, 4])}, b"12"), "cut short"),
        (with_header({"a": tensor([2**47], [0, 2**47])}), "cut short"),
        (with_header({"a": tensor([0, 2**62], [0, 0])}), "impossible shape"),
        (with_header({"a": tensor([-1], [0, 1])}, b"1"), "impossible shape"),
        (with_header({"a": tensor([2] * 10**5, [0, 1])}, b"1"), "impossible shape"),
        (with_header({"a": tensor([2], [0, 2]), "b": tensor([2], [1, 3])}, b"123"), "offsets"),
        (with_header({"a": tensor([1], [0, 1])}, b"12"), "after its last tensor"),
        (with_header({"a": tensor([2], [0, 1], "F4")}, b"1"), "as 'F4'"),
        (f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 1\n".encode(), "git lfs pull"),
    ],
    ids=range(14),
)
def test_a_hostile_header_is_refused(file, content, message):
    file.write_bytes(content)
    for path in (file, file.parent):
        with pytest.raises(ck.CheckpointError, match=message):
            ck.load(path)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/etc/passwd"])
def test_an_index_cannot_lead_out_of_its_folder(tmp_path, shard):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(ck.DamagedCheckpoint, match="outside its folder"):
        ck.load(tmp_path)


@pytest.mark.parametrize("name", ["item", "model.safetensors"])
def test_an_nnx_state_and_its_pure_dict_match_each_other(tmp_path, name):
    state = nnx.state(nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0))))
    pure = nnx.to_pure_dict(state) if hasattr(nnx, "to_pure_dict") else state.to_pure_dict()
    for saved, target in ((state, pure), (pure, state)):
        ck.save(tmp_path / name, saved, overwrite=True)
        assert_same(ck.load(tmp_path / name, jax.tree.map(jnp.zeros_like, target)), target)
        if name != "item":
            assert sorted(load_file(tmp_path / name)) == ["layers.0.bias", "layers.0.kernel"]


def test_a_value_beside_a_query_is_not_taken_for_a_variables(run):
    ck.save(run, {"attention": {"query": np.ones(1), "value": np.ones(1)}})
    with pytest.raises(ck.StateMismatch):
        ck.load(run, {"attention": np.ones(1)}, partial=True)


def test_rename_works_on_our_own_steps(run):
    save_steps(run, [1], lambda _: {"p": {"layers": [np.ones(1), np.zeros(1)], "w": {"value": np.ones(2)}}})
    loaded = ck.load(run, subtree="p", rename={"layers/0": "layers/first", "w": "a/b"})
    assert_same(loaded, {"layers": {"first": np.ones(1), "1": np.zeros(1)}, "a": {"b": np.ones(2)}})
    target = {"P": {"LAYERS/0": np.zeros(1)}}
    assert ck.load(run, target, rename=str.upper, partial=True)["P"]["LAYERS/0"] == 1
    with pytest.raises(ck.StateMismatch, match="one path"):
        ck.load(run, rename={"p/layers/.": "x"})
    with pytest.raises(ck.StateMismatch, match="inside the leaf"):
        ck.load(run, rename={"p/layers/0": "p/layers/1/x"})
    with pytest.raises(ck.StateMismatch, match="match no whole path: layers"):
        ck.load(run, target, rename={"layers": "x"})
    with pytest.raises(ValueError, match="invalid group"):
        ck.load(run, rename={"p": r"\1"})


def test_a_failed_export_to_a_bucket_leaves_no_shard(faulty):
    writes = iter(range(100))
    faulty.fault = lambda call: 403 if call.kind == "write" and next(writes) == 2 else None
    with pytest.raises(ck.StorageError):
        ck.save(f"{faulty.url}/model.safetensors", WEIGHTS, max_shard_size=1)
    assert open_store(faulty.url).entries("") == []


def test_arrays_on_an_accelerator_go_out_and_in(file, small_chunks, accelerator):
    state = {"w": jax.device_put(random_bits((16, 20), jnp.bfloat16), sharding((2,), None, "x"))}
    ck.save(file, state)
    assert_same(ck.load(file, state), state)
