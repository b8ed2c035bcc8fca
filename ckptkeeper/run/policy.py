"""A retention policy, as it is given, stored and shown. `retention` applies it."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import msgspec

from ckptkeeper.units import Duration, Size, format_duration, format_size, parse_count, parse_duration, parse_size

_LOSS = re.compile(r"(val|eval|train|test)?(loss|losses|err|error|errors|mse|rmse|mae|nll|ppl|perplexity|wer|cer|xent)")
_QUALIFIER = re.compile(r"train|eval|val|valid|validation|dev|test|mean|avg|total|rate|ema|epoch|top[0-9]*|[0-9]+")
_NEGATION = re.compile(r"neg|negative|negated|minus|inv|inverse|win|no|zero")


@dataclass(frozen=True)
class Best:
    """A retention rule that keeps the steps with the best values of a metric.

    >>> Best("eval/loss").mode
    'min'
    >>> print(Keep(best=Best("psnr", n=3, mode="max")))
    best 3 by max psnr

    Args:
        metric: The metric's name, as passed to `save` or `record`. Nested keys are joined with `/`.
        n: How many steps to keep.
        mode: "min" keeps the lowest values and "max" the highest. It may be left out only if the name plainly
            means a loss or an error.

    Raises:
        ValueError: The mode is needed, or an argument is invalid.
    """

    metric: str
    n: int = 1
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise ValueError(f"Best needs a metric's name, not {self.metric!r}.")
        if self.mode is None:
            if not _means_a_loss(self.metric):
                raise ValueError(
                    f"best={self.metric!r} needs a mode: '{self.metric}:max' as text, or else mode='max'. "
                    "If lower is better, say 'min'."
                )
            object.__setattr__(self, "mode", "min")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode={self.mode!r} must be 'min' or 'max'.")
        object.__setattr__(self, "n", parse_count(self.n, "n"))


@dataclass(frozen=True, init=False)
class Keep:
    """A retention policy. Rules add up: a step stays if any of them wants it.

    >>> print(Keep(last=2, every=5000, within="6h"))
    last 2, every 5000, within 6 h

    Args:
        last: Keeps this many of the newest steps.
        every: Keeps the first step at or after each multiple of this number.
        best: One `Best` rule, or several.
        within: Keeps the steps that were saved at most this long before the newest.
        max_bytes: Drops the least valuable of the kept steps until the rest fit. Alone, it keeps what fits.
        archive_items: Thins the steps that are kept only as milestones or as the best to these items.
        multiples_of: Keeps only exact multiples of this number. The stand-in stores Orbax's `keep_period` here.

    Raises:
        ValueError: There is no rule, or one is invalid.
    """

    last: int | None
    every: int | None
    best: tuple[Best, ...]
    within: float | None
    max_bytes: int | None
    archive_items: tuple[str, ...]
    multiples_of: int | None

    def __init__(
        self,
        last: int | None = None,
        every: int | None = None,
        best: Best | Iterable[Best] | None = None,
        within: Duration | None = None,
        max_bytes: Size | None = None,
        archive_items: str | Iterable[str] | None = None,
        *,
        multiples_of: int | None = None,
    ) -> None:
        vars(self).update(  # the class is frozen
            last=None if last is None else parse_count(last, "last"),
            every=None if every is None else parse_count(every, "every"),
            best=_as_tuple(best, Best, "best"),
            within=None if within is None else parse_duration(within, "within"),
            max_bytes=None if max_bytes is None else parse_size(max_bytes, "max_bytes"),
            archive_items=_as_tuple(archive_items, str, "archive_items"),
            multiples_of=None if multiples_of is None else parse_count(multiples_of, "multiples_of"),
        )
        if not self.selects and self.max_bytes is None:
            raise ValueError(
                "Keep() needs a rule: last, every, best, within or max_bytes. To keep all steps, use Keep(every=1)."
            )

    @property
    def selects(self) -> bool:
        """Whether any rule picks steps to keep. `max_bytes` and `archive_items` only take away."""
        return bool(self.last or self.every or self.multiples_of or self.best or self.within is not None)

    def to_json(self) -> dict[str, Any]:
        """Returns the rules that are set, as the manifest stores them."""
        rules = {rule.name: getattr(self, rule.name) for rule in fields(self)}
        return msgspec.to_builtins({name: value for name, value in rules.items() if value not in (None, ())})

    @classmethod
    def from_json(cls, rules: Mapping[str, Any]) -> "Keep":
        """Returns the policy that `to_json` gave `rules` for."""
        return cls(**{**rules, "best": [Best(**best) for best in rules.get("best", ())]})

    def __str__(self) -> str:
        parts = [
            self.last and f"last {self.last}",
            self.every and f"every {self.every}",
            self.multiples_of and f"multiples of {self.multiples_of}",
            *(f"best {best.n} by {best.mode} {best.metric}" for best in self.best),
            self.within is not None and f"within {format_duration(self.within)}",
            self.max_bytes is not None and f"at most {format_size(self.max_bytes)}",
            self.archive_items and f"archive {' + '.join(self.archive_items)}",
        ]
        return ", ".join(part for part in parts if part)


def near_misses(metric: str, names: Iterable[str]) -> list[str]:
    """Returns those of `names` that someone who wrote `metric` probably meant.

    >>> near_misses("loss", ["eval/loss", "Loss", "los", "loss_scale"])
    ['eval/loss', 'Loss', 'los']

    A name that says less than `metric`, or something else, is no near miss: the metric may be recorded later.

    >>> near_misses("eval/top1", ["top1", "train/top1", "eval/top5"])
    []
    """
    wanted = _words(metric)

    def is_near(words: list[str]) -> bool:
        if words[-len(wanted) :] == wanted or "".join(words) == "".join(wanted):
            return True
        if len(words) != len(wanted):
            return False
        differences = [pair for pair in zip(words, wanted, strict=True) if pair[0] != pair[1]]
        return len(differences) == 1 and _is_typo(*differences[0])

    return [name for name in names if wanted and is_near(_words(name))]


def _is_typo(word: str, other: str) -> bool:
    return (word + other).isalpha() and difflib.SequenceMatcher(a=word, b=other).ratio() >= 0.85


def _words(name: str) -> list[str]:
    """Splits at punctuation and at camel case, into lower-case words."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def _means_a_loss(name: str) -> bool:
    """True for `eval/loss` and `error_rate`, but not for `loss_scale` or `neg_loss`."""
    words = [word for word in _words(name) if not _QUALIFIER.fullmatch(word)]
    return bool(words and _LOSS.fullmatch(words[-1])) and not any(map(_NEGATION.fullmatch, words))


def _as_tuple(value: Any, kind: type, setting: str) -> tuple[Any, ...]:
    if value is None:
        return ()
    values = (value,) if isinstance(value, kind) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(one, kind) for one in values):
        raise ValueError(f"{setting}={value!r} must be a {kind.__name__} or a list of them.")
    return values
