"""Telling what one folder with a step's name is: our step, stock Orbax's, an unfinished one, or none of these."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from ckptkeeper.errors import DamagedCheckpoint, StorageError
from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.format.contents import CONTENTS, DEFAULT_ITEM
from ckptkeeper.format.foreign.recognizing import MSGPACK_FILE
from ckptkeeper.format.orbax_files import METRICS_FILE, METRICS_ITEM, SIGNATURE, STEP_METADATA, TREE_METADATA
from ckptkeeper.run import layout
from ckptkeeper.run.documents import read_record
from ckptkeeper.run.layout import PIN, RECORD, Record, number_of
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.run.step import Step
from ckptkeeper.storage import MARKER, Entry, Store, join

TREE_FILES = (TREE_METADATA, MSGPACK_FILE)
"""Orbax describes a tree in one of these files. The second is from its early versions."""


class Folder(NamedTuple):
    step: Step | None = None
    unfinished: bool = False
    """It is a part of a save or of a deletion."""
    undeleted_items: tuple[str, ...] = ()
    """What an interrupted thinning left in the step."""
    unreadable: StorageError | None = None
    """This user has no permission to look inside."""


def examine(store: Store, folder: str, run_id: str | None, shadow_tokens: Collection[str] = ()) -> Folder:
    """Reads a folder's record, or failing that Orbax's metadata. `shadow_tokens` name the shadows beside it."""
    try:
        return _examine(store, folder, run_id, shadow_tokens)
    except StorageError as error:
        if is_forbidden(error):
            return Folder(unreadable=error)
        raise


def is_forbidden(error: StorageError) -> bool:
    return isinstance(error.__cause__, PermissionError)


def written_by_us(store: Store, folder: str) -> bool:
    """Returns whether ckptkeeper wrote a folder that has no readable record."""
    if store.exists(join(folder, CONTENTS)):
        return True
    with suppress(FileNotFoundError):
        return store.read(join(folder, STEP_METADATA), 0, DOCUMENT_LIMIT).endswith(SIGNATURE)
    return False


def _examine(store: Store, folder: str, run_id: str | None, shadow_tokens: Collection[str]) -> Folder:
    entries = store.entries(folder)
    names = {entry.name for entry in entries}
    pinned = PIN in names
    record, damage = None, None
    try:
        record = read_record(store, folder) if RECORD in names else None
    except DamagedCheckpoint as error:
        damage = str(error)
    ours = RECORD in names or written_by_us(store, folder)

    # A bucket, or a rename that copies, leaves part of a step beside its shadow. Stock Orbax's steps are never that.
    if store.commits.missing_file(names) and (shadow_tokens or not _was_renamed(store, folder, ours)):
        return Folder(unfinished=bool(shadow_tokens) and not pinned and (ours or STEP_METADATA not in names))
    if record:
        has_shadow = record.token in shadow_tokens
    else:
        has_shadow = bool(shadow_tokens) and (ours or _is_part_of_shadow(store, folder, names, shadow_tokens))
    if has_shadow and MARKER not in names and not pinned:
        return Folder(unfinished=True)

    if record:
        if record.folder != folder and not folder.isdigit():  # someone's copy, like `backup_100`
            return Folder()
        owned = (record.run_id, record.folder) == (run_id, folder)
        undeleted = [e.name for e in entries if e.name in record.dropped_items and e.is_folder and not e.is_link]
        return Folder(_from_record(record, folder, owned, pinned), undeleted_items=tuple(undeleted) if owned else ())
    if ours:
        damage = damage or f"{store.path(join(folder, RECORD))} is missing."
        return Folder(Step(number_of(folder), folder, owned=False, pinned=pinned, damage=damage))
    if _is_orbax_step(store, folder, entries):
        return Folder(_from_orbax_metadata(store, folder, names))
    return Folder()


def _was_renamed(store: Store, folder: str, ours: bool) -> bool:
    """For a folder with no marker or shadow. By URL, stock Orbax saves in place, and dates the commit last."""
    if not store.commits.others_rename:
        return False
    return ours or _read_object(store, join(folder, STEP_METADATA)).get("commit_timestamp_nsecs", 0) is not None


def _is_part_of_shadow(store: Store, folder: str, names: set[str], tokens: Collection[str]) -> bool:
    """For a folder with none of our own files. Someone else may have made it while its step was being saved."""
    for token in tokens:
        with suppress(DamagedCheckpoint):
            if record := read_record(store, layout.shadow(folder, token)):
                return all(
                    name in record.items or name == METRICS_ITEM or name.startswith("ckptkeeper-") for name in names
                )
    return False


def _is_orbax_step(store: Store, folder: str, entries: list[Entry]) -> bool:
    if any(entry.name in (STEP_METADATA, *TREE_FILES) and not entry.is_folder for entry in entries):
        return True
    items = [join(folder, entry.name) for entry in entries if entry.is_folder]
    return any(store.exists(join(item, file)) for file in TREE_FILES for item in items)


def _from_record(record: Record, folder: str, owned: bool, pinned: bool) -> Step:
    return Step(
        number_of(folder),
        folder,
        owned=owned,
        pinned=pinned,
        thinned=bool(record.dropped_items),
        saved_at=record.saved_at,
        save_seconds=record.save_seconds,
        plain_bytes=record.plain_bytes,
        metrics=record.metrics,
        nan_leaves=record.nan_leaves,
        nonfinite=record.nonfinite,
        items=record.items,
        shared={item: {} for item in record.shared if item in record.items},
    )


def _from_orbax_metadata(store: Store, folder: str, names: set[str]) -> Step:
    is_bare_item = not names.isdisjoint(TREE_FILES)
    items: dict[str, int] = {}
    for file in store.walk(folder):
        top, slash, _ = file.key.removeprefix(f"{folder}/").partition("/")
        if is_bare_item or (slash and top != METRICS_ITEM):
            item = DEFAULT_ITEM if is_bare_item else top
            items[item] = items.get(item, 0) + file.size
    stamps = _read_object(store, join(folder, STEP_METADATA))
    stamp = stamps.get("commit_timestamp_nsecs") or stamps.get("init_timestamp_nsecs")
    saved_at = stamp / 1e9 if isinstance(stamp, int) and 0 < stamp < 2**63 else 0.0
    metrics, _ = flatten_metrics(_read_object(store, join(folder, METRICS_FILE)) if METRICS_ITEM in names else {})
    pinned = PIN in names
    return Step(number_of(folder), folder, owned=False, pinned=pinned, saved_at=saved_at, metrics=metrics, items=items)


def _read_object(store: Store, key: str) -> dict[str, Any]:
    """A JSON object, or an empty one if the file is missing or holds anything else."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        value = json.loads(store.read(key, 0, DOCUMENT_LIMIT))
        return value if isinstance(value, dict) else {}
    return {}
