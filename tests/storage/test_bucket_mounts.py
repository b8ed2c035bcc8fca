"""gcsfuse and s3fs look like local folders, but rename one file at a time."""

import os
import shutil
from pathlib import Path

import pytest
from support import assert_same, files_below, save_steps, state_at

import ckptkeeper as ck
from ckptkeeper.run import layout
from ckptkeeper.run.run import Run
from ckptkeeper.storage import mount_table, open_store


@pytest.fixture(params=["sorted, each moved", "reversed, all copied first"])
def interruptions(request, run, monkeypatch):
    """Makes `run` a bucket mount. Fills with copies of it, as a kill at each point of each rename would leave it."""
    copies = []

    def snapshot():
        copies.append(shutil.copytree(run, f"{run}-{len(copies)}", ignore=shutil.ignore_patterns("locks")))

    def rename(source, target):
        files = sorted(files_below(source), reverse=request.param.startswith("reversed"))
        steps = [(act, file) for file in files for act in ("copy", "delete")]
        os.mkdir(target)
        for act, file in steps if request.param.endswith("moved") else sorted(steps, key=lambda step: step[0]):
            snapshot()
            if act == "copy":
                Path(target, file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path(source, file), Path(target, file))
            else:
                Path(source, file).unlink()
        snapshot()
        shutil.rmtree(source)
        snapshot()

    def start():
        monkeypatch.setattr(os, "rename", rename)
        return copies

    monkeypatch.setattr(mount_table, "filesystem_type", lambda path: "fuse.gcsfuse")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return start


def tiny(step):
    return {"w": state_at(step)["w"]}


def whole_steps(folder):
    steps = Run(open_store(folder)).listing().steps
    for step in steps:
        assert_same(ck.load(folder, step=step.step), tiny(step.step))
    return [step.step for step in steps]


def test_an_interrupted_commit_or_deletion_is_no_step_and_loses_none(run, interruptions, monkeypatch):
    save_steps(run, [1], tiny, keep=ck.Keep(last=1))
    rename, copies = os.rename, interruptions()
    save_steps(run, [2], tiny)
    monkeypatch.setattr(os, "rename", rename)
    found = [whole_steps(copy) for copy in copies]
    commit = len(copies) // 2
    assert commit > 15 and all(steps == [1] for steps in found[: commit - 1]) and found[commit - 1] == [1, 2]
    assert all(steps == [2] for steps in found[commit:])
    for copy, steps in zip(copies, found, strict=True):
        save_steps(copy, [step := steps[-1] + 1], tiny)
        assert sorted(os.listdir(copy)) == [layout.PRIVATE, str(step), layout.MANIFEST]


def test_an_interrupted_rewind_is_no_step_and_keeps_the_step_it_sets_aside(run, interruptions):
    save_steps(run, [1, 2], tiny)
    copies = interruptions()
    with ck.Keeper(run) as keeper:
        keeper.rewind(1)
    assert len(copies) > 15
    for copy in copies:
        assert whole_steps(copy) == [1]
        (aside,) = Run(open_store(copy)).aside()
        assert_same(ck.load(f"{copy}/{aside.folder}"), tiny(2))
