"""Saving and restoring one case by each of its methods."""

import os
import statistics
from dataclasses import asdict
from pathlib import Path

from cases import Case
from watching import drop_from_cache, watch

from ckptkeeper.storage import open_store


def measure(case: Case, folder: str, repeats: int) -> list[dict]:
    """A row for each method: the median of each figure. The methods take turns, so that drift hits all alike."""
    runs: dict[str, list[dict]] = {}
    readers = {case.methods[0]: case.readers, "Orbax": ("ck.load of Orbax's",) if case.readers else ()}
    for _ in range(repeats):
        for method in case.methods:
            directory = f"{folder}/run"
            if (row := _save(case, method, directory)) and not method.startswith("bare"):
                row["disk"] = _bytes_on_disk(directory)
                row |= _restore(case, method, directory)
                for reader in readers.get(method, ()):
                    runs.setdefault(reader, []).append(_restore(case, reader, directory))
            runs.setdefault(method, []).append(row)
            for name in ("run", "run-scratch"):
                open_store(folder).delete_tree(name)
            os.sync()
    order = [name for method in case.methods for name in (method, *readers.get(method, ()))]
    return [
        {"case": case.name, "in_loop": bool(case.loop), "method": method, **_medians(runs[method])}
        for method in order
        if method in runs
    ]


def _save(case: Case, method: str, directory: str) -> dict:
    task = "train" if case.loop and not method.startswith("raw") else "save"
    if not (marks := watch(task, asdict(case), method, directory)):
        return {}
    start, end = marks
    stalls = {"first_stall": end["stalls"][0], "stall": statistics.median(end["stalls"][1:] or end["stalls"])}
    row = {"bytes": end["bytes"], "durable": statistics.median(end["durables"])}
    if method.startswith("bare"):
        return stalls | (row if "raw" in method else {})
    if method.startswith("raw"):
        return row
    return (
        row
        | stalls
        | {
            "peak_rss": end["peak"] - start["rss"],
            "left_rss": end["rss"] - start["rss"],
            "peak_commit": max(commit for _, _, commit in end["samples"]) - start["commit"],
            "left_commit": end["commit"] - start["commit"],
            "timeline": [(at - end["samples"][0][0], rss - start["rss"]) for at, rss, _ in end["samples"]],
        }
    )


def _restore(case: Case, method: str, directory: str) -> dict:
    drop_from_cache(directory)
    if not (marks := watch("restore", asdict(case), method, f"{directory}/1" if method == "verify" else directory)):
        return {}
    start, end = marks
    fetched = {} if end["fetched"] is None else {"fetched": end["fetched"]}
    return {"restore": end["seconds"], "restore_rss": end["peak"] - start["rss"] - end["resident"], **fetched}


def _bytes_on_disk(directory: str) -> int:
    """Of all the steps together. As `du` does, it counts whole blocks, and a file with several names once."""
    store = open_store(directory)
    if not store.local_path(""):
        return sum(file.size for file in store.walk(""))
    return sum({info.st_ino: 512 * info.st_blocks for info in map(os.lstat, Path(directory).rglob("*"))}.values())


def _medians(rows: list[dict]) -> dict:
    figures = {name: [row[name] for row in rows if name in row] for name in max(rows, key=len)}
    return {name: values[-1] if name == "timeline" else statistics.median(values) for name, values in figures.items()}
