"""Writing the metadata files that stock Orbax looks for. Orbax has no specification: cross-read tests guard these."""

import base64
import functools
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from ckptkeeper.format import grid, ocdbt
from ckptkeeper.format.contents import EMPTY_KINDS, Item, Leaf, chunk_name, in_array_folder
from ckptkeeper.storage import MARKER

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
SHARDINGS = "_sharding"
STRINGS = "_strings.json"
ARRAY_METADATA = "array_metadatas"
OCDBT = ocdbt.MANIFEST
JSON_FILE = "metadata"
METRICS_ITEM = "metrics"
METRICS_FILE = "metrics/metrics"
ITEM_FILES = frozenset({TREE_METADATA, SHARDINGS, STRINGS, ARRAY_METADATA, MARKER, OCDBT, "checkpoint"})

SIGNATURE = b" \t\n"
"""Ends a step's metadata if we wrote it. It is white space, because Orbax warns of keys that it does not know."""

SEQUENCE_KEY, NAMED_KEY = 1, 2
VALUE_TYPES = {
    "jax": "jax.Array",
    "numpy": "np.ndarray",
    "numpy_scalar": "scalar",
    "scalar": "scalar",
    "text": "string",
    "none": "None",
    "dict": "Dict",
    "list": "List",
    "tuple": "Tuple",
}
HANDLERS = {
    "tree": "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler",
    "json": "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
}

_BLOSC = {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1, "shuffle": "noshuffle", "blocksize": 0}}
"""Its settings are only for writers. A reader goes by each chunk's own header."""

_encode = msgspec.json.encode


def step_files(
    items: Mapping[str, Item], metrics: Any, custom_metadata: Mapping[str, Any], began: float, ended: float
) -> dict[str, bytes]:
    """Every metadata file of a step, by its path in the step."""
    handlers = {name: item.handler or HANDLERS.get(item.kind) for name, item in items.items()}
    files = {f"{name}/{MARKER}": b"" for name in items}
    if metrics != {}:
        handlers[METRICS_ITEM] = HANDLERS["json"]
        files |= {METRICS_FILE: json.dumps(metrics).encode(), f"{METRICS_ITEM}/{MARKER}": b""}
    files[STEP_METADATA] = (
        _encode(
            {
                "item_handlers": {name: handler for name, handler in handlers.items() if handler},
                "metrics": {},
                "performance_metrics": {},
                "init_timestamp_nsecs": int(began * 1e9),
                "commit_timestamp_nsecs": int(ended * 1e9),
                "custom_metadata": custom_metadata,
            }
        )
        + SIGNATURE
    )
    for name, item in items.items():
        if item.kind == "tree":
            files |= item_files(name, item)
    return files


def item_files(name: str, item: Item) -> dict[str, bytes]:
    """The metadata files of a tree, by their path in the step."""
    arrays = [leaf for leaf in item.leaves if leaf.is_array]
    files = {
        in_array_folder(leaf, "zarr.json"): _zarr(leaf.dtype, leaf.shape, leaf.chunk_shape, leaf.compressed)
        for leaf in arrays
    }
    if item.packs:
        extents = {
            chunk_name(leaf, cell): item.extent(leaf, cell, position)
            for leaf in arrays
            for position, cell in enumerate(grid.cells(grid.whole(leaf.shape), leaf.chunk_shape))
        }
        files = ocdbt.index_files(files | extents)
    return {f"{name}/{file}": data for file, data in (_tree_files(item) | files).items()}


def sharding_name(leaf: Leaf) -> str:
    return base64.urlsafe_b64encode(leaf.name.encode()).decode()


def _tree_files(item: Item) -> dict[str, bytes]:
    leaves = item.leaves
    tree = {
        "tree_metadata": {str(leaf.path): _tree_entry(leaf) for leaf in leaves},
        "use_ocdbt": bool(item.packs),
        "use_zarr3": True,
        "store_array_data_equal_to_fill_value": True,  # makes a missing chunk an error, not zeros
        "custom_metadata": item.custom_metadata,
    }
    files = {TREE_METADATA: _encode(tree)}
    if shardings := {sharding_name(leaf): _encode(leaf.sharding).decode() for leaf in leaves if leaf.sharding}:
        files[SHARDINGS] = _encode(shardings)
    if strings := {leaf.name: leaf.text for leaf in leaves if leaf.kind == "text"}:
        files[STRINGS] = json.dumps(strings).encode()
    if any(leaf.key_impl for leaf in leaves):
        entries = [{"array_metadata": _array_entry(leaf)} for leaf in leaves if leaf.kind == "jax"]
        files[f"{ARRAY_METADATA}/process_0"] = _encode({"array_metadatas": entries})
    return files


def _tree_entry(leaf: Leaf) -> dict[str, Any]:
    keys = zip(leaf.path, leaf.keys, strict=True)
    return {
        "key_metadata": [{"key": key, "key_type": SEQUENCE_KEY if kind == "s" else NAMED_KEY} for key, kind in keys],
        "value_metadata": {"value_type": VALUE_TYPES[leaf.kind], "skip_deserialize": leaf.kind in EMPTY_KINDS},
    }


def _array_entry(leaf: Leaf) -> dict[str, Any]:
    extra = {"random_key_impl": leaf.key_impl} if leaf.key_impl else None
    return {
        "param_name": leaf.name,
        "write_shape": leaf.chunk_shape,
        "chunk_shape": leaf.chunk_shape,
        "ext_metadata": extra,
    }


@functools.lru_cache(maxsize=256)
def _zarr(dtype: str, shape: grid.Shape, chunk_shape: grid.Shape, compressed: bool) -> bytes:
    zero = False if dtype == "bool" else [0.0, 0.0] if "complex" in dtype else 0
    compressors = [_BLOSC] if compressed else []
    return _encode(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": dtype,
            "fill_value": zero,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *compressors, {"name": "crc32c"}],
        }
    )
