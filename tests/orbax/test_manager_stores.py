"""The stand-in for Orbax's manager in buckets, and in a job of several processes."""

import json
import signal
import socket

import host_job
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_manager import CheckpointManagerOptions as Options
from support import assert_same, files_below, finish, start_python, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.orbax import CheckpointManager
from ckptkeeper.storage import MARKER, open_store

A = ocp.args


def items(step):
    return A.Composite(
        state=A.StandardSave(state_at(step)), seed=A.NumpyRandomKeySave(np.random.RandomState(step).get_state())
    )


def test_a_stock_run_in_a_bucket_goes_on(bucket, tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=items(1))
    store, files = open_store(bucket), files_below(tmp_path / "1") | {MARKER: b""}
    for name, data in files.items():
        store.write(f"1/{name}", data)
    store.write("0/_CHECKPOINT_METADATA", files["_CHECKPOINT_METADATA"])  # uploaded from a disk, without a marker
    store.write("2/_CHECKPOINT_METADATA", json.dumps({"commit_timestamp_nsecs": None}).encode())  # cut off

    with CheckpointManager(bucket, options=Options(max_to_keep=1), metadata={"name": "pi0"}) as manager:
        for step in (1, 2):
            assert manager.all_steps() == [step]
            restored = manager.restore(None)
            assert_same(restored.state, state_at(step))
            assert_same(restored.seed, np.random.RandomState(step).get_state())
            assert manager.item_metadata(step).state["w"].shape == (3, 4)
            assert manager.save(2, args=items(2)) == (step == 1)
        assert manager.metadata().custom_metadata == {"name": "pi0"}
    assert sorted(entry.name for entry in store.entries("") if entry.name.isdigit()) == ["0", "2"]


def job(run):
    """What each of two processes does."""
    import grain

    def batches():
        return iter(grain.MapDataset.range(100)[jax.process_index() :: 2].to_iter_dataset(grain.ReadOptions(0, 0)))

    def args(step):
        state = host_job.state_at(step)
        return A.Composite(
            state=A.PyTreeSave({name: state[name] for name in host_job.SHAPES}),
            half=A.ArraySave(state["half"]),
            data=grain.checkpoint.CheckpointSave(data),
        )

    data = batches()
    with ocp.CheckpointManager(run) as manager:
        manager.save(0, args=args(0))
    options = Options(max_to_keep=1, save_interval_steps=10**9, best_fn=float, keep_checkpoints_without_metrics=False)
    with CheckpointManager(run, options=options, host_timeout=60) as manager:
        target = {name: host_job.abstract()[name] for name in host_job.SHAPES}
        state = A.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))
        host_job.check(
            manager.restore(None, args=A.Composite(state=state)).state | {"step": 0, "key": jax.random.key(0)}, 0
        )
        next(data)
        for step in range(1, 10**6):
            jax.experimental.multihost_utils.sync_global_devices("train")
            if step == 2 and jax.process_index() == 1:
                signal.raise_signal(signal.SIGUSR1)
            if manager.should_save(step) or manager.reached_preemption(step):
                manager.save(step, args=args(step), metrics=1.0)
                break
        half = A.ArrayRestore(restore_args=ocp.ArrayRestoreArgs(sharding=host_job.placement("half")))
        restored = manager.restore(
            None, args=A.Composite(state=state, half=half, data=grain.checkpoint.CheckpointRestore(batches()))
        )
        host_job.check(restored.state | {"half": restored.half, "step": step, "key": jax.random.key(step)}, step)
        print(json.dumps({"step": step, "steps": manager.all_steps(), "next": next(restored.data)}))


@pytest.mark.slow
def test_two_processes_take_over_from_orbax_and_save_together_on_a_signal(run):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = f"import runpy, {__name__} as m; runpy.run_module('host_job', {{'job': m.job}}, '__main__')"
    environment = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    children = [start_python(code, port, index, 2, run, "job", env=environment) for index in range(2)]
    try:
        first, second = (json.loads(finish(child)[0].splitlines()[-1]) for child in children)
    finally:
        for child in children:
            child.kill()
    assert first["steps"] == second["steps"] == step_folders(run) == [first["step"]] == [second["step"]]
    assert (first["next"], second["next"]) == (2, 3)
    assert_same(ck.load(run, subtree="state/sharded", numpy=True), host_job.values("sharded", first["step"]))
