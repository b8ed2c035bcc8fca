"""Targets, shardings and the options of a restore."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, files_below, random_bits, save_steps, sharding, state_at

import ckptkeeper as ck
from ckptkeeper.arrays import devices
from ckptkeeper.format.reading import OwnCheckpoint
from ckptkeeper.restoring import blocks

donating_step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)


def save(run, state, **settings):
    save_steps(run, [1], lambda _: state, **settings)


@pytest.mark.parametrize(
    "target", [sharding((2,), None, "x"), sharding((1,)), sharding((4, 2), "y", "x"), sharding((8,))]
)
def test_saved_on_eight_devices_restores_on_any(run, small_chunks, target):
    values = random_bits((24, 20), jnp.bfloat16)
    save(run, {"w": jax.device_put(values, sharding((8,), "x"))})
    for restored in (
        ck.load(run, shardings=target),
        ck.load(run, {"w": jax.ShapeDtypeStruct((24, 20), jnp.bfloat16, sharding=target)}),
    ):
        assert_same(restored, {"w": values})
        assert restored["w"].sharding == target
    for restored in (ck.load(run, numpy=True), ck.load(run, {"w": np.empty_like(values)})):
        assert type(restored["w"]) is np.ndarray
        assert_same(restored, {"w": values})


def test_shards_of_prime_length_make_neither_tiny_nor_huge_chunks(run, small_chunks):
    values = random_bits((8 * 1009,), np.float32)
    save(run, {"w": jax.device_put(values, sharding((8,), "x"))})
    assert all(128 < path.stat().st_size <= 260 for path in run.glob("1/default/w/c*"))
    assert len(list(run.glob("1/default/w/c*"))) > 100
    assert_same(ck.load(run), {"w": values})


def test_replicas_are_written_once(run):
    with ck.Keeper(run, compression="none") as keeper:
        keeper.save(1, {"w": jax.device_put(np.ones(2**19, np.float32), sharding((8,)))})
    assert sum(path.stat().st_size for path in run.glob("1/default/w/c*")) == 2**21 + 4


def test_missing_devices_mean_the_default_device_and_a_warning(run, monkeypatch, caplog):
    save(run, {"w": jax.device_put(np.arange(8), sharding((8,), "x"))})
    two = jax.devices("cpu")[:2]
    monkeypatch.setattr(jax, "devices", lambda: two)
    restored = ck.load(run)["w"]
    assert restored.tolist() == list(range(8))
    assert not restored.committed
    assert "saved on other devices" in caplog.text


def test_a_state_too_large_for_its_device_shows_how_to_pass_shardings(run, accelerator):
    save(run, {"w": jnp.ones(1000)})
    accelerator["bytes_in_use"] = accelerator["bytes_limit"] - 100
    with pytest.raises(ck.InsufficientMemory, match=r"needs 3\.9 KiB .* shardings="):
        ck.load(run)


def test_a_mismatch_lists_every_difference(run):
    save(run, {"ints": jnp.ones(2, jnp.int32), "short": jnp.ones(2), "extra": jnp.ones(1), "name": "a"})
    with pytest.raises(ck.StateMismatch) as caught:
        ck.load(run, {"ints": jnp.ones(2), "short": jnp.ones(3), "new": jnp.ones(1), "name": jnp.ones(1)})
    for line in (
        "'ints': is int32 in the checkpoint, but float32 in the target",
        "'short': has the shape (2,) in the checkpoint, but (3,) in the target",
        "'extra': in the checkpoint, but not in the target",
        "'new': in the target, but not in the checkpoint",
        "'name': is text on one side",
    ):
        assert line in str(caught.value)


def test_base_weights_load_as_a_cast_subtree_beside_fresh_adapters(run, small_chunks):
    weights = np.linspace(0, 1, 400, dtype=np.float32).reshape(20, 20)
    save(run, ck.Items(params={"llm": {"w": weights, "ids": np.arange(3)}, "head": np.ones(2)}, opt={"m": np.ones(2)}))
    target = {"w": jnp.zeros((20, 20), jnp.bfloat16), "lora": jnp.full(3, 7.0)}
    restored = ck.load(run, target, subtree="params/llm", partial=True, cast=True)
    assert_same(restored, {"w": weights.astype(jnp.bfloat16), "lora": target["lora"]})
    assert_same(
        ck.load(run, subtree="params/llm", dtype=jnp.bfloat16), {"w": weights.astype(jnp.bfloat16), "ids": np.arange(3)}
    )
    assert_same(ck.load(run / "1" / "params", subtree="head"), np.ones(2))
    with pytest.raises(ck.NoCheckpoint, match=r"no subtree 'lm'.*\['head', 'llm'\]"):
        ck.load(run, subtree="params/lm")


def test_a_partial_restore_that_matches_nothing_is_an_error(run):
    save(run, {"params": {"w": np.ones(1)}})
    with pytest.raises(ck.StateMismatch, match="none of the target's leaves"):
        ck.load(run, {"w": np.zeros(1)}, partial=True)


def test_shardings_may_be_a_prefix_and_a_misspelt_one_is_an_error(run):
    save(run, {"params": {"a": jnp.ones(8), "b": jnp.ones(16)}, "count": jnp.ones(())})
    restored = ck.load(run, shardings={"params": sharding((8,), "x")})
    assert {leaf.sharding for leaf in restored["params"].values()} == {sharding((8,), "x")}
    with pytest.raises(ck.StateMismatch, match="shardings has 'parms'"):
        ck.load(run, shardings={"parms": sharding((8,), "x")})
    with pytest.raises(ck.StateMismatch, match=r"'count': has the shape \(\)"):
        ck.load(run, shardings=sharding((8,), "x"))


def test_fresh_and_resumed_states_are_placed_alike(run):
    def init():
        return {"w": jnp.ones(8)}

    with ck.Keeper(run) as keeper:
        fresh, _ = keeper.resume(init, shardings=sharding((8,), "x"))
        keeper.save(1, fresh)
        assert fresh["w"].sharding == keeper.resume(init, shardings=sharding((8,), "x"))[0]["w"].sharding
        assert keeper.resume(jax.jit(init, out_shardings=sharding((2,), "x")))[0]["w"].sharding == sharding((2,), "x")


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX has no global mesh")
def test_works_inside_an_explicit_mesh(run, small_chunks):
    with jax.set_mesh(jax.make_mesh((8,), ("x",), devices=jax.devices("cpu"))), ck.Keeper(run) as keeper:
        state = {"w": jax.device_put(np.arange(800.0), jax.P("x")), "key": jax.random.key(0), "rate": jnp.asarray(0.1)}
        keeper.save(1, state)
        restored = keeper.restore()
        assert restored["w"].sharding == state["w"].sharding
    assert_same(restored, state)


def test_works_under_a_transfer_guard(run):
    state = {"w": jnp.ones(4), "rate": jnp.asarray(0.1)}
    before = jax.config.jax_transfer_guard
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        save(run, state)
        restored = ck.load(run)
    finally:
        jax.config.update("jax_transfer_guard", before)
    assert_same(restored, state)


def test_64_bit_arrays_are_never_narrowed_in_silence(run, small_chunks):
    with devices.enable_x64(True):
        state = {"large": jnp.full(100, 0.1, jnp.float64), "small": jnp.full(2, 2**40, jnp.int64)}
        save(run, state)
        assert_same(ck.load(run), state)
    with pytest.raises(ck.StateMismatch, match="jax_enable_x64"):
        ck.load(run)


@pytest.mark.parametrize("can_fill", [True, False])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_restored_arrays_are_exact_and_really_donated(run, monkeypatch, dtype, can_fill):
    monkeypatch.setattr(blocks, "_can_fill_in_place", lambda device: can_fill)
    values = {"small": random_bits((100,), dtype), "large": random_bits((3, 2**20), dtype)}
    save(run, jax.device_put(values))
    assert_same(ck.load(run), values)
    restored = ck.load(run)
    addresses = {leaf.unsafe_buffer_pointer() for leaf in restored.values()}
    assert {leaf.unsafe_buffer_pointer() for leaf in donating_step(restored).values()} == addresses


def test_the_self_test_accepts_this_jax():
    assert blocks._can_fill_in_place(jax.devices("cpu")[0])


def test_resume_only_traces_init_when_there_is_a_checkpoint(run):
    seen = []

    def init():
        seen.append(jnp.zeros(3) + 1)
        return {"w": seen[-1]}

    with ck.Keeper(run) as keeper:
        state, step = keeper.resume(init)
        keeper.save(5, state)
        assert (step, keeper.resume(init)[1]) == (0, 5)
    assert [isinstance(value, jax.core.Tracer) for value in seen] == [False, True]


def test_resume_lets_go_of_a_state_made_only_for_it(run, monkeypatch):
    save(run, {"w": jnp.ones(3)})
    references, alive = [], []

    def init():
        state = {"w": jnp.zeros(3)}
        references.append(weakref.ref(state["w"]))
        return state

    read = OwnCheckpoint.read_chunk
    monkeypatch.setattr(OwnCheckpoint, "read_chunk", lambda *args: alive.append(references[0]()) or read(*args))
    gc.disable()
    try:
        with ck.Keeper(run) as keeper:
            keeper.resume(init())
    finally:
        gc.enable()
    assert alive == [None]


def test_the_target_is_left_alone_unless_in_place(run):
    save(run, {"host": np.ones(5), "device": jnp.ones(5)})
    target = {"host": np.zeros(10)[::2], "device": jnp.zeros(5)}
    ck.load(run, target)
    assert not target["host"].any() and not target["device"].any()
    restored = ck.load(run, target, in_place=True)
    assert restored["host"] is target["host"] and target["host"].all()
    assert target["device"].is_deleted() and restored["device"].all()


def test_resume_needs_every_tree_item(run):
    save(run, ck.Items(params={"w": np.ones(1)}, optimizer={"m": np.ones(1)}))
    with ck.Keeper(run) as keeper, pytest.raises(ck.StateMismatch, match="item 'optimizer': in the checkpoint"):
        keeper.resume(ck.Items(params={"w": np.ones(1)}))


def test_load_takes_a_run_a_step_or_an_item_and_leaves_no_trace(run):
    save_steps(run, [1, 2])
    before = files_below(run)
    assert_same(ck.load(run), state_at(2))
    for restored in (ck.load(run, step=1), ck.load(run / "1"), ck.load(str(run / "1" / "default") + "/")):
        assert_same(restored, state_at(1))
    assert files_below(run) == before


def test_what_is_not_there_is_no_checkpoint(run, tmp_path):
    save_steps(run, [1, 2])
    for path in (tmp_path / "typo", tmp_path, run / "3", run / "1" / "params", run / "ckptkeeper.json"):
        with pytest.raises(ck.NoCheckpoint):
            ck.load(path, state_at(0))
    with pytest.raises(ck.NoCheckpoint, match=r"no step 7\. Its steps are 1, 2"):
        ck.load(run, step=7)
    with pytest.raises(ck.NoCheckpoint, match="no Best rule"):
        ck.load(run, step="best")
    assert not (tmp_path / "typo").exists()


def test_in_place_never_puts_two_leaves_into_one_array(run):
    state = {"mu": np.ones(4), "nu": np.full(4, 2.0), "even": np.full(4, 3.0), "odd": np.full(4, 4.0)}
    save(run, state)
    zeros, buffer = np.zeros(4), np.zeros(8)
    target = {"mu": zeros, "nu": zeros, "even": buffer[::2], "odd": buffer[1::2]}
    assert_same(ck.load(run, target, in_place=True), state)
    assert buffer.tolist() == [3, 4] * 4


def test_an_init_that_cannot_be_traced_still_resumes(run, caplog):
    def init():
        return {"w": jnp.zeros(int(jnp.ones(3).sum()))}

    with ck.Keeper(run) as keeper:
        keeper.save(1, {"w": keeper.resume(init)[0]["w"] + 1})
        assert keeper.resume(init)[0]["w"].tolist() == [1, 1, 1]
    assert "cannot be traced" in caplog.text


def test_a_json_item_is_no_match_for_arrays(run):
    save(run, ck.Items(params={"w": [1.0, 2.0]}))
    with pytest.raises(ck.StateMismatch, match="JSON in the checkpoint, but arrays"):
        ck.load(run, ck.Items(params={"w": np.zeros(2)}))
