"""Decorators for a filesystem store's methods, which retry an OSError or turn it into the protocol's errors."""

import errno
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tenacity

from ckptkeeper.errors import InsufficientDisk, StorageError
from ckptkeeper.storage.base import FileOperations
from ckptkeeper.units import format_size

F = TypeVar("F", bound=Callable[..., Any])

_FIRST_PAUSE_SECONDS = 0.1
_PASSING = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNRESET, errno.ENOMEM}
"""Failures that are transient, and so are retried."""


def translated(method: F) -> F:
    """Turns an OSError into the protocol's errors."""

    @functools.wraps(method)
    def call(store: FileOperations, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(store, *args, **kwargs)
        except (FileNotFoundError, FileExistsError):
            raise
        except OSError as error:
            path = error.filename or store.path(args[0] if args and isinstance(args[0], str) else "")
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InsufficientDisk(
                    f"{path}: {error.strerror} ({format_size(store.space().bytes or 0)} free on the filesystem). "
                    "Free some space, for example with `ckptkeeper prune`, or use another folder."
                ) from error
            raise StorageError(f"{path}: {error.strerror or error}. Check the filesystem and permissions.") from error

    return cast(F, call)


def retried(method: F) -> F:
    """Like `translated`, and also retries transient errors. Only for operations that are safe to repeat."""
    retrying = tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "errno", None) in _PASSING),
        stop=tenacity.stop_after_attempt(5),
        wait=lambda state: _FIRST_PAUSE_SECONDS * 2 ** (state.attempt_number - 1),
        reraise=True,
    )(method)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:  # tenacity costs more than reading a small file, so it only sees calls that have failed
            return method(*args, **kwargs)
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        return retrying(*args, **kwargs)

    return cast(F, translated(call))
