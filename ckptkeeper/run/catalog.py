"""Telling what the folders in a run are: steps, leftovers, or none of our business. Writes nothing."""

import json
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.format.contents import CONTENTS, DEFAULT_ITEM
from ckptkeeper.format.orbax_files import METRICS_FILE, METRICS_ITEM, SIGNATURE, STEP_METADATA, TREE_METADATA
from ckptkeeper.run import layout
from ckptkeeper.run.documents import read_record
from ckptkeeper.run.layout import PIN, RECORD, Manifest, Record
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.run.step import Step
from ckptkeeper.storage import MARKER, Entry, Store, join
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
        self._lock = threading.Lock()
        self._known: dict[str, Step] = {}
        self._run_id: str | None = None
        self.indexed: set[int] = set()
        """The steps that the manifest listed at the last scan."""

    def forget(self, folders: Iterable[str] | None = None) -> None:
        with self._lock:
            for folder in list(self._known) if folders is None else folders:
                self._known.pop(folder, None)

    def confirm(self, step: Step) -> bool:
        """Whether the folder of one of the run's own steps still says the same."""
        return _examine(self._store, step.folder, self._run_id).step == step

    def scan(self, manifest: Manifest | None, *, newest_only: bool = False) -> Listing:
        """With `newest_only`, all but the listing's last step may be missing from it."""
        with self._lock:
            self._run_id, indexed = (manifest.run_id, set(manifest.steps)) if manifest else (None, set())
            news, self.indexed = indexed - self.indexed, indexed
            for step in [step for step in self._known.values() if not step.owned and step.step in news]:
                del self._known[step.folder]  # perhaps adopted by another process
            while True:
                if listing := self._try_scan(newest_only):
                    return listing

    def _try_scan(self, newest_only: bool) -> Listing | None:
        """None if a folder went away meanwhile: it looked damaged or empty, and a newer step has taken its place."""
        known, entries = self._known, self._folders()
        shadows, orbax_leftovers = _temporary([entries[name] for name in entries.keys() - known.keys()])
        for name in (known.keys() - entries.keys()) | shadows.keys():
            known.pop(name, None)
        unread = sorted(filter(layout.STEP_NAME.fullmatch, entries.keys() - known.keys()), key=_number)

        def read(name: str) -> _Folder:
            if entries[name].is_link:
                return _examine(self._store, name, None)
            return _examine(self._store, name, self._run_id, shadows.get(name, ()))

        found = {name: read(name) for name in unread if newest_only and _number(name) == _number(unread[-1])}
        if not any(one.step and not one.step.damage for one in found.values()):
            folders = map_parallel(read, unread, self._store.small_file_threads)
            found = dict(zip(unread, folders, strict=True))
        odd = [name for name, one in found.items() if not one.unfinished and not (one.step and one.step.owned)]
        if self._moved(odd, found, shadows):
            return None
        known |= {name: one.step for name, one in found.items() if one.step and not one.undeleted_items}
        steps = [*known.values(), *(one.step for one in found.values() if one.step and one.undeleted_items)]
        steps += self._gutted([name for name in odd if not found[name].step and not entries[name].is_link], steps)

        leftovers = [
            Leftover(_number(name), (join(name, item),)) for name in found for item in found[name].undeleted_items
        ]
        for name, tokens in shadows.items():
            remnant = [name] if name in found and found[name].unfinished else []
            leftovers.append(Leftover(_number(name), (*remnant, *(layout.shadow(name, token) for token in tokens))))
        steps.sort(key=attrgetter("step"))
        if len({step.step for step in steps}) < len(steps):
            steps.sort(key=lambda step: (step.step, step.owned, -len(step.folder), step.folder))
        return Listing(steps, leftovers, orbax_leftovers)

    def _folders(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self._store.entries("") if entry.is_folder}

    def _moved(self, odd: list[str], found: dict[str, _Folder], shadows: Collection[str]) -> bool:
        """Whether one of the `odd` folders has gone, or has begun to, since it was listed."""
        suspects = [name for name in odd if (step := found[name].step) is None or step.damage or step.saved_at == 0]
        if not suspects:
            return False
        now = self._folders()
        shadowed = _temporary([entry for name, entry in now.items() if layout.TEMPORARY in name])[0].keys()
        return any(name not in now or (name in shadowed) != (name in shadows) for name in suspects)

    def _gutted(self, folders: list[str], steps: list[Step]) -> list[Step]:
        """Indexed steps whose folders are still there, without their files, as a purge of scratch space leaves them."""
        names = [name for name in folders if name.isdigit() and int(name) in self.indexed]
        numbers = {step.step for step in steps} if names else set()
        missing = self._store.commits.missing_file(()) or RECORD
        return [
            Step(int(name), name, owned=False, damage=f"{self._store.path(join(name, missing))} is missing.")
            for name in names
            if int(name) not in numbers
        ]


def _temporary(entries: list[Entry]) -> tuple[dict[str, list[str]], list[str]]:
    """The tokens of each step's shadows, and the names of stock Orbax's temporary folders."""
    shadows: dict[str, list[str]] = {}
    orbax_leftovers = []
    for name in sorted(entry.name for entry in entries if layout.TEMPORARY in entry.name and not entry.is_link):
        match = layout.SHADOW_NAME.fullmatch(name)
        if match and layout.STEP_NAME.fullmatch(match["folder"]):
            shadows.setdefault(match["folder"], []).append(match["token"])
        elif layout.STEP_NAME.fullmatch(name.partition(layout.TEMPORARY)[0]):
            orbax_leftovers.append(name)
    return shadows, orbax_leftovers


def _is_part_of_shadow(store: Store, folder: str, names: set[str], tokens: Collection[str]) -> bool:
    """For a folder with none of our own files. Someone else may have made it while its step was being saved."""
    for token in tokens:
        with suppress(DamagedCheckpoint):
            if record := read_record(store, layout.shadow(folder, token)):
                return all(
                    name in record.items or name == METRICS_ITEM or name.startswith("ckptkeeper-") for name in names
                )
    return False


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

    # A bucket, or a rename that copies, leaves part of a step beside its shadow. Stock Orbax's steps are never that.
    if store.commits.missing_file(names):
        return _Folder(unfinished=bool(shadow_tokens) and not pinned and (ours or STEP_METADATA not in names))
    if record:
        has_shadow = record.token in shadow_tokens
    else:
        has_shadow = bool(shadow_tokens) and (ours or _is_part_of_shadow(store, folder, names, shadow_tokens))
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
    if is_orbax:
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
        nonfinite=record.nonfinite,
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
