"""Errors that are both ours and the ones that Orbax raises, so that either `except` clause works."""

from collections.abc import Iterator
from contextlib import contextmanager

from orbax.checkpoint.checkpoint_manager import StepAlreadyExistsError

from ckptkeeper import errors
from ckptkeeper.restoring.request import ADVICE

_ADVICE = "To allow missing or extra leaves, use PyTreeRestore with partial_restore=True, or transforms={}."


class NoCheckpoint(errors.NoCheckpoint, FileNotFoundError):
    pass


class StateMismatch(errors.StateMismatch, ValueError):
    pass


class StepExists(errors.StepExists, StepAlreadyExistsError):
    pass


_BOTH: dict[type, type[Exception]] = {kind.__mro__[1]: kind for kind in (NoCheckpoint, StateMismatch, StepExists)}


@contextmanager
def like_orbax() -> Iterator[None]:
    try:
        yield
    except errors.CheckpointError as error:
        if kind := _BOTH.get(type(error)):
            raise kind(str(error).replace(ADVICE, _ADVICE)).with_traceback(error.__traceback__) from None
        raise
