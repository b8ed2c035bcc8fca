"""What a bucket's service must offer, and how its failures are retried and reported."""

import errno
import functools
import os
import random
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar

import tenacity

from ckptkeeper.errors import InsufficientDisk, StorageError
from ckptkeeper.units import KiB, MiB

T = TypeVar("T")

PATIENCE_SECONDS = 120.0
"""How long throttling or an outage is waited out."""
FIRST_CONTACT_SECONDS = 5.0
"""An endpoint that has never answered is more likely misspelt than down."""
FIRST_PAUSE_SECONDS = 0.2
SILENCE_SECONDS = 60
"""A connection that carries nothing for this long is given up."""
CONNECTIONS = 96
"""How many are kept open: enough for the most requests that are ever in flight."""
PART = 8 * MiB
"""A larger file is uploaded in parts, so that a failure costs one part."""

UNREACHABLE = 0
EXPIRED = 401
PASSING = {UNREACHABLE, 408, 409, 429, 499, 500, 502, 503, 504, *range(520, 525)}
"""Failures that are transient, and so are retried. 499 and those from 520 are gateways' own."""
_FEWEST_TRIES = 3
_BLOCK = 256 * KiB
_JITTER = random.SystemRandom()  # leaves the user's seeded generator alone


class Object(NamedTuple):
    name: str
    size: int
    modified: float
    version: str


class Page(NamedTuple):
    objects: list[Object]
    prefixes: list[str]
    next: str | None


class Failure(Exception):
    """A request that failed, with the HTTP status that best describes why."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class _Clients:
    """A client holds connections and credentials, and is slow to make. So it is shared, but not with a forked child."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: dict[Hashable, Any] = {}

    def get(self, settings: Hashable, connect: Callable[[], Any]) -> Any:
        with self._lock:
            if settings not in self._made:
                self._made[settings] = connect()
            return self._made[settings]

    def discard(self, client: Any) -> None:
        with self._lock:
            self._made = {settings: one for settings, one in self._made.items() if one is not client}


@functools.cache
def _clients_of(_process: int) -> _Clients:
    return _Clients()


class Service(ABC):
    """One bucket, through its vendor's client. Names are whole object names. Each method retries by itself.

    A version is whatever tells one content of an object from the next. As a condition, None means absent.
    """

    scheme: ClassVar[str]
    variables: ClassVar[tuple[str, ...]]
    """How the environment variables that configure the client begin."""
    access_remedy: ClassVar[str]
    rewrite_seconds: ClassVar[float] = 0
    """An object that is written again sooner than this may be throttled."""
    endpoint: str

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self._settings = self.scheme, frozenset(one for one in os.environ.items() if one[0].startswith(self.variables))
        self._has_answered = False

    @abstractmethod
    def connect(self) -> Any:
        """Finds credentials, and makes a client."""

    @abstractmethod
    def page(self, prefix: str, delimiter: str, token: str | None) -> Page: ...

    @abstractmethod
    def stat(self, name: str) -> Object: ...

    @abstractmethod
    def open(self, client: Any, name: str, byte_range: str | None) -> tuple[BinaryIO, str]:
        """Starts a download, with no retry. Returns the body and its version."""

    @abstractmethod
    def put(self, name: str, data: bytes | memoryview, version: str | None) -> str | None:
        """Sends `data` from where it lies, in one request, if the object is at `version`. Returns the new one."""

    @abstractmethod
    def put_in_parts(self, name: str, file: BinaryIO, size: int, version: str | None) -> bool:
        """Like `put`, from a file that is read once, a part at a time."""

    @abstractmethod
    def copy(self, source: Object, name: str) -> None:
        """Copies inside the service."""

    @abstractmethod
    def copy_if_unchanged(self, source: str, version: str, name: str) -> bool:
        """Copies a chunk inside the service, if it is at `version` and `name` is absent. It has little patience."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def kept_folders(self, prefix: str) -> list[str]:
        """The folder `prefix` and those below it, if the service keeps folders after their last object has gone."""

    @abstractmethod
    def delete_folder(self, prefix: str) -> None:
        """Removes one of `kept_folders`, if it is empty."""

    @abstractmethod
    def diagnose(self, error: Exception) -> Failure | None:
        """Translates an error from the vendor's client. Returns None for any other error."""

    @property
    def client(self) -> Any:
        return _clients_of(os.getpid()).get(self._settings, self.connect)

    def url(self, name: str) -> str:
        return f"{self.scheme}://{self.bucket}/{name}".removesuffix("/")

    def pages(self, prefix: str, delimiter: str = "") -> Iterator[Page]:
        page = self.page(prefix, delimiter, None)
        yield page
        while page.next:
            page = self.page(prefix, delimiter, page.next)
            yield page

    def version(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return self.stat(name).version
        return None

    def get(self, name: str, start: int = 0, limit: int | None = None) -> tuple[bytes, str]:
        """The bytes and their version. Past the end there are no bytes, and no version either."""

        def send(client: Any) -> tuple[bytes, str]:
            body, version = self.open(client, name, _byte_range(start, limit))
            return body.read()[:limit], version

        return self.request(name, send, {416: (b"", "")})

    def get_into(self, name: str, start: int, buffer: memoryview) -> int:
        """Fills `buffer` as the bytes arrive, and returns how many there were."""

        def send(client: Any) -> int:
            body, done = self.open(client, name, _byte_range(start, len(buffer)))[0], 0
            for block in iter(functools.partial(body.read, _BLOCK), b""):  # at its end, the connection is free again
                size = min(len(block), len(buffer) - done)
                buffer[done : done + size] = block[:size]
                done += size
            return done

        return self.request(name, send, {416: 0})

    def request(
        self, name: str, send: Callable[[Any], T], answers: dict[int, Any] | None = None, *, patient: bool = True
    ) -> T:
        """Gives `send` the client, and repeats it while its failure is transient.

        `answers` maps the statuses that are no failure to results.
        """
        callers_error = sys.exception()

        def attempt() -> T:
            client = None
            try:
                client = self.client
                result = send(client)
            except Exception as error:
                failure = error if isinstance(error, Failure) else self.diagnose(error)
                if failure is None:
                    raise
                _clear_frames(error, until=callers_error)
                self._has_answered |= failure.status != UNREACHABLE
                if answers and failure.status in answers:
                    return answers[failure.status]
                if failure.status == EXPIRED:  # a login may have rewritten the files since they were read
                    _clients_of(os.getpid()).discard(client)
                raise failure from (error.__cause__ if failure is error else error)
            finally:
                failure = None  # its traceback leads back here
            self._has_answered = True
            return result

        def may_pass(state: tenacity.RetryCallState) -> bool:
            error = state.outcome and state.outcome.exception()
            status = error.status if isinstance(error, Failure) else None
            return status in PASSING or (status == EXPIRED and state.attempt_number == 1)

        def is_hopeless(state: tenacity.RetryCallState) -> bool:
            seconds = state.seconds_since_start or 0
            if not self._has_answered:
                return seconds >= FIRST_CONTACT_SECONDS
            # On a slow link, a single try can use up the time.
            return state.attempt_number >= _FEWEST_TRIES and (seconds >= PATIENCE_SECONDS or not patient)

        retrying = tenacity.Retrying(retry=may_pass, stop=is_hopeless, wait=_pause, reraise=True)
        try:
            return retrying(attempt)
        except Failure as failure:
            _clear_frames(failure, until=callers_error)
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
            case 401:
                return StorageError(
                    f"The credentials are missing or have expired for {problem} Log in again. {self.access_remedy}"
                )
            case 403:
                return StorageError(f"Access was denied to {problem} {self.access_remedy}")
            case 507:
                return InsufficientDisk(f"{problem} Free some space, for example with `ckptkeeper prune`.")
            case status if status in PASSING:
                return StorageError(f"{problem} Retrying did not help. Check the endpoint and the network.")
        return StorageError(f"{problem} Check the bucket's name and settings.")


def _clear_frames(error: BaseException | None, until: BaseException | None) -> None:
    """The clients' frames and errors form cycles, which would keep the caller's buffer until a garbage collection."""
    frames = set()
    while error and error is not until:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frames |= {frame, frame.f_back or frame}  # boto3 keeps an error in the caller of the frame that caught it
        error = error.__context__
    for frame in frames:
        with suppress(RuntimeError):  # it is still running
            frame.clear()


def _byte_range(start: int, limit: int | None) -> str | None:
    """The value of a `Range` header. None is the whole object."""
    if limit is None:
        return f"bytes={start}-" if start else None
    return f"bytes={start}-{start + max(limit, 1) - 1}"


def _pause(state: tenacity.RetryCallState) -> float:
    """Jittered, so that hosts that were throttled together do not come back together."""
    return min(FIRST_PAUSE_SECONDS * 2 ** min(state.attempt_number, 20), 16) * _JITTER.uniform(0.25, 1)
