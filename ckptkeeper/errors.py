"""Everything that ckptkeeper raises about a checkpoint. A bad argument is a plain ValueError or TypeError."""

from signal import Signals


class CheckpointError(Exception):
    """The base class of every error that ckptkeeper raises about a checkpoint.

    Example::

        try:
            keeper.wait()
        except ck.CheckpointError as error:
            alert(f"The last save failed: {error}")
    """


class InsufficientMemory(CheckpointError):
    """A save or a restore would not fit in memory, even with its smallest buffers.

    It is raised before the work begins. The message names the limit, and what is needed and free.
    """


class InsufficientDisk(CheckpointError):
    """The storage is out of space, inodes or quota, or a save would exhaust it.

    The step is not committed. Free some room, or keep fewer steps, and save again.
    """


class DamagedCheckpoint(CheckpointError):
    """A step has a wrong checksum or length, a missing file or unreadable metadata, and a second read confirmed it.

    `resume` raises this only if no step is intact. `ckptkeeper verify` names each bad file.
    """


class StorageError(CheckpointError):
    """The storage kept failing through several retries, or another host did not answer.

    The checkpoint itself may be fine, so `resume` does not fall back to an older step.
    """


class StateMismatch(CheckpointError):
    """A state cannot be stored, or a target does not match what was stored.

    The message lists each leaf at fault by its path.
    """


class RunLocked(CheckpointError):
    """Another writer has the run, or this Keeper is closed.

    To read a run while a job trains in it, use `ckptkeeper.load`.
    """


class NoCheckpoint(CheckpointError):
    """There is no such run, step or item. The step may have been pruned: `ckptkeeper inspect` lists what is there."""


class StepExists(CheckpointError):
    """The step to be saved is not later than the run's newest, or something else is at its path.

    Call `resume` to continue the run, or `rewind` to set its later steps aside. `ckptkeeper.save` has `overwrite`.
    """


class NewerFormat(CheckpointError):
    """A later version of ckptkeeper wrote this run, in a format that this one cannot read. Upgrade to open it."""


class Preempted(SystemExit):
    """Raised by `Keeper.maybe_save` once the job has been told to stop and its last save is durable.

    It is a `SystemExit`, so if nothing catches it, the program exits without a traceback.

    >>> preempted = Preempted(15, step=1200)
    >>> preempted.signal.name, preempted.step, preempted.code
    ('SIGTERM', 1200, 143)

    Attributes:
        signal: The signal that came.
        step: The step that a restarted job will resume from.
        code: The exit status, which is 128 plus the signal's number.
    """

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(128 + signal)
        self.signal = Signals(signal)
        self.step = step


def bulleted(heading: str, problems: list[str], advice: str = "") -> str:
    """Formats an error's message as a heading, a list and a closing line."""
    return "\n".join([heading, *(f"  - {problem}" for problem in problems), advice]).rstrip()
