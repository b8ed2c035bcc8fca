"""What `save` and `maybe_save` promise their caller."""

import errno
import json
import logging
import os
import threading
import time

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest
from support import assert_same, files_below, random_bits, run_python, save_steps, sharding, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import StorageError
from ckptkeeper.format.checksums import encode_document
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.storage.local import LocalStore
from ckptkeeper.triggers.schedule import Schedule

donating_step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)


@pytest.fixture
def gate(monkeypatch):
    """Holds up the writing of chunks until it is set."""
    opened, write = threading.Event(), LocalStore.write

    def held(store, key, data):
        assert "/c" not in key.rpartition("/w")[2][:2] or opened.wait(30)
        write(store, key, data)

    monkeypatch.setattr(LocalStore, "write", held)
    yield opened
    opened.set()


@pytest.fixture
def failing_sync(monkeypatch):
    """Set `.errno` to make every sync fail."""

    def sync(store, keys):
        if sync.errno:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", fail)
                real(store, keys)
        real(store, keys)

    def fail(descriptor):
        raise OSError(sync.errno, os.strerror(sync.errno))

    real, sync.errno = LocalStore.sync, None
    monkeypatch.setattr(LocalStore, "sync", sync)
    return sync


def test_save_returns_before_the_write_and_the_caller_may_overwrite_everything(run, gate):
    state = {"w": np.ones(1000), "device": jnp.ones(1000), "log": [1]}
    metrics = {"loss": jnp.float32(2)}
    with ck.Keeper(run) as keeper:
        handle = keeper.save(1, state, metrics=metrics)
        state["w"][:] = 0
        state["log"].append(2)
        state["device"].delete()
        metrics["loss"].delete()
        assert not handle.done() and keeper.steps() == []
        with pytest.raises(TimeoutError):
            handle.result(0.01)
        gate.set()
        assert handle.result().bytes_by_place == {"linked": 0, "device": 0, "host": 12008, "scratch": 0, "direct": 0}
    assert_same(ck.load(run), {"w": np.ones(1000), "device": jnp.ones(1000), "log": [1]})


@pytest.mark.parametrize("host_budget", [0, "40MiB", "auto"])
@pytest.mark.parametrize("placement", [None, sharding((2, 4), "x")])
def test_the_step_after_a_save_really_donates(run, host_budget, placement):
    def addresses(state):
        return [shard.data.unsafe_buffer_pointer() for shard in state["w"].addressable_shards]

    values = np.arange(12 * 2**20, dtype=np.float32).reshape(8, -1)
    state = donating_step({"w": jax.device_put(values, placement)})
    before = addresses(state)
    with ck.Keeper(run, host_budget=host_budget) as keeper:
        handle = keeper.save(1, state)
        assert addresses(donating_step(state)) == before
        places = handle.result().bytes_by_place
    assert (places["host"] > 0, places["direct"] > 0) == (host_budget != 0, host_budget != "auto")
    assert_same(ck.load(run), {"w": values + 1})


def test_a_second_save_waits_for_the_first_and_reports_it(run, gate):
    with ck.Keeper(run) as keeper:
        first = keeper.save(1, state_at(1))
        threading.Timer(0.2, gate.set).start()
        second = keeper.save(2, state_at(2))
        assert first.done()
        assert second.result().stall_seconds >= second.result().waited_seconds > first.result().waited_seconds


def test_each_save_logs_one_line_and_calls_on_save(run, caplog):
    caplog.set_level(logging.INFO, "ckptkeeper")
    reports = []
    with ck.Keeper(run, on_save=lambda report: (reports.append(report), keeper.pin(report.step))) as keeper:
        report = keeper.save(3, state_at(3)).result()
    assert reports == [report] and caplog.messages == [str(report)]
    assert (report.path, report.total_bytes) == (str(run / "3"), 56)
    assert report.scalars()["checkpoint/host_bytes"] == 56
    assert (run / "3" / "ckptkeeper-pinned").exists()


def test_a_failing_on_save_is_logged_and_costs_no_step(run, caplog):
    save_steps(run, [1, 2], on_save=lambda report: 1 / 0)
    assert step_folders(run) == [1, 2] and "ZeroDivisionError" in caplog.text


def test_a_step_at_or_below_the_newest_is_refused(run):
    save_steps(run, [900])
    with ck.Keeper(run) as keeper:
        for step in (100, 900):
            with pytest.raises(ck.StepExists, match=r"already has step 900.*resume.*rewind"):
                keeper.save(step, state_at(step))
        with pytest.raises(ValueError, match="whole number"):
            keeper.save(-1, state_at(1))


def test_a_folder_in_the_way_is_left_alone(run):
    (run / "5").mkdir(parents=True)
    (run / "5" / "notes.txt").write_text("mine")
    with ck.Keeper(run) as keeper, pytest.raises(ck.StepExists, match="in the way"):
        keeper.save(5, state_at(5))
    assert files_below(run / "5") == {"notes.txt": b"mine"}


def test_maybe_save_saves_when_due_and_never_the_step_just_resumed(run):
    with ck.Keeper(run, save_every=10) as keeper:
        keeper.resume(state_at(0))
        saved = [step for step in range(26) if keeper.maybe_save(step, state_at(step), force=step == 25)]
        assert saved == [10, 20, 25]
        assert keeper.maybe_save(25, state_at(25), force=True) is None
    with ck.Keeper(run, save_every=5) as keeper:
        assert keeper.resume(state_at(0))[1] == 25
        assert [step for step in range(25, 50, 3) if keeper.maybe_save(step, state_at(step))] == [31, 37, 40, 46]


def test_maybe_save_touches_nothing_unless_a_save_is_due(run):
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(name)

    with ck.Keeper(run, save_every=10) as keeper:
        assert [keeper.maybe_save(step, Untouchable(), metrics=Untouchable()) for step in (1, 2)] == [None, None]


def test_a_duration_counts_from_the_last_save():
    now = [0.0]
    schedule = Schedule(Settings.parse({"save_every": "15m"}), Cluster(), lambda: now[0])
    due = []
    for step in range(1, 40):
        now[0] += 60
        if schedule.is_due(step):
            due.append(step)
            schedule.saved(step)
    assert due == [15, 30]


def test_metrics_are_flat_strict_json(run, caplog):
    metrics = {"eval": {"loss": jnp.ones(1)}, "bad": float("nan"), "vector": np.ones(2), "n": 3}
    with ck.Keeper(run) as keeper:
        keeper.save(1, state_at(1), metrics=metrics)
    record = json.loads((run / "1" / "ckptkeeper-step.json").read_text(), parse_constant=pytest.fail)
    assert record["metrics"] == {"eval/loss": 1.0, "bad": None, "n": 3.0}
    assert "not recorded: ['vector']" in caplog.text


@pytest.mark.parametrize(
    "next_call",
    [
        lambda keeper: keeper.wait(),
        lambda keeper: keeper.close(),
        lambda keeper: keeper.__exit__(None, None, None),
        lambda keeper: keeper.save(3, state_at(3)),
        lambda keeper: keeper.maybe_save(3, state_at(3)),
    ],
)
def test_a_background_error_is_raised_by_the_next_call(run, gate, failing_sync, next_call):
    keeper = ck.Keeper(run)
    failing_sync.errno = errno.EIO
    handle = keeper.save(2, state_at(2))
    gate.set()
    while not handle.done():
        time.sleep(0.01)
    with pytest.raises(StorageError, match="Input/output error"):
        next_call(keeper)
    assert sorted(os.listdir(run)) == [".ckptkeeper", "ckptkeeper.json"]


def test_after_the_disk_fills_older_steps_are_intact_and_the_same_step_can_be_saved(run, failing_sync):
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(1, state_at(1)).result()
        failing_sync.errno = errno.ENOSPC
        with pytest.raises(ck.InsufficientDisk, match="ckptkeeper prune"):
            keeper.save(2, state_at(2)).result()
        assert sorted(os.listdir(run)) == [".ckptkeeper", "1", "ckptkeeper.json"]
        assert_same(keeper.restore(), state_at(1))
        failing_sync.errno = None
        assert keeper.maybe_save(2, state_at(2), force=True)
    assert step_folders(run) == [2]


def test_a_callback_that_fails_leaves_nothing_behind(run):
    with ck.Keeper(run) as keeper:
        with pytest.raises(ZeroDivisionError):
            keeper.save(1, ck.Items(params=state_at(1), assets=lambda folder: 1 / 0))
        assert sorted(os.listdir(run)) == [".ckptkeeper", "ckptkeeper.json"]
        keeper.save(1, state_at(1))
    assert step_folders(run) == [1]


def test_a_save_works_when_no_thread_can_be_started(run, monkeypatch, small_chunks):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    state = {"w": random_bits((50, 7), np.float32)}
    monkeypatch.setattr(threading.Thread, "start", refuse)
    save_steps(run, [1, 2], lambda _: state, keep=ck.Keep(last=1), host_budget=0)
    assert step_folders(run) == [2]
    assert_same(ck.load(run), state)


def test_a_program_that_never_closes_still_commits_and_a_failure_is_printed_and_sets_the_exit_status(tmp_path):
    code = """
        import atexit, os, sys, time, numpy as np, ckptkeeper as ck
        atexit.register(print, "other handlers ran")
        from ckptkeeper.storage.local import LocalStore
        def slow(store, keys, sync=LocalStore.sync):
            time.sleep(0.3)
            if store.url.endswith("bad"):
                raise ck.StorageError("the disk broke")
            sync(store, keys)
        LocalStore.sync = slow
        for name in ("good", "bad"):
            ck.Keeper(os.path.join(sys.argv[1], name)).save(1, {"w": np.ones(9), "v": np.ones(9)})
    """
    output, errors = run_python(code, tmp_path, status=1)
    assert output == "other handlers ran\n"
    assert (step_folders(tmp_path / "good"), step_folders(tmp_path / "bad")) == ([1], [])
    assert "bad FAILED" in errors and "the disk broke" in errors
    assert list(tmp_path.glob("*/.ckptkeeper/locks/*")) == []


def test_importing_the_package_loads_neither_jax_nor_flax():
    code = """
        import sys, ckptkeeper as ck
        print("jax" in sys.modules)
        ck.Keeper, ck.load
        print("flax" in sys.modules, "orbax" in sys.modules)
    """
    assert run_python(code)[0].split() == ["False"] * 3


def test_keep_one_leaves_one_step_after_ten_restarts_without_a_policy(run):
    for name in ("wandb/latest", "2024/notes", "backup_3/notes", "7.orbax-checkpoint-tmp-0/theirs"):
        (run / name).parent.mkdir(parents=True)
        (run / name).write_text("mine")
    others = files_below(run)
    for start in range(10):
        with ck.Keeper(run, keep=None if start else ck.Keep(last=1)) as keeper:
            _, done = keeper.resume(state_at(0))
            for step in (done + 1, done + 2):
                keeper.save(step, state_at(step))
    assert step_folders(run) == [20, 2024]
    assert others.items() <= files_below(run).items()
    manifest = json.loads((run / "ckptkeeper.json").read_text())
    assert (manifest["format_version"], manifest["policy"], manifest["steps"]) == (2, {"last": 1}, [20])


@pytest.mark.parametrize("file", ["ckptkeeper.json", "2/ckptkeeper-step.json"])
def test_a_newer_format_is_refused_and_nothing_changes(run, file):
    save_steps(run, [1, 2])
    (run / file).write_bytes(encode_document(msgspec.defstruct("Newer", ["format_version"])(3)))
    before = files_below(run)
    for use in (ck.Keeper, ck.load):
        with pytest.raises(ck.NewerFormat, match=r"format version 3.*Upgrade ckptkeeper"):
            use(run)
    assert files_below(run) == before
