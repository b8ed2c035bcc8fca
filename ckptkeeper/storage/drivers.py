"""What is known of the programs that mount a bucket as a folder, and a trial of what a mount can do."""

import os
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptkeeper.errors import StorageError
from ckptkeeper.storage.mount_table import Mount


@dataclass(frozen=True, eq=False)
class Driver:
    cache_seconds: float
    """How old a file's time may be after its folder has been listed and it has been opened, with default options."""
    is_bucket: bool = True
    """Otherwise it commits by rename, which keeps unfinished steps out of stock Orbax's sight."""


TRIAL = ".ckptkeeper-trial-"
"""Starts the name of a file that exists only for a moment, and that listings leave out."""

GCSFUSE, MOUNTPOINT = Driver(0), Driver(1)
_UNKNOWN = Driver(120, is_bucket=False)
_DRIVERS = {
    "gcsfuse": GCSFUSE,
    "mountpoint-s3": MOUNTPOINT,
    "s3fs": Driver(1),
    "goofys": Driver(60),
    "geesefs": Driver(60),
    "blobfuse": Driver(120),
    "blobfuse2": Driver(120),
    "rclone": Driver(300),
}
_FILESYSTEMS = {"bindfs", "ceph-fuse", "fuse-overlayfs", "glusterfs", "juicefs", "mergerfs", "mfs"}
"""These use FUSE, and are whole filesystems."""
_GCSFUSE_SIZE = (2**33, 2**50)
"""The blocks and inodes that gcsfuse reports for every bucket."""


def driver_of(mount: Mount) -> Driver | None:
    """None for an ordinary filesystem. Any FUSE filesystem that is not known to be one may be a bucket."""
    kind, _, subtype = mount.type.partition(".")
    name = subtype or mount.source
    if kind != "fuse":
        return None
    if name in _DRIVERS:
        return _DRIVERS[name]
    with suppress(OSError):  # GKE's CSI driver gives gcsfuse no subtype, and the bucket as its source
        stats = os.statvfs(mount.folder)
        if (stats.f_blocks, stats.f_files) == _GCSFUSE_SIZE:
            return GCSFUSE
    return None if name in _FILESYSTEMS else _UNKNOWN


def refusal(mount: Mount, path: str, problem: str) -> StorageError:
    """The error for a mount that cannot hold checkpoints. The mount table does not name its bucket."""
    scheme = "s3" if driver_of(mount) is MOUNTPOINT else "SCHEME"
    url = f"{scheme}://BUCKET/{os.path.relpath(path, mount.folder)}".removesuffix("/.")
    return StorageError(
        f"Nothing is written to {path}, because the mount at {mount.folder} {problem}. Use the bucket's URL, {url}, "
        f"where {scheme}://BUCKET is what is mounted there, or use another folder."
    )


def try_out(mount: Mount, root: str, folder: str, *, renames_folders: bool) -> bool:
    """Raises unless `folder` allows what a run needs. Returns whether a file's time can be set there."""
    first, second, inner, renamed = (Path(folder, TRIAL + secrets.token_hex(6)) for _ in range(4))
    try:
        first.write_bytes(b"1")
        second.write_bytes(b"2")
        action = "replace or delete a file"
        try:
            os.replace(first, second)
            keeps_times = _keeps_times(second)
            if not keeps_times:
                second.write_bytes(b"3")
            second.unlink()
            if renames_folders:
                action = "rename a folder"
                inner.mkdir()
                (inner / "file").write_bytes(b"4")
                os.rename(inner, renamed)
        except OSError as error:
            raise refusal(mount, root, f"cannot {action} ({error.strerror})") from None
        return keeps_times
    finally:
        for path in (first, second, inner, renamed):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()


def _keeps_times(file: Path) -> bool:
    """Some mounts refuse to set a time, and others ignore it."""
    with suppress(OSError):
        earlier = int(file.stat().st_mtime) - 3600
        os.utime(file, (earlier, earlier))
        return file.stat().st_mtime == earlier
    return False
