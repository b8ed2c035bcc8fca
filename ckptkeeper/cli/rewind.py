"""`rewind`: setting a run's later steps aside, so that it resumes from an earlier one."""

from argparse import Namespace
from contextlib import closing

from ckptkeeper.cli import output
from ckptkeeper.cli.asking import approved, show_plan
from ckptkeeper.cli.finding import find_run, named_steps, resolve
from ckptkeeper.cli.output import count
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.step_table import print_steps
from ckptkeeper.cli.survey import Survey
from ckptkeeper.errors import CheckpointError, DamagedCheckpoint, NoCheckpoint, RunLocked
from ckptkeeper.run.run import Run
from ckptkeeper.run.strangers import unaccepted_checkpoints
from ckptkeeper.run.writer import Writer


def main(arguments: Namespace) -> Status:
    run, number = _target(arguments)
    survey = Survey(run)
    if survey.writer:
        raise RunLocked(f"{survey.url} is being written by {survey.writer}. Stop that job first. Nothing was changed.")
    later = [step for step in survey.steps if step.step > number or number == 0]
    has_work = bool(later or (number == 0 and unaccepted_checkpoints(run)))
    outlook = f"resume from step {number}" if number else "start afresh"
    if not arguments.json:
        output.say(survey.url, "bold")
        if later:
            print_steps(survey, plan=False, unfolded=arguments.all, only={step.folder for step in later})
        if has_work:
            show_plan(f"Plan: set {count(len(later), 'step')} aside, so that the run will {outlook}.", arguments)
        else:
            output.say(f"Nothing to set aside: the run will {outlook}.")
    applied = has_work and approved(arguments, "Nothing was changed.")
    if applied:
        with closing(Writer(run, None, 0, purpose="rewind")) as writer:
            if writer.newest and writer.newest.saved_at != (survey.steps[-1].saved_at if survey.steps else None):
                raise CheckpointError(f"{survey.url} has had a save since the plan was made. Nothing was changed.")
            writer.rewind(number)
    if arguments.json:
        output.print_json({"path": survey.url, "applied": applied, "step": number, "aside": [x.step for x in later]})
    elif applied:
        output.suggest("Done, and nothing was deleted. To free their space:", "prune", survey.url, "--aside")
    return Status.NO if has_work and not (applied or arguments.dry_run) else Status.OK


def _target(arguments: Namespace) -> tuple[Run, int]:
    place = resolve(arguments.path)
    if arguments.step == "0":
        return find_run(place), 0
    run, (step,) = named_steps(place, [] if arguments.step is None else [arguments.step], "rewind to")
    if step.folder not in {one.folder for one in Run(run.store).listing().steps}:  # an export, like `ema_150`
        raise ValueError(f"{run.store.path(step.folder)} is not a step that its run resumes from. Name one that is.")
    if step.step == 0:
        raise ValueError(f"A rewind to 0 sets step 0 aside too, and starts afresh. For that, give {run.store.url} 0")
    if step.thinned:
        raise NoCheckpoint(f"Step {step.step} of {run.store.url} is thinned, and cannot resume. Name a whole step.")
    fault = step.damage or run.completeness.fault(step)
    if fault:
        raise DamagedCheckpoint(f"{fault} Rewind to a whole step.")
    return run, step.step
