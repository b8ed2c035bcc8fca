"""Ranges with round ticks, for numbers, sizes and times."""

import math
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import NamedTuple

_HOUR, _DAY = 3600, 86400
_TIME_STEPS = [1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, *(n * _HOUR for n in (1, 2, 3, 6, 12, 24, 48, 168, 720))]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[tuple[float, str]]

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        return (value - self.low) / (self.high - self.low)


def number_axis(values: Collection[float], *, from_zero: bool = False, unit: str = "") -> Axis:
    low, high = (0, max(values) * 1.06 or 1) if from_zero else _padded(values, 0.08)
    step = _round_step((high - low) / 5)
    digits = max(3, math.ceil(math.log10(max(abs(low), abs(high)) / step)) + 1)
    return _axis(low, high, step, lambda value: f"{value:.{digits}g}{unit}")


def step_axis(steps: Collection[int], ticks: int) -> Axis:
    low, high = _padded(steps, 0.04)
    axis = _axis(low, high, max(1, _round_step((high - low) / ticks)), lambda value: f"{value:,.0f}")
    return axis._replace(ticks=[tick for tick in axis.ticks if tick[0] >= 0])


def size_axis(sizes: Collection[float]) -> Axis:
    power = min(4, int(math.log(max(*sizes, 1), 1024)))
    scale, unit = 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    axis = number_axis([size / scale for size in sizes], from_zero=True, unit=f" {unit}")
    return Axis(0, axis.high * scale, [(value * scale, label) for value, label in axis.ticks])


def time_axis(times: Collection[float]) -> Axis:
    margin = max(0.5, 0.01 * (max(times) - min(times)))
    low, high = min(times) - margin, max(times) + margin
    step = next((step for step in _TIME_STEPS if (high - low) / step <= 9), (high - low) / 8)

    def label(time: float) -> str:
        is_day = step >= _DAY or time % _DAY == 0
        return format_time(time, "%b %d" if is_day else "%H:%M" if step >= 60 else "%H:%M:%S")

    return _axis(low, high, step, label)


def format_time(time: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(form)


def _padded(values: Collection[float], share: float) -> tuple[float, float]:
    low, high = min(values), max(values)
    margin = max(share * (high - low), 1e-9 * abs(high), 1e-300) if high > low else max(abs(high) * share, 1e-300)
    return (low - margin, high + margin) if low or high else (-1, 1)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _axis(low: float, high: float, step: float, label: Callable[[float], str]) -> Axis:
    values = (step * at for at in range(math.ceil(low / step), math.floor(high / step) + 1))
    return Axis(low, high, [(value, label(value)) for value in values])
