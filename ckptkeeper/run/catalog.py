"""Listing a run: which of its folders are steps, which are leftovers, and which belong to someone else."""

import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

from ckptkeeper.run import layout
from ckptkeeper.run.folders import Folder, examine
from ckptkeeper.run.layout import RECORD, Manifest, number_of, series_of
from ckptkeeper.run.linked import with_links
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Entry, Store, join
from ckptkeeper.threads import map_parallel

Only = int | Literal["newest"] | None


class Leftover(NamedTuple):
    """What a save, a deletion or a thinning left unfinished. Its folders must be deleted in order."""

    step: int
    folders: tuple[str, ...]

    @property
    def step_folder(self) -> str:
        return layout.final_name(self.folders[0].partition("/")[0])


@dataclass(frozen=True)
class Listing:
    steps: list[Step]
    """Oldest first. Of two folders with one number, the run's own comes last."""
    leftovers: list[Leftover]
    orbax_leftovers: list[str]
    """Stock Orbax's temporary folders, which only an adoption makes ours to delete."""
    other_series: list[str]
    """Checkpoints that are named with another prefix than the run's steps, such as exports."""

    def find(self, number: int) -> Step | None:
        return next((step for step in reversed(self.steps) if step.step == number), None)


class Catalog:
    """Lists a run, and writes nothing. It caches the steps that it has read, until told to forget them."""

    def __init__(self, store: Store, *, finds_links: bool = True) -> None:
        """Without `finds_links` it is quicker, but a step's `shared` names only the items that may have links."""
        self._store, self._finds_links = store, finds_links
        self._lock = threading.Lock()
        self._cached: dict[str, Step] = {}
        self._run_id: str | None = None
        self.indexed: set[int] = set()
        """The steps that the manifest listed at the last scan."""

    def forget(self, folders: Iterable[str] | None = None) -> None:
        with self._lock:
            for folder in list(self._cached) if folders is None else folders:
                self._cached.pop(folder, None)

    def forget_steps(self, numbers: Collection[int]) -> None:
        with self._lock:
            for folder in [step.folder for step in self._cached.values() if step.step in numbers]:
                del self._cached[folder]

    def confirm(self, step: Step) -> bool:
        """Returns whether the folder of one of the run's own steps still says the same."""
        return self._examine(step.folder, self._run_id).step == step

    def scan(self, manifest: Manifest | None, series: str | None = None, *, only: Only = None) -> Listing:
        """Lists the run.

        Args:
            series: The prefix of the steps' names, if the caller knows it.
            only: Allows all but the step of this number, or the newest, to be missing from the listing.
        """
        with self._lock:
            self._run_id, indexed = (manifest.run_id, set(manifest.steps)) if manifest else (None, set())
            newly_indexed, self.indexed = indexed - self.indexed, indexed
            for step in [step for step in self._cached.values() if not step.owned and step.step in newly_indexed]:
                del self._cached[step.folder]  # perhaps adopted by another process
            while True:
                if listing := self._try_scan(series, only):
                    return listing

    def _try_scan(self, given_series: str | None, only: Only) -> Listing | None:
        """Returns None if a folder was pruned while it was read, since it then only looked damaged or empty."""
        cached, entries = self._cached, self._subfolders()
        shadows, orbax_leftovers = _temporary_folders([entries[name] for name in entries.keys() - cached.keys()])
        for name in (cached.keys() - entries.keys()) | shadows.keys():
            cached.pop(name, None)
        unread = sorted(filter(layout.STEP_NAME.fullmatch, entries.keys() - cached.keys()), key=number_of)

        def read(name: str) -> Folder:
            if entries[name].is_link:
                return self._examine(name, None)
            return self._examine(name, self._run_id, shadows.get(name, ()))

        found = {}
        if only is not None and unread and len(set(map(series_of, [*cached, *unread]))) == 1:
            wanted = number_of(unread[-1]) if only == "newest" else only
            found = {name: read(name) for name in unread if number_of(name) == wanted}
        if not any(one.step and not one.step.damage for one in found.values()):
            found = dict(zip(unread, map_parallel(read, unread, self._store.small_file_threads), strict=True))
        if self._any_was_pruned(found, shadows):
            return None
        cached |= {name: one.step for name, one in found.items() if one.step and not one.undeleted_items}
        candidates = [*cached.values(), *(one.step for one in found.values() if one.step and one.undeleted_items)]

        series = _series(candidates, given_series)
        steps = [step for step in candidates if step.owned or series_of(step.folder) in series]
        other_series = sorted(s.folder for s in candidates if not s.owned and series_of(s.folder) not in series)
        not_steps = {name: one for name, one in found.items() if not one.step and not one.unfinished}
        steps += self._lost_steps({n: one for n, one in not_steps.items() if series_of(n) in series}, steps, entries)
        steps.sort(key=attrgetter("step"))
        if len({step.step for step in steps}) < len(steps):
            steps.sort(key=lambda step: (step.step, step.owned, -len(step.folder), step.folder))
        return Listing(steps, _leftovers(found, shadows), orbax_leftovers, other_series)

    def _examine(self, name: str, run_id: str | None, shadow_tokens: Collection[str] = ()) -> Folder:
        folder = examine(self._store, name, run_id, shadow_tokens)
        if self._finds_links and folder.step and folder.step.shared:
            return folder._replace(step=with_links(self._store, folder.step))
        return folder

    def _subfolders(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self._store.entries("") if entry.is_folder}

    def _any_was_pruned(self, found: dict[str, Folder], shadows: Collection[str]) -> bool:
        """Whether a folder that looks incomplete has gone, or has begun to go, since it was listed."""

        def looks_incomplete(step: Step | None) -> bool:
            return step is None or (not step.owned and bool(step.damage or step.saved_at == 0))

        suspects = [name for name, one in found.items() if not one.unfinished and looks_incomplete(one.step)]
        if not suspects:
            return False
        now = self._subfolders()
        shadows_now, _ = _temporary_folders(list(now.values()))
        return any(name not in now or (name in shadows_now) != (name in shadows) for name in suspects)

    def _lost_steps(self, folders: dict[str, Folder], steps: list[Step], entries: dict[str, Entry]) -> list[Step]:
        """Finds indexed steps whose folders have lost their files, as a purge of scratch space leaves them.

        Raises the error of a folder that cannot be read, if skipping it might hide a step.
        """
        numbers = {step.step for step in steps} if folders else set()
        missing = self._store.commits.missing_file(()) or RECORD
        lost = []
        for name, folder in folders.items():
            number = number_of(name)
            is_expected = number in self.indexed and number not in numbers
            # Until the run has a step of its own, the index cannot tell a step from a stranger's folder.
            may_be_newest = not any(step.owned or step.step >= number for step in steps)
            if folder.unreadable and (is_expected or may_be_newest):
                raise folder.unreadable
            if is_expected and not entries[name].is_link:
                damage = f"{self._store.path(join(name, missing))} is missing."
                lost.append(Step(number, name, owned=False, damage=damage))
        return lost


def _series(steps: list[Step], given: str | None) -> set[str]:
    """The prefixes that the run's steps have. Where that is unclear, only plain numbers count."""
    known = {series_of(step.folder) for step in steps if step.owned} | ({given} if given is not None else set())
    if known:
        return known
    found = {series_of(step.folder) for step in steps}
    return found if len(found) == 1 else {""}


def _leftovers(found: dict[str, Folder], shadows: dict[str, list[str]]) -> list[Leftover]:
    leftovers = [
        Leftover(number_of(name), (join(name, item),)) for name in found for item in found[name].undeleted_items
    ]
    for name, tokens in shadows.items():
        remnant = [name] if name in found and found[name].unfinished else []
        leftovers.append(Leftover(number_of(name), (*remnant, *(layout.shadow(name, token) for token in tokens))))
    return leftovers


def _temporary_folders(entries: list[Entry]) -> tuple[dict[str, list[str]], list[str]]:
    """The tokens of each step's shadows, and the names of stock Orbax's temporary folders."""
    shadows: dict[str, list[str]] = {}
    orbax_leftovers = []
    for name in sorted(entry.name for entry in entries if layout.TEMPORARY in entry.name and not entry.is_link):
        match = layout.SHADOW_NAME.fullmatch(name)
        if match and layout.STEP_NAME.fullmatch(match["folder"]):
            shadows.setdefault(match["folder"], []).append(match["token"])
        elif layout.STEP_NAME.fullmatch(layout.final_name(name)):
            orbax_leftovers.append(name)
    return shadows, orbax_leftovers
