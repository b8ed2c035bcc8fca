"""Google Cloud Storage."""

import functools
import http.client
import os
from contextlib import suppress
from typing import Any, BinaryIO

import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError, RetryError
from google.auth import exceptions as auth
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from ckptkeeper.storage.service import SILENCE_SECONDS, UNREACHABLE, Failure, Object, Page, Service, byte_range
from ckptkeeper.units import MiB

_PART = 8 * MiB
_GOOGLE = "https://storage.googleapis.com"
_ONCE: dict[str, Any] = {"retry": None, "timeout": (10, SILENCE_SECONDS)}
_FIELDS = "items(name,size,updated),prefixes,nextPageToken"


class Gcs(Service):
    scheme = "gs"
    access_remedy = (
        "Check the credentials (GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login` or the "
        "machine's service account), and that they have the role Storage Object User on the bucket."
    )

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        self._emulated = bool(emulator)
        if emulator:  # tensorstore takes these from the environment alone, and under its own names
            os.environ["TENSORSTORE_GCS_HTTP_URL"] = emulator if "://" in emulator else f"http://{emulator}"
            os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")
        self.endpoint = os.environ.get("TENSORSTORE_GCS_HTTP_URL") or _GOOGLE

    @property
    def _bucket(self) -> Any:
        return _connect(os.getpid(), self.endpoint, self._emulated).bucket(self.bucket)

    def kvstore(self) -> dict[str, Any]:
        return {"driver": "gcs", "bucket": self.bucket}

    def page(self, prefix: str, delimiter: str, token: str | None) -> Page:
        def send() -> Page | None:
            options = {"prefix": prefix, "delimiter": delimiter or None, "page_token": token, "fields": _FIELDS}
            listing = self._bucket.list_blobs(**options, **_ONCE)
            page = next(listing.pages)
            return Page(list(map(_described, page)), list(page.prefixes), listing.next_page_token)

        page = self.request(prefix, send, {404: None})
        if page is None:
            raise self.error_for(prefix, self.missing_bucket())
        return page

    def stat(self, name: str) -> Object:
        def send() -> Object:
            blob = self._bucket.blob(name)
            blob.reload(**_ONCE)
            return _described(blob)

        return self.request(name, send)

    def get(self, name: str, start: int = 0, limit: int | None = None) -> tuple[bytes, str]:
        first, last = byte_range(start, limit) or (None, None)

        def send() -> tuple[bytes, str]:
            blob = self._bucket.blob(name)
            data = blob.download_as_bytes(start=first, end=last, raw_download=True, checksum=None, **_ONCE)
            return data[:limit], str(blob.generation)

        return self.request(name, send, {416: (b"", "")})

    def put(self, name: str, file: BinaryIO, size: int, version: str | None) -> bool:
        def send() -> bool:
            options = _ONCE | ({"retry": DEFAULT_RETRY} if size > _PART else {})  # it resumes where we would restart
            blob = self._bucket.blob(name, chunk_size=_PART)
            blob.upload_from_file(file, rewind=True, size=size, if_generation_match=int(version or 0), **options)
            return True

        return self.request(name, send, {412: False, 404: False})

    def copy(self, source: Object, name: str) -> None:
        def rewrite(token: str | None) -> str | None:
            return self._bucket.blob(name).rewrite(self._bucket.blob(source.name), token, **_ONCE)[0]

        token = None
        while token := self.request(name, functools.partial(rewrite, token)):
            pass

    def delete(self, name: str) -> None:
        self.request(name, lambda: self._bucket.delete_blob(name, **_ONCE), {404: None})

    def diagnose(self, error: Exception) -> Failure | None:
        match error:
            case GoogleAPICallError():
                return Failure(int(error.code or 400), error.message)
            case auth.TransportError() | auth.RefreshError(retryable=True) | RetryError() | DataCorruption():
                return Failure(UNREACHABLE, str(error))
            case auth.GoogleAuthError():
                return Failure(401, str(error))
            case ValueError():
                return Failure(400, str(error))
            case requests.RequestException() | urllib3.exceptions.HTTPError() | http.client.HTTPException():
                return Failure(UNREACHABLE, str(error))
        return None


def _described(blob: Any) -> Object:
    return Object(blob.name, blob.size or 0, blob.updated.timestamp())


@functools.lru_cache(maxsize=4)
def _connect(_process: int, endpoint: str, emulated: bool) -> Any:
    """A client holds connections and a token, so it is shared, but never with a forked child."""
    client = functools.partial(storage.Client, project=None, client_options={"api_endpoint": endpoint})
    if not emulated:
        with suppress(auth.DefaultCredentialsError):  # a public bucket needs none
            return client()
    return client(credentials=AnonymousCredentials())
