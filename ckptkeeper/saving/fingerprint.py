"""128-bit keyed fingerprints of chunks, taken where the data lives."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from ckptkeeper.arrays import devices, launching, mapped
from ckptkeeper.format import chunks, grid
from ckptkeeper.saving.cutting import Chunk, Piece
from ckptkeeper.threads import map_parallel

KEY_BYTES = 32


def fingerprints(
    own: Sequence[Chunk], key: bytes, threads: int, meanwhile: Callable[[], object] = tuple
) -> list[bytes]:
    """Returns one for each chunk. It covers the raw bits and their positions, and the leaf's shape and dtype.

    `meanwhile` runs while the devices are at work.
    """
    launched = [(pieces, batch.launch()) for batch, pieces in device_batches(own, key)]
    meanwhile()
    on_host = [piece for chunk in own for piece in chunk.pieces if isinstance(piece.source, np.ndarray)]
    buffer = chunks.ThreadBuffer()
    found = dict(zip(map(id, on_host), map_parallel(lambda p: _on_host(p, key, buffer), on_host, threads), strict=True))
    with devices.moving():
        results = jax.device_get([result for _, result in launched])  # one round trip for all
    for (pieces, _), rows in zip(launched, results, strict=True):
        found |= {id(piece): row.tobytes() for piece, row in zip(pieces, rows, strict=True)}

    def of_chunk(chunk: Chunk) -> bytes:
        leaf, parts = chunk.leaf, [(piece.place, found[id(piece)]) for piece in chunk.pieces]
        return _hash(repr((leaf.dtype, leaf.shape, leaf.chunk_shape, chunk.position, parts)).encode(), key)

    return [of_chunk(chunk) for chunk in own]


def device_batches(own: Sequence[Chunk], key: bytes) -> list[tuple[launching.Batch, Sequence[Piece]]]:
    """The launches that fingerprint the pieces that are not in host memory."""
    by_device: dict[devices.Device, list[Piece]] = {}
    for piece in (piece for chunk in own for piece in chunk.pieces if not isinstance(piece.source, np.ndarray)):
        by_device.setdefault(piece.accelerator or next(iter(piece.source.devices())), []).append(piece)
    keys = (np.frombuffer(key, np.uint32).reshape(-1, 2),)
    kernel, found = launching.Kernel(_on_device, stacks=True), []
    for pieces in by_device.values():
        found += launching.split(kernel, pieces, [(piece.source, piece.box) for piece in pieces], keys)
    return found


def _on_host(piece: Piece, key: bytes, buffer: chunks.ThreadBuffer) -> bytes:
    source, extent = piece.source, grid.extent(piece.area)
    part = grid.view(source, piece.area)
    if not part.flags.c_contiguous or mapped.is_mapped(source):
        part = buffer.take(part.nbytes).view(part.dtype).reshape(extent)
        piece.copy_to(part)
    return part.dtype.byteorder.encode() + _hash(part.reshape(-1).view(np.uint8).data, key)


def _hash(data: bytes | memoryview, key: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data, seed=int.from_bytes(key[:8]))


@functools.partial(jax.jit, static_argnums=2)
def _on_device(array: jax.Array, start: jax.Array, size: grid.Shape, keys: jax.Array) -> jax.Array:
    """Four independent sums of a keyed bijection of each word. One changed word always changes all four."""
    part = devices.slice_bits(array, start, size).reshape(-1)
    if jnp.iscomplexobj(part):
        part = jnp.concatenate([part.real, part.imag])
    words = part.view(jnp.uint32) if part.dtype.itemsize >= 4 else part.astype(jnp.int32).view(jnp.uint32)
    index = jax.lax.iota(jnp.uint32, words.size)
    lanes = [_mix(_mix(words ^ _mix(index + key[0])) + _mix(index ^ key[1])) for key in keys]
    return jnp.stack([lane.sum(dtype=jnp.uint32) for lane in lanes])


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
