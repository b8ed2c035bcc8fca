"""Finding the steps to go back to once a state has turned NaN or infinite. Does no I/O.

A leaf has *turned* since an older step if it is worse now: NaN is worse than infinite, which is worse than finite. A
mask that always holds -inf has not turned. Leaves are weighed by size, so that a scalar statistic that is NaN for most
of a run does not hide the step at which the weights follow it.
"""

from collections.abc import Sequence

from ckptkeeper.format.contents import FINITE, NAN
from ckptkeeper.run.step import Step
from ckptkeeper.units import format_size


def steps_before_divergence(steps: Sequence[Step]) -> list[Step]:
    """Returns up to two steps that are healthier than the newest, the likelier way back first.

    Args:
        steps: Resumable steps, oldest first.
    """
    if not steps:
        return []
    *older, newest = steps
    scanned = [step for step in older if step.nan_leaves is not None]
    if newest.nan_leaves is None:  # stock Orbax wrote it, so it may hold anything
        return steps_before_divergence(scanned) or scanned[-1:]
    if _is_finite(newest):
        return []

    # Records are of three kinds: they name the leaves, they only count those with NaN, or they say nothing.
    named = [step for step in scanned if step.nonfinite is not None and newest.nonfinite is not None]
    counted = [step for step in scanned if step.nonfinite is None or newest.nonfinite is None]
    by_name = _choose([(step, _weight(_turned(step, newest))) for step in named])
    by_count = _choose([(step, newest.nan_leaves - (step.nan_leaves or 0)) for step in counted])
    found = [*by_name[:1], *by_count[:1], *by_name[1:], *by_count[1:]]
    if not any(map(_is_finite, found)):
        found += [step for step in older if step.nonfinite is None and not step.nan_leaves][-1:]
    return found[:2]


def rewind_advice(steps: Sequence[Step], resumed: Step) -> str | None:
    """Returns the warning for a resume from a step that has diverged, or None if it has not."""
    older = [step for step in steps if step.resumable and step.step < resumed.step]
    found = steps_before_divergence([*older, resumed])
    if not found:
        return None
    if found[0].nonfinite is not None and resumed.nonfinite is not None:
        turned = _turned(found[0], resumed)
        kind = "NaN" if any(resumed.nonfinite[name][0] == NAN for name in turned) else "infinite"
        names = ", ".join(list(turned)[:3]) + (f" and {len(turned) - 3} more leaves" if len(turned) > 3 else "")
        size = format_size(sum(size for _, size in turned.values()))
        problem = f"{names} ({size} of {format_size(resumed.size)}) turned {kind} after step {found[0].step}"
    elif resumed.nan_leaves:
        problem = f"{resumed.nan_leaves} leaves hold NaN"
    else:
        return None
    advice = f"In step {resumed.step}, {problem}. If that is a fault, call rewind({found[0].step}) before resume."
    return advice + "".join(f" Step {step.step} may be healthier still." for step in found[1:])


def _choose(candidates: list[tuple[Step, int]]) -> list[Step]:
    """From steps, oldest first, each with how much has turned since, picks a late one and a clean one."""
    most = max((turned for _, turned in candidates), default=0)
    if most <= 0:
        return []

    def newest_before(share: float) -> Step:
        return next(step for step, turned in reversed(candidates) if turned >= share * most)

    late, clean = newest_before(0.5), newest_before(0.99)
    if clean is late:  # a leaf that turned earlier is tiny, but it may be the cause
        cleanest = [step for step, turned in reversed(candidates) if turned == most]
        clean = min(cleanest, key=lambda step: _weight(step.nonfinite or {}))
    return [late] if clean is late else [late, clean]


def _turned(older: Step, newer: Step) -> dict[str, tuple[int, int]]:
    """The leaves that are worse in `newer`, each with by how many levels, and its bytes."""
    if older.nonfinite == newer.nonfinite:  # the usual case, and a run may have thousands of steps
        return {}
    before = {name: level for name, (level, _) in (older.nonfinite or {}).items()}
    changes = {
        name: (level - before.get(name, FINITE), size) for name, (level, size) in (newer.nonfinite or {}).items()
    }
    return {name: change for name, change in changes.items() if change[0] > 0}


def _weight(leaves: dict[str, tuple[int, int]]) -> int:
    return sum(level * size for level, size in leaves.values())


def _is_finite(step: Step) -> bool:
    return step.nan_leaves == 0 and not step.nonfinite
