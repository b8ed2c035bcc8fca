"""Sizes, durations and other people's text, as they are typed and shown."""

import re
from contextlib import suppress
from datetime import timedelta
from numbers import Integral, Real

import pytimeparse

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

Size = int | float | str
Duration = int | float | str | timedelta


def parse_size(value: Size, setting: str) -> int:
    """Bytes from a number or from text: `2GiB` and `2Gi` are binary, `2 gb` and `2G` decimal."""
    size: object = value
    if isinstance(value, str):
        import bitmath

        with suppress(ValueError):
            text = re.sub(r"\s+(?=[a-z])", "", value.strip().lower())
            text = re.sub(r"(?<=[0-9])b$", "", text)  # nobody means bits
            size = bitmath.parse_string(text, system=bitmath.SI, strict=False).bytes
    return int(_amount(size, f"{setting}={value!r} is not a size. Give bytes, or text like '512MiB' or '1.5 GB'."))


def parse_duration(value: Duration, setting: str) -> float:
    """Seconds from a number, a timedelta, or text like `15m` and `1h30m`."""
    seconds: object = value
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str) and len(value) < 100:
        if value.count(":") == 1:
            raise ValueError(f"{setting}={value!r} could be hours or minutes. Name the units, as in '1h30m'.")
        text = " ".join(value.lower().split())
        number = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(ms)?", text)  # pytimeparse knows neither form
        seconds = float(number[1]) / (1000 if number[2] else 1) if number else pytimeparse.parse(text)
    return _amount(seconds, f"{setting}={value!r} is not a duration. Give seconds, or text like '15m' or '1h30m'.")


def parse_count(value: object, setting: str, least: int = 1) -> int:
    """A whole number, given as one or as text."""
    number = value
    if isinstance(value, str) and not re.search(r"\.[0-9]{3}\s*$", value):  # `5.000` may be five thousand
        with suppress(ValueError):
            number = int(value) if value.strip().isdecimal() else float(value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < least:
        raise ValueError(f"{setting}={value!r} must be a whole number, {least} or more.")
    return int(number)


def _amount(value: object, complaint: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < 2**80:  # type: ignore[operator]
        raise ValueError(complaint)
    return float(value)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{3 if seconds < 999 * length else 5}g} {unit}"
    if 0 < seconds < 0.1:
        return f"{round(seconds * 1000, 2):.2g} ms" if seconds < 0.01 else f"{seconds * 1000:.0f} ms"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def check_text(text: object, what: str) -> None:
    """Raises TypeError or ValueError unless `text` is a string that can be stored as UTF-8."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} {text[:100]!a} is not valid Unicode. Remove its surrogate characters.") from None


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
