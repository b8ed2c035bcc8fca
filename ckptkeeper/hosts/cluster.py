"""Agreement between the processes of a `jax.distributed` job.

It goes through the coordination service, never a device collective, so it is safe on any thread.
"""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import msgspec

from ckptkeeper import errors
from ckptkeeper.threads import try_start

_SLICE_MS = 200  # waits are cut into slices, so that they notice a stop and let signal handlers run
_namespaces = itertools.count()


class Cluster:
    """One process on its own."""

    process, processes = 0, 1

    @property
    def is_primary(self) -> bool:
        return self.process == 0

    def agree(self, topic: str, mine: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None) -> Any:
        """Every process runs `mine`; the primary runs `decide` on all the results; every process gets its answer.

        An error anywhere is raised everywhere. All processes must raise a topic equally often. Values cross
        between them as MessagePack, so structs arrive as dicts and tuples as lists.
        """
        return decide([mine()])

    def on_primary(self, topic: str, action: Callable[[], Any]) -> Any:
        return self.agree(topic, lambda: None, lambda _: action())

    def rendezvous(self) -> "Rendezvous":
        return Rendezvous()


class Rendezvous:
    """Turns a wish that one process has at any moment into an answer that all get from the same call to `poll`."""

    def __init__(self) -> None:
        self._wishes: deque[int] = deque(maxlen=64)

    def wish(self, code: int) -> None:
        """Safe in a signal handler. Of several wishes, the highest is answered."""
        self._wishes.append(code)

    def poll(self) -> int | None:
        return self._take() if self._wishes else None

    def close(self) -> None:
        pass

    def _take(self) -> int:
        return max((self._wishes.popleft() for _ in range(len(self._wishes))), default=-1)


def join_cluster(timeout: float) -> Cluster:
    return _Distributed(timeout) if jax.process_count() > 1 else Cluster()


class _Distributed(Cluster):
    def __init__(self, timeout: float) -> None:
        from orbax.checkpoint import multihost

        self.process, self.processes = jax.process_index(), jax.process_count()
        self.client = multihost.get_jax_distributed_client()
        self.prefix = f"ckptkeeper/{next(_namespaces)}"
        self.stopped = threading.Event()
        self._timeout = timeout
        self._rounds: Counter[str] = Counter()
        self._broken: str | None = None

    def agree(self, topic: str, mine: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None) -> Any:
        if self._broken:
            raise errors.StorageError(self._broken)
        self._rounds[topic] += 1
        key = f"{self.prefix}/{topic}/{self._rounds[topic]}"
        own, message = self._attempt(mine)
        if self.is_primary:
            failure, answer = self._attempt(lambda: self._gather(topic, key, message))
            if not failure:
                failures = [one for one in answer[1] if one[0]]
                # Damage causes a fallback, so it must never mask an error of another kind.
                failures.sort(key=lambda one: one[0] == "DamagedCheckpoint")
                values = [value for _, value in answer[1]]
                failure, answer = (None, failures[0]) if failures else self._attempt(lambda: decide(values))
            own = failure or own
            self._send(f"{key}/answer", answer)
        else:
            self._send(f"{key}/{self.process}", message)
            answer = self._receive(f"{key}/answer", time.monotonic() + 1.25 * self._timeout + 1)
            if answer is None:
                raise self._silence(topic, [0])
        kind, value = answer
        if not kind:
            return value
        if own and _kind(own) == kind:
            raise own
        raise getattr(errors, kind)(value) from own

    def rendezvous(self) -> Rendezvous:
        return _DistributedRendezvous(self)

    def _attempt(self, action: Callable[[], Any]) -> tuple[BaseException | None, Any]:
        try:
            return None, (None, action())
        except BaseException as error:
            text = error if isinstance(error, errors.CheckpointError) else repr(error)
            return error, (_kind(error), f"On process {self.process}: {text}")

    def _gather(self, topic: str, key: str, message: Any) -> list[Any]:
        deadline = time.monotonic() + self._timeout
        messages = [message, *(self._receive(f"{key}/{process}", deadline) for process in range(1, self.processes))]
        if silent := [process for process, one in enumerate(messages) if one is None]:
            raise self._silence(topic, silent)
        self.client.key_value_delete(f"{self.prefix}/{topic}/{self._rounds[topic] - 1}")  # all have read it by now
        return messages

    def _silence(self, topic: str, silent: list[int]) -> errors.StorageError:
        self._broken = (
            f"Process {', '.join(map(str, silent))} of {self.processes} did not answer within {self._timeout:.0f} s "
            f"(at '{topic}'): it has died or hung, or did not make the same call. Nothing partial was committed. "
            "Restart the job, or if that host is only slow, raise host_timeout."
        )
        return errors.StorageError(self._broken)

    def _send(self, key: str, message: Any) -> None:
        try:
            self.client.key_value_set_bytes(key, msgspec.msgpack.encode(message))
        except RuntimeError as error:
            raise _unreachable(error) from None

    def _receive(self, key: str, deadline: float) -> Any:
        while True:
            left = deadline - time.monotonic()
            if (data := self.peek(key, _SLICE_MS if left > 0 else 20)) is not None:
                return msgspec.msgpack.decode(data)
            if left <= 0 or (self.stopped.is_set() and "/wish/" in key):
                return None

    def peek(self, key: str, milliseconds: int) -> bytes | None:
        try:
            return self.client.blocking_key_value_get_bytes(key, milliseconds)
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise _unreachable(error) from None


class _DistributedRendezvous(Rendezvous):
    """A thread on each process stops its caller's count, and all settle on one more than the highest count.

    The training threads never wait for one another here: one of them may be inside a collective.
    """

    def __init__(self, cluster: _Distributed) -> None:
        super().__init__()
        self._cluster = cluster
        self._lock = threading.Lock()
        self._calls = 0
        self._answers: dict[int, int] = {}
        self._failure: Exception | None = None
        self._thread = try_start(self._watch, daemon=True)

    def poll(self) -> int | None:
        with self._lock:
            if self._failure:
                raise self._failure
            self._calls += 1
            return self._answers.pop(self._calls, None)

    def close(self) -> None:
        self._cluster.stopped.set()
        if self._thread:
            self._thread.join()

    def _watch(self) -> None:
        cluster = self._cluster
        try:
            for turn in itertools.count():
                bell = f"{cluster.prefix}/bell/{turn}"
                while not self._wishes and not self._has_rung(bell):
                    if cluster.stopped.wait(_SLICE_MS / 1000):
                        return
                cluster.client.key_value_set_bytes(f"{bell}/rung", b"1", allow_overwrite=True)
                with self._lock:
                    calls, code = cluster.agree("wish", lambda: (self._calls, self._take()), _highest)
                    self._answers[calls + 1] = max(code, self._answers.get(calls + 1, code))
                if cluster.is_primary:
                    cluster.client.key_value_delete(bell)
        except Exception as error:
            self._failure = error

    def _has_rung(self, bell: str) -> bool:
        with suppress(RuntimeError):  # if the service has gone, the next save says so
            return bool(self._cluster.client.key_value_dir_get_bytes(bell))
        return False


def _highest(values: list[tuple[int, int]]) -> list[int]:
    return [max(column) for column in zip(*values, strict=True)]


def _kind(error: BaseException) -> str:
    return type(error).__name__ if type(error).__module__ == errors.__name__ else "StorageError"


def _unreachable(error: Exception) -> errors.StorageError:
    return errors.StorageError(
        f"The job's coordinator cannot be reached, so process 0 has probably died: {str(error).splitlines()[0]} "
        "Nothing partial was committed. Restart the job."
    )
