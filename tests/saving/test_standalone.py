"""`ck.save`: one checkpoint with no run round it."""

import shutil
import socket
import threading

import host_job
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from crashing import Disk
from support import (
    assert_same,
    files_below,
    finish,
    flip_bit,
    random_bits,
    save_steps,
    sharding,
    start_python,
    state_at,
)

import ckptkeeper as ck
from ckptkeeper.arrays.items import Tree
from ckptkeeper.cli import main
from ckptkeeper.config.settings import Settings
from ckptkeeper.saving.destination import Destination
from ckptkeeper.saving.standalone import start_save
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore


def beside(location):
    return sorted(entry.name for entry in open_store(location).split()[0].entries(""))


def test_stock_orbax_and_load_read_a_bare_item(run):
    weights = jax.device_put(random_bits((16, 4), jnp.bfloat16), sharding((8,), "x"))
    state = {"default": {"w": weights}, "host": [np.arange(3), 2]}
    ck.save(run, state)
    assert_same(ck.load(run), state)
    assert_same(ocp.PyTreeCheckpointer().restore(run), state)
    assert_same(ocp.StandardCheckpointer().restore(run, state), state)
    assert main(["verify", str(run)]) == main(["inspect", str(run)]) == 0


def test_a_bare_item_of_many_small_and_some_compressed_arrays(run):
    state = {f"w{at}": np.full(3, at, np.float32) for at in range(20)} | {"zeros": np.zeros(2**19, np.float32)}
    ck.save(run / "5", state)
    assert_same(ck.load(run / "5"), state)
    assert_same(ocp.PyTreeCheckpointer().restore(run / "5"), state)
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(state), (state, 5))


def test_damage_to_any_file_is_caught(run):
    ck.save(run, state_at(1))
    for name, data in files_below(run).items():
        if data:
            flip_bit(run / name, 8 * (len(data) // 2))
            with pytest.raises(ck.DamagedCheckpoint):
                ck.load(run)
            (run / name).write_bytes(data)


def test_overwriting_must_be_asked_for_and_leaves_nothing_beside(location):
    ck.save(location, state_at(1))
    with pytest.raises(ck.StepExists, match="overwrite=True"):
        ck.save(location, state_at(2))
    ck.save(location, {"other": np.ones(2)}, overwrite=True)
    assert_same(ck.load(location), {"other": np.ones(2)})
    assert beside(location) == ["run"]


def test_runs_steps_and_other_files_are_never_overwritten(run, tmp_path):
    save_steps(run, [1])
    (tmp_path / "notes.txt").write_text("mine")
    ck.save(tmp_path / "outer", state_at(1))
    save_steps(tmp_path / "outer/tuned/a", [1])
    before = files_below(tmp_path)
    for path in (
        run,
        run / "1",
        run / "1/default",
        run / "1/new",
        tmp_path / "outer",
        tmp_path,
        tmp_path / "notes.txt",
    ):
        with pytest.raises(ck.StepExists):
            ck.save(path, state_at(2), overwrite=True)
    assert files_below(tmp_path) == before
    for step in (2, 3):
        ck.save(run / "ema_1", state_at(step), overwrite=True)
    assert (ck.load(run)["step"], ck.load(run / "ema_1")["step"]) == (1, 3)


@pytest.fixture
def like_nfs(monkeypatch):
    monkeypatch.setattr("ckptkeeper.saving.destination.exchange", lambda *arguments: False)


def test_a_kill_at_any_point_of_overwriting_leaves_a_whole_checkpoint_at_the_path(run, tmp_path):
    ck.save(run / "best", state_at(1))
    with Disk(run).watching() as disk:
        ck.save(run / "best", state_at(2), overwrite=True)
    steps = set()
    for number, crash in enumerate(disk.crashes):
        crash.leave_in(tmp_path / str(number))
        steps.add(ck.load(tmp_path / f"{number}/best")["step"])
    assert steps == {1, 2}


@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_old_checkpoint_that_a_kill_left_goes_only_if_it_was_replaced(run, like_nfs, is_replaced):
    ck.save(run, state_at(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Destination, "_discard", lambda *arguments: None)
        ck.save(run, state_at(2), overwrite=True)
    if not is_replaced:  # the new one never arrived, and the next job has started afresh
        shutil.rmtree(run)
    for step in (3, 4):
        ck.save(run, state_at(step), overwrite=True)
    assert [ck.load(run.parent / name)["step"] for name in beside(run)] == [4, 1][: 2 - is_replaced]


def test_a_save_waits_for_the_one_in_flight_to_the_same_path(run, monkeypatch):
    gate, sync = threading.Event(), LocalStore.sync
    monkeypatch.setattr(LocalStore, "sync", lambda *arguments: gate.wait(30) and sync(*arguments))
    first = start_save(Destination(open_store(run)), state_at(1), Settings())
    threading.Timer(0.05, gate.set).start()
    start_save(Destination(open_store(run)), state_at(2), Settings(), overwrite=True).wait()
    first.wait()
    assert ck.load(run)["step"] == 2


@pytest.mark.parametrize("operation", ["write", "sync", "rename"])
def test_a_failure_at_any_point_leaves_one_whole_checkpoint(run, monkeypatch, like_nfs, operation):
    real = getattr(LocalStore, operation)
    for failing in range(100):
        ck.save(run, state_at(1), overwrite=True)
        calls = iter(range(1000))

        def sometimes(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise ck.StorageError("broken")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, operation, sometimes)
            try:
                ck.save(run, state_at(2), overwrite=True)
                break
            except ck.StorageError:
                pass
        loaded = ck.load(run)
        assert_same(loaded, state_at(loaded["step"]))
        assert loaded["step"] == 2 or beside(run) == ["run"]
    assert failing and ck.load(run)["step"] == 2


def test_what_a_killed_save_left_is_no_checkpoint_and_the_next_save_clears_it(location):
    for step in (1, 2):
        destination = Destination(open_store(location))
        destination.store.write(f"{destination.begin(overwrite=True).files}/w/c.0.0", b"part")
        if step == 1:
            with pytest.raises(ck.NoCheckpoint):
                ck.load(location)
        else:
            assert ck.load(location)["step"] == 1
        ck.save(location, state_at(step), overwrite=step == 2)
        assert ck.load(location)["step"] == step and beside(location) == ["run"]


def test_a_failed_save_to_a_bucket_leaves_nothing(faulty):
    faulty.fault = lambda call: 403 if call.kind == "write" and "commit_success" in call.url else None
    if faulty.scheme == "gs":  # an upload's name is in its body
        faulty.fault = lambda call: 403 if call.kind == "write" and "contents" in call.url else None
    with pytest.raises(ck.StorageError):
        ck.save(faulty.url, state_at(1))
    assert beside(faulty.url) == []


def test_a_background_save_has_its_own_copy_and_writes_items_with_metadata(run, monkeypatch):
    gate, sync = threading.Event(), LocalStore.sync
    monkeypatch.setattr(LocalStore, "sync", lambda *arguments: gate.wait(30) and sync(*arguments))
    weights = np.ones(4)
    state = ck.Items(params=Tree({"w": weights}), config={"name": "a"})
    pending = start_save(Destination(open_store(run)), state, Settings(), custom_metadata={"note": 1})
    weights[:] = 0
    assert not pending.done() and not run.exists()
    gate.set()
    pending.wait()
    assert ck.load(run).config == {"name": "a"}
    assert ocp.PyTreeCheckpointer().restore(run / "params")["w"].all()
    assert b'"note":1' in (run / "_CHECKPOINT_METADATA").read_bytes()


@pytest.mark.slow
def test_two_processes_save_and_export_together_and_never_load_different_steps(run):
    code = """
        import pytest, runpy, host_job, ckptkeeper as ck
        def scenario(run):
            ck.save(run, host_job.state_at(1))
            assert "StepExists" in host_job.error_of(lambda: ck.save(run, host_job.state_at(2)))
            ck.save(run, host_job.state_at(3), overwrite=True)
            host_job.check(ck.load(run, host_job.abstract()), 3)
            ck.save(f"{run}.safetensors", host_job.state_at(4), max_shard_size="1MB")
            host_job.check(ck.load(f"{run}.safetensors", host_job.abstract()), 4)
            with ck.Keeper(f"{run}-ours") as keeper:
                keeper.save(5, host_job.state_at(5)).result()
                host_job.check(ck.load(f"{run}-ours", host_job.abstract()), 5)
            host_job.check(ck.load(f"{run}-live", host_job.abstract(), step=6), 6)
            with pytest.raises(ValueError, match="step=NUMBER"):
                ck.load(f"{run}-live", host_job.abstract())
        runpy.run_module("host_job", {"once": scenario}, "__main__")
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    with ck.Keeper(f"{run}-live") as another_job:
        arrays = {name: host_job.values(name, 6) for name in host_job.SHAPES}
        another_job.save(6, arrays | {"step": 6, "key": jax.random.key(6)}).result()
        for child in [start_python(code, port, index, 2, run, "once", env=environment) for index in range(2)]:
            finish(child)
    assert not [name for name in beside(run) if name.startswith(".")]
    assert np.array_equal(ck.load(run, numpy=True)["sharded"], host_job.values("sharded", 3))
