"""Where a run's bytes live: one small protocol, for local files and for object stores."""

import os

from ckptkeeper.storage.base import MARKER, Entry, File, Space, Store, join
from ckptkeeper.storage.local import LocalStore

__all__ = ["MARKER", "Entry", "File", "Location", "Space", "Store", "join", "open_store"]

Location = str | os.PathLike[str]


def open_store(location: Location) -> Store:
    """The store rooted at a folder. Creates nothing."""
    text = os.fspath(location)
    if not text.strip():
        raise ValueError("The checkpoint path is empty. Give a folder.")
    if "://" in text:
        raise ValueError(f"{text!r} is not a local path.")
    return LocalStore(text)
