"""Orbax's retention options, as a `Keep`. A rule that `Keep` cannot express keeps its steps by pinning them."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import jax
from orbax.checkpoint import checkpoint_managers

from ckptkeeper.orbax.steps import StepInfo
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.run.policy import Best, Keep

SCORE = "best_fn"
"""The metric that holds the result of the caller's `best_fn`."""

_KEEP_ALL: dict[str, Any] = {"every": 1}

# Given the steps, says for each whether to keep it.
_PinRule = Callable[[Sequence[StepInfo]], Sequence[bool]]


class _Scorer(NamedTuple):
    rule: Best
    score: Callable[[Any], float]
    keeps_unscored: bool


class Retention:
    def __init__(self, options: Any, override: Keep | None) -> None:
        """Each rule of `override` takes the place of the same rule in the options."""
        self._options, self._override = options, override
        self._rules: dict[str, Any] = {}
        self._scorers: list[_Scorer] = []
        self.pin_rules: list[tuple[str, _PinRule]] = []
        """With the name of the option that each comes from."""
        self.rotates = True
        """Whether stock Orbax would ever delete a step."""
        policy = getattr(options, "preservation_policy", None)
        if not policy:
            self._add_options(options)
        elif options.max_to_keep or options.keep_period or options.keep_time_interval:
            raise ValueError("`preservation_policy` and `delete options` are mutually exclusive. Give one of them.")
        else:
            self._add_policy(policy)
        if not self.rotates:
            self.pin_rules = []

    def policy(self, stored: Keep | None) -> Keep:
        """The policy to store: the options' rules, the overrides, and the stored rules that no option can express."""
        given = _set_rules(self._override)
        surviving = _set_rules(stored)
        surviving["best"] = [rule for rule in surviving.get("best", ()) if not rule.metric.startswith(SCORE)]
        surviving.pop("multiples_of", None)
        if surviving.get("every") == 1 or (self.rotates and "multiples_of" in self._rules):
            surviving.pop("every", None)
        last = surviving.pop("last", None)

        if not self.rotates:
            keep_all = {} if self._override and self._override.selects else _KEEP_ALL
            # Without `last`, every step but the newest would be thinned.
            whole = {"last": last} if "archive_items" in surviving else {}
            return Keep(**surviving | whole | keep_all | given)
        rules = surviving | self._rules | given
        if "every" in given and "multiples_of" not in given:
            rules.pop("multiples_of", None)
        rules["best"] = [*rules["best"], *(scorer.rule for scorer in self._scorers)]
        if not rules["best"]:
            rules.setdefault("last", 1)
        return Keep(**rules)

    @property
    def ranks(self) -> bool:
        """Whether steps are kept by their metrics."""
        return bool(self._scorers)

    @property
    def may_drop_newest(self) -> bool:
        """Whether neither the options nor the overrides ask for the newest step."""
        return self.rotates and "last" not in self._rules and not (self._override and self._override.last)

    def describe_save(self, step: int, metrics: Any) -> StepInfo:
        """The step that is about to be saved, with a copy of its metrics that JSON can hold."""
        metrics = _as_json(metrics)
        numbers = flatten_metrics(metrics)[0] if isinstance(metrics, Mapping) else {}
        return StepInfo(step, datetime.now(UTC), numbers | self._scores(metrics), lambda: metrics)

    def metrics_to_write(self, info: StepInfo, metrics_item: Any) -> Any:
        """The contents of the step's `metrics` item. Orbax writes the metrics there only if something ranks by them."""
        ranks = self._options.best_fn or self._reads_metrics
        if ranks and info.metrics is not None and not self._options.prevent_write_metrics:
            return info.metrics
        return {} if metrics_item is None else _as_json(metrics_item)

    def outdated_scores(self, info: StepInfo) -> dict[str, float | None]:
        """The scores that a stored step lacks, or has from another `best_fn`."""
        if not self._scorers:
            return {}
        scores = self._scores(info.metrics)
        if info.metrics is None:  # with prevent_write_metrics, the recorded score is all that is left
            return {name: score for name, score in scores.items() if name not in info.recorded}
        return {name: score for name, score in scores.items() if (name, score) not in info.recorded.items()}

    def steps_to_pin(self, infos: Sequence[StepInfo]) -> dict[int, str]:
        """The steps that the pin rules want to keep, each with the name of such a rule."""
        wanted: dict[int, str] = {}
        for name, rule in self.pin_rules if infos else ():
            wanted |= {info.step: name for info, keeps in zip(infos, rule(infos), strict=True) if keeps}
        return wanted

    @property
    def _reads_metrics(self) -> bool:
        return bool(self._scorers or any(name == "preservation_policy" for name, _ in self.pin_rules))

    def _scores(self, metrics: Any) -> dict[str, float | None]:
        """The metrics of the `Best` rules. Where Orbax ranks a step without metrics last, it gets the worst score."""
        scores: dict[str, float | None] = {}
        for rule, score, keeps_unscored in self._scorers:
            if metrics is not None:
                value = float(score(metrics))
                scores[rule.metric] = value if math.isfinite(value) else None
            elif not keeps_unscored:
                scores[rule.metric] = sys.float_info.max if rule.mode == "min" else -sys.float_info.max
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
            self._rules["multiples_of"] = options.keep_period
        interval = options.keep_time_interval
        if interval is not None:
            self.pin_rules.append(("keep_time_interval", lambda infos: _spaced(infos, interval)))
        wanted = getattr(options, "should_keep_fn", None)
        if wanted:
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
        elif kind is known.EveryNSteps and "multiples_of" not in self._rules and policy == kind(policy.interval_steps):
            self._rules["multiples_of"] = policy.interval_steps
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


def best_step(infos: Sequence[StepInfo], options: Any) -> int | None:
    """The step that `best_fn` ranks first. Steps without a finite score do not count, and the later wins a tie."""
    scored = []
    for info in infos:
        score = info.recorded.get(SCORE) if info.metrics is None else float(options.best_fn(info.metrics))
        if score is not None and abs(score) < sys.float_info.max:
            scored.append((-score if options.best_mode == "min" else score, info.step))
    return max(scored)[1] if scored else None


def _as_json(metrics: Any) -> Any:
    with jax.transfer_guard("allow"):
        return jax.tree.map(lambda value: value.tolist() if hasattr(value, "tolist") else value, metrics)


def _set_rules(policy: Keep | None) -> dict[str, Any]:
    return {rule: value for rule, value in vars(policy).items() if value not in (None, ())} if policy else {}


def _spaced(infos: Sequence[StepInfo], interval: timedelta) -> list[bool]:
    """Keeps the first step, and each that was saved at least `interval` after the last one kept."""
    kept = list(infos[:1])
    for info in infos[1:]:
        if info.time - kept[-1].time >= interval:
            kept.append(info)
    numbers = {info.step for info in kept}
    return [info.step in numbers for info in infos]
