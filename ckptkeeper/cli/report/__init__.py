"""`report`: a run, or a folder of runs, as one HTML page that needs no network, script or other file."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_run, is_single_run, resolve
from ckptkeeper.cli.inventory import Inventory
from ckptkeeper.cli.report import overview
from ckptkeeper.cli.report.page import render
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.survey import Survey
from ckptkeeper.run.run import Run


def main(arguments: Namespace) -> Status:
    place = resolve(arguments.path)
    if place.folder is not None:
        find_run(place)  # which says what to give instead
    store, name = place.store, place.store.split()[1] or "run"
    is_run = is_single_run(store)
    file = Path(f"{name}-report.html" if arguments.output is None else os.path.expanduser(arguments.output))
    is_inside = arguments.output != "-" and file.resolve().is_relative_to(store.url)
    if is_inside and ((is_run and arguments.output is None) or file.suffix != ".html"):
        where = "the run" if is_run else store.url
        raise ValueError(f"{file.resolve()} is inside {where}. Give another place, as in -o ~/{name}.html")
    if is_run:
        page, status = render(Survey(Run(store), quick=True), name), Status.OK
    else:
        inventory = Inventory(store, check_resume=True)
        page, status = overview.render(inventory, name), inventory.status
    if arguments.output == "-":
        sys.stdout.writelines(page.splitlines(keepends=True))
        return status
    try:
        file.write_text(page, "ascii")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise ValueError(f"Cannot write {file}: {error.strerror}. Give another file with -o.") from None
    output.say(f"Wrote {file}")
    return status
