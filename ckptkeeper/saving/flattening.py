"""A state taken apart into items and leaves, or refused before anything is written."""

import json
from typing import Any

import jax
import msgspec

from ckptkeeper.arrays import devices, kinds, shardings, tree
from ckptkeeper.arrays.items import Files, Json, Tree, classify
from ckptkeeper.arrays.kinds import Unstorable
from ckptkeeper.errors import StateMismatch, bulleted
from ckptkeeper.format import chunks, dtypes, names
from ckptkeeper.format.contents import EMPTY_KINDS, Item, Leaf, label
from ckptkeeper.format.orbax_files import JSON_FILE
from ckptkeeper.run.layout import MANIFEST
from ckptkeeper.storage import Store


class Array(msgspec.Struct, gc=False):
    item: str
    leaf: Leaf
    value: Any
    """A JAX or NumPy array, or in a preflight a ShapeDtypeStruct."""
    sharding: jax.sharding.Sharding | None
    is_global: bool
    """Whether other processes hold parts of it. Otherwise each process has its own whole copy."""


class _Placement(msgspec.Struct):
    """What follows from an array's sharding. Thousands of leaves share a few, so it is worked out once for each."""

    sharding: jax.sharding.Sharding | None = None
    described: dict[str, Any] | None = None
    is_global: bool = False


_ON_HOST = _Placement()


class FlatState:
    def __init__(self, state: Any, *, abstract: bool = False) -> None:
        """Copies no array. With `abstract`, for a preflight, leaves may be ShapeDtypeStructs."""
        self.items: dict[str, Item] = {}
        self.arrays: list[Array] = []
        self.files: dict[str, bytes] = {}
        self.writers: dict[str, Files] = {}
        self.abstract, self._has_json = abstract, False
        self._placements: dict[Any, _Placement] = {}
        self._problems: list[str] = []
        try:
            for name, item in classify(state).items():
                self._add(name, item)
                if isinstance(item, Json):  # one that the caller wrapped, as Orbax's JsonSave does, may be empty
                    self._has_json |= item is state[name] or item.value not in (None, {}, [])
        except RecursionError:
            self._problems.append("it is nested too deeply, or contains itself")
        if not self.items:
            self._problems.append("it has no items")
        if self._problems:
            raise StateMismatch(bulleted("This state cannot be saved, and nothing was written:", self._problems))

    @property
    def nbytes(self) -> int:
        return sum(array.leaf.nbytes for array in self.arrays)

    def unallocated_host_bytes(self) -> int:
        """What the abstract leaves will take in host memory, once they exist."""
        abstract = (array for array in self.arrays if isinstance(array.value, jax.ShapeDtypeStruct))
        return sum(devices.host_bytes(a.sharding, a.leaf.shape, chunks.dtype_named(a.leaf.dtype)) for a in abstract)

    def uses_accelerator(self) -> bool:
        used = (device for one in self._placements.values() for device in devices.local(one.sharding))
        return any(map(devices.is_accelerator, used))

    def check_savable(self, store: Store, *, has_tracked: bool) -> None:
        """Refuses a state that is empty, or whose names this store cannot tell apart."""
        if not has_tracked and self._is_empty():
            raise StateMismatch(
                "This state holds no arrays, numbers or text, so nothing was written: an empty step would take the "
                "place of real ones. If you passed a function or a method, call it and save its result."
            )
        clashes = names.case_clashes(self.items)
        if clashes and store.exists(MANIFEST.upper()):  # which only a disk that ignores case can find
            raise StateMismatch(bulleted(f"{store.url} ignores the case of names, and nothing was written:", clashes))

    def _is_empty(self) -> bool:
        has_leaves = any(leaf.kind not in EMPTY_KINDS for item in self.items.values() for leaf in item.leaves)
        return not (has_leaves or self._has_json or self.writers)

    def _add(self, name: str, item: Tree | Json | Files) -> None:
        if problem := names.item_problem(name):
            self._problems.append(problem)
        if isinstance(item, Files):
            self.items[name], self.writers[name] = Item("files", handler=item.handler), item
        elif isinstance(item, Json):
            self.items[name], self.files[f"{name}/{JSON_FILE}"] = Item("json"), json.dumps(item.value).encode()
        else:
            leaves = []
            for node in tree.flatten(item.value)[0]:
                try:
                    leaves.append(self._leaf(name, node))
                except Unstorable as reason:
                    self._problems.append(f"{label(name, node.path)}: {reason}")
            self._problems += names.leaf_problems(name, leaves)
            self.items[name] = Item("tree", leaves, item.handler, item.custom_metadata)

    def _leaf(self, item: str, node: tree.Node) -> Leaf:
        kind = kinds.kind_of(node.value)
        leaf, array = kind.store(node)
        if not _is_utf8(leaf.name + leaf.text):
            raise Unstorable("has text that is not valid Unicode")
        if array is None:
            return leaf
        if kind.name == "abstract" and not self.abstract:
            raise Unstorable("is a ShapeDtypeStruct, which has no values")
        leaf.dtype, leaf.shape = chunks.name_of(array.dtype), tuple(array.shape)
        reason = dtypes.why_not_stored(leaf.dtype)
        if reason:
            raise Unstorable(f"has the dtype {array.dtype}, {reason}. Convert it to another dtype")
        placement = self._placement(array.sharding) if leaf.kind == "jax" else _ON_HOST
        leaf.sharding = placement.described
        self.arrays.append(Array(item, leaf, array, placement.sharding, placement.is_global))
        return leaf

    def _placement(self, sharding: Any) -> _Placement:
        placement = self._placements.get(sharding)
        if placement is None:
            if shardings.is_unreduced(sharding):
                raise Unstorable("is unreduced, so its shards are partial sums. Reduce it first, with jax.reshard")
            placement = _Placement()
            if shardings.is_concrete(sharding):
                placement = _Placement(sharding, shardings.describe(sharding), not sharding.is_fully_addressable)
            self._placements[sharding] = placement
        return placement


def _is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)
