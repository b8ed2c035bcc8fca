"""Metrics as a step's record holds them: flat, and strict JSON."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.units import MiB, check_text, format_size

METRICS_LIMIT = DOCUMENT_LIMIT - MiB
"""The rest of the record's room is for its other fields."""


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


def check_metrics(numbers: dict[str, float | None]) -> None:
    """Raises ValueError for flattened metrics that a step's record could not hold."""
    for name in numbers:
        check_text(name, "The metric name")
    size = len(msgspec.json.encode(numbers)) + len("\n   ") * len(numbers)  # the record is indented
    if size > METRICS_LIMIT:
        raise ValueError(
            f"These {len(numbers):,} metrics take {format_size(size)}, and a step holds {format_size(METRICS_LIMIT)} "
            "at most. Nothing was written. Give fewer, and save per-example values as an array in the state."
        )


def _walk(metrics: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _walk(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
