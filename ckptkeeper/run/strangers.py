"""Taking over a folder that others have written in: continuing their series of steps, or refusing to start afresh.

Logs, plots and configuration are harmless, and so are weights without a step number, such as a pretrained model.
"""

import re
from pathlib import PurePosixPath

from ckptkeeper.errors import CheckpointError, StorageError
from ckptkeeper.format.contents import CONTENTS
from ckptkeeper.format.foreign.recognizing import file_format
from ckptkeeper.format.orbax_files import STEP_METADATA, TREE_METADATA
from ckptkeeper.run.catalog import Listing
from ckptkeeper.run.folders import TREE_FILES, is_forbidden
from ckptkeeper.run.layout import RECORD, STEP_NAME, TEMPORARY, series_of
from ckptkeeper.run.run import Run
from ckptkeeper.storage import Store, join

_NUMBERED = re.compile(r"(?!.*-of-[0-9]+$)(.*[-_=]|checkpoint|ckpt|step|epoch)?[0-9]+", re.IGNORECASE)
_CHECKPOINT_WORD = re.compile(r"checkpoint|ckpt", re.IGNORECASE)
_STATE_WORD = re.compile(r"checkpoint|ckpt|state|model|params|weights|^(step|epoch)?[-_=]?[0-9]+$", re.IGNORECASE)

_METADATA_FILES = {RECORD, CONTENTS, STEP_METADATA, *TREE_FILES}
_ARRAY_FILES = {"zarr.json", ".zarray", "manifest.ocdbt"}
_WEIGHT_SUFFIXES = {".msgpack", ".flax", ".eqx", ".safetensors", ".ckpt", ".pt", ".pth"}
_PICKLE_START = b"\x80"
_DATA_SUFFIXES = {".pkl", ".pickle", ".npz"}
"""These hold results as often as states, so they count only under a name that suggests a state."""


def step_name_in_use(run: Run) -> str:
    """Returns the template that continues the names of the run's steps."""
    steps = run.listing(fresh=False).steps
    named = [step for step in steps if step.owned] or steps
    if not named:
        return "{}"
    prefix, separator, digits = named[-1].folder.rpartition("_")
    # A bare item under a prefix is as likely an export, like `ema_150`, unless the prefix is Flax's.
    is_bare = not named[-1].owned and run.store.exists(join(named[-1].folder, TREE_METADATA))
    if (is_bare and prefix not in ("", "checkpoint")) or "{" in prefix or "}" in prefix:
        return "{}"
    is_padded = len(digits) > 1 and digits.startswith("0")
    return prefix + separator + (f"{{:0{len(digits)}}}" if is_padded else "{}")


def check_fresh_start(run: Run, step_name: str) -> None:
    """Raises if there are unaccepted checkpoints, and says how to continue from them."""
    found = unaccepted_checkpoints(run)
    if not found:
        return
    in_series = [name for name in found if STEP_NAME.fullmatch(name) and series_of(name)]
    flax_files = [name for name in in_series if file_format(run.store, name) == "msgpack"]
    series = sorted(
        {series_of(name) for name in (*run.listing(fresh=False).other_series, *flax_files) if name in found}
    )
    series = [prefix for prefix in series if prefix != series_of(step_name)]
    templates = " or ".join(repr(f"{prefix}_{{}}" if prefix else "{}") for prefix in series)
    remedy = (
        f"pass step_name={templates}"
        if series
        else "read it with ckptkeeper.load or with what wrote it, and save it with a Keeper"
    )
    raise CheckpointError(
        f"{run.store.url} has no step named like {step_name.format(100)!r}, but it holds what may be a checkpoint: "
        f"{', '.join(found[-5:])}. To continue from that, {remedy}. "
        "To start afresh, call rewind(0) or use another folder."
    )


def unaccepted_checkpoints(run: Run) -> list[str]:
    """Returns the possible checkpoints, except those that `rewind(0)` chose to start afresh beside."""
    manifest = run.manifest()
    ignored = manifest.ignored if manifest else []
    return [name for name in possible_checkpoints(run.store, run.listing(fresh=False)) if name not in ignored]


def possible_checkpoints(store: Store, listing: Listing) -> list[str]:
    """Returns the names in the run's folder that look like checkpoints, but are not its steps."""
    known = {step.folder for step in listing.steps} | {name for left in listing.leftovers for name in left.folders}
    found = set(listing.other_series)
    for entry in store.entries(""):
        if entry.name in known or entry.name.startswith(".") or TEMPORARY in entry.name:
            continue
        try:
            if _folder_holds_state(store, entry.name) if entry.is_folder else _file_holds_state(store, entry.name):
                found.add(entry.name)
        except StorageError as error:
            if not is_forbidden(error):
                raise
            if _CHECKPOINT_WORD.search(entry.name):
                found.add(entry.name)
    return sorted(found)


def _file_holds_state(store: Store, name: str) -> bool:
    path = PurePosixPath(name)
    if name in _METADATA_FILES:  # the folder is itself a checkpoint
        return True
    if not path.suffix and _NUMBERED.fullmatch(name):
        return file_format(store, name) is not None or store.read(name, 0, 1) == _PICKLE_START
    if not (_NUMBERED.fullmatch(path.stem) or _CHECKPOINT_WORD.search(name)):
        return False
    return path.suffix in _WEIGHT_SUFFIXES or (path.suffix in _DATA_SUFFIXES and bool(_STATE_WORD.search(path.stem)))


def _folder_holds_state(store: Store, name: str) -> bool:
    if not _NUMBERED.fullmatch(name):
        return False
    if _STATE_WORD.search(name):
        files = [PurePosixPath(file.key) for file in store.walk(name)]
        names, suffixes = _METADATA_FILES | _ARRAY_FILES, _WEIGHT_SUFFIXES | _DATA_SUFFIXES
        return any(file.name in names or file.suffix in suffixes for file in files)
    return any(entry.name in _METADATA_FILES and not entry.is_folder for entry in store.entries(name))
