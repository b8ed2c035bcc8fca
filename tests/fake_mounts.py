"""Folders that behave as mounted buckets do, by patching `os`.

`Gcsfuse` follows readings of gcsfuse 3 on a flat bucket, with `--metadata-cache-ttl-secs=-1` and
`--metadata-cache-negative-ttl-secs=-1`. `Mountpoint` follows mountpoint-s3's doc/SEMANTICS.md and src/fs/error.rs.
"""

import builtins
import errno
import itertools
import os
import stat
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil

real = SimpleNamespace(**vars(os))


def fail(code, path):
    raise OSError(code, os.strerror(code), path)


class Fuse:
    """An entry in the mount table. A subclass's `os_name` method takes over `os.name` for paths in the folder."""

    type, source = "fuse.unheard-of", "unheard-of"

    def __init__(self, folder, monkeypatch, **entry):
        self.folder, self.is_bypassed, self._lock = str(folder), False, threading.RLock()
        vars(self).update(entry)
        os.makedirs(folder, exist_ok=True)
        table = [SimpleNamespace(mountpoint=self.folder, fstype=self.type, device=self.source)]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: [] if self.is_bypassed else table)
        monkeypatch.setattr(os, "fsync", lambda _: None)
        for name in [name.removeprefix("os_") for name in dir(self) if name.startswith("os_")]:
            monkeypatch.setattr(os, name, self._patched(name))
        plain = builtins.open

        def through_os(file, mode="r", *arguments, **options):
            if isinstance(file, str) and file.startswith(self.folder):
                options["opener"] = lambda path, flags: os.open(path, flags, 0o666)
            return plain(file, mode, *arguments, **options)

        monkeypatch.setattr(builtins, "open", through_os)

    @contextmanager
    def elsewhere(self):
        """In the block the folder is a plain one, and the mount does not learn what is done to it."""
        self.is_bypassed = True
        try:
            yield
        finally:
            self.is_bypassed = False

    def _patched(self, name):
        def call(file=".", *arguments, **options):
            path = real.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fsdecode(file)
            if self.is_bypassed or not f"{path}/".startswith(self.folder + "/"):
                return getattr(real, name)(file, *arguments, **options)
            with self._lock:
                return getattr(self, f"os_{name}")(path, *arguments, **options)

        return call


class NoFolderRenames(Fuse):
    refusal = errno.ENOSYS

    def os_rename(self, path, target):
        if stat.S_ISDIR(real.stat(path).st_mode):
            fail(self.refusal, path)
        os.replace(path, target)

    def os_link(self, path, target):
        fail(errno.EPERM, path)


class Mountpoint(NoFolderRenames):
    """With `--allow-delete`."""

    type, source, refusal = "fuse", "mountpoint-s3", errno.EPERM

    def os_replace(self, path, target):
        fail(errno.ENOSYS, path)

    def os_utime(self, path, *times):
        fail(errno.EPERM, path)


class Gcsfuse(NoFolderRenames):
    """It remembers each file, or that it is missing, for ever. A listing updates the files that are in it."""

    type, source, refusal = "fuse.gcsfuse", "my-bucket", errno.EMFILE

    def __init__(self, folder, monkeypatch, **entry):
        self._known, self._versions = {}, (f"{folder}-version-{number}" for number in itertools.count())
        self.hidden = set()
        """Without --implicit-dirs, the folders that have no object of their own."""
        super().__init__(folder, monkeypatch, **entry)

    def _look_up(self, path):
        """The file's status, and a path that still has the content that goes with it."""
        if path != self.folder:
            self._look_up(os.path.dirname(path))
        if path not in self._known:
            self._learn(path)
        return self._known[path] or fail(errno.ENOENT, path)

    def _learn(self, path):
        known, self._known[path] = self._known.get(path), None
        with suppress(FileNotFoundError, NotADirectoryError):
            status, version = real.stat(path), path
            if stat.S_ISREG(status.st_mode):
                is_same = known and known[0].st_ino == status.st_ino
                version = known[1] if is_same else next(self._versions)
                if not is_same:
                    real.link(path, version)
            if path not in self.hidden:
                self._known[path] = status, version

    def _remove(self, remove, path):
        self._look_up(path)
        try:
            remove(path)
        except FileNotFoundError:
            fail(errno.EIO, path)
        finally:
            self._learn(path)

    def _require_new(self, path):
        with suppress(FileNotFoundError):
            self._look_up(path)
            fail(errno.EEXIST, path)

    def os_statvfs(self, path):
        return os.statvfs_result((2**20, 2**17, *[2**33] * 3, *[2**50] * 3, 4102, 255))

    def os_stat(self, path, **_):
        return self._look_up(path)[0]

    os_lstat = os_stat

    def os_open(self, path, flags, *mode):
        if not flags & os.O_CREAT:
            status, version = self._look_up(path)
            if status.st_mtime != real.stat(version).st_mtime and version != path:  # touched elsewhere
                with open(version, "rb") as old, open(version := next(self._versions), "wb") as copy:
                    copy.write(old.read())
                real.utime(version, (status.st_mtime, status.st_mtime))
            return real.open(version, flags)
        if flags & os.O_EXCL:
            self._require_new(path)
        descriptor = real.open(path, flags, *mode)
        self._known.pop(path, None)
        return descriptor

    def os_scandir(self, path):
        with real.scandir(path) as found:
            entries = [entry for entry in found if entry.path not in self.hidden]
        for entry in entries:
            self._learn(entry.path)
        return _Listing(entries)

    def os_mkdir(self, path, *mode):
        self._require_new(path)
        if path in self.hidden:
            self.hidden.remove(path)
        else:
            real.mkdir(path, *mode)
        self._learn(path)

    def os_rmdir(self, path):
        self._remove(real.rmdir, path)

    def os_unlink(self, path):
        self._remove(real.unlink, path)

    def os_utime(self, path, *times):
        real.utime(path, *times)
        self._learn(path)

    def os_replace(self, path, target):
        real.replace(path, target)
        self._learn(path)
        self._learn(os.fspath(target))


class _Listing(list):
    def __enter__(self):
        return iter(self)

    def __exit__(self, *_):
        pass
