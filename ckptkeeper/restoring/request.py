"""Matching a target against a step's items: what to read, every way in which they differ, and the result's shape."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax.sharding import Sharding
from msgspec.structs import replace

from ckptkeeper.arrays import shardings, tree
from ckptkeeper.arrays.items import Items
from ckptkeeper.errors import StateMismatch, bulleted
from ckptkeeper.format import selecting
from ckptkeeper.format.contents import DEFAULT_ITEM, EMPTY_KINDS, Item, Leaf, label
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.restoring.matching import ArrayPlan, Difference, LeafMatcher, Options, Remedy
from ckptkeeper.restoring.targets import Slot, Target, TargetTree

ADVICE = "To allow missing or extra leaves, pass partial=True."
_ADVICE: dict[Remedy, str] = {
    "partial": ADVICE,
    "cast": "To convert to the target's dtypes, pass cast=True.",
    "shape": "No option changes a shape: give the target the saved shapes, or load without one and resize the arrays.",
}
_BARE_ITEMS = (DEFAULT_ITEM, "pytree", "state")  # the last two are what Orbax's v1 API calls its one item


class Sources(NamedTuple):
    """What the result is built from."""

    checkpoint: Checkpoint
    arrays: Mapping[ArrayPlan, Any]
    missing: Mapping[tree.Path, Any]
    """A value for each of `Request.missing`."""


_Builder = Callable[[Sources], Any]
_Part = ArrayPlan | _Builder


class Request:
    """Reads nothing but metadata. Raises StateMismatch, listing every difference, unless the target matches."""

    def __init__(
        self,
        path: str,
        stored: Mapping[str, Item],
        target: Target,
        options: Options,
        *,
        item: str | None = None,
        subtree: str | None = None,
        resuming: bool = False,
        foreign: bool = False,
        flat: bool = False,
    ) -> None:
        """When `resuming`, the target is an initial state, and must cover every tree.

        Orbax wrote a `foreign` step. In a `flat` checkpoint, a name like `a.b` may stand for the path `a/b`.
        """
        self.arrays: list[ArrayPlan] = []
        self.missing: dict[tree.Path, Slot] = {}
        """The target's leaves that the step lacks, by their paths in the target."""
        self.unused: list[str] = []
        """The names of the stored leaves that the target lacks."""
        self._path, self._stored, self._options, self._resuming = path, stored, options, resuming
        self._flat, self._renamer = flat, selecting.Renamer(options.rename)
        self._originals: dict[tuple[str, tree.Path], Leaf] = {}
        """The stored leaves, by their items and the paths that `rename` gave them."""
        self._matcher = LeafMatcher(options, resuming)
        self._shardings = shardings.by_path(options.shardings)
        self._unused_shardings = set(self._shardings) - {()}
        self._problems: list[tuple[str, Remedy]] = []

        item, self._subtree = selecting.split_subtree(path, stored, item, subtree)
        self._single_item = item or self._implied_item(target, foreign)
        self._container: Callable[..., Any] = dict if target.whole else Items
        targets = self._item_targets(target)
        self.items = [name for name in targets if name in stored]
        self._builders = {name: self._plan_item(name, one) for name, one in targets.items()}
        for name in stored if resuming else ():
            if name not in targets and stored[name].kind == "tree":
                self._leave_unused(f"item {name!r}")
        self._raise_problems()

    def result(self, sources: Sources) -> Any:
        built = {name: build(sources) for name, build in self._builders.items()}
        return built[self._single_item] if self._single_item else self._container(**built)

    # Which items

    def _implied_item(self, target: Target, foreign: bool) -> str | None:
        """The step's only item, if the result is that item itself and not a collection of items."""
        if target.is_items or len(self._stored) != 1:
            return None
        (only,) = self._stored
        is_bare = only == DEFAULT_ITEM or (foreign and only in _BARE_ITEMS)
        return only if is_bare or (target.whole and target.names != [only]) else None

    def _item_targets(self, target: Target) -> Mapping[str, TargetTree | None]:
        if self._single_item:
            return {self._single_item: target.whole}
        if target.whole and not any(name in self._stored for name in target.names):
            raise StateMismatch(
                f"{self._path} has the items {sorted(self._stored)}. Give the target as ck.Items(name=...)."
            )
        return target.by_name or dict.fromkeys(self._stored)

    # One item

    def _plan_item(self, name: str, target: TargetTree | None) -> _Builder:
        item = self._stored.get(name)
        prefix = () if self._single_item else (name,)
        if item is None:
            assert target
            if target.is_none and not self._resuming:
                self._problem(f"item {name!r}: not in the checkpoint, which has {sorted(self._stored)}")
            return self._match_tree(name, [], target, prefix)
        if item.kind == "files":
            return self._plan_files(name, target)
        if item.kind == "json":
            if target and any(slot.shape for slot in target.slots):
                self._problem(f"item {name!r}: JSON in the checkpoint, but arrays in the target")
            return self._with_new_keys(lambda sources: sources.checkpoint.read_json(name), target)
        leaves = self._renamed(name, selecting.below_subtree(self._path, item.leaves, self._subtree))
        # A JSON value may have grown freely, and is stored as a tree once it holds an array or a NumPy number.
        if target is None or target.is_none or (target.is_json and (self._resuming or target.is_stateless)):
            return self._with_new_keys(self._as_saved(name, leaves, prefix), target)
        return self._match_tree(name, leaves, target, prefix)

    def _plan_files(self, name: str, target: TargetTree | None) -> _Builder:
        if target and not target.is_stateless:
            self._problem(f"item {name!r}: plain files in the checkpoint, but a tree in the target")
        elif target and target.as_given():
            return _constant(target.as_given())  # the function that writes the files

        def folder(sources: Sources) -> Any:
            store, key = sources.checkpoint.store, sources.checkpoint.item_folder(name)
            return store.local_path(key) or store.path(key)

        return folder

    def _with_new_keys(self, saved: _Builder, target: TargetTree | None) -> _Builder:
        """In a partial resume, a JSON item gains the keys that only its initial value has."""
        if target and target.is_json and self._resuming and self._options.partial:
            return lambda sources: _merged(target.as_given(), saved(sources))
        return saved

    def _renamed(self, item: str, leaves: list[Leaf]) -> list[Leaf]:
        """The leaves under the paths that `rename` gives them. Each is still read from where it was stored."""
        if self._options.rename is None:
            return leaves
        variables, renamed = selecting.variables(leaf.path for leaf in leaves), []
        for leaf in (leaf for leaf in leaves if leaf.kind not in EMPTY_KINDS):
            path = self._renamer(leaf.path, leaf.path in variables)
            first = self._originals.setdefault((item, path), leaf)
            if first is not leaf:
                self._problem(f"rename gives both {label(item, first.path)} and {label(item, leaf.path)} one path")
            renamed.append(leaf if path == leaf.path else replace(leaf, path=path, keys="n" * len(path)))
        for leaf in renamed:
            for outer in (leaf.path[:depth] for depth in range(len(leaf.path))):
                if (item, outer) in self._originals:
                    self._problem(f"rename puts {label(item, leaf.path)} inside the leaf {label(item, outer)}")
        # A list that lost or gained members by name would be a mixture, so it becomes a dict.
        touched = {
            x.path[:depth] for x in renamed if x is not self._originals[item, x.path] for depth in range(len(x.path))
        }
        return [
            replace(x, keys="".join("n" if x.path[:at] in touched else key for at, key in enumerate(x.keys)))
            for x in renamed
        ]

    # One tree. `prefix` is the path from the root of the target, and of the `shardings` argument, to the tree.

    def _as_saved(self, item: str, leaves: list[Leaf], prefix: tree.Path) -> _Builder:
        """Builds dicts and lists."""
        parts = [
            _constant(tree.EMPTY_TYPES[leaf.kind]()) if leaf.kind in EMPTY_KINDS else self._leaf(item, leaf, prefix)
            for leaf in leaves
        ]
        return lambda sources: tree.rebuild(zip(leaves, _built(parts, sources), strict=True))

    def _match_tree(self, item: str, leaves: list[Leaf], target: TargetTree, prefix: tree.Path) -> _Builder:
        """Builds the target's structure."""
        grown = self._grown_containers(leaves, target)
        stored = {leaf.path: leaf for leaf in leaves if leaf.kind not in EMPTY_KINDS}
        parts: list[_Part] = []
        paths = self._stored_paths(list(stored), [slot.path for slot in target.slots if slot.kind != "other"])
        for slot in target.slots:
            self._sharding_given(prefix + slot.path)  # marks it as used
            if slot.path in grown:
                parts.append(self._as_saved(item, grown[slot.path], prefix + slot.path))
                for leaf in grown[slot.path]:
                    stored.pop(slot.path + leaf.path, None)
            elif slot.kind == "other":
                parts.append(_constant(slot.value()))
                if slot.value() is ...:  # Orbax's mark for a leaf to skip
                    stored.pop(slot.path, None)
            elif paths.get(slot.path) in stored:
                parts.append(self._leaf(item, stored.pop(paths[slot.path]), prefix, slot))
            else:
                parts.append(self._leave_unfilled(item, slot, prefix + slot.path))
        for path in stored:
            self._leave_unused(label(item, path))
        return lambda sources: target.treedef.unflatten(_built(parts, sources))

    def _stored_paths(self, stored: list[tree.Path], wanted: list[tree.Path]) -> dict[tree.Path, tree.Path]:
        """Pairs the target's paths with stored ones: the same path, or else another spelling of it."""
        same = set(stored).intersection(wanted)
        paths = {path: path for path in same}
        if len(same) == len(wanted):
            return paths
        # `rename` cannot tell a slash in a key from one between keys.
        separators = ["\0", *"/" * (self._options.rename is not None), *"." * self._flat]
        for separator in separators:
            taken = set(paths.values())
            free = {text: path for path, text in _other_spellings(stored, separator).items() if path not in taken}
            for path, text in _other_spellings(wanted, separator).items():
                if path not in paths and text in free:
                    paths[path] = free.pop(text)
        return paths

    def _grown_containers(self, leaves: list[Leaf], target: TargetTree) -> dict[tree.Path, list[Leaf]]:
        """What was saved in the lists and dicts that are still empty in an initial state, by their paths."""
        empty = {slot.path for slot in target.slots if self._resuming and type(slot.value()) in (list, dict)}
        grown: dict[tree.Path, list[Leaf]] = {}
        for leaf in leaves if empty else ():
            for depth in range(len(leaf.path)):
                if leaf.path[:depth] in empty:
                    grown.setdefault(leaf.path[:depth], []).append(selecting.below(leaf, depth))
        return grown

    def _leaf(self, item: str, leaf: Leaf, prefix: tree.Path, slot: Slot | None = None) -> _Part:
        try:
            matched = self._matcher.match(item, leaf, slot, self._sharding_given(prefix + (slot or leaf).path))
        except Difference as difference:
            self._problem(f"{label(item, leaf.path)}: {difference}", difference.remedy)
            return _constant(None)
        if isinstance(matched, str):
            return _constant(matched)
        matched.leaf = self._originals.get((item, leaf.path), leaf)
        self.arrays.append(matched)
        return matched

    def _sharding_given(self, path: tree.Path) -> Sharding | None:
        prefix = shardings.longest_prefix(self._shardings, path)
        if prefix is None:
            return None
        self._unused_shardings.discard(prefix)
        return self._shardings[prefix]

    # Differences

    def _leave_unfilled(self, item: str, slot: Slot, path: tree.Path) -> _Builder:
        self.missing[path] = slot
        if not self._options.partial:
            self._problem(f"{label(item, slot.path)}: in the target, but not in the checkpoint", "partial")
        return lambda sources: sources.missing[path]

    def _leave_unused(self, name: str) -> None:
        self.unused.append(name)
        if not self._options.partial:
            self._problem(f"{name}: in the checkpoint, but not in the target", "partial")

    def _problem(self, text: str, remedy: Remedy = None) -> None:
        self._problems.append((text, remedy))

    def _raise_problems(self) -> None:
        matches_nothing = bool(self.missing and not self.arrays and not self._problems)
        for path in sorted(self._unused_shardings) if not self._problems else ():
            self._problem(f"shardings has {'/'.join(path)!r}, which is no part of the state")
        if matches_nothing:
            example = "/".join(next(iter(self.missing)))
            self._problem(f"none of the target's leaves, such as {example!r}, is in the checkpoint")
        if self._problems:
            problems, remedies = zip(*self._problems, strict=True)
            advice = " ".join(text for remedy, text in _ADVICE.items() if remedy in remedies)
            if self._renamer.unused:
                advice += f" These patterns of rename match no whole path: {', '.join(self._renamer.unused)}"
            raise StateMismatch(bulleted(f"{self._path} does not match the target:", list(problems), advice))


def _constant(value: Any) -> _Builder:
    return lambda _: value


def _built(parts: list[_Part], sources: Sources) -> list[Any]:
    return [sources.arrays[part] if isinstance(part, ArrayPlan) else part(sources) for part in parts]


def _other_spellings(paths: list[tree.Path], separator: str) -> dict[tree.Path, str]:
    """Each path as one text, without the `value` that tells an NNX state from its pure dict."""
    variables = selecting.variables(paths)
    return {path: separator.join(path[:-1] if path in variables else path) for path in paths}


def _merged(initial: Any, saved: Any) -> Any:
    if not (isinstance(initial, dict) and isinstance(saved, dict)):
        return saved
    return initial | {key: _merged(initial.get(key), value) for key, value in saved.items()}
