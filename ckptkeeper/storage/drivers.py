"""What is known of the programs that mount a bucket as a folder, and a trial of what a mount can do."""

import os
import re
import secrets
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
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]+[a-z0-9]|_")  # "_" mounts all of a project's buckets


def driver_of(mount: Mount) -> Driver | None:
    """None for an ordinary filesystem. Any FUSE filesystem that is not known to be one may be a bucket."""
    kind, _, subtype = mount.type.partition(".")
    name = subtype or mount.source
    if kind != "fuse" or name in _FILESYSTEMS:
        return None
    # GKE's CSI driver gives gcsfuse no subtype, and the bucket as its source.
    return _DRIVERS.get(name, GCSFUSE if not subtype and _BUCKET.fullmatch(name) else _UNKNOWN)


def refusal(mount: Mount, path: str, problem: str) -> StorageError:
    """The error for a mount that cannot hold checkpoints. The mount table does not name its bucket."""
    scheme = "s3" if driver_of(mount) is MOUNTPOINT else "SCHEME"
    url = f"{scheme}://BUCKET/{os.path.relpath(path, mount.folder)}".removesuffix("/.")
    return StorageError(
        f"Nothing is written to {path}, because the mount at {mount.folder} {problem}. Use the bucket's URL, {url}, "
        f"where {scheme}://BUCKET is what is mounted there, or use another folder."
    )


def try_out(mount: Mount, root: str, folder: str) -> bool:
    """Raises unless files in `folder` can be replaced and deleted. Returns whether their times can be set."""
    first, second = (Path(folder, TRIAL + secrets.token_hex(6)) for _ in range(2))
    try:
        first.write_bytes(b"1")
        second.write_bytes(b"2")
        try:
            os.replace(first, second)
            keeps_times = _keeps_times(second)
            if not keeps_times:
                second.write_bytes(b"3")
            second.unlink()
        except OSError as error:
            raise refusal(mount, root, f"cannot replace or delete a file ({error.strerror})") from None
        return keeps_times
    finally:
        for file in (first, second):
            with suppress(OSError):
                file.unlink()


def _keeps_times(file: Path) -> bool:
    """Some mounts refuse to set a time, and others ignore it."""
    with suppress(OSError):
        earlier = int(file.stat().st_mtime) - 3600
        os.utime(file, (earlier, earlier))
        return file.stat().st_mtime == earlier
    return False
