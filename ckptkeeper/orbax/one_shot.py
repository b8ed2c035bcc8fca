"""What the stand-ins without a manager share: saving one checkpoint to a path, and reading one."""

import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ckptkeeper import errors
from ckptkeeper.config.files import read_environment
from ckptkeeper.config.settings import Settings
from ckptkeeper.format.orbax_files import STEP_METADATA, TREE_METADATA
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax import reading
from ckptkeeper.orbax.errors import CannotHonour, NoCheckpoint, like_orbax
from ckptkeeper.run import layout
from ckptkeeper.run.opening import locate, read_folder
from ckptkeeper.run.run import Run
from ckptkeeper.saving.destination import Destination
from ckptkeeper.saving.standalone import PendingSave, start_save
from ckptkeeper.storage import Location, open_store

log = logging.getLogger("ckptkeeper")


class NotForUs(Exception):
    """The path or the arguments are not what a stand-in reads. Stock Orbax reads them, or raises its own error."""


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """Keywords win over the environment. `on_save` is for the steps of a run, and is left out."""
    return Settings.parse(read_environment() | {name: value for name, value in given.items() if name != "on_save"})


def save_path(
    path: Location, state: Any, settings: Settings, overwrite: bool, custom_metadata: Any, background: bool
) -> PendingSave:
    """Starts the save. Raises `CannotHonour` if it would replace a folder of other files, as stock Orbax does."""
    names = {entry.name for entry in open_store(path).entries("")} if overwrite else set()
    if names and not names & {layout.MANIFEST, layout.RECORD, STEP_METADATA, TREE_METADATA}:
        raise CannotHonour("ckptkeeper never overwrites a folder that holds other files than a checkpoint.")
    destination = Destination(open_store(path), may_nest=True)
    with like_orbax():
        return start_save(
            destination, state, settings, overwrite=overwrite, custom_metadata=custom_metadata, background=background
        )


def read_path(path: Location, settings: Settings, read: Callable[[Checkpoint, str | None, Preflight], Any]) -> Any:
    """Calls `read` with the checkpoint, and with the item's name if `path` is an item.

    Raises `NotForUs`, or `NoCheckpoint` for an empty path in a bucket, which stock Orbax may be unable to open.
    """
    location = open_store(path)
    with like_orbax(), suppress(errors.NoCheckpoint):
        store, folder, item = locate(location)
        if folder is not None:
            is_bare = item is None and store.exists(f"{folder}/{TREE_METADATA}")

            def read_item(checkpoint: Checkpoint) -> Any:
                name = next(iter(checkpoint.items)) if is_bare else item
                if name and name not in list(checkpoint.items):  # stock Orbax has added it to the folder
                    raise NotForUs
                return read(checkpoint, name, reading.preflight(store, settings))

            return read_folder(Run(store), folder, read_item)
    if not (location.local_path("") or location.entries("")):
        raise NoCheckpoint(f"There is no checkpoint at {location.url}. Check the path.")
    raise NotForUs


@functools.cache
def warn_of_stock(what: str, why: str) -> None:
    log.warning("%s is left to stock Orbax, outside the memory budget. %s", what, why)
