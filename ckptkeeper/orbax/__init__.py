"""Stand-ins for Orbax's classes, and `install`, which puts them in Orbax's place."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptkeeper.orbax.installing import Installation, install

if TYPE_CHECKING:
    from ckptkeeper.orbax.checkpointers import AsyncCheckpointer, Checkpointer, PyTreeCheckpointer, StandardCheckpointer
    from ckptkeeper.orbax.manager import CheckpointManager

__all__ = [
    "AsyncCheckpointer",
    "CheckpointManager",
    "Checkpointer",
    "Installation",
    "PyTreeCheckpointer",
    "StandardCheckpointer",
    "install",
]


def __getattr__(name: str) -> Any:
    # These import JAX, which reads its environment variables then. A program may set them after `install`.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'manager' if name == 'CheckpointManager' else 'checkpointers'}"), name)
