"""What the v1 API's asynchronous calls return."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from orbax.checkpoint import v1

from ckptkeeper.threads import try_start


class Response(v1.AsyncResponse):
    def __init__(self, wait: Callable[[float | None], Any]) -> None:
        self._wait = wait

    def result(self, timeout: float | None = None) -> Any:
        """Waits until the work is durable. Raises what made it fail, or `TimeoutError`."""
        return self._wait(timeout)

    def on_complete(self, callback: Callable[[Any], None]) -> None:
        """Calls `callback` with the result, on another thread. If the work fails, it is not called."""

        def notify() -> None:
            results = []
            with suppress(Exception):  # `result` raises it again
                results.append(self._wait(None))
            if results:
                callback(results[0])

        if not try_start(notify):
            notify()
