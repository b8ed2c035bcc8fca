"""A compressed chunk: one blosc frame, whose header names its own codec, so that the chunks of an array may differ.

A frame is a header, the offset of each block, and the blocks, which are independent of one another.
"""

import functools
import itertools
import multiprocessing
import struct
from typing import Any, NamedTuple

import numpy as np

from ckptkeeper.format.chunks import ChunkFault
from ckptkeeper.format.contents import FRAME_HEADER
from ckptkeeper.units import KiB, MiB

BLOCK = 512 * KiB
"""With less, a shuffled float32's exponents do not fill one of zstd's own blocks, and it gains little."""

_LARGEST_BLOCK = MiB
_HEADER = struct.Struct("<BBBBIII")
_VERSIONS = (2, 1)
_IS_STORED, _IS_UNSPLIT = 0x02, 0x10
_BYTE_SHUFFLE, _BIT_SHUFFLE = 1, 2


class Codec(NamedTuple):
    name: bytes
    shuffle: int


FAST = Codec(b"lz4", _BIT_SHUFFLE)
STRONG = Codec(b"zstd", _BYTE_SHUFFLE)


class _Header(NamedTuple):
    version: int
    codec_version: int
    flags: int
    width: int
    data_bytes: int
    block_bytes: int
    frame_bytes: int


def stored_header(size: int) -> bytes:
    """Returns the header that makes a frame of `size` bytes that follow it as they are."""
    return _HEADER.pack(*_VERSIONS, _IS_STORED, 1, size, min(size, BLOCK), FRAME_HEADER + size)


def compress_block(data: np.ndarray, width: int, codec: Codec) -> bytes:
    """Returns a frame in fresh memory. `data` is bytes, of elements that are `width` wide."""
    block = BLOCK // width if codec == FAST else BLOCK  # for lz4, blosc counts it in elements
    frame: bytes = library().compress(data, codec.name, 1, codec.shuffle, block, width)
    return frame


def compress(data: np.ndarray, width: int, codec: Codec, out: np.ndarray) -> int | None:
    """Writes a frame at the start of `out`, and returns its size. Returns None unless it is smaller than `data`.

    numcodecs cannot compress into a given buffer, and `malloc` would keep two chunks' worth of memory for each thread
    that had called it. So `data` is compressed a block at a time, and the blocks are joined into one frame.
    """
    starts = range(0, max(1, len(data) - BLOCK + 1), BLOCK)  # the last takes the remainder, as blosc's last block does
    offsets: list[int] = []
    first, end = None, 0
    for start in starts:
        part = data[start : None if start == starts[-1] else start + BLOCK]
        frame = compress_block(part, width, codec)
        header = _Header(*_HEADER.unpack_from(frame))
        if first is None:
            first = header._replace(flags=header.flags & ~_IS_STORED)
            end = FRAME_HEADER + 4 * -(-len(data) // first.block_bytes)
        is_alike = (header.flags & ~_IS_STORED, header.block_bytes) == (first.flags, first.block_bytes)
        if not is_alike or (len(starts) > 1 and BLOCK % header.block_bytes):
            return None
        if not header.flags & _IS_STORED:
            blocks = _compressed_blocks(frame, header)
        elif codec.shuffle == _BYTE_SHUFFLE and header.flags & _IS_UNSPLIT:
            blocks = _stored_blocks(part, header)
        else:
            return None if codec == STRONG else compress(data, width, STRONG, out)
        for block in blocks:
            if end + len(block) >= len(data):
                return None
            out[end : end + len(block)] = block
            offsets.append(end)
            end += len(block)
    assert first
    head = _HEADER.pack(*first._replace(data_bytes=len(data), frame_bytes=end))
    out.data[: FRAME_HEADER + 4 * len(offsets)] = head + struct.pack(f"<{len(offsets)}I", *offsets)
    return end


def decompress(frame: np.ndarray, size: int, out: np.ndarray) -> np.ndarray:
    """Returns the frame's `size` bytes, in `out` unless they are stored as they are. Raises ChunkFault if it cannot."""
    header = _Header(*_HEADER.unpack_from(frame.data))
    # blosc allocates and reads as much as the header says.
    if (header.data_bytes, header.frame_bytes) != (size, len(frame)) or not 0 < header.block_bytes <= min(
        size, _LARGEST_BLOCK
    ):
        raise ChunkFault(f"has a header that does not describe its {size} bytes")
    if header.flags & _IS_STORED and len(frame) == FRAME_HEADER + size:
        return frame[FRAME_HEADER:]
    try:
        library().decompress(frame, out[:size])
    except RuntimeError:
        raise ChunkFault("cannot be decompressed") from None
    return out[:size]


def _compressed_blocks(frame: bytes, header: _Header) -> list[np.ndarray]:
    offsets = struct.unpack_from(f"<{-(-header.data_bytes // header.block_bytes)}I", frame, FRAME_HEADER)
    ordered = [*sorted(offsets), len(frame)]  # blosc's own threads write blocks in any order
    ends = dict(itertools.pairwise(ordered))
    return [np.frombuffer(frame, np.uint8)[offset : ends[offset]] for offset in offsets]


def _stored_blocks(part: np.ndarray, header: _Header) -> list[np.ndarray]:
    """A block that gives its full length is shuffled, but not compressed."""
    blocks = (part[start : start + header.block_bytes] for start in range(0, len(part), header.block_bytes))
    return [
        np.concatenate([np.array([len(block)], "<u4").view(np.uint8), *block.reshape(-1, header.width).T])
        for block in blocks
    ]


@functools.cache
def library() -> Any:
    """numcodecs is slow to import. Off the main thread, where we call it, it starts no threads of its own."""
    from numcodecs import blosc

    # In 0.16 the first call makes a multiprocessing lock, after which the program could not choose a start method.
    is_chosen = multiprocessing.get_start_method(allow_none=True)
    blosc.compress(b"\0", FAST.name, 1)
    if not is_chosen:
        multiprocessing.set_start_method(None, force=True)
    return blosc
