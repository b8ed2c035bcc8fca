"""The storage protocol's contract, on every store."""

import errno
import fcntl
import os
import time

import numpy as np
import pytest
import stores

from ckptkeeper.errors import InsufficientDisk, StorageError
from ckptkeeper.format.chunks import allocate
from ckptkeeper.storage import MARKER, open_store
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import KiB, MiB

SHADOW = "5.shadow"


def fail(code):
    def call(*_args, **_options):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture(params=["local", "bare-filesystem", *stores.EMULATED, *stores.RUNNING])
def store(request, monkeypatch, tmp_path):
    if request.param == "bare-filesystem":  # no O_DIRECT, hard links or flock
        monkeypatch.setattr(fcntl, "fcntl", lambda _file, _command, flags: flags and fail(errno.EINVAL)())
        monkeypatch.setattr(fcntl, "flock", fail(errno.ENOLCK))
        monkeypatch.setattr(os, "link", fail(errno.EPERM))
    elif request.param != "local":
        return open_store(stores.new_run(request.param, monkeypatch))
    return open_store(tmp_path / "run")


def fill(store, *keys):
    map_parallel(lambda key: store.write(key, key.encode()), keys, 4)


def keys(store, folder=""):
    return sorted(file.key for file in store.walk(folder))


def noise(size):
    return np.random.default_rng(size).bytes(size)


def test_a_new_store_is_empty_and_missing_files_say_so(store):
    assert (store.entries(""), store.walk(""), store.exists("a"), store.exists("")) == ([], [], False, False)
    for call in (store.read, store.modified, store.touch, lambda key: store.read_into(key, memoryview(bytearray(9)))):
        with pytest.raises(FileNotFoundError):
            call("a/b")
    store.delete("a/b")
    store.delete_tree("a")
    assert store.entries("") == []


@pytest.mark.parametrize("size", [0, 5, 300 * KiB + 4])
def test_what_is_written_is_read_back_whole_or_in_part(store, size):
    data, memory = noise(size), allocate(size + 4 * KiB)
    memory[:size] = np.frombuffer(data, np.uint8)
    store.write("a/b", memory[:size].data)
    store.sync(["a/b"])
    memory[:] = 0
    assert store.read("a/b") == data == memory[: store.read_into("a/b", memory.data)].tobytes()
    for start, limit in [(0, 3), (2, 2), (3, None), (0, size + 9), (size, 4), (size + 7, None), (1, 0)]:
        assert store.read("a/b", start, limit) == data[start:][:limit]
    assert store.read_into("a/b", memory[:3].data) == min(size, 3)


def test_a_write_never_overwrites(store, tmp_path):
    store.write("a", b"first")
    for other in (b"other", b"firs", b"first!", b""):
        with pytest.raises(FileExistsError):
            store.write("a", other)
    (tmp_path / "file").write_bytes(b"other")
    with pytest.raises(FileExistsError):
        store.upload("a", tmp_path / "file")
    assert store.read("a") == b"first"


def test_a_large_file_is_uploaded_and_never_overwritten(store, tmp_path):
    (file := tmp_path / "file").write_bytes(data := noise(8 * MiB + 5))
    store.upload("a/file", file)
    file.write_bytes(data[::-1])
    with pytest.raises(FileExistsError):
        store.upload("a/file", file)
    assert store.read("a/file") == data


def test_listing_tells_files_from_folders_and_keeps_to_its_folder(store):
    fill(store, "1/a", "1/b/c", "1/b/d/e", "10/a", "1.x/a", "top")
    assert sorted(entry[:2] for entry in store.entries("")) == [
        ("1", True),
        ("1.x", True),
        ("10", True),
        ("top", False),
    ]
    assert sorted(entry[:2] for entry in store.entries("1")) == [("a", False), ("b", True)]
    assert sorted(file[:2] for file in store.walk("1")) == [("1/a", 3), ("1/b/c", 5), ("1/b/d/e", 7)]
    assert (store.entries("top"), store.exists("top"), store.exists("1")) == ([], True, False)
    store.delete_tree("1")
    assert keys(store) == ["1.x/a", "10/a", "top"]


def test_names_are_kept_as_they_are(store):
    names = sorted(["a", "a b", "a#b", "a?b", "a%20b", "a+b", "a&b=c", "ü/層", "a:0", "~/('x',)"])
    fill(store, *(f"d/{name}" for name in names))
    assert keys(store) == [f"d/{name}" for name in names]
    store.commits.move("d", "e f", "shadow")
    for name in names:
        memory = memoryview(bytearray(30))
        assert memory[: store.read_into(f"e f/{name}", memory)] == f"d/{name}".encode()
    store.delete("e f/a#b")
    assert keys(store) == [f"e f/{name}" for name in names if name != "a#b"]


def test_replace_swaps_only_what_was_expected(store):
    assert not store.replace("a/m", b"1", b"0")
    assert store.replace("a/m", b"", None)
    assert not store.replace("a/m", b"2", None)
    assert store.replace("a/m", b"2", b"")
    assert not store.replace("a/m", b"3", b"1")
    assert (store.read("a/m"), keys(store)) == (b"2", ["a/m"])


def test_a_touch_advances_the_time_and_brings_nothing_back(store):
    store.write("lease", b"")
    before = store.modified("lease")
    assert abs(before - time.time()) < 100
    deadline = time.monotonic() + 30
    while store.modified("lease") == before:  # S3 counts whole seconds
        assert time.monotonic() < deadline
        time.sleep(0.05)
        store.touch("lease")
    assert store.modified("lease") > before
    store.delete("lease")
    with pytest.raises(FileNotFoundError):
        store.touch("lease")
    assert keys(store) == []


def test_a_link_either_shares_the_bytes_or_makes_nothing(store):
    fill(store, "1/a")
    if store.link("1/a", "2/a"):
        assert store.read("2/a") == b"1/a"
        assert len({file.identity for file in store.walk("") if file.links == 2}) == 1
    else:
        assert [(file.key, file.size, file.links) for file in store.walk("")] == [("1/a", 3, 1)]


def test_a_move_takes_everything_and_overwrites_nothing(store):
    fill(store, "5/a", "5/b/c", f"5/{MARKER}", "50/a", "taken/a")
    with pytest.raises((FileExistsError, StorageError)):
        store.commits.move("5", "taken", "shadow")
    with pytest.raises(FileNotFoundError):
        store.commits.move("6", "aside/6", "shadow")
    store.commits.move("5", "aside/5", SHADOW)
    assert keys(store) == ["50/a", "aside/5/a", "aside/5/b/c", f"aside/5/{MARKER}", "taken/a"]
    assert store.read("aside/5/b/c") == b"5/b/c"


def test_a_folder_is_published_and_withdrawn_beside_its_shadow(store):
    fill(store, f"{store.commits.begin('5', SHADOW)}/item/a")
    assert store.entries(SHADOW) and not store.exists(f"5/{MARKER}")
    store.commits.publish("5", SHADOW)
    assert keys(store) == [f"5/{MARKER}", "5/item/a"] and [entry.name for entry in store.entries("")] == ["5"]
    left = store.commits.withdraw("5", SHADOW)
    assert not store.exists(f"5/{MARKER}")
    with pytest.raises(FileNotFoundError):
        store.commits.publish("5", SHADOW)
    for folder in left:
        assert store.entries(SHADOW)
        store.delete_tree(folder)
    assert store.entries("") == []


def test_a_folder_whose_claim_has_gone_is_not_published(store):
    files = store.commits.begin("5", SHADOW)
    store.delete_tree(SHADOW)
    fill(store, f"{files}/a")
    with pytest.raises(FileNotFoundError):
        store.commits.publish("5", SHADOW)
    assert not store.exists(f"5/{MARKER}")


def test_a_deletion_stops_once_its_shadow_has_gone(store):
    fill(store, "5/a")
    store.delete_tree("5", SHADOW)
    assert keys(store) == ["5/a"]
    fill(store, f"{SHADOW}/a")
    store.delete_tree("5", SHADOW)
    assert keys(store) == [f"{SHADOW}/a"]


def test_nothing_outside_the_root_is_deleted(store):
    parent, name = store.split()
    fill(parent, "beside/a", f"{name}/a/b")
    for folder in ("", ".", "..", "../beside", "a/../../beside"):
        with pytest.raises(StorageError, match="left alone"):
            store.delete_tree(folder)
    assert keys(parent) == ["beside/a", f"{name}/a/b"]


def test_paths_name_the_same_place(store):
    fill(store, "a/b")
    assert open_store(store.url + "/").url == store.url == store.split()[0].path("run")
    assert open_store(store.path("a")).read("b") == b"a/b"
    top = store
    while top.split()[1]:
        top = top.split()[0]
    assert store.url.startswith(top.url)


class TestLocal:
    @pytest.fixture
    def store(self, tmp_path, monkeypatch):
        monkeypatch.setattr("ckptkeeper.storage.os_errors._FIRST_PAUSE_SECONDS", 0.001)
        return open_store(tmp_path / "run")

    @pytest.mark.parametrize("function", ["open", "pread", "preadv", "write", "scandir"])
    def test_a_passing_error_is_retried(self, store, monkeypatch, function):
        real, failures = getattr(os, function), [errno.EIO, errno.ESTALE]
        monkeypatch.setattr(os, function, lambda *args: fail(failures.pop())() if failures else real(*args))
        store.write("a", b"data")
        assert store.read_into("a", memory := memoryview(bytearray(4))) == 4
        assert (store.read("a"), memory, keys(store), failures) == (b"data", b"data", ["a"], [])

    def test_a_lasting_error_names_the_file(self, store, monkeypatch):
        fill(store, "a")
        monkeypatch.setattr(os, "pread", fail(errno.EIO))
        with pytest.raises(StorageError, match="run/a: Input/output error"):
            store.read("a")

    def test_a_full_disk_leaves_no_partial_file(self, store, monkeypatch):
        monkeypatch.setattr(os, "write", fail(errno.ENOSPC))
        with pytest.raises(InsufficientDisk, match="ckptkeeper prune"):
            store.write("a", b"data")
        assert keys(store) == []

    def test_a_failed_sync_is_not_tried_again(self, store, monkeypatch):
        fill(store, "a")
        failures = [errno.EIO]
        monkeypatch.setattr(os, "fsync", lambda _: failures and fail(failures.pop())())
        with pytest.raises(StorageError):
            store.sync(["a"])

    def test_short_reads_and_writes_are_continued(self, store, monkeypatch):
        write, writev, readv, data = os.write, os.writev, os.readv, noise(300 * KiB + 4)
        monkeypatch.setattr(os, "write", lambda file, view: write(file, view[:9999]))
        monkeypatch.setattr(os, "writev", lambda file, views: writev(file, [views[0][: 8 * KiB]]))
        monkeypatch.setattr(os, "readv", lambda file, views: readv(file, [views[0][: 8 * KiB]]))
        memory = allocate(len(data))
        memory[:] = np.frombuffer(data, np.uint8)
        store.write("a", memory.data)
        memory[:] = 0
        assert memory[: store.read_into("a", memory.data)].tobytes() == data

    def test_links_are_not_followed_out_of_the_run(self, store, tmp_path):
        fill(outside := open_store(tmp_path / "outside"), "d/precious")
        fill(store, "5/a")
        os.symlink(outside.url, store.path("5/link"))
        assert keys(store) == ["5/a", "5/link"]
        with pytest.raises(StorageError, match="symbolic link"):
            store.delete_tree("5/link/d")
        store.delete_tree("5")
        assert (keys(store), keys(outside)) == ([], ["d/precious"])
