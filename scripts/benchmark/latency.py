"""What round trips cost: 5 ms for every file operation, as on NFS, and 40 ms for every request to a bucket.

Files are slowed below libc's callers by slow_files.c, so tensorstore pays too. That needs a C compiler. The bucket is
the tests' GCS emulator, which Orbax's file layer cannot be confined to, so Orbax is measured on files only.
"""

import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import pi0_state
import presenting

import ckptkeeper as ck
from ckptkeeper.cli import main as command_line
from ckptkeeper.storage import open_store
from ckptkeeper.threads import map_parallel

FILE_SECONDS, REQUEST_SECONDS = 0.005, 0.04
LENGTHS = (10, 200)
STATES = {"300 leaves, 5 MB": (300, (64, 64)), "100 leaves, 105 MB": (100, (512, 512))}
KEPT, SAVES = 2, 5

Timer = Callable[[str], Any]


def measure(folder: str) -> str:
    """Returns a table. Each column is measured in a process of its own."""
    runs = Path(folder, "slow", "user", "project").resolve()
    runs.mkdir(parents=True)
    shim = Path(folder, "slow_files.so").resolve()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("slow_files.c"), "-ldl"], check=True)
    slow = {"LD_PRELOAD": shim, "SLOW_FOLDER": runs.parents[1], "SLOW_MICROSECONDS": str(round(FILE_SECONDS * 1e6))}
    _write_long_runs(runs)
    columns = {}
    with _slow_bucket(runs / "Keeper") as (bucket, variables):
        columns["Keeper, bucket"] = _in_child("Keeper", bucket, variables)
    columns = {name: _in_child(name, runs / name, slow) for name in ("Keeper", "Orbax")} | columns
    rows = (
        [row, *(f"{column[row]:.2f} s" if row in column else "" for column in columns.values())]
        for row in columns["Keeper"]
    )
    return presenting.table(["", *columns], rows)


def _state(leaves: int, shape: tuple[int, ...]) -> dict:
    return {f"layer{seed}": pi0_state.noise(seed, shape, jax.numpy.dtype("float32")) for seed in range(leaves)}


def _write_long_runs(runs: Path) -> None:
    state = _state(2, (8, 8))
    with ocp.CheckpointManager(runs / "Orbax" / "one") as manager:
        manager.save(1, args=ocp.args.StandardSave(state))
    for length in LENGTHS:
        with ck.Keeper(runs / "Keeper" / f"of-{length}", keep=ck.Keep(last=length)) as keeper:
            for step in range(1, length + 1):
                keeper.save(step, state)
                shutil.copytree(runs / "Orbax" / "one" / "1", runs / "Orbax" / f"of-{length}" / str(step))


@contextmanager
def _slow_bucket(runs: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the URL of a copy of `runs`, and the variables that lead there."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    before = dict(os.environ)
    try:
        import stores  # which keeps this process and its children from any real cloud

        server = stores.Server("gs")
        os.environ.update(stores.environment("gs", server.endpoint))
        bucket, local = open_store(f"gs://{stores.make_bucket('gs', server.endpoint)}/runs"), open_store(runs)
        map_parallel(lambda file: bucket.write(file.key, local.read(file.key)), local.walk(""), 4)
        server.fault = lambda _: time.sleep(REQUEST_SECONDS)
        yield bucket.url, {}
    finally:
        os.environ.clear()
        os.environ.update(before)


def _in_child(method: str, runs: Path | str, variables: dict[str, Any]) -> dict[str, float]:
    command = [sys.executable, __file__, method, runs]
    return json.loads(subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout)


class _Keeper:
    def __init__(self, run: str, kept: int) -> None:
        self._keeper = ck.Keeper(run, keep=ck.Keep(last=kept))
        self.resume, self.wait, self.close = self._keeper.resume, self._keeper.wait, self._keeper.close

    def save(self, step: int, state: Any) -> Callable[[], object]:
        return self._keeper.save(step, state).result


class _Orbax:
    def __init__(self, run: str, kept: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=kept, enable_background_delete=True)
        self._manager = ocp.CheckpointManager(run, options=options)
        self.wait, self.close = self._manager.wait_until_finished, self._manager.close

    def save(self, step: int, state: Any) -> Callable[[], object]:
        self._manager.save(step, args=ocp.args.StandardSave(state))
        return self.wait

    def resume(self, state: Any) -> None:
        self._manager.restore(self._manager.latest_step(), args=ocp.args.StandardRestore(state))


def _work(method: str, runs: str, timed: Timer) -> None:
    opened = {"Keeper": _Keeper, "Orbax": _Orbax}[method]

    def inspect(run: str, row: str) -> None:
        if method == "Keeper":
            with timed(row), redirect_stdout(io.StringIO()):
                assert command_line(["inspect", run]) == 0

    tiny = _state(2, (8, 8))
    manager = opened(f"{runs}/first", KEPT)  # imports, connections and compilations are no part of the figures
    manager.save(1, tiny)()
    manager.resume(tiny)
    manager.close()
    with redirect_stdout(io.StringIO()):
        command_line(["inspect", f"{runs}/first"])

    with timed("Open a new run"):
        manager = opened(f"{runs}/new", KEPT)
    manager.close()
    for length in LENGTHS:
        inspect(f"{runs}/of-{length}", f"{length} steps: `inspect`")
        with timed(f"{length} steps: open"):
            manager = opened(f"{runs}/of-{length}", length)
        with timed(f"{length} steps: resume 2 leaves"):
            manager.resume(tiny)
        with timed(f"{length} steps: the first save, until durable"):
            manager.save(length + 1, tiny)()
        manager.close()

    for name, (leaves, shape) in STATES.items():
        run, state = f"{runs}/leaves-{leaves}", jax.block_until_ready(_state(leaves, shape))
        manager = opened(run, KEPT)
        for step in range(1, SAVES + 1):
            state = jax.block_until_ready(jax.tree.map(jax.numpy.negative, state))  # so that no link is suggested
            manager.wait()
            if step <= KEPT:  # only the saves that prune are timed
                manager.save(step, state)()
                continue
            with timed(f"{name}: until durable"):
                with timed(f"{name}: stall"):
                    wait = manager.save(step, state)
                wait()
        with timed(f"{name}: close, which ends the deleting"):
            manager.close()
        manager = opened(run, KEPT)
        with timed(f"{name}: resume"):
            manager.resume(state)
        manager.close()
        with timed(f"{name}: `ck.load`"):
            ck.load(run, state)
        inspect(run, f"{name}: `inspect`")


if __name__ == "__main__":
    seconds: dict[str, list[float]] = {}

    @contextmanager
    def _timed(row: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds.setdefault(row, []).append(time.perf_counter() - began)

    _work(*sys.argv[1:], _timed)
    print(json.dumps({row: statistics.median(times) for row, times in seconds.items()}))
