"""A run's steps as a table, for `inspect` and for the plan of a `prune`."""

import itertools
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from ckptkeeper.cli import output
from ckptkeeper.cli.output import GAP, Row, count
from ckptkeeper.cli.survey import Survey, state_of
from ckptkeeper.run.retention import Verdict
from ckptkeeper.run.step import Step
from ckptkeeper.units import format_size

_FOLD_FROM = 40
_WHY_COLUMNS = 24
_NAME_COLUMNS = 17


def print_steps(
    survey: Survey, *, plan: bool, unfolded: bool, metrics: Sequence[str] | None = None, only: Collection[str] = ()
) -> None:
    """Prints the table, with a column for the action if this is a `plan`, and otherwise for the state.

    `only` limits it to these folders.
    """
    verdicts = [verdict for verdict in survey.decision.verdicts if not only or verdict.step.folder in only]
    folding = not unfolded and len(verdicts) > _FOLD_FROM and sys.stdout.isatty()
    shown = list(_fold(verdicts)) if folding else [[verdict] for verdict in verdicts]

    def why(group: list[Verdict]) -> str:
        if len(group) > 1:
            return f"{count(len(group), 'more step')} like these"
        return explain(group[0], survey, plan=plan)

    def column(title: str, cell: Callable[..., str]) -> list[str]:
        return [title, *(cell(group[0]) if len(group) == 1 else "" for group in shown)]

    numbers = [cell or "..." for cell in column("step", lambda verdict: str(verdict.step.step))]
    before = [numbers, column("age", lambda v: age(v.step.saved_at)), column("size", lambda v: _size(v.step))]
    after = column("plan", lambda v: v.action) if plan else column("state", lambda v: state_of(v.step))
    room = output.width() - _WHY_COLUMNS - sum(map(_span, [*before, after]))
    names = list(metrics or metric_names(survey))
    hidden = []
    for at, name in enumerate(names):
        cells = column(output.shorten(name, _NAME_COLUMNS), lambda v, name=name: metric(v.step, name))
        room -= _span(cells)
        if room < 0 and at:
            hidden = names[at:]
            break
        before.append(cells)
    header, *rows = zip(*before, after, ["why", *map(why, shown)], strict=True)
    styles = (_style(group[0]) if len(group) == 1 else "dim" for group in shown)
    output.table(header, list(map(Row, rows, styles)), right=range(len(before)))
    if len(shown) < len(verdicts):
        output.say("--all shows every step.", "dim")
    if hidden and not (plan or only):
        output.say(f"Other metrics, for --metric: {output.some(hidden)}", "dim")


def explain(verdict: Verdict, survey: Survey, *, plan: bool = False) -> str:
    note = survey.notes.get(verdict.step.folder)
    why = ", ".join(f'pinned: "{note}"' if note and reason == "pinned" else reason for reason in verdict.reasons)
    if verdict.action == "thin":
        return f"{why}; {'drops' if plan else 'can lose'} {', '.join(verdict.dropped_items)}"
    return f"can go: {why}" if verdict.action == "drop" and not plan else why


def metric_names(survey: Survey) -> list[str]:
    """Returns the names of the run's metrics, first those that the policy ranks by."""
    seen = dict.fromkeys(name for step in reversed(survey.steps) for name in step.metrics)
    ranked = [best.metric for best in survey.policy.best if best.metric in seen] if survey.policy else []
    return list(dict.fromkeys([*ranked, *seen]))


def metric(step: Step, name: str) -> str:
    value = step.metrics.get(name)
    return f"{value:.4g}" if value is not None else "nan" if name in step.metrics else "-"


def age(moment: float) -> str:
    if not moment:
        return "-"
    seconds = max(0.0, time.time() - moment)
    unit, length = next((u for u in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * u[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit}"


def _size(step: Step) -> str:
    return "-" if step.damage else format_size(step.size)


def _span(cells: list[str]) -> int:
    return max(map(output.length, cells)) + GAP


def _style(verdict: Verdict) -> str:
    if verdict.step.damage or verdict.step.nan_leaves:
        return "red"
    return "" if verdict.action == "keep" else "yellow"


def _fold(verdicts: list[Verdict]) -> Iterator[list[Verdict]]:
    """Groups the rows: the middle of a long stretch of steps with one verdict becomes a single row."""
    for _, stretch in itertools.groupby(verdicts, lambda v: (v.action, v.reasons, state_of(v.step))):
        alike = list(stretch)
        if len(alike) > 6 and not alike[0].step.pinned:
            yield from ([alike[0]], [alike[1]], alike[2:-2], [alike[-2]], [alike[-1]])
        else:
            yield from ([verdict] for verdict in alike)
