"""`report`: a run as one HTML page that needs no network, script or other file."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_run, resolve
from ckptkeeper.cli.report.page import render
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.survey import Survey


def main(arguments: Namespace) -> Status:
    run = find_run(resolve(arguments.path))
    name = run.store.split()[1] or "run"
    if arguments.output == "-":
        sys.stdout.writelines(render(Survey(run), name).splitlines(keepends=True))
        return Status.OK
    file = Path(f"{name}-report.html" if arguments.output is None else os.path.expanduser(arguments.output))
    if file.resolve().is_relative_to(run.store.url) and (arguments.output is None or file.suffix != ".html"):
        raise ValueError(f"{file.resolve()} is inside the run. Give another place, as in -o ~/{name}.html")
    page = render(Survey(run), name)
    try:
        file.write_text(page, "ascii")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise ValueError(f"Cannot write {file}: {error.strerror}. Give another file with -o.") from None
    output.say(f"Wrote {file}")
    return Status.OK
