"""The v1 stand-ins, with the calls that Keras, Tunix and MaxText make. Each run goes from stock to ours and back."""

import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from flax import nnx
from support import assert_same, flip_bit, sharding, step_folders

import ckptkeeper as ck
import ckptkeeper.orbax
from ckptkeeper.run.layout import RECORD

ocp = getattr(orbax.checkpoint, "v1", None)
if not hasattr(ocp, "save"):
    pytest.skip("this Orbax has no v1 API", allow_module_level=True)
saving, keeping = ocp.training.save_decision_policies, ocp.training.preservation_policies


def there_and_back(run, job):
    for step, is_ours in enumerate((False, True, True, False), 1):
        with ckptkeeper.orbax.install() if is_ours else contextlib.nullcontext():
            job(step)
        assert (run / str(step) / RECORD).exists() == is_ours


def state_at(step):
    return {"w": jax.device_put(jnp.arange(8.0) + step, sharding((2,), "x")), "n": np.arange(3), "step": step}


class Iterator:
    """A stateful checkpointable, like MaxText's wrapper of Grain's iterators."""

    def __init__(self, position=0):
        self.position = position

    async def save(self, directory):
        async def write():
            ((await directory.await_creation()) / "process_0.json").write_text(json.dumps(self.position))

        return write()

    async def load(self, directory):
        async def read():
            self.position = json.loads((directory / "process_0.json").read_text())

        return read()


def test_kerass_calls(run):
    def job(step):
        if step > 1:
            reader = ocp.training.Checkpointer(directory=run)
            assert reader.latest.step == step - 1
            assert set(reader.checkpointables_metadata(step - 1).metadata) == {"pytree", "model_config"}
            assert reader.load_checkpointables(step - 1, {"model_config": None}) == {"model_config": {"config": "{}"}}
            assert_same(ocp.load_checkpointables(reader.latest.path, {"pytree": None})["pytree"], state_at(step - 1))
            assert ocp.pytree_metadata(reader.latest.path, checkpointable_name="pytree").metadata["w"].shape == (8,)
        writer = ocp.training.Checkpointer(
            directory=run, preservation_policy=keeping.LatestN(1), save_decision_policy=saving.FixedIntervalPolicy(1)
        )
        with ocp.Context():
            payload = {"pytree": state_at(step), "model_config": {"config": "{}"}}
            assert writer.save_checkpointables_async(step, payload).result()
        writer.close()
        assert step_folders(run) == [step]

    there_and_back(run, job)


def test_tunixs_calls(run):
    def job(step):
        model, context = nnx.Linear(2, 2, rngs=nnx.Rngs(step)), ocp.Context()
        context.asynchronous.timeout_secs = 1200
        policy = saving.ContinuousCheckpointingPolicy(minimum_interval_secs=180)
        names = ocp.path.step.standard_name_format()
        with ocp.training.Checkpointer(run, context=context, save_decision_policy=policy, step_name_format=names) as it:
            if it.latest:
                assert it.checkpointables_metadata(step - 1).custom_metadata == {"global_step": step - 1}
                partial, part = ocp.Context(context), nnx.state(model, nnx.PathContains("kernel"))
                partial.pytree.loading.partial_load = True
                with pytest.raises((ValueError, KeyError)):
                    it.load_checkpointables(step - 1, {"model_params": part})
                with partial:
                    loaded = it.load_checkpointables(step - 1, {"model_params": part})["model_params"]
                assert_same(loaded, nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(step - 1)), nnx.PathContains("kernel")))
                assert it.save_checkpointables_async(step, {"model_params": nnx.state(model)}) is None
            items = {"model_params": nnx.state(model)}
            assert it.save_checkpointables_async(step, items, force=True, custom_metadata={"global_step": step})

    there_and_back(run, job)


def test_maxtexts_calls(run):
    def job(step):
        with ocp.training.Checkpointer(run, save_decision_policy=saving.FixedIntervalPolicy(1)) as manager:
            assert isinstance(manager, ocp.training.Checkpointer)
            manager.use_async = True
            if step > 1:
                target = state_at(0) | {"w": jax.ShapeDtypeStruct((8,), jnp.float32, sharding=sharding((4,), "x"))}
                loaded = manager.load_checkpointables(step - 1, {"items": target, "iter": Iterator()})
                assert_same(loaded["items"], state_at(step - 1))
                assert loaded["iter"].position == step - 1 and loaded["items"]["w"].sharding == sharding((4,), "x")
            assert manager.save_checkpointables(step, {"items": state_at(step), "iter": Iterator(step)})
            with pytest.raises(FileExistsError):
                manager.save_checkpointables(step, {"items": state_at(step)}, force=True)
            assert [one.step for one in manager.checkpoints] == list(range(1, step + 1))

    there_and_back(run, job)


def test_the_free_functions_go_both_ways(tmp_path):
    context = ocp.Context()
    context.array.saving.storage_options.dtype = np.float16
    with ckptkeeper.orbax.install(host_budget="64MiB"):
        with context:
            ocp.save(tmp_path / "half", {"w": jnp.ones(2)})
        for step in (1, 2):
            ocp.save(tmp_path / "ours", state_at(step), checkpointable_name="items", overwrite=True)
        with pytest.raises(ValueError, match="already"):
            ocp.save(tmp_path / "ours", state_at(3))
        with pytest.raises(ocp.errors.InvalidLayoutError):
            ocp.load(tmp_path / "missing")
        for target in (ocp.metadata(tmp_path / "ours"), {"w": jax.ShapeDtypeStruct, "n": np.ndarray, "step": int}):
            assert_same(ocp.load(tmp_path / "ours", target), state_at(2))
    assert (tmp_path / "ours" / RECORD).exists()
    assert_same(ocp.load(tmp_path / "ours", state_at(0)), state_at(2))
    assert ocp.load(tmp_path / "half")["w"].dtype == np.float16


def test_a_bare_array_is_saved_by_orbaxs_handler_even_after_a_stock_save_has_failed(tmp_path):
    with pytest.raises(ValueError):
        ocp.save(tmp_path / "empty", {})
    with ckptkeeper.orbax.install():
        ocp.save(tmp_path / "bare", jnp.arange(3))
        assert_same(ocp.load(tmp_path / "bare"), jnp.arange(3))


def test_a_step_is_overwritten_only_once_its_replacement_is_durable(run):
    with ckptkeeper.orbax.install(), ocp.training.Checkpointer(run) as checkpointer:
        for value in (1, 2):
            assert checkpointer.save(1, state_at(value), overwrite=True)
        assert_same(checkpointer.load(), state_at(2))
        assert not list(run.glob(".ckptkeeper/aside/*"))
        with pytest.raises(ck.StateMismatch):
            checkpointer.save(1, {"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}}, overwrite=True)
        assert_same(checkpointer.load(), state_at(2))
        checkpointer.keeper.pin(1)
        with pytest.raises(ck.CheckpointError, match="pinned"):
            checkpointer.save(1, state_at(3), overwrite=True)
    assert_same(ck.load(run, subtree="state"), state_at(2))
    assert not list(run.glob(".ckptkeeper/aside/*"))


def test_loading_the_latest_falls_back_from_a_damaged_step(run):
    with ckptkeeper.orbax.install():
        with ocp.training.Checkpointer(run) as checkpointer:
            assert all(checkpointer.save(step, state_at(step)) for step in (10, 20))
        flip_bit(run / "20" / "state" / "_METADATA", 99)
        assert_same(ocp.training.Checkpointer(run).load(), state_at(10))


def test_a_keeper_that_continues_a_v1_run_keeps_its_item_name(run):
    with ocp.training.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
    for step in (2, 3):
        with ck.Keeper(run) as keeper:
            assert keeper.resume(state_at(0))[1] == step - 1
            keeper.save(step, state_at(step))
    assert_same(ocp.training.Checkpointer(run).load(), state_at(3))
