"""The memory of this job's processes, and which other trainers run on this host."""

import os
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
    return psutil.Process().memory_info().rss


def tree_usage(roots: Iterable[int]) -> list[Usage]:
    """The processes and their descendants. Forked workers share pages, so of those only the private ones count."""
    found: dict[int, Usage] = {}
    for pid in roots:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            found[pid] = Usage(pid, root.name(), root.memory_info().rss)
            for child in root.children(recursive=True):
                with suppress(psutil.Error):
                    found.setdefault(child.pid, Usage(child.pid, child.name(), child.memory_full_info().uss))
    return list(found.values())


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
        with suppress(OSError):
            for file in self._file.parent.iterdir() if self._file else ():
                with suppress(ValueError):
                    pid, started, job, _ = file.name.split("-")
                    if abs(_started(int(pid)) - int(started)) > 5:
                        file.unlink(missing_ok=True)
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
