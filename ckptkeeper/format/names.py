"""Which items and leaves can have a folder of their own. Orbax escapes nothing, so the rest are refused."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

from ckptkeeper.format.contents import EMPTY_KINDS, Item, Leaf, label
from ckptkeeper.format.orbax_files import ITEM_FILES, METRICS_ITEM, STEP_METADATA
from ckptkeeper.storage import MARKER

_SAFE_PATH = re.compile(
    rb"""
    (?=.{,901}$)        # object stores allow 1,024 bytes, and the run's own path needs some
    (?:
        (?!\.\.?/)
        [^/]{1,255}
        (?<!\.__lock)   # tensorstore refuses such a name
        /
    )+
    """,
    re.VERBOSE,
)


def is_safe(key: str) -> bool:
    """Whether `key` is a relative path that stays inside its folder and that every store accepts."""
    return key.isprintable() and _SAFE_PATH.fullmatch(key.encode() + b"/") is not None


def item_problem(name: str) -> str | None:
    if name == METRICS_ITEM:
        return f"item {name!r}: Orbax keeps this name for itself. Pass metrics= to save, or rename the item"
    reserved = name in (STEP_METADATA, MARKER) or name.startswith("ckptkeeper-") or ".orbax-checkpoint-tmp" in name
    if reserved or "/" in name or not is_safe(name):
        return f"item {name!r}: not usable as a folder's name. Rename the item"
    return None


def leaf_problems(item: str, leaves: list[Leaf]) -> Iterator[str]:
    """Why some of an item's leaves cannot be stored under their names."""
    by_name: dict[str, Leaf] = {}
    for leaf in leaves:
        first = leaf if leaf.kind in EMPTY_KINDS else by_name.setdefault(leaf.name, leaf)
        if first is not leaf:
            yield f"{label(item, leaf.path)}: has the same name on disk as {label(item, first.path)}. Rename a key"
    folders = {name: leaf for name, leaf in by_name.items() if leaf.is_array and leaf.path}
    for name, leaf in folders.items():
        parts = name.split("/")
        if not is_safe(name) or parts[0] in ITEM_FILES:
            yield f"{label(item, leaf.path)}: Orbax would store it in the folder {name!r}. Rename a key"
            continue
        for depth in range(1, len(parts)):
            outer = folders.get("/".join(parts[:depth]))
            if outer:
                yield f"{label(item, leaf.path)}: would be stored inside {label(item, outer.path)}. Rename a key"
                break


def case_clashes(items: Mapping[str, Item]) -> list[str]:
    """The items and arrays that would share a folder on a disk that ignores case, as macOS and Windows do."""
    problems = []
    item_folders: dict[str, str] = {}
    for name, item in items.items():
        if item_folders.setdefault(_folded(name), name) != name:
            problems.append(f"item {name!r}: would share a folder with {item_folders[_folded(name)]!r}. Rename one")
        array_folders: dict[str, Leaf] = {}
        for leaf in item.leaves:
            first = array_folders.setdefault(_folded(leaf.name), leaf) if leaf.is_array else leaf
            if first is not leaf:
                ours, theirs = label(name, leaf.path), label(name, first.path)
                problems.append(f"{ours}: would share a folder with {theirs}. Rename a key")
    return problems


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
