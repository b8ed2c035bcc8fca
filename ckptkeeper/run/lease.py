"""Locks on a run that end with their holder, on any node, and without `flock`.

A lease is an empty file whose name says who holds it, so it can be made on a full disk. A heartbeat thread touches it
every few seconds. On the holder's machine, its process id tells at once that it has died; elsewhere the heartbeat
tells. Deleting the file supersedes the holder, who finds out at its next `check`.
"""

import functools
import os
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ckptkeeper.errors import CheckpointError, InsufficientDisk, RunLocked
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.run.layout import LOCKS
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, join
from ckptkeeper.storage.mounted import cache_seconds
from ckptkeeper.threads import try_start

WRITER, EDITOR, READER, WATCHER = "writer", "editor", "reader", "watcher"

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 12.0
"""A holder that is watched for this long without a heartbeat is dead."""
EXPIRY_SECONDS = 120.0
"""So is one whose last heartbeat is this old. The margin is for clocks that disagree.

Both are longer on a mount that shows heartbeats late.
"""

_NAME = re.compile(r"([a-z0-9-]+)~([^~]*)~([0-9]{1,9})~([0-9]{1,12})~([0-9a-f]{8})~([0-9a-f]{8})~([0-9a-f]+)")
_JITTER = random.SystemRandom()  # leaves the user's seeded generator alone

_held: dict[str, "Lease"] = {}
"""This process's leases, by nonce. Any other lease with its process id was released, or taken before an `exec`."""


def reader(step: int) -> str:
    """The kind of lease that keeps `step` from being pruned."""
    return f"{READER}-{step}"


class Position(NamedTuple):
    """How far a watcher has come. The kind of its lease says so."""

    step: int
    """The first step that it has not finished with."""
    saved_ms: int | None = None
    """When the steps before that were saved, at the latest. One that is newer was saved after a rewind."""

    @property
    def kind(self) -> str:
        return "-".join(str(part) for part in (WATCHER, *self) if part is not None)

    @classmethod
    def of(cls, kind: str) -> "Position | None":
        match = re.fullmatch(rf"{WATCHER}-([0-9]+)(?:-([0-9]+))?", kind)
        return cls(*(int(part) for part in match.groups() if part)) if match else None

    def awaits(self, step: Step) -> bool:
        return step.step >= self.step or (self.saved_ms is not None and step.saved_at * 1000 > self.saved_ms)


class Holder(NamedTuple):
    """The fields of a lease file's name."""

    kind: str
    host: str
    pid: str
    started: str
    machine: str
    root: str
    """A digest of the run's path, which tells a lease that was copied along with its run."""
    nonce: str
    """A digest of the holder's command line, and then random digits."""

    @property
    def key(self) -> str:
        return join(LOCKS, "~".join(self))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self, store: Store) -> bool:
        """A quick answer that errs towards alive."""
        alive = self.process_is_alive(store)
        if alive is not None:
            return alive
        try:
            return time.time() - store.modified(self.key) < EXPIRY_SECONDS + cache_seconds(store)
        except FileNotFoundError:
            return False

    def process_is_alive(self, store: Store) -> bool | None:
        """What this machine's process table says of the holder. None leaves the decision to the heartbeat."""
        if self.machine != _machine():
            return None
        if self.pid == str(os.getpid()) and self.nonce not in _held:
            return False
        try:
            process = psutil.Process(int(self.pid))
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            # A reused id or an `exec` changes these, but so does a step of the clock or a new process title.
            same_start = abs(process.create_time() - int(self.started)) < 2
            same_program = self.nonce.startswith(_program(process))
        except psutil.NoSuchProcess:
            processes_are_hidden = Path("/proc/self").exists() and not Path("/proc/1").exists()  # the hidepid option
            return None if processes_are_hidden else False
        except psutil.AccessDenied:
            return None
        # A suspended trainer keeps its run, but a suspended editor or reader must not hold up training.
        if same_start and same_program and self.kind == WRITER and self.root == _digest(store.url):
            return True
        return None


def holders(store: Store, kind: str | tuple[str, ...] = "") -> list[Holder]:
    """Everyone whose lease has a kind that starts with `kind`, dead or alive."""
    matches = (_NAME.fullmatch(entry.name) for entry in store.entries(LOCKS) if entry.name.startswith(kind))
    return [Holder(*match.groups()) for match in matches if match]


def live_writer(store: Store) -> Holder | None:
    return next((one for one in holders(store, WRITER) if one.is_alive(store)), None)


@contextmanager
def hold(
    store: Store, kind: str, patience: float | None = None, *, unless: tuple[type[Exception], ...] = ()
) -> Iterator[Callable[[], None]]:
    """Holds a lease for the length of a block, and releases it wherever a Ctrl-C lands.

    Args:
        store: The run.
        kind: `EDITOR`, or `reader(step)`.
        patience: How long to wait to become the only holder. With None, others may hold the same kind.
        unless: If taking the lease raises one of these, the block runs without it.

    Yields:
        A function that raises RunLocked if the lease has been lost.
    """
    lease = Lease(store, kind)
    try:
        try:
            try:
                lease.acquire(patience)
                check = lease.check
            except unless:
                check = lambda: None  # noqa: E731
            yield check
        finally:
            lease.release()
    finally:
        lease.release()  # again, in case an interrupt cut the first one short


class Lease:
    """One lock file and its heartbeat. Making the object takes nothing, so its owner can first arrange the release."""

    def __init__(self, store: Store, kind: str) -> None:
        process, host = psutil.Process(), re.sub(r"[^\w.-]", "-", socket.gethostname())[:64]
        started, nonce = str(int(process.create_time())), _program(process) + secrets.token_hex(6)
        self.holder = Holder(kind, host, str(process.pid), started, _machine(), _digest(store.url), nonce)
        self._store = store
        self._ended = False
        # Releasing this lock stops the heartbeat. Unlike an Event, a Ctrl-C cannot leave it half set.
        self._beating = threading.Lock()
        self._beating.acquire()

    @classmethod
    def exclusive(cls, store: Store, kind: str, patience: float) -> "Lease":
        """Returns the only lease of `kind`, for the caller to release. Raises RunLocked after `patience` seconds."""
        # A newer writer in one process replaces the older, even one whose opening or closing was interrupted.
        for earlier in list(_held.values()):
            if kind == earlier.holder.kind == WRITER and earlier._store.url == store.url:
                earlier.release()
        lease = cls(store, kind)
        try:
            lease.acquire(patience)
            return lease
        except BaseException:
            lease.release()
            raise

    def acquire(self, patience: float | None) -> None:
        """With `patience`, waits to be the only holder. Two who announce themselves together both step back."""
        if patience is None:
            self._announce()
        else:
            self._compete(patience)
        try_start(self._beat, daemon=True)

    def check(self) -> None:
        """Raises RunLocked if the lease was released, or has been superseded."""
        if self._ended or not self._is_there():
            others = holders(self._store, self.holder.kind)
            why = f"{others[0]} has taken over" if others else "its lock file has gone"
            raise RunLocked(
                f"This process no longer holds {self._store.url}: {why}. "
                "It can neither save nor delete there. Stop it, or open the run again."
            )

    def release(self) -> None:
        """Never raises, and may be called again."""
        self._ended = True
        with suppress(RuntimeError):
            self._beating.release()
        self._withdraw()

    def _is_there(self) -> bool:
        with suppress(FileNotFoundError):
            self._store.read(self.holder.key)  # NFS or a mounted bucket may answer `exists` from a cache
            return True
        return False

    def _compete(self, patience: float) -> None:
        store, kind = self._store, self.holder.kind
        deadline, pause = time.monotonic() + patience, 0.01
        watched: dict[Holder, _Heartbeat] = {}
        if kind == EDITOR:  # it seldom has a rival, so it saves a round trip by trying before it looks
            with suppress(InsufficientDisk):
                if self._try_alone():
                    return
        while True:
            rivals = _live_holders(store, kind, watched)
            if not rivals and self._try_alone():
                return
            certain = [rival for rival, is_certain in rivals.items() if is_certain]
            if certain and time.monotonic() >= deadline:
                raise RunLocked(
                    f"{store.url} is being written by {certain[0]}, which is still running after {patience:.0f} s. "
                    "Stop that job, or train in another folder. To only read the run, use ckptkeeper.load."
                )
            time.sleep(_JITTER.uniform(0.5, 1) * pause)
            pause = min(2 * pause, 0.5)

    def _try_alone(self) -> bool:
        self._announce()
        if holders(self._store, self.holder.kind) == [self.holder]:
            return True
        self._withdraw()
        # A rival that saw this name may still delete it, so the next try has another.
        self.holder = Lease(self._store, self.holder.kind).holder
        return False

    def _announce(self) -> None:
        _held[self.holder.nonce] = self
        # A mount that caches listings asks its server about a file only when there is something in it to read.
        self._store.write(self.holder.key, b"\n" if cache_seconds(self._store) > BEAT_SECONDS else b"")

    def _withdraw(self) -> None:
        # A forked child that unwinds must not give up its parent's lease.
        if self.holder.nonce in _held and self.holder.pid == str(os.getpid()):
            with suppress(CheckpointError):  # a file that stays has no heartbeat, and expires
                self._store.delete(self.holder.key)
            _held.pop(self.holder.nonce, None)

    def _beat(self) -> None:
        while not self._beating.acquire(timeout=BEAT_SECONDS):
            try:
                self._store.touch(self.holder.key)
            except FileNotFoundError:
                self._ended = True
                return
            except CheckpointError:
                continue


class _Heartbeat(NamedTuple):
    """What a waiting process has seen of another's lease."""

    touched: float
    seen_at: float
    """When that time was first seen, on this process's own clock."""
    has_changed: bool


def _live_holders(store: Store, kind: str, watched: dict[Holder, _Heartbeat]) -> dict[Holder, bool]:
    """Deletes the leases of the dead. Returns the other holders, each with whether it is certainly alive."""
    live, lag = {}, cache_seconds(store)
    for holder in holders(store, kind):
        with suppress(FileNotFoundError):
            alive = certain = holder.process_is_alive(store)
            if alive is None:
                touched, now = store.modified(holder.key), time.monotonic()
                if holder not in watched or watched[holder].touched != touched:
                    watched[holder] = _Heartbeat(touched, now, has_changed=holder in watched)
                beat = watched[holder]
                silence, age = now - beat.seen_at, time.time() - touched
                alive = silence < SILENCE_SECONDS + lag and (beat.has_changed or age < EXPIRY_SECONDS + lag)
                certain = beat.has_changed and silence < 2 * BEAT_SECONDS
            if alive:
                live[holder] = bool(certain)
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


def _program(process: psutil.Process) -> str:
    return _digest(" ".join(process.cmdline()))


def _digest(text: str) -> str:
    return f"{crc32c(os.fsencode(text)):08x}"
