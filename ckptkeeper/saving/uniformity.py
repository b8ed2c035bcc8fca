"""Making sure that the processes of a job are saving one state between them."""

from typing import Any

import msgspec
import xxhash

from ckptkeeper.errors import StateMismatch
from ckptkeeper.format import chunks
from ckptkeeper.format.checksums import TRAILER
from ckptkeeper.format.contents import label
from ckptkeeper.memory.projection import SMALLEST_CHUNK
from ckptkeeper.saving.cutting import Chunk, cut_arrays
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.threads import map_parallel


def digests(state: FlatState) -> dict[str, str]:
    """Of the tree's structure, and of each array that every process holds whole.

    Such an array is stored once, so values that differ between processes would be lost without a word.
    """
    structure = [(name, [(x.path, x.dtype, x.shape) for x in item.leaves]) for name, item in state.items.items()]
    meshes: dict[Any, tuple[int, Any]] = {}  # each names all its devices, so it is spelt out only once
    used = [meshes.setdefault(a.sharding, (len(meshes), a.leaf.sharding))[0] for a in state.arrays if a.is_global]
    layout = [used, list(meshes.values()), [array.is_global for array in state.arrays]]
    found = {"the structure of the state": xxhash.xxh3_64(msgspec.json.encode([structure, layout]))}
    whole = [array for array in state.arrays if not array.is_global]
    _, parts = cut_arrays(whole, SMALLEST_CHUNK, 0, 1)
    buffer = chunks.ThreadBuffer()

    def digest(chunk: Chunk) -> bytes:
        file = buffer.take(chunk.size)
        chunk.fill(file)
        return xxhash.xxh3_64_digest(file[:-TRAILER].data)

    for chunk, value in zip(parts, map_parallel(digest, parts, 1), strict=True):
        found.setdefault(label(chunk.item, chunk.leaf.path), xxhash.xxh3_64()).update(value)
    return {name: hasher.hexdigest() for name, hasher in found.items()}


def require_uniform(by_process: list[dict[str, str]]) -> None:
    for process, own in enumerate(by_process):
        if differing := [name for name, value in by_process[0].items() if own.get(name) != value]:
            raise StateMismatch(
                f"Processes 0 and {process} differ in {', '.join(differing[:10])}. Nothing was written. Make it a "
                "global array, or keep what belongs to one process in an object given to track()."
            )
