"""A train state with the leaf shapes of a pi0 fine-tune, at any scale."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

_ROW = 4096


def _decoder(depth: int, width: int, hidden: int) -> dict[str, tuple[int, ...]]:
    return {
        "q": (depth, 8, width, 256),
        "kv": (depth, 2, 1, width, 256),
        "out": (depth, 8, 256, width),
        "gating": (depth, 2, width, hidden),
        "linear": (depth, hidden, width),
        "attn_norm": (depth, width),
        "mlp_norm": (depth, width),
    }


def shapes(scale: float) -> dict[str, dict[str, tuple[int, ...]]]:
    """Leaf shapes by module. Scale 1 is about 3.2B parameters; it shrinks depth and vocabulary."""
    depth, vision_depth = max(1, round(18 * scale)), max(1, round(27 * scale))
    vision = dict.fromkeys(("q", "k", "v"), (vision_depth, 1152, 16, 72))
    vision |= {
        "out": (vision_depth, 16, 72, 1152),
        "up": (vision_depth, 1152, 4304),
        "down": (vision_depth, 4304, 1152),
        "norm": (vision_depth, 1152),
        "patches": (14, 14, 3, 1152),
        "head": (1152, 2048),
    }
    return {
        "llm": _decoder(depth, 2048, 16384) | {"embedding": (math.ceil(257152 * scale), 2048)},
        "expert": _decoder(depth, 1024, 4096),
        "vision": vision,
        "lora": {"a": (depth, 2, 2048, 16), "b": (depth, 2, 16, 16384)},
    }


def make(scale: float, lora: bool = False) -> dict:
    """Random parameters and Adam moments. With `lora`, both decoders are frozen bfloat16."""
    frozen = {"llm", "expert"} if lora else set()
    seeds = iter(range(10_000))

    def draw(module: dict, dtype) -> dict:
        return {name: noise(next(seeds), shape, dtype) for name, shape in module.items()}

    modules = shapes(scale)
    trained = {name: module for name, module in modules.items() if name not in frozen}
    state = {
        "frozen": {name: draw(modules[name], jnp.bfloat16) for name in sorted(frozen)},
        "params": {name: draw(module, jnp.float32) for name, module in trained.items()},
        "mu": {name: draw(module, jnp.float32) for name, module in trained.items()},
        "nu": {name: draw(module, jnp.float32) for name, module in trained.items()},
        "step": jnp.zeros((), jnp.int32),
    }
    return jax.block_until_ready({name: part for name, part in state.items() if name == "step" or part})


def _fill(seed, shape, dtype):
    # Hashed positions: as hard to compress as trained weights, and far quicker than threefry.
    x = jax.lax.iota(jnp.uint32, math.prod(shape)) + seed * jnp.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)
    x = (x ^ (x >> 16)).astype(jnp.int32)
    return (x.astype(jnp.float32) * (0.02 / 2**31)).astype(dtype).reshape(shape)


_fill_jit = jax.jit(_fill, static_argnums=(1, 2))


def noise(seed: int, shape: tuple[int, ...], dtype) -> jax.Array:
    return _fill_jit(jnp.uint32(seed), shape, dtype)


def _random_rows(seed, count: int) -> jax.Array:
    return jax.random.bits(jax.random.key(seed, impl="rbg"), (count, _ROW // 4)).view(jnp.uint8)


def half_full_buffer(size: int) -> jax.Array:
    """Rows of random bytes, and as many of zeros."""
    rows = size // _ROW // 2
    return jnp.pad(_random_rows(0, rows), [(0, rows), (0, 0)])


def _step(state: dict) -> dict:
    moved = {name: jax.tree.map(lambda x: x * 0.999 + 1e-5, state[name]) for name in ("params", "mu", "nu")}
    if "replay" in state:  # a hundredth of the buffer is overwritten
        rows = _random_rows(state["step"] + 1, len(state["replay"]) // 100)
        moved["replay"] = jax.lax.dynamic_update_slice_in_dim(state["replay"], rows, state["step"] % 50 * len(rows), 0)
    return state | moved | {"step": state["step"] + 1}


train_step = jax.jit(_step, donate_argnums=0)
"""Changes every trained leaf and donates the whole state, as openpi's step does."""


def nbytes(state: dict) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state))
