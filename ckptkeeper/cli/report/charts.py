"""The report's charts: memory over time, the stall of each save, and the metrics."""

import bisect
import itertools
from collections.abc import Iterator

from ckptkeeper.cli.report.axes import format_time, number_axis, size_axis, step_axis, time_axis
from ckptkeeper.cli.report.costs import Curve
from ckptkeeper.cli.report.markup import Markup
from ckptkeeper.cli.report.plot import Plot
from ckptkeeper.cli.report.timeline import Entry, Score, Timeline
from ckptkeeper.units import format_duration, format_size

_MARKS = {"save": "save", "restart": "restart", "preempt": "preemption"}
_FATES = ["pruned", "set aside", "to be pruned", "kept", "pinned"]  # the later ones are drawn on top
_LARGEST_METRIC = 1e300


def memory_charts(timeline: Timeline) -> Iterator[Markup]:
    if not timeline.samples:
        return
    yield from _over_time(
        timeline,
        "Memory in use",
        {"used": "counted against the limit", "job": "this job's processes", "limit": "limit"},
        f"The limit is the tightest one, lately {timeline.samples[-1].limit_name}. Sampled between saves; UTC.",
    )
    yield from _over_time(
        timeline,
        "Commit charge",
        {"commit": "promised to all processes", "commit_limit": "commit limit"},
        "The machine enforces this limit only under strict overcommit (vm.overcommit_memory = 2).",
    )


def disk_chart(curve: Curve) -> Iterator[Markup]:
    if not curve:
        return
    plot = Plot("Disk use", time_axis([time for time, _ in curve]), size_axis([size for _, size in curve]), height=200)
    stairs = (((time, before), (time, size)) for (_, before), (time, size) in itertools.pairwise([(0, 0), *curve]))
    plot.line("used", itertools.chain.from_iterable(stairs))
    note = "Estimated from the saves and deletions in the history. Other files and leftovers are left out; UTC."
    yield plot.figure({"used": "steps, with those set aside"}, note)


def stall_chart(timeline: Timeline) -> Markup:
    saves = timeline.saves
    scale, unit = (1, " s") if max(save.stall_seconds for save in saves) >= 1 else (1000, " ms")
    y = number_axis([scale * save.stall_seconds for save in saves], from_zero=True, unit=unit)
    plot = Plot("Stall of each save, by step", step_axis([save.step or 0 for save in saves], 10), y, height=200)
    for save in saves:
        tip = (
            f"Step {save.step}: stalled {format_duration(save.stall_seconds)}, durable in "
            f"{format_duration(save.duration_seconds)}, memory +{format_size(save.peak_memory_bytes)}"
        )
        plot.bar("stall", save.step or 0, scale * save.stall_seconds, len(saves), tip)
        if save.waited_seconds > 0.01 * save.stall_seconds:
            plot.bar("waited", save.step or 0, scale * min(save.waited_seconds, save.stall_seconds), len(saves), tip)
    return plot.figure({"stall": "train loop held up", "waited": "of that, waiting for the previous save"})


def metric_chart(scores: list[Score], name: str) -> Markup | None:
    """None if the metric never had a value."""
    values = [(score, score.metrics.get(name)) for score in scores]
    points = [(score, value) for score, value in values if value is not None and abs(value) < _LARGEST_METRIC]
    if not points:
        return None
    y = number_axis([value for _, value in points])
    plot = Plot(name, step_axis([score.step for score in scores], 5), y, width=470, height=200)
    plot.line("trend", [(score.step, value) for score, value in points])
    for score, value in sorted(points, key=lambda point: _FATES.index(point[0].fate)):
        plot.dot(score.fate.replace(" ", "-"), score.step, value, f"Step {score.step}: {value:.6g}, {score.fate}")
    for score in scores:
        if score.metrics.get(name, 0) is None:
            plot.mark("nan", score.step, f"Step {score.step}: not finite, {score.fate}")
    return plot.figure({fate.replace(" ", "-"): fate for fate in reversed(_FATES)} | {"nan": "NaN"})


def _points(samples: list[Entry], name: str) -> list[tuple[float, float]]:
    return [(sample.time, getattr(sample, name)) for sample in samples if getattr(sample, name) is not None]


def _over_time(timeline: Timeline, title: str, series: dict[str, str], note: str) -> Iterator[Markup]:
    samples = timeline.samples
    sizes = [size for name in series for _, size in _points(samples, name)]
    if not sizes:
        return
    # The two histories are bounded apart, so the events can reach much further back.
    marks = [x for x in (*timeline.saves, *timeline.restarts, *timeline.preemptions) if x.time >= samples[0].time - 60]
    plot = Plot(title, time_axis([entry.time for entry in (*samples, *marks)]), size_axis(sizes))
    for mark in marks:
        when = format_time(mark.time)
        if mark.kind == "save":
            plot.mark("save", mark.time, f"{when}: saved step {mark.step}", short=True)
        elif mark.kind == "open":
            plot.mark("restart", mark.time, f"{when}: restarted on {mark.host}")
        else:
            plot.mark("preempt", mark.time, f"{when}: preempted by {mark.signal} at step {mark.step}")
    starts = [restart.time for restart in timeline.restarts]
    for _, group in itertools.groupby(samples, lambda sample: bisect.bisect(starts, sample.time)):
        job = list(group)  # no line joins one job to the next
        for name in series:
            plot.line(name, _points(job, name))
    yield plot.figure(series | _MARKS, note)
