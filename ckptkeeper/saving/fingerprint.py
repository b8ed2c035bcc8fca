"""128-bit keyed fingerprints of chunks, taken where the data lives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from ckptkeeper.arrays import devices, mapped
from ckptkeeper.format import chunks, grid
from ckptkeeper.saving.cutting import Chunk, Piece

KEY_BYTES = 32


def fingerprint(chunk: Chunk, key: bytes, buffer: chunks.ThreadBuffer) -> bytes:
    """Covers the raw bits and their positions, and the leaf's shape and dtype."""
    leaf = chunk.leaf
    parts = [(piece.place, _of_piece(piece, key, buffer)) for piece in chunk.pieces]
    return _hash(repr((leaf.dtype, leaf.shape, leaf.chunk, chunk.position, parts)).encode(), key)


def _of_piece(piece: Piece, key: bytes, buffer: chunks.ThreadBuffer) -> bytes:
    source, extent = piece.source, grid.extent(piece.area)
    if not isinstance(source, np.ndarray):
        with devices.moving(source.dtype):
            keys = np.frombuffer(key, np.uint32).reshape(-1, 2)
            return np.asarray(_on_device(source, devices.corner(piece.area), extent, keys)).tobytes()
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
