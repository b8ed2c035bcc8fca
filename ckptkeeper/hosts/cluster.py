"""Agreement between the processes of a `jax.distributed` job.

It goes through JAX's coordination service, never through a device collective, so it is safe on any thread.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import msgspec

from ckptkeeper import errors
from ckptkeeper.hosts.requests import DistributedRequests, SaveRequests

_WAIT_MS = 200  # a long wait is made of short ones, so that it can be cancelled and lets signal handlers run
_namespaces = itertools.count()


def _no_answer(results: list[Any]) -> None:
    return None


class Cluster:
    """The processes of a job. This base class is a job with one process, for which agreeing is a plain call."""

    process, processes = 0, 1

    @property
    def is_primary(self) -> bool:
        return self.process == 0

    def agree(self, topic: str, mine: Callable[[], Any], decide: Callable[[list[Any]], Any] = _no_answer) -> Any:
        """Runs `mine` on every process, then `decide` on the primary with all the results, and returns its answer.

        An error on any process is raised on all. All processes must use each topic equally often. Values travel as
        MessagePack, so structs arrive as dicts and tuples as lists.
        """
        return decide([mine()])

    def on_primary(self, topic: str, action: Callable[[], Any]) -> Any:
        """Runs `action` on the primary, and gives every process its result or its error."""
        return self.agree(topic, lambda: None, lambda _: action())

    def save_requests(self) -> SaveRequests:
        return SaveRequests()


def join_cluster(timeout: float) -> Cluster:
    """This job's cluster. All processes must call this in the same order, since each call takes a new namespace."""
    return DistributedCluster(timeout) if jax.process_count() > 1 else Cluster()


class _Outcome(NamedTuple):
    """What a function returned or raised, in a form that can be sent."""

    error_class: str | None
    value: Any
    """The result, or the error's message."""


class DistributedCluster(Cluster):
    """Each process sends its outcome to the primary through the key-value store, and reads the answer from it."""

    def __init__(self, timeout: float) -> None:
        from orbax.checkpoint import multihost

        self.process, self.processes = jax.process_index(), jax.process_count()
        self.client = multihost.get_jax_distributed_client()
        self.prefix = f"ckptkeeper/{next(_namespaces)}"
        self._timeout = timeout
        self._rounds: Counter[str] = Counter()
        self._timeout_message: str | None = None
        """Set after a timeout. The processes' rounds are then out of step for good."""

    def agree(
        self,
        topic: str,
        mine: Callable[[], Any],
        decide: Callable[[list[Any]], Any] = _no_answer,
        cancel: threading.Event | None = None,
    ) -> Any:
        """As in `Cluster`. Setting `cancel` ends the wait as a timeout would."""
        if self._timeout_message:
            raise errors.StorageError(self._timeout_message)
        self._rounds[topic] += 1
        key = f"{self.prefix}/{topic}/{self._rounds[topic]}"
        outcome, local_error = self._attempt(mine)
        if self.is_primary:
            answer, error = self._answer(lambda: self._gather(topic, key, outcome, cancel), decide)
            local_error = error or local_error
            self._send(f"{key}/answer", answer)
        else:
            self._send(f"{key}/{self.process}", outcome)
            # Waits longer than the primary does, so as to hear from it which process is missing.
            received = self._receive(f"{key}/answer", time.monotonic() + 1.25 * self._timeout + 1, cancel)
            if received is None:
                raise self._timed_out(topic, [0])
            answer = received
        if not answer.error_class:
            return answer.value
        if local_error and _error_class(local_error) == answer.error_class:
            raise local_error
        raise getattr(errors, answer.error_class)(answer.value) from local_error

    def save_requests(self) -> SaveRequests:
        return DistributedRequests(self)

    def _attempt(self, action: Callable[[], Any]) -> tuple[_Outcome, BaseException | None]:
        try:
            return _Outcome(None, action()), None
        except BaseException as error:
            text = error if isinstance(error, errors.CheckpointError) else repr(error)
            return _Outcome(_error_class(error), f"On process {self.process}: {text}"), error

    def _answer(
        self, gather: Callable[[], list[_Outcome]], decide: Callable[[list[Any]], Any]
    ) -> tuple[_Outcome, BaseException | None]:
        gathered, error = self._attempt(gather)
        if error:
            return gathered, error
        failures = [outcome for outcome in gathered.value if outcome.error_class]
        if failures:
            # Damage causes a fallback to an older step, so it must never hide an error of another kind.
            return min(failures, key=lambda outcome: outcome.error_class == "DamagedCheckpoint"), None
        return self._attempt(lambda: decide([outcome.value for outcome in gathered.value]))

    def _gather(self, topic: str, key: str, own: _Outcome, cancel: threading.Event | None) -> list[Any]:
        deadline = time.monotonic() + self._timeout
        others = [self._receive(f"{key}/{process}", deadline, cancel) for process in range(1, self.processes)]
        missing = [process for process, outcome in enumerate(others, 1) if outcome is None]
        if missing:
            raise self._timed_out(topic, missing)
        self.client.key_value_delete(f"{self.prefix}/{topic}/{self._rounds[topic] - 1}")  # all have read it by now
        return [own, *others]

    def _timed_out(self, topic: str, missing: list[int]) -> errors.StorageError:
        self._timeout_message = (
            f"Process {', '.join(map(str, missing))} of {self.processes} did not answer within {self._timeout:.0f} s "
            f"(at '{topic}'): it has died or hung, or did not make the same call. Nothing partial was committed. "
            "Restart the job, or if that host is only slow, raise host_timeout."
        )
        return errors.StorageError(self._timeout_message)

    def _send(self, key: str, outcome: _Outcome) -> None:
        try:
            self.client.key_value_set_bytes(key, msgspec.msgpack.encode(outcome))
        except RuntimeError as error:
            raise _unreachable(error) from None

    def _receive(self, key: str, deadline: float, cancel: threading.Event | None) -> _Outcome | None:
        """None if nothing comes in time."""
        while True:
            is_late = time.monotonic() >= deadline
            try:
                data = self.client.blocking_key_value_get_bytes(key, 20 if is_late else _WAIT_MS)
                return _Outcome(*msgspec.msgpack.decode(data))
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise _unreachable(error) from None
            if is_late or (cancel and cancel.is_set()):
                return None


def _error_class(error: BaseException) -> str:
    """The name of the class in `errors` that the other processes raise for this error."""
    ours = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__ and kind is not errors.Preempted)
    return next(ours, errors.StorageError).__name__


def _unreachable(error: Exception) -> errors.StorageError:
    return errors.StorageError(
        f"The job's coordinator cannot be reached, so process 0 has probably died: {str(error).splitlines()[0]} "
        "Nothing partial was committed. Restart the job."
    )
