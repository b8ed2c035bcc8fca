"""Running a worker, and reading its memory from outside."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from ckptkeeper.format.chunks import allocate

_RESERVE = 2**30  # a worker that leaves the machine less than this is ended


def _kilobytes(file: str, name: str) -> int:
    return 1024 * next(
        (int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(name)), 0
    )


def _touch_free_memory(size: int) -> None:
    """A hypervisor may take back free pages within seconds, and backing them again can cost more than a whole save."""
    allocate(min(size, _kilobytes("/proc/meminfo", "MemFree") * 2 // 3))[::4096] = 1


def watch(task: str, case: dict, method: str, directory: str) -> list[dict] | None:
    """The worker's marks, each with readings. None if it ran out of memory.

    `peak` is the kernel's high-water mark since the last mark. The commit charge is the whole machine's.
    """
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={case['devices']}"
    command = [sys.executable, Path(__file__).with_name("worker.py"), task, json.dumps(case), method, directory]
    worker = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ | {"XLA_FLAGS": flags})
    process, status, marks, samples = psutil.Process(worker.pid), f"/proc/{worker.pid}/status", [], []
    stop, sampling, paused = threading.Event(), threading.Lock(), 0.0

    def read() -> tuple[float, int, int]:
        return time.monotonic() - paused, _kilobytes(status, "VmRSS"), _kilobytes("/proc/meminfo", "Committed_AS")

    def sample() -> None:
        while not stop.wait(0.02):
            with sampling:
                samples.append(read())
            if _kilobytes("/proc/meminfo", "MemAvailable") < _RESERVE:
                worker.kill()

    sampler = threading.Thread(target=sample)
    sampler.start()
    for line in worker.stdout:
        if line.startswith("TOUCH "):
            with sampling:
                began = time.monotonic()
                _touch_free_memory(int(int(line[6:]) * (1.1 if "Orbax" not in method else 3 if task == "save" else 2)))
                paused += time.monotonic() - began
            print(file=worker.stdin, flush=True)
        elif line.startswith("MARK "):
            mark = json.loads(line[5:])
            samples.append(now := read())
            readings = {"rss": now[1], "commit": now[2], "peak": _kilobytes(status, "VmHWM"), "samples": samples[:]}
            marks.append(mark | readings | {"threads": process.num_threads(), "files": process.num_fds()})
            samples[:] = [now]
            Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
            print(file=worker.stdin, flush=True)
    stop.set()
    sampler.join()
    if worker.wait() not in (0, -9):
        raise RuntimeError(f"{method} failed to {task} {case['name']}: see above.")
    return None if worker.returncode else marks


def drop_from_cache(directory: str) -> None:
    os.sync()
    for path in Path(directory).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
