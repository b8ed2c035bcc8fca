"""Bounded logs beside the checkpoints: what happened to the run, and how its memory went."""

import logging
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from ckptkeeper.errors import CheckpointError
from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.run.layout import PRIVATE
from ckptkeeper.storage import Store, join

log = logging.getLogger("ckptkeeper")

SEGMENT_ENTRIES = 100
SEGMENTS = 200


class History:
    """Each process fills segment files of its own, so that no lock and no appending is needed."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._folder = store, join(PRIVATE, name)
        self._lock = threading.Lock()
        self._entries: list[dict[str, Any]] = []
        self._key = ""
        self._stored: bytes | None = None
        self._dirty = False

    def add(self, kind: str, **details: Any) -> None:
        with self._lock:
            self._entries.append({"time": round(time.time(), 3), "kind": kind, **details})
            del self._entries[: -SEGMENT_ENTRIES * SEGMENTS]
            self._dirty = True

    def flush(self) -> None:
        """Never raises: what cannot be written now is kept for the next flush."""
        with self._lock:
            try:
                while self._dirty:
                    self._write_segment()
            except (CheckpointError, OSError) as error:
                log.debug("The history was not written: %s", error)

    def read(self) -> list[dict[str, Any]]:
        """Every entry that is stored, oldest first. Each has a `time` and a `kind`."""
        entries = []
        for key in self._segments():
            with suppress(FileNotFoundError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                if key.endswith(".json"):
                    entries += msgspec.json.decode(self._store.read(key, 0, DOCUMENT_LIMIT), type=list[dict[str, Any]])
        valid = [e for e in entries if isinstance(e.get("time"), int | float) and isinstance(e.get("kind"), str)]
        return sorted(valid, key=lambda entry: entry["time"])

    def _write_segment(self) -> None:
        if self._stored is None:
            for key in self._segments()[: 1 - SEGMENTS]:
                self._store.delete(key)
            self._key = join(self._folder, f"{time.time_ns():020}-{secrets.token_hex(3)}.json")
        data = msgspec.json.encode(self._entries[:SEGMENT_ENTRIES])
        if not self._store.replace(self._key, data, self._stored):
            self._stored = None  # another process rotated it out
        elif len(self._entries) >= SEGMENT_ENTRIES:
            del self._entries[:SEGMENT_ENTRIES]
            self._stored, self._dirty = None, bool(self._entries)
        else:
            self._stored, self._dirty = data, False

    def _segments(self) -> list[str]:
        return sorted(
            join(self._folder, entry.name) for entry in self._store.entries(self._folder) if not entry.is_folder
        )
