"""The report's page for a folder: where the space went, and then each run's own report, folded."""

from ckptkeeper.cli import folder_table
from ckptkeeper.cli.inventory import Inventory
from ckptkeeper.cli.output import count, shares
from ckptkeeper.cli.report import charts, costs, page
from ckptkeeper.cli.report.markup import tag
from ckptkeeper.cli.report.timeline import Timeline
from ckptkeeper.units import format_duration, format_size


def render(inventory: Inventory, name: str) -> str:
    runs = {part.key or ".": (part.survey, Timeline(part.survey)) for part in inventory.parts if part.survey}
    lost = {key: costs.lost_time(timeline) for key, (_, timeline) in runs.items()}
    curve = costs.total(costs.measured_disk_use(*run) for run in runs.values())
    training = sum(bool(survey.writer) for survey in inventory.surveys)
    tiles = [
        ("On disk", format_size(inventory.total_bytes), count(sum(len(x.steps) for x in inventory.surveys), "step")),
        ("Runs", f"{len(runs):,}", f"{training:,} training"),
        ("Can go", format_size(sum(x.reclaimable_bytes for x in inventory.surveys)), "by the stored policies"),
        ("Lost to saves", format_duration(sum(x.stalled for x in lost.values())), "over all runs"),
        ("Lost to restarts", format_duration(sum(x.to_restarts for x in lost.values())), "over all runs"),
    ]
    lines = folder_table.lines(inventory)
    header = [title.capitalize() for title in folder_table.HEADER]
    totals = [at for at, line in enumerate(lines) if line.part is None]
    disk = [
        *charts.disk_chart(curve),
        tag("p", f"By kind: {shares(inventory.by_kind())}."),
        *([tag("p", f"By owner: {shares(inventory.by_owner())}.")] if inventory.by_owner() else []),
        page.table(header, [line.cells for line in lines], right=range(4), bold=totals),
    ]
    worst = sorted((key for key in lost if lost[key].elapsed), key=lambda key: -sum(lost[key][:4]))
    rows = [[*(format_duration(seconds) if seconds else "-" for seconds in lost[key]), key] for key in worst]
    time_table = page.table(["Stalled", "Redone", "Resuming", "Between jobs", "Elapsed", "Run"], rows, right=range(5))
    details = (
        tag("details", tag("summary", key), *page.run_parts(survey, timeline, anchors=False))
        for key, (survey, timeline) in runs.items()
    )
    return page.document(
        name,
        inventory.url,
        page.tiles(tiles),
        *(tag("p", f"{x['path']}: {x['error']}", class_="warning") for x in inventory.failures),
        page.section("Disk", disk, ""),
        page.section("Time lost", [time_table] if rows else [], page.NO_HISTORY),
        page.section("Runs", details, "There is no run."),
    )
