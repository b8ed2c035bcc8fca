"""Runs on buckets that are mounted as folders."""

import errno
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from fake_mounts import Fuse, Gcsfuse, Mountpoint, NoFolderRenames, fail
from stores import new_run
from support import ROOT, assert_same, files_below, save_steps, state_at
from terminal import cli

import ckptkeeper as ck
from ckptkeeper.run import layout
from ckptkeeper.run.documents import read_record
from ckptkeeper.run.run import Run
from ckptkeeper.storage import MARKER, drivers, open_store
from ckptkeeper.storage.mount_table import Mount
from ckptkeeper.storage.mounted import MountedStore


@pytest.fixture
def run(tmp_path):
    return tmp_path / "mnt" / "run"


@pytest.fixture
def gcsfuse(run, monkeypatch):
    return Gcsfuse(run.parent, monkeypatch)


def tiny(step):
    return {"w": state_at(step)["w"]}


def whole_steps(folder):
    steps = ck.Run(folder).steps()
    for step in steps:
        assert_same(ck.load(folder, step=step), tiny(step))
    return steps


def upload(folder, url):
    for key, data in files_below(folder).items():
        open_store(url).write(key, data)


def download(url, folder):
    store = open_store(url)
    for file in store.walk(""):
        (folder / file.key).parent.mkdir(parents=True, exist_ok=True)
        (folder / file.key).write_bytes(store.read(file.key))


@pytest.mark.parametrize(
    ("type", "source", "driver"),
    [
        ("fuse.gcsfuse", "my-bucket", drivers.GCSFUSE),
        ("fuse", "mountpoint-s3", drivers.MOUNTPOINT),
        ("fuse.juicefs", "JuiceFS:data", None),
        ("fuseblk", "/dev/sdb1", None),
        ("nfs4", "server:/home", None),
    ],
)
def test_a_mount_is_recognised_by_its_type_and_source(type, source, driver):
    assert drivers.driver_of(Mount("/", type, source)) is driver


@pytest.mark.parametrize("kind", [Gcsfuse, Fuse], ids=["gcsfuse on GKE", "unknown"])
def test_everything_works_on_a_mount_with_no_subtype(run, monkeypatch, kind):
    mount = kind(run.parent, monkeypatch, type="fuse")
    save_steps(run, [1, 2, 3, 4], tiny, keep=ck.Keep(last=3))
    cli("rm", run, 2, "--yes")
    cli("rewind", run, 3, "--yes")
    assert_same(ck.load(run / Run(open_store(run)).aside()[0].folder), tiny(4))
    save_steps(run, [4], tiny)
    with mount.elsewhere():
        (run / "4" / "ckptkeeper-contents.json").unlink()
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(lambda: tiny(0))[0], tiny(3))
    cli("copy", run, run.parent / "copy")
    assert whole_steps(run) == whole_steps(run.parent / "copy") == [3]
    for step in (1, 2):
        ck.save(run.parent / "bare", tiny(step), overwrite=True)
    assert_same(ck.load(run.parent / "bare"), tiny(2))
    cli("export", run, run.parent / "w.safetensors")
    assert_same(ck.load(run.parent / "w.safetensors"), tiny(3))
    assert sorted(os.listdir(run.parent)) == ["bare", "copy", "run", "w.safetensors"]
    assert sorted(os.listdir(run)) == [layout.PRIVATE, "3", layout.MANIFEST]


@pytest.mark.parametrize(
    ("kind", "entry", "url"),
    [
        (Mountpoint, {}, "s3://BUCKET/run,"),
        (Mountpoint, {"type": "fuse.unheard-of"}, "replace .*://BUCKET/run,"),
        (NoFolderRenames, {}, "rename a folder .*://BUCKET/run,"),
    ],
    ids=["mountpoint-s3", "no file renames", "no folder renames"],
)
def test_a_mount_that_cannot_hold_a_run_is_read_but_refuses_every_change(run, monkeypatch, kind, entry, url):
    save_steps(run, [1, 2], tiny)
    before = files_below(run.parent), sorted(run.parent.rglob("*"))
    kind(run.parent, monkeypatch, **entry)
    with pytest.raises(ck.StorageError, match=url):
        ck.Keeper(run)
    with pytest.raises(ck.StorageError, match="bucket's URL"):
        ck.save(run.parent / "new" / "bare", tiny(1))
    for command in (["rm", run, 1, "--yes"], ["copy", run, f"{run}2"], ["export", run, f"{run}.safetensors"]):
        assert "bucket's URL" in cli(*command, status=3)[1]
    assert whole_steps(run) == [1, 2]
    assert (files_below(run.parent), sorted(run.parent.rglob("*"))) == before


@pytest.mark.slow
def test_after_a_kill_at_any_change_the_mount_and_the_url_show_the_same_whole_steps(run, monkeypatch):
    NoFolderRenames(run.parent, monkeypatch, type="fuse.gcsfuse")
    save_steps(run, [1], tiny, keep=ck.Keep(last=2))
    states, one_at_a_time = [], threading.RLock()

    def watched(method):
        def call(store, key, *arguments):
            with one_at_a_time:
                result = method(store, key, *arguments)
                if not key.startswith(tuple(f"{layout.PRIVATE}/{name}" for name in ("locks", "events", "memory"))):
                    states.append(shutil.copytree(run, f"{run}-{len(states)}", ignore=shutil.ignore_patterns("locks")))
                return result

        return call

    with ck.Keeper(run) as keeper:
        keeper.save(2, tiny(2))
        keeper.wait()
        with monkeypatch.context() as patch:
            for name in ("write", "upload", "delete", "replace", "delete_empty_folders"):
                patch.setattr(MountedStore, name, watched(getattr(MountedStore, name)))
            keeper.save(3, tiny(3))
            keeper.wait()
            keeper.rewind(2)
    seen = []
    for number, state in enumerate(states):
        steps = whole_steps(state)
        is_new = tuple(steps) not in seen
        seen.append(tuple(steps))
        if (2, 3) in seen and steps == [2]:
            assert_same(ck.load(f"{state}/{Run(open_store(state)).aside()[0].folder}"), tiny(3))
        if is_new or number % 6 == 0:
            url = new_run("gs", monkeypatch)
            upload(state, url)
            assert ck.Run(url).steps() == steps
            save_steps(state, [4], tiny)
            assert whole_steps(state) == [steps[-1], 4]
    assert list(dict.fromkeys(seen)) == [(1, 2), (1, 2, 3), (2, 3), (2,)]


def test_the_format_1_run_opens_whole_even_if_a_kill_left_its_last_marker_out(run, gcsfuse):
    with gcsfuse.elsewhere():
        shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", run)
        (run / "30" / MARKER).unlink()
    assert ck.Run(run).steps() == [10, 20, 30]
    cli("verify", run)
    ck.Keeper(run).close()
    assert (run / "30" / MARKER).exists()


@pytest.mark.parametrize("backwards", [False, True])
def test_a_rename_that_release_0_1_left_half_done_is_no_step(run, gcsfuse, backwards):
    with gcsfuse.elsewhere():
        save_steps(run, [1, 2], tiny)
        (run / "2" / MARKER).unlink()
        shadow = run / layout.shadow("2", read_record(open_store(run), "2").token)
        shadow.mkdir()
    for file in [*sorted(files_below(run / "2"), reverse=backwards), None]:
        assert ck.Run(run).steps() == [1]
        if file:
            with gcsfuse.elsewhere():
                os.renames(run / "2" / file, shadow / file)
    save_steps(run, [2], tiny)
    assert whole_steps(run) == [1, 2]


@pytest.mark.parametrize(("committed_at", "steps"), [(None, []), (2, [7])], ids=["saving by URL", "renamed"])
def test_a_stock_step_without_a_marker_counts_once_it_has_its_time_of_commit(run, gcsfuse, committed_at, steps):
    with gcsfuse.elsewhere():
        (run / "7").mkdir(parents=True)
        stamps = {"init_timestamp_nsecs": 1, "commit_timestamp_nsecs": committed_at}
        (run / "7" / "_CHECKPOINT_METADATA").write_text(json.dumps(stamps))
    assert [step.step for step in Run(open_store(run)).listing().steps] == steps


def test_what_another_machine_did_is_seen_whatever_the_mount_remembers(run, gcsfuse):
    assert not run.exists()
    with gcsfuse.elsewhere():
        save_steps(run, [1, 2, 3], state_at, keep=ck.Keep(last=3))
    cli("verify", run)
    assert not (run / "1" / layout.PIN).exists() and not (run / "5").exists()
    with gcsfuse.elsewhere():
        with ck.Keeper(run, keep=ck.Keep(last=2)) as keeper:
            keeper.rewind(1)
            keeper.save(2, tiny(2))
        ck.Run(run).pin(1)
    assert_same(ck.load(run), tiny(2))
    assert Run(open_store(run)).policy() == ck.Keep(last=2)
    save_steps(run, [3], tiny)  # the mount still has the step 3 that was set aside
    with gcsfuse.elsewhere():
        save_steps(run, [5], tiny)
        assert_same(ck.load(run, step=3), tiny(3))
    assert ck.Run(run).steps() == [1, 3, 5]


def test_a_file_that_another_mount_uploaded_first_is_not_deleted(run, gcsfuse):
    class Overtaken:
        def read(self, size):
            fail(errno.ESTALE, None)  # gcsfuse reports it when the file is closed

    store = open_store(run)
    with pytest.raises(FileExistsError), store._new_file("chunk") as file:
        shutil.copyfileobj(Overtaken(), file)
    assert store.exists("chunk")


@pytest.mark.slow
@pytest.mark.parametrize("begun_by", ["mount", "URL", "URL, with release 0.1.0"])
def test_a_mount_that_hides_steps_is_refused_at_every_try(run, gcsfuse, monkeypatch, begun_by):
    url = new_run("gs", monkeypatch)
    with gcsfuse.elsewhere():
        if begun_by == "mount":
            save_steps(run, [1], tiny)
            upload(run, url)
        made_by_mount = set(run.rglob("*"))
        save_steps(url, [2], tiny)
        if "0.1.0" in begun_by:
            open_store(url).delete(".ckptkeeper/by-url.txt")
        download(url, run)
        gcsfuse.hidden = {str(path) for path in {run, *run.rglob("*")} - made_by_mount if path.is_dir()}
        if made_by_mount:
            gcsfuse.hidden.remove(str(run))
    for _ in range(3):
        with pytest.raises(ck.StorageError, match="--implicit-dirs"):
            ck.Keeper(run)
    gcsfuse.hidden.clear()
    assert whole_steps(run)[-1] == 2


def test_a_run_whose_steps_were_deleted_by_hand_is_not_taken_for_a_hidden_one(run, gcsfuse):
    save_steps(run, [1], tiny)
    with gcsfuse.elsewhere():
        shutil.rmtree(run / "1")
    assert ck.Run(run).steps() == []


def test_a_save_does_not_write_into_a_hidden_folder(run, gcsfuse):
    with gcsfuse.elsewhere():
        (run / "1").mkdir(parents=True)
        Path(run, "1", MARKER).touch()
    gcsfuse.hidden = {str(run / "1")}
    with pytest.raises(ck.StepExists, match="--implicit-dirs"):
        save_steps(run, [1], tiny)
    assert list(files_below(run / "1")) == [MARKER]


def test_an_unknown_filesystem_keeps_an_unfinished_step_out_of_stock_orbaxs_sight(run, monkeypatch):
    Fuse(run.parent, monkeypatch, type="fuse")
    shadow = layout.shadow("2", layout.new_token())
    assert open_store(run).commits.begin("2", shadow) == shadow
    assert os.listdir(run) == [shadow]


def test_a_bucket_that_reports_no_free_inodes_is_saved_to(run, monkeypatch):
    Fuse(run.parent, monkeypatch, type="fuse.rclone")
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096, 4096, *[2**38] * 3, 10**9, 0, 0, 0, 255)))
    save_steps(run, [1], tiny)
    assert whole_steps(run) == [1]
