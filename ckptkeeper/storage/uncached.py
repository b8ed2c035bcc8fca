"""Reading and writing local files without leaving them in the page cache, where they count against a cgroup."""

import errno
import fcntl
import os
import sys
from collections.abc import Callable

from ckptkeeper.units import KiB

_BLOCK = 4 * KiB
_DIRECT_FROM = 256 * KiB  # smaller files are quicker through the page cache, and are synced together
_DIRECT_READ_FROM = 32 * KiB


def read_into(descriptor: int, buffer: memoryview) -> int:
    size = min(os.fstat(descriptor).st_size, len(buffer))
    done = _transfer_directly(os.readv, descriptor, buffer) if size >= _DIRECT_READ_FROM else 0
    if done < size:
        while done < size and (count := os.preadv(descriptor, [buffer[done:]], done)):
            done += count
        drop_from_cache(descriptor)
    return done


def read_range(descriptor: int, start: int, size: int, buffer: memoryview) -> memoryview:
    """Reads the blocks round a range into `buffer`, and returns the range. It is short if that cannot be done."""
    lead = start % _BLOCK
    os.lseek(descriptor, start - lead, os.SEEK_SET)
    blocks = buffer[: lead + size + _BLOCK - 1]
    done = _transfer_directly(os.readv, descriptor, blocks) if size >= _DIRECT_READ_FROM else 0
    return buffer[lead : min(done, lead + size)]


def write(descriptor: int, data: memoryview) -> None:
    """Writes the whole of a new file."""
    done = _transfer_directly(os.writev, descriptor, data) if len(data) >= _DIRECT_FROM else 0
    append(descriptor, data[done:])


def append(descriptor: int, data: memoryview) -> None:
    """Writes through the page cache, which works at any offset."""
    done = 0
    while done < len(data):
        done += os.write(descriptor, data[done:])
    if done >= _DIRECT_FROM:  # dirty pages count against the job's memory until they are written out
        os.fsync(descriptor)
        drop_from_cache(descriptor)


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        drop_from_cache(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _transfer_directly(transfer: Callable[[int, list[memoryview]], int], descriptor: int, buffer: memoryview) -> int:
    """Moves whole blocks past the page cache, and returns how many bytes. Zero if the filesystem will not."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        return transfer(descriptor, [buffer[: len(buffer) // _BLOCK * _BLOCK]])
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def drop_from_cache(descriptor: int) -> None:
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
