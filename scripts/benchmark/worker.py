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
import throttling
import train_loop
from methods import METHODS, Method, Raw

import ckptkeeper as ck

logging.getLogger("absl").setLevel(logging.ERROR)


def mark(event: str, **figures: object) -> None:
    """Waits while the parent takes its readings."""
    gc.collect()
    print("MARK", json.dumps({"event": event, **figures}), flush=True)
    input()


def touch_free_memory(size: int) -> None:
    """The parent does it, so that this process's peak is left alone."""
    print("TOUCH", size, flush=True)
    input()


def timed_step(state: dict) -> tuple[dict, float]:
    began = time.perf_counter()
    return jax.block_until_ready(pi0_state.train_step(state)), time.perf_counter() - began


def warm_state(case: dict) -> dict:
    state = states.make(*case["state"])
    return timed_step(jax.device_put(state, states.shardings(state, case["devices"]), donate=True))[0]


def save_and_step(method: Method, step: int, state: dict) -> tuple[dict, dict[str, float]]:
    """The next state, and the seconds from the call until the step after it ends, and until the save is durable."""
    times = {}

    def wait() -> None:
        method.wait()
        times["durable"] = time.perf_counter() - began

    method.prepare(state)
    touch_free_memory(0 if type(method) is Method else pi0_state.nbytes(state))
    waiter, began = threading.Thread(target=wait), time.perf_counter()
    method.save(step, state)
    waiter.start()
    if isinstance(method, Raw):
        waiter.join()
    state, _ = timed_step(state)
    times["stepped"] = time.perf_counter() - began
    waiter.join()
    time.sleep(0.2)
    return state, times


def throttle(case: dict, name: str, directory: str) -> throttling.Link | None:
    is_slow = case["storage_speed"] and not name.endswith("local disk")
    return throttling.Link(directory, case["storage_speed"]) if is_slow else None


def save(case: dict, name: str, directory: str) -> None:
    state, idle, saves = warm_state(case), [], []
    for step in range(4):  # a plain step is timed in the same way, after a save that does nothing
        state, times = save_and_step(Method(directory), step, state)
        idle.append(times["stepped"])
    method, plain = METHODS[name](directory), statistics.median(idle[1:])
    throttle(case, name, directory)
    mark("start")
    for step in range(1, case["saves"] + 1):
        if case["requeue_every"] and step > 1 and step % case["requeue_every"] == 1:
            method.close()
            method = METHODS[name](directory)
            state = method.begin_training(state)
        state, times = save_and_step(method, step, state)
        saves.append(times)
    mark(
        "end",
        bytes=pi0_state.nbytes(state),
        stalls=[times["stepped"] - plain for times in saves],
        durables=[times["durable"] for times in saves],
    )
    method.close()


def train(case: dict, name: str, directory: str) -> None:
    loop = train_loop.Loop(warm_state(case), *case["loop"])
    schedule = {"save_every": loop.steps_in_stretch} if name.startswith("Keeper") else {}
    method = METHODS[name](directory, **schedule)
    mark("start")
    lost, durables = loop.measure(method, case["saves"])
    time.sleep(1)  # memory is given back in the background
    mark("end", bytes=pi0_state.nbytes(loop.state), stalls=lost, durables=durables)
    method.close()


def restore(case: dict, name: str, directory: str) -> None:
    shapes = jax.eval_shape(lambda: states.make(*case["state"]))
    placed = states.shardings(
        shapes, case["restore_devices"] or case["devices"], last_axis=bool(case["restore_devices"])
    )
    target = jax.tree.map(lambda leaf, s: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=s), shapes, placed)
    jax.block_until_ready(jax.numpy.zeros(1) + 1)
    link = throttle(case, name, directory)
    method, _ = METHODS[name](directory), ck.load
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    mark("start")
    touch_free_memory(size)
    began = time.perf_counter()
    restored = jax.block_until_ready(method.restore(target))
    seconds = time.perf_counter() - began
    resident = size * (restored is not None and jax.default_backend() == "cpu")
    mark("end", seconds=seconds, resident=resident, fetched=link and link.carried)
    method.close()


def soak(case: dict, name: str, directory: str) -> None:
    state = warm_state(case)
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
    {"save": save, "train": train, "restore": restore, "soak": soak}[task](json.loads(case), name, directory)
