"""`prune`: show the plan, ask, and carry out no more than was shown."""

import time
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from ckptkeeper.cli import output
from ckptkeeper.cli.asking import approved
from ckptkeeper.cli.finding import find_runs, resolve
from ckptkeeper.cli.options import default_path, read_options, read_rules, require_metrics
from ckptkeeper.cli.output import count
from ckptkeeper.cli.status import Status, for_each, report_error
from ckptkeeper.cli.step_table import print_steps
from ckptkeeper.cli.survey import Survey
from ckptkeeper.errors import CheckpointError
from ckptkeeper.run.aside import Aside
from ckptkeeper.run.catalog import Leftover
from ckptkeeper.run.layout import final_name
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.retention import decide
from ckptkeeper.run.run import Run
from ckptkeeper.units import format_size, parse_duration


@dataclass
class _Done:
    dropped: list[int] = field(default_factory=list)
    thinned: list[int] = field(default_factory=list)
    freed_bytes: int = 0
    policy_stored: bool = False


class _Plan:
    def __init__(self, run: Run, rules: Keep | None, arguments: Namespace) -> None:
        self._thin_last = [item.strip() for item in (arguments.thin_last or "").split(",") if item.strip()]
        self.survey = survey = Survey(run, rules, check_resume=arguments.json, thin_last=self._thin_last)
        self._before = survey.to_json() if arguments.json else {}
        self._rules = rules
        self.changes = survey.decision.changes
        self.leftovers = [left for left in survey.leftovers if not left.kept_because]
        self.aside: dict[Aside, int] = {x: size for x, size in survey.aside.items() if x.deletable and arguments.aside}
        self.stores = arguments.store and survey.managed and rules != survey.stored_policy
        self.bytes = survey.reclaimable_bytes + sum(self.aside.values())
        self.has_work = bool(self.changes or self.leftovers or self.aside or self.stores)
        self.done = _Done()

    @property
    def needs_adoption(self) -> bool:
        """Whether rules were given, but every step is foreign, so that they can do nothing."""
        return bool(self._rules and self.survey.steps) and len(self.survey.foreign) == len(self.survey.steps)

    def show(self, unfolded: bool) -> None:
        survey = self.survey
        output.say(survey.url, "bold")
        source = "to be stored" if self.stores else "stored" if survey.policy == survey.stored_policy else "this once"
        output.say(f"Policy ({source}): {survey.policy}" if survey.policy else _NO_POLICY)
        if self.changes:
            print_steps(survey, plan=True, unfolded=unfolded)
        elif survey.policy and survey.steps and not survey.foreign:
            output.say(f"It keeps the run's {count(len(survey.steps), 'step')}.")
        for left in survey.leftovers:
            what = f"the leftover of step {final_name(left.folders[0])} ({format_size(left.bytes)})"
            output.say(f"Leave {what}: {left.kept_because}" if left.kept_because else f"Delete {what}")
        for aside, size in self.aside.items():
            output.say(f"Delete step {aside.step}, set aside by a {aside.reason} ({format_size(size)})")
        if not self.aside and survey.reclaimable_aside_bytes:
            output.say(f"Steps set aside take {format_size(survey.reclaimable_aside_bytes)}: --aside deletes them.")
        for warning in self._warnings():
            output.say(warning, "red")
        if survey.foreign:
            gain = survey.adoptable_bytes
            aim = f"To let this policy free {format_size(gain)} there" if gain > 0 else "To change that"
            output.suggest(
                f"{count(len(survey.foreign), 'step')} came from stock Orbax or another run, and only a run's own "
                f"steps are pruned. {aim}, adopt them first:",
                "adopt",
                survey.url,
            )
        output.say()

    def carry_out(self) -> Status:
        """Deletes first, since thinning and storing the policy write files, and the disk may be full."""
        run = self.survey.run
        dropped = {verdict.step.folder for verdict in self.changes if verdict.action == "drop"}
        thinned = {verdict.step.folder for verdict in self.changes} - dropped
        stock = [x for x in self.leftovers if x.by_orbax and not self.survey.orbax_leftover(x.folders[0]).kept_because]
        status = self._delete([Leftover(0, left.folders) for left in stock])
        if dropped or any(not left.by_orbax for left in self.leftovers):
            status = max(status, self._prune(dropped))
        for aside in filter(self.aside.__contains__, run.aside()):  # read again, for a pin made since
            run.delete_aside(aside)
            self.done.freed_bytes += self.aside[aside]
        if thinned:
            status = max(status, self._prune(thinned))
        if self.stores:
            run.store_policy(self._rules)
            self.done.policy_stored = True
        return status

    def _prune(self, folders: set[str]) -> Status:
        decision, garbage = self.survey.run.prune(self._rules, only=folders, thin_last=self._thin_last)
        self.done.dropped += [verdict.step.step for verdict in decision.changes if verdict.action == "drop"]
        self.done.thinned += [verdict.step.step for verdict in decision.changes if verdict.action == "thin"]
        self.done.freed_bytes += decision.freed_bytes
        for warning in (one for one in decision.warnings if one not in self.survey.decision.warnings):
            output.complain(warning)
        failed = any("could not be removed" in verdict.reasons for verdict in decision.verdicts)
        return max(self._delete(garbage), Status.FAILED if failed else Status.OK)

    def _delete(self, garbage: list[Leftover]) -> Status:
        """Goes on after a folder that cannot be deleted, as the others still make room."""
        sizes, status = {left.folders: left.bytes for left in self.leftovers}, Status.OK
        for leftover in garbage:
            try:
                self.survey.run.delete(leftover)
                self.done.freed_bytes += sizes.get(leftover.folders, 0)
            except CheckpointError as error:
                status = report_error(error)
        return status

    def to_json(self) -> dict[str, Any]:
        plan = {"warnings": self._warnings(), "planned_bytes": self.bytes, "needs_adoption": self.needs_adoption}
        return {**self._before, **plan, "adoptable_bytes": self.survey.adoptable_bytes, **vars(self.done)}

    def _warnings(self) -> list[str]:
        survey, warnings = self.survey, self.survey.warnings
        if self._rules and survey.stored_policy:
            kept = {v.step.folder for v in decide(survey.steps, survey.stored_policy).verdicts if v.action == "keep"}
            if lost := sum(verdict.step.folder in kept for verdict in self.changes):
                warnings.append(f"The stored policy ({survey.stored_policy}) would keep {lost:,} of those that go.")
        if survey.steps and survey.steps[-1] in (verdict.step for verdict in self.changes):
            warnings.append(f"Once it is thinned, step {survey.steps[-1].step} can be loaded, but not resumed.")
        return warnings


_NO_POLICY = "No policy is stored, so every step stays. Give a rule, such as --keep-last 2."


def main(arguments: Namespace) -> Status:
    config = read_options(arguments)
    rules = read_rules(arguments, config)
    if arguments.store and not rules:
        raise ValueError("--store needs rules to store, such as --keep-last 2.")
    if arguments.thin_last is not None and not arguments.thin_last.strip(", "):
        raise ValueError("--thin-last needs the items to keep, such as params.")
    idle_for = None if arguments.idle_for is None else parse_duration(arguments.idle_for, "--idle-for")
    runs = _runs(arguments.paths or [default_path(config)], rules, arguments)
    surveyed, status = for_each(runs, lambda run: _Plan(run, rules, arguments))
    if not surveyed:
        return status
    plans = [plan for plan in surveyed if idle_for is None or _is_idle(plan.survey, idle_for)]
    busy = [plan.survey.url for plan in surveyed if plan not in plans]
    for plan in plans:
        if plan.changes or any(verdict.spared for verdict in plan.survey.decision.verdicts):
            require_metrics(rules, plan.survey.steps, plan.survey.url)
    adoptable = sum(plan.survey.adoptable_bytes for plan in plans)
    if not arguments.json:
        _show(plans, busy, adoptable, arguments)

    work = [plan for plan in plans if plan.has_work]
    if not arguments.json:
        output.say(_describe(work) + (" This was a dry run." if work and arguments.dry_run else ""), "bold")
    applied = bool(work) and approved(arguments)
    for plan in work if applied else ():
        try:
            status = max(status, plan.carry_out())
        except CheckpointError as error:
            status = max(status, report_error(error))
    if not arguments.dry_run and ((work and not applied) or any(plan.needs_adoption for plan in plans)):
        status = max(status, Status.NO)

    freed = sum(plan.done.freed_bytes for plan in plans)
    if arguments.json:
        totals = {"planned_bytes": sum(plan.bytes for plan in plans), "freed_bytes": freed}
        totals |= {"adoptable_bytes": adoptable}
        output.print_json({"applied": applied, **totals, "not_idle": busy, "runs": [plan.to_json() for plan in plans]})
    elif applied:
        _print_outcome(work, freed, status)
    return status


def _runs(paths: list[str], rules: Keep | None, arguments: Namespace) -> list[Run]:
    runs: dict[str, Run] = {}
    for path in paths:
        found, in_folder = find_runs(resolve(path))
        # `prune runs/$NAME --keep-last 1 --yes`, with NAME unset, must not empty every run.
        has_new_rules = rules or arguments.thin_last
        if in_folder and has_new_rules and arguments.yes and not (arguments.dry_run or arguments.recursive):
            raise ValueError(f"{path} is a folder of {count(len(found), 'run')}. To prune them all, add --recursive.")
        runs |= {run.store.url: run for run in found}
    return list(runs.values())


def _is_idle(survey: Survey, seconds: float) -> bool:
    return not survey.writer and time.time() - survey.last_written >= seconds


def _show(plans: list[_Plan], busy: list[str], adoptable: int, arguments: Namespace) -> None:
    """Of several runs, those with nothing to do and nothing to say are only counted."""
    shown = [x for x in plans if len(plans) == 1 or x.has_work or x.survey.warnings or x.survey.leftovers]
    for plan in shown:
        plan.show(arguments.all)
    if len(shown) < len(plans):
        output.say(f"{count(len(plans) - len(shown), 'run has', 'runs have')} nothing to prune.")
    if busy:
        output.say(f"Left out {count(len(busy), 'run')} that trained in the last {arguments.idle_for}.")
    foreign = [plan for plan in plans if plan.survey.foreign]
    if foreign and len(plans) > 1:
        gain = f"Adopting them would free {format_size(adoptable)} more" if adoptable else "They are never pruned"
        names = output.some([plan.survey.run.store.split()[1] for plan in foreign])
        output.say(f"{count(len(foreign), 'run has', 'runs have')} steps that are not adopted: {names}. {gain}.")


def _describe(work: list[_Plan]) -> str:
    actions = [verdict.action for plan in work for verdict in plan.changes]
    parts = [
        ("delete {}", actions.count("drop"), "step"),
        ("thin {}", actions.count("thin"), "step"),
        ("clear {}", sum(len(plan.leftovers) for plan in work), "leftover"),
        ("delete {} set aside", sum(len(plan.aside) for plan in work), "step"),
        ("store the policy of {}", sum(plan.stores for plan in work), "run"),
    ]
    listed = ", ".join(text.format(count(number, noun)) for text, number, noun in parts if number)
    return f"Plan: {listed}. Frees {format_size(sum(plan.bytes for plan in work))}." if work else "Nothing to prune."


def _print_outcome(work: list[_Plan], freed: int, status: Status) -> None:
    if status == Status.FAILED:
        output.say("Not all of the plan could be carried out. A later prune finishes it.", "red")
        return
    if spared := sum(len(plan.changes) - len(plan.done.dropped) - len(plan.done.thinned) for plan in work):
        output.say(f"Left {count(spared, 'step')} alone, as the run changed after the plan was made.")
    output.say(f"Freed {format_size(freed)}.", "green")
