"""One measurement, in a process of its own. It reports times; its parent watches its memory."""

import gc
import json
import logging
import statistics
import sys
import threading
import time

import jax
import pi0_state
import states
from methods import METHODS

import ckptkeeper as ck

logging.getLogger("absl").setLevel(logging.ERROR)


def mark(event: str, **figures: object) -> None:
    """Waits while the parent takes its readings."""
    gc.collect()
    print("MARK", json.dumps({"event": event, **figures}), flush=True)
    input()


def timed_step(state: dict) -> tuple[dict, float]:
    began = time.perf_counter()
    return jax.block_until_ready(pi0_state.train_step(state)), time.perf_counter() - began


def warm_state(case: dict) -> tuple[dict, float]:
    """The state after a few steps, and the time of a plain step."""
    state, times = states.make(*case["state"]), []
    state = jax.device_put(state, states.shardings(state, case["devices"]), donate=True)
    for _ in range(4):
        state, seconds = timed_step(state)
        times.append(seconds)
    return state, statistics.median(times[1:])


def save(case: dict, name: str, directory: str) -> None:
    state, plain = warm_state(case)
    method, stalls, durables, slowdowns = METHODS[name](directory), [], [], []
    mark("start", bytes=pi0_state.nbytes(state))
    for step in range(1, case["saves"] + 1):
        method.prepare(state)
        began = time.perf_counter()
        method.save(step, state)
        waiter = threading.Thread(target=lambda b=began: (method.wait(), durables.append(time.perf_counter() - b)))
        if name.startswith("raw"):
            durables.append(time.perf_counter() - began)
        else:
            waiter.start()
        state, _ = timed_step(state)
        stalls.append(time.perf_counter() - began - plain)
        if jax.default_backend() != "cpu" and waiter.is_alive():  # on CPU, more steps would only starve the writer
            state, seconds = timed_step(state)
            slowdowns.append(seconds / plain)
        if waiter.ident:
            waiter.join()
        time.sleep(0.2)
    mark("end", bytes=pi0_state.nbytes(state), stalls=stalls, durables=durables, step_slowdowns=slowdowns)
    method.close()


def restore(case: dict, name: str, directory: str) -> None:
    shapes = jax.eval_shape(lambda: states.make(*case["state"]))
    placed = states.shardings(
        shapes, case["restore_devices"] or case["devices"], last_axis=bool(case["restore_devices"])
    )
    target = jax.tree.map(lambda leaf, s: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=s), shapes, placed)
    jax.block_until_ready(jax.numpy.zeros(1) + 1)
    method, _ = METHODS[name](directory), ck.load
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    mark("start", bytes=size)
    began = time.perf_counter()
    restored = jax.block_until_ready(method.restore(target))
    seconds = time.perf_counter() - began
    mark("end", seconds=seconds, resident=size * (restored is not None and jax.default_backend() == "cpu"))
    method.close()


def soak(case: dict, name: str, directory: str) -> None:
    state, _ = warm_state(case)
    with ck.Keeper(directory, keep=ck.Keep(last=1), save_every=1) as keeper:
        for step in range(1, case["saves"] + 1):
            state = pi0_state.train_step(state)
            keeper.maybe_save(step, state)
            if step in (3, case["saves"] // 2, case["saves"]):
                keeper.wait()
                time.sleep(0.1)
                mark(f"after save {step}")


if __name__ == "__main__":
    task, case, name, directory = sys.argv[1:]
    {"save": save, "restore": restore, "soak": soak}[task](json.loads(case), name, directory)
