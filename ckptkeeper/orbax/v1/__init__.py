"""Stand-ins for Orbax's v1 API. Its `Context`, policies and handlers stay Orbax's own. Tested with Orbax 0.12.13."""

from ckptkeeper.orbax.v1.functions import (
    checkpointables_metadata,
    load,
    load_checkpointables,
    metadata,
    save,
    save_async,
    save_checkpointables,
    save_checkpointables_async,
)
from ckptkeeper.orbax.v1.training import Checkpointer

__all__ = [
    "Checkpointer",
    "checkpointables_metadata",
    "load",
    "load_checkpointables",
    "metadata",
    "save",
    "save_async",
    "save_checkpointables",
    "save_checkpointables_async",
]
