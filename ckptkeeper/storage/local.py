"""The file operations on a filesystem. They need neither flock, hard links nor O_DIRECT."""

import errno
import functools
import itertools
import os
import pwd
import secrets
import stat
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from ckptkeeper.errors import StorageError
from ckptkeeper.storage import mount_table, uncached
from ckptkeeper.storage.base import Entry, File, Space, join, traverse
from ckptkeeper.storage.commits import ByRename
from ckptkeeper.storage.os_errors import retried, translated
from ckptkeeper.storage.removal import remove_tree
from ckptkeeper.threads import CORES, map_parallel
from ckptkeeper.units import MiB

T = TypeVar("T")

_SYNC_THREADS = 16  # concurrent syncs share one journal commit
_REMOTE_THREADS = 16
_NETWORK_FILESYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs"}
_ROUND_TRIP_SECONDS = 0.0005  # a local disk opens a file in a hundredth of this


class LocalStore:
    read_size = 4 * MiB
    rewrite_seconds = 0.0
    can_link = True

    def __init__(self, root: str) -> None:
        self.url = os.path.realpath(os.path.expanduser(root))
        self._quickest_open: float | None = None

    @property
    def threads(self) -> int:
        return self.small_file_threads or (8 if CORES >= 8 else 4)

    @property
    def small_file_threads(self) -> int:
        """Threads help only where an operation waits for a server. Otherwise it is Python's work, under the GIL.

        Known network filesystems are not timed, because their caches answer some operations at once.
        """
        is_remote = (self._quickest_open or 0) > _ROUND_TRIP_SECONDS or self._filesystem in _NETWORK_FILESYSTEMS
        return _REMOTE_THREADS if is_remote else 0

    def path(self, key: str) -> str:
        return f"{self.url}/{key}" if key else self.url

    def local_path(self, key: str) -> Path:
        return Path(self.path(key))

    @functools.cached_property
    def commits(self) -> ByRename:
        return ByRename(self)

    def split(self) -> tuple["LocalStore", str]:
        parent, name = os.path.split(self.url)
        return LocalStore(parent), name

    def space(self) -> Space:
        for folder in (Path(self.url), *Path(self.url).parents):  # the root may not exist yet
            try:
                stats = os.statvfs(folder)
                break
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                return Space()
        # A filesystem that keeps no count reports a total of zero, or like CephFS a free count of -1.
        return Space(
            bytes=stats.f_bavail * stats.f_frsize if stats.f_blocks and 0 <= stats.f_bavail < 2**63 else None,
            files=stats.f_favail if stats.f_files and 0 <= stats.f_favail < 2**63 else None,
            in_memory=self._filesystem in ("tmpfs", "ramfs"),
        )

    @functools.cached_property
    def _filesystem(self) -> str:
        """The type of the filesystem that holds the root, such as "ext4"."""
        return mount_table.filesystem_type(self.url)

    @retried
    def entries(self, folder: str) -> list[Entry]:
        try:
            with self._timed(os.scandir, self.path(folder)) as found:
                return [Entry(entry.name, entry.is_dir(), entry.is_symlink()) for entry in found]
        except (FileNotFoundError, NotADirectoryError):
            return []

    @retried
    def walk(self, folder: str) -> list[File]:
        def visit(entry: Entry) -> tuple[File | None, list[Entry]]:
            key = entry.name
            if entry.is_folder and not entry.is_link:
                return None, [Entry(join(key, name), *kind) for name, *kind in self.entries(key)]
            with suppress(FileNotFoundError):
                info = os.lstat(self.path(key))
                return File(key, info.st_size, (info.st_dev, info.st_ino), info.st_nlink, entry.is_link), []
            return None, []

        return list(filter(None, traverse(self, Entry(folder, True), visit)))

    def measure(self, key: str, seen: set[tuple[int, int]], skip: Collection[str] = ()) -> int:
        def visit(current: str) -> tuple[os.stat_result | None, list[str]]:
            info, path, prefix = None, self.path(current), f"{current}/" if current else ""
            try:
                info = os.lstat(path)
                names = os.listdir(path) if stat.S_ISDIR(info.st_mode) else ()
                return info, [prefix + name for name in names if prefix + name not in skip]
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                return info, []

        total = 0
        for info in traverse(self, key, visit):
            if info and (info.st_dev, info.st_ino) not in seen:
                total += 512 * info.st_blocks
                if info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode):
                    seen.add((info.st_dev, info.st_ino))
        return total

    def owner(self, key: str) -> str | None:
        with suppress(OSError):
            user = os.stat(self.path(key)).st_uid
            with suppress(KeyError):
                return pwd.getpwuid(user).pw_name
            return str(user)
        return None

    @retried
    def exists(self, key: str) -> bool:
        try:
            return stat.S_ISREG(os.stat(self.path(key)).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return False

    @retried
    def size(self, key: str) -> int:
        with self._open(key) as descriptor:
            return os.fstat(descriptor).st_size

    @retried
    def modified(self, key: str) -> float:
        # Opening makes NFS drop its cached attributes. Another user's lock file may not allow it.
        with suppress(PermissionError), self._open(key) as descriptor:
            return os.fstat(descriptor).st_mtime
        return os.stat(self.path(key)).st_mtime

    @retried
    def read(self, key: str, start: int = 0, limit: int | None = None) -> bytes:
        with self._open(key) as descriptor:
            size = max(0, os.fstat(descriptor).st_size - start)
            size = size if limit is None else min(size, limit)
            data = b""
            while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
                data += more
            return data

    @retried
    def read_into(self, key: str, buffer: memoryview) -> int:
        with self._open(key) as descriptor:
            return uncached.read_into(descriptor, buffer)

    @retried
    def read_range(self, key: str, start: int, size: int, buffer: memoryview) -> memoryview:
        with self._open(key) as descriptor:
            found = uncached.read_range(descriptor, start, size, buffer)
        return found if len(found) == size else memoryview(self.read(key, start, size))

    @retried
    def write(self, key: str, data: bytes | memoryview) -> None:
        with self._create(key) as descriptor:
            uncached.write(descriptor, memoryview(data))

    @retried
    def upload(self, key: str, source: Path) -> None:
        with open(source, "rb") as file:
            self._write_from(key, file)

    def link(self, source: str, key: str) -> bool:
        with suppress(OSError):
            self._make_folder(os.path.dirname(self.path(key)))
            os.link(self.path(source), self.path(key))
            return True
        return False

    @translated  # never retried: a second fsync can succeed although the first lost the data
    def sync(self, keys: Sequence[str]) -> None:
        folders = {""}
        for key in keys:
            folder = key.rpartition("/")[0]
            while folder not in folders:
                folders.add(folder)
                folder = folder.rpartition("/")[0]
        paths = [self.path(key) for key in (*keys, *folders)]
        threads = min(_SYNC_THREADS, 1 + len(paths) // 6) if len(keys) > 1 else 0
        map_parallel(uncached.sync, paths, max(threads, 2 * self.small_file_threads))

    @translated
    def replace(self, key: str, data: bytes, expected: bytes | None) -> bool:
        draft = f"{key}.{secrets.token_hex(6)}.draft"
        self._make_folder(os.path.dirname(self.path(key)), durably=True)
        try:
            self.write(draft, data)
            uncached.sync(self.path(draft))
            current = None
            with suppress(FileNotFoundError):
                current = self.read(key)
            if current != expected:
                self.delete(draft)
                return False
            os.replace(self.path(draft), self.path(key))
        except BaseException:
            self.delete(draft)
            raise
        uncached.sync(os.path.dirname(self.path(key)))
        return True

    @retried
    def replace_from(self, key: str, file: BinaryIO, size: int) -> None:
        draft = f"{key}.ckptkeeper-draft"  # always the same, so that the next try clears what a kill has left
        file.seek(0)
        try:
            self.delete(draft)
            self._write_from(draft, file)
            self.sync([draft])
            os.replace(self.path(draft), self.path(key))
        finally:
            self.delete(draft)

    @retried
    def touch(self, key: str) -> None:
        os.utime(self.path(key))

    @retried
    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._inside(key))

    @translated
    def delete_tree(self, folder: str, shadow: str | None = None) -> None:
        if shadow and not os.path.isdir(self.path(shadow)):
            return
        failures = remove_tree(self._inside(folder), self.small_file_threads)
        if failures:
            raise OSError(failures[0].errno, failures[0].strerror or str(failures[0]), self.path(folder))

    @translated
    def rename(self, folder: str, destination: str) -> None:
        source, target = self._inside(folder), self._inside(destination)
        if os.path.dirname(target) != os.path.dirname(source):
            self._make_folder(os.path.dirname(target), durably=True)
        os.rename(source, target)
        for parent in dict.fromkeys(map(os.path.dirname, (target, source))):
            uncached.sync(parent)

    @translated
    def unlink(self, key: str) -> None:
        os.unlink(self.path(key))

    def _inside(self, key: str) -> str:
        """The path of a key that is about to be deleted or renamed. Raises unless it is really below the root."""
        path, parts = self.path(key), key.split("/")
        folders = itertools.accumulate(parts[:-1], join)  # the root was resolved when the store was opened
        if {"", ".", ".."} & set(parts) or any(os.path.islink(self.path(folder)) for folder in folders):
            raise StorageError(f"{path} leads out of {self.url}, or through a symbolic link, so it is left alone.")
        return path

    def _timed(self, open_path: Callable[..., T], *arguments: Any) -> T:
        """Only the quickest call counts, since a busy machine can make any of them slow."""
        began = time.perf_counter()
        try:
            return open_path(*arguments)
        finally:
            seconds = time.perf_counter() - began
            self._quickest_open = min(seconds, self._quickest_open or seconds)

    @contextmanager
    def _open(self, key: str) -> Iterator[int]:
        try:
            descriptor = self._timed(os.open, self.path(key), os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not hang us
        except NotADirectoryError as error:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.path(key)) from error
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def _create(self, key: str) -> Iterator[int]:
        path, flags = self.path(key), os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            descriptor = os.open(path, flags, 0o666)
        except FileNotFoundError:
            self._make_missing_folder(os.path.dirname(path))
            descriptor = os.open(path, flags, 0o666)
        try:
            try:
                self._share(descriptor, 0o666)
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError:
            os.unlink(path)  # so that a retry starts afresh
            raise

    def _write_from(self, key: str, file: BinaryIO) -> None:
        with self._create(key) as descriptor:
            while block := file.read(4 * MiB):
                uncached.append(descriptor, memoryview(block))

    def _make_folder(self, path: str, *, durably: bool = False) -> None:
        if not os.path.isdir(path):
            self._make_missing_folder(path, durably=durably)

    def _make_missing_folder(self, path: str, *, durably: bool = False) -> None:
        """With its parents. The root is always made durably, and `sync` covers the folders below it."""
        parent, is_below_root = os.path.dirname(path), len(path) > len(self.url)
        try:
            try:
                os.mkdir(path)
            except FileNotFoundError:
                self._make_missing_folder(parent, durably=durably)
                os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise
        if is_below_root:
            self._share(path, 0o777 | stat.S_ISGID)
        if durably or not is_below_root:
            uncached.sync(parent)

    def _share(self, file: int | str, bits: int) -> None:
        """In a shared run, gives a new file or folder the root's group and these `bits` of its mode.

        Otherwise one user's umask or default group would lock the others out.
        """
        root = self._shared_root
        if root is None:
            return
        own = os.stat(file)
        if own.st_gid != root.st_gid:
            with suppress(OSError):  # this user may not be in that group
                os.chown(file, -1, root.st_gid)
        if root.st_mode & bits & ~own.st_mode:
            with suppress(OSError):  # some filesystems have no modes
                os.chmod(file, stat.S_IMODE(own.st_mode) | root.st_mode & bits)

    @functools.cached_property
    def _shared_root(self) -> os.stat_result | None:
        """The root's status, if other users may write there. A public folder like /tmp is not a shared run."""
        root = os.stat(self.url)
        is_public = root.st_mode & stat.S_ISVTX and root.st_mode & stat.S_IWOTH
        is_shared = root.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_public
        return root if is_shared else None
