"""The training loop that the SLURM and Kubernetes examples run: `python train.py RUN STEPS`. Put yours in its place."""

import logging
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import ckptkeeper as ck


@jax.jit
def train_step(weights: jax.Array, batch: np.ndarray) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch @ w - batch) ** 2))(weights)
    return weights - 0.1 * gradient, loss


def main(run: str, total: int) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("ckptkeeper").setLevel(logging.INFO)
    data = np.random.default_rng(0)
    with ck.Keeper(run, keep=ck.Keep(last=2), save_every="15m", grace="30s") as keeper:
        keeper.track(data=data)
        state, done = keeper.resume(lambda: {"weights": jnp.zeros((32, 32))})
        for step in range(done + 1, total + 1):
            state["weights"], loss = train_step(state["weights"], data.normal(size=(8, 32)))
            time.sleep(0.1)  # stands in for a model of real size
            keeper.maybe_save(step, state, metrics={"loss": loss}, force=step == total)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
