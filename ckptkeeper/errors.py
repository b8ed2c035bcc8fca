"""Everything that ckptkeeper raises about a checkpoint. A bad argument is a plain ValueError or TypeError."""

from signal import Signals


class CheckpointError(Exception):
    """Base of the errors below."""


class InsufficientMemory(CheckpointError):
    """The operation would not fit in memory even at its smallest working set."""


class InsufficientDisk(CheckpointError):
    """The storage is out of space, inodes or quota."""


class DamagedCheckpoint(CheckpointError):
    """A wrong checksum or length, a missing file or unreadable metadata, seen twice."""


class StorageError(CheckpointError):
    """The storage, or another host, kept failing. The checkpoint itself may be fine."""


class StateMismatch(CheckpointError):
    """A state cannot be stored, or a target does not match what was stored."""


class RunLocked(CheckpointError):
    """Another writer holds the run."""


class NoCheckpoint(CheckpointError):
    """There is no such run, step or item."""


class StepExists(CheckpointError):
    """The step is not later than the run's newest."""


class NewerFormat(CheckpointError):
    """A later version of ckptkeeper wrote this run."""


class Preempted(SystemExit):
    """The job was told to stop, and `step` is safely stored. Exits with 128 + the signal's number."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(128 + signal)
        self.signal = Signals(signal)
        self.step = step


def bulleted(heading: str, problems: list[str], advice: str = "") -> str:
    return "\n".join([heading, *(f"  - {problem}" for problem in problems), advice]).rstrip()
