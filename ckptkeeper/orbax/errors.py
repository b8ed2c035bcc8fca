"""Errors that are both ours and the ones that Orbax raises, so that either `except` clause works."""

from collections.abc import Iterator
from contextlib import contextmanager

from orbax.checkpoint.checkpoint_manager import StepAlreadyExistsError

from ckptkeeper import errors
from ckptkeeper.restoring.request import ADVICE

_ADVICE = (
    "To allow missing or extra leaves, use PyTreeRestore with partial_restore=True, or transforms={}. "
    "In the v1 API, set pytree.loading.partial_load in the Context."
)


class NoCheckpoint(errors.NoCheckpoint, FileNotFoundError):
    pass


class StateMismatch(errors.StateMismatch, ValueError):
    pass


class StepExists(errors.StepExists, StepAlreadyExistsError):
    pass


class CannotHonour(ValueError):
    """An option that only stock Orbax has."""

    def __init__(self, message: str, *, affects_retention: bool = False) -> None:
        super().__init__(message)
        self.affects_retention = affects_retention


_COMBINED: dict[type, type[Exception]] = {
    errors.NoCheckpoint: NoCheckpoint,
    errors.StateMismatch: StateMismatch,
    errors.StepExists: StepExists,
}


@contextmanager
def like_orbax() -> Iterator[None]:
    """Raises our errors as the combined classes, with advice that names Orbax's options."""
    try:
        yield
    except errors.CheckpointError as error:
        kind = _COMBINED.get(type(error))
        if kind:
            raise kind(str(error).replace(ADVICE, _ADVICE)).with_traceback(error.__traceback__) from None
        raise
