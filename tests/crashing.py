"""A model of what a crash leaves on disk, kept at the level of the system calls that change it.

A file's bytes are durable once that file is synced, and a folder's names once that folder is. Nothing else is assumed.
"""

import os
import random
import stat
import threading
from contextlib import contextmanager
from typing import NamedTuple

import pytest

CALLS = ("open", "write", "writev", "fsync", "mkdir", "rename", "replace", "link", "unlink", "rmdir")


class Crash(NamedTuple):
    after: str
    kind: str
    tree: dict
    """Names to bytes, or to trees."""
    facts: dict
    """What the program had been promised by then."""

    def leave_in(self, folder):
        def write(path, tree):
            path.mkdir()
            for name, content in tree.items():
                write(path / name, content) if isinstance(content, dict) else (path / name).write_bytes(content)

        write(folder, self.tree)


class Disk:
    """Watches a folder, all of whose present content is durable, and collects every distinct crash."""

    def __init__(self, root, skip_sync=lambda path: False, only_call=None):
        self.facts, self.calls = {}, 0
        self._root, self._skip_sync, self._only_call = str(root), skip_sync, only_call
        self._open, self._lock, self._random = os.open, threading.RLock(), random.Random(0)
        self._held, self._crashes = {}, {}

    @property
    def crashes(self):
        return list(self._crashes.values())

    @contextmanager
    def watching(self):
        self._durable = self._look()
        try:
            with pytest.MonkeyPatch.context() as patch:
                for name in CALLS:
                    patch.setattr(os, name, self._watched(name, getattr(os, name)))
                yield self
        finally:
            for descriptor in self._held.values():
                os.close(descriptor)

    def promise(self, **facts):
        with self._lock:
            self.facts = self.facts | facts
            self._collect("the call returned", self._look())

    def _watched(self, name, real):
        def call(*args, **kwargs):
            if name == "open" and not args[1] & os.O_CREAT:
                return real(*args, **kwargs)
            with self._lock:
                result = None if name == "fsync" else real(*args, **kwargs)
                path = os.readlink(f"/proc/self/fd/{args[0]}") if isinstance(args[0], int) else str(args[0])
                if (path.startswith(self._root) or "dir_fd" in kwargs) and "/locks/" not in path:
                    self.calls += 1
                    if (
                        self._only_call is not None
                        and self.calls != self._only_call
                        and (name != "fsync" or self._crashes)
                    ):
                        return result
                    live = self._look()
                    if name == "fsync" and not self._skip_sync(path) and (inode := os.fstat(args[0]).st_ino) in live:
                        self._durable[inode] = live[inode]
                    if self._only_call in (None, self.calls):
                        self._collect(f"{name}({path.removeprefix(self._root)})", live)
                return result

        return call

    def _look(self):
        """By inode: a file's bytes, or a folder's names and their inodes."""
        nodes = {}

        def visit(path):
            info = os.lstat(path)
            if info.st_ino not in self._held:  # an inode that is held open is never used again
                self._held[info.st_ino] = self._open(path, os.O_RDONLY)
            if stat.S_ISDIR(info.st_mode):
                nodes[info.st_ino] = {name: visit(f"{path}/{name}") for name in os.listdir(path) if name != "locks"}
            else:
                nodes[info.st_ino] = os.pread(self._held[info.st_ino], info.st_size, 0)
            return info.st_ino

        self._top = visit(self._root)
        return nodes

    def _collect(self, after, live):
        def build(inode, survives):
            is_folder = stat.S_ISDIR(os.fstat(self._held[inode]).st_mode)
            synced = self._durable.get(inode, {} if is_folder else b"")
            content = live.get(inode, synced) if survives(is_folder) else synced
            return {name: build(content[name], survives) for name in sorted(content)} if is_folder else content

        kinds = {
            "a kill": lambda is_folder: True,
            "a power cut": lambda is_folder: False,
            "a power cut that keeps names but not bytes": lambda is_folder: is_folder,
            "a power cut that keeps some of each": lambda is_folder: self._random.random() < 0.5,
        }
        for kind, survives in kinds.items():
            tree = build(self._top, survives)
            self._crashes.setdefault(repr((_essence(tree), self.facts)), Crash(after, kind, tree, self.facts))


def _essence(tree):
    """Crashes that differ only in how much of a temporary file or folder is left are one case."""
    return {
        name: ("ckptkeeper-step.json" in content, bool(content))
        if "-tmp-" in name
        else _essence(content)
        if isinstance(content, dict)
        else content
        for name, content in tree.items()
        if not name.endswith(".draft")
    } | {"drafts": any(name.endswith(".draft") for name in tree)}
