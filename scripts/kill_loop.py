"""Kills a JAX training loop with SIGKILL at random moments, and checks that it loses nothing.

    python scripts/kill_loop.py --kills 500

Each life of the loop resumes, trains and saves until it is killed. After each kill every step in the run is read back
whole, and none that was committed may be missing unless the policy lets it go. At the end the state must equal, bit
for bit, that of a loop that was never interrupted. The loop compresses, links its frozen weights, and sends its chunks
through scratch, which is damaged after one kill in ten. Lives are forked from this process, which imports JAX but never
starts it, so that each takes a fraction of a second.
"""

import argparse
import hashlib
import json
import os
import random
import select
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ckptkeeper as ck
from ckptkeeper import Keeper, load
from ckptkeeper.run.run import Run
from ckptkeeper.run.writer import Writer
from ckptkeeper.saving import pipeline
from ckptkeeper.storage import open_store

SAVE_EVERY, MILESTONE = 5, 100
KEEP = ck.Keep(last=1, every=MILESTONE, archive_items="params")
SETTINGS = {"compression": "max", "link_unchanged": True, "host_budget": 0, "scratch_budget": "16MiB"}
PHASES = {
    "open": (Keeper, "__init__"),
    "resume": (Keeper, "resume"),
    "capture": (Keeper, "save"),
    "write": (pipeline, "write"),
    "commit": (Writer, "commit"),
    "prune": (Writer, "prune"),
    "delete": (Run, "delete"),
}
PATIENCE_SECONDS = 300

Tell = Callable[..., None]


def initial_state() -> ck.Items:
    rng = np.random.default_rng(0)
    params = {
        name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in (("a", (64, 1024)), ("b", (1024, 64)))
    }
    frozen = rng.integers(-4, 5, (64, 1024)).astype(np.float32) / 40
    return ck.Items(params=params, momentum=jax.tree.map(np.zeros_like, params), frozen=frozen)


def train_step(params: Any, momentum: Any, frozen: jax.Array, batch: jax.Array) -> tuple[Any, Any]:
    gradients = jax.grad(lambda p: jnp.mean((jnp.tanh(batch @ (frozen + p["a"])) @ p["b"] - batch) ** 2))(params)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradients)
    return jax.tree.map(lambda p, m: p - 0.01 * m, params, momentum), momentum


def advance(state: ck.Items, data: np.random.Generator) -> ck.Items:
    batch = data.normal(size=(16, 64)).astype(np.float32)
    params, momentum = jax.jit(train_step, donate_argnums=(0, 1))(
        state["params"], state["momentum"], state["frozen"], batch
    )
    return ck.Items(params=params, momentum=momentum, frozen=state["frozen"])


def digest(state: ck.Items) -> str:
    leaves = jax.tree.leaves([state["params"], state["momentum"], state["frozen"]])
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()


def train(tell: Tell, run: Path, total: int) -> None:
    for phase, (owner, method) in PHASES.items():
        setattr(owner, method, _announced(getattr(owner, method), phase, tell))
    data = np.random.default_rng(1)

    def on_save(report: ck.SaveReport) -> None:
        tell("places", report.bytes_by_place)

    with Keeper(
        run, keep=KEEP, save_every=SAVE_EVERY, scratch=run.with_name("scratch"), on_save=on_save, **SETTINGS
    ) as keeper:
        keeper.track(data=data)
        state, done = keeper.resume(initial_state())
        tell("resumed", done)
        for step in range(done + 1, total + 1):
            state = advance(state, data)
            keeper.maybe_save(step, state, force=step == total)
    tell("digest", digest(state))


def train_undisturbed(tell: Tell, total: int) -> None:
    state, data = initial_state(), np.random.default_rng(1)
    for _ in range(total):
        state = advance(state, data)
    tell("digest", digest(state))


def _announced(method: Callable[..., Any], phase: str, tell: Tell) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        tell("begin", phase)
        result = method(*args, **kwargs)
        if phase == "commit":
            tell("committed", args[1].step)
        tell("end", phase)
        return result

    return call


class Life:
    """A forked child, and what it has told us."""

    def __init__(self, work: Callable[..., None], *args: Any) -> None:
        reader, writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                work(
                    lambda *message: os.write(writer, json.dumps([*message, time.monotonic()]).encode() + b"\n"), *args
                )
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        os.close(writer)
        self.pipe = os.fdopen(reader, "rb", buffering=0)
        self.heard: list[list[Any]] = []

    def listen(self, until: tuple[str, str] | None = None, times: int = 1) -> None:
        """Until a message has come so many times, or the child has ended."""
        while sum(tuple(message[:2]) == until for message in self.heard) < times:
            require(select.select([self.pipe], [], [], PATIENCE_SECONDS)[0], "the training loop hangs")
            if not (line := self.pipe.readline()):
                require(until is None, "the training loop ended by itself")
                return
            self.heard.append(json.loads(line))

    def said(self, kind: str) -> list[Any]:
        return [value for what, value, _ in self.heard if what == kind]


@contextmanager
def living(work: Callable[..., None], *args: Any) -> Iterator[Life]:
    """Kills the child on leaving."""
    life = Life(work, *args)
    try:
        yield life
    finally:
        os.kill(life.pid, signal.SIGKILL)
        os.waitpid(life.pid, 0)
        life.listen()
        life.pipe.close()


def run_to_the_end(work: Callable[..., None], *args: Any) -> str:
    with living(work, *args) as life:
        life.listen()
    require(life.said("digest"), "the training loop failed")
    return life.said("digest")[0]


def read_back(tell: Tell, run: Path, numbers: list[int]) -> None:
    for number in numbers:
        load(run, step=number, numpy=True)
    tell("digest", "intact")


def check_run(run: Path, committed: int, checked: set[tuple[int, bool]]) -> int:
    """Returns the newest step. `checked` spares reading an unchanged milestone again."""
    steps = Run(open_store(run)).listing().steps
    newest = steps[-1].step if steps else 0
    require(newest >= committed, f"step {committed} was committed, but the newest is {newest}")
    require(not steps or steps[-1].resumable, f"step {newest} cannot be resumed")
    lost = set(range(MILESTONE, newest, MILESTONE)) - {step.step for step in steps}
    require(not lost, f"the milestones {lost} are lost")
    fresh = {(step.step, step.thinned) for step in steps} - checked
    run_to_the_end(read_back, run, [number for number, _ in fresh])
    checked |= fresh
    return newest


def scratch_files(run: Path) -> list[Path]:
    return sorted(path for path in run.with_name("scratch").rglob("*") if path.is_file())


def kill_loop(run: Path, kills: int, seed: int) -> dict[str, Any]:
    rng, landed, checked = random.Random(seed), Counter[str](), set[tuple[int, bool]]()
    seconds, newest, unfinished = dict.fromkeys(PHASES, 0.005), 0, 0
    saved = Counter[str]()
    for _ in range(kills):
        phase = rng.choices(list(PHASES), weights=(1, 1, 2, 4, 3, 3, 2))[0]
        with living(train, run, sys.maxsize) as life:
            life.listen(("begin", phase), times=1 if phase in ("open", "resume") else rng.randint(1, 4))
            time.sleep(rng.uniform(0, seconds[phase] * rng.choice((1, 1, 3))))
        require(life.said("resumed") in ([], [newest]), f"it resumed from {life.said('resumed')}, not {newest}")
        for places in life.said("places"):
            saved.update(places)
        if rng.random() < 0.1 and (copies := scratch_files(run)):
            with rng.choice(copies).open("r+b") as copy:
                copy.write(b"damage")
        began: dict[str, float] = {}
        for what, name, when in life.heard:
            if what == "begin":
                began[name] = when
            elif what == "end" and name in began:
                seconds[name] = when - began.pop(name)
        landed[next((name for name in reversed(PHASES) if name in began), "train")] += 1
        unfinished += bool(Run(open_store(run)).listing().leftovers)
        newest = check_run(run, max([newest, *life.said("committed")]), checked)

    total = newest + 2 * SAVE_EVERY + 1
    final, expected = run_to_the_end(train, run, total), run_to_the_end(train_undisturbed, total)
    require(final == expected, "the final state differs from that of a loop that was never killed")
    check_run(run, total, set())
    left = {path.name for path in run.iterdir()} - {"ckptkeeper.json", ".ckptkeeper"}
    require(left == set(map(str, [*range(MILESTONE, total, MILESTONE), total])), f"the run holds {sorted(left)}")
    stale = {path.read_bytes() for path in scratch_files(run)}
    stale -= {path.read_bytes() for path in (run / str(total)).rglob("*") if path.is_file()}
    require(len(stale) <= 1, f"{len(stale)} files of older steps are left in scratch")  # the frozen one may be damaged
    return {
        "kills": kills,
        "landed_in": dict(landed),
        "left_unfinished_folders": unfinished,
        "bytes_by_place": dict(+saved),
        "steps": total,
        "sha256": final,
    }


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {otherwise}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to make the run: by default, the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(json.dumps(kill_loop(Path(folder, "run"), options.kills, options.seed)))


if __name__ == "__main__":
    main()
