"""Trains a small transformer on Python's own source, kills it, resumes it, and compares it with an unbroken run."""

import argparse
import hashlib
import logging
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ckptkeeper as ck

WIDTH, CONTEXT, BATCH, VOCABULARY = 96, 64, 16, 128


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.before_attention, self.before_mlp = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.05, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.before_attention(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.before_mlp(x)))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens, self.positions = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs), nnx.LayerNorm(WIDTH, rngs=rngs))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        return self.head(self.blocks(self.tokens(text) + self.positions(jnp.arange(CONTEXT))))


def train(directory: Path, total: int) -> None:
    """An ordinary training loop. Run it again and it carries on."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(source.read_bytes() for source in sources), np.uint8) % VOCABULARY
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 4e-3, total // 10, total))
    graph, _, _ = nnx.split(nnx.eval_shape(lambda: Transformer(nnx.Rngs(0))), nnx.Param, ...)

    def init_state() -> dict:
        _, params, rngs = nnx.split(Transformer(nnx.Rngs(0)), nnx.Param, ...)
        return jax.tree.map(jnp.copy, {"params": params, "rngs": rngs, "optimizer": optimizer.init(params)})

    def step_function(state: dict, batch: jax.Array) -> tuple[dict, jax.Array]:
        def loss_of(params: nnx.State) -> tuple[jax.Array, nnx.State]:
            model = nnx.merge(graph, params, jax.tree.map(lambda leaf: leaf, state["rngs"]))
            loss = optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()
            return loss, nnx.split(model, nnx.Param, ...)[2]

        (loss, rngs), gradients = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
        updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "rngs": rngs, "optimizer": moments}, loss

    train_step, sampler = jax.jit(step_function, donate_argnums=0), np.random.default_rng(0)
    keep = ck.Keep(last=2, every=total // 2, best=ck.Best("loss"))
    with ck.Keeper(directory, keep=keep, save_every=total // 10, host_budget="64MiB") as keeper:
        keeper.track(sampler=sampler)
        state, done = keeper.resume(init_state)
        for step in range(done + 1, total + 1):
            starts = sampler.integers(len(text) - CONTEXT, size=(BATCH, 1))
            state, loss = train_step(state, text[starts + np.arange(CONTEXT + 1)].astype(np.int32))
            keeper.maybe_save(step, state, metrics={"loss": loss}, force=step == total)
            if step % (total // 20) == 0:
                print(f"step {step}: loss {loss:.3f}", flush=True)


def run_trainer(directory: Path, total: int, kill_at: int | None = None, quiet: bool = False) -> None:
    command = [sys.executable, __file__, "--train", directory, "--steps", str(total)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stdout:
            if not quiet:
                print("  " + line.replace(f"{directory.parent}/", ""), end="", flush=True)
            if line.startswith(f"step {kill_at}:"):
                trainer.kill()
                print(f"  SIGKILL at step {kill_at}.")
                return
    if trainer.returncode:
        sys.exit(f"The trainer failed with status {trainer.returncode}.")


def digest(directory: Path) -> str:
    weights = jax.tree.leaves(ck.load(directory, subtree="params", numpy=True))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in weights)).hexdigest()[:16]


def demonstrate(folder: Path, total: int) -> None:
    print("1. Training, until the job is killed without warning.", flush=True)
    run_trainer(folder / "killed", total, kill_at=total // 20 * 11)
    print("2. The same command again.", flush=True)
    run_trainer(folder / "killed", total)
    print("3. For comparison, a run that nothing interrupts.", flush=True)
    run_trainer(folder / "unbroken", total, quiet=True)
    resumed, unbroken = digest(folder / "killed"), digest(folder / "unbroken")
    print(f"  SHA-256 of the final weights: {resumed} resumed, {unbroken} unbroken.")
    if resumed != unbroken:
        sys.exit("The weights differ. On a GPU, set XLA_FLAGS=--xla_gpu_deterministic_ops=true.")
    print("  They are bit-identical.\n4. ckptkeeper inspect killed\n", flush=True)
    subprocess.run([sys.executable, "-m", "ckptkeeper", "inspect", folder / "killed"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="a multiple of 20")
    parser.add_argument("--train", type=Path, metavar="FOLDER", help="only train, in this folder")
    arguments = parser.parse_args()
    if arguments.steps <= 0 or arguments.steps % 20:
        parser.error("--steps must be a multiple of 20")
    if arguments.train:
        logging.getLogger("ckptkeeper").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("ckptkeeper").setLevel(logging.INFO)
        train(arguments.train, arguments.steps)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            demonstrate(Path(scratch).resolve(), arguments.steps)
