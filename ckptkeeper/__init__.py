"""JAX training checkpoints that fit in memory, survive preemption and open in stock Orbax."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptkeeper.errors import (
    CheckpointError,
    DamagedCheckpoint,
    InsufficientDisk,
    InsufficientMemory,
    NewerFormat,
    NoCheckpoint,
    Preempted,
    RunLocked,
    StateMismatch,
    StepExists,
    StorageError,
)
from ckptkeeper.run.policy import Best, Keep
from ckptkeeper.triggers.workers import worker_init_fn

if TYPE_CHECKING:
    from ckptkeeper.arrays.items import Items
    from ckptkeeper.exporting.state import save
    from ckptkeeper.keeper import Keeper
    from ckptkeeper.restoring.loading import load
    from ckptkeeper.run.facade import Run
    from ckptkeeper.saving.reports import SaveHandle, SaveReport

__all__ = [
    "Best",
    "CheckpointError",
    "DamagedCheckpoint",
    "InsufficientDisk",
    "InsufficientMemory",
    "Items",
    "Keep",
    "Keeper",
    "NewerFormat",
    "NoCheckpoint",
    "Preempted",
    "Run",
    "RunLocked",
    "SaveHandle",
    "SaveReport",
    "StateMismatch",
    "StepExists",
    "StorageError",
    "load",
    "save",
    "worker_init_fn",
]

# These import JAX or NumPy, which the command line and data workers must not wait for.
_LAZY = {
    "Items": "arrays.items",
    "Keeper": "keeper",
    "Run": "run.facade",
    "SaveHandle": "saving.reports",
    "SaveReport": "saving.reports",
    "load": "restoring.loading",
    "save": "exporting.state",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
