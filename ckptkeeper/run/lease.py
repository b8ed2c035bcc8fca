"""Claims on a run that end with their holder, on any node, and without `flock`.

A lease is an empty file whose name says who holds it, so it can be made on a full disk. The holder touches it every
few seconds. On the holder's machine its process id tells at once that it has died; elsewhere the touches tell.
Deleting the file supersedes the holder, who finds out at its next `check`.
"""

import functools
import os
import random
import re
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ckptkeeper.errors import CheckpointError, RunLocked
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.run.layout import LOCKS
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import try_start

WRITER, EDITOR, READER = "writer", "editor", "reader"

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 12.0
"""A holder that is watched for this long without a touch is dead."""
EXPIRY_SECONDS = 120.0
"""So is one whose last touch is this old. The margin is for clocks that disagree."""

_NAME = re.compile(r"([a-z0-9-]+)~([^~]*)~([0-9]{1,9})~([0-9]{1,12})~([0-9a-f]{8})~([0-9a-f]{8})~([0-9a-f]+)")

_released: set[str] = set()
"""The nonces of this process's leases whose files could not be removed."""


def reader(step: int) -> str:
    return f"{READER}-{step}"


class Holder(NamedTuple):
    kind: str
    host: str
    pid: str
    started: str
    machine: str
    root: str
    """Tells a lease that was copied along with its run from one that is held on this folder."""
    nonce: str

    @property
    def key(self) -> str:
        return join(LOCKS, "~".join(self))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def runs_here(self, store: Store) -> bool | None:
        """Whether the holder lives, or None if this machine cannot tell."""
        if self.machine != _machine():
            return None
        if self.nonce in _released:
            return False
        try:
            process = psutil.Process(int(self.pid))
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            same_process = abs(process.create_time() - int(self.started)) < 2  # a step of the clock changes it too
        except psutil.NoSuchProcess:
            return None if Path("/proc/self").exists() and not Path("/proc/1").exists() else False  # hidepid
        except psutil.AccessDenied:
            return None
        # A suspended trainer keeps its run, but a suspended editor or reader must not hold up training.
        return True if same_process and self.kind == WRITER and self.root == _digest(store.url) else None

    def is_alive(self, store: Store) -> bool:
        """A quick answer that errs towards alive."""
        if (alive := self.runs_here(store)) is not None:
            return alive
        try:
            return time.time() - store.modified(self.key) < EXPIRY_SECONDS
        except FileNotFoundError:
            return False


def holders(store: Store, kind: str = "") -> list[Holder]:
    """Everyone whose lease has a kind that starts with `kind`, dead or alive."""
    matches = (_NAME.fullmatch(entry.name) for entry in store.entries(LOCKS) if entry.name.startswith(kind))
    return [Holder(*match.groups()) for match in matches if match]


class Lease:
    def __init__(self, store: Store, kind: str) -> None:
        """Announces this process, whoever else holds the same kind."""
        host = re.sub(r"[^\w.-]", "-", socket.gethostname())[:64]
        started = str(int(psutil.Process().create_time()))
        self.holder = Holder(
            kind, host, str(os.getpid()), started, _machine(), _digest(store.url), secrets.token_hex(6)
        )
        self.ended = threading.Event()
        self._store = store
        store.write(self.holder.key, b"")
        try_start(self._beat, daemon=True)

    @classmethod
    def exclusive(cls, store: Store, kind: str, patience: float) -> "Lease":
        """Becomes the only holder of `kind`. Two who announce themselves together both see that, and try again."""
        deadline = time.monotonic() + patience
        watched: dict[Holder, tuple[float, float, bool]] = {}
        pause = 0.01
        while True:
            if not (rivals := _live_holders(store, kind, watched)):
                lease = cls(store, kind)
                with ExitStack() as retreat:
                    retreat.callback(lease.release)
                    if holders(store, kind) == [lease.holder]:
                        retreat.pop_all()
                        return lease
            elif time.monotonic() >= deadline and (known := [rival for rival, sure in rivals if sure]):
                raise RunLocked(
                    f"{store.url} is being written by {known[0]}, which is still running after {patience:.0f} s. "
                    "Stop that job, or train in another folder. To only read the run, use ckptkeeper.load."
                )
            time.sleep(random.SystemRandom().uniform(0.5, 1) * pause)  # leaves the user's seeded generator alone
            pause = min(2 * pause, 0.5)

    def check(self) -> None:
        if self.ended.is_set() or not self._store.exists(self.holder.key):
            successor = next(iter(holders(self._store, self.holder.kind)), None)
            raise RunLocked(
                f"This process no longer holds {self._store.url}: "
                f"{f'{successor} has taken over' if successor else 'its lock file has gone'}. "
                "It can neither save nor delete there. Stop it, or open the run again."
            )

    def release(self) -> None:
        self.ended.set()
        if self.holder.pid == str(os.getpid()):  # a forked child that unwinds must not give up its parent's lease
            try:
                self._store.delete(self.holder.key)
            except CheckpointError:
                _released.add(self.holder.nonce)

    def _beat(self) -> None:
        while not self.ended.wait(BEAT_SECONDS):
            try:
                self._store.touch(self.holder.key)
            except FileNotFoundError:
                self.ended.set()
            except CheckpointError:
                continue


def _live_holders(
    store: Store, kind: str, watched: dict[Holder, tuple[float, float, bool]]
) -> list[tuple[Holder, bool]]:
    """Clears out the dead. Returns the others, each with whether it is surely alive.

    `watched` carries, from call to call, each one's last touch, when we first saw that, and whether we saw a change.
    """
    live = []
    for holder in holders(store, kind):
        with suppress(FileNotFoundError):
            alive = sure = holder.runs_here(store)
            if alive is None:
                touched, now = store.modified(holder.key), time.monotonic()
                if watched.setdefault(holder, (touched, now, False))[0] != touched:
                    watched[holder] = touched, now, True
                _, since, sure = watched[holder]
                alive = now - since < SILENCE_SECONDS and (sure or time.time() - touched < EXPIRY_SECONDS)
                sure = sure and now - since < 2 * BEAT_SECONDS
            if alive:
                live.append((holder, bool(sure)))
            else:
                store.delete(holder.key)
    return live


@functools.cache
def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    try:
        return _digest(Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid"))
    except OSError:
        return _digest(socket.gethostname())


def _digest(text: str) -> str:
    return f"{crc32c(os.fsencode(text)):08x}"
