"""`pin` and `unpin`."""

from argparse import Namespace
from typing import Any

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_runs, named_steps, resolve
from ckptkeeper.cli.status import Status, for_each
from ckptkeeper.errors import NoCheckpoint
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step


def main(arguments: Namespace) -> Status:
    place = resolve(arguments.path)
    if place.folder is None and arguments.steps:
        runs, in_folder = find_runs(place)
        if in_folder:
            return _change_all(place.store.url, runs, arguments)
    document = _change(*named_steps(place, arguments.steps, arguments.command), arguments)
    if arguments.json:
        output.print_json(document)
    return Status.OK


def _change_all(url: str, runs: list[Run], arguments: Namespace) -> Status:
    """A run that lacks one of the steps is named, and still has the others changed."""
    lacking: dict[str, list[str]] = {}

    def change(run: Run) -> dict[str, Any]:
        steps: dict[str, Step] = {}
        for name in arguments.steps:
            try:
                steps |= {step.folder: step for step in named_steps(run, [name], arguments.command)[1]}
            except NoCheckpoint:
                lacking.setdefault(name, []).append(run.store.url)
        return _change(run, list(steps.values()), arguments, f" of {run.store.url.removeprefix(f'{url}/')}")

    documents, status = for_each(runs, change)
    changed = [document for document in documents if document["steps"]]
    if not changed and status == Status.OK:
        raise NoCheckpoint(f"No run below {url} has the step {' or '.join(arguments.steps)}.")
    for name, urls in lacking.items():
        output.complain(f"These have no step {name}: {output.some([one.removeprefix(f'{url}/') for one in urls])}")
    if arguments.json:
        output.print_json({"path": url, "runs": changed, "lacking": lacking})
    return status


def _change(run: Run, steps: list[Step], arguments: Namespace, of_run: str = "") -> dict[str, Any]:
    pinning = arguments.command == "pin"
    for step in steps:
        if pinning:
            run.pin(step.step, arguments.note)
        elif step.pinned:
            run.unpin(step.step)
    if steps and not arguments.json:
        changes = [] if pinning else run.plan(run.listing(), run.policy()).changes
        doomed = {verdict.step.folder: verdict.action for verdict in changes}
        for step in steps:
            name = f"{step.step}{of_run}"
            if pinning:
                output.say(f"Pinned step {name}." + (" It was thinned before, and stays so." if step.thinned else ""))
            else:
                fate = f" The next save or prune will {doomed[step.folder]} it." if step.folder in doomed else ""
                output.say(f"Unpinned step {name}.{fate}" if step.pinned else f"Step {name} was not pinned.")
    listed = [{"step": step.step, "pinned": pinning, "was_pinned": step.pinned} for step in steps]
    return {"path": run.store.url, "steps": listed}
