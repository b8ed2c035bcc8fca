"""Amazon S3, and the services that speak its protocol."""

import functools
import math
import os
import re
from typing import Any, BinaryIO

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from ckptkeeper.errors import StorageError
from ckptkeeper.storage.service import SILENCE_SECONDS, UNREACHABLE, Failure, Object, Page, Service, byte_range
from ckptkeeper.units import GiB, MiB

_PART = 8 * MiB
_MOST_PARTS = 10_000
_LARGEST_COPY = 4 * GiB
_AMAZON = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9._~/-]+")
_STATUS_OF_CODE = {"RequestTimeout": 408, "InternalError": 500, "SlowDown": 503, "QuotaExceeded": 507}


class S3(Service):
    scheme = "s3"
    access_remedy = (
        "Check the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE or the machine's role), and that they may list the "
        "bucket and get, put and delete its objects."
    )

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        self._settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        try:
            self.endpoint = self._client.meta.endpoint_url.rstrip("/")
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StorageError(f"{self.url('')}: {error}. Check the AWS_* variables and ~/.aws/config.") from error
        self._at_amazon = bool(_AMAZON.fullmatch(self.endpoint))
        self.keeps_empty_folders = not self._at_amazon

    @property
    def _client(self) -> Any:
        return _connect(os.getpid(), self._settings)

    def kvstore(self) -> dict[str, Any]:
        spec: dict[str, Any] = {"driver": "s3", "bucket": self.bucket, "use_conditional_write": True}
        if not self._at_amazon:  # there, tensorstore asks for the bucket's own region
            spec |= {"endpoint": self.endpoint, "aws_region": self._client.meta.region_name or "us-east-1"}
        if self._client.meta.config.signature_version is UNSIGNED:
            spec["aws_credentials"] = {"type": "anonymous"}
        elif dict(self._settings).get("AWS_ACCESS_KEY_ID"):
            spec["aws_credentials"] = {"type": "environment"}
        return spec

    def suits_tensorstore(self, name: str) -> bool:
        """tensorstore puts a name in its URL unescaped, so that `a#b` would be stored as `a`."""
        return bool(_PLAIN_NAME.fullmatch(name))

    def page(self, prefix: str, delimiter: str, token: str | None) -> Page:
        options = {"Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
        given = {option: value for option, value in options.items() if value}
        found = self.request(prefix, lambda: self._client.list_objects_v2(Bucket=self.bucket, **given))
        return Page(
            [Object(one["Key"], one["Size"], one["LastModified"].timestamp()) for one in found.get("Contents", ())],
            [one["Prefix"] for one in found.get("CommonPrefixes", ())],
            found["NextContinuationToken"] if found.get("IsTruncated") else None,
        )

    def stat(self, name: str) -> Object:
        found = self._call("head_object", name)
        return Object(name, found["ContentLength"], found["LastModified"].timestamp())

    def get(self, name: str, start: int = 0, limit: int | None = None) -> tuple[bytes, str]:
        span = byte_range(start, limit)
        options = {"Range": f"bytes={span[0]}-{'' if span[1] is None else span[1]}"} if span else {}

        def send() -> tuple[bytes, str]:
            found = self._client.get_object(Bucket=self.bucket, Key=name, **options)
            return found["Body"].read()[:limit], found["ETag"]

        return self.request(name, send, {416: (b"", "")})

    def put(self, name: str, file: BinaryIO, size: int, version: str | None) -> bool:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        refusals = {412: None, 404: None}
        if size <= _PART:
            return bool(self._call("put_object", name, refusals, Body=file.read(size), **condition))
        upload, stored = self._call("create_multipart_upload", name)["UploadId"], False
        try:
            parts: list[dict[str, Any]] = []
            while block := file.read(max(_PART, math.ceil(size / _MOST_PARTS))):
                number = len(parts) + 1
                answer = self._call("upload_part", name, UploadId=upload, PartNumber=number, Body=block)
                parts.append({"PartNumber": number, "ETag": answer["ETag"]})
            whole = {"UploadId": upload, "MultipartUpload": {"Parts": parts}}
            stored = bool(self._call("complete_multipart_upload", name, refusals, **whole, **condition))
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
            self.request(name, lambda: self._client.copy(original, self.bucket, name, Config=config))

    def delete(self, name: str) -> None:
        self._call("delete_object", name, {404: None})

    def diagnose(self, error: Exception) -> Failure | None:
        match error:
            case exceptions.ClientError():
                code, message = (error.response.get("Error", {}).get(part, "") for part in ("Code", "Message"))
                if code == "NoSuchBucket":
                    return self.missing_bucket()
                status = _STATUS_OF_CODE.get(code) or error.response["ResponseMetadata"]["HTTPStatusCode"]
                return Failure(status, f"{code}: {message}")
            case exceptions.NoCredentialsError() | exceptions.PartialCredentialsError():
                return Failure(401, str(error))
            case exceptions.ConnectionError() | exceptions.HTTPClientError() | exceptions.IncompleteReadError():
                return Failure(UNREACHABLE, str(error))
            case exceptions.BotoCoreError() | ValueError():
                return Failure(400, str(error))
        return None

    def _call(self, operation: str, name: str, answers: dict[int, Any] | None = None, **options: Any) -> Any:
        send = getattr(self._client, operation)
        return self.request(name, lambda: send(Bucket=self.bucket, Key=name, **options), answers)


@functools.lru_cache(maxsize=4)
def _connect(_process: int, _settings: frozenset[tuple[str, str]]) -> Any:
    """A client is slow to make, so it is shared, but never with a forked child."""
    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
    config = Config(
        signature_version="s3v4" if session.get_credentials() else UNSIGNED,  # a public bucket needs none
        retries={"total_max_attempts": 1},
        connect_timeout=10,
        read_timeout=SILENCE_SECONDS,
        max_pool_connections=32,
        request_checksum_calculation="when_required",  # many compatible services refuse the optional ones
        response_checksum_validation="when_required",
    )
    return session.client("s3", config=config)
