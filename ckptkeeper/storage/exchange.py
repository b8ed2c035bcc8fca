"""Swapping two folders in one atomic step, which Linux's local filesystems can do."""

import ctypes
import os
import sys

from ckptkeeper.storage.commits import Store
from ckptkeeper.storage.mounted import MountedStore

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def exchange(store: Store, folder: str, other: str) -> bool:
    """Durably gives each folder the other's name. False if nothing was changed, as on NFS or in a bucket."""
    first, second = store.local_path(folder), store.local_path(other)
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    # A mounted bucket might ignore the flag, and rename one folder into the other.
    if not (first and second and rename) or isinstance(store, MountedStore):
        return False
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE):
        return False
    store.sync([])
    return True
