"""What is known of a step without opening its items, and what several steps take on disk."""

from collections import Counter
from collections.abc import Iterable

import msgspec


class Step(msgspec.Struct, frozen=True, gc=False):
    step: int
    folder: str
    owned: bool = True
    """This run wrote it or adopted it. No other step is ever deleted."""
    pinned: bool = False
    thinned: bool = False
    damage: str | None = None
    """Why its record cannot be read, or which of its files is missing."""
    saved_at: float = 0.0
    save_seconds: float | None = None
    plain_bytes: int | None = None
    metrics: dict[str, float | None] = {}
    nan_leaves: int | None = None
    """As in `layout.Record`, like `nonfinite`."""
    nonfinite: dict[str, tuple[int, int]] | None = None
    items: dict[str, int] = {}
    """Bytes by item."""
    shared: dict[str, dict[str, int]] = {}
    """By item, the identity and the size of each file that other steps may link to."""

    @property
    def size(self) -> int:
        return sum(self.items.values())

    @property
    def resumable(self) -> bool:
        return not self.thinned and self.damage is None


def total_bytes(steps: Iterable[Step]) -> int:
    """Returns what the steps take together, counting shared files once."""
    return Usage(steps).total


class Usage:
    """A running total of bytes. A hard-linked file counts once, until the last step that has it is removed."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.total = 0
        self._holders: Counter[str] = Counter()
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self.total += step.size
        for files in step.shared.values():
            self.total -= self._held_bytes(files)
            self._holders.update(files.keys())

    def remove(self, step: Step, items: Iterable[str]) -> None:
        for item in items:
            files = step.shared.get(item, {})
            self._holders.subtract(files.keys())
            self.total -= step.items[item] - self._held_bytes(files)

    def _held_bytes(self, files: dict[str, int]) -> int:
        return sum(size for file, size in files.items() if self._holders[file])
