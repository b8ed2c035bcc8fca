"""The stand-in for Orbax's manager, called as real programs call it."""

import dataclasses
import inspect
import json
import signal
import threading
import time

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from orbax.checkpoint.checkpoint_manager import CheckpointManagerOptions as Options
from orbax.checkpoint.checkpoint_manager import StepAlreadyExistsError
from support import assert_same, files_below, flip_bit, sharding, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.orbax import CheckpointManager
from ckptkeeper.storage.local import LocalStore

A = ocp.args
HAS_PARTIAL_RESTORE = "partial_restore" in inspect.signature(A.PyTreeRestore).parameters

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


class AssetsHandler(ocp.CheckpointHandler):
    def save(self, directory, args):
        args.write(directory)

    def restore(self, directory, args=None):
        return sorted(path.name for path in directory.iterdir() if path.suffix == ".json")


@A.register_with_handler(AssetsHandler, for_save=True)
@dataclasses.dataclass
class AssetsSave(A.CheckpointArgs):
    write: object


@A.register_with_handler(AssetsHandler, for_restore=True)
class AssetsRestore(A.CheckpointArgs):
    pass


def save(manager, *steps, **keywords):
    return [manager.save(step, args=A.StandardSave(state_at(step)), **keywords) for step in steps]


def test_has_every_public_method_of_orbax_with_its_parameters():
    for name, method in inspect.getmembers(ocp.CheckpointManager, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            theirs = list(inspect.signature(method).parameters)
            assert list(inspect.signature(getattr(CheckpointManager, name)).parameters)[: len(theirs)] == theirs


def test_an_openpi_run_switches_to_us_and_back(run):
    def open_run(kind):
        handlers = {"assets": AssetsHandler(), "train_state": ocp.PyTreeCheckpointHandler()}
        options = Options(max_to_keep=1, keep_period=4, create=False, async_options=ocp.AsyncOptions(timeout_secs=7200))
        return kind(run, item_handlers=handlers | {"params": ocp.PyTreeCheckpointHandler()}, options=options)

    def init():
        graph, params = nnx.split(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
        return {"train_state": {"step": jnp.int32(0), "graph": graph, "ema": None}, "params": {"params": params}}

    placed = sharding((8,))
    train = jax.jit(lambda s: jax.tree.map(lambda x: x + 1, s), in_shardings=placed, out_shardings=placed)
    run.mkdir()
    expected = jax.device_put(init(), placed)
    for kind, steps in ((ocp.CheckpointManager, (4, 5)), (CheckpointManager, (6, 7)), (ocp.CheckpointManager, (9,))):
        manager = open_run(kind)
        state = dict(manager.restore(None, items=jax.eval_shape(init))) if manager.all_steps() else expected
        assert_same(state, expected)
        for step in steps:
            state = expected = train(state)
            assert manager.save(step, state | {"assets": lambda folder: None})
        manager.wait_until_finished()
        assert manager.all_steps() == step_folders(run) == [4, steps[-1]]
        with ocp.PyTreeCheckpointer() as serving:
            assert len(jax.tree.leaves(serving.restore(run / str(steps[-1]) / "params"))) == 2


def test_maxtext_saves_and_restores_arrays_beside_a_grain_iterator(run):
    def batches():
        return iter(grain.MapDataset.range(100).to_iter_dataset(grain.ReadOptions(0, 0)))

    class Logger(list):
        log_entry = list.append

    state, iterator, logger = {"w": jnp.arange(16.0), "opt": {"m": jnp.ones(2)}}, batches(), Logger()
    policy = ocp.checkpoint_managers.FixedIntervalPolicy(2)
    with CheckpointManager(
        run, item_names=("items", "iter"), options=Options(save_decision_policy=policy), logger=logger
    ) as manager:
        for step in range(4):
            next(iterator)
            args = A.Composite(
                items=A.PyTreeSave(state, jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2**30), state), 2**30),
                iter=grain.checkpoint.CheckpointSave(iterator),
            )
            assert manager.should_save(step) == manager.save(step, args=args, custom_metadata={"at": step})
            assert not manager.reached_preemption(step)
        assert (manager.all_steps(), manager.latest_step(), str(manager.directory)) == ([0, 2], 2, str(run))
    assert [(entry["event_type"], entry["step"]) for entry in logger] == [("save", 0), ("save", 2)]

    target = {"w": jax.ShapeDtypeStruct((16,), jnp.bfloat16, sharding=sharding((8,), "x"))}
    partial = {"partial_restore": True} if HAS_PARTIAL_RESTORE else {"transforms": {}}
    items = A.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target), **partial)
    for kind in (CheckpointManager, ocp.CheckpointManager):
        with kind(run) as manager:
            restored = manager.restore(
                2, args=A.Composite(items=items, iter=grain.checkpoint.CheckpointRestore(batches()))
            )
            assert manager.metadata(2).custom_metadata == {"at": 2}
        assert next(restored.iter) == 3
        assert_same(restored["items"], {"w": jnp.arange(16, dtype=jnp.bfloat16)})
        assert restored["items"]["w"].sharding == sharding((8,), "x")


def mixed_state():
    return {
        "w": jax.device_put(jnp.arange(16.0), sharding((8,), "x")),
        "host": np.arange(3, dtype=np.int16),
        "nested": {0: (1, 0.5), 1: None},
        "count": jnp.int32(4),
    }


def restore_arguments():
    state = mixed_state()
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray, dtype=np.float16), state)
    padded = state | {"w": jax.ShapeDtypeStruct((24,), jnp.float32, sharding=sharding((8,), "x"))}
    moved = state | {"w": jax.ShapeDtypeStruct((16,), jnp.bfloat16, sharding=sharding((2,), "x")), "count": 0}
    renamed = {"v": ocp.Transform(original_key="host")}
    return [
        A.StandardRestore(),
        A.StandardRestore(state),
        A.StandardRestore(moved),
        A.StandardRestore(padded, strict=False),
        A.PyTreeRestore(),
        A.PyTreeRestore(jax.tree.map(lambda _: 0, state)),
        A.PyTreeRestore(state, as_numpy),
        A.PyTreeRestore(state | {"host": ...}, as_numpy),
        A.PyTreeRestore({"v": 0}, {"v": ocp.RestoreArgs()}, transforms=renamed),
    ]


@pytest.mark.parametrize("writer", [CheckpointManager, ocp.CheckpointManager])
def test_restores_give_the_same_values_types_and_shardings_as_orbax(run, writer):
    def described(tree):
        kinds = jax.tree.map(lambda x: (type(x), getattr(x, "dtype", None), np.asarray(x).tolist()), tree)
        return kinds, getattr(tree.get("w"), "sharding", None)

    with writer(run) as manager:
        manager.save(1, args=A.PyTreeSave(mixed_state()))
    for args in restore_arguments():
        ours, theirs = (kind(run).restore(1, args=args) for kind in (CheckpointManager, ocp.CheckpointManager))
        assert described(ours) == described(theirs), args


def test_typed_keys_come_back_as_keys(run):
    state = {"key": jax.random.key(1)}
    with CheckpointManager(run) as manager:
        manager.save(0, args=A.StandardSave(state))
        for target in (None, state, jax.eval_shape(lambda: state)):
            assert_same(manager.restore(0, args=A.StandardRestore(target)), state)


def test_other_items_go_through_their_handlers_and_are_checked(run):
    config, key = {"rate": [1]}, jax.random.key(5)
    with CheckpointManager(run, metadata={"name": "pi0"}) as manager:
        args = A.Composite(
            state=A.StandardSave({"w": jnp.ones(2)}, {"w": ocp.SaveArgs(dtype=jnp.bfloat16)}, {"note": 1}),
            config=A.JsonSave(config),
            key=A.JaxRandomKeySave(key),
            assets=AssetsSave(lambda folder: (folder / "norm.json").write_text("[1]")),
        )
        manager.save(1, args=args)
        config["rate"].append(2)
    for kind in (CheckpointManager, ocp.CheckpointManager):
        manager = kind(run)
        restored = manager.restore(1)
        assert (restored.config, restored.assets) == ({"rate": [1]}, ["norm.json"])
        assert_same([restored.state, restored.key], [{"w": jnp.ones(2, jnp.bfloat16)}, key])
        assert manager.metadata().custom_metadata == {"name": "pi0"}
        described = manager.item_metadata(1).state
        assert (described["w"].shape, described.custom_metadata) == ((2,), {"note": 1})
    assert ck.load(run).config == {"rate": [1]}
    flip_bit(run / "1" / "assets" / "norm.json")
    with pytest.raises(ck.DamagedCheckpoint, match=r"norm\.json"):
        CheckpointManager(run).restore(1)


def test_the_oldest_calling_style_works(run):
    class Text(ocp.CheckpointHandler):
        def save(self, directory, item, end=""):
            (directory / "text").write_text(item + end)

        def restore(self, directory, item=None):
            return (directory / "text").read_text()

    manager = CheckpointManager(run, {"state": ocp.PyTreeCheckpointer(), "note": ocp.Checkpointer(Text())})
    manager.save(1, {"state": state_at(1), "note": "a"}, {"note": {"end": "!"}})
    assert step_folders(run) == [1]
    assert_same(dict(manager.restore(1)), {"state": state_at(1), "note": "a!"})


def test_raises_what_orbax_raises(run):
    with CheckpointManager(run) as manager:
        with pytest.raises(FileNotFoundError, match="No steps found"):
            manager.restore(None)
        manager.save(5, args=A.Composite(state=A.StandardSave(state_at(5))))
        again = A.Composite(state=A.StandardSave(state_at(6)))
        assert manager.save(5, args=again) is manager.save(4, args=again) is False
        for error, message, call in [
            (StepAlreadyExistsError, "step 5 already exists", lambda: manager.save(5, args=again, force=True)),
            (ck.StepExists, "force=True.*rewind", lambda: manager.save(4, args=again, force=True)),
            (FileNotFoundError, "no step 4", lambda: manager.restore(4)),
            (FileNotFoundError, "non-existent step", lambda: manager.delete(4)),
            (KeyError, "other", lambda: manager.restore(5, args=A.Composite(other=A.JsonRestore()))),
            (ValueError, "Composite", lambda: manager.restore(5, args=A.StandardRestore())),
            (ValueError, "does not match", lambda: manager.save(6, args=A.Composite(state=A.JsonSave({})))),
            (
                ValueError,
                "'state/x': in the target",
                lambda: manager.restore(5, args=A.Composite(state=A.StandardRestore({"x": 1}))),
            ),
        ]:
            with pytest.raises(error, match=message):
                call()
        manager.keeper.rewind(0)
        assert manager.save(4, args=again)


def test_a_damaged_step_raises_and_says_how_to_go_on(run):
    with CheckpointManager(run) as manager:
        save(manager, 1, 2)
    flip_bit(next(run.glob("2/default/w/c*")))
    with CheckpointManager(run) as manager:
        with pytest.raises(ck.DamagedCheckpoint, match=r"manager\.keeper\.rewind\(1\)"):
            manager.restore(2)
        manager.keeper.rewind(1)
        assert_same(manager.restore(None), state_at(1))


def test_a_failed_background_save_is_raised_and_is_no_step(run, monkeypatch):
    def fail(*_):
        raise ck.StorageError("The disk is gone.")

    with CheckpointManager(run, options=Options(max_to_keep=1)) as manager:
        save(manager, 1)
        manager.wait_until_finished()
        with monkeypatch.context() as patch, pytest.raises(ck.StorageError, match="is gone"):
            patch.setattr("ckptkeeper.saving.pipeline.write", fail)
            save(manager, 2)
            manager.wait_until_finished()
        assert manager.all_steps() == [1]
        assert save(manager, 2) == [True]


def test_check_for_errors_raises_a_failed_save_once_and_never_waits(run, monkeypatch):
    released = threading.Event()

    def fail(store, keys):
        released.wait(60)
        raise ck.StorageError("The disk is gone.")

    with CheckpointManager(run) as manager:
        save(manager, 1)
        manager.wait_until_finished()
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "sync", fail)
            save(manager, 2)
            manager.check_for_errors()
            assert manager.latest_step() == 2
            released.set()
            while manager.is_saving_in_progress():
                time.sleep(0.01)
        with pytest.raises(ck.StorageError, match="is gone"):
            manager.check_for_errors()
        manager.check_for_errors()
        assert manager.latest_step() == 1


def test_a_save_does_not_read_the_steps_that_are_kept(run, monkeypatch):
    with CheckpointManager(run) as manager:
        save(manager, 1, 2, 3)
        manager.wait_until_finished()
        reads, read = [], LocalStore.read
        monkeypatch.setattr(LocalStore, "read", lambda store, key, *rest: reads.append(key) or read(store, key, *rest))
        save(manager, 4)
        manager.wait_until_finished()
        assert manager.latest_step() == 4
        assert [key for key in reads if key[0] in "123"] == []
        assert manager.all_steps() == [1, 2, 3, 4]


def test_a_rewind_through_a_keeper_that_was_asked_for_earlier_is_seen(run):
    with CheckpointManager(run) as manager:
        keeper = manager.keeper
        save(manager, 1, 2, 3)
        manager.wait_until_finished()
        keeper.rewind(1)
        assert manager.latest_step() == 1
        assert save(manager, 2) == [True]


def test_managers_in_one_process_take_turns_in_a_folder(run):
    first = CheckpointManager(run)
    save(first, 1)
    first.wait_until_finished()
    second = CheckpointManager(run)
    assert second.all_steps() == [1]
    save(second, 2)
    first.reload()
    save(first, 3)
    first.close()
    assert step_folders(run) == [1, 2, 3]


def test_an_evaluator_neither_locks_nor_changes_a_live_run(run):
    with CheckpointManager(run, options=Options(max_to_keep=1)) as trainer:
        save(trainer, 1)
        trainer.wait_until_finished()
        manifest = (run / "ckptkeeper.json").read_bytes()
        evaluators = [CheckpointManager(run, options=options) for options in (None, Options(read_only=True))]
        keeper = trainer.keeper
        assert (run / "ckptkeeper.json").read_bytes() == manifest
        save(trainer, 2)
        trainer.wait_until_finished()
        for evaluator in evaluators:
            assert evaluator.all_steps() == [1]
            assert_same(evaluator.restore(None), state_at(2))
            evaluator.close()
        assert save(evaluators[1], 3, force=True) == [False]
        evaluators[1].delete(2)
        assert not keeper.closed and step_folders(run) == [2]


def test_reading_a_stock_run_leaves_it_untouched(run):
    with ocp.CheckpointManager(run) as manager:
        save(manager, 1, 2)
    before = files_below(run)
    with CheckpointManager(run, options=Options(max_to_keep=1)) as manager:
        assert_same(manager.restore(1), state_at(1))
    assert files_below(run) == before


def test_settings_come_from_keywords_and_the_environment(run, monkeypatch):
    monkeypatch.setenv("CKPTKEEPER_HOST_BUDGET", "0")
    monkeypatch.setenv("CKPTKEEPER_KEEP_LAST", "2")
    reports, finalized = [], []
    callback = ocp.AsyncOptions(post_finalization_callback=lambda: finalized.append(step_folders(run)[-1]))
    options = Options(max_to_keep=1, keep_period=10, save_interval_steps=10, async_options=callback)
    with CheckpointManager(run, options=options, on_save=reports.append, save_every=4) as manager:
        save(manager, *range(10, 22))
    assert finalized == [report.step for report in reports] == [10, 12, 16, 20]
    assert step_folders(run) == [10, 16, 20]
    assert json.loads((run / "ckptkeeper.json").read_text())["policy"] == {"last": 2, "multiples_of": 10}
    with pytest.raises(ValueError, match="Did you mean 'host_budget'"):
        CheckpointManager(run, host_bugdet=0)


def test_a_signal_after_a_declined_save_waits_for_the_next_step(run):
    with CheckpointManager(run, options=Options(save_interval_steps=100)) as manager:
        save(manager, 0)
        assert not manager.reached_preemption(0)
        assert save(manager, 1) == [False]
        signal.raise_signal(signal.SIGUSR1)
        assert not manager.reached_preemption(1)
        assert save(manager, 2) == [True]
        assert manager.reached_preemption(2)
    assert step_folders(run) == [0, 2]


def test_signals_are_left_alone_by_a_program_that_calls_only_to_save(run, caplog):
    before = signal.getsignal(signal.SIGTERM)
    with CheckpointManager(run, save_every="1h") as manager:
        save(manager, 0, 100, 200)
        assert signal.getsignal(signal.SIGTERM) == before
    assert caplog.text.count("call save at every step") == 1
