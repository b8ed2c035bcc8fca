"""What many test files need."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ckptkeeper as ck
from ckptkeeper.format import dtypes

ROOT = Path(__file__).parent.parent
DTYPES = frozenset(name for name in dtypes.NAMES if not dtypes.why_not_stored(name))


def state_at(step):
    """A small state whose values tell its step."""
    return {"w": np.arange(12, dtype=np.float32).reshape(3, 4) + step, "step": step}


def save_steps(run, steps, state=state_at, **settings):
    with ck.Keeper(run, **settings) as keeper:
        for step in steps:
            keeper.save(step, state(step))


def step_folders(run):
    return sorted(int(path.name) for path in Path(run).iterdir() if path.name.isdigit())


def files_below(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_bit(path, position=0):
    data = bytearray(path.read_bytes())
    data[position // 8 % len(data)] ^= 1 << position % 8
    path.write_bytes(data)


def random_bits(shape, dtype, seed=0):
    """Every bit pattern, NaN payloads included."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b" or dtypes.is_narrow(dtype.name):
        return np.asarray(rng.integers(0, 2, shape) if dtype.kind == "b" else rng.integers(-8, 8, shape)).astype(dtype)
    return rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def sharding(shape, *spec):
    devices = np.array(jax.devices("cpu")[: int(np.prod(shape))]).reshape(shape)
    return NamedSharding(Mesh(devices, ("x", "y")[: len(shape)]), PartitionSpec(*spec))


def bits(leaf):
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return str(leaf.dtype), bits(jax.random.key_data(leaf))
    if isinstance(leaf, str) or callable(leaf):
        return leaf
    array = np.asarray(leaf)
    return (
        array.dtype.name,
        array.shape,
        (array.astype("f4") if dtypes.is_narrow(array.dtype.name) else array).tobytes(),
    )


def assert_same(actual, expected):
    """The same key paths, and bit for bit the same leaves."""
    actual, expected = (
        {jax.tree_util.keystr(path): bits(leaf) for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]}
        for tree in (actual, expected)
    )
    assert actual.keys() == expected.keys()
    assert [path for path in expected if actual[path] != expected[path]] == []


def start_python(code, *args, env=None, **options):
    """A child interpreter with one CPU device and text pipes."""
    test_folders = os.pathsep.join(folder for folder in sys.path if folder.startswith(str(ROOT / "tests")))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "PYTHONPATH": test_folders}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, text=True, env=environment | (env or {}), **pipes | options)


def finish(child, status=0, timeout=180):
    """The child's standard output and error, once it has ended with `status`."""
    try:
        output, errors = child.communicate(timeout=timeout)
    finally:
        child.kill()
    assert child.returncode == status, f"{output}\n{errors}"
    return output, errors


def run_python(code, *args, status=0, **options):
    return finish(start_python(code, *args, **options), status)
