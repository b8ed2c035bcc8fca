"""Training time lost to saves, in a loop whose host runs ahead of the device as a real trainer's does.

A save that is timed on an idle device hides any wait for queued train steps. So here training goes on throughout, and
"lost" is the time of a stretch of steps with one save in it, less that of as many steps with none.
"""

import threading
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import pi0_state
from methods import Method

STEPS_AHEAD = 10
"""The loop reads its loss, and so waits for the device, only once in this many steps."""

Step = Callable[[dict], tuple[dict, jax.Array]]


def step_lasting(seconds: float) -> Step:
    """A donating train step that is padded with matrix products to about this long."""
    side = 256 if jax.default_backend() == "cpu" else 16384

    def products(count: int, seed: jax.Array) -> jax.Array:
        factor = result = jnp.full((side, side), 1 / side, jnp.bfloat16) + (0 * seed).astype(jnp.bfloat16)
        for _ in range(count):  # unrolled, because the host cannot run ahead of a loop on a GPU
            result = result @ factor
        return result[0, 0]

    def seconds_for(count: int) -> float:
        sample = jax.jit(lambda seed: products(count, seed))
        sample(0).block_until_ready()
        began = time.perf_counter()
        sample(0).block_until_ready()
        return time.perf_counter() - began

    count = max(1, round(seconds * 8 / seconds_for(8)))
    return jax.jit(lambda state: (pi0_state.train_step(state), products(count, state["step"])), donate_argnums=0)


class Loop:
    def __init__(self, state: dict, step_seconds: float, stretch_seconds: float) -> None:
        self.state, self._step, self._number = state, step_lasting(step_seconds), 0
        self.steps_in_stretch = STEPS_AHEAD * max(1, round(stretch_seconds / step_seconds / STEPS_AHEAD))
        self._train(Method(""), 3)
        self._plain_seconds = min(self._train(Method(""), self.steps_in_stretch) for _ in range(2))
        self._saves: list[_TimedSave] = []

    def measure(self, method: Method, saves: int) -> tuple[list[float], list[float]]:
        """Returns the seconds lost to each save, and the seconds until each was durable."""
        self._number = 0
        self.state = method.begin_training(self.state)
        self._train(method, self.steps_in_stretch - STEPS_AHEAD // 2)  # so that each save finds steps queued
        lost = []
        for _ in range(saves):
            lost.append(self._train(method, self.steps_in_stretch, saving=True) - self._plain_seconds)
            self._saves[-1].join()
        return lost, [save.seconds for save in self._saves]

    def _train(self, method: Method, steps: int, saving: bool = False) -> float:
        began = time.perf_counter()
        for index in range(1, steps + 1):
            self.state, loss = self._step(self.state)
            self._number += 1
            if saving and self._number % self.steps_in_stretch == 0:
                self._saves.append(_TimedSave(method, loss))
                method.after_step(self._number, self.state, is_due=True)
                self._saves[-1].has_returned.set()
            else:
                method.after_step(self._number, self.state, is_due=False)
            if index % STEPS_AHEAD == 0:
                float(loss)
        jax.block_until_ready(self.state)
        return time.perf_counter() - began


class _TimedSave(threading.Thread):
    """Counts from the end of the step that is saved, since no method can begin before that."""

    def __init__(self, method: Method, loss: jax.Array) -> None:
        super().__init__()
        self._method, self._loss, self.has_returned = method, loss, threading.Event()
        self.start()

    def run(self) -> None:
        self._loss.block_until_ready()
        began = time.perf_counter()
        self.has_returned.wait()
        self._method.wait()
        self.seconds = time.perf_counter() - began
