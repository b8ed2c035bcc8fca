"""The storage protocol.

A key is a `/`-separated path below the store's root, and `""` is the root. A missing key raises
FileNotFoundError. A full store raises InsufficientDisk. Any other failure is retried if it may pass, and then
raised as StorageError.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ckptkeeper.units import MiB

MARKER = "commit_success.txt"
"""Orbax's sign of a finished folder. It is written last and removed first."""

CLAIM = "ckptkeeper-claim"
"""An empty file in a step's shadow folder. A step whose claim has gone cannot be published."""


class Entry(NamedTuple):
    name: str
    is_folder: bool
    is_link: bool = False


class File(NamedTuple):
    key: str
    size: int
    identity: tuple[int, int] | None = None
    """Equal for hard links to one file, and None where files are never shared."""


class Space(NamedTuple):
    """What a store has free. None is no known limit."""

    bytes: int | None = None
    files: int | None = None
    in_memory: bool = False


class Store(Protocol):
    url: str
    """The root, in one canonical spelling."""
    renames: bool
    """Whether folders are published by a rename. If not, stock Orbax too commits with the marker alone."""
    threads: int
    """How many requests are worth having in flight."""
    copies: int
    """How many times its size in host memory a read or a write takes, besides the caller's buffer."""

    def path(self, key: str) -> str:
        """The key as a user would name it."""

    def split(self) -> tuple["Store", str]:
        """The store one folder up, and this root's name in it. The name is empty at the top."""

    def kvstore(self, key: str) -> dict[str, Any]:
        """The tensorstore spec of the folder `key`."""

    def space(self) -> Space: ...

    def entries(self, folder: str) -> list[Entry]:
        """What is directly in `folder`: nothing, if it does not exist."""

    def walk(self, folder: str) -> list[File]:
        """Every file below `folder`, without following links."""

    def exists(self, key: str) -> bool:
        """Whether there is a file at `key`."""

    def size(self, key: str) -> int: ...

    def modified(self, key: str) -> float:
        """When the file was last written or touched, in seconds since the epoch."""

    def read(self, key: str, start: int = 0, limit: int | None = None) -> bytes:
        """At most `limit` bytes, from `start`."""

    def read_into(self, key: str, buffer: memoryview) -> int:
        """Fills `buffer` from the start of the file, bypassing caches, and returns how many bytes there were."""

    def write(self, key: str, data: bytes | memoryview) -> None:
        """Creates a file and its folders, or raises FileExistsError. It is durable only after `sync`.

        A file that has these very bytes may count as written.
        """

    def upload(self, key: str, source: Path) -> None:
        """Like `write`, from a local file of any size."""

    def link(self, source: str, key: str) -> bool:
        """Makes `key` share the bytes of `source`. False if that cannot be done."""

    def sync(self, keys: Sequence[str]) -> None:
        """Makes files durable, with the folders that lead to them."""

    def replace(self, key: str, data: bytes, expected: bytes | None) -> bool:
        """Swaps a file's content, atomically and durably, if it is `expected` (None: absent). False if it is not."""

    def touch(self, key: str) -> None:
        """Advances `modified`. Never brings back a file that was deleted."""

    def delete(self, key: str) -> None:
        """Removes a file, if it is there."""

    def delete_tree(self, folder: str, shadow: str | None = None) -> None:
        """Removes a folder, if it is there. Never follows a link out of the root.

        Does not go on once `shadow` has gone: someone else has then finished the job, and may be using the name.
        """

    def move(self, folder: str, destination: str, shadow: str | None = None) -> None:
        """Gives a folder a new name, durably. At every instant one of the two names has all of it.

        For as long as the old name has only a part of it, `shadow` exists.
        """

    def begin(self, folder: str, shadow: str) -> str:
        """Puts a claim in `shadow`, and returns where to write the files that will become `folder`."""

    def publish(self, folder: str, shadow: str) -> None:
        """Durably turns what was written since `begin` into `folder`, marker last, and ends `shadow`.

        Raises FileNotFoundError if the claim has gone. Until the folder is whole, `shadow` exists.
        """

    def withdraw(self, folder: str, shadow: str) -> list[str]:
        """Quickly ends `folder`, marker first, and returns the folders left to delete, in order.

        For as long as only a part of the folder is there, `shadow` exists.
        """


def useful_threads(store: Store, files: int, size: int) -> int:
    """For files of `size` in all. A small local file is mostly Python's work, so a few are quickest on one thread."""
    return min(store.threads, 1 + files // 64 + size // MiB) if store.renames else store.threads


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)
