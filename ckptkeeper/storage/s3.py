"""Amazon S3, and the services that speak its protocol."""

import io
import math
import os
import re
from typing import Any, BinaryIO

import boto3
import urllib3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from ckptkeeper.errors import StorageError
from ckptkeeper.storage import service
from ckptkeeper.storage.conditions import conditions_for
from ckptkeeper.storage.service import EXPIRED, PART, PASSING, UNREACHABLE, Failure, Object, Page, Service
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import GiB, MiB

_MOST_PARTS = 10_000
_LARGEST_COPY = 4 * GiB
_AMAZON = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
_STATUS_OF_CODE = {
    **dict.fromkeys(("RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch"), 408),
    **dict.fromkeys(("ExpiredToken", "InvalidToken", "TokenRefreshRequired"), EXPIRED),
    "InternalError": 500,
    "NotImplemented": 501,
    "SlowDown": 503,
    "Throttling": 503,
    "QuotaExceeded": 507,
}
_LOGINS = ("AssumeRole", "AssumeRoleWithWebIdentity", "GetRoleCredentials", "CreateToken")
_NO_LOGIN = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)
_NO_ANSWER = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    urllib3.exceptions.HTTPError,
)
_REFUSALS = {412: False, 404: False}


class S3(Service):
    scheme = "s3"
    variables = ("AWS_",)
    access_remedy = (
        "Check the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE, `aws sso login` or the machine's role), and that "
        "they may list the bucket and get, put and delete its objects."
    )

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        try:
            self.endpoint = self.client.meta.endpoint_url.rstrip("/")
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StorageError(f"{self.url('')}: {error}. Check the AWS_* variables and ~/.aws/config.") from error
        self._at_amazon = bool(_AMAZON.fullmatch(self.endpoint))

    def connect(self) -> Any:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        config = Config(
            signature_version="s3v4" if session.get_credentials() else UNSIGNED,  # a public bucket needs none
            retries={"total_max_attempts": 1},
            connect_timeout=10,
            read_timeout=service.SILENCE_SECONDS,
            max_pool_connections=service.CONNECTIONS,
            request_checksum_calculation="when_required",  # many compatible services refuse the optional ones
            response_checksum_validation="when_required",
        )
        client = session.client("s3", config=config)
        client.meta.events.register_last("before-call.s3", _send_small_bodies_at_once)
        return client

    def page(self, prefix: str, delimiter: str, token: str | None) -> Page:
        options = {"Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
        given = {option: value for option, value in options.items() if value}
        found = self.request(prefix, lambda client: client.list_objects_v2(Bucket=self.bucket, **given))
        return Page(
            [_described(one["Key"], one["Size"], one) for one in found.get("Contents", ())],
            [one["Prefix"] for one in found.get("CommonPrefixes", ())],
            found["NextContinuationToken"] if found.get("IsTruncated") else None,
        )

    def stat(self, name: str) -> Object:
        found = self._call("head_object", name, {400: None})
        if found is None:  # the answer to a HEAD has no body, so only a GET tells an expired token from other faults
            self.get(name, 0, 1)
            found = self._call("head_object", name)
        return _described(name, found["ContentLength"], found)

    def open(self, client: Any, name: str, byte_range: str | None) -> tuple[BinaryIO, str]:
        found = client.get_object(Bucket=self.bucket, Key=name, **({"Range": byte_range} if byte_range else {}))
        return found["Body"], _etag(found)

    def put(self, name: str, data: bytes | memoryview, version: str | None) -> str | None:
        answer = self._write("put_object", name, version, body=data)
        return _etag(answer) if answer else None

    def put_in_parts(self, name: str, file: BinaryIO, size: int, version: str | None) -> bool:
        upload, stored = self._call("create_multipart_upload", name)["UploadId"], False
        try:
            parts: list[dict[str, Any]] = []
            while block := file.read(max(PART, math.ceil(size / _MOST_PARTS))):
                number = len(parts) + 1
                answer = self._call("upload_part", name, UploadId=upload, PartNumber=number, body=block)
                parts.append({"PartNumber": number, "ETag": answer["ETag"]})
            whole = {"UploadId": upload, "MultipartUpload": {"Parts": parts}}
            stored = bool(self._write("complete_multipart_upload", name, version, **whole))
        finally:
            if not stored:  # the parts are billed until then
                self._call("abort_multipart_upload", name, {404: None, 403: None}, UploadId=upload)
        return stored

    def copy(self, source: Object, name: str) -> None:
        original = {"Bucket": self.bucket, "Key": source.name}
        if source.size <= _LARGEST_COPY:
            self._call("copy_object", name, CopySource=original)
        else:
            config = TransferConfig(multipart_chunksize=GiB, use_threads=False)
            self.request(name, lambda client: client.copy(original, self.bucket, name, Config=config))

    def copy_if_unchanged(self, source: str, version: str, name: str) -> bool:
        original = {"CopySource": {"Bucket": self.bucket, "Key": source}, "CopySourceIfMatch": version}
        answer = self._write("copy_object", name, None, patient=False, **original)
        if not answer:
            return False
        # Another service may ignore the condition. A new ETag alone proves nothing, since encryption changes it.
        if self._at_amazon or _etag(answer["CopyObjectResult"]) == version or self.version(source) == version:
            return True
        self.delete(name)
        return False

    def delete(self, name: str) -> None:
        self._call("delete_object", name, {404: None})

    def kept_folders(self, prefix: str) -> list[str]:
        """SeaweedFS, for one, goes on listing a folder that is empty."""
        found, level = [], [] if self._at_amazon else [prefix]
        while level:
            found += level
            listed = map_parallel(lambda folder: list(self.pages(folder, "/")), level, 16)
            level = [below for pages in listed for page in pages for below in page.prefixes]
        return found

    def delete_folder(self, prefix: str) -> None:
        self.delete(prefix)  # which does nothing to what is in it

    def diagnose(self, error: Exception) -> Failure | None:
        if isinstance(error, exceptions.ClientError):
            code, message = (error.response.get("Error", {}).get(part, "") for part in ("Code", "Message"))
            if code == "NoSuchBucket":
                return self.missing_bucket()
            status = _STATUS_OF_CODE.get(code) or error.response["ResponseMetadata"]["HTTPStatusCode"]
            if error.operation_name in _LOGINS and status not in PASSING:  # its 404 is not about our object
                status = EXPIRED
            return Failure(status, f"{code}: {message}")
        if isinstance(error, _NO_LOGIN):
            return Failure(EXPIRED, str(error))
        if isinstance(error, _NO_ANSWER):
            return Failure(UNREACHABLE, str(error))
        return Failure(400, str(error)) if isinstance(error, exceptions.BotoCoreError | ValueError) else None

    def _write(self, operation: str, name: str, version: str | None, **options: Any) -> Any:
        """Makes a write if the object is at `version`. Returns the answer, or False."""

        def send(condition: dict[str, Any]) -> Any:
            answers = _REFUSALS | ({501: None} if condition else {})
            return self._call(operation, name, answers, **options, **condition)

        return conditions_for(self.endpoint, self.bucket, operation, self._at_amazon).write(self, name, version, send)

    def _call(
        self,
        operation: str,
        name: str,
        answers: dict[int, Any] | None = None,
        *,
        body: bytes | memoryview | None = None,
        patient: bool = True,
        **options: Any,
    ) -> Any:
        def send(client: Any) -> Any:
            content = {} if body is None else {"Body": _Body(memoryview(body).cast("B"))}
            return getattr(client, operation)(Bucket=self.bucket, Key=name, **options, **content)

        return self.request(name, send, answers, patient=patient)


class _Body:
    """A buffer as the file that boto3 wants. Unlike BytesIO, it copies nothing."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int = -1) -> memoryview:
        block = self._data[self._position : None if size < 0 else self._position + size]
        self._position += len(block)
        return block

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position


def _send_small_bodies_at_once(params: dict[str, Any], **_: Any) -> None:
    """boto3 asks for leave to send any body, which costs a round trip."""
    if isinstance(params["body"], _Body) and len(params["body"]) < MiB:
        params["headers"].pop("Expect", None)


def _described(name: str, size: int, about: dict[str, Any]) -> Object:
    return Object(name, size, about["LastModified"].timestamp(), _etag(about))


def _etag(about: dict[str, Any]) -> str:
    """Some services leave out the quotes, in some answers."""
    return '"' + about.get("ETag", "").strip('"') + '"'
