"""A crash after every system call of a save, a prune, a thinning and an edit, with and without what was not synced."""

import os
import re
import shutil

import numpy as np
import pytest
from crashing import Disk
from support import assert_same, step_folders

import ckptkeeper as ck
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store

ARCHIVE = ck.Keep(last=1, every=10, archive_items="params")


def items_at(step):
    return ck.Items(params={"w": np.full(4, step), "frozen": np.arange(20.0)}, moments=np.full(2, -step))


def save(keeper, disk, step):
    keeper.save(step, items_at(step)).result()
    disk.promise(newest=step, saved=(*disk.facts.get("saved", ()), step))


def first_save(run, disk):
    with disk.watching(), ck.Keeper(run, keep=ARCHIVE) as keeper:
        disk.promise(policy=ARCHIVE)
        keeper.track(data=np.random.default_rng(0))
        save(keeper, disk, 1)


def save_and_prune(run, disk, **settings):
    with ck.Keeper(run, keep=ARCHIVE, **settings) as keeper:
        keeper.save(1, items_at(1))
        keeper.wait()
        (run / "notes").mkdir()
        (run / "notes" / "mine.txt").write_text("mine")
        with disk.watching():
            disk.promise(newest=1, saved=(1,), policy=ARCHIVE, notes=True)
            save(keeper, disk, 2)
            keeper.wait()


def save_with_links_and_prune(run, disk):
    save_and_prune(run, disk, link_unchanged=True)
    assert os.listdir(run / "2" / "params" / "frozen")


def save_through_scratch_and_prune(run, disk):
    save_and_prune(run, disk, link_unchanged=True, compression="max", host_budget=0, **scratch_beside(run))
    assert list(run.with_name("scratch").glob("*/*/newest/*"))


def scratch_beside(run):
    return {"scratch": run.with_name("scratch"), "scratch_budget": "1MiB"}


def save_and_thin(run, disk):
    with ck.Keeper(run, keep=ARCHIVE) as keeper:
        keeper.save(10, items_at(10))
        keeper.wait()
        with disk.watching():
            disk.promise(newest=10, saved=(10,), kept=(10,))
            save(keeper, disk, 11)
            keeper.wait()
    assert not (run / "10" / "moments").exists()


def pin_record_and_rewind(run, disk):
    with ck.Keeper(run) as keeper:
        for step in (1, 2, 3):
            keeper.save(step, items_at(step))
        keeper.wait()
        with disk.watching():
            disk.promise(newest=1, kept=(1,), somewhere=(2, 3))
            keeper.pin(1)
            disk.promise(pinned=1)
            keeper.record(1, {"loss": 0.5})
            disk.promise(metrics={"loss": 0.5})
            keeper.rewind(1)
            disk.promise(exactly=1)


def check_promises(crash, folder):
    crash.leave_in(folder)
    path, facts = folder / "run", crash.facts
    run = Run(open_store(path))
    steps = {step.step: step for step in run.listing().steps}
    for number, step in steps.items():
        expected = items_at(number)
        assert_same(ck.load(path, step=number), ck.Items(params=expected["params"]) if step.thinned else expected)
    assert steps.keys() >= set(facts.get("kept", ())), "a step that the policy keeps is lost"
    recorded = {event["step"] for event in run.events.read() if event["kind"] == "delete"}
    assert steps.keys() | recorded >= set(facts.get("saved", ())), "a step went without a record of it"
    if "some" not in crash.kind:  # which would tear a rename between two folders in half, as no filesystem does
        assert steps.keys() | {one.step for one in run.aside()} >= set(facts.get("somewhere", ())), "a rewind lost it"
    assert "policy" not in facts or (run.policy() == facts["policy"] and run.events.read())
    assert "pinned" not in facts or steps[facts["pinned"]].pinned
    assert "metrics" not in facts or steps[1].metrics == facts["metrics"]

    scratch = scratch_beside(path) if (folder / "scratch").exists() else {}
    with ck.Keeper(path, keep=ARCHIVE, **scratch) as keeper:
        state, done = keeper.resume(items_at(0))
        assert done >= facts.get("newest", 0) and done == facts.get("exactly", done), "a committed step is lost"
        assert_same(state, items_at(done))
        keeper.save(done + 1, items_at(done + 1))
    kept = {number for number, step in steps.items() if step.pinned or number == 10}
    assert step_folders(path) == sorted({*kept, done + 1})
    assert [name for name in os.listdir(path) if "tmp" in name or "draft" in name] == []
    assert not (path / "10" / "moments").exists()
    assert "notes" not in facts or (path / "notes" / "mine.txt").read_text() == "mine"


def crash_everywhere(scenario, tmp_path, **options):
    (tmp_path / "disk").mkdir()
    disk = Disk(tmp_path / "disk", **options)
    scenario(tmp_path / "disk" / "run", disk)
    for crash in disk.crashes:
        try:
            check_promises(crash, tmp_path / "crashed")
        except (AssertionError, ck.CheckpointError) as error:
            raise AssertionError(f"After {crash.after}, {crash.kind}, with {crash.facts}: {error}") from error
        shutil.rmtree(tmp_path / "crashed")
    return disk


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch, small_chunks):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize(
    "scenario",
    [
        first_save,
        save_and_prune,
        save_with_links_and_prune,
        save_through_scratch_and_prune,
        save_and_thin,
        pin_record_and_rewind,
    ],
)
def test_the_promises_hold_after_a_crash_at_every_storage_operation(scenario, tmp_path):
    disk = crash_everywhere(scenario, tmp_path)
    print(f"{disk.calls} calls, {len(disk.crashes)} distinct crashes")
    assert disk.calls > 20 and len({crash.kind for crash in disk.crashes}) > 1


@pytest.mark.parametrize(
    "unsynced",
    [r"/w/c\.0$", r"/w$", r"/params$", r"/_METADATA$", r"step\.json$", r"tmp-\d+$", r"/run$", r"/disk$", r"\.draft$"],
)
def test_the_model_notices_a_missing_sync(unsynced, tmp_path):
    with pytest.raises(AssertionError, match="a power cut"):
        crash_everywhere(first_save, tmp_path, skip_sync=re.compile(unsynced).search)
