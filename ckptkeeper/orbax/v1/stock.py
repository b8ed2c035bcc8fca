"""The parts of Orbax's v1 API that it does not export, and its own functions, which `install` leaves where they are.

If a later Orbax moves one, importing this fails, and `install` leaves the v1 API to stock Orbax with a warning.
"""

from orbax.checkpoint._src.asyncio_utils import run_sync
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator
from orbax.checkpoint.experimental.v1._src.context.context import get_context
from orbax.checkpoint.experimental.v1._src.handlers.registration import (
    NoEntryError,
    resolve_handler_for_load,
    resolve_handler_for_save,
)
from orbax.checkpoint.experimental.v1._src.handlers.types import typestr
from orbax.checkpoint.experimental.v1._src.layout.checkpoint_layout import AUTO_CHECKPOINTABLE_KEY
from orbax.checkpoint.experimental.v1._src.loading.loading import load, load_checkpointables
from orbax.checkpoint.experimental.v1._src.loading.validation import (
    validate_abstract_checkpointables,
    validate_abstract_state,
)
from orbax.checkpoint.experimental.v1._src.metadata.loading import checkpointables_metadata, metadata
from orbax.checkpoint.experimental.v1._src.saving.saving import save_checkpointables_async
from orbax.checkpoint.experimental.v1._src.saving.validation import validate_save_checkpointables, validate_state

__all__ = [
    "AUTO_CHECKPOINTABLE_KEY",
    "NoEntryError",
    "OperationIdGenerator",
    "checkpointables_metadata",
    "get_context",
    "load",
    "load_checkpointables",
    "metadata",
    "resolve_handler_for_load",
    "resolve_handler_for_save",
    "run_sync",
    "save_checkpointables_async",
    "typestr",
    "validate_abstract_checkpointables",
    "validate_abstract_state",
    "validate_save_checkpointables",
    "validate_state",
]
