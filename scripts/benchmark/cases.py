"""What is measured. A case is a state, where it lies, and the methods that are compared on it."""

from dataclasses import dataclass

PAIR = ("Keeper", "Orbax")
USUAL = ("Keeper", "stand-in", "Orbax", "raw, direct")
FLOORS = ("raw, direct", "bare copy", "bare copy, beside raw")
TUNED = ("Orbax, uncompressed", "Orbax, plain chunks", "Orbax, low memory")
CODECS = ("Keeper", "Keeper, max", "Keeper, none", "Orbax")
THROTTLED = ("Keeper", "Keeper, 256 MiB", "raw, direct")
SCRATCH = tuple(f"Keeper, 128 MiB{more}" for more in ("", ", scratch", ", scratch, none", ", local disk"))
ON_GPU = ("Keeper", "Keeper, no device copy", "stand-in", "Orbax", "Orbax, low memory", "raw, direct")


@dataclass(frozen=True)
class Case:
    name: str
    state: tuple
    methods: tuple[str, ...] = USUAL
    readers: tuple[str, ...] = ()
    """Further ways of reading what the first method wrote. With any, `ck.load` reads what Orbax wrote too."""
    devices: int = 1
    restore_devices: int | None = None
    """Restores onto this many devices, split along another axis."""
    saves: int = 4
    loop: tuple[float, float] | None = None
    """Saves from a running train loop: the seconds of a step, and between two saves."""
    requeue_every: int | None = None
    """Closes the run after so many saves, opens it anew and resumes."""
    storage_speed: float | None = None
    """Throttles reads and writes to so many bytes a second."""


CASES = {
    "pi0": Case(
        "pi0",
        ("pi0", 0.08),
        ("Keeper", "Keeper, none", "Keeper, 256 MiB", "stand-in", "Orbax", *TUNED, "raw, buffered", "raw, direct"),
        ("ck.load", "verify"),
    ),
    "pi0-bfloat16": Case("pi0, bfloat16", ("pi0", 0.08, "bfloat16"), (*PAIR, *FLOORS)),
    "pi0-8-devices": Case("pi0, 8 devices", ("pi0", 0.08), (*PAIR, *FLOORS), devices=8),
    "pi0-resharded": Case("pi0, 8 devices to 2", ("pi0", 0.08), PAIR, devices=8, restore_devices=2),
    "lora": Case("pi0 LoRA", ("lora", 0.2), ("Keeper", "Keeper, links", "Orbax", *FLOORS)),
    "leaf": Case("one leaf", ("leaf", 2000), ("Keeper", "Keeper, 256 MiB", "Orbax", "raw, direct"), ("ck.load",)),
    "leaf-tenth": Case("one leaf, a tenth", ("leaf", 200), ("Keeper", "Keeper, 256 MiB", "Orbax")),
    "noise": Case("noise", ("mlp", 1000), (*CODECS, "Keeper, urgent", "Keeper, 256 MiB"), saves=2),
    "float32": Case("distilgpt2, float32", ("real", "float32"), CODECS, saves=3),
    "bfloat16": Case("SmolLM2-135M, bfloat16", ("real", "bfloat16"), CODECS, saves=3),
    "adam": Case("distilgpt2 with Adam's moments", ("real", "adam"), CODECS, saves=2),
    "replay": Case("half-full replay buffer", ("replay", 640), ("Keeper", "Keeper, links", "Orbax"), saves=3),
    "requeues": Case(
        "SmolLM2-135M LoRA, 18 steps in six jobs",
        ("real", "adapters"),
        ("Keeper, links", "Orbax"),
        saves=18,
        requeue_every=3,
    ),
    "slow-float32": Case("distilgpt2 at 200 MB/s", ("real", "float32"), THROTTLED, saves=3, storage_speed=200e6),
    "slow-bfloat16": Case("SmolLM2-135M at 200 MB/s", ("real", "bfloat16"), THROTTLED, saves=3, storage_speed=200e6),
    "scratch": Case("noise at 60 MB/s", ("mlp", 1342), (*SCRATCH, "raw, direct"), saves=4, storage_speed=60e6),
    "tiny": Case("2,000 tiny leaves", ("tiny", 2000), USUAL[:3], ("ck.load",)),
    "tiny-tenth": Case("200 tiny leaves", ("tiny", 200), PAIR),
    "small": Case("1 MB", ("mlp", 1), (*USUAL[:3], "bare copy"), ("ck.load",), saves=11),
    "large": Case("pi0, large", ("pi0", 0.32), ("Keeper, 256 MiB", "Orbax"), saves=1),
}

ON_REQUEST = {
    "gpu": Case("pi0, steps of 0.2 s", ("pi0", 0.28), ON_GPU, saves=3, loop=(0.2, 30)),
    "gpu-long-steps": Case("pi0, steps of 2 s", ("pi0", 0.28), ON_GPU, saves=3, loop=(2, 40)),
    "gpu-lora": Case("pi0 LoRA", ("lora", 1.0), ("Keeper, links", *PAIR), saves=3, loop=(0.2, 30)),
    "bucket": Case(
        "ten leaves, in a bucket",
        ("mlp", 400),
        ("Keeper", "stand-in", "raw, bucket", "raw, bucket, 16 threads"),
        saves=2,
    ),
    "smoke": Case("smoke", ("mlp", 1), PAIR, saves=1),
    "smoke-loop": Case("smoke, in a loop", ("mlp", 1), PAIR, saves=1, loop=(0.005, 0.1)),
}

SOAK = Case("soak", ("mlp", 200), saves=200)
