"""`inspect`, for one step: its tree, from the metadata alone."""

from collections.abc import Iterator
from typing import Any

from ckptkeeper.cli import output
from ckptkeeper.cli.output import GAP, Row, count
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.step_table import age, metric
from ckptkeeper.cli.survey import state_of, step_json
from ckptkeeper.format.contents import DEFAULT_ITEM, Item, Leaf
from ckptkeeper.run.opening import Located, open_step
from ckptkeeper.run.step import Step
from ckptkeeper.units import format_size

_Branch = list[tuple[tuple[str, ...], Leaf]]
"""Leaves, each with the part of its path that is still to be shown."""

_NAME_COLUMNS = 16


def inspect_step(place: Located, step: Step | None, depth: int | None, as_json: bool) -> Status:
    assert place.folder is not None
    checkpoint = open_step(place.store, place.folder)
    items = {name: item for name, item in checkpoint.items.items() if place.item in (None, name)}
    arrays = [leaf for _, leaf in checkpoint.arrays(place.item)]
    size = sum(leaf.nbytes for leaf in arrays)
    if as_json:
        trees = {name: {"kind": x.kind, "leaves": list(map(_leaf_json, x.leaves))} for name, x in items.items()}
        about = {"path": checkpoint.path, "checksummed": checkpoint.checksummed, "array_bytes": size}
        output.print_json({**(step_json(step) if step else {"step": None}), **about, "tree": trees})
        return Status.OK
    meshes = dict.fromkeys(filter(None, map(_mesh, arrays)))
    output.say(checkpoint.path, "bold")
    output.facts(
        [
            ("Saved", f"{age(step.saved_at)} ago" if step and step.saved_at else None),
            ("State", state_of(step) + (", pinned" if step.pinned else "") if step else None),
            ("Metrics", ", ".join(f"{name}={metric(step, name)}" for name in step.metrics) if step else None),
            ("Arrays", f"{format_size(size)} in {count(len(arrays), 'array')}"),
            ("Mesh", "; ".join(meshes)),
            ("Checksums", "CRC32C" if checkpoint.checksummed else "none in this format"),
        ]
    )
    output.say()
    _print_tree(items, depth)
    return Status.OK


def _print_tree(items: dict[str, Item], depth: int | None) -> None:
    bare = list(items) == [DEFAULT_ITEM]
    leaves = [(x.path if bare and x.path else (name, *x.path), x) for name, item in items.items() for x in item.leaves]
    rows = list(_rows(leaves, 0, depth))
    rows += [Row((name, item.kind, "", "", "")) for name, item in items.items() if not item.leaves]
    header = ("leaf", "dtype", "shape", "size", "sharding")
    widths = [max(map(len, column)) + GAP for column in zip(header, *(row.cells for row in rows), strict=True)]
    room = max(_NAME_COLUMNS, output.width() - sum(widths[1:4]) - min(widths[4] - GAP, 20) - GAP)
    output.table(header, rows, right=[3], first=room)


def _rows(branch: _Branch, level: int, depth: int | None) -> Iterator[Row]:
    children: dict[str, _Branch] = {}
    for path, leaf in branch:
        children.setdefault(path[0], []).append((path[1:], leaf))
    for name, below in children.items():
        # Folders that hold just one other share its line, as in `a/b/c`.
        while all(path and path[0] == below[0][0][0] for path, _ in below):
            name, below = f"{name}/{below[0][0][0]}", [(path[1:], leaf) for path, leaf in below]
        name = "  " * level + name
        for leaf in (leaf for path, leaf in below if not path):
            yield _leaf_row(name, leaf)
        below = [(path, leaf) for path, leaf in below if path]
        size = format_size(sum(leaf.nbytes for _, leaf in below))
        if below and level + 1 == depth:
            yield Row((f"{name}/", "", count(len(below), "leaf", "leaves"), size, ""))
        elif below:
            yield Row((f"{name}/", "", "", size, ""), "bold")
            yield from _rows(below, level + 1, depth)


def _leaf_row(name: str, leaf: Leaf) -> Row:
    if not leaf.is_array:
        return Row((name, leaf.kind if leaf.kind in ("text", "none") else f"empty {leaf.kind}", "", "", ""), "dim")
    shape = f"[{','.join(map(str, leaf.shape))}]"
    cells = (name, "key" if leaf.key_impl else leaf.dtype, shape, format_size(leaf.nbytes))
    note = ", has NaN" if leaf.has_nan else ", has inf" if leaf.has_inf else ""
    return Row((*cells, _sharding(leaf) + note), "red" if leaf.has_nan else "")


def _sharding(leaf: Leaf) -> str:
    if not _mesh(leaf):
        return "one device" if leaf.sharding else "-" if leaf.kind == "jax" else "host"
    spec = (leaf.sharding or {}).get("partition_spec") or []
    axes = ["+".join(map(str, axis)) if isinstance(axis, list | tuple) else str(axis or "-") for axis in spec]
    return f"P({','.join(axes)})" if any(spec) else "replicated"


def _mesh(leaf: Leaf) -> str:
    sharding = leaf.sharding or {}
    axes = zip(sharding.get("axis_names") or (), sharding.get("shape") or (), strict=False)
    return ", ".join(f"{name}={length}" for name, length in axes)


def _leaf_json(leaf: Leaf) -> dict[str, Any]:
    array: dict[str, Any] = {"dtype": leaf.dtype, "shape": leaf.shape, "sharding": leaf.sharding}
    array |= {"has_nan": leaf.has_nan, "has_inf": leaf.has_inf}
    return {"path": leaf.path, "kind": leaf.kind, "bytes": leaf.nbytes, **(array if leaf.is_array else {})}
