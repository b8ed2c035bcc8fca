"""Which filesystem holds a path."""

from pathlib import Path

import psutil


def filesystem_type(path: str) -> str:
    """The type of the filesystem that holds a real, absolute path, such as "ext4". The path need not exist."""
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[str(up)] for up in (path, *Path(path).parents) if str(up) in kinds), "")
