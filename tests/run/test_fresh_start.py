"""A run has one series of step names, and never starts afresh beside what may be someone's training."""

import errno
import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from support import assert_same, save_steps, state_at, step_folders
from terminal import cli

import ckptkeeper as ck
from ckptkeeper.storage.local import LocalStore


def export(path, step):
    ocp.PyTreeCheckpointer().save(path, state_at(step))


def put(run, name, data=b"text"):
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_bytes(data)


def resumed_step(run, **settings):
    with ck.Keeper(run, **settings) as keeper:
        state, step = keeper.resume(state_at(0))
    assert_same(state, state_at(step))
    return step


def test_an_export_beside_the_steps_is_neither_resumed_nor_counted_nor_adopted(run):
    save_steps(run, [100])
    export(run / "ema_150", -1)
    assert resumed_step(run) == ck.load(run)["step"] == 100
    assert "ema_150" in cli("inspect", run).out
    cli("adopt", run)
    cli("adopt", run / "ema_150")
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(110, state_at(110)).result()
        assert keeper.steps() == [110]
    assert ck.load(run / "ema_150")["step"] == -1


@pytest.mark.parametrize("folders", [["ema_150"], ["ema_150", "state_100"], ["ema_150", "checkpoint_100"]])
def test_an_unclear_series_asks_for_step_name(run, folders):
    for folder in folders:
        export(run / folder, int(folder.rpartition("_")[2]))
    with pytest.raises(ck.CheckpointError, match=r"ema_150.*step_name=.*'ema_\{\}'.*rewind\(0\)"):
        resumed_step(run)
    assert resumed_step(run, step_name="ema_{}") == 150


def test_the_command_line_says_when_the_series_is_unclear_and_how_to_choose_one(run):
    for folder in ("ema_150", "state_100", "state_90"):
        export(run / folder, 1)
    assert "may be a checkpoint" in cli("inspect", run).out and "several series" in cli("adopt", run).out
    cli("adopt", run / "state_90")
    assert cli("adopt", run, "--json").json["adopted"] == [100]


@pytest.mark.parametrize(("step_name", "folder"), [("checkpoint_{}", "checkpoint_2"), ("{:04}", "0002")])
def test_a_keeper_without_step_name_continues_the_runs_names(run, step_name, folder):
    save_steps(run, [1], step_name=step_name, keep=ck.Keep(last=1))
    save_steps(run, [2])
    assert sorted(os.listdir(run)) == sorted([".ckptkeeper", folder, "ckptkeeper.json"])


@pytest.mark.parametrize(
    "name",
    [
        "ppo_500",
        "checkpoint.msgpack",
        "state_500.pkl",
        "run-500.safetensors",
        "500/state.npz",
        "checkpoint-500/model.safetensors",
        "500/default/w/zarr.json",
        "_METADATA",
    ],
)
def test_a_checkpoint_in_another_format_is_never_taken_for_an_empty_run(run, name):
    put(run, name, serialization.to_bytes(state_at(500)))
    with ck.Keeper(run) as keeper:
        with pytest.raises(ck.CheckpointError, match=rf"may be a checkpoint: {name.partition('/')[0]}\."):
            keeper.resume(state_at(0))
        keeper.rewind(0)
    assert resumed_step(run) == 0 and (run / name).exists()
    put(run, "ppo_600", serialization.to_bytes(state_at(600)))
    with pytest.raises(ck.CheckpointError, match=r"may be a checkpoint: ppo_600\."):
        resumed_step(run)


@pytest.mark.parametrize("earlier", [[], [100]])
def test_an_orbax_step_from_before_its_metadata_files_is_resumed(run, earlier):
    save_steps(run, earlier)
    put(run, "500/default/checkpoint", serialization.to_bytes(state_at(500)))
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(state_at(0)), (state_at(500), 500))
        assert keeper.steps() == [*earlier, 500]
        keeper.rewind(0)
        assert keeper.resume(state_at(0))[1] == 0


def test_a_new_run_starts_beside_files_that_hold_no_training_state(run):
    harmless = "logs/train_0 wandb/run-20250101_1/files/a.pkl config.json eval_3/plot.png eval_3/scores.npz 7/a.png"
    weights = "model.safetensors llama3.safetensors model-00001-of-00002.safetensors"
    for name in f"{harmless} {weights} slurm-123.out log_0 samples_100.npz events.out.tfevents.17.host.1".split():
        put(run, name)
    export(run / "pretrained", 5)
    assert resumed_step(run) == 0


def test_rewinding_to_zero_gives_the_initial_state_even_after_a_save_of_step_zero(run):
    with ck.Keeper(run) as keeper:
        keeper.save(0, state_at(7))
        keeper.rewind(0)
        assert_same(keeper.resume(state_at(0)), (state_at(0), 0))
        assert keeper.maybe_save(0, state_at(0), force=True).result().step == 0


def forbid(monkeypatch, folder):
    """The tests may run as root, whom no mode keeps out."""
    scandir = os.scandir

    def refuse(path):
        if str(path).startswith(str(folder)):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)


@pytest.mark.parametrize(("name", "saved"), [("eval_3", []), ("eval_1", [1]), ("9", [1])])
def test_a_strangers_unreadable_folder_is_skipped(run, monkeypatch, name, saved):
    save_steps(run, saved)
    put(run, f"{name}/notes")
    forbid(monkeypatch, run / name)
    assert resumed_step(run) == max(saved, default=0)
    save_steps(run, [2, 3], keep=ck.Keep(last=1))
    assert ck.load(run)["step"] == 3


@pytest.mark.parametrize("stock", [False, True])
def test_an_unreadable_step_is_never_passed_over(run, monkeypatch, stock):
    for step in (1, 2):
        export(run / str(step), step) if stock else save_steps(run, [step])
    forbid(monkeypatch, run / "2")
    with pytest.raises(ck.StorageError, match="Permission denied"):
        resumed_step(run)


@pytest.mark.parametrize("data", [b"", b'{"format_version": 1, "run_'])
def test_a_given_policy_replaces_a_damaged_manifest_which_is_kept(run, caplog, data):
    save_steps(run, [1, 2], keep=ck.Keep(last=5))
    put(run, "ckptkeeper.json", data)
    with pytest.raises(ck.DamagedCheckpoint):
        resumed_step(run)
    assert resumed_step(run, keep=ck.Keep(last=2)) == 2 and "was damaged" in caplog.text
    save_steps(run, [3])
    assert step_folders(run) == [2, 3]
    assert [kept.read_bytes() for kept in run.glob(".ckptkeeper/aside/*.json")] == [data]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 9)])
def test_a_trainer_writes_a_lost_manifest_again_with_the_policy_that_it_last_saw(run, caplog, harm):
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(1, state_at(1)).result()
        cli("prune", run, "--keep-last", 2, "--store", "--yes")
        keeper.save(2, state_at(2)).result()
        harm(run / "ckptkeeper.json")
        keeper.save(3, state_at(3))
    assert caplog.text.count("written again") == 1
    save_steps(run, [4])
    assert step_folders(run) == [3, 4]


def test_a_renamed_copy_of_a_step_is_not_an_empty_run(run, tmp_path):
    save_steps(tmp_path / "other", [5], lambda step: {"w": np.ones(step)})
    shutil.copytree(tmp_path / "other" / "5", run / "backup_5")
    with pytest.raises(ck.CheckpointError, match="backup_5"):
        resumed_step(run)


def test_opening_a_run_reads_an_older_record_only_once(run, monkeypatch):
    save_steps(run, [1, 2])
    reads, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda store, key, *rest: reads.append(key) or read(store, key, *rest))
    ck.Keeper(run).close()
    assert reads.count("1/ckptkeeper-step.json") == 1
