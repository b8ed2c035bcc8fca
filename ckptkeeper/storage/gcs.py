"""Google Cloud Storage's JSON API, through google-auth's session.

google-cloud-storage wraps the same session, but copies each upload twice and cannot delete folders.
"""

import http.client
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

import google.auth
import msgspec
import requests
import urllib3
from google.auth import exceptions as auth
from google.auth.transport.requests import AuthorizedSession

from ckptkeeper.storage import service
from ckptkeeper.storage.service import EXPIRED, PART, UNREACHABLE, Failure, Object, Page, Service
from ckptkeeper.units import MiB

T = TypeVar("T")

_GOOGLE = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_FIELDS = "name,size,updated,generation"
_BYTES = {"Content-Type": "application/octet-stream"}
_REFUSALS = {412: None, 404: None}
_INCOMPLETE = 308


class _Item(msgspec.Struct):
    """An object or a folder."""

    name: str
    size: int = 0
    updated: datetime | None = None
    generation: int = 0

    def described(self) -> Object:
        return Object(self.name, self.size, self.updated.timestamp() if self.updated else 0, str(self.generation))


class _Listing(msgspec.Struct, rename="camel"):
    items: list[_Item] = []
    prefixes: list[str] = []
    next_page_token: str | None = None


class _Rewrite(msgspec.Struct, rename="camel"):
    done: bool
    rewrite_token: str | None = None


class _Message(msgspec.Struct):
    message: str


class _Error(msgspec.Struct):
    error: _Message


class Gcs(Service):
    scheme = "gs"
    variables = ("GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST")
    access_remedy = (
        "Check the credentials (GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login` or the "
        "machine's service account), and that they have the role Storage Object User on the bucket."
    )
    rewrite_seconds = 1

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        self._emulated = bool(emulator)
        self.endpoint = (emulator if "://" in emulator else f"http://{emulator}") if emulator else _GOOGLE
        self._api = f"{self.endpoint}/storage/v1/b/{bucket}"
        self._uploads = f"{self.endpoint}/upload/storage/v1/b/{bucket}/o"
        self._may_have_folders = True

    def connect(self) -> Any:
        session = requests.Session()
        try:
            if not self._emulated:
                session = AuthorizedSession(google.auth.default([_SCOPE])[0])
        except auth.DefaultCredentialsError:
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):  # otherwise: a public bucket needs none
                raise
        session.mount(self.endpoint, requests.adapters.HTTPAdapter(pool_maxsize=service.CONNECTIONS))
        return session

    def page(self, prefix: str, delimiter: str, token: str | None) -> Page:
        fields = f"items({_FIELDS}),prefixes,nextPageToken"
        query = {"prefix": prefix, "delimiter": delimiter or None, "pageToken": token, "fields": fields}
        found = self._call(prefix, "GET", f"{self._api}/o", query, _json(_Listing), {404: None})
        if found is None:
            raise self.error_for(prefix, self.missing_bucket())
        return Page([one.described() for one in found.items], found.prefixes, found.next_page_token)

    def stat(self, name: str) -> Object:
        return self._call(name, "GET", self._object(name), {"fields": _FIELDS}, _json(_Item)).described()

    def open(self, client: Any, name: str, byte_range: str | None) -> tuple[BinaryIO, str]:
        headers = {"Range": byte_range, "Accept-Encoding": "gzip"}  # or an object stored with gzip would be unpacked
        answer = _send(client, "GET", self._object(name), {"alt": "media"}, headers=headers, stream=True)
        return answer.raw, answer.headers.get("x-goog-generation", "")

    def put(self, name: str, data: bytes | memoryview, version: str | None) -> str | None:
        query = {"uploadType": "media", "name": name, "ifGenerationMatch": version or 0, "fields": _FIELDS}
        body = _Blocks(data) if len(data) else b""
        stored = self._upload(name, "POST", self._uploads, query, _json(_Item), data=body, headers=_BYTES)
        return str(stored.generation) if stored else None

    def put_in_parts(self, name: str, file: BinaryIO, size: int, version: str | None) -> bool:
        query = {"uploadType": "resumable", "name": name, "ifGenerationMatch": version or 0}
        answer = self._upload(name, "POST", self._uploads, query, _as_it_is, json={"name": name})
        if answer is None:
            return False
        url, stored, unsent = answer.headers["Location"], 0, b""
        while True:
            unsent += file.read(PART - len(unsent))
            headers = _BYTES | {"Content-Range": f"bytes {stored}-{stored + len(unsent) - 1}/{size}"}
            answer = self._upload(name, "PUT", url, {}, _as_it_is, data=_Blocks(unsent), headers=headers)
            if answer is None or answer.status_code != _INCOMPLETE:
                return answer is not None
            kept = int(answer.headers.get("Range", "").rpartition("-")[2] or -1) + 1  # maybe not all that was sent
            if kept <= stored:
                raise self.error_for(name, Failure(UNREACHABLE, f"the upload is stuck at {stored} of {size} bytes"))
            stored, unsent = kept, unsent[kept - stored :]

    def copy(self, source: Object, name: str) -> None:
        self._rewrite(source.name, name, {})

    def copy_if_unchanged(self, source: str, version: str, name: str) -> bool:
        conditions = {"ifSourceGenerationMatch": version, "ifGenerationMatch": 0}
        return self._rewrite(source, name, conditions, answers=_REFUSALS, patient=False)

    def delete(self, name: str) -> None:
        self._call(name, "DELETE", self._object(name), {}, bool, {404: None})

    def kept_folders(self, prefix: str) -> list[str]:
        """A bucket with a hierarchical namespace has folders. Any other refuses to list them, and is asked once."""
        found, token = [], None
        while self._may_have_folders:
            query, refusals = {"prefix": prefix, "pageToken": token}, dict.fromkeys((400, 403, 404, 405, 409, 501))
            page = self._call(prefix, "GET", f"{self._api}/folders", query, _json(_Listing), refusals)
            if page is None:
                self._may_have_folders = False
                break
            found += [one.name for one in page.items]
            token = page.next_page_token
            if not token:
                return list({prefix, *found})
        return []

    def delete_folder(self, prefix: str) -> None:
        url = f"{self._api}/folders/{quote(prefix, safe='')}"
        self._call(prefix, "DELETE", url, {}, bool, dict.fromkeys((400, 403, 404, 409, 412)))  # gone, or not empty

    def diagnose(self, error: Exception) -> Failure | None:
        match error:
            case auth.TransportError() | auth.RefreshError(retryable=True) | msgspec.DecodeError():
                return Failure(UNREACHABLE, str(error))
            case auth.GoogleAuthError():
                return Failure(EXPIRED, str(error))
            case ValueError():
                return Failure(400, str(error))
            case requests.RequestException() | urllib3.exceptions.HTTPError() | http.client.HTTPException():
                return Failure(UNREACHABLE, str(error))
        return None

    def _object(self, name: str) -> str:
        return f"{self._api}/o/{quote(name, safe='')}"

    def _upload(
        self, name: str, method: str, url: str, query: dict[str, Any], decode: Callable[[Any], Any], **options: Any
    ) -> Any:
        """Returns the answer, or None if the condition is false."""
        answer = self._call(name, method, url, query, decode, {412: None, 404: "missing"}, **options)
        if answer == "missing":
            self.page(name, "/", None)  # raises if it is the bucket that is missing
            return None
        return answer

    def _rewrite(self, source: str, name: str, query: dict[str, Any], **options: Any) -> bool:
        url, token = f"{self._object(source)}/rewriteTo/b/{self.bucket}/o/{quote(name, safe='')}", None
        while True:
            progress = self._call(name, "POST", url, query | {"rewriteToken": token}, _json(_Rewrite), **options)
            if progress is None or progress.done:
                return progress is not None
            token = progress.rewrite_token

    def _call(
        self,
        name: str,
        method: str,
        url: str,
        query: dict[str, Any],
        decode: Callable[[Any], Any],
        answers: dict[int, Any] | None = None,
        patient: bool = True,
        **options: Any,
    ) -> Any:
        def send(client: Any) -> Any:
            return decode(_send(client, method, url, query, **options))

        return self.request(name, send, answers, patient=patient)


class _Blocks:
    """A body that is sent from where it lies, and again after a 401. The limit on silence holds for each block."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = memoryview(data).cast("B")

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[memoryview]:
        return (self._data[start : start + MiB] for start in range(0, len(self._data), MiB))


def _send(client: Any, method: str, url: str, query: dict[str, Any], **options: Any) -> Any:
    # The first limit is for connecting, but holds for sending too.
    timeout = service.SILENCE_SECONDS if options.get("data") else 10, service.SILENCE_SECONDS
    answer = client.request(method, url, params=query, timeout=timeout, **options)
    if answer.ok:
        return answer
    try:
        message = msgspec.json.decode(answer.content, type=_Error).error.message
    except msgspec.DecodeError:
        message = f"{answer.status_code} {answer.reason}"
    is_unsigned = answer.status_code == EXPIRED and not isinstance(client, AuthorizedSession)
    raise Failure(403 if is_unsigned else answer.status_code, message)


def _as_it_is(answer: Any) -> Any:
    return answer


def _json(kind: type[T]) -> Callable[[Any], T]:
    return lambda answer: msgspec.json.decode(answer.content, type=kind, strict=False)  # numbers come as text
