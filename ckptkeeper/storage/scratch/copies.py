"""Naming and finding the copies of a step's files."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from ckptkeeper.storage.local import LocalStore

NEWEST, PENDING = "newest", "pending"

_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}-(?P<size>[0-9]+)")


def digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def copy_name(key: str, size: int, checksum: int = 0) -> str:
    """The name for a copy of the file at `key` in its step. It holds for as long as later steps share the file."""
    return f"{digest(key)}-{checksum:08x}-{size}"


def copies_in(folder: Path) -> dict[Path, int]:
    """Each copy in a folder, with its size."""
    with suppress(OSError):
        matches = map(_NAME.fullmatch, os.listdir(folder))
        return {folder / match[0]: int(match["size"]) for match in matches if match}
    return {}


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


class Copies:
    """The copies that one restore may read. It must check each, and discard one that fails."""

    def __init__(self, top: Path, paths: Iterable[Path]) -> None:
        self.store = LocalStore(str(top))
        self._top, self._paths = top, {path.name: path for path in paths}

    def find(self, name: str) -> str | None:
        """The key of a copy in `store`."""
        path = self._paths.get(name)
        return str(path.relative_to(self._top)) if path else None

    def discard(self, name: str) -> None:
        path = self._paths.pop(name, None)
        delete([path] if path else [])
