"""Metrics as a step's record holds them: flat, and strict JSON."""

import math
from collections.abc import Iterator, Mapping
from typing import Any


def flatten_metrics(metrics: Mapping[Any, Any]) -> tuple[dict[str, float | None], list[str]]:
    """The values that are single numbers, with None for NaN and infinities, and the names of the others."""
    numbers: dict[str, float | None] = {}
    skipped = []
    for name, value in _walk(metrics, ""):
        try:
            number = float(value.item() if hasattr(value, "item") else value)
            numbers[name] = number if math.isfinite(number) else None
        except (TypeError, ValueError, OverflowError, RuntimeError):
            skipped.append(name)
    return numbers, skipped


def _walk(metrics: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _walk(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
