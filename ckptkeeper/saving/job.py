"""The owner of a save's background thread: it starts the work, cancels it, and waits for its end."""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import jax

from ckptkeeper.threads import try_start, waiting_in

T = TypeVar("T")

_POLL_SECONDS = 0.05


class Job:
    """All of a save runs in the background, and the caller only waits until its arrays are no longer needed.

    A signal handler can raise at any line of the caller's thread. That thread therefore holds no lock and no part of
    the save, and the background never waits for it without a way out.
    """

    def __init__(self, waiting_threads: set[int] | None = None, is_preempted: Callable[[], bool] = bool) -> None:
        """`waiting_threads` holds the ids of the threads that are waiting for the save's result."""
        self._caller, self._waiting_threads = (
            threading.current_thread(),
            set() if waiting_threads is None else waiting_threads,
        )
        self._worker: threading.Thread | None = None
        self._claim, self._ended = threading.Lock(), threading.Event()
        self._for_caller: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.error: BaseException | None = None
        """What cancelled the job."""
        self.caller_has_error = False
        """Whether the caller is raising `error` itself, so that no later call should."""
        self.began = time.monotonic()
        """When the job began, moved on by any wait for queued train steps."""
        self.released_at: float | None = None
        self.holds_up_next_save = False
        self.progress: Callable[[int], object] | None = None
        """Is told how many bytes of the state each written file holds."""
        self.is_preempted = is_preempted

    def run(self, work: Callable[[], None]) -> bool:
        """Starts `work`, and returns True once it has released the caller, or False if it ended without that."""
        pending = [work]
        try:
            if not try_start(lambda: self._work(pending)):
                self._work(pending)  # a save that blocks is better than none
            while self._serve_next():
                pass
        except BaseException as error:
            self.caller_has_error = True
            self.cancel(error)
            self._work(pending)  # the thread may never have started, and other hosts expect to hear
            self.join()
            raise
        return self.released_at is not None

    def cancel(self, error: BaseException) -> None:
        """Makes every stage stop at its next chunk. The first error is the one that counts."""
        self.error = self.error or error

    def check(self) -> None:
        if self.error:
            raise self.error

    def join(self) -> None:
        if self._worker is not threading.current_thread():  # `on_save` may call the Keeper
            with waiting_in(self._waiting_threads):
                self._ended.wait()

    def release_caller(self) -> None:
        if not self.error:
            self.released_at = time.monotonic()
            self._for_caller.put(None)

    @property
    def is_urgent(self) -> bool:
        """Whether every moment that it takes is lost to training, or to a preemption's grace."""
        return self.holds_up_next_save or self.is_preempted()

    @property
    def caller_is_waiting(self) -> bool:
        """If it is, it cannot be stuck in the device's allocator."""
        return self._caller.ident in self._waiting_threads

    def wait_for_steps(self, arrays: list[Any]) -> None:
        """Waits for the train steps that compute `arrays`. That time is theirs, and not the save's."""
        began = time.monotonic()
        jax.block_until_ready(arrays)
        self.began += time.monotonic() - began

    def ask_caller(self, action: Callable[[], T]) -> Callable[[], T]:
        """Has the caller run `action` while it waits to be released. Returns a function that waits for the result."""
        answer: SimpleQueue[T] = SimpleQueue()
        self._for_caller.put(lambda: answer.put(action()))

        def result() -> T:
            while threading.current_thread() is self._caller and answer.empty():  # the job got no thread of its own
                self._serve_next()
            while True:
                try:
                    return answer.get(timeout=_POLL_SECONDS)
                except Empty:
                    self.check()
                    if not self._caller.is_alive() and answer.empty():
                        raise RuntimeError("The thread that called save has ended.") from None

        return result

    def _serve_next(self) -> bool:
        """Runs the next request on the caller's thread. Returns False if it was the release."""
        request = self._for_caller.get()
        if request:
            request()
        return request is not None

    def _work(self, pending: list[Callable[[], None]]) -> None:
        """Runs the work, unless another thread has claimed it."""
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._worker = threading.current_thread()
            pending.pop()()  # so that nothing the work refers to outlives `join`
        finally:
            self._worker = None
            self._ended.set()
            self._for_caller.put(None)
