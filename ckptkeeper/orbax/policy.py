"""Orbax's retention options, as a `Keep`. A rule that `Keep` lacks is asked which steps to pin."""

import math
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import jax
from orbax.checkpoint import checkpoint_managers

from ckptkeeper.orbax.steps import Info
from ckptkeeper.run.policy import Best, Keep

SCORE = "best_fn"
"""The metric that holds what the caller's function made of a step's metrics."""

_KEEP_ALL = Keep(every=1)


class _Scorer(NamedTuple):
    rule: Best
    score: Callable[[Any], float]
    keeps_unscored: bool


class Retention:
    def __init__(self, options: Any, override: Keep | None) -> None:
        """Each rule of `override` takes the place of the same rule in the options."""
        self._rules: dict[str, Any] = {}
        self._scorers: list[_Scorer] = []
        self.pin_rules: list[tuple[str, Callable[[Sequence[Info]], Sequence[bool]]]] = []
        self.rotates = True
        """Whether stock Orbax would ever delete a step."""
        if policy := getattr(options, "preservation_policy", None):
            if options.max_to_keep or options.keep_period or options.keep_time_interval:
                raise ValueError("`preservation_policy` and `delete options` are mutually exclusive. Give one of them.")
            self._add_policy(policy)
        else:
            self._add_options(options)
        if not self.rotates:
            self.keep, self.pin_rules = override or _KEEP_ALL, []  # always stored, or an older policy would apply
            return
        given = {rule: value for rule, value in vars(override).items() if value is not None} if override else {}
        best = [*given.get("best", ()), *(scorer.rule for scorer in self._scorers)]
        self.keep = Keep(**{**({} if best else {"last": 1}), **self._rules, **given, "best": best})

    @property
    def reads_metrics(self) -> bool:
        return bool(self._scorers or any(name == "preservation_policy" for name, _ in self.pin_rules))

    def scores(self, metrics: Any) -> dict[str, float | None]:
        """For the `Best` rules. Where Orbax ranks a step without metrics last, it gets the worst score there is."""
        scores: dict[str, float | None] = {}
        for rule, score, keeps_unscored in self._scorers:
            if metrics is not None:
                scores[rule.metric] = value if math.isfinite(value := float(score(metrics))) else None
            elif not keeps_unscored:
                scores[rule.metric] = sys.float_info.max * (1 if rule.mode == "min" else -1)
        return scores

    def _add_options(self, options: Any) -> None:
        if options.max_to_keep == 0:
            raise ValueError("ckptkeeper cannot honour max_to_keep=0: it never deletes the newest step. Use 1.")
        if options.best_fn:
            keeps_unscored = options.keep_checkpoints_without_metrics
            self._add_best(options.best_fn, options.max_to_keep, options.best_mode, keeps_unscored)
        else:
            self._add_last(options.max_to_keep)
        if options.keep_period:
            self._rules["every"] = options.keep_period
        if (interval := options.keep_time_interval) is not None:
            self.pin_rules.append(("keep_time_interval", lambda infos: _spaced(infos, interval)))
        if wanted := getattr(options, "should_keep_fn", None):
            self.pin_rules.append(("should_keep_fn", lambda infos: [wanted(info.step) for info in infos]))

    def _add_policy(self, policy: Any) -> None:
        known = checkpoint_managers.preservation_policy
        kind = type(policy)  # a subclass may decide otherwise
        if kind is known.AnyPreservationPolicy:
            for one in policy.policies:
                self._add_policy(one)
        elif kind is known.PreserveAll:
            self.rotates = False
        elif kind is known.LatestN:
            self._add_last(policy.n)
        elif kind is known.BestN:
            mode = "min" if policy.reverse else "max"
            self._add_best(policy.get_metric_fn, policy.n, mode, policy.keep_checkpoints_without_metrics)
        elif kind is known.EveryNSteps and "every" not in self._rules and policy == kind(policy.interval_steps):
            self._rules["every"] = policy.interval_steps
        else:
            context = known.PreservationContext()
            self.pin_rules.append(("preservation_policy", lambda infos: policy.should_preserve(infos, context=context)))

    def _add_last(self, count: int | None) -> None:
        if count is None:
            self.rotates = False
        else:
            self._rules["last"] = max(1, count, self._rules.get("last", 0))

    def _add_best(self, score: Callable[[Any], float], count: int | None, mode: Any, keeps_unscored: bool) -> None:
        if count is None:
            self.rotates = False
        elif count:
            name = f"{SCORE}_{len(self._scorers) + 1}" if self._scorers else SCORE
            self._scorers.append(_Scorer(Best(name, count, mode), score, keeps_unscored))
            if keeps_unscored:
                rule = "keep_checkpoints_without_metrics"
                self.pin_rules.append((rule, lambda infos: [name not in info.recorded for info in infos]))


def best_step(infos: Sequence[Info], options: Any) -> int | None:
    scored = []
    for info in infos:
        score = info.recorded.get(SCORE) if info.metrics is None else float(options.best_fn(info.metrics))
        if score is not None and abs(score) < sys.float_info.max:
            scored.append((-score if options.best_mode == "min" else score, info.step))
    return max(scored)[1] if scored else None


def plain_metrics(metrics: Any) -> Any:
    """A copy that JSON can hold."""
    with jax.transfer_guard("allow"):
        return jax.tree.map(lambda value: value.tolist() if hasattr(value, "tolist") else value, metrics)


def _spaced(infos: Sequence[Info], interval: timedelta) -> list[bool]:
    kept = list(infos[:1])
    for info in infos[1:]:
        if info.time - kept[-1].time >= interval:
            kept.append(info)
    numbers = {info.step for info in kept}
    return [info.step in numbers for info in infos]
