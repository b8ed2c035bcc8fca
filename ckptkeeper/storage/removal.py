"""Removing a tree of local folders, several files at a time where each operation waits for a server."""

import os
from contextlib import suppress

from ckptkeeper.threads import map_parallel


def remove_tree(path: str, threads: int) -> list[OSError]:
    """Removes as much of a folder as it can, and returns the failures.

    Like `shutil.rmtree` it works through descriptors, so a link that appears meanwhile is not followed.
    """
    failures: list[OSError] = []

    def remove_entry(name: str, is_folder: bool, parent: int | None, threads: int) -> None:
        try:
            with suppress(FileNotFoundError):
                if is_folder:
                    empty(os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent), threads)
                (os.rmdir if is_folder else os.unlink)(name, dir_fd=parent)
        except OSError as error:
            failures.append(error)

    def empty(folder: int, threads: int) -> None:
        try:
            with os.scandir(folder) as found:
                entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in found]
            share = threads // max(1, sum(is_folder for _, is_folder in entries))
            map_parallel(lambda entry: remove_entry(*entry, folder, share), entries, threads if threads > 1 else 0)
        finally:
            os.close(folder)

    remove_entry(path, True, None, threads)
    return failures
