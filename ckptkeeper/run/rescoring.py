"""The list of steps whose metrics were lately changed, which tells a live trainer what to read again.

A trainer cannot read every record at each prune, since a run may keep thousands of steps.
"""

import secrets
from contextlib import suppress

from ckptkeeper.run.documents import swap
from ckptkeeper.run.layout import PRIVATE
from ckptkeeper.storage import Store, join

_FILE = join(PRIVATE, "rescored")
_LINES = 100


class Rescored:
    """Each line has a step's number and a random tag. Whoever uses this holds the editor's lock."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: set[bytes] = set()

    def add(self, step: int) -> None:
        """Call it before the record is changed, so that a kill in between only causes a needless read."""
        before = self._read()
        lines = [*(before or b"").splitlines(), f"{step} {secrets.token_hex(6)}".encode()]
        swap(self._store, _FILE, b"\n".join(lines[-_LINES:]), before)

    def news(self) -> set[int] | None:
        """Returns the steps that were added since the last call, or None if it may be any."""
        lines = set((self._read() or b"").splitlines())
        seen, self._seen = self._seen, lines
        if lines.isdisjoint(seen) and (seen or len(lines) >= _LINES):
            return None
        numbers = [line.partition(b" ")[0] for line in lines - seen]
        return set(map(int, numbers)) if all(map(bytes.isdigit, numbers)) else None

    def _read(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._store.read(_FILE)
        return None
