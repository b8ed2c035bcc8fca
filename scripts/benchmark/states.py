"""The states that are saved, by name. Each has `params`, `mu`, `nu` and `step`, as pi0_state's train step needs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pi0_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ckptkeeper.arrays.devices import sharding_on


def make(kind: str, size: Any, dtype: str = "float32") -> dict:
    """`size` is the scale for `pi0` and `lora`, megabytes for `leaf`, `mlp` and `replay`, and a count for `tiny`.

    For `real` it is the name of one of real_states' states.
    """
    if kind == "real":
        import real_states  # it needs packages that the other cases do not

        return real_states.make(size)
    if kind == "replay":
        return make("mlp", 1) | {"replay": pi0_state.half_full_buffer(int(size * 1e6))}
    if kind in ("pi0", "lora"):
        state = pi0_state.make(size, lora=kind == "lora")
        return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype == jnp.float32 else leaf, state)
    columns = int(size * 1e6) // jnp.dtype(dtype).itemsize
    shapes = {"leaf": [(1000, columns // 1000)], "mlp": [(64, columns // 640)] * 10, "tiny": [(16, 16)] * int(size)}
    params = {f"layer{seed}": pi0_state.noise(seed, shape, jnp.dtype(dtype)) for seed, shape in enumerate(shapes[kind])}
    return {"params": params, "mu": {}, "nu": {}, "step": jnp.zeros((), jnp.int32)}


def shardings(state: dict, devices: int, last_axis: bool = False) -> dict:
    """Each leaf is split along its first axis that divides evenly, or its last."""
    if devices == 1:
        return jax.tree.map(lambda _: sharding_on(jax.devices()[0]), state)
    mesh = Mesh(np.array(jax.devices()[:devices]), ("x",))

    def split(leaf: jax.Array) -> NamedSharding:
        even = [axis for axis, length in enumerate(leaf.shape) if length % devices == 0]
        return NamedSharding(mesh, PartitionSpec(*[None] * even[-last_axis], "x") if even else PartitionSpec())

    return jax.tree.map(split, state)
