"""What a distant run costs: how many operations are made, and which are in flight together. Nothing is timed."""

import itertools
import json
import os
import threading
import types
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace
from support import assert_same, save_steps, state_at
from terminal import cli

import ckptkeeper as ck
from ckptkeeper.errors import StorageError
from ckptkeeper.run.documents import update_record
from ckptkeeper.run.layout import RECORD
from ckptkeeper.storage import local, mount_table, open_store
from ckptkeeper.storage.local import LocalStore


@pytest.fixture
def nfs(monkeypatch):
    monkeypatch.setattr(mount_table, "filesystem_type", lambda path: "nfs4")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def meeting(monkeypatch):
    """Makes the first `count` calls of a function on paths with `text` wait for each other."""
    meetings = []

    def arrange(function, text, count):
        real, barrier, arrivals = getattr(os, function), threading.Barrier(count, timeout=20), itertools.count()
        met = threading.Event()
        meetings.append(met)

        def call(path, *arguments, **options):
            if text in str(path) and next(arrivals) < count:
                barrier.wait()
                met.set()
            return real(path, *arguments, **options)

        monkeypatch.setattr(os, function, call)

    yield arrange
    assert all(met.is_set() for met in meetings)


def six_arrays(step):
    return {f"leaf{at}": np.full(3, step) for at in range(6)}


def test_a_folder_is_remote_by_its_type_or_while_every_open_is_slow(run, monkeypatch):
    clock = iter([0, 0.005, 0, 0.004, 0, 0.00002, 0, 0.3])
    monkeypatch.setattr(local, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(mount_table, "filesystem_type", lambda path: "fuse")
    store = LocalStore(str(run))
    for expected in (0, 16, 16, 0):
        assert store.small_file_threads == expected
        store.entries("")
    assert store.small_file_threads == 0
    monkeypatch.setattr(mount_table, "filesystem_type", lambda path: "nfs4")
    assert LocalStore(str(run)).small_file_threads == LocalStore(str(run)).threads == 16


def test_older_records_are_read_once_by_a_job_and_never_by_a_load(run, nfs, monkeypatch):
    save_steps(run, range(1, 5))
    reads, read = Counter(), LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda store, key, *rest: reads.update([key]) or read(store, key, *rest))
    assert_same(ck.load(run), state_at(4))
    assert_same(ck.load(run, step=2), state_at(2))
    assert reads[f"1/{RECORD}"] == reads[f"3/{RECORD}"] == 0
    with ck.Keeper(run) as keeper:
        assert keeper.resume(state_at(0))[1] == 4
        assert keeper.steps() == [1, 2, 3, 4]
    assert reads[f"1/{RECORD}"] == reads[f"3/{RECORD}"] == 1


def test_a_step_that_is_damaged_between_opening_and_resuming_is_passed_over(run, nfs):
    save_steps(run, [1, 2])
    with ck.Keeper(run) as keeper:
        (run / "2" / RECORD).write_bytes(b"{")
        assert_same(keeper.resume(state_at(0)), (state_at(1), 1))


def test_a_step_that_is_thinned_between_opening_and_resuming_is_never_resumed(run, nfs):
    def items(step):
        return ck.Items(params=state_at(step), moments=state_at(step))

    save_steps(run, [1, 2], items)
    with ck.Keeper(run) as keeper:  # as by a prune of the last step that began just before
        thinned = {"items": {"params": 1}, "dropped_items": ["moments"]}
        update_record(open_store(run), "2", lambda record: replace(record, **thinned))
        assert_same(keeper.resume(items(0), partial=True), (items(1), 1))


def test_the_train_loop_waits_for_four_file_operations(run, nfs, monkeypatch):
    """The free space; and the claim, which takes a miss, its folder and itself. Three checks go on other threads."""
    calls = []

    def counted(name, real):
        def call(path, *arguments, **options):
            if str(path).startswith(str(run.parent)) and threading.current_thread() is threading.main_thread():
                calls.append(name)
            return real(path, *arguments, **options)

        return call

    with ck.Keeper(run) as keeper:
        keeper.save(1, state_at(1)).result()
        with monkeypatch.context() as patch:
            for name in ("open", "stat", "lstat", "statvfs", "scandir", "listdir", "mkdir", "unlink"):
                patch.setattr(os, name, counted(name, getattr(os, name)))
            keeper.save(2, state_at(2))
    assert calls == ["statvfs", "open", "mkdir", "open"]


def test_a_save_writes_together_and_its_prune_checks_and_deletes_together(run, nfs, meeting):
    save_steps(run, range(1, 4), six_arrays)
    meeting("open", "/zarr.json", 6)
    meeting("rmdir", "leaf", 6)
    meeting("lstat", "/_CHECKPOINT_METADATA", 2)
    save_steps(run, [4], six_arrays, keep=ck.Keep(last=3))
    assert sorted(os.listdir(run)) == [".ckptkeeper", "2", "3", "4", "ckptkeeper.json"]


def test_inspect_reads_a_runs_records_and_a_folders_runs_together(run, nfs, meeting):
    for name in "abc":
        save_steps(run / name, range(1, 4))
    meeting("open", "/ckptkeeper.json", 3)
    meeting("open", RECORD, 9)
    assert [one["resume_step"] for one in json.loads(cli("inspect", run, "--json").out)["runs"]] == [3, 3, 3]


@pytest.mark.parametrize("kind", ["ext4", "nfs4"])
def test_walking_measuring_and_deleting_agree_at_any_distance(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(mount_table, "filesystem_type", lambda path: kind)
    store, outside = LocalStore(str(tmp_path / "run")), LocalStore(str(tmp_path / "outside"))
    outside.write("precious", b"kept")
    keys = [f"5/{folder}/{inner}/file" for folder in range(3) for inner in range(7)]
    for key in keys:
        store.write(key, bytes(5000))
    store.link(keys[0], "5/0/twin")
    os.symlink(outside.url, store.path("5/1/link"))
    assert sorted(file.key for file in store.walk("5")) == sorted([*keys, "5/0/twin", "5/1/link"])
    blocks = {(info := path.lstat()).st_ino: info.st_blocks for path in (tmp_path / "run").rglob("*")}
    assert store.measure("5", set()) == 512 * sum(blocks.values())

    def refuse_one(name, real=os.unlink, **options):
        if name == "twin":
            raise PermissionError(13, "Permission denied")
        real(name, **options)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="run/5: Permission denied"):
        patch.setattr(os, "unlink", refuse_one)
        store.delete_tree("5")
    assert [file.key for file in store.walk("")] == ["5/0/twin"]
    store.delete_tree("5")
    assert (store.entries(""), outside.read("precious")) == ([], b"kept")
