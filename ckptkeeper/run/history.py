"""Bounded logs beside the checkpoints: what happened to the run, and how its memory went."""

import logging
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from ckptkeeper.errors import CheckpointError, StorageError
from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.run.layout import PRIVATE
from ckptkeeper.storage import Store, join

log = logging.getLogger("ckptkeeper")

SEGMENT_ENTRIES = 100
SEGMENTS = 200
_ENTRY_LIMIT = DOCUMENT_LIMIT // (SEGMENT_ENTRIES + 1)  # so that a full segment can be read back


class History:
    """A log in segment files. Each process fills segments of its own, so that it needs no lock and no appending.

    The log is only bookkeeping, so `add` and `flush` never raise.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._folder = store, join(PRIVATE, name)
        self._lock = threading.Lock()
        self._entries: list[bytes] = []
        """The current segment's entries, and any after it that are still to be written."""
        self._key = ""
        self._stored: bytes | None = None
        """The current segment's content, or None if it has no file yet."""
        self._dirty = self._failing = False

    def add(self, kind: str, **details: Any) -> None:
        """Keeps an entry for the next flush. A detail that is too large, or is not JSON, is left out."""
        entry: dict[str, Any] = {"time": round(time.time(), 3), "kind": kind}
        for name, value in details.items():
            if isinstance(value, str):  # an error may quote a path that is not UTF-8
                value = value.encode(errors="backslashreplace").decode()
            with suppress(TypeError, ValueError, RecursionError):
                if len(msgspec.json.encode(entry | {name: value})) <= _ENTRY_LIMIT:
                    entry[name] = value
        with self._lock:
            self._entries.append(msgspec.json.encode(entry))
            del self._entries[: -SEGMENT_ENTRIES * SEGMENTS]
            self._dirty = True

    def flush(self) -> None:
        """Writes the new entries. What cannot be written is kept for the next flush, with one warning."""
        with self._lock:
            try:
                while self._dirty:
                    self._write_segment()
                self._failing = False
            except (CheckpointError, OSError) as error:
                if not self._failing:
                    log.warning("The run's history could not be written. Its checkpoints are not affected. %s", error)
                self._failing = True

    def read(self) -> list[dict[str, Any]]:
        """Every entry that can be read, oldest first. Each has a `time` and a `kind`."""
        entries = []
        for key in self._segments():
            with suppress(FileNotFoundError, StorageError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                if key.endswith(".json"):
                    entries += msgspec.json.decode(self._store.read(key, 0, DOCUMENT_LIMIT), type=list[dict[str, Any]])
        valid = [e for e in entries if isinstance(e.get("time"), int | float) and isinstance(e.get("kind"), str)]
        return sorted(valid, key=lambda entry: entry["time"])

    def _write_segment(self) -> None:
        if self._stored is None:
            for oldest in self._segments()[: 1 - SEGMENTS]:
                self._store.delete(oldest)
            self._key = join(self._folder, f"{time.time_ns():020}-{secrets.token_hex(3)}.json")
        data = b"[" + b",".join(self._entries[:SEGMENT_ENTRIES]) + b"]"
        if not self._store.replace(self._key, data, self._stored):
            self._store.delete(self._key)  # if an interrupted flush wrote it, its entries must not appear twice
            self._stored = None
        elif len(self._entries) >= SEGMENT_ENTRIES:
            del self._entries[:SEGMENT_ENTRIES]
            self._stored, self._dirty = None, bool(self._entries)
        else:
            self._stored, self._dirty = data, False

    def _segments(self) -> list[str]:
        files = [entry.name for entry in self._store.entries(self._folder) if not entry.is_folder]
        return [join(self._folder, name) for name in sorted(files)]
