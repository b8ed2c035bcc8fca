"""`pin` and `unpin`."""

from argparse import Namespace

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import named_steps, resolve
from ckptkeeper.cli.status import Status


def main(arguments: Namespace) -> Status:
    run, steps = named_steps(resolve(arguments.path), arguments.steps, arguments.command)
    pinning = arguments.command == "pin"
    for step in steps:
        if pinning:
            run.pin(step.step, arguments.note)
        elif step.pinned:
            run.unpin(step.step)
    if arguments.json:
        listed = [{"step": step.step, "pinned": pinning, "was_pinned": step.pinned} for step in steps]
        output.print_json({"path": run.store.url, "steps": listed})
        return Status.OK
    doomed = {verdict.step.folder: verdict.action for verdict in run.plan(run.listing(), run.policy()).changes}
    for step in steps:
        if pinning:
            output.say(f"Pinned step {step.step}." + (" It was thinned before, and stays so." if step.thinned else ""))
        else:
            fate = f" The next save or prune will {doomed[step.folder]} it." if step.folder in doomed else ""
            output.say(f"Unpinned step {step.step}.{fate}" if step.pinned else f"Step {step.step} was not pinned.")
    return Status.OK
