"""A temporary file that several threads read and write in whole pages, past the page cache."""

import errno
import fcntl
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ckptkeeper.storage import uncached


class NamelessFile:
    def __init__(self, folder: Path, size: int) -> None:
        """Takes all its room on the disk at once, or raises OSError."""
        self.size, self._is_direct = size, False
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        if sys.platform == "linux":
            try:
                os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError:
                self._file.close()
                raise
            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
                self._is_direct = True

    def write(self, data: memoryview, offset: int) -> None:
        if os.pwrite(self._file.fileno(), data, offset) < len(data):
            raise OSError(errno.ENOSPC, "Only a part was written")
        if not self._is_direct:  # dirty pages count against the job's memory until they are written out
            os.fsync(self._file)
            uncached.drop_from_cache(self._file.fileno())

    def read_into(self, buffer: memoryview, offset: int) -> None:
        os.preadv(self._file.fileno(), [buffer], offset)
        if not self._is_direct:
            uncached.drop_from_cache(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError), self._file:
            self._file.truncate(0)  # a data worker that was forked meanwhile has the file open too
