"""A folder of mixed runs: where its space went, and the commands that take it whole."""

import os
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
from cli_runs import items_at, own_run, stock_run
from support import random_bits, save_steps, step_folders
from terminal import cli, refusal, snapshot

import ckptkeeper as ck
from ckptkeeper.cli.report import costs
from ckptkeeper.cli.report.timeline import Timeline
from ckptkeeper.cli.survey import Survey
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore


def du(path):
    return 1024 * int(subprocess.check_output(["du", "-sk", path]).split()[0])


def add_file(path, size, hours_old=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.urandom(size))
    os.utime(path, (time.time() - 3600 * hours_old,) * 2)


def linked_run(folder, steps):
    frozen = random_bits((2**19,), "uint32")
    save_steps(folder, steps, lambda step: {"frozen": frozen, "step": step}, link_unchanged=True)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    lab = tmp_path_factory.mktemp("lab")
    own_run(lab / "a/own")
    linked_run(lab / "a/linked", [1, 2, 3])
    shutil.copytree(lab / "a/linked", lab / "b/unlinked")
    stock_run(lab / "b/stock")
    for bare in ("averaged", "ema_150", "a/own/final", "hf/model.safetensors"):
        ck.save(lab / bare, {"w": np.arange(9000.0)})
    add_file(lab / "b/died/100.orbax-checkpoint-tmp-0/default/data", 300_000, hours_old=2)
    add_file(lab / "b/saving/100.orbax-checkpoint-tmp-0/default/data", 1000)
    for name in ("data/train.bin", "a/own/train.log", ".cache/file", "b/export.orbax-checkpoint-tmp-1/data"):
        add_file(lab / name, 400_000)
    (lab / "latest").symlink_to(lab / "a/own")
    return lab


@pytest.fixture
def lab(original, tmp_path):
    subprocess.run(["cp", "-a", original, tmp_path / "lab"], check=True)
    return tmp_path / "lab"


def test_totals_agree_with_du_and_everything_is_shown(lab):
    shown = cli("inspect", lab, "--json").json
    parts = {os.path.relpath(x["path"], lab): x for x in shown["runs"] + shown["checkpoints"] + shown["others"]}
    assert shown["total_bytes"] == du(lab) == shown["owners"][lab.owner()]
    assert shown["folders"] == {str(lab / name): du(lab / name) for name in "ab"}
    for name in ("a/linked", "b/unlinked", "b/stock", "b/died", "averaged", "hf", "data", ".cache"):
        assert parts[name]["total_bytes"] == du(lab / name)
    kinds = [parts[name]["kind"] for name in ("a/own/final", "hf", "b/export.orbax-checkpoint-tmp-1", "data", "b/died")]
    assert kinds == ["checkpoint", "checkpoint", "unfinished", "other", "run"]
    assert re.search(r"MiB +293.0 KiB +6 +b/\n", cli("inspect", lab).out)
    assert cli("inspect", lab / "a/own", "--json").json["total_bytes"] == du(lab / "a/own")
    assert "Other files train.log" in cli("inspect", lab / "a/own").words


def test_a_buckets_total_is_that_of_its_objects(bucket):
    store = open_store(bucket)
    for key in ("x/died/5.orbax-checkpoint-tmp-0/data", "x/died/log", "x/note", "y/z/data", "w/_METADATA"):
        store.write(key, bytes(100))
    shown = cli("inspect", bucket, "--json").json
    assert (shown["total_bytes"], shown["runs"][0]["total_bytes"], shown["runs"][0]["other_bytes"]) == (500, 200, 100)


def test_a_long_run_is_sized_by_a_sample_of_its_steps(run, monkeypatch):
    monkeypatch.setattr("ckptkeeper.cli.footprint.MOST_MEASURED", 2)
    linked_run(run, range(1, 6))
    walked, walk = [], LocalStore.walk
    monkeypatch.setattr(LocalStore, "walk", lambda store, folder: walked.append(folder) or walk(store, folder))
    assert "Size about" in cli("inspect", run).words
    assert {folder[0] for folder in walked} <= {"5"}
    for folder in (run, shutil.copytree(run, run.with_name("unlinked"))):
        assert cli("inspect", folder, "--json").json["total_bytes"] == pytest.approx(du(folder), rel=0.01)
        assert cli("inspect", folder, "--json", "--exact").json["total_bytes"] == du(folder)


def test_a_first_save_that_died_is_pruned_and_one_under_way_is_not(lab):
    assert cli("prune", lab, "--yes", "--json").json["freed_bytes"] == 300_000
    assert [len(list((lab / "b" / name).iterdir())) for name in ("died", "saving")] == [0, 1]


def test_runs_are_ranked_by_their_best_step(lab):
    cli("record", lab / "a/linked", 2, "loss=0.25", "score=1")
    ranked = cli("inspect", lab, "--metric", "loss:max", "--json").json["runs"]
    assert [(x["step"], x["value"]) for x in ranked] == [(100, 0.9), (100, 0.9), (2, 0.25)]
    assert re.search(
        r"1 0.2 200 .* a/own 2 0.2 200 .* 3 0.25 2 .* a/linked", cli("inspect", lab, "--metric", "loss").words
    )
    assert "score:max" in refusal("inspect", lab, "--metric", "score")
    assert "loss, score" in refusal("inspect", lab, "--metric", "los")


def test_adopt_and_pin_take_a_folder(lab):
    before = snapshot(lab)
    planned = cli("prune", lab / "b", "--keep-last", 1, "-n", "--json").json["adoptable_bytes"]
    assert "--recursive" in refusal("adopt", lab / "b", "--keep-last", 1)
    assert cli("adopt", lab / "b", "--keep-last", 1, "-n", "--json").json["reclaimable_bytes"] == planned > 0
    assert snapshot(lab) == before
    assert "Adopted 3 steps" in cli("adopt", lab / "b", "--keep-last", 1, "-r").words
    out, err = cli("pin", lab, 100)
    assert ("100 of a/own" in out, "100 of b/stock" in out, "no step 100: " in err) == (True, True, True)
    cli("prune", lab, "--yes")
    assert [step_folders(lab / "b" / name) for name in ("stock", "unlinked")] == [[100, 300], [1, 2, 3]]
    assert "No run below" in refusal("unpin", lab, 77)


def test_only_idle_runs_lose_their_last_steps_other_items(tmp_path, monkeypatch):
    with monkeypatch.context() as past:
        past.setattr("ckptkeeper.saving.commit.time.time", lambda now=time.time: now() - 86400)
        for name in ("done", "pinned", "requeued"):
            save_steps(tmp_path / name, [1, 2], items_at, keep=ck.Keep(last=2))
    save_steps(tmp_path / "recent", [1, 2], items_at)
    cli("pin", tmp_path / "pinned", 2)
    command = ["prune", tmp_path, "--idle-for", "12h", "--keep-last", 1, "--thin-last", "params", "--yes"]
    with ck.Keeper(tmp_path / "requeued"):
        assert "--recursive" in refusal("prune", tmp_path, "--thin-last", "params", "--yes")
        assert "Nothing to prune" in cli("prune", tmp_path / "requeued", "--thin-last", "params", "--yes").words
        assert "no item 'weights'" in cli("prune", tmp_path / "done", "--thin-last", "weights", "--yes").words
        assert "but not resumed" in cli(*command, "-r").words
        assert "Nothing to prune" in cli(*command, "-r").words
    left = {run.name: (step_folders(run), len(ck.load(run))) for run in tmp_path.iterdir()}
    assert left == {"done": ([2], 1), "pinned": ([2], 2), "requeued": ([1, 2], 2), "recent": ([1, 2], 2)}


def test_the_report_takes_a_folder(lab):
    page = cli("report", lab, "-o", "-").out
    assert all(text in page for text in ("<summary>b/stock</summary>", "Disk use", "Between jobs", "<td>averaged</td>"))
    assert page.count('id="disk"') == 1


def test_disk_use_and_lost_time_follow_from_the_history(run):
    save_steps(run, [30], items_at)
    shutil.rmtree(run / ".ckptkeeper/events")
    shutil.rmtree(run / ".ckptkeeper/memory", ignore_errors=True)
    editor = Run(open_store(run))
    save = {"stall_seconds": 2, "duration_seconds": 2, "host_bytes": 50, "linked_bytes": 50}
    for seconds, kind, details in [
        (1000, "open", {}),
        (1100, "save", {"step": 10, **save}),
        (1200, "save", {"step": 20, **save}),
        (1200, "delete", {"step": 10, "bytes": 100}),
        (1500, "open", {}),
        (1510, "resume", {"step": 20}),
        (1600, "save", {"step": 30, **save}),
        (1600, "delete", {"step": 20, "bytes": 100}),
    ]:
        editor.note(kind, time=seconds, **details)
    editor.memory.add("sample", time=1260)
    editor.memory.flush()
    survey = Survey(editor)
    assert costs.lost_time(Timeline(survey)) == (6, 60, 10, 240, 600)
    size = survey.steps[0].size
    assert [used for _, used in costs.disk_use(survey, Timeline(survey))] == [100, 150, 100, 100 + size / 2, size]
