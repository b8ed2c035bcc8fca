"""Retention on real folders: what a Keeper deletes, and above all what it does not."""

import errno
import json
import os
import shutil
import threading

import numpy as np
import pytest
from support import assert_same, files_below, save_steps, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.run import history
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore

LAST = ck.Keep(last=1)


def events(run, kind):
    return [event for event in Run(open_store(run)).events.read() if event["kind"] == kind]


def items_at(step):
    return ck.Items(params=state_at(step), moments=state_at(-step))


@pytest.fixture
def held_commit(monkeypatch):
    """Keeps a save in flight until it is set."""
    released, sync = threading.Event(), LocalStore.sync
    released.set()
    monkeypatch.setattr(LocalStore, "sync", lambda store, keys: released.wait(60) and sync(store, keys))
    yield released
    released.set()


def test_opening_prunes_nothing_and_a_changed_policy_is_logged_and_stored(run, caplog):
    save_steps(run, [1, 2, 3], keep=ck.Keep(last=5))
    with ck.Keeper(run, keep=LAST) as keeper:
        keeper.resume(state_at(0))
    assert step_folders(run) == [1, 2, 3]
    assert "changes from 'last 5' to 'last 1'" in caplog.text and events(run, "policy")[-1]["before"] == "last 5"
    save_steps(run, [4])
    assert step_folders(run) == [4]
    assert [(event["step"], event["reason"]) for event in events(run, "delete")] == [
        (step, "no rule keeps it") for step in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("losses", "n", "kept", "best"), [([0.1, 0.2, 0.3, 0.4], 2, [1, 2, 4], 1), ([0.5, 0.3, np.nan], 1, [2, 3], 2)]
)
def test_the_best_and_the_newest_stay_across_restarts(run, losses, n, kept, best):
    for step, loss in enumerate(losses, 1):
        with ck.Keeper(run, keep=ck.Keep(best=ck.Best("loss", n=n)) if step == 1 else None) as keeper:
            keeper.save(step, state_at(step), metrics={"loss": loss})
    assert step_folders(run) == kept and ck.load(run, step="best")["step"] == best
    for document in (run / "ckptkeeper.json", *run.glob("*/ckptkeeper-step.json"), *run.glob(".*/events/*")):
        json.loads(document.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("given", ["eval/loss", "Loss", "los", "val_loss"])
def test_a_near_miss_of_the_best_metric_is_refused_at_that_save(run, given):
    with ck.Keeper(run, keep=ck.Keep(last=1, best=ck.Best("loss"))) as keeper:
        keeper.save(1, state_at(1))
        with pytest.raises(ValueError, match=f"Did you mean '{given}'"):
            keeper.save(2, state_at(2), metrics={given: 1.0})
        keeper.save(2, state_at(2), metrics={given: 1.0, "loss": np.nan})
        keeper.save(3, state_at(3), metrics={given: 1.0})
    assert step_folders(run) == [3]


def test_steps_are_spared_with_one_warning_until_some_step_has_the_metric(run, caplog):
    with ck.Keeper(run, keep=ck.Keep(last=1, best=ck.Best("eval/loss"))) as keeper:
        for step in (1, 2, 3):
            keeper.save(step, state_at(step), metrics={"loss": 1.0, "train/loss": 1.0}).result()
        assert keeper.steps() == [1, 2, 3] and caplog.text.count("Metrics seen: ['loss', 'train/loss']") == 1
        keeper.record(1, {"eval/loss": 0.5})
        keeper.save(4, state_at(4))
    assert step_folders(run) == [1, 4]


def test_a_metric_that_is_recorded_later_counts_whoever_records_it(run):
    with ck.Keeper(run, keep=ck.Keep(last=2, best=ck.Best("score", mode="max"))) as keeper:
        keeper.save(1, state_at(1))
        keeper.record(1, {"score": 1})
        for step in (2, 3):
            keeper.save(step, state_at(step)).result()
        Run(open_store(run)).add_metrics(2, {"score": 2.0})
        keeper.save(4, state_at(4))
        with pytest.raises(ck.NoCheckpoint, match="no step 9"):
            keeper.record(9, {"score": 1})
    assert step_folders(run) == [2, 3, 4]


def test_file_times_decide_nothing_and_an_idle_run_does_not_age_out(run, monkeypatch):
    for step, hour in enumerate((1, 5, 6), 1):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda hour=hour: 1e9 + 3600 * hour)
            save_steps(run, [step])
    for path in (run / "3", *(run / "3").rglob("*")):
        os.utime(path, (1, 1))
    Run(open_store(run)).prune(ck.Keep(within="2h"))
    assert step_folders(run) == [2, 3]


@pytest.mark.parametrize("dtype", [np.float32, "bfloat16", np.complex64])
def test_a_diverged_run_keeps_its_last_good_step_and_resume_names_rewind(run, caplog, dtype):
    def state(step):
        return {"w": np.array([step, np.inf, np.nan if step > 2 else 0], dtype), "step": step}

    save_steps(run, range(1, 6), state, keep=LAST)
    assert step_folders(run) == [2, 5]
    with ck.Keeper(run) as keeper:
        assert keeper.resume(state(0))[1] == 5 and "call rewind(2)" in caplog.text
        keeper.rewind(2)
        assert_same(keeper.resume(state(0)), (state(2), 2))
        keeper.save(3, state(2))
    assert step_folders(run) == [3]


def test_steps_that_are_set_aside_outlive_every_save_and_a_pinned_one_any_prune(run):
    save_steps(run, [1, 2, 3])
    editor = Run(open_store(run))
    with ck.Keeper(run, keep=LAST) as keeper:
        keeper.pin(3)
        with pytest.raises(ck.NoCheckpoint, match="no step 7"):
            keeper.rewind(7)
        keeper.rewind(1)
        for step in (2, 3, 4):
            keeper.save(step, state_at(-step))
    assert step_folders(run) == [4]
    for aside in editor.aside():
        assert_same(ck.load(run / aside.folder), state_at(aside.step))
        editor.delete_aside(aside)
    assert [aside.step for aside in editor.aside()] == [3]
    assert events(run, "delete")[-1]["reason"] == "was set aside (rewind)"


def test_a_thinned_step_opens_in_stock_orbax_and_is_never_resumed(run):
    import orbax.checkpoint as ocp

    save_steps(run, [10, 11], items_at, keep=ck.Keep(last=1, every=10, archive_items="params"))
    assert not (run / "10" / "moments").exists() and events(run, "thin")[0]["reason"] == "every 10"
    assert_same(ocp.PyTreeCheckpointer().restore(run / "10" / "params"), state_at(10))
    with ocp.CheckpointManager(run) as manager:
        assert_same(manager.restore(10)["params"], state_at(10))
    shutil.rmtree(run / "11")
    with ck.Keeper(run) as keeper:
        with pytest.raises(ck.DamagedCheckpoint, match="only thinned steps"):
            keeper.resume(items_at(0))
        with pytest.raises(ck.NoCheckpoint, match="thinned"):
            keeper.rewind(10)


def test_a_run_that_only_lends_its_weights_is_not_touched(tmp_path):
    save_steps(tmp_path / "a", [1, 2])
    before = files_below(tmp_path / "a")
    weights = ck.load(tmp_path / "a")
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "1").symlink_to(tmp_path / "a" / "1")
    shutil.copytree(tmp_path / "a" / "2", tmp_path / "b" / "2")
    save_steps(tmp_path / "b", [3, 4], lambda _: weights, keep=LAST)
    assert files_below(tmp_path / "a") == before and step_folders(tmp_path / "b") == [1, 2, 4]


def test_a_copy_of_a_step_under_another_name_is_not_the_runs_to_delete(run):
    save_steps(run, [5], keep=LAST)
    for name in ("backup_5", "005", "1"):
        shutil.copytree(run / "5", run / name)
    save_steps(run, [6])
    assert sorted(os.listdir(run)) == [".ckptkeeper", "005", "1", "6", "backup_5", "ckptkeeper.json"]


def test_a_moved_run_that_has_lost_its_manifest_keeps_its_pins_and_its_steps(run, tmp_path):
    with ck.Keeper(run) as keeper:
        for step in (1, 2):
            keeper.save(step, state_at(step))
        keeper.pin(1)
    (run / "ckptkeeper.json").unlink()
    save_steps(moved := run.rename(tmp_path / "moved"), [3], keep=LAST)
    assert step_folders(moved) == json.loads((moved / "ckptkeeper.json").read_text())["steps"] == [1, 3]


def test_files_put_in_a_steps_folder_during_its_save_are_not_deleted(run, held_commit):
    with ck.Keeper(run) as keeper:
        held_commit.clear()
        handle = keeper.save(1, state_at(1))
        (run / "1").mkdir()
        (run / "1" / "results.csv").write_text("mine")
        held_commit.set()
        with pytest.raises(ck.StepExists, match=r"something else wrote.*wait\(\)"):
            handle.result()
    save_steps(run, [2], keep=LAST)
    assert files_below(run / "1") == {"results.csv": b"mine"}


@pytest.mark.parametrize("call", ["unlink", "rename"])
def test_a_deletion_that_fails_stops_neither_training_nor_other_deletions(run, monkeypatch, caplog, call):
    real = getattr(os, call)

    def busy(path, *args, **kwargs):
        if path in ("c.0.0", str(run / "1")):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real(path, *args, **kwargs)

    with ck.Keeper(run, keep=LAST) as keeper:
        with monkeypatch.context() as patch:
            patch.setattr(os, call, busy)
            for step in (1, 2, 3):
                keeper.save(step, state_at(step))
            keeper.wait()
        assert keeper.steps() == ([3] if call == "unlink" else [1, 3]) and "resource busy" in caplog.text
        assert len(os.listdir(run)) > 3
        keeper.save(4, state_at(4))
    assert sorted(os.listdir(run)) == [".ckptkeeper", "4", "ckptkeeper.json"]


def test_slow_deleting_does_not_hold_up_the_next_save(run, monkeypatch):
    released, rmdir = threading.Event(), os.rmdir
    monkeypatch.setattr(os, "rmdir", lambda *args, **kwargs: released.wait(60) and rmdir(*args, **kwargs))
    with ck.Keeper(run, keep=LAST) as keeper:
        for step in (1, 2, 3, 4):
            keeper.save(step, state_at(step)).result()
        assert keeper.steps() == [4] and len(list(run.glob("*tmp*"))) == 3
        released.set()
    assert list(run.glob("*tmp*")) == []


def test_a_pin_and_a_prune_from_outside_are_honoured_and_spare_the_save_in_flight(run, held_commit):
    editor = Run(open_store(run))
    with ck.Keeper(run, keep=ck.Keep(last=3)) as keeper:
        for step in (1, 2, 3):
            keeper.save(step, state_at(step)).result()
        held_commit.clear()
        keeper.save(4, state_at(4))
        editor.pin(1)
        for leftover in editor.prune(LAST)[1]:
            editor.delete(leftover)
        editor.store_policy(LAST)
        assert step_folders(run) == [1, 3]
        held_commit.set()
        assert_same(keeper.restore(), state_at(4))
        assert step_folders(run) == [1, 4]
        editor.unpin(1)
        keeper.save(5, state_at(5))
    assert step_folders(run) == [5]


@pytest.mark.parametrize("last", [1, 2])
def test_a_prune_does_not_count_on_a_step_that_was_damaged_after_it_was_read(run, last):
    save_steps(run, range(1, last + 2))
    editor = Run(open_store(run))
    editor.listing()
    (run / "2" / "ckptkeeper-step.json").write_text("{")
    editor.prune(ck.Keep(last=last))
    assert 1 in step_folders(run)


def test_a_late_deletion_spares_a_step_that_was_saved_again(run):
    save_steps(run, [1, 10, 11], items_at)
    editor = Run(open_store(run))
    editor.pin(1)
    editor.prune(ck.Keep(every=10, archive_items="params"))
    (run / "10" / "moments").mkdir()  # as a thinning that was interrupted leaves it
    late = editor.prune()[1]
    with ck.Keeper(run) as keeper:
        keeper.rewind(1)
        keeper.save(10, items_at(10))
    assert any(leftover.folders == ("10/moments",) for leftover in late)
    for leftover in late:
        editor.delete(leftover)
    assert_same(ck.load(run), items_at(10))


def test_the_history_is_bounded_and_keeps_the_latest(run, monkeypatch):
    monkeypatch.setattr(history, "SEGMENTS", 3)
    monkeypatch.setattr(history, "SEGMENT_ENTRIES", 4)
    editor = Run(open_store(run))
    for step in range(30):
        editor.note("delete", step=step)
    assert [event["step"] for event in events(run, "delete")] == list(range(20, 30))


def test_loading_the_latest_step_reads_no_older_one_and_passes_over_what_is_no_step(run, monkeypatch):
    save_steps(run, [8, 9, 10])
    reads, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda store, key, *rest: reads.append(key) or read(store, key, *rest))
    assert ck.load(run)["step"] == 10
    assert {key.partition("/")[0] for key in reads} == {"ckptkeeper.json", "10"}
    (run / "11").mkdir()
    (run / "notes_12").mkdir()
    assert ck.load(run)["step"] == 10


def test_a_save_reads_no_more_files_in_a_long_run_than_in_a_short_one(run, monkeypatch):
    reads, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda store, key, *rest: reads.append(key) or read(store, key, *rest))
    counts = []
    with ck.Keeper(run, keep=ck.Keep(every=1)) as keeper:
        for step in range(1, 9):
            keeper.save(step, state_at(step)).result()
            counts.append(sum(key.endswith("step.json") for key in reads))
            reads.clear()
    assert counts == [1] * 8
