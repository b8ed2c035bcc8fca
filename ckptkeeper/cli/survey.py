"""Gathering what the commands show of a run. Writes nothing."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ckptkeeper.cli.footprint import Footprint, measure_run
from ckptkeeper.run import pruning
from ckptkeeper.run.aside import Aside
from ckptkeeper.run.catalog import Listing
from ckptkeeper.run.divergence import rewind_advice
from ckptkeeper.run.documents import policy_of
from ckptkeeper.run.layout import final_name, number_of
from ckptkeeper.run.linked import with_links
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.retention import Decision, Verdict, decide
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.storage import together

_ABANDONED_SECONDS = 3600.0

State = Literal["ok", "nan", "thinned", "damaged", "foreign"]


class SizedLeftover(NamedTuple):
    folders: tuple[str, ...]
    bytes: int
    kept_because: str | None
    """Why a prune leaves it alone."""
    by_orbax: bool = False


class Survey:
    def __init__(
        self,
        run: Run,
        rules: Keep | None = None,
        *,
        check_resume: bool = True,
        quick: bool = False,
        thin_last: Sequence[str] = (),
    ) -> None:
        """Lists the run, and plans a prune.

        Args:
            rules: Take the place of the stored policy.
            check_resume: Checks the files of the step that resumes.
            quick: Looks for hard links only if something can go. `run` must then not be pruned through the survey.
            thin_last: As for `pruning.plan`.
        """
        self.run = run = Run(run.store, run.step_name, finds_links=False) if quick else run
        self.url = run.store.url
        manifest = run.manifest()
        self.managed, self.stored_policy = manifest is not None, policy_of(manifest)
        self.policy = rules or self.stored_policy
        self.listing = _checked_listing(run) if check_resume else run.listing()
        plan = partial(pruning.plan, run.store, policy=self.policy, check=run.completeness, thin_last=thin_last)
        self.decision = plan(self.listing.steps)
        if quick and (self.decision.changes or self.decision.warnings) and any(x.shared for x in self.listing.steps):
            self.decision = plan([with_links(run.store, step) for step in self.listing.steps])
        self.steps = [verdict.step for verdict in self.decision.verdicts]
        self.resume = next((step for step in reversed(self.steps) if step.resumable), None)
        self.writer, aside = together(run.store, run.writer, run.aside)
        self.foreign = [step for step in self.steps if not step.owned and not step.damage]
        notes = {step.folder: partial(run.pin_note, step) for step in self.steps if step.pinned}
        self.notes = dict(zip(notes, together(run.store, *notes.values()), strict=True))
        self.aside: dict[Aside, int] = {one: run.unshared_bytes([one.folder]) for one in aside}
        # Without a manifest there is no lock to tell whether `ck.save` is writing them.
        reclaimable = run.reclaimable(self.listing) if self.managed else []
        self.leftovers = [
            SizedLeftover(x.folders, run.unshared_bytes(x.folders), None if x in reclaimable else "a save in flight")
            for x in self.listing.leftovers
        ]
        self.leftovers += map(self.orbax_leftover, sorted(self.listing.orbax_leftovers))

    @cached_property
    def footprint(self) -> Footprint:
        return measure_run(self.run.store, self.listing, exact=False)

    @property
    def total_bytes(self) -> int:
        return self.footprint.bytes

    @cached_property
    def last_written(self) -> float:
        """When a step was last saved, or a save last under way. 0 if nothing tells."""
        undated = [step.folder for step in self.steps[-1:] if not step.saved_at]
        unfinished = [folder for left in self.leftovers if left.by_orbax or not self.steps for folder in left.folders]
        times = [step.saved_at for step in self.steps] + list(map(self._last_change, undated + unfinished))
        return max(times, default=0.0)

    @property
    def adoptable_bytes(self) -> int:
        """What a prune would free besides, if the foreign steps were adopted."""
        if not self.foreign:
            return 0
        freed = self.once_adopted(self.run.adoptable(self.listing)).freed_bytes - self.decision.freed_bytes
        return max(0, freed) + sum(left.bytes for left in self.leftovers if left.kept_because == "not adopted")

    @property
    def reclaimable_bytes(self) -> int:
        """What a plain prune frees."""
        return self.decision.freed_bytes + sum(left.bytes for left in self.leftovers if not left.kept_because)

    @property
    def reclaimable_aside_bytes(self) -> int:
        return sum(size for aside, size in self.aside.items() if aside.deletable)

    @property
    def warnings(self) -> list[str]:
        advice = rewind_advice(self.steps, self.resume) if self.resume else None
        return list(filter(None, [*(step.damage for step in self.steps), advice, *self.decision.warnings]))

    def once_adopted(self, adopted: Iterable[Step]) -> Decision:
        folders = {step.folder for step in adopted}
        return decide((replace(x, owned=True) if x.folder in folders else x for x in self.steps), self.policy)

    def orbax_leftover(self, folder: str) -> SizedLeftover:
        """Stock Orbax holds no lock, so its save counts as dead only once its files have long stopped changing."""
        is_overtaken = bool(self.steps) and number_of(final_name(folder)) <= self.steps[-1].step
        is_recent = time.time() - self._last_change(folder) < _ABANDONED_SECONDS
        kept_because = None
        if self.foreign:
            kept_because = "not adopted"
        elif is_recent and not (is_overtaken and not self.run.store.walk(folder)):
            kept_because = "Orbax may still be writing it"
        return SizedLeftover((folder,), self.run.unshared_bytes([folder]), kept_because, by_orbax=True)

    def summary_json(self) -> dict[str, Any]:
        return {
            "path": self.url,
            "managed": self.managed,
            "policy": self.policy and self.policy.to_json(),
            "writer": self.writer and {"host": self.writer.host, "pid": int(self.writer.pid)},
            "resume_step": self.resume and self.resume.step,
            "step_count": len(self.steps),
            "total_bytes": self.total_bytes,
            "total_is_exact": self.footprint.is_exact,
            "other_bytes": sum(self.footprint.others.values()),
            "reclaimable_bytes": self.reclaimable_bytes,
            "reclaimable_aside_bytes": self.reclaimable_aside_bytes,
        }

    def to_json(self) -> dict[str, Any]:
        return {
            **self.summary_json(),
            "steps": [self._verdict_json(verdict) for verdict in self.decision.verdicts],
            "leftovers": [
                {"folders": x.folders, "bytes": x.bytes, "kept_because": x.kept_because} for x in self.leftovers
            ],
            "aside": [{**aside._asdict(), "bytes": size} for aside, size in self.aside.items()],
            "other_series": self.listing.other_series,
            "warnings": self.warnings,
        }

    def _verdict_json(self, verdict: Verdict) -> dict[str, Any]:
        return {
            **step_json(verdict.step),
            "note": self.notes.get(verdict.step.folder),
            "action": verdict.action,
            "reasons": verdict.reasons,
            "dropped_items": verdict.dropped_items,
        }

    def _last_change(self, folder: str) -> float:
        """A file that vanishes, like a folder in a bucket that has no time, counts as changed just now."""
        with suppress(FileNotFoundError):
            return max(map(self.run.store.modified, [file.key for file in self.run.store.walk(folder)] or [folder]))
        return time.time()


def _checked_listing(run: Run) -> Listing:
    """Lists the run. From the newest down, steps count as damaged until one has all its files."""
    listing = run.listing()
    for position, step in reversed(list(enumerate(listing.steps))):
        if not step.resumable:
            continue
        fault = run.completeness.fault(step)
        if not fault:
            break
        if step not in run.listing().steps:  # a live trainer has just pruned it
            return _checked_listing(run)
        listing.steps[position] = replace(step, damage=fault)
    return listing


def state_of(step: Step) -> State:
    if step.damage:
        return "damaged"
    if step.thinned:
        return "thinned"
    if step.nan_leaves:
        return "nan"
    return "ok" if step.owned else "foreign"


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
