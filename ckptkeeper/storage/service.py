"""What a bucket's service must offer, and how its failures are retried and reported."""

import errno
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar

import tenacity

from ckptkeeper.errors import InsufficientDisk, StorageError

T = TypeVar("T")

PATIENCE_SECONDS = 120.0
"""How long throttling or an outage is waited out."""
FIRST_CONTACT_SECONDS = 5.0
"""An endpoint that has never answered is more likely misspelt than down."""
FIRST_PAUSE_SECONDS = 0.2
SILENCE_SECONDS = 60
"""A connection that carries nothing for this long is given up."""

UNREACHABLE = 0
_PASSING = {UNREACHABLE, 408, 409, 429, 500, 502, 503, 504}
"""Failures that are transient, and so are retried."""
_JITTER = random.SystemRandom()  # leaves the user's seeded generator alone


class Object(NamedTuple):
    name: str
    size: int
    modified: float


class Page(NamedTuple):
    objects: list[Object]
    prefixes: list[str]
    next: str | None


class Failure(Exception):
    """A request that failed, with the HTTP status that best describes why."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Service(ABC):
    """One bucket, through its vendor's client. Names are whole object names. Each method retries by itself.

    A version is whatever tells one content of an object from the next. As a condition, None means absent.
    """

    scheme: ClassVar[str]
    access_remedy: ClassVar[str]
    endpoint: str
    keeps_empty_folders = False
    """Whether a folder may stay listed after its last object has gone, as on SeaweedFS."""

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self._has_answered = False

    @abstractmethod
    def kvstore(self) -> dict[str, Any]:
        """The tensorstore spec of the same bucket."""

    def suits_tensorstore(self, name: str) -> bool:
        return True

    @abstractmethod
    def page(self, prefix: str, delimiter: str, token: str | None) -> Page: ...

    @abstractmethod
    def stat(self, name: str) -> Object: ...

    @abstractmethod
    def get(self, name: str, start: int = 0, limit: int | None = None) -> tuple[bytes, str]:
        """The bytes and their version. Past the end there are no bytes, and no version either."""

    @abstractmethod
    def put(self, name: str, file: BinaryIO, size: int, version: str | None) -> bool:
        """Stores `file`, a few MiB at a time, if the object is at `version`."""

    @abstractmethod
    def copy(self, source: Object, name: str) -> None:
        """Copies inside the service."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def diagnose(self, error: Exception) -> Failure | None:
        """Translates an error from the vendor's client. Returns None for any other error."""

    def url(self, name: str) -> str:
        return f"{self.scheme}://{self.bucket}/{name}".removesuffix("/")

    def request(self, name: str, send: Callable[[], T], answers: dict[int, Any] | None = None) -> T:
        """Repeats `send` while its failure is transient. `answers` maps the statuses that are no failure to results."""

        def attempt() -> T:
            try:
                result = send()
            except Exception as error:
                failure = error if isinstance(error, Failure) else self.diagnose(error)
                if failure is None:
                    raise
                self._has_answered |= failure.status != UNREACHABLE
                if answers and failure.status in answers:
                    return answers[failure.status]
                raise failure from (error.__cause__ if failure is error else error)
            self._has_answered = True
            return result

        def is_hopeless(state: tenacity.RetryCallState) -> bool:
            patience = PATIENCE_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS
            return (state.seconds_since_start or 0) >= patience

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, Failure) and error.status in _PASSING),
            stop=is_hopeless,
            wait=_pause,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except Failure as failure:
            raise self.error_for(name, failure) from failure.__cause__

    def missing_bucket(self) -> Failure:
        return Failure(410, f"the bucket {self.bucket!r} does not exist")

    def error_for(self, name: str, failure: Failure) -> Exception:
        problem = f"{self.url(name)}: {str(failure).rstrip('. ')} (at {self.endpoint})."
        match failure.status:
            case 404:
                return FileNotFoundError(errno.ENOENT, "No such file", self.url(name))
            case 410:
                return StorageError(f"{problem} Check the name, or create the bucket.")
            case 401 | 403:
                return StorageError(f"Access was denied to {problem} {self.access_remedy}")
            case 507:
                return InsufficientDisk(f"{problem} Free some space, for example with `ckptkeeper prune`.")
            case status if status in _PASSING:
                return StorageError(f"{problem} Retrying did not help. Check the endpoint and the network.")
        return StorageError(f"{problem} Check the bucket's name and settings.")


def byte_range(start: int, limit: int | None) -> tuple[int, int | None] | None:
    """The first and the last byte to ask for. None is the whole object."""
    if limit is None:
        return (start, None) if start else None
    return start, start + max(limit, 1) - 1


def _pause(state: tenacity.RetryCallState) -> float:
    """Jittered, so that hosts that were throttled together do not come back together."""
    return min(FIRST_PAUSE_SECONDS * 2 ** min(state.attempt_number, 20), 16) * _JITTER.uniform(0.25, 1)
