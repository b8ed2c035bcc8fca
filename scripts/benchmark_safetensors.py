"""Times a cold load of a safetensors file onto a sharded target, and an export. Needs Linux, and the machine to itself.

Each method runs in a new process, with the file dropped from the page cache. Imports are not timed.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

LAYER = {
    "attention.weight": (2048, 2048),
    "up.weight": (8192, 2048),
    "down.weight": (2048, 8192),
    "norm.weight": (2048,),
}
METHODS = {
    "ours": "ck.load",
    "orbax": "Orbax v1",
    "load_file": "safetensors.flax.load_file, unsharded",
    "load_file_put": "safetensors.flax.load_file, then device_put",
}


def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    return {f"layers.{at}.{name}": shape for at in range(layers) for name, shape in LAYER.items()}


def create(file: str, layers: int) -> None:
    import ckptkeeper as ck

    rng = np.random.default_rng(0)
    values = {shape: rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16) for shape in LAYER.values()}
    ck.save(file, {name: values[shape] for name, shape in shapes(layers).items()})


def measure(method: str, file: str, layers: int) -> dict[str, float]:
    import jax
    import safetensors.flax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from orbax.checkpoint import v1

    import ckptkeeper as ck

    mesh, load = Mesh(np.array(jax.devices()), ("x",)), ck.load
    specs = {name: PartitionSpec(None, "x") if "down" in name else PartitionSpec("x") for name in shapes(layers)}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    target = {
        name: jax.ShapeDtypeStruct(shape, ml_dtypes.bfloat16, sharding=shardings[name])
        for name, shape in shapes(layers).items()
    }

    def through_orbax() -> object:
        with v1.Context(checkpoint_layout=v1.options.CheckpointLayout.SAFETENSORS):
            return v1.load(file, target)

    action = {
        "ours": lambda: load(file, target),
        "orbax": through_orbax,
        "load_file": lambda: safetensors.flax.load_file(file),
        "load_file_put": lambda: jax.device_put(safetensors.flax.load_file(file), shardings),
    }[method]
    with open(file) as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    memory, began, cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic(), time.process_time()
    jax.block_until_ready(action())
    seconds, cpu = time.monotonic() - began, time.process_time() - cpu
    return {"seconds": seconds, "cpu": cpu, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory}


def in_child(method: str, file: Path, arguments: argparse.Namespace) -> dict[str, float]:
    flags = f"--xla_force_host_platform_device_count={arguments.devices}"
    command = [sys.executable, __file__, "--layers", str(arguments.layers), "--child", method, file]
    output = subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def export(file: Path) -> dict[str, float]:
    """The whole command, with all of its process's memory."""
    command = [sys.executable, "-m", "ckptkeeper", "export", file, file.with_stem("again"), "--overwrite"]
    began, child = time.monotonic(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("The export failed.")
    return {"seconds": time.monotonic() - began, "cpu": usage.ru_utime + usage.ru_stime, "memory": usage.ru_maxrss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=27, help="of 72 MiB each")
    parser.add_argument("--devices", type=int, default=4, help="CPU devices to shard over, without an accelerator")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each method, of which the median is shown")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the storage to measure")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        method, file = arguments.child
        print(
            json.dumps(
                create(file, arguments.layers) if method == "create" else measure(method, file, arguments.layers)
            )
        )
        return
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        file = Path(folder, "model.safetensors")
        in_child("create", file, arguments)
        print(f"{file.stat().st_size / 1e9:.1f} GB of bfloat16; {os.cpu_count()} cores\n")
        runs: dict[str, list[dict[str, float]]] = {}
        for _ in range(arguments.repeats):
            for method, title in METHODS.items():
                runs.setdefault(title, []).append(in_child(method, file, arguments))
            runs.setdefault("ckptkeeper export", []).append(export(file))
    print("| Method | Time | CPU time | Peak memory, with the result |\n|---|---|---|---|")
    for title, results in runs.items():
        seconds, cpu, memory = (statistics.median(one[key] for one in results) for key in ("seconds", "cpu", "memory"))
        print(f"| {title} | {seconds:.2f} s | {cpu:.2f} s | {memory / 1024:.0f} MiB |")


if __name__ == "__main__":
    main()
