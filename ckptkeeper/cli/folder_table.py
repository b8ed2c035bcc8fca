"""A folder of runs as rows, largest first and with subtotals, for `inspect` and for the report."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptkeeper.cli.inventory import Inventory, Part, parents
from ckptkeeper.cli.output import count
from ckptkeeper.cli.step_table import age
from ckptkeeper.cli.survey import Survey
from ckptkeeper.storage import join
from ckptkeeper.units import format_size

HEADER = ("size", "can go", "steps", "age", "state", "owner", "path")
_WORTH_A_ROW = 0.01
"""A folder of other files that takes less than this share of the whole is added to the files beside it."""
_EMPTY_FOLDER_BYTES = 64 * 1024


class Line(NamedTuple):
    cells: tuple[str, ...]
    bytes: int
    part: Part | None = None
    """None for a total."""


def lines(inventory: Inventory) -> list[Line]:
    return [*_lines_in(inventory, ""), _total(inventory.parts, count(len(inventory.surveys), "run"))]


def state_of_run(survey: Survey) -> str:
    if survey.writer:
        return "training"
    if not survey.steps:
        return "no step"
    return "foreign" if survey.foreign else "idle" if survey.policy else "no policy"


def _lines_in(inventory: Inventory, folder: str) -> Iterator[Line]:
    def home(key: str) -> str:
        return next((up for up in parents(key) if up in inventory.folders), "")

    groups: list[list[Line]] = []
    small: list[Part] = []
    for part in inventory.parts:
        if part.key == folder and part.kind == "other":
            small.append(part)
        elif home(part.key) != folder:
            continue
        elif part.key in inventory.folders:
            inner = list(_lines_in(inventory, part.key))
            subtotal = _total(inventory.below(part.key), f"{part.key}/")
            groups.append([subtotal, *map(_indented, inner)] if len(inner) > 1 else inner)
        elif part.kind == "other" and part.bytes < _WORTH_A_ROW * inventory.total_bytes:
            small.append(part)
        else:
            groups.append([_line(part)])
    size = sum(part.bytes for part in small)
    if size > _EMPTY_FOLDER_BYTES:
        owners = {part.owner for part in small}
        groups.append([_line(Part(join(folder, "*"), "other", size, owners.pop() if len(owners) == 1 else None))])
    for group in sorted(groups, key=lambda group: -group[0].bytes):
        yield from group


def _indented(line: Line) -> Line:
    return line._replace(cells=(*line.cells[:-1], f"  {line.cells[-1]}"))


def _line(part: Part) -> Line:
    survey = part.survey
    figures: tuple[str, ...] = ("", "", "", "other files" if part.kind == "other" else part.kind)
    if survey:
        can_go = format_size(survey.reclaimable_bytes) if survey.reclaimable_bytes else "-"
        figures = (can_go, f"{len(survey.steps):,}", age(survey.last_written), state_of_run(survey))
    return Line((format_size(part.bytes), *figures, part.owner or "", part.key or "."), part.bytes, part)


def _total(parts: list[Part], name: str) -> Line:
    surveys = [part.survey for part in parts if part.survey]
    size, can_go = sum(part.bytes for part in parts), sum(survey.reclaimable_bytes for survey in surveys)
    steps = f"{sum(len(survey.steps) for survey in surveys):,}" if surveys else ""
    return Line((format_size(size), format_size(can_go) if can_go else "", steps, "", "", "", name), size)
