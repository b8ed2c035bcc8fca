"""The headers of safetensors files, and the index that Hugging Face puts beside a model's shards.

A file is the length of its header in 8 bytes, the header as JSON, and then each tensor's bytes, with no gaps.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from ckptkeeper.errors import DamagedCheckpoint, NoCheckpoint, StateMismatch
from ckptkeeper.format import unreadable
from ckptkeeper.format.checksums import decode_json, require_readable, reread_if_damaged
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.foreign import raw
from ckptkeeper.format.foreign.recognizing import INDEX_SUFFIX, SHARD_NAME, SUFFIX
from ckptkeeper.format.reading import read_required, stays_inside
from ckptkeeper.storage import Store, join
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB, format_size

HEADER_LIMIT = 32 * MiB
MOST_TENSORS = 100_000
"""In one file."""
_MOST_VALUES = 1_000_000
METADATA_KEY = "__metadata__"

_OTHER_READER = "Read it with the safetensors package."

CODES = {
    "bool": "BOOL",
    **{f"{sign}int{bits}": f"{sign.upper() or 'I'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"float8_{kind}": f"F8_{kind.upper()}" for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "bfloat16": "BF16",
    "complex64": "C64",
}
"""By NumPy's names. The format's 4-bit and 6-bit floats are left out, because it packs them."""
_DTYPES = {code: name for name, code in CODES.items()}


class _Tensor(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class SafetensorsCheckpoint(raw.RawCheckpoint):
    """A flat tree: each tensor's name is one key."""

    def __init__(self, store: Store, path: str, key: str) -> None:
        """`key` is the file, or the index, that `path` stands for."""
        homes = _read_index(store, key) if key.endswith(INDEX_SUFFIX) else {}
        files = sorted(set(homes.values())) or [key]
        headers = map_parallel(lambda file: _read_header(store, file), files, store.small_file_threads)
        tensors = {
            name: (leaf, span)
            for file, (listed, _) in zip(files, headers, strict=True)
            for name, (leaf, span) in listed.items()
            if homes.get(name, file) == file
        }
        for name in sorted(homes.keys() - tensors.keys())[:1]:
            raise DamagedCheckpoint(f"{store.path(homes[name])} lacks {name!r}, which {store.path(key)} puts there.")
        leaves, sources = [leaf for leaf, _ in tensors.values()], {x.path: [span] for x, span in tensors.values()}
        super().__init__(store, path, leaves, sources, headers[0][1])


def file_in(store: Store, folder: str, names: Sequence[str]) -> str:
    """Returns the key of the index, or else of the one file, that holds the weights of a model's folder."""
    found = sorted(name for name in names if name.endswith((SUFFIX, INDEX_SUFFIX)) and not SHARD_NAME.fullmatch(name))
    usual = [name for name in found if name in (f"model{SUFFIX}", f"model{INDEX_SUFFIX}")]
    if not found:
        raise DamagedCheckpoint(
            f"{store.path(folder)} has shards, but not their index, *{INDEX_SUFFIX}. Download or export it again."
        )
    if not usual and len(found) > 1:
        raise NoCheckpoint(f"{store.path(folder)} holds several models: {', '.join(found[:10])}. Name one of them.")
    return join(folder, (usual or found)[0])


def encode_header(tensors: Sequence[Leaf], metadata: dict[str, str]) -> bytes:
    """Returns all that comes before the data, for tensors that follow one another in this order."""
    if len(tensors) > MOST_TENSORS:
        raise StateMismatch(f"A file may hold {MOST_TENSORS:,} tensors, and not {len(tensors):,}. Use smaller shards.")
    header: dict[str, Any] = {METADATA_KEY: metadata}
    end = 0
    for leaf in tensors:
        header[leaf.name] = _Tensor(CODES[leaf.dtype], leaf.shape, (end, end + leaf.nbytes))
        end += leaf.nbytes
    data = require_readable(msgspec.json.encode(header), HEADER_LIMIT - 8, "The header")
    data += b" " * (-len(data) % 8)  # readers map the tensors, so these must be aligned
    return len(data).to_bytes(8, "little") + data


def encode_index(homes: dict[str, str], size: int) -> bytes:
    index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(homes.items()))}
    return require_readable(msgspec.json.format(msgspec.json.encode(index)) + b"\n", HEADER_LIMIT, "The index")


def _refuse_vast(data: bytes, path: str) -> None:
    """Decoded, a value takes a hundred times the two bytes that it may have in the file."""
    if data.count(b",") > _MOST_VALUES:
        raise StateMismatch(f"{path} lists more than {_MOST_VALUES:,} values. {_OTHER_READER}")


def _read_index(store: Store, key: str) -> dict[str, str]:
    """The key of each tensor's file."""
    data = read_required(store, key, HEADER_LIMIT + 1)
    if len(data) > HEADER_LIMIT:
        raise DamagedCheckpoint(f"{store.path(key)} is larger than the limit of {format_size(HEADER_LIMIT)}.")
    _refuse_vast(data, store.path(key))
    files = decode_json(data, _Index, store.path(key)).weight_map
    if not files or not all(map(stays_inside, set(files.values()))):
        raise DamagedCheckpoint(f"{store.path(key)} names no file, or one outside its folder.")
    return {name: join(key.rpartition("/")[0], file) for name, file in files.items()}


def _read_header(store: Store, key: str) -> tuple[dict[str, tuple[Leaf, raw.Span]], Any]:
    """Each tensor by its name, and the file's own metadata."""
    try:
        return reread_if_damaged(lambda: _parse_header(store, key))
    except DamagedCheckpoint:
        unreadable.refuse_lfs_pointers(store, [key])
        raise


def _parse_header(store: Store, key: str) -> tuple[dict[str, tuple[Leaf, raw.Span]], Any]:
    path, length = store.path(key), int.from_bytes(read_required(store, key, 8), "little")
    size = store.size(key)
    if length > min(HEADER_LIMIT, size - 8):
        raise DamagedCheckpoint(
            f"{path} is cut short, or is not a safetensors file: it has {size} bytes, and claims a header of {length}. "
            f"The limit for a header is {format_size(HEADER_LIMIT)}."
        )
    data = read_required(store, key, length, 8)
    _refuse_vast(data, path)
    entries = decode_json(data, dict[str, msgspec.Raw], path)
    metadata = decode_json(bytes(entries.pop(METADATA_KEY, b"null")), dict[str, str] | None, path)  # type: ignore[arg-type]
    if len(entries) > MOST_TENSORS:
        raise StateMismatch(f"{path} lists more than {MOST_TENSORS:,} tensors. {_OTHER_READER}")
    tensors = {name: decode_json(bytes(entry), _Tensor, path) for name, entry in entries.items()}
    found, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].data_offsets):
        if tensor.dtype not in _DTYPES:
            raise StateMismatch(
                f"{path} holds {name[:200]!r} as {tensor.dtype[:40]!r}, which ckptkeeper does not read. {_OTHER_READER}"
            )
        if not raw.is_possible(tensor.shape):
            raise DamagedCheckpoint(f"{path} gives {name[:200]!r} an impossible shape.")
        nbytes = Leaf((), "", "numpy", _DTYPES[tensor.dtype], tensor.shape).nbytes
        if tensor.data_offsets != (end, end + nbytes):
            raise DamagedCheckpoint(f"{path} gives {name[:200]!r} offsets that fit neither its shape nor its place.")
        if 8 + length + end + nbytes > size:
            raise DamagedCheckpoint(f"{path} is cut short: its {size} bytes end before {name[:200]!r} does.")
        leaf = raw.array_leaf(store, (name,), "n", _DTYPES[tensor.dtype], tensor.shape)
        found[name], end = (leaf, raw.Span(key, 8 + length + end, nbytes)), end + nbytes
    if 8 + length + end != size:
        raise DamagedCheckpoint(f"{path} has {size - 8 - length - end} bytes after its last tensor.")
    return dict(sorted(found.items())), metadata
