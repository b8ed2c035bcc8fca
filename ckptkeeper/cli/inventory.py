"""Dividing all that is below a folder into runs, bare checkpoints and other files. Writes nothing."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from ckptkeeper.cli.finding import Found, search
from ckptkeeper.cli.footprint import measure_run
from ckptkeeper.cli.status import Status, report_error
from ckptkeeper.cli.survey import Survey
from ckptkeeper.errors import CheckpointError, NoCheckpoint
from ckptkeeper.format.unreadable import explain
from ckptkeeper.storage import Store, join, nested_threads
from ckptkeeper.threads import map_parallel

Kind = Literal["run", "unreadable", "checkpoint", "unfinished", "other"]


class Part(NamedTuple):
    key: str
    """Its path below the folder. Parts may be nested, and the inner one is then not counted in the outer."""
    kind: Kind
    bytes: int
    owner: str | None
    survey: Survey | None = None


class Inventory:
    """The parts' bytes add up to what `du` says of the folder."""

    def __init__(self, store: Store, *, check_resume: bool = False, measure: bool = True) -> None:
        self._store, self.url = store, store.url
        self.status = Status.OK
        self.failures: list[dict[str, str]] = []
        self._kinds: dict[str, Kind] = {}
        self._surveys: dict[str, Survey] = {}
        self._find(check_resume)
        if not self._kinds:
            raise NoCheckpoint(explain(store) or f"There is no run in or below {store.url}. Check the path.")
        self.surveys = list(self._surveys.values())
        above = {folder for key in self._kinds for folder in parents(key)}
        self.folders = sorted(one for one in above if self._kinds.keys().isdisjoint([one, *parents(one)]))
        """The folders that lead to runs and checkpoints. Each is also a part, with the files directly in it."""
        for folder in self.folders:
            inside = (join(folder, x.name) for x in store.entries(folder) if x.is_folder and not x.is_link)
            self._kinds |= {key: "other" for key in (folder, *inside) if key not in self._kinds}
        self.parts = list(self._measure()) if measure else []
        self.total_bytes = sum(part.bytes for part in self.parts)

    def below(self, folder: str) -> list[Part]:
        return [part for part in self.parts if is_within(part.key, folder)]

    def by_kind(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for part in self.parts:
            if part.survey:
                leftovers, aside = sum(x.bytes for x in part.survey.leftovers), sum(part.survey.aside.values())
                others = sum(part.survey.footprint.others.values())
                totals.update(steps=max(0, part.bytes - leftovers - aside - others))
                totals.update({"leftovers": leftovers, "set aside": aside, "other files": others})
            else:
                totals[_TOTALS[part.kind]] += part.bytes
        return dict((+totals).most_common())

    def by_owner(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for part in self.parts:
            totals.update({part.owner: part.bytes} if part.owner else {})
        return dict(totals.most_common())

    def to_json(self) -> dict[str, Any]:
        def described(*kinds: Kind) -> list[dict[str, Any]]:
            return [
                {"path": self._store.path(x.key), "kind": x.kind, "total_bytes": x.bytes, "owner": x.owner}
                | (x.survey.summary_json() if x.survey else {})
                for x in self.parts
                if x.kind in kinds
            ]

        return {
            "path": self.url,
            "runs": described("run"),
            "checkpoints": described("checkpoint"),
            "others": described("unreadable", "unfinished", "other"),
            "folders": {self._store.path(key): sum(x.bytes for x in self.below(key)) for key in self.folders if key},
            "owners": self.by_owner(),
            "failures": self.failures,
            "total_bytes": self.total_bytes,
            "reclaimable_bytes": sum(survey.reclaimable_bytes for survey in self.surveys),
        }

    def _find(self, check_resume: bool) -> None:
        def survey_of(found: Found) -> Survey | CheckpointError | None:
            try:
                return Survey(found.run, check_resume=check_resume, quick=True) if found.run else None
            except CheckpointError as error:
                return error

        in_runs: set[str] = set()
        everything = sorted(search(self._store), key=lambda found: found.url)  # a run comes before what is in it
        surveys = map_parallel(survey_of, everything, nested_threads(self._store))
        for found, survey in zip(everything, surveys, strict=True):
            key = found.url.removeprefix(self.url).strip("/")
            if isinstance(survey, CheckpointError):
                self.failures.append({"path": found.url, "error": str(survey)})
                self.status, self._kinds[key] = max(self.status, report_error(survey)), "unreadable"
            elif survey:
                self._kinds[key], self._surveys[key] = "run", survey
                in_runs.update(join(key, step.folder) for step in survey.steps)
                in_runs.update(join(key, folder) for left in survey.leftovers for folder in left.folders)
            elif in_runs.isdisjoint([key, *parents(key)]):
                self._kinds[key] = "unfinished" if found.is_unfinished else "checkpoint"

    def _measure(self) -> Iterator[Part]:
        seen: set[tuple[int, int]] = set()
        for key, kind in sorted(self._kinds.items(), key=lambda pair: (pair[1] != "run", pair[0])):
            survey = self._surveys.get(key)
            if survey:
                inner = {one[len(key) :].lstrip("/") for one in self._kinds if one != key and is_within(one, key)}
                survey.footprint = measure_run(survey.run.store, survey.listing, exact=True, seen=seen, skip=inner)
            size = survey.total_bytes if survey else self._store.measure(key, seen, self._kinds.keys())
            yield Part(key, kind, size, self._store.owner(key), survey)


_TOTALS = {
    "unreadable": "unreadable runs",
    "checkpoint": "bare checkpoints",
    "unfinished": "leftovers",
    "other": "other files",
}


def parents(key: str) -> list[str]:
    """Returns the folders above a key, the nearest first. The last is the root, `""`."""
    return ["/".join(parent.parts) for parent in PurePosixPath(key).parents]


def is_within(key: str, folder: str) -> bool:
    return not folder or f"{key}/".startswith(f"{folder}/")
