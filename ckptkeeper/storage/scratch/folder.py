"""Sharing a scratch folder with other jobs, and clearing up after them."""

import errno
import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ckptkeeper.storage.local import LocalStore
from ckptkeeper.storage.scratch.copies import NEWEST, PENDING, Copies, copies_in, delete, digest
from ckptkeeper.storage.scratch.filling import Filling

log = logging.getLogger("ckptkeeper")

_JOB_FOLDER = re.compile(r"[0-9a-f]{16}-[0-9]+")
_LEFT_FREE = 0.2
_ABANDONED_SECONDS = 7 * 24 * 3600


class ScratchRoom(NamedTuple):
    path: str
    bytes: int
    """What is free within the budget, with the older copies that would give way."""
    in_memory: bool = False
    was_asked_for: bool = False
    """Whether `scratch_budget` names a size."""
    shared_with_run: int | None = None
    """If the run is on the same disk, what the two may take together."""


class Scratch:
    """One process's use of a scratch folder. Making the object writes nothing, and no failure there is raised."""

    def __init__(self, location: str, budget: int | Literal["auto"], run_url: str, process: int = 0) -> None:
        self._location, self._budget = os.path.expandvars(location), budget
        self._store = LocalStore(self._location)
        self.path = self._store.url
        if Path(self.path).is_relative_to(run_url):
            raise ValueError(f"scratch={location!r} lies in the run {run_url}. Give a folder on the node's own disk.")
        self._top = Path(self.path, f"ckptkeeper-scratch-{os.getuid()}")
        self._run_url, self._run = run_url, digest(run_url)
        self._own = self._top / f"{self._run}-{process}"
        self._lock: int | None = None
        self._problem: str | None = None
        self._has_failed = False

    def open(self) -> None:
        """Takes this process's folder, and clears what killed jobs left. Every save does so again, after a purge."""
        if self._has_failed:
            return
        try:
            self._take_own_folder()
        except OSError as error:
            self._warn(error.strerror or str(error))
            return
        self._problem = None
        delete(copies_in(self._own / PENDING))
        for folder in self._idle_folders():
            delete(copies_in(folder / PENDING))
            if not copies_in(folder / NEWEST) or time.time() - _last_used(folder) > _ABANDONED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # a forked data worker may have the descriptor too
            os.close(lock)

    def room(self) -> ScratchRoom:
        space = self._store.space()
        if self._problem or _unset_variable(self._location) or space.bytes is None:
            return ScratchRoom(self.path, 0)
        available = space.bytes + sum(self._older().values())
        room = available - self._leave_free() if self._budget == "auto" else min(available, self._budget)
        is_shared = os.path.isabs(self._run_url) and _device(self._run_url) == _device(self.path)
        return ScratchRoom(
            self.path, max(0, room), space.in_memory, self._budget != "auto", available if is_shared else None
        )

    def give_back(self) -> bool:
        """Deletes the copies, except those of other jobs that are running. Returns whether there were any."""
        older = self._older()
        delete(older)
        return bool(older)

    def copies(self) -> Copies:
        """Those of this run, whichever process of this host wrote them."""
        folders = (folder for folder in self._job_folders() if folder.name.startswith(self._run))
        return Copies(self._top, (path for folder in folders for path in copies_in(folder / NEWEST)))

    @contextmanager
    def filling(self, limit: int) -> Iterator[Filling]:
        """Wraps a save that may use `limit` bytes. Unless it fails, its copies then become the newest."""
        self.open()
        older = {} if self._problem else self._older()
        filling = Filling(self._own, older, 0 if self._problem else limit, self._leave_free())
        try:
            yield filling
        except BaseException:
            delete(copies_in(self._own / PENDING) if not self._problem else ())
            if filling.fault:
                self._has_failed = True
                self._warn(filling.fault)
            raise
        if not self._problem:
            filling.finish()

    @contextmanager
    def topping_up(self) -> Iterator[Filling | None]:
        """Wraps a restore, which may add to the newest copies. On tmpfs it may not, since it needs the memory."""
        room = self.room()
        if room.in_memory:
            yield None
            return
        with self.filling(room.bytes) as filling:
            filling.keep(path.name for path in copies_in(self._own / NEWEST))
            yield filling

    def _take_own_folder(self) -> None:
        if variable := _unset_variable(self._location):
            raise OSError(errno.ENOENT, f"{variable} is not set")
        self._top.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._is_private():
            raise OSError(errno.EPERM, f"{self._top} is a link, or other users may change it")
        self._own.mkdir(exist_ok=True)
        self.close()
        self._lock = os.open(self._own, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        for name in (NEWEST, PENDING):
            (self._own / name).mkdir(parents=True, exist_ok=True)

    def _is_private(self) -> bool:
        info = self._top.lstat()
        return info.st_uid == os.getuid() and not info.st_mode & 0o002  # a link's mode lets everyone write

    def _leave_free(self) -> int:
        if self._budget != "auto":
            return 0
        with suppress(OSError):
            return int(shutil.disk_usage(_nearest_existing(self.path)).total * _LEFT_FREE)
        return 0

    def _job_folders(self) -> list[Path]:
        with suppress(OSError):
            if self._is_private():
                return [self._top / name for name in os.listdir(self._top) if _JOB_FOLDER.fullmatch(name)]
        return []

    def _idle_folders(self) -> list[Path]:
        """Those of jobs that have ended, the longest unused first."""
        others = (folder for folder in self._job_folders() if folder != self._own)
        return sorted(filter(_is_idle, others), key=_last_used)

    def _older(self) -> dict[Path, int]:
        """The copies that may give way to a save: first those of jobs that have ended, and then this process's."""
        folders = [*self._idle_folders(), *(folder for folder in self._job_folders() if folder == self._own)]
        return {path: size for folder in folders for path, size in copies_in(folder / NEWEST).items()}

    def _warn(self, problem: str) -> None:
        if problem != self._problem:
            log.warning(
                "The scratch folder %s cannot be used: %s. Saves go on without it, and may hold up training for "
                "longer. Point scratch at a folder on a sound local disk.",
                self._location,
                problem,
            )
        self._problem = problem


def _unset_variable(location: str) -> str | None:
    found = re.search(r"\$(\w+|\{\w+\})", location)
    return found[0] if found else None


def _nearest_existing(path: str) -> str:
    return path if os.path.exists(path) else _nearest_existing(os.path.dirname(path))


def _device(path: str) -> int:
    return os.stat(_nearest_existing(path)).st_dev


def _is_idle(folder: Path) -> bool:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            return True
        finally:
            os.close(descriptor)
    return False


def _last_used(folder: Path) -> float:
    with suppress(OSError):
        return (folder / NEWEST).stat().st_mtime
    return 0.0
