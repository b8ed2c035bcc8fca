"""A run's history, as the report draws it."""

from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

import msgspec

from ckptkeeper.cli.survey import Survey
from ckptkeeper.run.history import History

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e20)]

Fate = Literal["kept", "pinned", "to be pruned", "pruned", "set aside"]


class Entry(msgspec.Struct):
    """One line of either history. Which fields are set depends on `kind`."""

    time: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    kind: str
    step: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    metrics: dict[str, float | None] = {}
    stall_seconds: _Amount = 0.0
    waited_seconds: _Amount = 0.0
    duration_seconds: _Amount = 0.0
    peak_memory_bytes: _Amount = 0.0
    bytes: _Amount | None = None
    linked_bytes: _Amount = 0.0
    device_bytes: _Amount = 0.0
    host_bytes: _Amount = 0.0
    scratch_bytes: _Amount = 0.0
    direct_bytes: _Amount = 0.0
    job: _Amount | None = None
    used: _Amount | None = None
    limit: _Amount | None = None
    limit_name: str = ""
    commit: _Amount | None = None
    commit_limit: _Amount | None = None
    host: str = ""
    signal: str = ""
    reason: str = ""
    note: str = ""
    policy: str = ""
    count: int = 0


class Score(NamedTuple):
    step: int
    fate: Fate
    metrics: dict[str, float | None]


class Timeline:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self.events, self.samples = _read(survey.run.events), _read(survey.run.memory)
        self.saves = [event for event in self.events if event.kind == "save" and event.step is not None]
        self.restarts = [event for event in self.events if event.kind == "open"][1:]
        self.preemptions = [event for event in self.events if event.kind == "preempt"]

    def scores(self) -> list[Score]:
        """Every step that is there or is remembered, oldest first."""
        metrics = {e.step: e.metrics for e in self.events if e.metrics and e.step is not None}
        aside = {one.step for one in self._survey.aside}
        scores = {step: Score(step, "set aside" if step in aside else "pruned", x) for step, x in metrics.items()}
        for verdict in self._survey.decision.verdicts:
            step = verdict.step
            fate: Fate = "pinned" if step.pinned else "to be pruned" if verdict.action == "drop" else "kept"
            scores[step.step] = Score(step.step, fate, step.metrics)
        return [scores[step] for step in sorted(scores)]


def _read(history: History) -> list[Entry]:
    entries = []
    for entry in history.read():
        with suppress(msgspec.ValidationError):
            entries.append(msgspec.convert(entry, Entry))
    return entries
