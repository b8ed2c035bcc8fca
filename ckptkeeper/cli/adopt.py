"""`adopt`: making stock Orbax's steps, or another run's, this run's own."""

from argparse import Namespace
from typing import Any

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_runs, find_steps, resolve
from ckptkeeper.cli.options import default_path, read_options, read_rules, require_metrics
from ckptkeeper.cli.output import Row, count
from ckptkeeper.cli.status import Status, for_each
from ckptkeeper.cli.survey import Survey
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step, total_bytes
from ckptkeeper.units import format_size


class _Adoption:
    def __init__(self, run: Run, named: list[Step], rules: Keep | None) -> None:
        self._rules = rules
        self.survey = survey = Survey(run, rules, check_resume=False)
        self.adoptable = run.adoptable(survey.listing)
        self.steps = [step for step in self.adoptable if not named or step in named]
        if self.steps:
            require_metrics(rules, survey.steps, survey.url)
        self.outlook = survey.once_adopted(self.steps)

    def carry_out(self) -> None:
        if self.steps:
            self.steps = self.survey.run.adopt(folders=[step.folder for step in self.steps])
        if self._rules:
            self.survey.run.store_policy(self._rules)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.survey.url,
            "adopted": [step.step for step in self.steps],
            "policy": self.survey.policy and self.survey.policy.to_json(),
            "reclaimable_bytes": self.outlook.freed_bytes,
        }


def main(arguments: Namespace) -> Status:
    config = read_options(arguments)
    rules = read_rules(arguments, config)
    place = resolve(default_path(config) if arguments.path is None else arguments.path)
    if place.folder is None and not arguments.steps:
        runs, in_folder = find_runs(place)
        if in_folder:
            return _adopt_all(place.store.url, runs, rules, arguments)
    adoption = _Adoption(*find_steps(place, arguments.steps), rules)
    if not arguments.dry_run:
        adoption.carry_out()
    if arguments.json:
        output.print_json({**adoption.to_json(), "dry_run": arguments.dry_run})
    else:
        _print_one(adoption, arguments.dry_run)
    return Status.OK


def _adopt_all(url: str, runs: list[Run], rules: Keep | None, arguments: Namespace) -> Status:
    """A run that has nothing to adopt is left alone, and one that has a policy keeps it."""
    # `adopt runs/$NAME --keep-last 1`, with NAME unset, must not doom the steps of every run.
    if rules and not (arguments.dry_run or arguments.recursive):
        raise ValueError(f"{url} is a folder of {count(len(runs), 'run')}. To give them these rules, add --recursive.")

    def adopt(run: Run) -> _Adoption:
        adoption = _Adoption(run, [], None if run.policy() else rules)
        if adoption.steps and not arguments.dry_run:
            adoption.carry_out()
        return adoption

    adoptions, status = for_each(runs, adopt)
    adoptions = [one for one in adoptions if one.steps]
    freed = sum(one.outlook.freed_bytes for one in adoptions)
    if arguments.json:
        listed = [one.to_json() for one in adoptions]
        output.print_json({"path": url, "dry_run": arguments.dry_run, "runs": listed, "reclaimable_bytes": freed})
        return status
    rows = [
        Row(
            [
                f"{len(x.steps):,}",
                format_size(total_bytes(x.steps)),
                format_size(x.outlook.freed_bytes),
                x.survey.url.removeprefix(f"{url}/"),
            ]
        )
        for x in adoptions
    ]
    if rows:
        output.table(("steps", "size", "can go", "run"), rows, right=range(3))
    output.say(_summary([one.steps for one in adoptions], arguments.dry_run), "bold")
    if freed and arguments.dry_run:
        output.say(f"Once they are adopted, the next saves or prunes free {format_size(freed)}.")
    elif freed:
        output.suggest(f"The next saves or prunes free {format_size(freed)}. To see how:", "prune", url, "-n")
    return status


def _summary(adopted: list[list[Step]], dry_run: bool) -> str:
    if not any(adopted):
        return "There is no step to adopt."
    steps, size = count(sum(map(len, adopted)), "step"), format_size(sum(map(total_bytes, adopted)))
    where = f" in {len(adopted):,} runs" if len(adopted) > 1 else ""
    return f"{'Would adopt' if dry_run else 'Adopted'} {steps} ({size}){where}."


def _print_one(adoption: _Adoption, dry_run: bool) -> None:
    survey, outlook = adoption.survey, adoption.outlook
    output.say(_summary([adoption.steps], dry_run))
    left_out = {step.folder for step in survey.foreign} - {step.folder for step in adoption.adoptable}
    if left_out:
        output.say(f"Steps of another series and symbolic links are never adopted: {', '.join(sorted(left_out))}")
    if survey.listing.other_series and not survey.steps:
        example = survey.run.store.path(survey.listing.other_series[-1])
        output.suggest("The folder has several series of steps. To choose one, adopt a step of it:", "adopt", example)
        return
    if not survey.policy:
        output.suggest("With no policy, every step stays. To try one:", "prune", survey.url, "--keep-last", 2, "-n")
        return
    output.say(f"Policy: {survey.policy}")
    if outlook.changes:
        what = f"{count(len(outlook.changes), 'step')} and frees {format_size(outlook.freed_bytes)}"
        if dry_run:
            output.say(f"Once they are adopted, the next save or prune drops or thins {what}.")
        else:
            output.suggest(f"The next save or prune drops or thins {what}. To see which:", "prune", survey.url, "-n")
