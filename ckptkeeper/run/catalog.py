"""Telling what the folders in a run are: steps, leftovers, or none of our business. Writes nothing."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.format.contents import CONTENTS, DEFAULT_ITEM
from ckptkeeper.format.orbax_files import METRICS_FILE, METRICS_ITEM, SIGNATURE, STEP_METADATA, TREE_METADATA
from ckptkeeper.retention import Step
from ckptkeeper.run import layout
from ckptkeeper.run.documents import read_record
from ckptkeeper.run.layout import PIN, RECORD, Record
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.storage import MARKER, Store, join
from ckptkeeper.threads import map_parallel


class Leftover(NamedTuple):
    """What a save, a deletion or a thinning left unfinished. Its folders must be deleted in order."""

    step: int
    folders: tuple[str, ...]


@dataclass(frozen=True)
class Listing:
    steps: list[Step]
    """Oldest first. Of two folders with one number, the run's own comes last."""
    leftovers: list[Leftover]
    orbax_leftovers: list[str]
    """Stock Orbax's temporary folders, which only an adoption makes ours to delete."""

    def find(self, number: int) -> Step | None:
        return next((step for step in reversed(self.steps) if step.step == number), None)


class _Folder(NamedTuple):
    step: Step | None = None
    unfinished: bool = False
    undeleted_items: tuple[str, ...] = ()


def written_by_us(store: Store, folder: str) -> bool:
    """For a folder without a readable record."""
    if store.exists(join(folder, CONTENTS)):
        return True
    with suppress(FileNotFoundError):
        return store.read(join(folder, STEP_METADATA), 0, DOCUMENT_LIMIT).endswith(SIGNATURE)
    return False


class Catalog:
    """Lists a run. It remembers the steps that it has read, until told to forget them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, Step] = {}

    def forget(self, folders: Iterable[str] | None = None) -> None:
        gone = set(self._known if folders is None else folders)
        self._known = {name: step for name, step in self._known.items() if name not in gone}

    def forget_foreign(self, numbers: Collection[int]) -> None:
        self._known = {name: step for name, step in self._known.items() if step.owned or step.step not in numbers}

    def confirm(self, step: Step, run_id: str | None) -> bool:
        """Whether the step's folder still says the same."""
        return _examine(self._store, step.folder, run_id if step.owned else None).step == step

    def scan(self, run_id: str | None) -> Listing:
        entries = {entry.name: entry for entry in self._store.entries("") if entry.is_folder}
        shadows: dict[str, list[str]] = {}
        orbax_leftovers = []
        for name in (name for name in entries if layout.TEMPORARY in name and not entries[name].is_link):
            match = layout.SHADOW_NAME.fullmatch(name)
            if match and layout.STEP_NAME.fullmatch(match["folder"]):
                shadows.setdefault(match["folder"], []).append(match["token"])
            elif layout.STEP_NAME.fullmatch(name.partition(layout.TEMPORARY)[0]):
                orbax_leftovers.append(name)

        steps = {name: step for name, step in self._known.items() if name in entries and name not in shadows}
        unread = [name for name in entries if name not in steps and layout.STEP_NAME.fullmatch(name)]

        def read(name: str) -> _Folder:
            link = entries[name].is_link
            return _examine(self._store, name, None if link else run_id, () if link else shadows.get(name, ()))

        # Local reads of small files hold the GIL most of the time, so threads only slow them down.
        folders = list(map(read, unread)) if self._store.renames else map_parallel(read, unread, self._store.threads)
        found = dict(zip(unread, folders, strict=True))
        steps |= {name: folder.step for name, folder in found.items() if folder.step}
        self._known = {
            name: step for name, step in steps.items() if name not in found or not found[name].undeleted_items
        }

        leftovers = [
            Leftover(_number(name), (join(name, item),)) for name in found for item in found[name].undeleted_items
        ]
        for name, tokens in shadows.items():
            remnant = [name] if name in found and found[name].unfinished else []
            leftovers.append(Leftover(_number(name), (*remnant, *(layout.shadow(name, token) for token in tokens))))
        ordered = sorted(steps.values(), key=lambda step: (step.step, step.owned, -len(step.folder)))
        return Listing(ordered, leftovers, orbax_leftovers)


def _examine(store: Store, folder: str, run_id: str | None, shadow_tokens: Collection[str] = ()) -> _Folder:
    """What a folder with a step's name really is."""
    entries = store.entries(folder)
    names = {entry.name for entry in entries}
    number, pinned, plain = _number(folder), PIN in names, folder.isdigit()
    record, damage = None, None
    try:
        record = read_record(store, folder) if RECORD in names else None
    except DamagedCheckpoint as error:
        damage = str(error)
    ours = RECORD in names or written_by_us(store, folder)

    # A rename that copies, or a bucket, leaves part of a step beside its shadow. Stock Orbax's steps are never that.
    has_shadow = (
        record.token in shadow_tokens if record else bool(shadow_tokens) and (ours or STEP_METADATA not in names)
    )
    if has_shadow and MARKER not in names and not pinned:
        return _Folder(unfinished=True)

    if record:
        if record.folder != folder and not plain:  # someone's copy, like `backup_100`
            return _Folder()
        owned = (record.run_id, record.folder) == (run_id, folder)
        undeleted = [e.name for e in entries if e.name in record.dropped_items and e.is_folder and not e.is_link]
        return _Folder(_describe(record, number, folder, owned, pinned), False, tuple(undeleted) if owned else ())
    if ours:
        damage = damage or f"{store.path(join(folder, RECORD))} is missing."
        return _Folder(Step(number, folder, owned=False, pinned=pinned, damage=damage))
    items = (join(folder, entry.name, TREE_METADATA) for entry in entries if entry.is_folder)
    is_orbax = bool(names & {STEP_METADATA, TREE_METADATA}) or any(map(store.exists, items))
    if is_orbax and (store.renames or MARKER in names):
        return _Folder(_describe_foreign(store, number, folder, pinned, names))
    return _Folder()


def _describe(record: Record, number: int, folder: str, owned: bool, pinned: bool) -> Step:
    return Step(
        number,
        folder,
        owned=owned,
        pinned=pinned,
        thinned=bool(record.dropped_items),
        saved_at=record.saved_at,
        save_seconds=record.save_seconds,
        metrics=record.metrics,
        nan_leaves=record.nan_leaves,
        items=record.items,
        shared=record.shared,
    )


def _describe_foreign(store: Store, number: int, folder: str, pinned: bool, names: set[str]) -> Step:
    items: dict[str, int] = {}
    for file in store.walk(folder):
        item, inside, _ = file.key[len(folder) + 1 :].partition("/")
        if TREE_METADATA in names or (inside and item != METRICS_ITEM):
            item = DEFAULT_ITEM if TREE_METADATA in names else item
            items[item] = items.get(item, 0) + file.size
    stamps = _read_object(store, join(folder, STEP_METADATA))
    stamp = stamps.get("commit_timestamp_nsecs") or stamps.get("init_timestamp_nsecs")
    metrics, _ = flatten_metrics(_read_object(store, join(folder, METRICS_FILE)) if METRICS_ITEM in names else {})
    saved_at = stamp / 1e9 if isinstance(stamp, int) and 0 < stamp < 2**63 else 0.0
    return Step(number, folder, owned=False, pinned=pinned, saved_at=saved_at, metrics=metrics, items=items)


def _read_object(store: Store, key: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, RecursionError):
        if isinstance(value := json.loads(store.read(key, 0, DOCUMENT_LIMIT)), dict):
            return value
    return {}


def _number(folder: str) -> int:
    return int(folder.rpartition("_")[2])
