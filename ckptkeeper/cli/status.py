"""Exit statuses, and the one that each error leads to."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import TypeVar

from ckptkeeper.cli.output import complain
from ckptkeeper.errors import CheckpointError, DamagedCheckpoint, NoCheckpoint

T = TypeVar("T")
R = TypeVar("R")

EXPECTED_ERRORS = (CheckpointError, ValueError, OSError)


class Status(IntEnum):
    """A command that works on several runs ends with the highest."""

    OK = 0
    NO = 1
    """Damage was found, a state does not fit, or a prune was not carried out."""
    USAGE = 2
    FAILED = 3


def for_each(runs: Iterable[T], work: Callable[[T], R]) -> tuple[list[R], Status]:
    """A run that fails is reported, and does not stop the others."""
    results, status = [], Status.OK
    for run in runs:
        try:
            results.append(work(run))
        except (CheckpointError, ValueError) as error:
            status = max(status, report_error(error))
    return results, status


def report_error(error: Exception) -> Status:
    if isinstance(error, OSError):
        complain(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        return Status.FAILED
    complain(str(error))
    if isinstance(error, DamagedCheckpoint):
        return Status.NO
    return Status.USAGE if isinstance(error, ValueError | NoCheckpoint) else Status.FAILED
