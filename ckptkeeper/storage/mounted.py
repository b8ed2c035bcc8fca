"""The file operations on a bucket that is mounted as a folder. It commits by marker, as the bucket's URL does.

A mount remembers which files exist, and their times and versions: gcsfuse for a minute, or for ever. But it asks the
service for each listing, and updates what it remembers. So listings are the truth, and precede every look at a file.

An unknown FUSE filesystem may cache in the same way, so it is read like this too.
"""

import errno
import functools
import os
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ckptkeeper.errors import StepExists, StorageError
from ckptkeeper.storage import drivers
from ckptkeeper.storage.base import MARKER, Entry, FileOperations, Space, join
from ckptkeeper.storage.commits import ByMarker, ByRename, Commits
from ckptkeeper.storage.drivers import GCSFUSE, MOUNTPOINT, TRIAL, Driver
from ckptkeeper.storage.local import LocalStore
from ckptkeeper.storage.mount_table import Mount, mount_of
from ckptkeeper.storage.os_errors import retried, translated
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB

_LISTING_SECONDS = 1.0
"""The chunks that are read within this time share one listing."""
_FOLDER_SECONDS = 10.0
"""Those that are written within this time share one check of their folder."""

_keeps_times: dict[Mount, bool] = {}
"""Of the mounts that have passed their trial."""


def open_folder(root: str) -> LocalStore:
    """The store that suits the filesystem on which `root` lies."""
    store = LocalStore(root)
    mount = mount_of(store.url)
    driver = drivers.driver_of(mount)
    return MountedStore(root, mount, driver) if driver else store


def cache_seconds(store: FileOperations) -> float:
    """How long it may take for another machine's `touch` to show."""
    return store.driver.cache_seconds if isinstance(store, MountedStore) else 0


class MountedStore(LocalStore):
    threads = 8  # gcsfuse takes memory or temporary disk space for each file that is being written
    small_file_threads = 16

    def __init__(self, root: str, mount: Mount, driver: Driver) -> None:
        super().__init__(root)
        self.driver, self.can_link, self._mount = driver, not driver.is_bucket, mount
        self._listings: dict[str, tuple[float, set[str]]] = {}
        self._folders: dict[str, float] = {}
        self._remaking = threading.Lock()

    @functools.cached_property
    def commits(self) -> Commits[FileOperations]:  # type: ignore[override]
        return _ByMarkerOnMount(self) if self.driver.is_bucket else ByRename(self)

    def split(self) -> tuple[LocalStore, str]:
        parent, name = os.path.split(self.url)
        return open_folder(parent), name

    def space(self) -> Space:
        """A bucket's figures are made up: rclone has no free inodes."""
        return Space() if self.driver.is_bucket else super().space()

    # Reading

    @retried
    def entries(self, folder: str) -> list[Entry]:
        return self._list(self.path(folder))

    @retried
    def exists(self, key: str) -> bool:
        return self._is_listed(self.path(key)) and super().exists(key)

    def modified(self, key: str) -> float:
        self._listings.pop(os.path.dirname(self.path(key)), None)
        return super().modified(key)

    def read(self, key: str, start: int = 0, limit: int | None = None) -> bytes:
        if not start:  # it may be a document that someone has just replaced
            self._listings.pop(os.path.dirname(self.path(key)), None)
        return super().read(key, start, limit)

    @contextmanager
    def _open(self, key: str) -> Iterator[int]:
        folder, name = os.path.split(self.path(key))
        listed_at, names = self._listings.get(folder, (0, set()))
        is_recent = name in names and time.monotonic() - listed_at < _LISTING_SECONDS
        if not (is_recent or self._is_listed(self.path(key))):
            raise FileNotFoundError(errno.ENOENT, "No such file", self.path(key))
        with super()._open(key) as descriptor:
            yield descriptor

    def _is_listed(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return any(entry.name == name for entry in self._list(folder))

    def _list(self, path: str) -> list[Entry]:
        began, found = time.monotonic(), _scan(path)
        if found is None and len(path) > len(self._mount.folder) and self._is_listed(path):
            found = _scan(path)  # the mount remembered that the folder was missing
        if found == [] and self.driver is GCSFUSE:
            _stir(path)
            found = _scan(path)
        if len(self._listings) > 256:
            self._listings.clear()
        self._listings[path] = began, {entry.name for entry in found or ()}
        return found or []

    # Changing

    @retried
    def write(self, key: str, data: bytes | memoryview) -> None:
        with self._new_file(key) as file:
            file.write(data)

    def _write_from(self, key: str, file: BinaryIO) -> None:
        with self._new_file(key) as copy:
            shutil.copyfileobj(file, copy, 4 * MiB)

    def replace(self, key: str, data: bytes, expected: bytes | None) -> bool:
        self._require_writable(key)
        return super().replace(key, data, expected)

    def link(self, source: str, key: str) -> bool:
        return self.can_link and super().link(source, key)

    def sync(self, keys: Sequence[str]) -> None:
        self._folders.clear()
        if self.driver is not GCSFUSE:  # it has uploaded a file by the time that it is closed
            super().sync(keys)

    @retried
    def touch(self, key: str) -> None:
        if _keeps_times.get(self._mount, True):
            super().touch(key)
            return
        if not self.exists(key):
            raise FileNotFoundError(errno.ENOENT, "No such file", self.path(key))
        with open(os.open(self.path(key), os.O_WRONLY | os.O_TRUNC), "wb") as file:
            file.write(b"\n")  # only leases are touched, and their content means nothing

    @retried
    def delete(self, key: str) -> None:
        self._require_writable(key)
        path = self._inside(key)
        try:
            os.unlink(path)
        except OSError:  # the mount is wrong about the file, one way or the other; gcsfuse may then say EIO
            if self._is_listed(path):
                os.unlink(path)

    @translated
    def delete_tree(self, folder: str, shadow: str | None = None) -> None:
        """Like a bucket's: the marker goes first, and last our own files, which identify a leftover."""
        if os.path.islink(self._inside(folder)):
            raise StorageError(f"{self.path(folder)} is a symbolic link, so it is left alone.")
        files = {file.key for file in self.walk(folder)}
        marker = files & {join(folder, MARKER)}
        own = {key for key in files if key.startswith(join(folder, "ckptkeeper-"))}
        for keys in (marker, files - marker - own, own):
            if keys and shadow and not self.entries(shadow):
                return
            map_parallel(self.delete, sorted(keys), self.small_file_threads)
        self.delete_empty_folders(folder)

    @translated
    def delete_empty_folders(self, folder: str) -> None:
        inner = [join(folder, entry.name) for entry in self.entries(folder) if entry.is_folder and not entry.is_link]
        map_parallel(self.delete_empty_folders, inner, self.threads if len(inner) > self.threads else 0)
        self._folders.pop(self.path(folder), None)
        with suppress(OSError):  # it may have gone with its last file, or be in use again
            os.rmdir(self._inside(folder))

    def copy_tree(self, folder: str, destination: str) -> None:
        """Through this host, since renaming a folder may be refused, or leave a part under each name."""
        keys = [file.key for file in self.walk(folder)]
        if self.walk(destination):
            raise FileExistsError(errno.EEXIST, "File exists", self.path(destination))
        if not keys:
            raise FileNotFoundError(errno.ENOENT, "No such folder", self.path(folder))

        def copy(key: str) -> str:
            target = destination + key.removeprefix(folder)
            self.upload(target, Path(self.path(key)))
            return target

        marker = join(folder, MARKER)
        for batch in ([key for key in keys if key != marker], [key for key in keys if key == marker]):
            self.sync(map_parallel(copy, batch, self.threads))

    @retried
    def make_folder(self, folder: str) -> None:
        """Makes sure that the bucket has an object for the folder, without which other mounts may not show it."""
        path = self.path(folder)
        if time.monotonic() < self._folders.get(path, 0):
            return
        if not folder:
            if not self._list(path):
                self._make_folder(path)
        else:
            self.make_folder(folder.rpartition("/")[0])
            try:
                os.mkdir(path)
            except FileExistsError:
                with self._remaking:  # or a second thread would remove the folder that the first has just made
                    if not self._is_listed(path):
                        with suppress(OSError):  # this fails, but makes the mount forget the folder
                            os.rmdir(path)
                        self._make_folder(path)
            else:
                self._share(path, 0o2777)
        self._folders[path] = time.monotonic() + _FOLDER_SECONDS

    @contextmanager
    def _new_file(self, key: str) -> Iterator[BinaryIO]:
        """It is not synced on the way, because a mount uploads all of a file each time."""
        self._require_writable(key)
        path, folder = self.path(key), key.rpartition("/")[0]
        self.make_folder(folder)
        try:
            file = open(path, "xb")  # noqa: SIM115
        except (FileExistsError, FileNotFoundError):
            if self._is_listed(path):
                raise
            with suppress(OSError):  # this fails, but makes the mount forget the file
                os.unlink(path)
            self._folders.clear()
            self.make_folder(folder)
            file = open(path, "xb")  # noqa: SIM115
        try:
            with file:
                self._share(file.fileno(), 0o666)
                yield file
        except OSError as error:
            if error.errno == errno.ESTALE and self.driver is GCSFUSE:  # another mount was first, and the file is its
                raise FileExistsError(errno.EEXIST, "File exists", path) from error
            with suppress(OSError):
                os.unlink(path)  # so that a retry starts afresh
            raise

    def _share(self, file: int | str, bits: int) -> None:
        if not self.driver.is_bucket:
            super()._share(file, bits)

    @translated
    def _require_writable(self, key: str) -> None:
        """Refuses a mount that would fail later, before anything on it is changed."""
        if self.driver is MOUNTPOINT:
            raise drivers.refusal(self._mount, self.url, "is mountpoint-s3, which cannot replace files or keep locks")
        if self.driver is not GCSFUSE and self._mount not in _keeps_times:
            folder = next(up for up in Path(self.path(key)).parents if up.is_dir())
            _keeps_times[self._mount] = drivers.try_out(
                self._mount, self.url, str(folder), renames_folders=not self.driver.is_bucket
            )


class _ByMarkerOnMount(ByMarker):
    _store: MountedStore
    others_rename = True

    def begin(self, folder: str, shadow: str) -> str:
        store = self._store
        was_empty = not store.entries(folder)
        super().begin(folder, shadow)
        store.sync([])
        store.make_folder(folder)
        if was_empty and store.driver is GCSFUSE and store.entries(folder):
            store.delete_tree(shadow)
            raise StepExists(
                f"{store.path(folder)} has files that the mount did not show. Mount the bucket with --implicit-dirs, "
                "or use its gs:// URL."
            )
        return folder

    def publish(self, folder: str, shadow: str) -> None:
        super().publish(folder, shadow)
        self._store.sync([join(folder, MARKER)])


def _scan(path: str) -> list[Entry] | None:
    """Lists a folder past the kernel's cache of listings. None if it is missing."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if sys.platform == "linux":
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            with os.scandir(descriptor) as found:
                lasting = (entry for entry in found if not entry.name.startswith(TRIAL))
                return [Entry(entry.name, entry.is_dir(), entry.is_symlink()) for entry in lasting]
        finally:
            os.close(descriptor)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _stir(folder: str) -> None:
    """The kernel keeps an empty listing until the folder changes. gcsfuse never uploads a file deleted while open."""
    path = os.path.join(folder, TRIAL + secrets.token_hex(6))
    with suppress(OSError), open(path, "xb"):
        os.unlink(path)
