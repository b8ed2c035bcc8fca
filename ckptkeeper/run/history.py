"""Bounded logs beside the checkpoints: what happened to the run, and how its memory went."""

import logging
import math
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ckptkeeper.errors import CheckpointError, StorageError
from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.run.layout import PRIVATE
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import map_parallel

log = logging.getLogger("ckptkeeper")

SEGMENT_ENTRIES = 100
SEGMENTS = 200
_ENTRY_LIMIT = DOCUMENT_LIMIT // (SEGMENT_ENTRIES + 1)  # so that a full segment can be read back


@dataclass
class _Segment:
    key: str
    entries: list[bytes] = field(default_factory=list)
    written_at: float = -math.inf


class History:
    """A log in segment files. Each process fills segments of its own, so that it needs no lock and no appending.

    The log is only bookkeeping, so `add` and `flush` never raise.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._folder = store, join(PRIVATE, name)
        self._lock = threading.Lock()
        self._entries: list[bytes] = []
        """Those that are still to be written."""
        self._unfilled: list[_Segment] = []
        """More than one only where a file must rest between writes. Waiting for that would hold up an exit."""
        self._failing, self._may_have_too_many = False, True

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

    def flush(self) -> None:
        """Writes the new entries. What cannot be written is kept for the next flush, with one warning."""
        with self._lock:
            try:
                while self._entries:
                    self._write_segment()
                self._failing = False
            except (CheckpointError, OSError) as error:
                if not self._failing:
                    log.warning("The run's history could not be written. Its checkpoints are not affected. %s", error)
                self._failing = True

    def read(self) -> list[dict[str, Any]]:
        """Every entry that can be read, oldest first. Each has a `time` and a `kind`."""

        def read(key: str) -> list[dict[str, Any]]:
            with suppress(FileNotFoundError, StorageError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                return msgspec.json.decode(self._store.read(key, 0, DOCUMENT_LIMIT), type=list[dict[str, Any]])
            return []

        keys = [key for key in self._segments() if key.endswith(".json")]
        entries = [entry for segment in map_parallel(read, keys, self._store.small_file_threads) for entry in segment]
        valid = [e for e in entries if isinstance(e.get("time"), int | float) and isinstance(e.get("kind"), str)]
        return sorted(valid, key=lambda entry: entry["time"])

    def _write_segment(self) -> None:
        rested = time.monotonic() - self._store.rewrite_seconds
        segment = next((one for one in self._unfilled if one.written_at <= rested), None) or self._new_segment()
        new = self._entries[: SEGMENT_ENTRIES - len(segment.entries)]
        stored = _encoded(segment.entries) if segment.entries else None
        if self._store.replace(segment.key, _encoded(segment.entries + new), stored):
            del self._entries[: len(new)]
            segment.entries, segment.written_at = segment.entries + new, time.monotonic()
            if len(segment.entries) < SEGMENT_ENTRIES:
                return
            self._may_have_too_many = True
        else:
            self._store.delete(segment.key)  # if an interrupted flush wrote it, its entries must not appear twice
            self._entries[:0] = segment.entries
        self._unfilled.remove(segment)

    def _new_segment(self) -> _Segment:
        if self._may_have_too_many:
            for oldest in self._segments()[: 1 - SEGMENTS]:
                self._store.delete(oldest)
            self._may_have_too_many = False
        self._unfilled.append(_Segment(join(self._folder, f"{time.time_ns():020}-{secrets.token_hex(3)}.json")))
        return self._unfilled[-1]

    def _segments(self) -> list[str]:
        files = [entry.name for entry in self._store.entries(self._folder) if not entry.is_folder]
        return [join(self._folder, name) for name in sorted(files)]


def _encoded(entries: list[bytes]) -> bytes:
    return b"[" + b",".join(entries) + b"]"
