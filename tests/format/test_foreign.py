"""What stock Orbax wrote loads and resumes."""

import errno
import inspect
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1
from support import assert_same, files_below, random_bits, sharding, step_folders

import ckptkeeper as ck
from ckptkeeper.format.foreign.checkpoint import ForeignCheckpoint
from ckptkeeper.storage import open_store

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

CAN_SKIP_COMPRESSION = "use_compression" in inspect.signature(ocp.PyTreeCheckpointHandler).parameters


def rich_state():
    dtypes = (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.bool_, jnp.complex64)
    return {
        "dtypes": [jnp.asarray(random_bits((3, 5), dtype)) for dtype in dtypes],
        "sharded": jax.device_put(random_bits((16, 12), np.float32), sharding((2, 4), "x", "y")),
        "layers": {"mlp/~/linear": np.arange(3.0), "zeros": jnp.zeros(4)},
        "key": jax.random.key(3),
        "count": jnp.int32(7),
        "plain": [1, 0.5, "é", None, {}],
    }


def weights(step=0):
    return {"a": jnp.arange(4096.0) + step, "b": {"c": np.arange(3) + step}}


def stock_save(run, steps, state=weights, handler=None, **options):
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
    with ocp.CheckpointManager(run, options=options, item_handlers=handler) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.PyTreeSave(state(step)))


@pytest.mark.parametrize("compressed", [True, False][: 1 + CAN_SKIP_COMPRESSION])
@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_every_stock_layout_loads_and_resumes(run, small_chunks, ocdbt, zarr3, compressed):
    state, extra = rich_state(), {} if compressed else {"use_compression": False}
    stock_save(run, [5], lambda _: state, ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3, **extra))
    restored = ck.load(run)
    assert_same(restored, state)
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    assert restored["sharded"].sharding == state["sharded"].sharding
    assert not restored["count"].committed
    with ck.Keeper(run) as keeper:
        resumed, step = keeper.resume(state)
    assert step == 5
    assert_same(resumed, state)


def test_chunks_smaller_than_shards_load_onto_any_sharding(tmp_path, small_chunks):
    state = {"w": jnp.asarray(random_bits((24, 20), np.float32))}
    args = ocp.args.PyTreeSave(state, save_args={"w": ocp.SaveArgs(chunk_byte_size=128)})
    ocp.PyTreeCheckpointer(use_zarr3=True).save(tmp_path / "item", args=args)
    for target in (None, sharding((8,), "x"), sharding((2,))):
        assert_same(ck.load(tmp_path / "item", shardings=target), state)


@pytest.mark.parametrize("names", [{"step_prefix": "check_point"}, {"step_format_fixed_length": 8}])
def test_prefixed_and_padded_steps_are_listed_and_resumed(run, names):
    stock_save(run, [9, 10], **names)
    assert_same(ck.load(run, step=9), weights(9))
    with ck.Keeper(run) as keeper:
        assert keeper.steps() == [9, 10]
        assert_same(keeper.resume(weights)[0], weights(10))


def test_a_bare_item_folder_with_integer_keys_loads(tmp_path):
    state = {"layers": {0: jnp.ones(2), 1: jnp.zeros(2)}}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
    assert_same(ck.load(tmp_path / "state", jax.eval_shape(lambda: state)), state)


def test_the_v1_api_and_we_read_each_other(run, tmp_path):
    save, load = (v1.save, v1.load) if hasattr(v1, "save") else (v1.save_pytree, v1.load_pytree)
    save(run / "3", weights(3))
    assert_same(ck.load(run / "3"), weights(3))
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(weights)[0], weights(3))
        keeper.save(4, ck.Items(**{next(path.name for path in (run / "3").iterdir() if path.is_dir()): weights(4)}))
        keeper.save(5, weights(5))
    assert_same(load(run / "4"), weights(4))
    assert_same(load(run / "4", weights()), weights(4))
    assert_same(load(run / "5"), weights(5))


def test_base_weights_load_as_a_cast_sharded_subtree_beside_fresh_adapters(run, small_chunks):
    values = np.linspace(0, 1, 320, dtype=np.float32).reshape(16, 20)
    with ocp.CheckpointManager(run) as manager:
        params, config = {"llm": {"w": jnp.asarray(values)}, "head": np.ones(2)}, {"nan": float("inf")}
        manager.save(1, args=ocp.args.Composite(params=ocp.args.StandardSave(params), config=ocp.args.JsonSave(config)))
    target = {"w": jax.ShapeDtypeStruct((16, 20), jnp.bfloat16, sharding=sharding((8,), "x")), "lora": jnp.ones(3)}
    restored = ck.load(run / "1" / "params", target, subtree="llm", partial=True, cast=True)
    assert_same(restored, {"w": values.astype(jnp.bfloat16), "lora": target["lora"]})
    assert restored["w"].sharding == sharding((8,), "x")
    assert type(ck.load(run, subtree="params/llm/w", numpy=True)) is np.ndarray
    assert ck.load(run).config == config
    strided = np.zeros((16, 40), np.float32)[:, ::2]
    ck.load(run, strided, subtree="params/llm/w", in_place=True)
    assert_same(strided, values)


def test_one_item_loads_though_another_was_removed_by_hand(run):
    with ocp.CheckpointManager(run, item_names=["params", "optimizer", "never_saved"]) as manager:
        item = ocp.args.PyTreeSave(weights())
        manager.save(1, args=ocp.args.Composite(params=item, optimizer=item))
    assert list(ck.load(run)) == ["optimizer", "params"]
    shutil.rmtree(run / "1" / "optimizer")
    assert_same(ck.load(run, ck.Items(params=None)).params, weights())
    with pytest.raises(ck.DamagedCheckpoint, match="optimizer/_METADATA is missing"):
        ck.load(run)


def test_stock_steps_are_never_deleted_unless_adopted(run):
    stock_save(run, [1, 2])
    before = files_below(run / "1")
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(3, weights())
        keeper.save(4, weights())
    assert step_folders(run) == [1, 2, 4]
    assert files_below(run / "1") == before


@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_short_or_missing_file_is_damage_or_harmless_and_resume_falls_back(run, monkeypatch, ocdbt):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    stock_save(run, [1, 2], handler=ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt))
    harmful = []
    for name, data in files_below(run / "2").items():
        for damage in (lambda path: path.write_bytes(path.read_bytes()[:10]), lambda path: path.unlink()):
            damage(run / "2" / name)
            try:
                assert_same(ck.load(run, weights(), step=2), weights(2))
            except ck.DamagedCheckpoint:
                harmful.append(run / "2" / name)
            (run / "2" / name).write_bytes(data)
    assert len(harmful) >= 8
    max(harmful, key=lambda path: path.stat().st_size).unlink()
    with ck.Keeper(run) as keeper:
        assert keeper.resume(weights)[1] == 1


@pytest.mark.parametrize(
    ("ocdbt", "pattern", "message"),
    [(False, "a/0", "2/default/a/0: Too many levels"), (True, "d/*", "2/default/d/.*: Too many levels")],
)
def test_an_io_error_is_not_damage_and_a_passing_one_is_retried(run, monkeypatch, ocdbt, pattern, message):
    stock_save(run, [1, 2], handler=ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt))
    (file,) = (run / "2" / "default").glob(pattern)
    data = file.read_bytes()
    file.unlink()
    file.symlink_to(file)  # opening it fails with ELOOP
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(ck.StorageError, match=message):
        ck.load(run / "2")
    monkeypatch.setattr("ckptkeeper.storage.os_errors._PASSING", {errno.ELOOP})
    monkeypatch.setattr("time.sleep", lambda seconds: (file.unlink(), file.write_bytes(data)))
    assert_same(ck.load(run / "2"), weights(2))


def test_metadata_cannot_point_outside_the_step_or_name_unknown_types(run):
    stock_save(run, [1])
    file = run / "1" / "default" / "_METADATA"
    text = json.dumps(json.loads(file.read_text()))
    file.write_text(text.replace('"key": "a"', '"key": "../../x"'))
    with pytest.raises(ck.DamagedCheckpoint, match="outside its folder"):
        ck.load(run)
    file.write_text(text.replace("jax.Array", "Quantized"))
    with pytest.raises(ck.StateMismatch, match="custom type 'Quantized'"):
        ck.load(run)


@pytest.mark.parametrize("ocdbt", [True, False])
def test_a_missing_or_empty_data_file_is_found_without_reading_chunks(tmp_path, ocdbt):
    item = tmp_path / "item"
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt)).save(item, {"w": random_bits((9000,), np.uint8)})
    ForeignCheckpoint(open_store(tmp_path), "item").check_lengths()
    data = max((path for path in item.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    for harm in (lambda: data.write_bytes(b""), data.unlink):
        harm()
        with pytest.raises(ck.DamagedCheckpoint):
            ForeignCheckpoint(open_store(tmp_path), "item").check_lengths()
