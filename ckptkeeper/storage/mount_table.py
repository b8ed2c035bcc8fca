"""Which filesystem holds a path."""

from pathlib import Path
from typing import NamedTuple

import psutil


class Mount(NamedTuple):
    folder: str
    type: str
    source: str


def mount_of(path: str) -> Mount:
    """The mount that holds a real, absolute path. The path need not exist."""
    mounts = {one.mountpoint: Mount(one.mountpoint, one.fstype, one.device) for one in psutil.disk_partitions(all=True)}
    return next((mounts[str(up)] for up in (path, *Path(path).parents) if str(up) in mounts), Mount("/", "", ""))


def filesystem_type(path: str) -> str:
    """Such as "ext4"."""
    return mount_of(path).type
