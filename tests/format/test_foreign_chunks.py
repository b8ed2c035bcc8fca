"""Stock Orbax's chunks are decoded as streams, or where their layout is unknown by tensorstore."""

import errno
import json
import os
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, assert_same, flip_bit, random_bits, run_python, save_steps, sharding

import ckptkeeper as ck
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.dtypes import is_narrow
from ckptkeeper.format.foreign.arrays import Arrays
from ckptkeeper.run.opening import open_step
from ckptkeeper.storage import open_store
from ckptkeeper.units import MiB

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
VALUES = random_bits((10, 7), np.float32)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("ckptkeeper.format.foreign.streams.PIECE", 48)
    monkeypatch.setattr("ckptkeeper.storage.local.LocalStore.read_size", 48)


def stock_item(folder, state, **handler):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handler)).save(folder, state)
    return folder


def rewritten_item(folder, metadata, values=VALUES, zarr3=False, written=np.s_[...], stores_fill=True):
    """An item whose one array tensorstore wrote in the given layout."""
    stock_item(folder, {"w": np.ones(1)}, use_ocdbt=False, use_zarr3=zarr3)
    tree = json.loads((folder / "_METADATA").read_text())
    (folder / "_METADATA").write_text(json.dumps(tree | {"store_array_data_equal_to_fill_value": stores_fill}))
    spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": f"file://{folder}/w", "metadata": metadata}
    dtype = None if "dtype" in metadata else values.dtype
    array = ts.open(spec, create=True, delete_existing=True, shape=values.shape, dtype=dtype).result()
    array[written] = values[written]
    return folder


def v2(chunk, codec="zstd", **more):
    return {"chunks": chunk, "compressor": codec and {"id": codec}, **more}


def v3(chunk, shard, codec="zstd", **more):
    inner = {"chunk_shape": chunk, "codecs": [BYTES, *[{"name": codec}] * bool(codec)], **more}
    regular = {"name": "regular", "configuration": {"chunk_shape": shard}}
    return {"chunk_grid": regular, "codecs": [{"name": "sharding_indexed", "configuration": inner}]}


def is_streamed(folder):
    checkpoint = open_step(open_store(folder.parent), folder.name)
    return {leaf.name: checkpoint._arrays[item].is_streamed(leaf) for item, leaf in checkpoint.arrays()}


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_every_dtype_that_orbax_writes_is_streamed_exactly(tmp_path, small_pieces, ocdbt, zarr3):
    state = {name: random_bits((9, 40), chunks.dtype_named(name)) for name in DTYPES if not is_narrow(name)}
    state["scalar"] = jnp.float32(1.5)
    state["sharded"] = jax.device_put(random_bits((16, 300), np.float32), sharding((2, 4), "x", "y"))
    item = stock_item(tmp_path / "item", state, use_ocdbt=ocdbt, use_zarr3=zarr3)
    assert is_streamed(item) == dict.fromkeys(state, True)
    assert_same(ck.load(item), state)


@settings(max_examples=40)
@given(
    sides=st.lists(st.tuples(st.integers(1, 13), st.integers(1, 9), st.integers(1, 3)), max_size=3),
    zarr3=st.booleans(),
    codec=st.sampled_from(["zstd", None]),
    split=st.booleans(),
)
def test_any_grid_is_streamed_into_any_shards(tmp_path_factory, small_pieces, small_chunks, sides, zarr3, codec, split):
    shape, chunk = [2 * side[0] for side in sides], [side[1] for side in sides]
    layout = v3(chunk, [step * count for _, step, count in sides], codec) if zarr3 else v2(chunk, codec)
    values = random_bits(shape, np.float32)
    item = rewritten_item(tmp_path_factory.mktemp("grid") / "item", layout, values, zarr3)
    assert is_streamed(item) == {"w": True}
    placed = sharding((2,), *[None] * (len(shape) - 1), "x") if split and shape else None
    assert_same(ck.load(item, shardings=placed), {"w": values})


@given(shape=st.lists(st.integers(1, 40), max_size=3), elements=st.integers(1, 3000))
def test_slabs_follow_one_another_in_memory(shape, elements):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    parts = [grid.view(array, area).reshape(-1) for area in grid.slabs(tuple(shape), elements)]
    assert max(map(len, parts)) <= elements
    assert np.array_equal(np.concatenate(parts), array.reshape(-1))


def test_streams_reach_an_accelerator(tmp_path, small_pieces, small_chunks, accelerator):
    state = {"w": jnp.asarray(random_bits((10, 24), jnp.bfloat16))}
    assert_same(ck.load(stock_item(tmp_path / "item", state), shardings=sharding((2,), None, "x")), state)


@pytest.mark.parametrize(
    "layout",
    [
        v2([4, 4], "gzip"),
        v2([4, 4], order="F"),
        v2([4, 4], dtype=">f4"),
        v2([4, 4], dimension_separator="/"),
        v3([4, 4], [8, 4], "gzip"),
        v3([4, 4], [8, 4], index_location="start"),
        v3([4, 4], [8, 4], codecs=[{"name": "transpose", "configuration": {"order": [1, 0]}}, BYTES]),
        v3([4, 4], [8, 4], codecs=[{"name": "bytes", "configuration": {"endian": "big"}}]),
        v3([4, 4], [8, 4]) | {"chunk_key_encoding": {"name": "v2"}},
    ],
)
def test_other_layouts_are_left_to_tensorstore(tmp_path, layout):
    item = rewritten_item(tmp_path / "item", layout, zarr3="codecs" in layout)
    assert is_streamed(item) == {"w": False}
    assert_same(ck.load(item), {"w": VALUES})


def test_an_ocdbt_tree_of_many_nodes_is_streamed(tmp_path):
    plain = stock_item(tmp_path / "plain", {"a": VALUES, "b": VALUES[:3]}, use_ocdbt=False)
    (item := tmp_path / "item").mkdir()
    (item / "_METADATA").write_text(json.dumps(json.loads((plain / "_METADATA").read_text()) | {"use_ocdbt": True}))
    spec = {"driver": "ocdbt", "base": f"file://{item}/", "config": {"max_decoded_node_bytes": 50}}
    database = ts.KvStore.open(spec).result()
    for file in plain.glob("[ab]/*"):
        database[str(file.relative_to(plain))] = file.read_bytes()
    assert is_streamed(item) == {"a": True, "b": True}
    assert_same(ck.load(item), {"a": VALUES, "b": VALUES[:3]})


def test_an_item_that_was_copied_out_of_our_own_step_is_still_checked(run, tmp_path):
    save_steps(run, [1], lambda _: {"w": VALUES})
    item = shutil.copytree(run / "1" / "default", tmp_path / "params")
    assert_same(ck.load(item), {"w": VALUES})
    flip_bit(item / "w" / "c.0.0")
    with pytest.raises(ck.DamagedCheckpoint):
        ck.load(item)


@pytest.mark.parametrize("layout", [v2([4, 7]), v3([4, 7], [8, 7])])
def test_a_missing_chunk_is_zeros_only_where_orbax_left_those_out(tmp_path, small_pieces, monkeypatch, layout):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    options = {"zarr3": "codecs" in layout, "written": np.s_[:4]}
    expected = np.concatenate([VALUES[:4], np.zeros((6, 7), np.float32)])
    assert_same(ck.load(rewritten_item(tmp_path / "old", layout, stores_fill=False, **options)), {"w": expected})
    with pytest.raises(ck.DamagedCheckpoint):
        ck.load(rewritten_item(tmp_path / "new", layout, **options))


@pytest.mark.parametrize("codec", ["zstd", None])
@pytest.mark.parametrize("zarr3", [False, True])
def test_a_chunk_of_any_wrong_length_is_damage(tmp_path, small_pieces, zarr3, codec):
    item = rewritten_item(tmp_path / "item", v3([10, 7], [10, 7], codec) if zarr3 else v2([10, 7], codec), zarr3=zarr3)
    file = item / "w" / ("c/0/0" if zarr3 else "0.0")
    data = file.read_bytes()
    for wrong in [*(data[:size] for size in (*range(0, len(data), 13), len(data) - 1)), data + b"more bytes", data * 2]:
        file.write_bytes(wrong)
        if zarr3 and wrong == data * 2:  # its index still points at the whole chunk
            assert_same(ck.load(item), {"w": VALUES})
            continue
        with pytest.raises(ck.DamagedCheckpoint, match=str(file)):
            ck.load(item)


def test_a_read_that_fails_or_is_garbled_once_is_repeated(tmp_path, small_pieces, monkeypatch):
    item, pread = rewritten_item(tmp_path / "item", v2([10, 7])), os.pread
    faults = {48: OSError(errno.EIO, "Input/output error"), 144: None}

    def faulty(descriptor, size, start):
        if start not in faults:
            return pread(descriptor, size, start)
        if error := faults.pop(start):
            raise error
        return b""

    monkeypatch.setattr(os, "pread", faulty)
    assert_same(ck.load(item), {"w": VALUES})
    assert not faults


def test_files_that_are_symbolic_links_load(tmp_path):
    """A model hub's cache keeps its files so."""
    item = rewritten_item(tmp_path / "item", v3([10, 7], [10, 7]), zarr3=True)
    for number, file in enumerate([file for file in item.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(tmp_path / f"blob-{number}"))
    assert_same(ck.load(item), {"w": VALUES})


def test_small_chunks_are_read_side_by_side_though_one_exceeds_the_budget(tmp_path, monkeypatch):
    state = {"huge": jnp.zeros(2**25, jnp.int4), "a": np.ones(1), "b": np.ones(1)}
    item, read, both = stock_item(tmp_path / "item", state), Arrays.read_chunk, threading.Barrier(2, timeout=60)

    def meet(arrays, leaf, *rest):
        if leaf.name != "huge":
            both.wait()
        return read(arrays, leaf, *rest)

    monkeypatch.setattr(Arrays, "read_chunk", meet)
    assert ck.load(item, host_budget=0)["b"] == 1


def peak_of_loading(item, budget):
    """The peak above the restored state, and the projection's."""
    code = """
        import sys, jax, ckptkeeper as ck, ckptkeeper.format.foreign.checkpoint
        from ckptkeeper.memory.preflight import Preflight

        def memory(field):
            return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(field))

        project, projections = Preflight.restore, []
        Preflight.restore = lambda *args: projections.append(project(*args)) or projections[-1]
        load, _ = ck.load, jax.numpy.ones(1)
        before = memory("VmRSS")
        size = sum(leaf.nbytes for leaf in load(sys.argv[1], host_budget=int(sys.argv[2])).values())
        print(memory("VmHWM") - before - size, projections[0].peak_bytes - size)
    """
    return map(int, run_python(code, item, budget)[0].split())


@pytest.mark.slow
@pytest.mark.parametrize("zarr3", [False, True])
def test_chunks_many_times_the_budget_load_within_it(tmp_path, zarr3):
    state = {str(size): random_bits((size * MiB,), np.uint8) for size in (200, 70, 41, 30, 9)}
    item = stock_item(tmp_path / "item", state, use_zarr3=zarr3)
    for budget in (0, 40 * MiB):
        peak, projected = peak_of_loading(item, budget)
        assert peak <= min(projected, budget + 64 * MiB)


def test_the_projection_covers_chunks_that_are_decoded_whole(tmp_path):
    values = random_bits((128 * MiB,), np.uint8)
    peak, projected = peak_of_loading(
        rewritten_item(tmp_path / "item", v2([64 * MiB], dimension_separator="/"), values), 0
    )
    assert 64 * MiB < peak <= projected


def test_the_projection_is_not_far_above_the_peak_of_chunks_that_are_decoded_whole(tmp_path):
    state = {str(n): random_bits((n * 2**18,), np.float32) for n in (64, *range(4, 31, 5))}
    item, size = stock_item(tmp_path / "item", state, use_ocdbt=False), sum(one.nbytes for one in state.values())
    for file in item.glob("*/.zarray"):  # with one axis this renames no chunk, but the layout is no longer streamed
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dimension_separator": "/"}))
    assert not any(is_streamed(item).values())
    peak, projected = (figure + size for figure in peak_of_loading(item, 0))
    assert 0.4 * projected < peak <= projected
