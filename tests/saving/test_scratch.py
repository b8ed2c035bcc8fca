"""`scratch=`: a buffer on the way out, and a cache on the way back."""

import errno
import os
import shutil
import signal
import stat
import tempfile
import threading
import time
from collections import namedtuple
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, files_below, flip_bit, start_python, step_folders

import ckptkeeper as ck
from ckptkeeper.memory.limits import Limit
from ckptkeeper.memory.projection import Demand, project
from ckptkeeper.storage import Space
from ckptkeeper.storage.bucket import BucketStore
from ckptkeeper.storage.local import LocalStore
from ckptkeeper.storage.scratch import NamelessFile, ScratchRoom
from ckptkeeper.units import GiB, KiB, MiB

CHUNK = 256 * KiB
SIZE = 8 * CHUNK + 10 * 64 * 4


def state_at(step):
    """Eight chunks with a file each, which compress, and a pack. Half of the chunks are frozen."""
    values = np.random.default_rng(0).integers(0, 9, 4 * CHUNK // 4).astype(np.float32)
    return {"frozen": values, "trained": values + step, "small": [np.full(64, step, np.float32)] * 10}


@pytest.fixture(autouse=True)
def chunks_of_256_kib(monkeypatch):
    monkeypatch.setattr("ckptkeeper.saving.saver.LARGEST_CHUNK", CHUNK)


@pytest.fixture
def scratch(tmp_path):
    return tmp_path / "scratch"


@pytest.fixture
def open_keeper(run, scratch):
    defaults = {"host_budget": 0, "scratch": scratch, "scratch_budget": "64MiB", "compression": "max"}
    return lambda directory=run, **settings: ck.Keeper(directory, **defaults | settings)


class Link:
    """Stands between the Keeper and its run: it counts the bytes of chunks that are read, and can hold up writes."""

    def __init__(self, monkeypatch, run):
        self.fetched, self.is_open = 0, threading.Event()
        self.is_open.set()
        write, read, read_into = LocalStore.write, LocalStore.read, LocalStore.read_into

        def holds_chunks(store, key):
            return store.url == str(run) and ("/c." in key or "-pack-" in key)

        def slow_write(store, key, data):
            assert not holds_chunks(store, key) or self.is_open.wait(30)
            write(store, key, data)

        def counted(method, size):
            def call(store, key, *arguments):
                result = method(store, key, *arguments)
                self.fetched += size(result) * holds_chunks(store, key)
                return result

            return call

        monkeypatch.setattr(LocalStore, "write", slow_write)
        monkeypatch.setattr(LocalStore, "read", counted(read, len))
        monkeypatch.setattr(LocalStore, "read_into", counted(read_into, int))


@pytest.fixture
def link(monkeypatch, run):
    link = Link(monkeypatch, run)
    yield link
    link.is_open.set()


def copies(scratch):
    return sorted(path for path in Path(scratch).rglob("*") if path.is_file())


def open_in(scratch):
    """The status of each file and folder in scratch that this process has open."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # another thread has closed it
            status = link.stat()
            if os.readlink(link).startswith(str(scratch)) and os.path.samestat(status, link.stat()):
                found.append(status)
    return found


def held_open(scratch):
    """The bytes of this process's nameless files in scratch."""
    return sum(status.st_size for status in open_in(scratch) if stat.S_ISREG(status.st_mode) and not status.st_nlink)


def stored_chunks(step_folder):
    return sorted(data for name, data in files_below(step_folder).items() if "/c." in name or "-pack-" in name)


def fetched_by_resume(open_keeper, link, step, **settings):
    link.fetched = 0
    with open_keeper(**settings) as keeper:
        state, done = keeper.resume(state_at(0))
    assert done == step
    assert_same(state, state_at(step))
    return link.fetched


def test_the_loop_waits_only_for_scratch_and_the_step_exists_only_once_it_is_in_the_run(open_keeper, link, run):
    with open_keeper() as keeper:
        link.is_open.clear()
        state = state_at(1)
        handle = keeper.save(1, state)
        state["trained"][:] = -1
        assert not handle.done() and keeper.steps() == [] and step_folders(run) == []
        link.is_open.set()
        assert handle.result().bytes_by_place == {"linked": 0, "device": 0, "host": 0, "scratch": SIZE, "direct": 0}
    assert_same(ck.load(run), state_at(1))


@pytest.mark.parametrize("host_budget", [0, "auto"])
@pytest.mark.parametrize("compression", ["none", "max"])
def test_the_newest_steps_files_stay_and_a_resume_fetches_none(
    open_keeper, link, run, scratch, host_budget, compression
):
    with open_keeper(host_budget=host_budget, compression=compression) as keeper:
        for step in (1, 2):
            keeper.save(step, state_at(step))
    assert sorted(path.read_bytes() for path in copies(scratch)) == stored_chunks(run / "2")
    assert held_open(scratch) == 0
    assert fetched_by_resume(open_keeper, link, 2) == 0
    assert fetched_by_resume(open_keeper, link, 2, scratch=None) >= sum(map(len, stored_chunks(run / "2")))


def swap(paths):
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)


@pytest.mark.parametrize(
    "harm",
    [
        lambda paths: [flip_bit(path, 200) for path in paths],
        lambda paths: [os.truncate(path, 100) for path in paths],
        lambda paths: [path.write_bytes(path.read_bytes() + b"more") for path in paths],
        lambda paths: [(path.unlink(), path.mkdir()) for path in paths],
        lambda paths: [(path.unlink(), os.mkfifo(path)) for path in paths],
        lambda paths: shutil.rmtree(paths[0].parents[3]),
        swap,
    ],
)
def test_the_runs_copy_is_used_whatever_has_happened_to_scratch(open_keeper, link, run, scratch, harm):
    with open_keeper(compression="none") as keeper:
        keeper.save(1, state_at(1))
    harm(copies(scratch))
    assert SIZE <= fetched_by_resume(open_keeper, link, 1) < SIZE + CHUNK
    with open_keeper() as keeper:
        keeper.save(2, state_at(2))
    assert fetched_by_resume(open_keeper, link, 2) < CHUNK


def test_stale_copies_serve_only_the_chunks_that_have_not_changed(open_keeper, link, tmp_path):
    for step, node in ((1, tmp_path / "first"), (2, tmp_path / "second")):
        with open_keeper(scratch=node, compression="none") as keeper:
            keeper.save(step, state_at(step))
    assert 4 * CHUNK < fetched_by_resume(open_keeper, link, 2, scratch=tmp_path / "first") < 5 * CHUNK


def test_a_purge_during_a_save_loses_nothing(open_keeper, link, run, scratch):
    with open_keeper() as keeper:
        link.is_open.clear()
        keeper.save(1, state_at(1))
        shutil.rmtree(scratch)
        link.is_open.set()
        keeper.wait()
        assert_same(ck.load(run), state_at(1))
        assert keeper.save(2, state_at(2)).result().bytes_by_place["scratch"] == SIZE
    assert fetched_by_resume(open_keeper, link, 2) == 0


@pytest.mark.parametrize("failing", ["posix_fallocate", "pwrite"])
def test_what_a_full_disk_refuses_goes_direct(open_keeper, run, scratch, monkeypatch, failing):
    real, calls = getattr(os, failing), []

    def fills_up(*arguments):
        calls.append(arguments)
        if len(calls) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, failing, fills_up)
    with open_keeper() as keeper:
        places = keeper.save(1, state_at(1)).result().bytes_by_place
    assert places["scratch"] and places["direct"] and held_open(scratch) == 0
    assert_same(ck.load(run), state_at(1))


def test_a_disk_that_returns_other_bytes_fails_the_save_and_is_not_used_again(open_keeper, run, scratch, monkeypatch):
    monkeypatch.setattr(NamelessFile, "write", lambda *_: None)
    with open_keeper() as keeper:
        with pytest.raises(ck.StorageError, match=r"has lost a part.*wrong checksum"):
            keeper.save(1, state_at(1)).result()
        assert keeper.steps() == [] and held_open(scratch) == 0
        assert keeper.save(1, state_at(1)).result().bytes_by_place["direct"] == SIZE
    assert_same(ck.load(run), state_at(1))


@pytest.mark.parametrize("budget", [0, 3 * CHUNK, 9 * CHUNK, 12 * CHUNK])
def test_scratch_budget_is_never_exceeded(open_keeper, run, scratch, monkeypatch, budget):
    write, lock, usage = LocalStore.write, threading.Lock(), []

    def measuring(store, key, data):
        with lock, suppress(FileNotFoundError):
            usage.append(sum(path.stat().st_size for path in copies(scratch)) + held_open(scratch))
        write(store, key, data)

    monkeypatch.setattr(LocalStore, "write", measuring)
    with open_keeper(scratch_budget=budget, compression="none") as keeper:
        for step in (1, 2):
            places = keeper.save(step, state_at(step)).result().bytes_by_place
            assert min(SIZE, budget - 2 * CHUNK) <= places["scratch"] <= budget
    assert budget - 2 * CHUNK <= max(usage) <= budget
    assert_same(ck.load(run), state_at(2))


def test_by_default_a_fifth_of_the_disk_stays_free(open_keeper, run, scratch, monkeypatch):
    total, others = 100 * CHUNK, 75 * CHUNK

    def free():
        with suppress(FileNotFoundError):
            return total - others - sum(path.stat().st_size for path in copies(scratch)) - held_open(scratch)
        return free()

    space = LocalStore.space
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(total, free()))
    monkeypatch.setattr(LocalStore, "space", lambda store: Space(free()) if store.url == str(scratch) else space(store))
    monkeypatch.setattr("ckptkeeper.storage.scratch.folder._device", hash)
    with open_keeper(scratch_budget="auto", compression="none") as keeper:
        for step in (1, 2):
            assert 3 * CHUNK < keeper.save(step, state_at(step)).result().bytes_by_place["scratch"] < 5 * CHUNK
            assert total // 5 <= free() < total - others


def test_scratch_on_the_runs_own_disk_gives_way_to_the_run(open_keeper, run, scratch, monkeypatch):
    with open_keeper(compression="none") as keeper:
        keeper.save(1, state_at(1)).result()
        needed = keeper.preflight(state_at(2)).disk_bytes
        monkeypatch.setattr(LocalStore, "space", lambda _: Space(needed - len(copies(scratch))))
        assert keeper.save(2, state_at(2)).result().bytes_by_place["direct"] == SIZE
    assert copies(scratch) == []


def test_linked_chunks_stay_in_scratch_and_reach_a_new_node_with_its_resume(open_keeper, link, run, tmp_path):
    for steps, node in (((1, 2), tmp_path / "first"), ((3, 4), tmp_path / "second")):
        with open_keeper(scratch=node, link_unchanged=True) as keeper:
            keeper.resume(state_at(0))
            reports = [keeper.save(step, state_at(step)).result() for step in steps]
        assert reports[-1].bytes_by_place["linked"] == 4 * CHUNK
        assert sorted(path.read_bytes() for path in copies(node)) == stored_chunks(run / str(steps[-1]))
        assert fetched_by_resume(open_keeper, link, steps[-1], scratch=node) == 0


def test_a_save_on_preemption_skips_scratch(open_keeper, run, scratch):
    reports = []
    with pytest.raises(ck.Preempted), open_keeper(signals="USR1", on_save=reports.append) as keeper:
        keeper.maybe_save(1, state_at(1))
        signal.raise_signal(signal.SIGUSR1)
        keeper.maybe_save(2, state_at(2))
    assert [report.bytes_by_place["direct"] for report in reports] == [SIZE] and copies(scratch) == []
    assert_same(ck.load(run), state_at(2))


def test_jobs_share_a_scratch_and_only_the_copies_of_ended_ones_give_way(open_keeper, link, scratch, tmp_path):
    (scratch / "mine").mkdir(parents=True)
    (scratch / "mine" / "notes").write_text("not ckptkeeper's")
    with open_keeper(compression="none") as keeper:
        keeper.save(1, state_at(1)).result()
        first = set(copies(scratch))
        with open_keeper(tmp_path / "other", scratch_budget=12 * CHUNK, compression="none") as other:
            other.save(1, state_at(7))
        assert first < set(copies(scratch))
    assert fetched_by_resume(open_keeper, link, 1) == 0
    with open_keeper(tmp_path / "third", scratch_budget=10 * CHUNK, compression="none") as third:
        assert third.save(1, state_at(9)).result().bytes_by_place["scratch"] == SIZE
    assert sum(path.stat().st_size for path in copies(scratch)) < 10 * CHUNK
    assert (scratch / "mine" / "notes").exists()


def test_copies_that_nobody_has_used_for_a_week_are_cleared(open_keeper, scratch, tmp_path):
    with open_keeper() as keeper:
        keeper.save(1, state_at(1))
    open_keeper(tmp_path / "other").close()
    os.utime(copies(scratch)[0].parent, (0, time.time() - 8 * 24 * 3600))
    open_keeper(tmp_path / "other").close()
    assert copies(scratch) == []


KILLED_JOB = """
    import sys, threading
    import numpy as np
    import ckptkeeper as ck
    from ckptkeeper.run.writer import Writer

    keeper = ck.Keeper(sys.argv[1], scratch=sys.argv[2], scratch_budget="64MiB", host_budget=0)
    keeper.save(1, np.full(1000, 1)).result()
    Writer.commit = lambda *_: (print("written"), threading.Event().wait())
    keeper.save(2, np.full(1000, 2)).result()
"""


def test_what_a_killed_job_leaves_is_cleared_by_the_next_and_its_last_step_stays(open_keeper, link, run, scratch):
    with start_python(KILLED_JOB, run, scratch) as child:
        try:
            assert child.stdout.readline() == "written\n"
            open_keeper(run.with_name("other")).close()
            assert len(copies(scratch)) == 2
        finally:
            child.kill()
    open_keeper(run.with_name("other")).close()
    assert [path.read_bytes() for path in copies(scratch)] == stored_chunks(run / "1")
    with open_keeper() as keeper:
        assert keeper.resume(np.full(1000, 0))[0][0] == 1 and link.fetched == 0


@pytest.mark.parametrize("where", ["{tmp}/file/below", "$CKPT_UNSET/x", "{tmp}/linked"])
def test_a_scratch_that_cannot_be_used_costs_one_warning(open_keeper, run, tmp_path, monkeypatch, caplog, where):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for name in ("linked", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "linked" / f"ckptkeeper-scratch-{os.getuid()}").symlink_to(tmp_path / "elsewhere")
    with open_keeper(scratch=where.format(tmp=tmp_path)) as keeper:
        for step in (1, 2):
            assert keeper.save(step, state_at(step)).result().bytes_by_place["direct"] == SIZE
    assert caplog.text.count("cannot be used") == 1
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "file", "linked", "run"] and not os.listdir("elsewhere")


def test_scratch_is_named_as_people_type_it(open_keeper, run, scratch, monkeypatch):
    monkeypatch.setenv("NODE_DISK", str(scratch))
    with open_keeper(scratch=" ${NODE_DISK}/job ") as keeper:
        keeper.save(1, state_at(1))
    assert copies(scratch / "job") and next((scratch / "job").iterdir()).stat().st_mode & 0o777 == 0o700
    for value, complaint in (
        (run / "in", "lies in the run"),
        ("gs://b/x", "node's own disk"),
        (True, "must be a folder"),
    ):
        with pytest.raises(ValueError, match=complaint):
            open_keeper(scratch=value)


@pytest.mark.skipif(not LocalStore("/dev/shm").space().in_memory, reason="needs a tmpfs")
def test_scratch_on_tmpfs_counts_as_memory(open_keeper, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        monkeypatch.setattr("ckptkeeper.storage.scratch.folder._LEFT_FREE", 0)
        with open_keeper(scratch=shm, scratch_budget="auto") as keeper:
            plain = keeper.preflight(state_at(1)).peak_bytes
            assert keeper.save(1, state_at(1)).result().bytes_by_place["direct"] == SIZE and not copies(shm)
        with open_keeper(scratch=shm) as keeper:
            projection = keeper.preflight(state_at(2))
            assert projection.peak_bytes > plain + SIZE and "counts as memory" in str(projection)
            assert keeper.save(2, state_at(2)).result().bytes_by_place["scratch"] == SIZE

            def limits(*_):
                return [Limit("a cgroup", GiB, GiB if copies(shm) else 0, "")]

            monkeypatch.setattr("ckptkeeper.memory.preflight.read_limits", limits)
            assert_same(keeper.resume(state_at(0))[0], state_at(2))


def projection_of(size, free, host_budget, scratch, speed=None, copies=1):
    demand, limits = Demand(size, 10, size, chunk_copies=copies, compresses=True), [Limit("memory", free, 0, "")]
    return project("save to", "/nfs/run", demand, limits, Space(), host_budget, 4, speed, scratch=scratch)


@settings(max_examples=200)
@given(
    st.integers(1, 64 * GiB),
    st.integers(0, 200 * MiB) | st.integers(0, 64 * GiB),
    st.just("auto") | st.integers(0, 100 * MiB) | st.integers(0, 8 * GiB),
    st.builds(ScratchRoom, st.just("/local"), st.integers(0, 99 * GiB), st.booleans(), st.booleans(), st.none()),
    st.integers(1, 5),
)
def test_scratch_never_causes_a_refusal_and_stays_within_the_budget(size, free, host_budget, scratch, copies):
    without, with_it = (projection_of(size, free, host_budget, one, copies=copies) for one in (None, scratch))
    assert with_it.ok == without.ok and with_it.scratch_room <= scratch.bytes
    asked_for = with_it.scratch_memory if scratch.was_asked_for else 0
    ceiling = max(without.peak_bytes, without.fixed_bytes + without.budget)
    assert with_it.peak_bytes - asked_for <= ceiling + max(8, 4 * copies) * MiB


def test_the_preflight_shows_the_stall_and_suggests_scratch_for_slow_storage():
    def shown(scratch, speed=60e6):
        return projection_of(10 * GiB, 64 * GiB, GiB, scratch, speed)

    slow, fast, tight = shown(None), shown(ScratchRoom("/local", 99 * GiB)), shown(ScratchRoom("/local", GiB))
    assert 160 < slow.stall_seconds < 170 and "With scratch=" in str(slow)
    assert 9 < fast.stall_seconds < 11 and fast.advice is None and "room for 99" in str(fast)
    assert 140 < tight.stall_seconds < 150 and "raise scratch_budget" in tight.advice
    assert shown(None, speed=1.5e9).advice is None


def test_a_save_that_has_waited_long_suggests_scratch_once(run, monkeypatch, caplog):
    monkeypatch.setattr("ckptkeeper.memory.projection._LONG_WAIT_SECONDS", 0.001)
    monkeypatch.setattr("ckptkeeper.memory.preflight.LOCAL_DISK_BYTES_PER_SECOND", 1e12)
    for host_budget, times in (("auto", 0), (0, 1)):
        with ck.Keeper(run / str(times), host_budget=host_budget) as keeper:
            for step in (1, 2):
                keeper.save(step, state_at(step))
        assert caplog.text.count("With scratch=") == times


def test_a_run_in_a_bucket_goes_through_scratch_and_resumes_from_it(open_keeper, bucket, monkeypatch):
    with open_keeper(bucket) as keeper:
        assert keeper.save(1, state_at(1)).result().bytes_by_place["scratch"] == SIZE
    assert_same(ck.load(bucket), state_at(1))
    monkeypatch.setattr(BucketStore, "read_into", None)
    with open_keeper(bucket) as keeper:
        assert_same(keeper.resume(state_at(0))[0], state_at(1))


def test_saves_through_scratch_leave_no_file_open_even_when_they_fail(open_keeper, scratch, monkeypatch):
    def broken(*_):
        raise ck.StorageError("the mount has gone")

    with open_keeper() as keeper:
        keeper.save(1, state_at(1)).result()
        with monkeypatch.context() as patch, pytest.raises(ck.StorageError, match="has gone"):
            patch.setattr("ckptkeeper.saving.write._FileWriter._write", broken)
            keeper.save(2, state_at(2)).result()
        keeper.save(2, state_at(2)).result()
        assert len(open_in(scratch)) == 1  # its locked folder
    assert open_in(scratch) == []
