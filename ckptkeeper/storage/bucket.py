"""The file operations on an object store."""

import errno
import functools
import io
import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ckptkeeper.errors import StorageError
from ckptkeeper.storage.base import MARKER, Entry, File, Space, join
from ckptkeeper.storage.bulk import Bulk
from ckptkeeper.storage.commits import ByMarker
from ckptkeeper.storage.service import Object, Page, Service
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB

_OWN_FILES = "ckptkeeper-"
_BLOCK = MiB


class BucketStore:
    threads = small_file_threads = 16
    read_size = 8 * MiB  # each request waits for its first byte
    copies = 2
    can_link = False

    def __init__(self, service: Service, root: str) -> None:
        self._service, self._bulk, self._root = service, Bulk(service), root
        self.url = service.url(root)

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

    def kvstore(self, key: str) -> dict[str, Any]:
        if not self._service.suits_tensorstore(self._prefix(key) or "/"):
            raise StorageError(
                f"tensorstore, which reads stock Orbax's arrays, cannot address {self.path(key)}. Copy the step to "
                "a local folder, or to a path of only letters, digits and ._~-/"
            )
        return self._bulk.spec(retries=6) | {"path": self._prefix(key)}

    def space(self) -> Space:
        return Space()

    def entries(self, folder: str) -> list[Entry]:
        start, found = len(self._prefix(folder)), []
        for page in self._pages(folder, "/"):
            found += [Entry(one.name[start:], False) for one in page.objects]
            found += [Entry(prefix[start:-1], True) for prefix in page.prefixes]
        return [entry for entry in dict.fromkeys(found) if entry.name]  # other tools store a folder as `name/`

    def walk(self, folder: str) -> list[File]:
        start = len(self._prefix(""))
        objects = (one for page in self._pages(folder) for one in page.objects)
        return [File(one.name[start:], one.size) for one in objects if not one.name.endswith("/")]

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
        return self._bulk.read_into(self._name(key), buffer)

    def read_range(self, key: str, start: int, size: int, buffer: memoryview) -> memoryview:
        return memoryview(self.read(key, start, size))

    def write(self, key: str, data: bytes | memoryview) -> None:
        if not self._bulk.create(self._name(key), data):
            self._require_same(key, io.BytesIO(data))

    def upload(self, key: str, source: Path) -> None:
        with open(source, "rb") as file:
            if not self._service.put(self._name(key), file, source.stat().st_size, None):
                self._require_same(key, file)

    def link(self, source: str, key: str) -> bool:
        return False

    def sync(self, keys: Sequence[str]) -> None:
        """An object is durable once its write is answered."""

    def replace(self, key: str, data: bytes, expected: bytes | None) -> bool:
        content, version = self._current(key)
        if content != expected:
            return False
        stored = self._service.put(self._name(key), io.BytesIO(data), len(data), version)
        return stored or self._current(key)[0] == data  # a retry is refused if its first try landed

    def replace_from(self, key: str, file: BinaryIO, size: int) -> None:
        version = None
        with suppress(FileNotFoundError):  # an empty object has no first byte to ask for
            version = self._service.get(self._name(key), 0, 1 if self.size(key) else None)[1]
        if not self._service.put(self._name(key), file, size, version):
            self._require_same(key, file)

    def touch(self, key: str) -> None:
        content, version = self._service.get(self._name(key))
        if not self._service.put(self._name(key), io.BytesIO(content), len(content), version):
            self.modified(key)  # raises if it was deleted; otherwise someone has just written it

    def delete(self, key: str) -> None:
        self._bulk.delete(self._name(key))

    def delete_tree(self, folder: str, shadow: str | None = None) -> None:
        if not folder:
            raise StorageError(f"{self.url} is the run itself, so it is left alone.")
        for names in self._in_order_of_deletion(folder):
            if names and shadow and not self.entries(shadow):
                return
            map_parallel(self._bulk.delete, names, 2 * self.threads)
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
        page = self._service.page(self._prefix(folder), delimiter, None)
        yield page
        while page.next:
            page = self._service.page(self._prefix(folder), delimiter, page.next)
            yield page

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
        """Deepest first. Deleting `name/` does nothing to what is in it."""
        levels, level = [], [folder] if self._service.keeps_empty_folders else []
        while level:
            levels.append(level)
            listed = zip(level, map_parallel(self.entries, level, self.threads), strict=True)
            level = [join(parent, entry.name) for parent, entries in listed for entry in entries if entry.is_folder]
        for level in reversed(levels):
            map_parallel(self._bulk.delete, list(map(self._prefix, level)), self.threads)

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
