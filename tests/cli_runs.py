"""Runs for the command line to look at."""

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import ckptkeeper as ck

LOSSES = {100: 0.9, 200: 0.2, 300: 0.5, 400: 0.6, 500: 0.7}


def items_at(step):
    return ck.Items(params={"w": np.full(1000, step, np.float32)}, opt={"m": np.full(2000, step, np.float32)})


def own_run(folder, **settings):
    with ck.Keeper(folder, **settings) as keeper:
        for step, loss in LOSSES.items():
            keeper.save(step, items_at(step), metrics={"loss": loss})
    return folder


def stock_run(folder):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step in (100, 200, 300):
            state = {"w": jnp.arange(1000.0) + step}
            manager.save(step, args=ocp.args.StandardSave(state), metrics={"loss": LOSSES[step]})
    return folder


def add_leftover(run, step, size=5000):
    folder = run / f"{step}.orbax-checkpoint-tmp-{'7' * 24}"
    folder.mkdir()
    (folder / "chunk").write_bytes(bytes(size))
    return folder
