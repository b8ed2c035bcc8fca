"""`verify`: which steps to check, and what to say about them."""

import sys
from argparse import Namespace

from ckptkeeper.cli import output
from ckptkeeper.cli.checking import Finding, check_step
from ckptkeeper.cli.finding import find_runs, find_steps, resolve, step_at, steps_in
from ckptkeeper.cli.output import count
from ckptkeeper.cli.status import Status, report_error
from ckptkeeper.errors import CheckpointError, NoCheckpoint
from ckptkeeper.run.opening import Located
from ckptkeeper.run.step import Step
from ckptkeeper.storage import join
from ckptkeeper.units import format_size

_VERDICTS = {
    "intact": ("intact", "green"),
    "damaged": ("DAMAGED", "red"),
    "unchecksummed": ("readable, but its format has no checksums", "yellow"),
    "unchecked": ("NOT CHECKED", "red"),
    "pruned": ("pruned while it was being read", "dim"),
}


def main(arguments: Namespace) -> Status:
    targets, status = _targets(arguments)
    findings: list[Finding] = []
    names = [join(place.folder or "", place.item or "") for place, _ in targets]
    longest = max(map(len, names), default=0)
    for at, (place, step) in enumerate(targets):
        starts_a_run = at == 0 or targets[at - 1][0].store is not place.store
        if starts_a_run and not arguments.json:
            output.say(place.store.url, "bold")
        findings.append(check_step(place, step, f"Checking {names[at]} ({at + 1} of {len(targets)})"))
        if not arguments.json:
            _print_finding(names[at].rjust(longest), findings[-1])
    verdicts = [finding.verdict for finding in findings]
    if "unchecked" in verdicts:
        status = max(status, Status.FAILED)
    elif "damaged" in verdicts:
        status = max(status, Status.NO)
    if arguments.json:
        steps = [{**x._asdict(), "problems": [problem._asdict() for problem in x.problems]} for x in findings]
        output.print_json({"ok": status == Status.OK, "steps": steps})
    elif findings:
        tally = ", ".join(f"{verdicts.count(verdict):,} {verdict}" for verdict in _VERDICTS if verdict in verdicts)
        output.say(f"{count(len(findings), 'step')}: {tally.replace('unchecksummed', 'without checksums')}.", "bold")
        if "damaged" in verdicts:
            output.say("A resume falls back past a damaged step. To repair one, copy it from a backup.")
    return status


def _targets(arguments: Namespace) -> tuple[list[tuple[Located, Step | None]], Status]:
    place = resolve(arguments.path)
    if arguments.steps:
        run, steps = find_steps(place, arguments.steps)
        return [(Located(run.store, step.folder), step) for step in steps], Status.OK
    if place.folder is not None:
        return [(place, step_at(place))], Status.OK
    targets: list[tuple[Located, Step | None]] = []
    status = Status.OK
    for run in find_runs(place).runs:
        try:
            run.manifest()
        except CheckpointError as error:  # the steps can be checked without it
            status = max(status, report_error(error))
        targets += [(Located(run.store, step.folder), step) for step in steps_in(run.store)]
    if not targets and status == Status.OK:
        raise NoCheckpoint(f"{place.store.url} has no step to verify.")
    return targets, status


def _print_finding(name: str, finding: Finding) -> None:
    text, style = _VERDICTS[finding.verdict]
    output.say(f"  {name}  {format_size(finding.bytes):>10}  {text}", style)
    for problem in finding.problems:
        fault = problem.fault.replace(finding.path + "/", "")
        more = f" {count(problem.chunks - 1, 'more chunk')} too." if problem.chunks > 1 else ""
        output.say(f"{problem.leaf}: {fault}{more}" if problem.leaf else fault, indent=6)
    sys.stdout.flush()
