"""`copy`, `rm`, `rewind` and `record`."""

import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from cli_runs import items_at, own_run, stock_run
from support import assert_same, files_below, finish, flip_bit, random_bits, save_steps, start_python, step_folders
from terminal import COMMAND, Terminal, cli, refusal, snapshot

import ckptkeeper as ck
from ckptkeeper.cli.copy.files import Copier
from ckptkeeper.format.reading import OwnCheckpoint
from ckptkeeper.storage import MARKER, open_store

STEPS = [100, 200, 300, 400, 500]


def results(*arguments, status=0):
    return {step["step"]: step["result"] for step in cli("copy", *arguments, "--json", status=status).json["steps"]}


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def test_a_run_goes_to_a_bucket_and_back(run, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptkeeper.cli.copy.files._IN_ONE_PIECE", 700)
    save_steps(run, [1], items_at, keep=ck.Keep(last=3))
    (run / "train.log").write_text("begun")
    cli("pin", run, 1, "--note", "demo")
    assert results(run, bucket) == {1: "copied"}
    (run / "train.log").write_text("begun, and ended")
    assert results(run, bucket) == {1: "present"}
    cli("copy", bucket, tmp_path / "back")
    assert files_below(tmp_path / "back/1") == files_below(run / "1")
    assert (tmp_path / "back/train.log").read_text() == "begun, and ended"
    back = cli("inspect", tmp_path / "back", "--json").json
    assert (back["policy"], back["steps"][0]["state"], back["steps"][0]["note"]) == ({"last": 3}, "ok", "demo")


def test_links_are_kept_also_to_steps_that_were_copied_before(run, tmp_path):
    frozen = random_bits((2**20,), "uint32")
    save_steps(run, [1, 2, 3], lambda step: {"frozen": frozen, "step": step}, link_unchanged=True)
    cli("copy", run / "2", tmp_path / "copy/2")
    assert cli("copy", run, tmp_path / "copy", "--json").json["written_bytes"] < frozen.nbytes / 4
    assert largest_file(tmp_path / "copy/1").stat().st_nlink == largest_file(run / "1").stat().st_nlink == 3


def test_a_linked_chunk_is_read_back_once(run, tmp_path, monkeypatch):
    frozen = random_bits((2**20,), "uint32")
    save_steps(run, [1, 2, 3], lambda step: {"frozen": frozen, "step": step}, link_unchanged=True)
    read, read_chunk = [], OwnCheckpoint.read_chunk
    monkeypatch.setattr(OwnCheckpoint, "read_chunk", lambda *a, **k: read.append(a[2].name) or read_chunk(*a, **k))
    cli("copy", run, tmp_path / "copy")
    assert (read.count("frozen"), read.count("step")) == (len(list(run.glob("1/default/frozen/c*"))), 3)


def test_a_killed_copy_leaves_no_step_and_is_finished_by_the_next(run, tmp_path):
    own_run(run)
    before, copy = files_below(run / "400"), tmp_path / "copy"
    killed = """
        import os, sys
        from ckptkeeper.cli import main
        from ckptkeeper.storage.local import LocalStore
        write = LocalStore.write
        LocalStore.write = lambda s, k, d: os._exit(9) if k.startswith("400.") and "/params" in k else write(s, k, d)
        main(["copy", *sys.argv[1:]])
    """
    finish(start_python(killed, run, copy), 9)
    assert step_folders(copy) == [500]
    cli("pin", run, 500)
    cli("record", run, 500, "score=1")
    assert results(run, copy) == dict.fromkeys(STEPS, "copied") | {500: "present"}
    assert not list(copy.glob("*tmp*"))
    assert files_below(copy / "400") == files_below(run / "400") == before
    assert files_below(copy / "500") == files_below(run / "500")


@pytest.mark.slow
def test_an_interrupted_copy_of_a_pinned_or_a_stock_step_to_a_bucket_is_finished(run, bucket, monkeypatch):
    cli("pin", stock_run(run), 300)
    copy_checkpoint = Copier.copy_checkpoint

    def then_fail(*arguments):
        copy_checkpoint(*arguments)
        raise ck.DamagedCheckpoint("It differs.")

    with monkeypatch.context() as patch:
        patch.setattr(Copier, "copy_checkpoint", then_fail)
        assert results(run, 300, bucket, status=1) == {300: "failed"}
    assert not open_store(bucket).entries("300")
    for name, data in files_below(run / "300").items():  # as a kill before the commit leaves it
        if name != MARKER:
            open_store(bucket).write(f"300/{name}", data)
    assert results(run, 300, bucket) == {300: "copied"}
    open_store(bucket).write("200/notes.txt", b"mine")
    assert results(run, 200, bucket, status=1) == {200: "failed"}


def test_a_damaged_step_is_left_out_and_the_others_are_copied(run, tmp_path):
    save_steps(run, [1, 2], lambda step: {"w": random_bits((9000,), "uint32", step)})
    flip_bit(largest_file(run / "2"), 160_000)
    assert results(run, tmp_path / "copy", status=1) == {1: "copied", 2: "failed"}
    assert [path.name for path in (tmp_path / "copy").glob("[0-9]*")] == ["1"]


def test_a_prune_during_a_copy_spares_the_step_at_both_ends(run, tmp_path, monkeypatch):
    own_run(run)
    copy_checkpoint = Copier.copy_checkpoint

    def then_prune(copier, folder, *rest):
        copy_checkpoint(copier, folder, *rest)
        if folder == "400":
            cli("prune", run, tmp_path / "copy", "--keep-last", 1, "--yes")

    monkeypatch.setattr(Copier, "copy_checkpoint", then_prune)
    assert results(run, tmp_path / "copy") == dict.fromkeys(STEPS, "pruned") | {400: "copied", 500: "copied"}


def test_nothing_at_the_destination_is_overwritten(run, tmp_path):
    save_steps(run, [1, 2])
    save_steps(tmp_path / "other", [2])
    before = files_below(tmp_path / "other/2")
    assert "another run" in refusal("copy", run, tmp_path / "other")
    assert results(run, 1, 2, tmp_path / "other", status=1) == {1: "copied", 2: "failed"}
    assert files_below(tmp_path / "other/2") == before
    assert "inside it" in refusal("copy", run, run / "backup")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/config.json").write_text("theirs")
    (run / "config.json").write_text("ours, and longer")
    assert "keeps them: config.json" in cli("copy", run, tmp_path / "new", status=1).words
    assert (tmp_path / "new/config.json").read_text() == "theirs"
    assert "folder of runs" in refusal("copy", run, tmp_path)


def test_a_thinned_step_is_not_taken_for_the_whole_one(run, tmp_path):
    cli("copy", own_run(run), tmp_path / "backup")
    cli("prune", run, "--keep-last", 1, "--keep-every", 100, "--keep-archive-items", "params", "--yes")
    assert results(run, 100, tmp_path / "backup") == {100: "present"}
    assert results(tmp_path / "backup", 100, run, status=1) == {100: "failed"}
    cli("rm", run / "100", "--yes")
    assert results(tmp_path / "backup", 100, run) == {100: "copied"}


def test_two_versions_of_a_checkpoint_beside_the_steps_are_not_mixed(run, tmp_path):
    save_steps(run, [1])
    ck.save(run / "best", {"a": np.zeros(3), "b": np.zeros(3)})
    shutil.copytree(run / "best/a", tmp_path / "copy/best/a")  # as a killed copy leaves it
    ck.save(run / "best", {"a": np.ones(3), "b": np.ones(3)}, overwrite=True)
    with ck.Keeper(run / "ema"):
        assert "best/_METADATA" in cli("copy", run, tmp_path / "copy", "--json", status=1).json["differing_files"]
    assert not (tmp_path / "copy/best/_METADATA").exists()
    assert not list(tmp_path.glob("copy/ema/.ckptkeeper/locks/*"))


def test_stock_orbaxs_runs_and_bare_checkpoints_are_copied(run, tmp_path):
    cli("copy", stock_run(run), tmp_path / "copy")
    assert results(run, tmp_path / "copy") == dict.fromkeys([100, 200, 300], "present")
    with ocp.CheckpointManager(tmp_path / "copy") as manager:
        assert manager.restore(200, args=ocp.args.StandardRestore())["w"][0] == 200
    ck.save(tmp_path / "averaged", {"w": np.arange(5)})
    for result in ("copied", "present"):
        assert results(tmp_path / "averaged", tmp_path / "served") == {None: result}
    assert_same(ck.load(tmp_path / "served"), {"w": np.arange(5)})
    assert "something else" in refusal("copy", tmp_path / "averaged", tmp_path / "copy")


@pytest.mark.parametrize(("command", "left"), [("rm", [100, 200, 400, 500]), ("rewind", [100, 200, 300])])
def test_rm_and_rewind_ask_first(run, command, left):
    before = snapshot(own_run(run))
    assert "dry run" in cli(command, run, 300, "--dry-run", "--yes").words
    assert "--yes" in cli(command, run / "300", status=1).err
    assert snapshot(run) == before
    terminal = Terminal(*COMMAND, command, run, 300)
    terminal.expect("[y/N]")
    terminal.type("y\n")
    terminal.finish()
    assert step_folders(run) == left
    assert [one["step"] for one in cli("inspect", run, "--json").json["aside"]] == [400, 500] * (command == "rewind")


def test_rm_and_rewind_refuse_what_would_do_harm(run):
    own_run(run)
    cli("pin", run, 200)
    assert "pinned" in refusal("rm", run, 100, 200, "--yes")
    assert "Name the step" in refusal("rm", run, "--yes")
    assert "one item" in refusal("rm", run / "100/opt", "--yes")
    ck.save(run / "ema_150", {"w": np.ones(2)})
    assert "not a step" in refusal("rewind", run / "ema_150", "--yes")
    with ck.Keeper(run):
        assert "would resume from" in refusal("rm", run, "latest", "--yes", status=3)
        assert "Stop that job" in refusal("rewind", run, 100, "--yes", status=3)
    os.truncate(largest_file(run / "400/opt"), 1)
    assert "whole step" in refusal("rewind", run, 400, "--yes", status=1)
    assert "will resume from step 300" in cli("rm", run, "latest", "-n").words
    assert step_folders(run) == STEPS


def test_record_scores_a_step_for_a_live_trainer(run):
    with ck.Keeper(run, keep=ck.Keep(last=1, best=ck.Best("eval/loss"))) as keeper:
        for step in (1, 2, 3):
            keeper.save(step, items_at(step)).result()
        assert cli("record", run, 1, "eval/loss=0.31", "x=nan", "--json").json["metrics"] == {
            "eval/loss": 0.31,
            "x": None,
        }
        cli("record", run / "2", "eval/loss=0.4")
        for words in (["1"], ["1", "loss=low"], ["1", "=3"], ["9", "loss=1"], ["loss=1"]):
            refusal("record", run, *words)
        keeper.save(4, items_at(4))
    assert step_folders(run) == [1, 4]
