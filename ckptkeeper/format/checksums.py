"""CRC32C, and small JSON documents that carry their own."""

from collections.abc import Callable
from typing import Any, TypeVar

import fastcrc
import msgspec

from ckptkeeper.errors import DamagedCheckpoint, NewerFormat, StateMismatch
from ckptkeeper.units import MiB, format_size

T = TypeVar("T")

FORMAT_VERSION = 2
DOCUMENT_LIMIT = 16 * MiB
TRAILER = 4
"""The size of the checksum that ends a chunk's file."""


def crc32c(data: bytes | memoryview, previous: int = 0) -> int:
    return fastcrc.crc32.iscsi(data, previous)


def reread_if_damaged(read: Callable[[], T]) -> T:
    """Calls `read` again if it reports damage, since only a fault that a second read confirms is damage."""
    try:
        return read()
    except DamagedCheckpoint:
        return read()


def require_readable(data: bytes, limit: int, what: str) -> bytes:
    """Returns `data`, unless it is over its readers' limit: the file would be written, and then count as damaged."""
    if len(data) > limit:
        raise StateMismatch(
            f"{what} would take {format_size(len(data))}, and the limit is {format_size(limit)}, so it was not "
            "written. Save bulky values as arrays."
        )
    return data


def encode_document(document: msgspec.Struct) -> bytes:
    """JSON with a version and a checksum, since a flipped bit can turn one valid policy into another."""
    body = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(document)}
    data = msgspec.json.format(msgspec.json.encode({**body, "crc32c": _checksum(body)}), indent=1) + b"\n"
    return require_readable(data, DOCUMENT_LIMIT, f"The {type(document).__name__.lower()}")


def decode_document(data: bytes, kind: type[T], path: str) -> T:
    """Raises DamagedCheckpoint or NewerFormat. The checksum comes first, since the version can be damaged too."""
    if len(data) > DOCUMENT_LIMIT:
        raise DamagedCheckpoint(f"{path} is larger than the limit of {format_size(DOCUMENT_LIMIT)}.")
    body = decode_json(data, dict[str, Any], path)
    try:
        if body.pop("crc32c", None) != _checksum(body):
            raise DamagedCheckpoint(f"{path} has a wrong checksum: it was damaged, or edited by hand.")
        version = body.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormat(
                f"{path} has format version {version}, and this ckptkeeper reads up to version {FORMAT_VERSION}. "
                "Upgrade ckptkeeper. Nothing was changed."
            )
        return msgspec.convert(body, kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} is unreadable: {error}.") from None


def decode_json(data: bytes | str, kind: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} is unreadable: {error}.") from None


def _checksum(body: dict[str, Any]) -> int:
    return crc32c(msgspec.json.encode(body, order="sorted"))
