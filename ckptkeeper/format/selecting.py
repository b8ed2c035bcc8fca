"""Choosing a part of a checkpoint's leaves, and giving them other paths. Loads and exports share it. Pure."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec.structs import replace

from ckptkeeper.errors import NoCheckpoint
from ckptkeeper.format.contents import Leaf

Path = tuple[str, ...]
Rename = Mapping[str, str] | Callable[[str], str] | None

VARIABLE_KEY = "value"
"""An NNX variable keeps its array under this key. A pure dict has the array in the variable's place."""


def split_subtree(where: str, items: Collection[str], item: str | None, subtree: str | None) -> tuple[str | None, str]:
    """Returns the item and the path in it, since a subtree's path may start with its item."""
    path = (subtree or "").strip("/")
    if path and item is None:
        first, _, rest = path.partition("/")
        item, path = (first, rest) if first in items or len(items) > 1 else (next(iter(items)), path)
    if item is not None and item not in items:
        raise NoCheckpoint(f"{where} has no item {item!r}. Its items are {sorted(items)}.")
    return item, path


def below_subtree(where: str, leaves: list[Leaf], subtree: str) -> list[Leaf]:
    if not subtree:
        return leaves
    found = []
    for leaf in leaves:
        for depth in range(1, len(leaf.path) + 1):  # a key may have a slash of its own
            if "/".join(leaf.path[:depth]) == subtree:
                found.append(below(leaf, depth))
                break
    if not found:
        tops = sorted({leaf.path[0] for leaf in leaves if leaf.path})
        shown = f"{tops[:20]}{' and more' if len(tops) > 20 else ''}"
        raise NoCheckpoint(f"{where} has no subtree {subtree!r}. Its tree starts with {shown}.")
    return found


def below(leaf: Leaf, depth: int) -> Leaf:
    """The leaf as seen from `depth` levels down its path."""
    return replace(leaf, path=leaf.path[depth:], keys=leaf.keys[depth:], above=leaf.above + leaf.path[:depth])


def variables(paths: Iterable[Path]) -> set[Path]:
    """Those of a tree's paths that end as an NNX variable's does: in a `value` that has no siblings."""
    paths = list(paths)
    found = [path for path in paths if path[-1:] == (VARIABLE_KEY,)]
    below_each = Counter(path[:depth] for path in paths for depth in range(len(path))) if found else Counter()
    return {path for path in found if below_each[path[:-1]] == 1}


class Renamer:
    """Applies the `rename` argument. The first pattern that matches a whole path counts."""

    def __init__(self, rename: Rename) -> None:
        self._function = rename if callable(rename) else None
        rules = {} if rename is None or callable(rename) else rename
        if not isinstance(rules, Mapping):
            raise TypeError(f"rename must be a dict from patterns to paths, or a function, not {type(rules).__name__}.")
        self._rules = []
        for pattern, template in rules.items():
            try:
                self._rules.append((re.compile(pattern), template))
                self._rules[-1][0].sub(template, "")  # checks the groups that it refers to
            except (re.error, IndexError, TypeError) as error:
                raise ValueError(f"rename: {pattern!r} to {template!r} is not valid: {error}.") from None
        self.unused = [pattern.pattern for pattern, _ in self._rules]
        """The patterns that have matched nothing yet."""

    def __call__(self, path: Path, is_variable: bool) -> Path:
        """A pattern may leave out the `value` that ends the path of a variable."""
        text = "/".join(path)
        spellings = [text, "/".join(path[:-1])] if is_variable else [text]
        new = self._function(text) if self._function else self._apply(spellings)
        if not isinstance(new, str):
            raise TypeError(
                f"rename returned {new!r} for {text!r}. It must return a path, such as the one it is given."
            )
        return path if new == text else tuple(new.split("/"))

    def _apply(self, spellings: list[str]) -> str:
        for pattern, template in self._rules:
            for match in filter(None, map(pattern.fullmatch, spellings)):
                if pattern.pattern in self.unused:
                    self.unused.remove(pattern.pattern)
                return match.expand(template)
        return spellings[0]
