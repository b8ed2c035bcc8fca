"""The file operations on an object store."""

import errno
import functools
import io
import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ckptkeeper.errors import StorageError
from ckptkeeper.storage.base import MARKER, Entry, File, Space, join
from ckptkeeper.storage.commits import ByMarker
from ckptkeeper.storage.service import PART, Object, Page, Service
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB

_OWN_FILES = "ckptkeeper-"
_BLOCK = MiB
_REMEMBERED = 32


class BucketStore:
    threads = small_file_threads = 16
    read_size = 8 * MiB  # each request waits for its first byte
    can_link = False

    def __init__(self, service: Service, root: str) -> None:
        self._service, self._root = service, root
        self.url, self.rewrite_seconds = service.url(root), service.rewrite_seconds
        self._last_written: dict[str, tuple[bytes, str]] = {}
        """With the content and version at hand, the next `replace` or `touch` of a file needs no read."""

    def path(self, key: str) -> str:
        return join(self.url, key)

    def local_path(self, key: str) -> None:
        return None

    @functools.cached_property
    def commits(self) -> ByMarker:
        return ByMarker(self)

    def split(self) -> tuple["BucketStore", str]:
        parent, _, name = self._root.rpartition("/")
        return BucketStore(self._service, parent), name

    def space(self) -> Space:
        return Space()

    def entries(self, folder: str) -> list[Entry]:
        start, found = len(self._prefix(folder)), []
        for page in self._pages(folder, "/"):
            found += [Entry(one.name[start:], False) for one in page.objects]
            found += [Entry(prefix[start:-1], True) for prefix in page.prefixes]
        return [entry for entry in dict.fromkeys(found) if entry.name]  # other tools store a folder as `name/`

    def walk(self, folder: str) -> list[File]:
        return [File(key, one.size) for key, one in self.objects(folder).items() if not one.name.endswith("/")]

    def measure(self, key: str, seen: set[tuple[int, int]], skip: Collection[str] = ()) -> int:
        def is_skipped(file: File) -> bool:
            leading = itertools.accumulate(file.key.split("/"), join)
            return any(len(part) > len(key) and part in skip for part in leading)

        files = self.walk(key)
        if not files and self.exists(key):
            return self.size(key)
        return sum(file.size for file in files if not is_skipped(file))

    def owner(self, key: str) -> None:
        return None

    def exists(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(key and self._service.stat(self._name(key)))
        return False

    def size(self, key: str) -> int:
        return self._service.stat(self._name(key)).size

    def modified(self, key: str) -> float:
        return self._service.stat(self._name(key)).modified

    def read(self, key: str, start: int = 0, limit: int | None = None) -> bytes:
        return self._service.get(self._name(key), start, limit)[0]

    def read_into(self, key: str, buffer: memoryview) -> int:
        return self._service.get_into(self._name(key), 0, buffer)

    def read_range(self, key: str, start: int, size: int, buffer: memoryview) -> memoryview:
        return buffer[: self._service.get_into(self._name(key), start, buffer[:size])]

    def write(self, key: str, data: bytes | memoryview) -> None:
        if not self._service.put(self._name(key), data, None):
            self._require_same(key, io.BytesIO(data))

    def upload(self, key: str, source: Path) -> None:
        with open(source, "rb") as file:
            self._put_file(key, file, source.stat().st_size, None)

    def link(self, source: str, key: str) -> bool:
        return False

    def objects(self, folder: str) -> dict[str, Object]:
        """Everything below `folder`, by key."""
        start = len(self._prefix(""))
        return {one.name[start:]: one for page in self._pages(folder) for one in page.objects}

    def copy_if_unchanged(self, source: str, version: str, key: str) -> bool:
        """Creates `key` as a copy, inside the service, if `source` is still at `version`."""
        return self._service.copy_if_unchanged(self._name(source), version, self._name(key))

    def sync(self, keys: Sequence[str]) -> None:
        """An object is durable once its write is answered."""

    def replace(self, key: str, data: bytes, expected: bytes | None) -> bool:
        seen = (None, None) if expected is None else self._last_written.get(key)
        if seen and seen[0] == expected and self._swap(key, data, seen[1]):
            return True
        content, version = self._current(key)
        if seen and seen[0] == expected and content == data:  # a retry is refused if its first try landed
            return True
        return content == expected and (self._swap(key, data, version) or self._current(key)[0] == data)

    def replace_from(self, key: str, file: BinaryIO, size: int) -> None:
        self._put_file(key, file, size, self._service.version(self._name(key)))

    def touch(self, key: str) -> None:
        seen = self._last_written.get(key)
        if not (seen and self._swap(key, *seen)) and not self._swap(key, *self._service.get(self._name(key))):
            self.modified(key)  # raises if it was deleted; otherwise someone has just written it

    def delete(self, key: str) -> None:
        self._service.delete(self._name(key))

    def delete_tree(self, folder: str, shadow: str | None = None) -> None:
        if not folder:
            raise StorageError(f"{self.url} is the run itself, so it is left alone.")
        for names in self._in_order_of_deletion(folder):
            if names and shadow and not self.entries(shadow):
                return
            map_parallel(self._service.delete, names, 2 * self.threads)
        self.delete_empty_folders(folder)

    def copy_tree(self, folder: str, destination: str) -> None:
        start, target, marker = len(self._prefix(folder)), self._prefix(destination), self._name(join(folder, MARKER))
        if self.entries(destination):
            raise FileExistsError(errno.EEXIST, "File exists", self.path(destination))
        if not self.entries(folder):
            raise FileNotFoundError(errno.ENOENT, "No such folder", self.path(folder))

        def copy(objects: list[Object]) -> None:
            map_parallel(lambda one: self._service.copy(one, target + one.name[start:]), objects, self.threads)

        last = []
        for page in self._pages(folder):
            last += [one for one in page.objects if one.name == marker]
            copy([one for one in page.objects if one.name != marker])
        copy(last)

    def _name(self, key: str) -> str:
        if {".", ".."} & set(key.split("/")):  # an HTTP client or a server may resolve them
            raise StorageError(f"{self.path(key)} leads out of {self.url}, so it is left alone.")
        return join(self._root, key)

    def _prefix(self, folder: str) -> str:
        name = self._name(folder)
        return f"{name}/" if name else ""

    def _pages(self, folder: str, delimiter: str = "") -> Iterator[Page]:
        return self._service.pages(self._prefix(folder), delimiter)

    def _in_order_of_deletion(self, folder: str) -> Iterator[list[str]]:
        """Batches of object names. The marker goes first, and last our own files, which identify a leftover."""
        marker, own = self._name(join(folder, MARKER)), self._name(join(folder, _OWN_FILES))
        last: list[str] = []
        for number, page in enumerate(self._pages(folder)):
            names = [one.name for one in page.objects]
            if marker in names or (number == 0 and page.next):  # it may be on a later page
                yield [marker]
            last += [name for name in names if name.startswith(own)]
            yield [name for name in names if name != marker and not name.startswith(own)]
        yield last

    def delete_empty_folders(self, folder: str) -> None:
        prefixes = self._service.kept_folders(self._prefix(folder))
        for depth in sorted({prefix.count("/") for prefix in prefixes}, reverse=True):
            level = [prefix for prefix in prefixes if prefix.count("/") == depth]
            map_parallel(self._service.delete_folder, level, 2 * self.threads)

    def _put_file(self, key: str, file: BinaryIO, size: int, version: str | None) -> None:
        service, name = self._service, self._name(key)
        if size > PART:
            stored = service.put_in_parts(name, file, size, version)
        else:
            stored = bool(service.put(name, file.read(size), version))
        if not stored:
            self._require_same(key, file)

    def _swap(self, key: str, data: bytes, version: str | None) -> bool:
        self._last_written.pop(key, None)
        stored = self._service.put(self._name(key), data, version)
        if stored:
            if len(self._last_written) >= _REMEMBERED:
                self._last_written.clear()
            self._last_written[key] = data, stored
        return stored is not None

    def _current(self, key: str) -> tuple[bytes | None, str | None]:
        with suppress(FileNotFoundError):
            return self._service.get(self._name(key))
        return None, None

    def _require_same(self, key: str, file: BinaryIO) -> None:
        """Raises unless `key` has the bytes of `file`, as it does when a write is repeated after a lost answer."""
        start = file.seek(0)
        while self.read(key, start, _BLOCK) == (block := file.read(_BLOCK)):
            if len(block) < _BLOCK:
                return
            start += _BLOCK
        raise FileExistsError(errno.EEXIST, "File exists", self.path(key))
