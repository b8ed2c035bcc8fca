"""The commit protocol: how a folder appears whole or not at all, and how it goes away again.

While a folder is being written or deleted, a second folder beside it, its *shadow*, marks it as unfinished. The caller
names the shadow. A new shadow holds an empty file, the *claim*. Deleting the claim cancels the commit, which is how a
new writer stops one that it has superseded.

Filesystems commit by rename, and buckets by marker, mounted or not. Each store offers the right one as `store.commits`.
"""

import errno
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from ckptkeeper.errors import InsufficientDisk, StorageError
from ckptkeeper.storage.base import MARKER, FileOperations, join

CLAIM = "ckptkeeper-claim"
_PLACEHOLDER = "ckptkeeper-withdrawn"
"""A bucket has no empty folders, so a shadow that must exist without a claim holds this file."""

S = TypeVar("S", bound=FileOperations, covariant=True)


class Commits(ABC, Generic[S]):
    """What both protocols offer. Whenever only a part of a folder is there, its shadow exists."""

    others_rename = False
    """Stock Orbax and release 0.1.0 commit by rename on a mount, so there a whole folder may lack `missing_file`."""

    def __init__(self, store: S) -> None:
        self._store = store

    @abstractmethod
    def begin(self, folder: str, shadow: str) -> str:
        """Puts a claim in `shadow`, and returns where to write the files that will become `folder`."""

    @abstractmethod
    def is_blocked(self, folder: str) -> bool:
        """Whether someone else's files would stop `publish` from creating `folder`."""

    @abstractmethod
    def publish(self, folder: str, shadow: str) -> None:
        """Durably turns what was written since `begin` into `folder`, marker last, and removes `shadow`.

        Raises FileNotFoundError if the claim has gone.
        """

    @abstractmethod
    def missing_file(self, names: Collection[str]) -> str | None:
        """The file whose absence from a folder's `names` proves that it is not committed, or None."""

    @abstractmethod
    def withdraw(self, folder: str, shadow: str) -> list[str]:
        """Quickly uncommits `folder`, marker first, and returns the folders left to delete, in order."""

    @abstractmethod
    def reinstate(self, folder: str, shadow: str, witness: str) -> None:
        """Undoes `withdraw`. If someone has deleted the folder's file `witness` meanwhile, it stays withdrawn."""

    @abstractmethod
    def move(self, folder: str, destination: str, shadow: str) -> None:
        """Durably gives a committed folder a new name. At every instant, one of the two names has all of it."""

    @abstractmethod
    def discard(self, remnants: Sequence[str], shadows: Sequence[str], new_shadow: str, *, is_save: bool) -> None:
        """Deletes an unfinished folder, so that a superseded writer that wakes up cannot publish half of it.

        Args:
            remnants: The folder under its final name, if a part of it is there.
            shadows: Its shadows, at least one.
            new_shadow: An unused name for another shadow of the same folder.
            is_save: False if this is known to be an interrupted deletion, which nobody would publish.
        """

    def _delete(self, remnants: Sequence[str], shadows: Sequence[str]) -> None:
        self._delete_remnants(remnants, shadows[-1])
        for shadow in shadows:
            self._store.delete_tree(shadow)

    def _delete_remnants(self, remnants: Sequence[str], shadow: str) -> None:
        for remnant in remnants:
            if not self._store.exists(join(remnant, MARKER)):  # with a marker, it has been saved again since
                self._store.delete_tree(remnant, shadow)


class Filesystem(FileOperations, Protocol):
    def rename(self, folder: str, destination: str) -> None:
        """Renames a folder durably."""

    def unlink(self, key: str) -> None:
        """Removes a file, or raises FileNotFoundError."""


class ByRename(Commits[Filesystem]):
    """Files are written into the shadow, and renaming it is the commit."""

    def begin(self, folder: str, shadow: str) -> str:
        self._store.write(join(shadow, CLAIM), b"")
        return shadow

    def is_blocked(self, folder: str) -> bool:
        return bool(self._store.entries(folder))

    def publish(self, folder: str, shadow: str) -> None:
        self._store.unlink(join(shadow, CLAIM))
        self._store.rename(shadow, folder)
        with suppress(InsufficientDisk):  # with its shadow gone, the folder is committed even without the marker
            self._store.write(join(folder, MARKER), b"")

    def missing_file(self, names: Collection[str]) -> str | None:
        return None

    def withdraw(self, folder: str, shadow: str) -> list[str]:
        self._store.delete(join(folder, MARKER))
        self._store.rename(folder, shadow)
        return [shadow]

    def reinstate(self, folder: str, shadow: str, witness: str) -> None:
        self._store.rename(shadow, folder)
        self._store.write(join(folder, MARKER), b"")

    def move(self, folder: str, destination: str, shadow: str) -> None:
        self._store.rename(folder, destination)

    def discard(self, remnants: Sequence[str], shadows: Sequence[str], new_shadow: str, *, is_save: bool) -> None:
        if remnants:  # a rename that copies was interrupted, so the claim has already gone
            self._delete(remnants, shadows)
            return
        for shadow in shadows:
            with suppress(FileNotFoundError):  # a prune from the command line may have just deleted it
                self.withdraw(shadow, new_shadow)
            self._store.delete_tree(new_shadow)


class ObjectStore(FileOperations, Protocol):
    def copy_tree(self, folder: str, destination: str) -> None:
        """Copies a folder inside the service, marker last."""

    def delete_empty_folders(self, folder: str) -> None:
        """Removes `folder` if it is empty, on a service that keeps empty folders."""


class ByMarker(Commits[ObjectStore]):
    """Files are written where they will stay, and writing the marker is the commit. Stock Orbax does the same."""

    def begin(self, folder: str, shadow: str) -> str:
        self._store.write(join(shadow, CLAIM), b"")
        return folder

    def is_blocked(self, folder: str) -> bool:
        return False

    def publish(self, folder: str, shadow: str) -> None:
        store, claim, marker = self._store, join(shadow, CLAIM), join(folder, MARKER)
        store.modified(claim)  # raises if it has gone
        store.write(marker, b"")
        # A successor may have cleared the folder between those two requests.
        if not store.exists(claim) and all(entry.name == MARKER for entry in store.entries(folder)):
            store.delete(marker)
            raise FileNotFoundError(errno.ENOENT, "No such file", store.path(claim))
        with suppress(StorageError):  # the folder is committed, and its shadow is only a leftover
            store.delete(claim)
            store.delete_empty_folders(shadow)

    def missing_file(self, names: Collection[str]) -> str | None:
        return None if MARKER in names else MARKER

    def withdraw(self, folder: str, shadow: str) -> list[str]:
        self._store.write(join(shadow, _PLACEHOLDER), b"")
        self._store.delete(join(folder, MARKER))
        return [folder, shadow]

    def reinstate(self, folder: str, shadow: str, witness: str) -> None:
        if self._store.entries(shadow) and self._store.exists(join(folder, witness)):
            self._store.write(join(folder, MARKER), b"")

    def move(self, folder: str, destination: str, shadow: str) -> None:
        self._store.copy_tree(folder, destination)
        self.withdraw(folder, shadow)
        self._store.delete_tree(folder, shadow)
        self._store.delete_tree(shadow)

    def discard(self, remnants: Sequence[str], shadows: Sequence[str], new_shadow: str, *, is_save: bool) -> None:
        if not is_save:
            self._delete(remnants, shadows)
            return
        # The new shadow stays, without a claim, so that files that arrive late are a leftover too.
        for shadow in shadows:
            self.withdraw(shadow, new_shadow)
            self._store.delete_tree(shadow)
        self._delete_remnants(remnants, new_shadow)


class Store(FileOperations, Protocol):
    """File operations, and the commit protocol that suits them."""

    @property
    def commits(self) -> Commits[FileOperations]: ...

    def split(self) -> tuple["Store", str]:
        """The store one folder up, and this root's name in it. The name is empty at the top."""
