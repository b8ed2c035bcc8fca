"""The file operations that every store offers.

A key is a `/`-separated path below the store's root, and `""` is the root. A missing key raises
FileNotFoundError. A full store raises InsufficientDisk. Any other failure is retried if it is transient, and then
raised as StorageError.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB

N = TypeVar("N")
R = TypeVar("R")

_VISITED_AT_ONCE = 512  # so that a folder of a million files is never held as results

MARKER = "commit_success.txt"
"""Orbax's sign of a finished folder. It is written last and removed first."""


class Entry(NamedTuple):
    name: str
    is_folder: bool
    is_link: bool = False


class File(NamedTuple):
    key: str
    size: int
    identity: tuple[int, int] | None = None
    """Equal for hard links to one file, and None where files are never shared."""
    links: int = 1
    is_link: bool = False
    """It is a symbolic link, and `size` is that of the link itself."""


class Space(NamedTuple):
    """What a store has free. None means that no limit is known."""

    bytes: int | None = None
    files: int | None = None
    in_memory: bool = False


class FileOperations(Protocol):
    url: str
    """The root, in one canonical spelling."""
    read_size: int
    """How many bytes to ask for at a time when streaming a file."""
    rewrite_seconds: float
    """A file that is written again sooner than this may be throttled."""
    can_link: bool
    """Whether `link` is worth trying."""

    @property
    def threads(self) -> int:
        """How many large reads or writes are worth having in flight."""

    @property
    def small_file_threads(self) -> int:
        """The same for small files. Zero means that the caller's own thread is quickest."""

    def path(self, key: str) -> str:
        """The key as a user would name it."""

    def local_path(self, key: str) -> Path | None:
        """A path that `open` accepts, or None if the store has no such paths."""

    def space(self) -> Space: ...

    def entries(self, folder: str) -> list[Entry]:
        """What is directly in `folder`: nothing, if it does not exist."""

    def walk(self, folder: str) -> list[File]:
        """Every file below `folder`, without following links."""

    def measure(self, key: str, seen: set[tuple[int, int]], skip: Collection[str] = ()) -> int:
        """What a file or a folder takes, as `du` counts it. What cannot be read counts as nothing.

        Args:
            seen: The identities of the hard-linked files that have been counted already. It is added to.
            skip: Files and folders below `key` to leave out.
        """

    def owner(self, key: str) -> str | None:
        """The name of the user whose file or folder it is, if the store has users."""

    def exists(self, key: str) -> bool:
        """Whether there is a file at `key`."""

    def size(self, key: str) -> int: ...

    def modified(self, key: str) -> float:
        """When the file was last written or touched, in seconds since the epoch."""

    def read(self, key: str, start: int = 0, limit: int | None = None) -> bytes:
        """At most `limit` bytes, from `start`."""

    def read_into(self, key: str, buffer: memoryview) -> int:
        """Fills `buffer` from the start of the file, bypassing caches, and returns how many bytes there were."""

    def read_range(self, key: str, start: int, size: int, buffer: memoryview) -> memoryview:
        """Like `read`, but bypasses caches. The result may lie in `buffer`, which is page-aligned and 8 KiB larger."""

    def write(self, key: str, data: bytes | memoryview) -> None:
        """Creates a file and its folders, or raises FileExistsError. It is durable only after `sync`.

        A store may also succeed if the file exists with the same bytes.
        """

    def upload(self, key: str, source: Path) -> None:
        """Like `write`, from a local file of any size."""

    def link(self, source: str, key: str) -> bool:
        """Makes `key` share the bytes of `source`. False if that cannot be done."""

    def sync(self, keys: Sequence[str]) -> None:
        """Makes files durable, with the folders that lead to them."""

    def replace(self, key: str, data: bytes, expected: bytes | None) -> bool:
        """Swaps a file's content, atomically and durably, if it is `expected` (None: absent). False if it is not."""

    def replace_from(self, key: str, file: BinaryIO, size: int) -> None:
        """Creates or replaces a file of any size, atomically. Only one process may write `key` at a time."""

    def touch(self, key: str) -> None:
        """Advances `modified`. Never brings back a file that was deleted."""

    def delete(self, key: str) -> None:
        """Removes a file, if it is there."""

    def delete_tree(self, folder: str, shadow: str | None = None) -> None:
        """Removes a folder, if it is there. Never follows a link out of the root.

        If the folder `shadow` is given, it stops once that has gone: someone else has then finished the deletion, and
        may be using the name again.
        """


def useful_threads(store: FileOperations, files: int, size: int) -> int:
    """How many threads are worthwhile for so many files, of `size` bytes in all."""
    return max(store.small_file_threads, min(store.threads, 1 + files // 64 + size // MiB))


def nested_threads(store: FileOperations) -> int:
    """How many tasks to run at once if each has threads of its own, like a walk."""
    return store.small_file_threads // 2


def together(store: FileOperations, *calls: Callable[[], Any]) -> list[Any]:
    """Returns the results of small operations that do not depend on each other, in one round trip if it can."""
    return map_parallel(lambda call: call(), calls, store.small_file_threads)


def traverse(store: FileOperations, top: N, visit: Callable[[N], tuple[R, list[N]]]) -> Iterator[R]:
    """Yields the result of visiting each node of a tree, many at a time. A visit also returns the node's children."""
    pending = [top]
    while pending:
        nodes = pending[-_VISITED_AT_ONCE:]
        del pending[-_VISITED_AT_ONCE:]
        for result, children in map_parallel(visit, nodes, store.small_file_threads if len(nodes) > 1 else 0):
            pending += children
            yield result


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)
