"""All that the commands tell about a run, read once. Writes nothing."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ckptkeeper.run.layout import TEMPORARY
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.retention import Decision, Verdict, decide
from ckptkeeper.run.run import Aside, Run
from ckptkeeper.run.step import Step, total_bytes
from ckptkeeper.storage import File

_ABANDONED_SECONDS = 3600.0

State = Literal["ok", "nan", "thinned", "damaged", "foreign"]


class Remnant(NamedTuple):
    """A leftover, with its size."""

    folders: tuple[str, ...]
    bytes: int
    held: str | None
    """Why a prune leaves it alone."""
    by_orbax: bool = False


class Survey:
    def __init__(self, run: Run, rules: Keep | None = None) -> None:
        """`rules` stand in for the stored policy."""
        self.run, self.url = run, run.store.url
        self.managed = run.manifest() is not None
        self.stored_policy = run.policy()
        self.policy = rules or self.stored_policy
        self.listing = run.listing()
        self.steps = self.listing.steps
        self.decision = run.plan(self.listing, self.policy)
        self.writer = run.writer()
        self.foreign = [step for step in self.steps if not step.owned and not step.damage]
        self.resume = next((step for step in reversed(self.steps) if step.resumable), None)
        self.notes = {step.folder: run.pin_note(step) for step in self.steps if step.pinned}
        self.aside: dict[Aside, int] = {aside: self._size([aside.folder]) for aside in run.aside()}
        free = run.reclaimable(self.listing)
        self.leftovers = [
            Remnant(left.folders, self._size(left.folders), None if left in free else "a save in flight")
            for left in self.listing.leftovers
        ] + [self.orbax_leftover(folder) for folder in sorted(self.listing.orbax_leftovers)]

    @cached_property
    def step_bytes(self) -> int:
        return total_bytes(self.steps)

    @property
    def total_bytes(self) -> int:
        return self.step_bytes + sum(left.bytes for left in self.leftovers) + sum(self.aside.values())

    @cached_property
    def reclaimable_bytes(self) -> int:
        """What a plain prune frees."""
        return self.decision.freed_bytes + sum(left.bytes for left in self.leftovers if not left.held)

    @property
    def reclaimable_aside_bytes(self) -> int:
        return sum(size for aside, size in self.aside.items() if aside.deletable)

    def once_adopted(self, adopted: Iterable[Step]) -> Decision:
        folders = {step.folder for step in adopted}
        return decide((replace(x, owned=True) if x.folder in folders else x for x in self.steps), self.policy)

    def orbax_leftover(self, folder: str) -> Remnant:
        """Stock Orbax holds no lock, so only silence shows that its save is dead."""
        files = self.run.store.walk(folder)
        held = None
        if self.foreign or not self.managed:
            held = "not adopted"
        elif any(map(self._is_recent, files)) or not (files or self._is_overtaken(folder)):
            held = "Orbax may still be writing it"
        return Remnant((folder,), _unshared_bytes(files), held, by_orbax=True)

    def summary_json(self) -> dict[str, Any]:
        return {
            "path": self.url,
            "managed": self.managed,
            "policy": self.policy and self.policy.to_json(),
            "writer": self.writer and {"host": self.writer.host, "pid": int(self.writer.pid)},
            "resume_step": self.resume and self.resume.step,
            "step_count": len(self.steps),
            "total_bytes": self.total_bytes,
            "reclaimable_bytes": self.reclaimable_bytes,
            "reclaimable_aside_bytes": self.reclaimable_aside_bytes,
        }

    def to_json(self) -> dict[str, Any]:
        return {
            **self.summary_json(),
            "steps": [self._verdict_json(verdict) for verdict in self.decision.verdicts],
            "leftovers": [{"folders": x.folders, "bytes": x.bytes, "kept_because": x.held} for x in self.leftovers],
            "aside": [{**aside._asdict(), "bytes": size} for aside, size in self.aside.items()],
            "warnings": self.decision.warnings,
        }

    def _verdict_json(self, verdict: Verdict) -> dict[str, Any]:
        return {
            **step_json(verdict.step),
            "note": self.notes.get(verdict.step.folder),
            "action": verdict.action,
            "reasons": verdict.reasons,
            "dropped_items": verdict.dropped_items,
        }

    def _size(self, folders: Iterable[str]) -> int:
        return sum(_unshared_bytes(self.run.store.walk(folder)) for folder in folders)

    def _is_recent(self, file: File) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - self.run.store.modified(file.key) < _ABANDONED_SECONDS
        return True

    def _is_overtaken(self, folder: str) -> bool:
        return bool(self.steps) and int(step_of(folder).rpartition("_")[2]) <= self.steps[-1].step


def step_of(leftover: str) -> str:
    """The name of the step, or of the item, that a leftover's folder was for."""
    return leftover.partition(TEMPORARY)[0]


def state_of(step: Step) -> State:
    if step.damage:
        return "damaged"
    return "thinned" if step.thinned else "nan" if step.nan_leaves else "ok" if step.owned else "foreign"


def step_json(step: Step) -> dict[str, Any]:
    return {
        "step": step.step,
        "folder": step.folder,
        "state": state_of(step),
        "owned": step.owned,
        "pinned": step.pinned,
        "saved_at": step.saved_at or None,
        "bytes": step.size,
        "items": step.items,
        "metrics": step.metrics,
        "damage": step.damage,
    }


def _unshared_bytes(files: Iterable[File]) -> int:
    """A hard-linked file lives on in another step, and is counted there."""
    return sum(file.size for file in files if file.identity is None)
