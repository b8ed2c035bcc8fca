"""A job on the stand-in that is preempted, requeued or superseded goes on, and loses nothing."""

import datetime
import shlex
import shutil
import signal
import threading

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_manager import CheckpointManagerOptions as Options
from support import assert_same, files_below, flip_bit, save_steps, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.orbax import CheckpointManager
from ckptkeeper.run.layout import PIN, RULE_PIN
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore


def save(manager, *steps, **keywords):
    return [manager.save(step, args=ocp.args.StandardSave(state_at(step)), **keywords) for step in steps]


def train(run, *steps, keep=None, **options):
    with CheckpointManager(run, options=Options(**options), keep=keep) as manager:
        save(manager, *steps)


def opened(run):
    return Run(open_store(run))


def damage(step_folder):
    flip_bit(next(step_folder.glob("default/w/c*")))


@pytest.mark.parametrize("fault", [damage, lambda folder: flip_bit(next(folder.glob("*step.json")), 99)])
@pytest.mark.parametrize("is_writer", [False, True])
def test_restore_of_the_latest_falls_back_and_the_damaged_step_can_be_saved_again(run, fault, is_writer):
    train(run, 100, 150)
    fault(run / "150")
    with CheckpointManager(run, options=Options(max_to_keep=1)) as manager:
        if is_writer:
            manager.reached_preemption(0)
        assert_same(manager.restore(None), state_at(100))
        assert (manager.latest_step(), manager.all_steps(read=True)) == (100, [100])
        assert save(manager, 110, 150) == [True, True]
        assert_same(manager.restore(None), state_at(150))
    assert step_folders(run) == [150]


@pytest.mark.parametrize("under_the_trainer", [False, True])
def test_a_truncated_manifest_stops_no_job(run, under_the_trainer):
    def truncate():
        (run / "ckptkeeper.json").write_text("{")

    train(run, 1, 2)
    if not under_the_trainer:
        truncate()
    with CheckpointManager(run, options=Options(max_to_keep=2)) as manager:
        assert_same(manager.restore(None), state_at(2))
        save(manager, 3)
        manager.wait_until_finished()
        if under_the_trainer:
            truncate()
        assert manager.all_steps(read=True) == [2, 3] and save(manager, 4) == [True]
    assert step_folders(run) == [3, 4]


def test_an_evaluator_falls_back_without_changing_the_run(run):
    train(run, 100, 150)
    damage(run / "150")
    before = files_below(run)
    with CheckpointManager(run) as manager:
        assert_same(manager.restore(None), state_at(100))
    assert files_below(run) == before


def test_with_no_intact_step_nothing_starts_afresh(run):
    train(run, 100)
    damage(run / "100")
    for step, message in ((None, "No step of .* is intact"), (100, "no other whole step")):
        with pytest.raises(ck.DamagedCheckpoint, match=message):
            CheckpointManager(run).restore(step)


def test_the_command_in_the_error_for_a_named_step_mends_the_run(tmp_path):
    run = tmp_path / 'it\'s a "run"'
    train(run, 50, 100, 150, step_prefix="ckpt")
    damage(run / "ckpt_150")
    damage(run / "ckpt_50")
    manager = CheckpointManager(run, options=Options(step_prefix="ckpt"))
    with pytest.raises(ck.DamagedCheckpoint, match="Restore another step"):
        manager.restore(50)
    with pytest.raises(ck.DamagedCheckpoint) as raised:
        manager.restore(manager.latest_step())
    program, flag, code = shlex.split(str(raised.value).splitlines()[-1])
    assert (program, flag) == ("python", "-c")
    exec(code, {})
    manager.reload()
    assert_same(manager.restore(manager.latest_step()), state_at(100))
    assert [aside.step for aside in opened(run).aside()] == [150]


@pytest.mark.parametrize("force", [False, True])
def test_a_requeued_job_trains_on_past_the_step_that_its_predecessor_committed_late(run, caplog, force):
    train(run, 100)
    with CheckpointManager(run, options=Options(max_to_keep=1)) as manager:
        assert manager.latest_step() == 100
        train(run, 150)
        assert_same(manager.restore(None), state_at(100))  # the step that the caller was told
        assert save(manager, 110, 150, force=force) == [False, False]
        assert 150 in step_folders(run) and "already has step 150" in caplog.text
        assert save(manager, 160, force=force) == [True]
    assert step_folders(run) == [160]


def test_a_job_that_is_preempted_before_it_has_caught_up_exits(run):
    train(run, 100)
    with CheckpointManager(run) as manager:
        train(run, 150)
        assert not manager.reached_preemption(101)
        signal.raise_signal(signal.SIGUSR1)
        assert save(manager, 102) == [False] and manager.reached_preemption(102)
    assert [event["step"] for event in opened(run).events.read() if event["kind"] == "preempt"] == [150]


def test_the_report_counts_a_preemption(run, tmp_path):
    with CheckpointManager(run, options=Options(save_interval_steps=100)) as manager:
        for step in range(10):
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
            save(manager, step)
            if manager.reached_preemption(step):
                manager.wait_until_finished()
                break
    assert step_folders(run) == [0, 3]
    main(["report", str(run), "--output", str(tmp_path / "report.html")])
    assert "1 preemption" in (tmp_path / "report.html").read_text()


def test_a_failed_save_does_not_cost_the_one_after_the_signal(run, monkeypatch):
    def sync(store, keys, real=LocalStore.sync):
        if any(key.startswith("0.") for key in keys):
            signalled.wait(60)
            raise ck.StorageError("The disk stalled.")
        real(store, keys)

    signalled = threading.Event()
    with CheckpointManager(run, options=Options(save_interval_steps=100)) as manager:
        manager.reached_preemption(0)
        monkeypatch.setattr(LocalStore, "sync", sync)
        save(manager, 0)
        signal.raise_signal(signal.SIGTERM)
        signalled.set()
        with pytest.raises(ck.StorageError, match="stalled"):
            save(manager, 1)
        assert step_folders(run) == [1]


@pytest.mark.parametrize("told_by", ["a signal", "JAX"])
def test_the_save_after_a_signal_is_tried_however_short_memory_is(run, monkeypatch, told_by):
    with CheckpointManager(run, memory_limit="1MiB") as manager:
        with pytest.raises(ck.InsufficientMemory):
            save(manager, 1)
        if told_by == "JAX":  # as on several hosts, where the program need not poll
            monkeypatch.setattr(ocp.utils, "reached_preemption", lambda step: step == 2)
        else:
            manager.reached_preemption(1)
            signal.raise_signal(signal.SIGTERM)
        assert save(manager, 2) == [True]
    assert step_folders(run) == [2]
    assert [event["step"] for event in opened(run).events.read() if event["kind"] == "preempt"] == [2]


def test_a_superseded_writer_cannot_unpin(run):
    manager = CheckpointManager(run, options=Options(max_to_keep=1, keep_time_interval=datetime.timedelta(hours=1)))
    save(manager, 1, 2)
    manager.wait_until_finished()
    shutil.rmtree(run / ".ckptkeeper" / "locks")  # as a successor on another machine does
    with opened(run).editing():
        (run / "2" / PIN).write_text(RULE_PIN + "should_keep_fn")  # the successor's rule, which ours would undo
    for change in (lambda: save(manager, 3), lambda: manager.delete(1)):
        with pytest.raises(ck.RunLocked):
            change()
        assert opened(run).find(1).pinned and opened(run).find(2).pinned


STORED = ck.Keep(last=5, every=40, best=ck.Best("loss"), within="1h", max_bytes="1GB", archive_items="default")


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"max_to_keep": 2}, {"last": 2}),
        ({"max_to_keep": 2, "keep_period": 7}, {"last": 2, "every": None, "multiples_of": 7}),
        ({"max_to_keep": 2, "keep": ck.Keep(max_bytes="2GB")}, {"last": 2, "max_bytes": "2GB"}),
        ({"max_to_keep": 2, "keep_period": 7, "keep": ck.Keep(every=9)}, {"last": 2, "every": 9}),
        ({"max_to_keep": 2, "best_fn": float}, {"last": None, "best": [*STORED.best, ck.Best("best_fn", 2, "max")]}),
        ({}, {"every": 1}),
    ],
)
def test_stored_rules_that_the_options_cannot_express_survive(run, options, changes):
    save_steps(run, [], keep=STORED)
    for step in (1, 2):  # the second job finds what the first stored
        train(run, step, **options)
        assert opened(run).policy() == ck.Keep(**vars(STORED) | changes)


def test_a_cap_from_the_command_line_outlasts_changes_of_the_options(run):
    train(run, 1, max_to_keep=3, keep_period=5, best_fn=float)
    main(["prune", str(run), "--keep-max-bytes", "1GB", "--store", "--yes"])
    train(run, 2)
    train(run, 3, max_to_keep=2)
    assert opened(run).policy() == ck.Keep(last=2, max_bytes="1GB")


def test_keep_period_keeps_exact_multiples_only(run):
    train(run, 1, 13, 50, 61, 109, 120, max_to_keep=1, keep_period=50)
    assert step_folders(run) == [50, 120]
