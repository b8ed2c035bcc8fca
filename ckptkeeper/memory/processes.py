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

from ckptkeeper.memory.kernel_files import read_table
from ckptkeeper.units import KiB


class Usage(NamedTuple):
    pid: int
    name: str
    bytes: int


class Peer(NamedTuple):
    """Another process on this host with an open Keeper."""

    pid: int
    same_job: bool


def own_memory() -> int:
    """This process's resident set."""
    return _process(os.getpid()).memory_info().rss


_process = functools.lru_cache(maxsize=1)(psutil.Process)


def tree_usage(roots: Iterable[int]) -> list[Usage]:
    """The memory that the processes and their descendants hold, and that the kernel cannot simply drop."""
    found: dict[int, Usage] = {}
    for pid in roots:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            found[pid] = Usage(pid, root.name(), _unreclaimable(root))
            if pid == os.getpid() and not _has_children():
                continue
            for child in root.children(recursive=True):
                with suppress(psutil.Error):
                    found.setdefault(child.pid, Usage(child.pid, child.name(), _private(child)))
    return list(found.values())


def _unreclaimable(process: psutil.Process) -> int:
    """The resident set without its mapped files, such as a memory-mapped data set, which are only cache."""
    status = read_table(f"/proc/{process.pid}/status")
    if "RssAnon" not in status:  # not Linux
        return process.memory_info().rss
    return (status["RssAnon"] + status["RssShmem"]) * KiB


def _private(process: psutil.Process) -> int:
    """The same for a child, without the pages that it shares with its parent since the fork."""
    dirty = read_table(f"/proc/{process.pid}/smaps_rollup").get("Private_Dirty")
    return min(_unreclaimable(process), process.memory_full_info().uss if dirty is None else dirty * KiB)


def _has_children() -> bool:
    """A cheap test that reaps none of them. Listing the children reads every process on the machine."""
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
        """The other live trainers. Removes the files of dead ones."""
        if not self._file:
            return []
        same_job: dict[int, bool] = {}
        with suppress(OSError):
            for name in set(os.listdir(self._file.parent)) - {self._file.name}:
                with suppress(ValueError):
                    pid, started, job, _ = name.split("-")
                    if abs(_started(int(pid)) - int(started)) > 5:
                        self._file.with_name(name).unlink(missing_ok=True)
                    elif int(pid) != os.getpid():
                        same_job[int(pid)] = same_job.get(int(pid), False) or job == self._job
        return [Peer(*peer) for peer in same_job.items()]

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.unlink()


def _started(pid: int) -> int:
    """When the process started, or 0 if it has ended."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return int(process.create_time())
    return 0
