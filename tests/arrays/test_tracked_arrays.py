"""Large arrays in a tracked object's state are streamed."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
from support import assert_same, random_bits

from ckptkeeper.arrays import tagged_json
from ckptkeeper.arrays.tracking import TrackedState
from ckptkeeper.storage import open_store
from ckptkeeper.units import MiB


def test_attached_data_of_any_layout_comes_back_across_block_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr(tagged_json, "BLOCK", 100_000)
    arrays = {
        "transposed": random_bits((301, 499), np.float32).T,
        "big endian": np.arange(70_001, dtype=">i4"),
        "jax": jnp.arange(150_001, dtype=jnp.float32).astype(jnp.bfloat16),
        "frames": [random_bits((1001,), np.uint8, seed) for seed in range(400)],
        "empty": np.zeros((0, 3)),
    }
    blob = random_bits((300_001,), np.uint8).tobytes()
    files = TrackedState({"arrays": arrays, "blob": blob}).write(open_store(tmp_path), "step", 0)
    assert len(files) > 10 and files["ckptkeeper-tracked-0.json"][0] < MiB // 2
    encoded = tagged_json.parse(
        (tmp_path / "step/ckptkeeper-tracked-0.json").read_bytes(),
        lambda index: (tmp_path / f"step/ckptkeeper-tracked-0.{index}.bin").read_bytes(),
    )
    assert_same(tagged_json.decode(encoded["arrays"]), arrays | {"big endian": np.arange(70_001, dtype="<i4")})
    assert tagged_json.decode(encoded["blob"]) == blob


def test_writing_holds_no_copy_of_the_arrays(tmp_path):
    replay = np.ones(48 * MiB, np.uint8)
    tracemalloc.start()
    try:
        TrackedState({"replay": replay}).write(open_store(tmp_path), "step", 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * MiB
