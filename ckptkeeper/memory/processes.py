"""The memory of this job's processes, and which other trainers run on this host."""

import functools
import os
import sys
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    pid: int
    name: str
    bytes: int


class Peer(NamedTuple):
    """Another process on this host with an open Keeper."""

    pid: int
    same_job: bool


def own_memory() -> int:
    return _process(os.getpid()).memory_info().rss


_process = functools.lru_cache(maxsize=1)(psutil.Process)


def tree_usage(roots: Iterable[int]) -> list[Usage]:
    """The processes and their descendants. Forked workers share pages, so of those only the private ones count."""
    found: dict[int, Usage] = {}
    for pid in roots:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            found[pid] = Usage(pid, root.name(), root.memory_info().rss)
            for child in root.children(recursive=True) if pid != os.getpid() or _has_children() else ():
                with suppress(psutil.Error):
                    found.setdefault(child.pid, Usage(child.pid, child.name(), child.memory_full_info().uss))
    return list(found.values())


def _has_children() -> bool:
    """Reaps none. Listing them reads every process on the machine."""
    with suppress(ChildProcessError):
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


class Presence:
    """Announces this trainer to the same user's others on this host, so that they share the free memory."""

    def __init__(self, run_url: str) -> None:
        self._job = f"{zlib.crc32(os.fsencode(os.environ.get('SLURM_JOB_ID', run_url))):08x}"
        self._file: Path | None = None
        with suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"ckptkeeper-{os.getuid()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                self._file = folder / f"{os.getpid()}-{_started(os.getpid())}-{self._job}-{id(self)}"
                self._file.touch()

    def peers(self) -> list[Peer]:
        found: dict[int, bool] = {}
        if not self._file:
            return []
        with suppress(OSError):
            for name in set(os.listdir(self._file.parent)) - {self._file.name}:
                with suppress(ValueError):
                    pid, started, job, _ = name.split("-")
                    if abs(_started(int(pid)) - int(started)) > 5:
                        self._file.with_name(name).unlink(missing_ok=True)
                    elif int(pid) != os.getpid():
                        found[int(pid)] = found.get(int(pid), False) or job == self._job
        return [Peer(*peer) for peer in found.items()]

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.unlink()


def _started(pid: int) -> int:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return int(process.create_time())
    return 0
