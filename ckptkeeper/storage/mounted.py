"""Buckets that are mounted as folders."""

import functools
import os
from pathlib import Path

from ckptkeeper.storage import mount_table
from ckptkeeper.storage.base import MARKER, join
from ckptkeeper.storage.commits import ByRename
from ckptkeeper.storage.local import LocalStore

_BUCKET_MOUNTS = {"fuse.gcsfuse", "fuse.s3fs", "fuse.rclone", "fuse.goofys", "fuse.geesefs"}


def open_folder(root: str) -> LocalStore:
    """The store that suits the filesystem on which `root` lies."""
    store = LocalStore(root)
    return MountedBucket(root) if mount_table.filesystem_type(store.url) in _BUCKET_MOUNTS else store


class MountedBucket(LocalStore):
    @functools.cached_property
    def commits(self) -> ByRename:
        return _ByCopying(self)

    def split(self) -> tuple[LocalStore, str]:
        parent, name = os.path.split(self.url)
        return open_folder(parent), name

    def _share(self, file: int | str, bits: int) -> None:
        """A bucket has no modes."""


class _ByCopying(ByRename):
    def move(self, folder: str, destination: str, shadow: str) -> None:
        # An interrupted rename would leave a part under each name. So copy it all, marker last, and then delete.
        store, marker = self._store, join(folder, MARKER)
        for file in sorted(store.walk(folder), key=lambda file: file.key == marker):
            copy = destination + file.key.removeprefix(folder)
            store.upload(copy, Path(store.path(file.key)))
            store.sync([copy])
        self.withdraw(folder, shadow)
        store.delete_tree(shadow)
