"""`inspect`, for a run and for a folder of runs."""

from argparse import Namespace

from ckptkeeper.cli import folder_table, output
from ckptkeeper.cli.finding import find_steps, is_single_run, resolve, step_at
from ckptkeeper.cli.footprint import measure_run
from ckptkeeper.cli.inventory import Inventory
from ckptkeeper.cli.output import Row, count
from ckptkeeper.cli.ranking import rank_runs
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.step_table import metric_names, print_steps
from ckptkeeper.cli.survey import Survey
from ckptkeeper.cli.tree import inspect_step
from ckptkeeper.format.orbax_files import STEP_METADATA
from ckptkeeper.run.flax_files import readable_steps
from ckptkeeper.run.layout import final_name
from ckptkeeper.run.opening import Located
from ckptkeeper.run.run import Run
from ckptkeeper.run.strangers import unaccepted_checkpoints
from ckptkeeper.storage import Store, join, open_store
from ckptkeeper.units import format_size, parse_count


def main(arguments: Namespace) -> Status:
    place = resolve(arguments.path)
    depth = None if arguments.depth is None else parse_count(arguments.depth, "--depth")
    if arguments.step is not None:
        run, (step,) = find_steps(place, [arguments.step])
        return inspect_step(Located(run.store, step.folder), step, depth, arguments.json)
    if place.folder is not None and not _holds_several_checkpoints(place):
        return inspect_step(place, step_at(place), depth, arguments.json)
    if place.folder is not None or not is_single_run(place.store):
        return _inspect_folder(open_store(arguments.path), arguments)
    survey = Survey(Run(place.store), quick=True)
    if arguments.exact:
        survey.footprint = measure_run(survey.run.store, survey.listing, exact=True)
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
    no_policy = "none: every step stays" if survey.managed else "none: Orbax or Flax wrote this run"
    leftovers = [
        f"{final_name(x.folders[0])} ({format_size(x.bytes)}{_after_comma(x.kept_because)})" for x in survey.leftovers
    ]
    aside = [
        f"{x.step} ({format_size(size)}, {x.reason}{_after_comma(not x.deletable and 'pinned or not adopted')})"
        for x, size in survey.aside.items()
    ]
    about = "" if survey.footprint.is_exact else "about "
    output.facts(
        [
            ("Policy", str(survey.policy or no_policy)),
            ("Writer", str(survey.writer or "none") if survey.managed else None),
            ("Resumes", f"from step {survey.resume.step}" if survey.resume else _why_no_resume(survey)),
            ("Size", f"{about}{format_size(survey.total_bytes)} in all, with {count(len(survey.steps), 'step')}"),
            ("Leftovers", ", ".join(leftovers)),
            ("Set aside", ", ".join(aside)),
            ("Other series", ", ".join(survey.listing.other_series[-10:])),
            ("Other files", output.shares(survey.footprint.others)),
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
    files = [step.folder for step in readable_steps(survey.run, fresh=False)]
    if files:
        return f"from {files[-1]}, the newest of Flax's {count(len(files), 'file')}, which are never pruned"
    found = unaccepted_checkpoints(survey.run)
    return f"from nothing: {found[-1]} may be a checkpoint" if found else "from the start: there is no step yet"


def _inspect_folder(store: Store, arguments: Namespace) -> Status:
    if arguments.metric:
        return rank_runs(store, arguments)
    inventory = Inventory(store, check_resume=arguments.json)
    if arguments.json:
        output.print_json(inventory.to_json())
        return inventory.status
    owners = inventory.by_owner()
    columns = [at for at, title in enumerate(folder_table.HEADER) if title != "owner" or owners]
    rows = []
    for cells, _, part in folder_table.lines(inventory):
        can_go = part and part.survey and part.survey.reclaimable_bytes
        style = "bold" if part is None else "yellow" if can_go else "dim" if part.kind == "other" else ""
        rows.append(Row([cells[at] for at in columns], style))
    output.say(store.url, "bold")
    output.table([folder_table.HEADER[at] for at in columns], rows, right=range(4))
    output.say()
    output.facts([("By kind", output.shares(inventory.by_kind())), ("By owner", output.shares(owners))])
    _suggest_prune(arguments.path, inventory.surveys)
    return inventory.status


def _holds_several_checkpoints(place: Located) -> bool:
    """Whether what looks like a step's items are checkpoints that were saved one by one, as in `exports/`."""
    store, folder = place.store, place.folder or ""
    if place.item or step_at(place) or store.exists(join(folder, STEP_METADATA)):
        return False
    return sum(store.exists(join(folder, entry.name, STEP_METADATA)) for entry in store.entries(folder)) > 1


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
