"""The costs that must not grow: an idle call, a long run's bookkeeping, the command line, and many saves."""

import statistics
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
from cases import SOAK
from msgspec.structs import replace
from watching import watch

import ckptkeeper as ck
from ckptkeeper.format.checksums import encode_document
from ckptkeeper.run.documents import require_record
from ckptkeeper.run.layout import RECORD
from ckptkeeper.storage import MARKER, open_store

STATE = {"w": np.zeros(4)}


def measure(folder: str) -> list[tuple[str, str]]:
    rows = [("`maybe_save` when nothing is due", f"{_idle_call(f'{folder}/idle') * 1e6:.2f} µs")]
    for count in (100, 10_000):
        run = _long_run(Path(folder, f"steps-{count}"), count)
        for command in (["inspect"], ["inspect", "--json"], ["prune", "--keep-last", "1", "--dry-run"]):
            rows.append((f"`{' '.join(command)}`, {count:,} steps", f"{_command(command, run):.2f} s"))
        rows.append(
            (f"A whole save of 32 bytes with its prune, {count:,} steps kept", f"{_save(run, count) * 1e3:.0f} ms")
        )
    marks = watch("soak", asdict(SOAK), "Keeper", f"{folder}/soak")
    for mark in marks:
        memory = (
            f"RSS {mark['rss'] / 2**20:.0f} MiB, commit charge {(mark['commit'] - marks[0]['commit']) / 2**20:+.0f} MiB"
        )
        rows.append((f"200 MB, {mark['event']}", f"{memory}, {mark['threads']} threads, {mark['files']} descriptors"))
    return rows


def _idle_call(run: str, calls: int = 1_000_000) -> float:
    with ck.Keeper(run, save_every=10**9) as keeper:
        began = time.perf_counter()
        for step in range(1, calls + 1):
            keeper.maybe_save(step, STATE, metrics={"loss": 0.0})
        return (time.perf_counter() - began) / calls


def _long_run(run: Path, count: int) -> Path:
    """One real step, and folders with copies of its record, which is all that a listing reads."""
    with ck.Keeper(run, keep=ck.Keep(last=count, best=ck.Best("loss"))) as keeper:
        keeper.save(count, STATE, metrics={"loss": 1.0})
    record = require_record(open_store(run), str(count))
    for step in range(1, count):
        (run / str(step)).mkdir()
        (run / str(step) / RECORD).write_bytes(encode_document(replace(record, step=step, folder=str(step))))
        (run / str(step) / MARKER).touch()
    return run


def _command(arguments: list[str], run: Path) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("ckptkeeper"), *arguments, run], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _save(run: Path, newest: int) -> float:
    times = []
    with ck.Keeper(run) as keeper:
        for step in range(newest + 1, newest + 22):
            began = time.perf_counter()
            keeper.save(step, STATE, metrics={"loss": 1.0})
            keeper.wait()
            times.append(time.perf_counter() - began)
    return statistics.median(times)
