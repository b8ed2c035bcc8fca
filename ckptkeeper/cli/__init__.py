"""The command line. Only `run` leads to JAX, and each command imports only what it needs."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from ckptkeeper.cli.arguments import parse_arguments
from ckptkeeper.cli.output import complain
from ckptkeeper.cli.status import EXPECTED_ERRORS, report_error


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if list(argv[:2]) == ["help", "run"]:
        argv = ["run", "--help"]
    if argv and argv[0] == "run":  # the program's own errors, signals and logging must be left alone
        return int(import_module(f"{__name__}.run").main(argv[1:]))
    log, handler = logging.getLogger("ckptkeeper"), _Complaints(logging.WARNING)
    log.addHandler(handler)
    try:
        arguments = parse_arguments(argv)
        status = import_module(f"{__name__}.{arguments.module}").main(arguments)
        sys.stdout.flush()
        return int(status)
    except BrokenPipeError:  # `| head` has seen enough. Python flushes once more at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        complain("Interrupted.")
        return 128 + signal.SIGINT
    except EXPECTED_ERRORS as error:
        return int(report_error(error))
    finally:
        log.removeHandler(handler)


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())
