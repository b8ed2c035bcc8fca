"""A retention policy, as it is given, stored and shown. `retention` applies it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import msgspec

from ckptkeeper.units import Duration, Size, format_duration, format_size, parse_count, parse_duration, parse_size

_SOUNDS_LIKE_A_GAIN = re.compile(r"(?!.*(loss|err)).*(acc|success|reward|return|f1|auc|bleu)", re.IGNORECASE)


@dataclass(frozen=True)
class Best:
    """Keeps the `n` steps with the lowest (`mode="min"`) or highest (`"max"`) value of a metric.

    The mode is "min" unless given. A name like `accuracy` needs one, since "min" would keep its worst step.
    """

    metric: str
    n: int = 1
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise ValueError(f"Best needs a metric's name, not {self.metric!r}.")
        if self.mode is None and _SOUNDS_LIKE_A_GAIN.match(self.metric):
            raise ValueError(f"best={self.metric!r} needs a mode: '{self.metric}:max' as text, or else mode='max'.")
        object.__setattr__(self, "mode", "min" if self.mode is None else self.mode)
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode={self.mode!r} must be 'min' or 'max'.")
        object.__setattr__(self, "n", parse_count(self.n, "n"))


@dataclass(frozen=True, init=False)
class Keep:
    """A retention policy. Rules add up: a step stays if any of them wants it.

    >>> print(Keep(last=2, every=5000, within="6h"))
    last 2, every 5000, within 6 h

    Args:
        last: The newest so many steps.
        every: Steps that are multiples of this.
        best: One `Best`, or several.
        within: Steps saved at most this long before the newest.
        max_bytes: Drops the least valuable of the kept steps until they fit. Alone, it keeps what fits.
        archive_items: Steps kept only by `every` or `best` are thinned to these items.
    """

    last: int | None
    every: int | None
    best: tuple[Best, ...]
    within: float | None
    max_bytes: int | None
    archive_items: tuple[str, ...]

    def __init__(
        self,
        last: int | None = None,
        every: int | None = None,
        best: Best | Iterable[Best] | None = None,
        within: Duration | None = None,
        max_bytes: Size | None = None,
        archive_items: str | Iterable[str] | None = None,
    ) -> None:
        vars(self).update(
            last=None if last is None else parse_count(last, "last"),
            every=None if every is None else parse_count(every, "every"),
            best=_several(best, Best, "best"),
            within=None if within is None else parse_duration(within, "within"),
            max_bytes=None if max_bytes is None else parse_size(max_bytes, "max_bytes"),
            archive_items=_several(archive_items, str, "archive_items"),
        )
        if not self.selects and self.max_bytes is None:
            raise ValueError(
                "Keep() needs a rule: last, every, best, within or max_bytes. To keep all steps, use Keep(every=1)."
            )

    @property
    def selects(self) -> bool:
        """Whether any rule picks steps, as `max_bytes` does not."""
        return bool(self.last or self.every or self.best or self.within is not None)

    def to_json(self) -> dict[str, Any]:
        rules = ((rule.name, getattr(self, rule.name)) for rule in fields(self))
        return msgspec.to_builtins({name: value for name, value in rules if value not in (None, ())})

    @classmethod
    def from_json(cls, rules: Mapping[str, Any]) -> "Keep":
        return cls(**{**rules, "best": [Best(**best) for best in rules.get("best", ())]})

    def __str__(self) -> str:
        parts = [
            self.last and f"last {self.last}",
            self.every and f"every {self.every}",
            *(f"best {best.n} by {best.mode} {best.metric}" for best in self.best),
            self.within is not None and f"within {format_duration(self.within)}",
            self.max_bytes is not None and f"at most {format_size(self.max_bytes)}",
            self.archive_items and f"archive {' + '.join(self.archive_items)}",
        ]
        return ", ".join(part for part in parts if part)


def _several(value: Any, kind: type, setting: str) -> tuple[Any, ...]:
    single = isinstance(value, kind) or not isinstance(value, Iterable)
    values = () if value is None else (value,) if single else tuple(value)
    if not all(isinstance(one, kind) for one in values):
        raise ValueError(f"{setting}={value!r} must be a {kind.__name__} or a list of them.")
    return values
