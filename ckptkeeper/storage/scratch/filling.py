"""The room that one save takes in scratch, and the copies that it leaves there."""

import os
import shutil
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckptkeeper.storage import uncached
from ckptkeeper.storage.scratch.copies import NEWEST, PENDING, copies_in, delete


class Filling:
    """Older copies stay until their room is needed, so that a job that is killed during a save still finds them.

    Args:
        folder: This process's own.
        older: The copies that may be deleted for room, with their sizes, in the order in which they go.
        limit: The most that they and the new files may take together.
        leave_free: How much of the disk must stay free. It is read anew each time, since other jobs write there too.
    """

    def __init__(self, folder: Path, older: dict[Path, int], limit: int, leave_free: int) -> None:
        self.folder = folder
        self._older, self._limit, self._leave_free = OrderedDict(older), limit, leave_free
        self._used = sum(older.values())
        self._kept: set[Path] = set()
        self._lock = threading.Lock()
        self.fault: str | None = None
        """Set if the disk has lost data, so that it is not used again."""

    def keep(self, names: Iterable[str]) -> None:
        """Makes copies of the last step's files a part of the new one. They are the last to give up their room."""
        with self._lock:
            for path in (self.folder / NEWEST / name for name in names):
                if path in self._older:
                    self._older.move_to_end(path)
                    self._kept.add(path)

    def reserve(self, size: int, *, before_kept: bool = False) -> bool:
        """Makes room for `size` bytes if it can. With `before_kept`, even the copies that `keep` named give way."""
        with self._lock, suppress(OSError):
            while self._used + size > self._limit or shutil.disk_usage(self.folder).free - size < self._leave_free:
                path = next(iter(self._older), None)
                if path is None or (path in self._kept and not before_kept):
                    return False
                delete([path])
                self._used -= self._older.pop(path)
            self._used += size
            return True
        return False

    def release(self, size: int) -> None:
        with self._lock:
            self._used -= size

    def add(self, name: str, data: memoryview) -> None:
        """Writes a copy, if there is room for it. It needs no sync, since it is checked when it is read."""
        if not self.reserve(len(data)):
            return
        path = self.folder / PENDING / name
        try:
            with open(path, "wb", buffering=0) as file:
                uncached.write(file.fileno(), data)
        except OSError:
            delete([path])
            self.release(len(data))

    def finish(self) -> None:
        """Call once the step is committed. Its copies replace those of the last one."""
        delete(copies_in(self.folder / NEWEST).keys() - self._kept)
        for path in copies_in(self.folder / PENDING):
            with suppress(OSError):
                os.replace(path, self.folder / NEWEST / path.name)
