"""Writes, chunk reads and deletions in a bucket. They go through tensorstore, which holds no GIL while they run.

The vendor's client does everything else, because tensorstore's Python interface cannot: it lists with no delimiter,
sizes or times, and on GCS it reports a listing that was denied as an empty one.
"""

import functools
import io
import os
import re
from collections.abc import Callable
from typing import Any

import tensorstore as ts

from ckptkeeper.storage.heap import Heap
from ckptkeeper.storage.service import SILENCE_SECONDS, UNREACHABLE, Failure, Service

_SLOWEST_BYTES_PER_SECOND = 50_000
_STATUS_OF_CODE = {"UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403, "INVALID_ARGUMENT": 400, "NOT_FOUND": 410}
_HTTP_STATUS = re.compile(r"http_response_code='([0-9]{3})'")
_FIRST_PROCESS = os.getpid()
_HEAP = Heap()


class Bulk:
    """Falls back on the vendor's client in a forked child, and for names that tensorstore cannot address."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def spec(self, retries: int) -> dict[str, Any]:
        """The bucket's tensorstore spec. Its own default would be to retry silently for a quarter of an hour."""
        spec = self._service.kvstore()
        return spec | {f"{spec['driver']}_request_retries": {"max_retries": retries, "initial_delay": "0.05s"}}

    def create(self, name: str, data: bytes | memoryview) -> bool:
        """Writes a new object. Returns False if one has that name already."""
        if not self._suits(name):
            return self._service.put(name, io.BytesIO(data), len(data), None)

        def start() -> Any:
            return self._kvstore.write(name, bytes(data), if_equal=_absent())

        with _HEAP.trimmed_after(len(data)):
            return bool(self._request(name, len(data), lambda: _HEAP.run_copy(len(data), start)).generation)

    def read_into(self, name: str, buffer: memoryview) -> int:
        if not self._suits(name):
            return _fill(buffer, self._service.get(name, 0, len(buffer))[0])
        with _HEAP.trimmed_after(len(buffer)):
            return self._read_into(name, buffer)

    def delete(self, name: str) -> None:
        if self._suits(name):
            self._request(name, 0, lambda: self._kvstore.write(name, None))
        else:
            self._service.delete(name)

    def _read_into(self, name: str, buffer: memoryview) -> int:
        found = self._request(name, len(buffer), lambda: self._kvstore.read(name))
        if found.state != "value":
            raise self._service.error_for(name, Failure(404, "missing"))
        return _HEAP.run_copy(len(buffer), lambda: _fill(buffer, found.value))

    def _suits(self, name: str) -> bool:
        """In a forked child, tensorstore would hang or abort."""
        return os.getpid() == _FIRST_PROCESS and self._service.suits_tensorstore(name)

    @functools.cached_property
    def _kvstore(self) -> Any:
        return ts.KvStore.open(self.spec(retries=1)).result()

    def _request(self, name: str, size: int, start: Callable[[], Any]) -> Any:
        def send() -> Any:
            seconds = SILENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
            try:
                future = start()
                try:
                    return future.result(timeout=seconds)
                finally:
                    future.cancel()
            except TimeoutError:
                raise Failure(UNREACHABLE, f"no answer came in {seconds:.0f} s") from None
            except ValueError as error:
                raise self._diagnose(str(error)) from error

        return self._service.request(name, send)

    def _diagnose(self, message: str) -> Failure:
        answered = _HTTP_STATUS.search(message)
        status = int(answered[1]) if answered else _STATUS_OF_CODE.get(message.partition(":")[0], UNREACHABLE)
        if status in (404, 410):  # a missing object is no error to tensorstore
            return self._service.missing_bucket()
        return Failure(status, message.partition(" [")[0])


def _fill(buffer: memoryview, data: bytes) -> int:
    size = min(len(buffer), len(data))
    buffer[:size] = memoryview(data)[:size]
    return size


@functools.cache
def _absent() -> bytes:
    """The generation that stands for a missing key, which tensorstore does not export."""
    return ts.KvStore.open("memory://").result().read("missing").result().stamp.generation
