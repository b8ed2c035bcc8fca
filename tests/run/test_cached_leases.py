"""Leases on filesystems that answer from a cache. The clock is simulated."""

import errno
import os
import time
from types import SimpleNamespace

import pytest
from fake_mounts import Fuse, Gcsfuse, fail, real
from support import save_steps, state_at

import ckptkeeper as ck
from ckptkeeper.run import layout, lease
from ckptkeeper.storage import open_store


@pytest.fixture
def run(tmp_path):
    return tmp_path / "mnt" / "run"


@pytest.fixture
def clock(monkeypatch):
    """Sleeping advances `passed`, and calls `meanwhile`."""
    start = time.time()

    def sleep(seconds):
        clock.passed += seconds
        clock.meanwhile()

    clock = SimpleNamespace(passed=0, meanwhile=lambda: None, sleep=sleep)
    clock.monotonic, clock.time = lambda: clock.passed, lambda: start + clock.passed
    monkeypatch.setattr(lease, "time", clock)
    return clock


def held_elsewhere(run, kind, clock):
    """Makes the file of another machine's lease, as release 0.1.0 does too. Returns its heartbeat."""
    path = run / layout.LOCKS / f"{kind}~node7~42~1700000000~00000000~00000000~0123456789ab"
    os.close(real.open(path, os.O_CREAT))
    return lambda: real.utime(path, (clock.time(), clock.time()))


@pytest.fixture
def gcsfuse(run, monkeypatch):
    mount = Gcsfuse(run.parent, monkeypatch)
    save_steps(run, [1], keep=ck.Keep(last=1))
    return mount


def test_a_live_writer_keeps_its_run_and_a_dead_one_loses_it_as_soon_as_on_a_disk(run, gcsfuse, clock):
    clock.meanwhile = held_elsewhere(run, lease.WRITER, clock)
    with pytest.raises(ck.RunLocked, match="process 42 on node7"):
        ck.Keeper(run, lock_timeout=20)
    died, clock.meanwhile = clock.passed, lambda: None
    save_steps(run, [2], lock_timeout=0)
    assert lease.SILENCE_SECONDS <= clock.passed - died < lease.SILENCE_SECONDS + 1


@pytest.mark.parametrize("kind", [lease.reader(1), lease.Position(1).kind])
def test_a_step_stays_for_a_reader_whose_lease_the_mount_saw_long_ago(run, gcsfuse, clock, kind):
    clock.meanwhile = held_elsewhere(run, kind, clock)
    assert lease.holders(open_store(run))[0].is_alive(open_store(run))
    clock.sleep(3600)
    save_steps(run, [2])
    assert ck.Run(run).steps() == [1, 2]
    clock.meanwhile = lambda: None
    clock.sleep(3600)
    save_steps(run, [3])
    assert ck.Run(run).steps() == [3]


def test_a_superseded_writer_is_fenced_although_the_mount_remembers_its_lease(run, gcsfuse):
    keeper = ck.Keeper(run)
    (path,) = (run / layout.LOCKS).iterdir()
    real.unlink(path)
    assert path.exists()
    with pytest.raises(ck.RunLocked):
        keeper.save(2, state_at(2))
    assert ck.Run(run).steps() == [1]


def test_a_commit_is_cancelled_although_the_mount_remembers_its_claim(run, gcsfuse):
    store = open_store(run)
    store.commits.begin("2", "shadow")
    (claim,) = store.walk("shadow")
    real.unlink(store.path(claim.key))
    with pytest.raises(FileNotFoundError):
        store.commits.publish("2", "shadow")


def test_on_rclone_a_heartbeat_that_shows_five_minutes_late_still_counts(run, monkeypatch, clock):
    Fuse(run.parent, monkeypatch, type="fuse.rclone")
    save_steps(run, [1])
    beat = held_elsewhere(run, lease.WRITER, clock)
    clock.meanwhile = lambda: clock.passed > 300 and beat()
    with pytest.raises(ck.RunLocked):
        ck.Keeper(run, lock_timeout=0)


def test_a_lease_beats_on_a_mount_that_ignores_utime(run, monkeypatch):
    class Timeless(Fuse):
        def os_utime(self, path, *times):
            pass

    Timeless(run.parent, monkeypatch)
    store = open_store(run)
    store.write("lease", b"")
    real.utime(run / "lease", (0, 0))
    store.touch("lease")
    assert store.modified("lease") > 0
    store.delete("lease")
    with pytest.raises(FileNotFoundError):
        store.touch("lease")


def test_a_superseded_writer_is_fenced_although_nfs_remembers_the_name(run, monkeypatch):
    """NFS answers `stat` from its cache, and asks the server at each `open`."""
    held = lease.Lease.exclusive(open_store(run), lease.WRITER, 0)
    path = str(run / held.holder.key)
    status = os.stat(path)
    os.unlink(path)
    monkeypatch.setattr(os, "stat", lambda file, **options: status if file == path else real.stat(file, **options))
    with pytest.raises(ck.RunLocked):
        held.check()
    held.release()


def test_a_superseded_writer_is_fenced_although_rclone_still_lists_its_lease(run, monkeypatch):
    """Reading the bytes of a file that has gone from the bucket gives EIO."""
    Fuse(run.parent, monkeypatch, type="fuse.rclone")
    monkeypatch.setattr("ckptkeeper.storage.os_errors._FIRST_PAUSE_SECONDS", 0)
    held = lease.Lease.exclusive(open_store(run), lease.WRITER, 0)
    monkeypatch.setattr(os, "pread", lambda *_: fail(errno.EIO, None))
    with pytest.raises(ck.StorageError):
        held.check()
    held.release()
