"""States with real values, which compress as a user's would. The models come from Hugging Face, once."""

import json
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pi0_state
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file, save_file

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

_FINE_TUNED = Path(tempfile.gettempdir(), "ckptkeeper-benchmark-fine-tuned.safetensors")
_STEPS, _TOKENS, _HEADS, _LORA_RANK = 12, 96, 12, 8


def make(kind: str) -> dict:
    """`float32` and `bfloat16` are weights, `adam` has real moments too, and `adapters` is a LoRA fine-tune."""
    state = {"params": {}, "mu": {}, "nu": {}, "step": jnp.zeros((), jnp.int32)}
    if kind == "adam":
        if not _FINE_TUNED.exists():
            save_file(_fine_tune(_weights(GPT2)), _FINE_TUNED)
        for name, array in load_file(_FINE_TUNED).items():
            part, _, leaf = name.partition("/")
            state[part][leaf] = array
        return state
    weights = _weights(GPT2 if kind == "float32" else SMOL)
    if kind != "adapters":
        return state | {"params": weights}
    adapted = {name: array.shape for name, array in weights.items() if re.search(r"[qv]_proj", name)}
    shapes = {f"{name}.{side}": (shape[side], _LORA_RANK) for name, shape in adapted.items() for side in (0, 1)}
    for at, part in enumerate(("params", "mu", "nu")):
        seeded = enumerate(shapes.items(), start=1000 * at)
        state[part] = {name: pi0_state.noise(seed, shape, jnp.float32) for seed, (name, shape) in seeded}
    return state | {"frozen": weights}


def _weights(model: str) -> dict:
    stored = load_file(hf_hub_download(model, "model.safetensors"))
    # GPT-2's file also holds its causal masks, which are no weights and would flatter any codec.
    return {name.removeprefix("transformer."): x for name, x in stored.items() if not name.endswith(".attn.bias")}


def _fine_tune(params: dict) -> dict:
    """Trains on this project's manual, taking each word that is a single token."""
    vocabulary = json.loads(Path(hf_hub_download(GPT2, "vocab.json")).read_text())
    text = (Path(__file__).parents[2] / "docs" / "memory.md").read_text()
    tokens = np.array([vocabulary[f"Ġ{word}"] for word in re.findall(r"\w+", text) if f"Ġ{word}" in vocabulary])
    optimizer = optax.adam(5e-5)

    def step(params: dict, moments: tuple, batch: jax.Array) -> tuple:
        updates, moments = optimizer.update(jax.grad(_loss)(params, batch), moments)
        return optax.apply_updates(params, updates), moments

    moments, step = optimizer.init(params), jax.jit(step, donate_argnums=(0, 1))
    for batch in np.resize(tokens, (_STEPS, _TOKENS)):
        params, moments = step(params, moments, batch)
    parts = {"params": params, "mu": moments[0].mu, "nu": moments[0].nu}
    return {f"{part}/{name}": array for part, arrays in parts.items() for name, array in arrays.items()}


def _loss(params: dict, tokens: jax.Array) -> jax.Array:
    def norm(x: jax.Array, name: str) -> jax.Array:
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: len(tokens)]
    for layer in sorted({name[:3] for name in params if name.startswith("h.")}):
        heads = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(len(tokens), 3, _HEADS, -1)
        attended = jax.nn.dot_product_attention(*heads.swapaxes(0, 1), is_causal=True)
        x += dense(attended.reshape(x.shape), f"{layer}.attn.c_proj")
        x += dense(jax.nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    logits = norm(x, "ln_f") @ params["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:]).mean()
