"""The items and trees of a stock Orbax step, from its metadata files."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from ckptkeeper.errors import DamagedCheckpoint, StateMismatch
from ckptkeeper.format import chunks, grid, unreadable
from ckptkeeper.format import orbax_files as orbax
from ckptkeeper.format.checksums import decode_json, reread_if_damaged
from ckptkeeper.format.contents import DEFAULT_ITEM, EMPTY_KINDS, Item, Leaf, LeafKind
from ckptkeeper.format.foreign import msgpack, raw
from ckptkeeper.format.foreign.arrays import Arrays
from ckptkeeper.format.foreign.recognizing import MSGPACK_FILE, file_format
from ckptkeeper.format.reading import Checkpoint, Take, read_orbax_json, stays_inside
from ckptkeeper.storage import MARKER, Store, join
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB

T = TypeVar("T")

_MMAP_THRESHOLD = 32 * MiB
_KINDS: dict[str, Any] = {value_type: kind for kind, value_type in orbax.VALUE_TYPES.items()} | {"NamedTuple": "none"}
_PLACEHOLDER = "PLACEHOLDER://"
"""In the msgpack file, this and a name stand for an array that has a folder."""
_ARRAY_KINDS = ("jax", "numpy", "scalar")
_TREE_HANDLERS = (
    orbax.HANDLERS["tree"],
    "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler",
    "orbax.checkpoint.experimental.v1._src.handlers.pytree_handler.PyTreeHandler",
)


class _Key(msgspec.Struct):
    key: str | int
    key_type: int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Entry(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Entry]
    use_zarr3: bool = False
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class _Step(msgspec.Struct):
    item_handlers: dict[str, str | None] | str | None = None


class _ArrayFacts(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None


class _ArrayFile(msgspec.Struct):
    array_metadatas: list[dict[str, _ArrayFacts]] = []


class _LazyItems(Mapping[str, Item]):
    """An item is opened when it is first asked for: what is wrong with one must not keep the others from loading."""

    def __init__(self, names: list[str], read: Callable[[str], Item]) -> None:
        self._names, self._read = names, functools.cache(lambda name: reread_if_damaged(lambda: read(name)))

    def __getitem__(self, name: str) -> Item:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def get(self, name: str, default: Any = None) -> Any:
        """Mapping's own would take any KeyError in the reading for a missing item."""
        return self._read(name) if name in self._names else default

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class ForeignCheckpoint(Checkpoint):
    checksummed = False

    def __init__(self, store: Store, folder: str, dropped: tuple[str, ...] = ()) -> None:
        """`folder` is a step, or a bare item, which then counts as a step's default item."""
        self.store, self.folder = store, folder
        self.chunk_copies = 2  # as stored, and decoded
        self._arrays: dict[str, Arrays] = {}
        self._in_msgpack: dict[str, raw.Sources] = {}
        """By item, the arrays that Orbax's early versions kept in its msgpack file."""
        entries = {entry.name: entry.is_folder for entry in store.entries(folder)}
        key, handlers = join(folder, orbax.STEP_METADATA), None
        if orbax.STEP_METADATA in entries:
            handlers = reread_if_damaged(lambda: self._read(key, _Step)).item_handlers
        files = {name for name, is_folder in entries.items() if not is_folder}
        self._bare = bool(files & {orbax.TREE_METADATA, MSGPACK_FILE}) or isinstance(handlers, str)
        if self._bare:
            self._handlers = handlers if isinstance(handlers, dict) else {DEFAULT_ITEM: handlers}
            names = {DEFAULT_ITEM}
        else:
            self._handlers = handlers if isinstance(handlers, dict) else {}
            folders = {name for name, is_folder in entries.items() if is_folder and not name.startswith(".")}
            names = (folders | self._handlers.keys()) - {orbax.METRICS_ITEM, *dropped}
        if not names or not all(map(stays_inside, names)):
            raise DamagedCheckpoint(f"{self.path} has no usable items.")
        self.items = _LazyItems(sorted(names), self._read_item)

    def item_folder(self, item: str) -> str:
        return self.folder if self._bare else join(self.folder, item)

    def read_chunk(self, item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        if self._is_in_msgpack(item, leaf):
            raw.read_slab(self.store, self._in_msgpack[item], leaf, cell, buffer, take)
        else:
            reread_if_damaged(lambda: self._arrays[item].read_chunk(leaf, cell, buffer, take))

    def piece_bytes(self, item: str, leaf: Leaf) -> int:
        is_streamed = not self._is_in_msgpack(item, leaf) and self._arrays[item].is_streamed(leaf)
        return min(leaf.chunk_bytes, self.store.read_size) if is_streamed else leaf.chunk_bytes

    def retained_bytes(self, largest_piece: int) -> int:
        """Buffers come from malloc, which keeps a few of those below its threshold for using mmap."""
        return 6 * min(largest_piece, _MMAP_THRESHOLD)

    def check_lengths(self) -> None:
        """Raises DamagedCheckpoint if the files of an array are missing, or known to be cut short."""
        for name, item in self.items.items():
            if name in self._arrays:
                self._arrays[name].check_lengths([leaf for leaf in item.leaves if leaf.is_array])

    def _is_in_msgpack(self, item: str, leaf: Leaf) -> bool:
        return leaf.above + leaf.path in self._in_msgpack.get(item, ())

    def _read_item(self, item: str) -> Item:
        folder, handler = self.item_folder(item), self._handlers.get(item)
        present = {entry.name for entry in self.store.entries(folder)}
        if MSGPACK_FILE in present and orbax.TREE_METADATA not in present and handler in (None, *_TREE_HANDLERS):
            return self._read_early_tree(item, present)
        if handler in _TREE_HANDLERS or orbax.TREE_METADATA in present or (not handler and orbax.OCDBT in present):
            return self._read_tree(item, present)
        if handler == orbax.HANDLERS["json"] and not present - {MARKER}:
            raise DamagedCheckpoint(f"{self._path(item, orbax.JSON_FILE)} is missing.")
        return Item("json" if present - {MARKER} == {orbax.JSON_FILE} else "files", handler=handler)

    def _read_tree(self, item: str, present: set[str]) -> Item:
        folder = self.item_folder(item)
        tree = self._read(join(folder, orbax.TREE_METADATA), _Tree)
        if tree.use_ocdbt is None:
            tree.use_ocdbt = orbax.OCDBT in present
        entries = list(tree.tree_metadata.values())
        aggregated = self._aggregated_leaves(item, list(filter(_is_aggregated, entries)))
        leaves = [self._leaf(item, entry) for entry in entries if not _is_aggregated(entry)]
        shardings = self._read(join(folder, orbax.SHARDINGS), dict[str, str]) if orbax.SHARDINGS in present else {}
        has_text = any(leaf.kind == "text" for leaf in leaves)
        texts = self._read(join(folder, orbax.STRINGS), dict[str, str]) if has_text else {}
        key_impls = self._key_impls(folder)
        for leaf in leaves:
            if leaf.kind == "text" and leaf.name not in texts:
                raise DamagedCheckpoint(f"{self._path(item, orbax.STRINGS)} lacks {leaf.name!r}.")
            leaf.text, leaf.key_impl = texts.get(leaf.name, ""), key_impls.get(leaf.name)
            sharding = shardings.get(orbax.sharding_name(leaf))
            if sharding:
                leaf.sharding = decode_json(sharding, dict[str, Any], self._path(item, orbax.SHARDINGS))
        if any(leaf.kind in _ARRAY_KINDS for leaf in leaves):
            stores_fill = tree.store_array_data_equal_to_fill_value
            arrays = Arrays(self.store, folder, ocdbt=tree.use_ocdbt, zarr3=tree.use_zarr3, stores_fill=stores_fill)
            threads = 0 if tree.use_ocdbt else self.store.threads  # OCDBT's index holds the arrays' metadata
            leaves = map_parallel(lambda x: arrays.described(x) if x.kind in _ARRAY_KINDS else x, leaves, threads)
            self._arrays[item] = arrays
        return Item("tree", leaves + aggregated, self._handlers.get(item), tree.custom_metadata)

    def _read_early_tree(self, item: str, present: set[str]) -> Item:
        """Before `_METADATA`, the msgpack file held the tree, with placeholders for the arrays that have folders."""
        tree, folder = self._read_msgpack(item), self.item_folder(item)
        placed = [leaf for leaf in tree.leaves if leaf.text.startswith(_PLACEHOLDER)]
        for leaf in placed:
            if leaf.text != _PLACEHOLDER + leaf.name or not stays_inside(leaf.name):
                raise StateMismatch(
                    f"{self._path(item, MSGPACK_FILE)} does not keep {leaf.name!r} in a folder of that name. "
                    "Restore it with the version of Orbax that wrote it."
                )
            del tree.sources[leaf.path]
        arrays = Arrays(self.store, folder, ocdbt=orbax.OCDBT in present, zarr3=False, stores_fill=False)
        self._arrays[item], self._in_msgpack[item] = arrays, tree.sources
        found = {
            leaf.path: structs.replace(leaf, kind=raw.kind_for(leaf.dtype), text="", committed=False)
            for leaf in map_parallel(arrays.described, placed, self.store.threads)
        }
        return Item("tree", [found.get(leaf.path, leaf) for leaf in tree.leaves], self._handlers.get(item))

    def _aggregated_leaves(self, item: str, entries: list[_Entry]) -> list[Leaf]:
        """The leaves that `_METADATA` lists, but whose values are in the msgpack file."""
        if not entries:
            return []
        tree, leaves = self._read_msgpack(item), []
        by_path = {leaf.path: leaf for leaf in tree.leaves if not leaf.text.startswith(_PLACEHOLDER)}
        for entry in entries:
            path, keys = _path_of(entry)
            if path not in by_path:
                raise DamagedCheckpoint(f"{self._path(item, MSGPACK_FILE)} lacks {'/'.join(path)!r}.")
            leaf, kind = by_path[path], _KINDS.get(entry.value_metadata.value_type)
            leaves.append(
                structs.replace(leaf, keys=keys, kind=kind if leaf.kind == "jax" and kind == "numpy" else leaf.kind)
            )
        self._in_msgpack[item] = {leaf.path: tree.sources[leaf.path] for leaf in leaves}
        return leaves

    def _read_msgpack(self, item: str) -> msgpack.Tree:
        key = join(self.item_folder(item), MSGPACK_FILE)
        if not self.store.exists(key):
            raise DamagedCheckpoint(f"{self.store.path(key)} is missing.")
        first = self.store.read(key, 0, 1)
        if first and not 0x90 <= first[0] < 0xA0 and file_format(self.store, key) != "msgpack":  # a tree may be a list
            raise StateMismatch(unreadable.describe_file(self.store, key))
        return msgpack.read_tree(self.store, key)

    def _leaf(self, item: str, entry: _Entry) -> Leaf:
        path, keys = _path_of(entry)
        kind: LeafKind | None = _KINDS.get(entry.value_metadata.value_type)
        if kind is None:
            raise StateMismatch(
                f"{self._path(item, '.'.join(path))} has the custom type {entry.value_metadata.value_type!r}. "
                "Restore it with Orbax and that type's handler."
            )
        leaf = Leaf(path, keys, kind, committed=None)
        if ".." in leaf.name.split("/"):
            raise DamagedCheckpoint(f"{self._path(item, orbax.TREE_METADATA)} names an array outside its folder.")
        return leaf

    def _key_impls(self, item_folder: str) -> dict[str, str]:
        folder = join(item_folder, orbax.ARRAY_METADATA)
        files = sorted(entry.name for entry in self.store.entries(folder) if entry.name.startswith("process_"))
        listed = self._read(join(folder, files[0]), _ArrayFile).array_metadatas if files else []
        extras = {facts.param_name: facts.ext_metadata or {} for entry in listed for facts in entry.values()}
        return {name: str(extra["random_key_impl"]) for name, extra in extras.items() if "random_key_impl" in extra}

    def _read(self, key: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(read_orbax_json(self.store, key), kind)
        except msgspec.ValidationError as error:
            raise DamagedCheckpoint(f"{self.store.path(key)} is unreadable: {error}.") from None

    def _path(self, item: str, file: str) -> str:
        return self.store.path(join(self.item_folder(item), file))


def _path_of(entry: _Entry) -> tuple[tuple[str, ...], str]:
    """The entry's path, and its keys as in `Leaf.keys`."""
    indices = (key.key_type == orbax.SEQUENCE_KEY and str(key.key).isdecimal() for key in entry.key_metadata)
    return tuple(str(key.key) for key in entry.key_metadata), "".join("s" if one else "n" for one in indices)


def _is_aggregated(entry: _Entry) -> bool:
    return entry.value_metadata.skip_deserialize and _KINDS.get(entry.value_metadata.value_type) not in EMPTY_KINDS
