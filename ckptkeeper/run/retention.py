"""Which steps stay, and why. Pure: the library, `inspect` and `prune` all ask `decide`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import msgspec

from ckptkeeper.run.policy import Best, Keep
from ckptkeeper.units import format_duration, format_size


class Step(msgspec.Struct, frozen=True, gc=False):
    """What is known of one step without opening its items."""

    step: int
    folder: str
    owned: bool = True
    """This run wrote it or adopted it. No other step is ever deleted."""
    pinned: bool = False
    thinned: bool = False
    damage: str | None = None
    """Why its record cannot be read."""
    saved_at: float = 0.0
    save_seconds: float | None = None
    metrics: dict[str, float | None] = {}
    nan_leaves: int | None = None
    """How many leaves hold NaN. Unknown for steps that stock Orbax wrote."""
    items: dict[str, int] = {}
    """Bytes by item."""
    shared: dict[str, dict[str, int]] = {}
    """By item, the arrays that other steps may link to, and their bytes."""

    @property
    def size(self) -> int:
        return sum(self.items.values())

    @property
    def resumable(self) -> bool:
        return not self.thinned and self.damage is None


class Verdict(msgspec.Struct, frozen=True, gc=False):
    step: Step
    action: Literal["keep", "thin", "drop"]
    reasons: tuple[str, ...]
    dropped_items: tuple[str, ...] = ()
    """What a thinning removes."""


@dataclass(frozen=True)
class Decision:
    verdicts: list[Verdict]
    """One for each step, oldest first."""
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def changes(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.action != "keep"]

    def sparing(self, reasons: Mapping[str, str], warnings: Sequence[str] = ()) -> "Decision":
        """The same, except that the folders in `reasons` stay as they are."""
        if not reasons:
            return self
        verdicts = [
            Verdict(verdict.step, "keep", (reasons[verdict.step.folder],))
            if verdict.step.folder in reasons
            else verdict
            for verdict in self.verdicts
        ]
        return Decision(verdicts, [*self.warnings, *warnings])

    @property
    def freed_bytes(self) -> int:
        usage = _Usage(verdict.step for verdict in self.verdicts)
        before = usage.total
        for verdict in self.changes:
            usage.remove(verdict.step, verdict.dropped_items or verdict.step.items)
        return before - usage.total


def total_bytes(steps: Iterable[Step]) -> int:
    """What the steps take together, counting shared files once."""
    return _Usage(steps).total


def rank(steps: Iterable[Step], rule: Best) -> list[Step]:
    """The steps that have a finite value of the rule's metric, best first. The newer wins a tie."""
    sign = 1 if rule.mode == "min" else -1
    scored = [(sign * value, step) for step in steps if (value := step.metrics.get(rule.metric)) is not None]
    return [step for _, step in sorted(scored, key=lambda pair: (pair[0], -pair[1].step))]


def last_good(steps: Sequence[Step]) -> Step | None:
    """Among `steps`, oldest first, the newest resumable one with the fewest leaves that hold NaN."""
    known = [step for step in steps if step.resumable and step.nan_leaves is not None]
    fewest = min(reversed(known), key=lambda step: step.nan_leaves or 0, default=None)
    if fewest and fewest.nan_leaves:  # an adopted step, whose count is unknown, may be better still
        return next((step for step in reversed(steps) if step.resumable and step.nan_leaves is None), fewest)
    return fewest


def decide(steps: Iterable[Step], policy: Keep | None) -> Decision:
    """A verdict on every step. With no policy, all stay."""
    ordered = sorted(steps, key=lambda step: step.step)
    ours = [step for step in ordered if step.owned and step.damage is None]
    warnings: list[str] = []
    protected = _protections(ordered, ours)
    recent, archived, best = _selections(ours, policy, warnings)

    verdicts = {}
    archive = policy.archive_items if policy else ()
    for step in ordered:
        folder = step.folder
        whole = protected.get(folder, ()) + recent.get(folder, ())
        reasons = whole + archived.get(folder, ()) + best.get(folder, ())
        extra = tuple(item for item in step.items if item not in archive) if archive and reasons and not whole else ()
        if extra and not step.thinned and (missing := [item for item in archive if item not in step.items]):
            warnings.append(f"archive_items names {missing}, but a step has {sorted(step.items)}. It stays whole.")
            extra = ()
        if not reasons:
            verdicts[folder] = Verdict(step, "drop", ("no rule keeps it",))
        elif extra and len(extra) < len(step.items):
            verdicts[folder] = Verdict(step, "thin", reasons, extra)
        else:
            verdicts[folder] = Verdict(step, "keep", reasons)

    if policy and policy.max_bytes is not None:
        expendable = [step for step in ours if step.folder not in protected and step.folder not in best]
        # Milestones outlast merely recent steps. The sort is stable, so the oldest of each kind goes first.
        expendable.sort(key=lambda step: step.folder in archived)
        _fit(verdicts, ours, expendable, policy.max_bytes, warnings)
    return Decision(list(verdicts.values()), list(dict.fromkeys(warnings)))


_Reasons = dict[str, tuple[str, ...]]


def _note(reasons: _Reasons, steps: Iterable[Step], reason: str) -> None:
    for step in steps:
        reasons[step.folder] = (*reasons.get(step.folder, ()), reason)


def _protections(ordered: list[Step], ours: list[Step]) -> _Reasons:
    reasons: _Reasons = {}
    resumable = [step for step in ours if step.resumable]
    _note(reasons, resumable[-1:], "newest")
    if resumable and resumable[-1].nan_leaves != 0:
        candidates = (last_good(resumable), last_good([step for step in resumable if step.nan_leaves is not None]))
        good = {step.folder: step for step in candidates if step and step is not resumable[-1]}
        _note(reasons, good.values(), "last before NaN")
    _note(reasons, [step for step in ordered if step.pinned], "pinned")
    if len(ours) < len(ordered):
        _note(reasons, [step for step in ordered if step.damage], "damaged")
        _note(reasons, [step for step in ordered if not step.owned and not step.damage], "not adopted")
    return reasons


def _selections(ours: list[Step], policy: Keep | None, warnings: list[str]) -> tuple[_Reasons, _Reasons, _Reasons]:
    """The steps wanted whole, those wanted as milestones, and those wanted as the best."""
    recent: _Reasons = {}
    archived: _Reasons = {}
    best: _Reasons = {}
    if policy is None or not policy.selects:
        return dict.fromkeys((step.folder for step in ours), ("fits max_bytes" if policy else "no policy",)), {}, {}
    if policy.last:
        _note(recent, [step for step in ours if step.resumable][-policy.last :], f"last {policy.last}")
    if policy.within is not None and ours:
        since = ours[-1].saved_at - policy.within
        _note(recent, [step for step in ours if step.saved_at >= since], f"within {format_duration(policy.within)}")
    if policy.every:
        archived = dict.fromkeys((s.folder for s in ours if s.step % policy.every == 0), (f"every {policy.every}",))
    for rule in policy.best:
        _note(best, rank(ours, rule)[: rule.n], f"best {rule.metric}")
        if ours and not any(rule.metric in step.metrics for step in ours):
            seen = sorted({name for step in ours for name in step.metrics})
            warnings.append(
                f"No step has the metric {rule.metric!r}, so none is kept as the best. Metrics seen: {seen}. "
                "Pass it in metrics=, or correct the name."
            )
    return recent, archived, best


def _fit(verdicts: dict[str, Verdict], ours: list[Step], expendable: list[Step], limit: int, warn: list[str]) -> None:
    kept = [verdicts[step.folder] for step in ours if verdicts[step.folder].action != "drop"]
    usage = _Usage(verdict.step for verdict in kept)
    for verdict in kept:
        usage.remove(verdict.step, verdict.dropped_items)
    for step in expendable:
        if usage.total <= limit:
            return
        if (verdict := verdicts[step.folder]).action != "drop":
            usage.remove(step, [item for item in step.items if item not in verdict.dropped_items])
            verdicts[step.folder] = Verdict(step, "drop", (f"over max_bytes ({format_size(limit)})",))
    if usage.total > limit:
        warn.append(
            f"max_bytes is {format_size(limit)}, but the newest, pinned, best and last good steps alone take "
            f"{format_size(usage.total)}. They stay. Raise max_bytes, or unpin some."
        )


class _Usage:
    """A running total of bytes, in which a shared array counts until its last holder goes."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.total = 0
        self._holders: Counter[str] = Counter()
        for step in steps:
            self.total += step.size
            for arrays in step.shared.values():
                self.total -= sum(size for array, size in arrays.items() if self._holders[array])
                self._holders.update(arrays.keys())

    def remove(self, step: Step, items: Iterable[str]) -> None:
        for item in items:
            arrays = step.shared.get(item, {})
            self._holders.subtract(arrays.keys())
            self.total -= step.items[item] - sum(size for array, size in arrays.items() if self._holders[array])
