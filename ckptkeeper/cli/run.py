"""`ckptkeeper run`: runs a Python program in this process, with the stand-ins in Orbax's place."""

import argparse
import importlib.util
import logging
import os
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from ckptkeeper.cli.arguments import _Parser, _rules
from ckptkeeper.cli.options import as_flag, read_options, read_rules
from ckptkeeper.cli.status import report_error
from ckptkeeper.config.files import read_environment
from ckptkeeper.config.settings import SETTINGS, Settings
from ckptkeeper.orbax import install

_DESCRIPTION = """\
Run a Python program, unedited, with ckptkeeper in Orbax's place. Settings
come before the program. Flags win over --config, and that wins over the
CKPTKEEPER_* variables. The exit status is the program's."""
_EXAMPLES = """\
examples:
  ckptkeeper run train.py --steps 1000
  ckptkeeper run --host-budget 4GiB --keep-every 5000 -m package.train base.yml"""

# The program names its own steps.
_FLAGS = [name for name in SETTINGS if name not in ("keep", "step_name")]


def main(argv: Sequence[str]) -> int:
    """Returns only if the program does. Its errors and its `SystemExit` pass through."""
    try:
        arguments = _parser().parse_args(argv)
        settings = _settings(arguments)
        program = _program(arguments)
    except ValueError as error:
        return report_error(error)
    _show_log()
    install(**settings)
    sys.argv = program
    try:
        if arguments.module is None:
            runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
        else:
            runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    except SystemExit as error:
        sys.last_value = error  # as Python does for other errors, so that exit handlers can tell how the program ended
        raise
    return 0


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [SETTINGS] (FILE | -m MODULE) [ARGS]"
    parser = _Parser("ckptkeeper run", usage=usage, description=_DESCRIPTION, epilog=_EXAMPLES)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    group = parser.add_argument_group("settings", "Each is the Keeper's setting of that name.")
    for name in _FLAGS:
        flag = f"--{name.replace('_', '-')}"
        if isinstance(getattr(Settings, name), bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction)
        else:
            group.add_argument(flag, metavar="VALUE")
    _rules(parser, "Each replaces only its own counterpart among the program's Orbax options.")
    return parser


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    environment, config = read_environment(), read_options(arguments)
    config.pop("directory", None)  # the program chooses it
    flags = {name: getattr(arguments, name) for name in _FLAGS if getattr(arguments, name) is not None}
    try:
        Settings.parse(flags)
    except ValueError as error:
        raise as_flag(error) from None
    keep = read_rules(arguments, {"keep": environment.get("keep", {}) | config.get("keep", {})})
    return config | flags | {"keep": keep}


def _program(arguments: argparse.Namespace) -> list[str]:
    """Returns the program's `sys.argv`, and gives it the import path that `python` would."""
    is_module = arguments.module is not None
    program = [*arguments.module, *arguments.script] if is_module else arguments.script
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ValueError("Name the program, as in `ckptkeeper run train.py` or `ckptkeeper run -m package.train`.")
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    if is_module and not importlib.util.find_spec(program[0].partition(".")[0] or "?"):
        raise ValueError(f"There is no module {program[0]!r} for {sys.executable}. Install ckptkeeper beside it.")
    if not is_module and not os.path.exists(program[0]):
        hint = "Leave out `python`." if os.path.basename(program[0]).startswith("python") else "Check the path."
        raise ValueError(f"There is no file {program[0]!r}. {hint}")
    return program


def _show_log() -> None:
    """Sends our log to standard error, and leaves the program's own logging as it is."""
    handler, log = logging.StreamHandler(), logging.getLogger("ckptkeeper")
    handler.setFormatter(logging.Formatter("ckptkeeper: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
