"""One restore: which items it covers, and the tree that it returns."""

import functools
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ckptkeeper.arrays import tree
from ckptkeeper.arrays.items import Items
from ckptkeeper.errors import NoCheckpoint, StateMismatch, bulleted
from ckptkeeper.format.contents import DEFAULT_ITEM, Leaf
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.restoring.matching import Matcher, Options, Wanted
from ckptkeeper.restoring.targets import Target, TargetTree

ADVICE = "To allow other dtypes, pass cast=True to restore or load; for missing or extra leaves, partial=True."
_BARE_ITEMS = (DEFAULT_ITEM, "pytree", "state")  # the last two are what Orbax's v1 API calls its one item


class Request:
    """Matches a target against a checkpoint. Once `wanted` has been read, `result` builds the state."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        target: Target,
        options: Options,
        item: str | None = None,
        subtree: str | None = None,
        every_item: bool = False,
    ) -> None:
        self._checkpoint = checkpoint
        self._matcher = matcher = Matcher(options)
        stored = checkpoint.items
        item, self._subtree = self._narrow(item, subtree)
        if item is None and not target.is_items and len(stored) == 1:
            only = next(iter(stored))
            is_bare = only == DEFAULT_ITEM or (only in _BARE_ITEMS and not checkpoint.checksummed)
            item = only if is_bare or (target.whole and list(target.by_name) != [only]) else None

        targets: dict[str, TargetTree | None]
        if item is not None:
            targets, self._wrap = {item: target.whole}, lambda **items: items[item]
        elif target.whole and not (target.by_name and target.by_name.keys() & stored.keys()):
            raise StateMismatch(
                f"{checkpoint.path} has the items {sorted(stored)}. Give the target as ck.Items(name=...)."
            )
        else:
            targets = dict(target.by_name) or dict.fromkeys(stored)
            self._wrap = dict if target.whole else Items
        if every_item:
            forgotten = [name for name in stored if name not in targets and stored[name].kind == "tree"]
            matcher.problems += [f"item {name!r}: in the checkpoint, but not in the target" for name in forgotten]

        self._builders = {
            name: self._plan(name, one, () if item else (name,), options) for name, one in targets.items()
        }
        self.items = [name for name in targets if name in stored]
        self.wanted, self.absent = matcher.wanted, matcher.absent
        problems = matcher.problems or matcher.unused_shardings()
        if options.partial and self.absent and not self.wanted:
            problems = [*problems, f"none of the target's leaves, such as {self.absent[0]}, is in the checkpoint"]
        if problems:
            raise StateMismatch(bulleted(f"{checkpoint.path} does not match the target:", problems, ADVICE))

    def result(self) -> Any:
        return self._wrap(**{name: build() for name, build in self._builders.items()})

    def _narrow(self, item: str | None, subtree: str | None) -> tuple[str | None, str]:
        """A subtree's path may start with its item."""
        stored, path = self._checkpoint.items, (subtree or "").strip("/")
        if path and item is None:
            first, _, rest = path.partition("/")
            item, path = (first, rest) if first in stored or len(stored) > 1 else (next(iter(stored)), path)
        if item is not None and item not in stored:
            raise NoCheckpoint(f"{self._checkpoint.path} has no item {item!r}. Its items are {sorted(stored)}.")
        return item, path

    def _plan(self, name: str, target: TargetTree | None, prefix: tree.Path, options: Options) -> Callable[[], Any]:
        checkpoint, item = self._checkpoint, self._checkpoint.items.get(name)
        is_blank = target is None or target.is_stateless
        if item is None:
            assert target
            if is_blank and target.slots[0].value() is None:
                self._matcher.problems.append(
                    f"item {name!r}: not in the checkpoint, which has {sorted(checkpoint.items)}"
                )
            return functools.partial(_unflatten, target, self._matcher.with_target(name, [], target, prefix))
        if item.kind == "json":
            if target and any(slot.shape for slot in target.slots):
                self._matcher.problems.append(f"item {name!r}: JSON in the checkpoint, but arrays in the target")
            return functools.partial(checkpoint.read_json, name)
        if item.kind == "files":
            if target and not target.is_stateless:
                self._matcher.problems.append(f"item {name!r}: plain files in the checkpoint, but a tree in the target")
            folder = checkpoint.item_folder(name)
            callback = target.slots[0].value() if target and target.is_stateless else None
            return lambda: callback or checkpoint.store.local_path(folder) or checkpoint.store.path(folder)
        leaves = self._below_subtree(item.leaves)
        if target is None or (is_blank and target.slots[0].value() is None):
            values = self._matcher.without_target(name, leaves, prefix)
            return lambda: tree.rebuild(zip(leaves, map(_resolved, values), strict=True))
        return functools.partial(_unflatten, target, self._matcher.with_target(name, leaves, target, prefix))

    def _below_subtree(self, leaves: list[Leaf]) -> list[Leaf]:
        if not self._subtree:
            return leaves
        found = []
        for leaf in leaves:
            ends = (end for end in range(len(leaf.path) + 1) if "/".join(leaf.path[:end]) == self._subtree)
            if end := next(ends, None):
                found.append(replace(leaf, path=leaf.path[end:], keys=leaf.keys[end:], above=leaf.path[:end]))
        if not found:
            tops = sorted({leaf.path[0] for leaf in leaves if leaf.path})
            raise NoCheckpoint(
                f"{self._checkpoint.path} has no subtree {self._subtree!r}. Its tree starts with {tops}."
            )
        return found


def _resolved(value: Any) -> Any:
    return value.result if isinstance(value, Wanted) else value


def _unflatten(target: TargetTree, values: list[Any]) -> Any:
    return target.treedef.unflatten(map(_resolved, values))
