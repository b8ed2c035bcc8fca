"""An unchanged script resumes, a changed one can, and no value changes on its way in."""

import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, flip_bit, save_steps, sharding, step_folders

import ckptkeeper as ck
from ckptkeeper.restoring import fitting
from ckptkeeper.storage.local import LocalStore


def save(run, state):
    save_steps(run, [1], lambda _: state)


def resume(run, init, **options):
    with ck.Keeper(run) as keeper:
        return keeper.resume(init, **options)[0]


def warnings_in(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


def forgot_to_call():
    return {"w": np.ones(1)}


@pytest.mark.parametrize("empty", [None, {}, forgot_to_call, {"a": [], "b": None}, ck.Items(params=None, opt={})])
def test_an_empty_state_is_refused_unless_something_is_tracked(run, empty):
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(1, {"w": np.ones(1)})
        with pytest.raises(ck.StateMismatch, match="holds no arrays"):
            keeper.save(2, empty)
        assert keeper.steps() == [1]
        keeper.track(data=np.random.default_rng(0))
        assert keeper.save(2, empty).result().step == 2


def test_names_that_differ_in_case_are_refused_only_where_the_disk_ignores_it(run, monkeypatch):
    state = {"W": np.ones(1), "w": np.zeros(1)}
    with ck.Keeper(run) as keeper:
        keeper.save(1, state).result()
        exists = LocalStore.exists
        monkeypatch.setattr(LocalStore, "exists", lambda store, key: exists(store, key) or exists(store, key.lower()))
        with pytest.raises(ck.StateMismatch, match="'w': would share a folder with 'W'"):
            keeper.save(2, state)
        with pytest.raises(ck.StateMismatch, match="item 'ema': would share a folder with 'EMA'"):
            keeper.save(2, ck.Items(EMA=np.ones(1), ema=np.ones(1)))
    assert_same(ck.load(run), state)


def test_a_files_item_that_writes_beside_its_folder_is_refused(run):
    with ck.Keeper(run) as keeper, pytest.raises(ck.StateMismatch, match=r"'stats\.npy' outside its folder"):
        keeper.save(1, ck.Items(w=np.ones(1), stats=lambda path: np.save(path, np.ones(2)))).result()
    assert step_folders(run) == []


def placeholders():
    return {"w": np.zeros(3), "loss_sum": 0, "seen": jnp.array(0), "by_class": 0.0, "best": jnp.zeros(()), "log": []}


@pytest.mark.parametrize("make_init", [lambda: placeholders, placeholders], ids=["function", "state"])
def test_placeholders_come_back_as_training_left_them(run, make_init):
    state = jax.jit(lambda state: jax.tree.map(lambda x: x + 0.25, state))(placeholders())
    state |= {"by_class": jnp.arange(4.0), "best": 0.1, "log": [{"loss": np.float32(2)}, 0.5]}
    save(run, state)
    resumed = resume(run, make_init())
    assert_same(resumed, state)
    assert jax.tree.map(type, resumed) == jax.tree.map(type, state)


def test_a_saved_integer_stays_one_under_a_traced_float_placeholder(run):
    save(run, {"n": 3, "tokens": np.int64(2**40)})
    resumed = resume(run, lambda: {"n": jnp.zeros((), jnp.bfloat16), "tokens": jnp.int32(0)})
    assert_same(resumed, {"n": 3, "tokens": np.int64(2**40)})


def test_a_changed_dtype_needs_cast(run):
    save(run, {"w": jnp.full(2, 0.5, jnp.float32)})
    with pytest.raises(ck.StateMismatch, match="cast=True"):
        resume(run, {"w": jnp.zeros(2, jnp.bfloat16)})
    assert_same(resume(run, lambda: {"w": jnp.zeros(2, jnp.bfloat16)}, cast=True), {"w": jnp.full(2, 0.5, "bfloat16")})


def test_64_bit_numpy_leaves_resume_with_shardings_and_keep_their_values(run):
    def init():
        return {"ids": np.arange(8), "offsets": np.full(8, 2**40)}

    with ck.Keeper(run) as keeper:
        fresh, _ = keeper.resume(init, shardings=sharding((8,), "x"))
        keeper.save(1, fresh)
        resumed, _ = keeper.resume(init, shardings=sharding((8,), "x"))
    assert_same(resumed, fresh)
    assert resumed["offsets"].tolist() == [2**40] * 8 and resumed["ids"].sharding == sharding((8,), "x")


@pytest.mark.parametrize("losses", [[0.5, float("inf")], [np.float32(0.5)], [jnp.asarray(0.5), 1.0]])
def test_a_json_item_may_grow_and_hold_anything(run, losses):
    save(run, ck.Items(w=np.ones(1), losses=losses))
    for start in ([], [0.0]):
        assert resume(run, ck.Items(w=np.zeros(1), losses=start)).losses == losses
    assert ck.load(run, ck.Items(losses=[])).losses == losses


def test_a_saved_number_never_changes_to_fit_a_jax_target(run):
    @settings(max_examples=15)
    @given(st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.sampled_from([5_000_000_000, 7, 0.5]))
    def check(number):
        shutil.rmtree(run, ignore_errors=True)
        save(run, {"n": number})
        restored = ck.load(run, {"n": jnp.array(type(number)(0))})["n"]
        assert type(number)(restored) == number
        assert isinstance(restored, jax.Array) or number not in (0, 7, 0.5)

    check()


def test_a_cast_that_would_wrap_an_integer_round_is_refused(run):
    save(run, {"small": np.arange(3), "tokens": np.array([1, 5_000_000_000])})
    assert ck.load(run, jnp.zeros(3, jnp.int32), subtree="small", cast=True).tolist() == [0, 1, 2]
    with pytest.raises(ck.StateMismatch, match=r"'tokens' .* holds 5000000000, which does not fit in int32"):
        ck.load(run, {"small": np.zeros(3, int), "tokens": jnp.zeros(2, jnp.int32)}, cast=True)


def grown():
    params = {"w": jnp.zeros(8), "lora": jax.random.uniform(jax.random.key(1), (8,)), "scale": np.full(8, 2, "f4")}
    return ck.Items(params=params, ema={"w": jnp.ones(8)}, stats={"seen": 0, "skipped": 0})


@pytest.mark.parametrize("make_init", [lambda: grown, grown], ids=["function", "state"])
def test_a_partial_resume_gives_new_leaves_their_initial_values_and_keeps_the_data_position(run, make_init, caplog):
    with ck.Keeper(run) as keeper:
        keeper.track(data=(data := np.random.default_rng(0)))
        data.random(5)
        keeper.save(1, ck.Items(params={"w": jnp.arange(8.0), "old": 1}, opt=np.ones(1), stats={"seen": 9}))
    with ck.Keeper(run) as keeper:
        keeper.track(data=(resumed_data := np.random.default_rng(0)))
        with pytest.raises(ck.StateMismatch, match="partial=True"):
            keeper.resume(make_init())
        state, step = keeper.resume(make_init(), partial=True, shardings={"params": sharding((8,), "x")})
    expected = grown()
    expected.params["w"], expected.stats["seen"] = jnp.arange(8.0), 9
    assert_same(state, expected)
    assert step == 1 and resumed_data.random() == data.random()
    assert {leaf.sharding for leaf in state.params.values()} == {sharding((8,), "x")}
    assert all(name in warnings_in(caplog) for name in ("target: 3 (", "'params/lora'", "'params/scale'", "'ema/w'"))
    assert "not used: 2 ('params/old', item 'opt')" in warnings_in(caplog)


def test_a_partial_resume_computes_only_the_new_leaves(run):
    def init():
        too_large_for_any_machine = jnp.ones((2**22, 2**22))
        return {"w": jnp.sin(too_large_for_any_machine @ too_large_for_any_machine)[0, :2], "new": jnp.full(2, 7.0)}

    save(run, {"w": jnp.ones(2)})
    assert_same(resume(run, init, partial=True), {"w": jnp.ones(2), "new": jnp.full(2, 7.0)})
    with pytest.raises(ck.StateMismatch, match=r"'new' is not in the checkpoint.*no value"):
        resume(run, jax.eval_shape(init), partial=True)


def test_a_first_save_that_a_restart_would_refuse_is_made_and_reported_once(run, tmp_path, caplog):
    with ck.Keeper(tmp_path / "fine") as keeper:
        keeper.resume(lambda: {"w": jnp.zeros(2, jnp.bfloat16), "loss_sum": 0})
        keeper.save(1, {"w": jnp.ones(2, jnp.bfloat16), "loss_sum": jnp.ones(())})
    assert not warnings_in(caplog)
    with ck.Keeper(run) as keeper:
        keeper.resume(lambda: {"w": jnp.zeros(2, jnp.bfloat16)})
        for step in (1, 2):
            keeper.save(step, {"w": jnp.ones(2), "ema": jnp.ones(2)})
    assert step_folders(run) == [1, 2]
    assert warnings_in(caplog).count("A restart will not resume") == 1
    assert "'w': is float32 in the checkpoint, but bfloat16" in caplog.text and "'ema': in the check" in caplog.text


def test_short_of_memory_resume_frees_jax_arrays_but_never_writes_into_numpy_arrays(run, monkeypatch):
    save(run, {"host": np.ones(4), "device": jnp.ones(4)})
    target = {"host": np.zeros(4), "device": jnp.zeros(4)}
    monkeypatch.setattr(
        fitting, "device_refusal", lambda *_: None if target["device"].is_deleted() else ck.InsufficientMemory()
    )
    assert_same(resume(run, target), {"host": np.ones(4), "device": jnp.ones(4)})
    assert target["device"].is_deleted() and not target["host"].any()


def test_a_damaged_step_is_found_before_anything_is_overwritten_in_place(run, tmp_path, small_chunks):
    save(run, {"replay": np.ones(400), "w": jnp.ones(2)})
    flip_bit(max(run.glob("1/default/replay/c.*")))
    target = {"replay": np.memmap(tmp_path / "replay", np.float64, "w+", shape=400), "w": jnp.zeros(2)}
    with pytest.raises(ck.DamagedCheckpoint):
        resume(run, target, in_place=True)
    assert not target["replay"].any() and not target["w"].is_deleted()


def test_a_failed_resume_says_that_it_deleted_the_targets_arrays(run):
    save(run, {"w": jnp.ones(2)})
    flip_bit(run / "1/default/w/c.0")
    with pytest.raises(ck.DamagedCheckpoint, match="1 of the target's JAX arrays were deleted"):
        resume(run, {"w": jnp.zeros(2)}, in_place=True)


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_restores_work_under_jax_debug_nans(run, small_chunks, request, on_accelerator):
    state = {"w": jnp.full(500, jnp.nan), "half": jnp.full(500, jnp.inf, jnp.bfloat16), "best": jnp.asarray(jnp.nan)}
    save(run, state)
    if on_accelerator:
        request.getfixturevalue("accelerator")
    for option in ("jax_debug_nans", "jax_debug_infs"):
        jax.config.update(option, True)
        request.addfinalizer(lambda option=option: jax.config.update(option, False))
    assert_same(ck.load(run), state)


def test_each_resume_on_one_keeper_gives_a_new_iterator_the_saved_position(run):
    with ck.Keeper(run) as keeper:
        keeper.track(data=(data := np.random.default_rng(0)))
        data.random(3)
        keeper.save(1, {"w": 1})
        expected, from_scratch = data.random(), np.random.default_rng(0).random()
        for _ in range(3):
            keeper.resume({"w": 0})
            keeper.track(data=(data := np.random.default_rng(0)))
            assert data.random() == expected
            keeper.track(data=(next_epoch := np.random.default_rng(0)))
            assert next_epoch.random() == from_scratch
        keeper.resume({"w": 0})
        next_epoch.random()  # training went on with the object that the resume had set
        keeper.track(data=(data := np.random.default_rng(0)))
        assert data.random() == from_scratch
