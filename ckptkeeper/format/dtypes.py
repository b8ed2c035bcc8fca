"""The dtypes that a checkpoint can hold, by their NumPy names."""

import functools

import ml_dtypes

_EVERYWHERE = frozenset(
    {"bool", "int4", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
    | {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz")}
)
"""What every supported version of Orbax stores."""

_NARROW = frozenset(
    {f"{sign}int{bits}" for sign in ("", "u") for bits in (1, 2, 4)}
    | {"float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"}
)
NAMES = _EVERYWHERE | _NARROW | {f"float8_{kind}" for kind in ("e3m4", "e4m3", "e5m3fnu", "e8m0fnu")}
"""What a step may hold. Whether this installation can write one of them, `why_not_stored` tells."""


def is_narrow(name: str) -> bool:
    """Whether an element has fewer than 8 bits. NumPy gives each a byte all the same, but a device may not."""
    return name in _NARROW


@functools.cache
def why_not_stored(name: str) -> str | None:
    """Returns None if the installed Orbax stores this dtype, and otherwise the reason, to follow the dtype's name."""
    if name in _EVERYWHERE:
        return None
    if name not in NAMES:
        return "which is not among the number types that Orbax stores"
    import tensorstore  # it is slow to import, and holds Orbax's arrays

    if hasattr(tensorstore, name) and hasattr(ml_dtypes, name):
        return None
    return "which the installed tensorstore lacks, so that Orbax could not read it"
