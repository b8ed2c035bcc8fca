"""Deciding which steps stay, and why. Does no I/O: the library, `inspect` and `prune` all call `decide`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import msgspec

from ckptkeeper.run.divergence import steps_before_divergence
from ckptkeeper.run.policy import Best, Keep
from ckptkeeper.run.step import Step, Usage
from ckptkeeper.units import format_duration, format_size

_Reasons = dict[str, tuple[str, ...]]
"""By folder, why a step is wanted."""


class Verdict(msgspec.Struct, frozen=True, gc=False):
    step: Step
    action: Literal["keep", "thin", "drop"]
    reasons: tuple[str, ...]
    dropped_items: tuple[str, ...] = ()
    """What a thinning removes."""
    spared: bool = False
    """No rule picks the step. It stays for now, but gives way to a save that has no room."""

    @property
    def kept_items(self) -> list[str]:
        return [] if self.action == "drop" else [item for item in self.step.items if item not in self.dropped_items]


@dataclass(frozen=True)
class Decision:
    verdicts: list[Verdict]
    """One for each step, oldest first."""
    warnings: list[str] = field(default_factory=list)
    relied_on: list[Step] = field(default_factory=list)
    """The kept steps that others give way to. If one of them is damaged, the decision is wrong."""

    @cached_property
    def changes(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.action != "keep"]

    @property
    def freed_bytes(self) -> int:
        usage = Usage(verdict.step for verdict in self.verdicts)
        before = usage.total
        for verdict in self.changes:
            usage.remove(verdict.step, verdict.dropped_items or verdict.step.items)
        return before - usage.total

    def overriding(self, verdicts: Iterable[Verdict], warnings: Sequence[str] = ()) -> "Decision":
        """Returns the same decision, with other verdicts on some steps."""
        others = {verdict.step.folder: verdict for verdict in verdicts}
        if not others:
            return self
        merged = [others.get(verdict.step.folder, verdict) for verdict in self.verdicts]
        return replace(self, verdicts=merged, warnings=[*self.warnings, *warnings])


def rank(steps: Iterable[Step], rule: Best) -> list[Step]:
    """Returns the steps that have a finite value of the rule's metric, best first. The newer wins a tie."""
    sign = 1 if rule.mode == "min" else -1
    scored = [(sign * value, step) for step in steps if (value := step.metrics.get(rule.metric)) is not None]
    return [step for _, step in sorted(scored, key=lambda pair: (pair[0], -pair[1].step))]


def decide(steps: Iterable[Step], policy: Keep | None, is_awaited: Callable[[Step], bool] | None = None) -> Decision:
    """Returns a verdict on every step. With no policy, all stay. `is_awaited` tells those that a watcher needs."""
    ordered = sorted(steps, key=lambda step: step.step)
    ours = [step for step in ordered if step.owned and step.damage is None]
    wanted = _Wanted(ordered, ours, policy, is_awaited)
    verdicts = {step.folder: wanted.verdict(step) for step in ordered}

    if policy and policy.max_bytes is not None:
        # Spared steps go first, then recent ones, then milestones. The sort is stable: of each kind, the oldest first.
        expendable = [step for step in ours if step.folder not in wanted.protected and step.folder not in wanted.best]
        expendable.sort(key=lambda step: (not verdicts[step.folder].spared, step.folder in wanted.milestones))
        wanted.warnings += _fit(verdicts, ours, expendable, policy.max_bytes)
    if policy and is_awaited:
        awaited = [step for step in ours if verdicts[step.folder].action != "keep" and is_awaited(step)]
        _spare(verdicts, ours, awaited, policy.max_bytes)

    relied_on = {step.folder: step for step in wanted.winners}
    if policy and policy.every:  # a milestone displaces only the other steps of its own interval
        every = policy.every
        contested = {step.step // every for step in ours if verdicts[step.folder].action == "drop"}
        relied_on |= {s.folder: s for s in ours if s.folder in wanted.milestones and s.step // every in contested}
    kept = [step for step in relied_on.values() if verdicts[step.folder].action != "drop"]
    return Decision(list(verdicts.values()), list(dict.fromkeys(wanted.warnings)), kept)


class _Wanted:
    """What each rule of a policy, and each built-in protection, asks to keep."""

    def __init__(
        self, steps: list[Step], ours: list[Step], policy: Keep | None, is_awaited: Callable[[Step], bool] | None
    ) -> None:
        self._is_awaited = is_awaited
        self.protected: _Reasons = {}
        self.recent: _Reasons = {}
        self.milestones: _Reasons = {}
        self.best: _Reasons = {}
        self.winners: list[Step] = []
        """The steps that won a place that another step would otherwise have."""
        self.warnings: list[str] = []
        self._awaited_metrics: list[str] = []
        self._archive_items = policy.archive_items if policy else ()

        resumable = [step for step in ours if step.resumable]
        self._add_winners(self.protected, resumable[-1:], "newest")
        _add(self.protected, [step for step in ours[-1:] if step.thinned], "newest")
        self._add_winners(self.protected, steps_before_divergence(resumable), "last before NaN")
        _add(self.protected, [step for step in steps if step.pinned], "pinned")
        _add(self.protected, [step for step in steps if step.damage], "damaged")
        _add(self.protected, [step for step in steps if not step.owned and not step.damage], "not adopted")
        if policy and policy.selects:
            self._apply(policy, ours, resumable)
        else:
            _add(self.recent, ours, "fits max_bytes" if policy else "no policy")

    def verdict(self, step: Step) -> Verdict:
        whole = self.protected.get(step.folder, ()) + self.recent.get(step.folder, ())
        reasons = whole + self.milestones.get(step.folder, ()) + self.best.get(step.folder, ())
        if not reasons and self._awaited_metrics:
            return Verdict(step, "keep", (f"no step has {self._awaited_metrics[0]} yet",), spared=True)
        if not reasons:
            return Verdict(step, "drop", ("no rule keeps it",))
        dropped_items = () if whole else self._items_to_drop(step)
        return Verdict(step, "thin" if dropped_items else "keep", reasons, dropped_items)

    def _apply(self, policy: Keep, ours: list[Step], resumable: list[Step]) -> None:
        if policy.last:
            self._add_winners(self.recent, resumable[-policy.last :], f"last {policy.last}")
        if policy.within is not None and ours:
            since = ours[-1].saved_at - policy.within
            # An adopted step may have no time. It counts as recent unless a later step is known to be too old.
            too_old = max((step.step for step in ours if 0 < step.saved_at < since), default=-1)
            recent = [step for step in ours if step.saved_at >= since or (not step.saved_at and step.step > too_old)]
            _add(self.recent, recent, f"within {format_duration(policy.within)}")
        if policy.every:
            # The oldest step of each interval wins. Before the first multiple, only step 0 is a milestone.
            firsts = {s.step // policy.every: s for s in reversed(ours) if s.step >= policy.every or s.step == 0}
            _add(self.milestones, firsts.values(), f"every {policy.every}")
        if policy.multiples_of:
            multiples = [step for step in ours if step.step % policy.multiples_of == 0]
            _add(self.milestones, multiples, f"multiple of {policy.multiples_of}")
        for rule in policy.best:
            self._add_winners(self.best, rank(ours, rule)[: rule.n], f"best {rule.metric}")
            if ours and not any(rule.metric in step.metrics for step in ours):
                self._awaited_metrics.append(rule.metric)
                if self._is_awaited and self._is_awaited(ours[0]):  # a watcher is at its first score
                    continue
                seen = sorted({name for step in ours for name in step.metrics})
                self.warnings.append(
                    f"No step has the metric {rule.metric!r}, so any may be the best, and they stay for now. "
                    f"Metrics seen: {seen}. Pass it in metrics=, or correct the name."
                )

    def _add_winners(self, reasons: _Reasons, steps: list[Step], reason: str) -> None:
        _add(reasons, steps, reason)
        self.winners += steps

    def _items_to_drop(self, step: Step) -> tuple[str, ...]:
        if not self._archive_items:
            return ()
        extra = tuple(item for item in step.items if item not in self._archive_items)
        missing = [item for item in self._archive_items if item not in step.items]
        if extra and missing and not step.thinned:
            self.warnings.append(f"archive_items names {missing}, but a step has {sorted(step.items)}. It stays whole.")
            return ()
        return extra if len(extra) < len(step.items) else ()


def _add(reasons: _Reasons, steps: Iterable[Step], reason: str) -> None:
    for step in steps:
        reasons[step.folder] = (*reasons.get(step.folder, ()), reason)


def with_last_thinned(decision: Decision, items: Sequence[str]) -> Decision:
    """Also thins the run's last step to `items`, unless it is pinned, damaged or foreign."""
    last = decision.verdicts[-1].step if decision.verdicts else None
    if not (items and last) or last.pinned or last.damage or not last.owned:
        return decision
    missing = [item for item in items if item not in last.items]
    if missing:
        warning = f"Step {last.step} has no item {missing[0]!r}, only {sorted(last.items)}. It is not thinned."
        return replace(decision, warnings=[*decision.warnings, warning])
    extra = tuple(item for item in last.items if item not in items)
    return decision.overriding([Verdict(last, "thin", ("the run is finished",), extra)] if extra else [])


def _usage_after(verdicts: dict[str, Verdict], ours: list[Step]) -> Usage:
    kept = [verdicts[step.folder] for step in ours if verdicts[step.folder].action != "drop"]
    usage = Usage(verdict.step for verdict in kept)
    for verdict in kept:
        usage.remove(verdict.step, verdict.dropped_items)
    return usage


def _spare(verdicts: dict[str, Verdict], ours: list[Step], awaited: list[Step], limit: int | None) -> None:
    """Keeps `awaited` steps whole, the newest first, for as long as the run fits in `limit`."""
    usage = _usage_after(verdicts, ours if awaited and limit is not None else [])
    for step in reversed(awaited):
        if limit is not None:
            usage.remove(step, verdicts[step.folder].kept_items)
            usage.add(step)
            if usage.total > limit:
                return
        verdicts[step.folder] = Verdict(step, "keep", ("awaited by a watcher",), spared=True)


def _fit(verdicts: dict[str, Verdict], ours: list[Step], expendable: list[Step], limit: int) -> list[str]:
    """Drops `expendable` steps, in order, until the rest fit in `limit`. Returns a warning if they cannot."""
    usage = _usage_after(verdicts, ours)
    for step in expendable:
        verdict = verdicts[step.folder]
        if usage.total > limit and verdict.action != "drop":
            usage.remove(step, verdict.kept_items)
            verdicts[step.folder] = Verdict(step, "drop", (f"over max_bytes ({format_size(limit)})",))
    if usage.total <= limit:
        return []
    return [
        f"max_bytes is {format_size(limit)}, but the newest, pinned, best and last good steps alone take "
        f"{format_size(usage.total)}. They stay. Raise max_bytes, or unpin some."
    ]
