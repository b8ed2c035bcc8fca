"""Reading what stock Orbax wrote, through tensorstore."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
import tenacity
import tensorstore as ts

from ckptkeeper.errors import DamagedCheckpoint, StateMismatch, StorageError
from ckptkeeper.format import chunks, grid
from ckptkeeper.format import orbax_files as orbax
from ckptkeeper.format.checksums import decode_json, seen_twice
from ckptkeeper.format.contents import DEFAULT_ITEM, Item, Leaf, LeafKind
from ckptkeeper.format.reading import Checkpoint, read_required
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import map_parallel

T = TypeVar("T")

_KINDS: dict[str, Any] = {value_type: kind for kind, value_type in orbax.VALUE_TYPES.items()} | {"NamedTuple": "none"}
_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "INVALID_ARGUMENT", "OUT_OF_RANGE", "FAILED_PRECONDITION")


class _Key(msgspec.Struct):
    key: str | int
    key_type: int


class _Value(msgspec.Struct):
    value_type: str


class _Entry(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Entry]
    use_zarr3: bool = False
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False


class ForeignCheckpoint(Checkpoint):
    checksummed = False
    chunk_copies = 3  # as stored, decoded, and returned

    def __init__(self, store: Store, folder: str, dropped: tuple[str, ...] = ()) -> None:
        """`folder` is a step, or a bare item, which then counts as a step's default item."""
        self.store, self.folder = store, folder
        self._bare = store.exists(join(folder, orbax.TREE_METADATA))
        self._context = ts.Context({"cache_pool#index": {"total_bytes_limit": 16_000_000}})
        self._arrays: dict[tuple[str, str], Any] = {}
        folders = [entry.name for entry in store.entries(folder) if entry.is_folder]
        names = [DEFAULT_ITEM] if self._bare else sorted(set(folders) - {orbax.METRICS_ITEM, *dropped})
        self.items = {name: seen_twice(functools.partial(self._read_item, name)) for name in names}
        if not self.items:
            raise DamagedCheckpoint(f"{self.path} has no items.")

    def item_folder(self, item: str) -> str:
        return self.folder if self._bare else join(self.folder, item)

    def read_chunk(self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer) -> np.ndarray:
        part = self._arrays[item, leaf.name][grid.region(cell, leaf.shape, leaf.chunk)]
        return np.asarray(self._attempt(item, leaf, lambda: part.read().result()))

    def _read_item(self, item: str) -> Item:
        present = {entry.name for entry in self.store.entries(self.item_folder(item))}
        if not present & {orbax.TREE_METADATA, orbax.SHARDINGS, "manifest.ocdbt"}:
            return Item("json" if present - {"commit_success.txt"} == {orbax.JSON_FILE} else "files")
        tree = self._read(item, orbax.TREE_METADATA, _Tree)
        if tree.use_ocdbt is None:
            tree.use_ocdbt = "manifest.ocdbt" in present
        leaves = [self._leaf(item, entry) for entry in tree.tree_metadata.values()]
        shardings = self._read(item, orbax.SHARDINGS, dict[str, str]) if orbax.SHARDINGS in present else {}
        texts = self._read(item, orbax.STRINGS, dict[str, str]) if any(x.kind == "text" for x in leaves) else {}
        key_impls = self._key_impls(item)
        for leaf in leaves:
            leaf.text, leaf.key_impl = texts.get(leaf.name, ""), key_impls.get(leaf.name)
            if sharding := shardings.get(orbax.sharding_name(leaf)):
                leaf.sharding = decode_json(sharding, dict[str, Any], self._path(item, orbax.SHARDINGS))
        arrays = [leaf for leaf in leaves if leaf.kind in ("jax", "numpy", "scalar")]
        map_parallel(functools.partial(self._open_array, item, tree), arrays, self.store.threads)
        return Item("tree", leaves)

    def _leaf(self, item: str, entry: _Entry) -> Leaf:
        path = tuple(str(key.key) for key in entry.key_metadata)
        kind: LeafKind | None = _KINDS.get(entry.value_metadata.value_type)
        if kind is None:
            raise StateMismatch(
                f"{self._path(item, '.'.join(path))} has the custom type {entry.value_metadata.value_type!r}. "
                "Restore it with Orbax and that type's handler."
            )
        leaf = Leaf(path, "".join("s" if k.key_type == orbax.SEQUENCE_KEY else "n" for k in entry.key_metadata), kind)
        if ".." in leaf.name.split("/"):
            raise DamagedCheckpoint(f"{self._path(item, orbax.TREE_METADATA)} names an array outside its folder.")
        return leaf

    def _key_impls(self, item: str) -> dict[str, str]:
        files = sorted(entry.name for entry in self.store.entries(join(self.item_folder(item), orbax.ARRAY_METADATA)))
        if not files:
            return {}
        listed = self._read(item, join(orbax.ARRAY_METADATA, files[0]), dict[str, list[dict[str, dict[str, Any]]]])
        arrays = [entry.get("array_metadata", {}) for entry in listed.get("array_metadatas", [])]
        return {a["param_name"]: impl for a in arrays if (impl := (a.get("ext_metadata") or {}).get("random_key_impl"))}

    def _open_array(self, item: str, tree: _Tree, leaf: Leaf) -> None:
        if tree.use_ocdbt:
            base = self.store.kvstore(self.item_folder(item))
            kvstore = {"driver": "ocdbt", "base": base, "path": leaf.name, "cache_pool": "cache_pool#index"}
        else:
            kvstore = self.store.kvstore(join(self.item_folder(item), leaf.name))
        spec = {
            "driver": "zarr3" if tree.use_zarr3 else "zarr",
            "kvstore": kvstore,
            "fill_missing_data_reads": not tree.store_array_data_equal_to_fill_value,
        }
        array = self._attempt(item, leaf, lambda: ts.open(spec, open=True, read=True, context=self._context).result())
        leaf.dtype, leaf.shape = array.dtype.name, tuple(array.shape)
        leaf.chunk = tuple(max(1, length) for length in array.chunk_layout.read_chunk.shape or ())
        self._arrays[item, leaf.name] = array

    def _attempt(self, item: str, leaf: Leaf, operation: Callable[[], T]) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ValueError),
            stop=tenacity.stop_after_attempt(4),
            wait=tenacity.wait_exponential(multiplier=0.1),
            reraise=True,
        )
        try:
            return retrying(operation)
        except ValueError as error:
            message = str(error)
            damaged = message.startswith(_DAMAGE) and "OS error" not in message
            problem = f"{self._path(item, leaf.name)} cannot be read: {message.partition(' [')[0]}."
            raise (DamagedCheckpoint if damaged else StorageError)(problem) from error

    def _read(self, item: str, file: str, kind: type[T]) -> T:
        return decode_json(read_required(self.store, join(self.item_folder(item), file)), kind, self._path(item, file))

    def _path(self, item: str, file: str) -> str:
        return self.store.path(join(self.item_folder(item), file))
