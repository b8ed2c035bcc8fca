"""`rm`: deleting steps by name, whatever the policy says."""

from argparse import Namespace

from ckptkeeper.cli import output
from ckptkeeper.cli.asking import approved, show_plan
from ckptkeeper.cli.finding import named_steps, resolve
from ckptkeeper.cli.output import count
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.step_table import print_steps
from ckptkeeper.cli.survey import Survey
from ckptkeeper.errors import CheckpointError, RunLocked
from ckptkeeper.run import pruning
from ckptkeeper.run.retention import Decision, Verdict
from ckptkeeper.run.step import Step
from ckptkeeper.units import format_size


def main(arguments: Namespace) -> Status:
    place = resolve(arguments.path)
    if place.item:
        raise ValueError(
            f"{place.store.path(place.folder or '')}/{place.item} is one item of a step, and rm deletes whole steps. "
            "To drop items, use `ckptkeeper prune --keep-archive-items`. Nothing was deleted."
        )
    run, steps = named_steps(place, arguments.steps, "delete")
    survey = Survey(run)
    _require_removable(survey, steps)
    folders = {step.folder for step in steps}
    plan = Decision([Verdict(step, "drop" if step.folder in folders else "keep", ()) for step in survey.steps])
    others = [step for step in reversed(survey.steps) if step.resumable and step.folder not in folders]
    resume = next((step.step for step in others if not run.completeness.fault(step)), None)
    if not arguments.json:
        output.say(survey.url, "bold")
        print_steps(survey, plan=False, unfolded=True, only=folders)
        if survey.resume and survey.resume.folder in folders:
            outlook = "have no step to resume from" if resume is None else f"resume from step {resume}"
            output.say(f"The run will {outlook}.", "red")
        show_plan(f"Plan: delete {count(len(steps), 'step')}. Frees {format_size(plan.freed_bytes)}.", arguments)
    applied = approved(arguments)
    if applied:
        _require_removable(Survey(run), steps)  # the answer may have taken hours
        for step in steps:
            for leftover in run.remove(step.step):
                run.delete(leftover)
    if arguments.json:
        outcome = {"steps": [step.step for step in steps], "resume_step": resume, "planned_bytes": plan.freed_bytes}
        output.print_json({"path": survey.url, "applied": applied, **outcome})
    elif applied:
        output.say(f"Freed {format_size(plan.freed_bytes)}.", "green")
    return Status.OK if applied or arguments.dry_run else Status.NO


def _require_removable(survey: Survey, steps: list[Step]) -> None:
    """Refuses all if one cannot go."""
    present = {(step.folder, step.saved_at): step for step in survey.listing.steps}
    readers = pruning.Readers(survey.run.store)
    for named in steps:
        step, subject = present.get((named.folder, named.saved_at)), f"Step {named.step} of {survey.url}"
        if step is None:
            raise CheckpointError(f"{subject} has been pruned or replaced meanwhile. Nothing was deleted.")
        if step.pinned:
            raise ValueError(f"{subject} is pinned. Unpin it first. Nothing was deleted.")
        if not (step.owned or named.damage):
            raise ValueError(f"{subject} is not this run's. Adopt it first. Nothing was deleted.")
        if readers.are_reading(step):
            raise RunLocked(f"{subject} is being read. Try again later. Nothing was deleted.")
        if survey.writer and survey.resume and survey.resume.folder == step.folder:
            raise RunLocked(f"{subject} is what {survey.writer} would resume from. Stop it first. Nothing was deleted.")
