"""What checkpoints have cost a run, worked out from its history: disk space over time, and training time."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from ckptkeeper.cli.report.timeline import Entry, Timeline
from ckptkeeper.cli.survey import Survey

Curve = list[tuple[float, float]]
"""Times, each with the bytes in use from then on."""


class _Stay(NamedTuple):
    """A time for which a step had one size."""

    start: float
    end: float
    bytes: float
    linked_share: float
    whole_bytes: float = 0.0
    """Its size before it was thinned."""

    def of_size(self, size: float) -> "_Stay":
        """A thinning is taken to keep what is linked, which is usually the frozen weights."""
        share = (
            min(1.0, self.linked_share * self.whole_bytes / size) if self.whole_bytes and size else self.linked_share
        )
        return self._replace(bytes=size, linked_share=share)


class LostTime(NamedTuple):
    """In seconds."""

    stalled: float = 0.0
    redone: float = 0.0
    resuming: float = 0.0
    between_jobs: float = 0.0
    elapsed: float = 0.0

    @property
    def to_restarts(self) -> float:
        return self.redone + self.resuming + self.between_jobs


def disk_use(survey: Survey, timeline: Timeline) -> Curve:
    """The steps' bytes, with those set aside. A file that is linked counts once."""
    stays = sorted(_stays(survey, timeline))
    moments = sorted((time, at) for at, stay in enumerate(stays) for time in (stay.start, stay.end) if time < math.inf)
    present: dict[int, _Stay] = {}  # the oldest first
    curve, unshared = [], 0.0
    for time, at in moments:
        stay = stays[at]
        if not present.pop(at, None):
            present[at] = stay
        unshared += (1 if at in present else -1) * stay.bytes * (1 - stay.linked_share)
        oldest = next(iter(present.values()), None)  # it holds the files that it had from earlier steps
        curve.append((time, max(0.0, unshared + (oldest.bytes * oldest.linked_share if oldest else 0))))
    return curve


def measured_disk_use(survey: Survey, timeline: Timeline) -> Curve:
    """Scaled so that it ends at what the disk says now. The history knows nothing of links that a copy broke."""
    curve = disk_use(survey, timeline)
    now = survey.total_bytes - sum(survey.footprint.others.values()) - sum(left.bytes for left in survey.leftovers)
    scale = max(0, now) / curve[-1][1] if curve and curve[-1][1] >= 1 else 1
    return [(time, size * scale) for time, size in curve]


def total(curves: Iterable[Curve]) -> Curve:
    changes = sorted(
        (time, size - before) for curve in curves for (_, before), (time, size) in itertools.pairwise([(0, 0), *curve])
    )
    return list(zip((time for time, _ in changes), itertools.accumulate(size for _, size in changes), strict=True))


def lost_time(timeline: Timeline) -> LostTime:
    """A job counts as alive until its last save or memory sample, so the moments before a kill are not seen."""
    of_jobs = [event for event in timeline.events if event.kind in ("open", "resume", "save", "preempt")]
    signs = sorted(entry.time for entry in (*of_jobs, *timeline.samples))
    redone = resuming = between_jobs = 0.0
    captured: dict[int | None, float] = {}
    job: list[Entry] = []
    for following in _jobs(of_jobs):
        opened = following[0]
        resume = next((event for event in following if event.kind == "resume"), None)
        if not resume and not any(event.kind == "save" for event in following):
            continue  # it only looked, or pinned
        if job:
            ended = signs[bisect.bisect_left(signs, opened.time) - 1]
            ended = min(ended, job[-1].time) if job[-1].kind == "preempt" else ended
            kept = captured.get(resume.step, 0.0) if resume else max(captured.values(), default=0.0)
            started = max(event.time for event in job if event.kind in ("open", "resume") or event is job[0])
            redone += max(0.0, ended - max(kept, started))
            between_jobs += opened.time - ended
            resuming += resume.time - opened.time if resume else 0.0
        job = following
        # Training goes on while a step is written, and none of that is in the step.
        captured |= {
            e.step: e.time - e.duration_seconds + e.stall_seconds - e.waited_seconds for e in job if e.kind == "save"
        }
    stalled = sum(save.stall_seconds for save in timeline.saves)
    return LostTime(stalled, redone, resuming, between_jobs, signs[-1] - signs[0] if signs else 0.0)


def _jobs(events: list[Entry]) -> Iterator[list[Entry]]:
    numbers = itertools.accumulate(event.kind == "open" for event in events)
    for _, group in itertools.groupby(zip(numbers, events, strict=True), lambda pair: pair[0]):
        yield [event for _, event in group]


def _stays(survey: Survey, timeline: Timeline) -> Iterator[_Stay]:
    """Whatever is older than the history counts from its start."""
    # A save is noted after its prune, but the step was on the disk before that.
    saves = [replace(save, time=save.time - save.duration_seconds / 2) for save in timeline.saves]
    events = sorted(
        [*saves, *(e for e in timeline.events if e.kind in ("delete", "thin", "aside"))], key=attrgetter("time")
    )
    earliest = min((event.time for event in (*events, *timeline.events)), default=0.0)
    unknown = _Stay(earliest, math.inf, 0.0, 0.0)
    present: dict[int | None, _Stay] = {}
    aside: dict[int | None, list[_Stay]] = {}
    for event in events:
        if event.kind == "save":
            size = event.linked_bytes + event.device_bytes + event.host_bytes + event.scratch_bytes + event.direct_bytes
            shares = size and survey.run.store.can_link  # in a bucket, a linked chunk is a copy
            present[event.step] = _Stay(event.time, math.inf, size, event.linked_bytes / size if shares else 0.0)
        elif event.kind == "aside":
            aside.setdefault(event.step, []).append(present.pop(event.step, unknown))
        elif event.bytes is None:  # the deletion of a step that was set aside
            yield from (stay._replace(end=event.time) for stay in aside.pop(event.step, []))
        else:
            stay = present.pop(event.step, unknown)
            yield stay.of_size(event.bytes)._replace(end=event.time)
            if event.kind == "thin":
                present[event.step] = stay._replace(start=event.time, whole_bytes=stay.whole_bytes or event.bytes)
    for step in survey.steps:
        stay = present.get(step.step, unknown._replace(start=step.saved_at or earliest))
        if stay.start:
            yield stay.of_size(step.size)
    for one, size in survey.aside.items():
        stay = (aside.get(one.step) or [unknown]).pop()
        if stay.start:
            yield stay._replace(bytes=size, linked_share=0.0)
