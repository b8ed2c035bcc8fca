"""The report's page: figures at a glance, the charts, and tables of steps and events."""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib.resources import files

from ckptkeeper.cli.output import count
from ckptkeeper.cli.report import charts, costs
from ckptkeeper.cli.report.axes import format_time
from ckptkeeper.cli.report.markup import Markup, tag
from ckptkeeper.cli.report.timeline import Entry, Timeline
from ckptkeeper.cli.step_table import explain, metric, metric_names
from ckptkeeper.cli.survey import Survey, state_of
from ckptkeeper.units import format_duration, format_size

_ROWS = 200
_METRIC_CHARTS = 24
_METRIC_COLUMNS = 3

_EVENTS = {
    "open": "A trainer opened the run on {0.host}",
    "copy": "Steps were copied in on {0.host}",
    "rewind": "The run was rewound on {0.host}",
    "resume": "Resumed from step {0.step}",
    "preempt": "Preempted by {0.signal}, with step {0.step} saved",
    "aside": "Set step {0.step} aside ({0.reason})",
    "pin": "Pinned step {0.step}. {0.note}",
    "unpin": "Unpinned step {0.step}",
    "adopt": "Adopted steps: {0.count}",
    "policy": "The policy became: {0.policy}",
    "prune-failed": "Could not prune step {0.step}: {0.reason}",
}

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


NO_HISTORY = "Nothing is recorded yet. A Keeper records this as it trains; stock Orbax does not."


def render(survey: Survey, name: str) -> str:
    return document(name, survey.url, *run_parts(survey, Timeline(survey), anchors=True))


def document(name: str, url: str, *parts: Markup) -> str:
    """The whole page, in ASCII so that no pipe or mail program can garble it."""
    dateline = tag("p", f"{url} at {format_time(time.time(), '%Y-%m-%d %H:%M')} UTC", class_="note")
    style = Markup(files(__package__).joinpath("style.css").read_text("ascii"))
    head = tag("head", _HEAD, tag("title", f"{name}: checkpoints"), tag("style", style))
    body = tag("body", tag("main", tag("h1", name), dateline, *parts))
    page = "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"
    return page.encode("ascii", "xmlcharrefreplace").decode()


def run_parts(survey: Survey, timeline: Timeline, *, anchors: bool) -> list[Markup]:
    """`anchors` gives the sections ids, which must be unique on the page."""
    part = partial(section, anchor=anchors)
    return [
        tiles(_tiles(survey, timeline)),
        *(tag("p", text, class_="warning") for text in survey.decision.warnings),
        part("Disk", charts.disk_chart(costs.measured_disk_use(survey, timeline)), NO_HISTORY),
        part("Time lost", _lost_time(costs.lost_time(timeline)), NO_HISTORY),
        part("Memory", charts.memory_charts(timeline), NO_HISTORY),
        part("Saves", [charts.stall_chart(timeline)] if timeline.saves else [], NO_HISTORY),
        part("Metrics", _metrics(survey, timeline), "No step has metrics. Pass metrics= when saving."),
        part("Steps", _steps(survey), "There is no step yet."),
        part("Events", _events(timeline.events), NO_HISTORY),
    ]


def section(title: str, parts: Iterable[Markup], empty: str, *, anchor: bool = True) -> Markup:
    content = list(parts) or [tag("p", empty, class_="note")]
    return tag("section", tag("h2", title), *content, id=title.lower().replace(" ", "-") if anchor else None)


def tiles(figures: Iterable[tuple[str, str, str]]) -> Markup:
    """Each has a name, a value and a remark."""
    return tag("dl", *(tag("div", *map(tag, ("dt", "dd", "dd"), tile)) for tile in figures))


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = (), bold: Sequence[int] = ()
) -> Markup:
    """`right` names columns, and `bold` rows."""

    def line(name: str, cells: Sequence[str], is_bold: bool = False) -> Markup:
        tags = (tag(name, cell, class_="right" if at in right else None) for at, cell in enumerate(cells))
        return tag("tr", *tags, class_="total" if is_bold else None)

    lines = (line("td", row, at in bold) for at, row in enumerate(rows))
    return tag("div", tag("table", tag("thead", line("th", header)), tag("tbody", *lines)), class_="scroll")


def _lost_time(lost: costs.LostTime) -> Iterator[Markup]:
    if not lost.elapsed:
        return
    causes = [
        ("Saves", lost.stalled, "The train loop was held up."),
        ("Restarts: training redone", lost.redone, "A job had trained on past the step that the next one resumed."),
        (
            "Restarts: between jobs",
            lost.between_jobs,
            "No job had the run open: in the queue, starting up, or stopped.",
        ),
        ("Restarts: resuming", lost.resuming, "A new job was restoring the state."),
    ]
    rows = [
        [cause, format_duration(x) if x else "-", f"{min(1, x / lost.elapsed):.1%}", text] for cause, x, text in causes
    ]
    yield table(["Lost to", "Time", f"Of {format_duration(lost.elapsed)}", ""], rows, right=[1, 2])


def _tiles(survey: Survey, timeline: Timeline) -> Iterator[tuple[str, str, str]]:
    writer = f"training on {survey.writer.host}" if survey.writer else "no trainer is running"
    yield "Resumes from", f"step {survey.resume.step}" if survey.resume else "no step", writer
    free = f", {format_size(survey.reclaimable_bytes)} can go" if survey.reclaimable_bytes else ""
    yield "Stored", format_size(survey.total_bytes), count(len(survey.steps), "step") + free
    stalls = [save.stall_seconds for save in timeline.saves]
    if stalls:
        total = f"{format_duration(sum(stalls))} over {count(len(stalls), 'save')}"
        yield "Median stall", format_duration(statistics.median(stalls)), total
    loads = [(x.used / x.limit, x.used, x.limit) for x in timeline.samples if x.used and x.limit]
    if loads:
        share, used, limit = max(loads)
        yield "Most memory seen", f"{share:.0%}", f"{format_size(used)} of {format_size(limit)}"
    if timeline.events:
        yield "Restarts", f"{len(timeline.restarts):,}", count(len(timeline.preemptions), "preemption")


def _metrics(survey: Survey, timeline: Timeline) -> Iterator[Markup]:
    scores = timeline.scores()
    names = list(dict.fromkeys([*metric_names(survey), *(name for score in scores for name in score.metrics)]))
    figures = list(filter(None, (charts.metric_chart(scores, name) for name in names[:_METRIC_CHARTS])))
    if figures:
        yield tag("div", *figures, class_="metrics")
    hidden = names[_METRIC_CHARTS:]
    if hidden:
        yield tag("p", f"Not drawn: {', '.join(hidden)}.", class_="note")


def _steps(survey: Survey) -> Iterator[Markup]:
    if not survey.steps:
        return
    names = metric_names(survey)[:_METRIC_COLUMNS]
    yield tag("p", f"Policy: {survey.policy or 'none, so every step stays'}.")
    rows = [
        [
            str(verdict.step.step),
            format_time(verdict.step.saved_at) if verdict.step.saved_at else "-",
            format_size(verdict.step.size),
            *(metric(verdict.step, name) for name in names),
            state_of(verdict.step),
            explain(verdict, survey),
        ]
        for verdict in survey.decision.verdicts[-_ROWS:]
    ]
    header = ["Step", "Saved (UTC)", "Size", *names, "State", "Why"]
    yield from _table(header, rows, len(survey.steps), right=[0, *range(2, 3 + len(names))])


def _events(events: list[Entry]) -> Iterator[Markup]:
    notable = [event for event in events if event.kind in _EVENTS]
    if notable:
        rows = [[format_time(event.time), _EVENTS[event.kind].format(event)] for event in notable[-_ROWS:]]
        yield from _table(["Time (UTC)", "What happened"], rows, len(notable))


def _table(header: list[str], rows: list[list[str]], total: int, right: Sequence[int] = ()) -> Iterator[Markup]:
    """Newest first."""
    yield table(header, reversed(rows), right)
    if total > len(rows):
        yield tag("p", f"The newest {len(rows)} of {total:,}.", class_="note")
