"""Markdown tables, and the chart of memory over time."""

from collections.abc import Iterable, Sequence

_COLUMNS = {
    "first_stall": "First stall",
    "stall": "Later stall",
    "durable": "Until durable",
    "restore": "Cold restore",
    "disk": "On disk",
    "peak_rss": "Peak RSS",
    "left_rss": "RSS left",
    "peak_commit": "Peak commit",
    "left_commit": "Commit left",
    "restore_rss": "Restore RSS",
    "fetched": "Fetched",
}


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def case_table(rows: list[dict]) -> str:
    """A time is followed by how many times faster it is than default Orbax, and a size by its share of Orbax's.

    In a case without Orbax, the raw direct write takes its place.
    """
    by_method = {row["method"]: row for row in rows}
    orbax = by_method.get("Orbax") or by_method.get("raw, direct", {})
    columns = _COLUMNS | ({"first_stall": "Lost: first", "stall": "Lost: later"} if rows[0]["in_loop"] else {})
    names = [name for name in columns if name != "fetched" or any(name in row for row in rows)]

    def cell(row: dict, name: str) -> str:
        if name not in row:
            return "out of memory" if len(row) == 3 and name == names[0] else ""
        value = row[name]
        if name.endswith(("rss", "commit")):
            return f"{value / 2**20:,.0f} MiB"
        if name in ("disk", "fetched"):
            share = f" ({value / orbax[name]:.3f}x)" if name in orbax and row is not orbax else ""
            return f"{value / 1e6:,.1f} MB{share}"
        ratio = f" ({orbax[name] / value:.1f}x)" if name in orbax and row is not orbax and value > 0 else ""
        return (f"{value * 1e3:.1f} ms" if value < 0.1 else f"{value:.{3 if value < 1 else 2}f} s") + ratio

    size = max(row.get("bytes", 0) for row in rows)
    title = f"{rows[0]['case']}: {size / 1e9:.1f} GB" if size > 1e9 else f"{rows[0]['case']}: {size / 1e6:.1f} MB"
    body = ([row["method"], *(cell(row, name) for name in names)] for row in rows)
    return f"### {title}\n\n{table(['', *map(columns.get, names)], body)}\n"


def chart(rows: list[dict], file: str) -> None:
    from matplotlib.figure import Figure

    lines = {
        "Orbax": ("Orbax", "#b5523b"),
        "Keeper": ("ckptkeeper", "#7fa8c9"),
        "Keeper, 256 MiB": ('ckptkeeper, host_budget="256MiB"', "#14507d"),
    }
    figure = Figure(figsize=(8, 3), dpi=130, layout="constrained")
    axes = figure.subplots()
    for row in (row for row in rows if row["method"] in lines and "timeline" in row):
        seconds, rss = zip(*row["timeline"], strict=True)
        label, colour = lines[row["method"]]
        axes.plot(seconds, [size / 1e9 for size in rss], label=label, color=colour, linewidth=1.8)
    axes.set_title(f"Four saves of a {rows[0]['bytes'] / 1e9:.1f} GB state, each followed by a train step", loc="left")
    axes.set(xlabel="seconds", ylabel="extra host memory (GB)", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    figure.savefig(file)
