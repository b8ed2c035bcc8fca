"""`adopt`: making stock Orbax's steps, or another run's, this run's own."""

from argparse import Namespace

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_steps, resolve
from ckptkeeper.cli.options import default_path, read_options, read_rules, require_metrics
from ckptkeeper.cli.output import count
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.survey import Survey
from ckptkeeper.run.step import total_bytes
from ckptkeeper.units import format_size


def main(arguments: Namespace) -> Status:
    config = read_options(arguments)
    rules = read_rules(arguments, config)
    run, named = find_steps(
        resolve(default_path(config) if arguments.path is None else arguments.path), arguments.steps
    )
    survey = Survey(run, rules, check_resume=False)
    adoptable = run.adoptable(survey.listing)
    adopted = [step for step in adoptable if not named or step in named]
    if adopted:
        require_metrics(rules, survey.steps, survey.url)
    if not arguments.dry_run:
        if adopted:
            adopted = run.adopt(folders=[step.folder for step in adopted])
        if rules:
            run.store_policy(rules)
    outlook = survey.once_adopted(adopted)
    if arguments.json:
        output.print_json(
            {
                "path": survey.url,
                "dry_run": arguments.dry_run,
                "adopted": [step.step for step in adopted],
                "policy": survey.policy and survey.policy.to_json(),
                "reclaimable_bytes": outlook.freed_bytes,
            }
        )
        return Status.OK

    verb = "Would adopt" if arguments.dry_run else "Adopted"
    size = format_size(total_bytes(adopted))
    output.say(f"{verb} {count(len(adopted), 'step')} ({size})." if adopted else "There is no step to adopt.")
    left_out = {step.folder for step in survey.foreign} - {step.folder for step in adoptable}
    if left_out:
        output.say(f"Steps of another series and symbolic links are never adopted: {', '.join(sorted(left_out))}")
    if survey.listing.other_series and not survey.steps:
        example = run.store.path(survey.listing.other_series[-1])
        output.suggest("The folder has several series of steps. To choose one, adopt a step of it:", "adopt", example)
        return Status.OK
    if not survey.policy:
        output.suggest("With no policy, every step stays. To try one:", "prune", survey.url, "--keep-last", 2, "-n")
        return Status.OK
    output.say(f"Policy: {survey.policy}")
    if outlook.changes:
        what = f"{count(len(outlook.changes), 'step')} and frees {format_size(outlook.freed_bytes)}"
        if arguments.dry_run:
            output.say(f"Once they are adopted, the next save or prune drops or thins {what}.")
        else:
            output.suggest(f"The next save or prune drops or thins {what}. To see which:", "prune", survey.url, "-n")
    return Status.OK
