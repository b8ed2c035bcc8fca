"""`inspect`, for a run and for a folder of runs."""

from argparse import Namespace

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_runs, find_steps, resolve, step_at
from ckptkeeper.cli.output import Row, count
from ckptkeeper.cli.status import Status, report_error
from ckptkeeper.cli.step_table import age, metric_names, print_steps
from ckptkeeper.cli.survey import Survey
from ckptkeeper.cli.tree import inspect_step
from ckptkeeper.errors import CheckpointError
from ckptkeeper.run.layout import final_name
from ckptkeeper.run.opening import Located
from ckptkeeper.run.run import Run
from ckptkeeper.run.strangers import unaccepted_checkpoints
from ckptkeeper.units import format_size, parse_count


def main(arguments: Namespace) -> Status:
    place = resolve(arguments.path)
    depth = None if arguments.depth is None else parse_count(arguments.depth, "--depth")
    if arguments.step is not None:
        run, (step,) = find_steps(place, [arguments.step])
        return inspect_step(Located(run.store, step.folder), step, depth, arguments.json)
    if place.folder is not None:
        return inspect_step(place, step_at(place), depth, arguments.json)
    runs, in_folder = find_runs(place)
    if in_folder:
        return _inspect_folder(place.store.url, runs, arguments)
    survey = Survey(runs[0])
    unknown = [name for name in arguments.metric or () if name not in metric_names(survey)]
    if unknown:
        known = ", ".join(metric_names(survey)) or "none"
        raise ValueError(f"No step of {survey.url} has the metric {unknown[0]!r}. Its metrics: {known}.")
    if arguments.json:
        output.print_json(survey.to_json())
    else:
        _print_run(survey, arguments)
    return Status.OK


def _print_run(survey: Survey, arguments: Namespace) -> None:
    output.say(survey.url, "bold")
    no_policy = "none: every step stays" if survey.managed else "none: stock Orbax wrote this run"
    leftovers = [
        f"{final_name(x.folders[0])} ({format_size(x.bytes)}{_after_comma(x.kept_because)})" for x in survey.leftovers
    ]
    aside = [
        f"{x.step} ({format_size(size)}, {x.reason}{_after_comma(not x.deletable and 'pinned or not adopted')})"
        for x, size in survey.aside.items()
    ]
    output.facts(
        [
            ("Policy", str(survey.policy or no_policy)),
            ("Writer", str(survey.writer or "none") if survey.managed else None),
            ("Resumes", f"from step {survey.resume.step}" if survey.resume else _why_no_resume(survey)),
            ("Size", f"{format_size(survey.total_bytes)} in all, with {count(len(survey.steps), 'step')}"),
            ("Leftovers", ", ".join(leftovers)),
            ("Set aside", ", ".join(aside)),
            ("Other series", ", ".join(survey.listing.other_series[-10:])),
        ]
    )
    if survey.steps:
        output.say()
        print_steps(survey, plan=False, unfolded=arguments.all, metrics=arguments.metric)
    for warning in survey.warnings:
        output.say(warning, "red")
    _suggest_prune(arguments.path, [survey])
    if survey.foreign:
        output.say()
        what = count(len(survey.foreign), "step is", "steps are")
        output.suggest(f"{what} not this run's own, and never pruned. To change that:", "adopt", arguments.path)


def _why_no_resume(survey: Survey) -> str:
    if survey.steps:
        return "from nothing: no step is whole"
    found = unaccepted_checkpoints(survey.run)
    return f"from nothing: {found[-1]} may be a checkpoint" if found else "from the start: there is no step yet"


def _inspect_folder(url: str, runs: list[Run], arguments: Namespace) -> Status:
    surveys, failures, status = [], [], Status.OK
    for run in runs:
        try:
            surveys.append(Survey(run, check_resume=arguments.json))
        except CheckpointError as error:
            failures.append({"path": run.store.url, "error": str(error)})
            status = max(status, report_error(error))
    total, reclaimable = sum(s.total_bytes for s in surveys), sum(s.reclaimable_bytes for s in surveys)
    if arguments.json:
        listed = {"runs": [survey.summary_json() for survey in surveys], "failures": failures}
        output.print_json({"path": url, **listed, "total_bytes": total, "reclaimable_bytes": reclaimable})
        return status
    surveys.sort(key=lambda survey: -survey.total_bytes)
    rows = [Row(_folder_cells(survey), "yellow" if survey.reclaimable_bytes else "") for survey in surveys]
    steps = f"{sum(len(survey.steps) for survey in surveys):,}"
    rows.append(Row((format_size(total), format_size(reclaimable), steps, "", "", count(len(surveys), "run")), "bold"))
    # The name comes last, where it can be as long as it likes.
    rows = [Row([*row.cells[:-1], row.cells[-1].removeprefix(url).lstrip("/")], row.style) for row in rows]
    output.say(url, "bold")
    output.table(("size", "can go", "steps", "age", "state", "run"), rows, right=range(4))
    _suggest_prune(arguments.path, surveys)
    return status


def _folder_cells(survey: Survey) -> tuple[str, ...]:
    state = "foreign" if survey.foreign else "idle" if survey.policy else "no policy"
    return (
        format_size(survey.total_bytes),
        format_size(survey.reclaimable_bytes) if survey.reclaimable_bytes else "-",
        f"{len(survey.steps):,}",
        age(max((step.saved_at for step in survey.steps), default=0)),
        "training" if survey.writer else state,
        survey.url,
    )


def _suggest_prune(path: str, surveys: list[Survey]) -> None:
    plain = sum(survey.reclaimable_bytes for survey in surveys)
    aside = sum(survey.reclaimable_aside_bytes for survey in surveys)
    if plain or aside:
        output.say()
    if plain:
        output.suggest(f"To free {format_size(plain)}:", "prune", path)
    if aside:
        output.suggest(f"To free {format_size(plain + aside)}, with the steps set aside:", "prune", path, "--aside")


def _after_comma(reason: str | bool | None) -> str:
    return f", {reason}" if reason else ""
