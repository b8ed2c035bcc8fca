"""The zarr layouts that stock Orbax writes. Any other is not understood here, and is left to tensorstore."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from ckptkeeper.format import dtypes, grid

_DTYPES = {name for name in dtypes.NAMES if not dtypes.is_narrow(name)}  # in tensorstore those may have other high bits
_V2_DTYPES = {name if "float8" in name or name == "bfloat16" else np.dtype(name).str: name for name in _DTYPES}
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}

_Shape = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
_Chunk = tuple[Annotated[int, msgspec.Meta(ge=1)], ...]


class Layout(NamedTuple):
    dtype: str
    shape: grid.Shape
    chunk_shape: grid.Shape
    compressed: bool
    chunks_in_shard: grid.Shape | None = None
    """In zarr v3, a file holds a grid of chunks, and then their index."""

    def key(self, cell: grid.Shape) -> str:
        if self.chunks_in_shard is None:
            return ".".join(map(str, cell)) or "0"
        return "/".join(["c", *(str(at // count) for at, count in zip(cell, self.chunks_in_shard, strict=True))])


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _V2(_Strict):
    zarr_format: Literal[2]
    shape: _Shape
    chunks: _Chunk
    dtype: str
    compressor: dict[str, Any] | None
    fill_value: Any
    filters: None
    order: Literal["C"]
    dimension_separator: Literal["."] = "."


class _Sharding(_Strict):
    chunk_shape: _Chunk
    codecs: list[dict[str, Any]]
    index_codecs: list[dict[str, Any]]
    index_location: Literal["end"] = "end"


class _ShardingCodec(_Strict):
    name: Literal["sharding_indexed"]
    configuration: _Sharding


class _Grid(_Strict):
    name: Literal["regular"]
    configuration: dict[Literal["chunk_shape"], _Chunk]


class _V3(_Strict):
    zarr_format: Literal[3]
    node_type: Literal["array"]
    shape: _Shape
    data_type: str
    fill_value: Any
    chunk_grid: _Grid
    chunk_key_encoding: dict[Literal["name"], Literal["default"]]
    codecs: tuple[_ShardingCodec]


def read_layout(metadata: bytes, is_v3: bool) -> Layout | None:
    """None for any that is not understood."""
    try:
        layout = (_v3_layout if is_v3 else _v2_layout)(metadata)
    except (msgspec.MsgspecError, ValueError, KeyError, RecursionError):
        return None
    return layout if layout and layout.dtype in _DTYPES and len(layout.chunk_shape) == len(layout.shape) else None


def _v2_layout(metadata: bytes) -> Layout | None:
    found = msgspec.json.decode(metadata, type=_V2)
    if found.compressor is not None and found.compressor["id"] != "zstd":
        return None
    return Layout(_V2_DTYPES[found.dtype], found.shape, found.chunks, found.compressor is not None)


def _v3_layout(metadata: bytes) -> Layout | None:
    found = msgspec.json.decode(metadata, type=_V3)
    inner = found.codecs[0].configuration
    first, *rest = inner.codecs
    sides = list(zip(found.chunk_grid.configuration["chunk_shape"], inner.chunk_shape, strict=True))
    is_plain = first in (_BYTES, {"name": "bytes"}) and [codec["name"] for codec in rest] in ([], ["zstd"])
    if not is_plain or inner.index_codecs != [_BYTES, {"name": "crc32c"}] or any(a % b for a, b in sides):
        return None
    return Layout(found.data_type, found.shape, inner.chunk_shape, bool(rest), tuple(a // b for a, b in sides))
