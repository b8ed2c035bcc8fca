"""Printing: wrapped to the terminal, plain in a pipe, and with control characters in a run's own text escaped."""

import json
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptkeeper.units import format_size, printable

GAP = 2
_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}


class Row(NamedTuple):
    cells: Sequence[str]
    style: str = ""


def width() -> int:
    return max(40, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 80


def say(text: str = "", style: str = "", indent: int = 0) -> None:
    """Prints a paragraph. Paths are never broken, so that they can be copied."""
    _write((" " * indent + line, style) for line in _wrap(printable(text), width() - indent))


def suggest(text: str, *words: object) -> None:
    """Prints a sentence, and below it a command to copy."""
    say(text)
    _write([("  " + printable(shlex.join(["ckptkeeper", *map(str, words)])), "bold")])


def facts(pairs: Iterable[tuple[str, str | None]]) -> None:
    """Prints names, each beside its value. Those without one are left out."""
    table(None, [Row((name, value)) for name, value in pairs if value])


def table(header: Sequence[str] | None, rows: Sequence[Row], right: Collection[int] = (), first: int = 999) -> None:
    """Prints a table. The last column wraps, and a first cell that is wider than `first` takes a line of its own.

    The caller sees to it that the others fit. rich's tables would take seconds over a run's 10,000 steps.
    """
    rows = [Row(header, "bold"), *rows] if header else rows
    cells = [[printable(cell) for cell in row.cells] for row in rows]
    widths = [max(map(length, column)) for column in zip(*cells, strict=True)][:-1]
    widths[0] = max(length(row[0]) for row in cells if length(row[0]) <= first)
    start = sum(widths) + GAP * len(widths)
    room = max(12, width() - start)
    lines: list[tuple[str, str]] = []
    for row, (*fixed, last) in zip(rows, cells, strict=True):
        if length(fixed[0]) > first:
            lines.append((shorten(fixed[0], width()), row.style))
            fixed[0] = ""
        lead = "".join(_pad(cell, widths[at], at in right) + " " * GAP for at, cell in enumerate(fixed))
        for part in _wrap(last, room):
            lines.append(((lead + part).rstrip(), row.style))
            lead = " " * start
    _write(lines)


def length(text: str) -> int:
    """How many columns `text` takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shorten(text: str, limit: int) -> str:
    """Cuts out the middle, as names differ most at their ends."""
    text = short = printable(text)
    kept = limit - 2
    while length(short) > limit and kept > 1:
        short, kept = f"{text[: kept // 2]}..{text[-((kept + 1) // 2) :]}", kept - 1
    return short


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def shares(sizes: Mapping[str, int]) -> str:
    """Names with their sizes, the largest first."""
    return some([f"{name} ({format_size(sizes[name])})" for name in sorted(sizes, key=lambda name: -sizes[name])])


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def complain(text: str) -> None:
    """Prints one line on stderr."""
    print("ckptkeeper:", printable(" ".join(line.strip() for line in text.split("\n"))), file=sys.stderr)


def _pad(text: str, columns: int, right: bool) -> str:
    space = " " * (columns - length(text))
    return space + text if right else text + space


def _wrap(text: str, columns: int) -> list[str]:
    if length(text) <= columns or " " not in text.lstrip():
        return [text]
    columns = max(columns // 2, columns - (length(text) - len(text)))  # textwrap counts wide characters as one
    return textwrap.wrap(text, columns, break_long_words=False, break_on_hyphens=False) or [""]


def _write(lines: Iterable[tuple[str, str]]) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    encoding = sys.stdout.encoding or "utf-8"
    for line, style in lines:  # line by line: a closed pipe takes part of one large write without an error
        text = f"\x1b[{_CODES[style]}m{line}\x1b[0m\n" if coloured and style else line + "\n"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
