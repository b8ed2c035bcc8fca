"""Which arrays are compressed, and which share files. Every process decides alike. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ckptkeeper.memory.projection import Compression
from ckptkeeper.saving.flattening import Array
from ckptkeeper.units import GiB, KiB, MiB

WORTH_LINKING = 64 * KiB

_WORTH_COMPRESSING = 16 * KiB
_LARGEST_FRAME = GiB  # blosc's sizes are signed 32-bit numbers
_WORTH_A_FILE = MiB
_WORTH_AN_INDEX = 8
"""With fewer small arrays than this an item stays plain zarr, since an index would save hardly any files."""


class Encoding(NamedTuple):
    compression: Compression = "none"
    links: bool = False
    """Whether unchanged chunks are linked, for which each needs a file of its own."""

    def compresses(self, chunk_bytes: int) -> bool:
        return self.compression != "none" and _WORTH_COMPRESSING <= chunk_bytes <= _LARGEST_FRAME

    def packs(self, arrays: Sequence[Array]) -> list[bool]:
        """Returns for each array whether its chunks go into its item's packs."""
        limit = WORTH_LINKING if self.links else _WORTH_A_FILE
        are_small = [array.leaf.nbytes < limit for array in arrays]
        counts = Counter(array.item for array, is_small in zip(arrays, are_small, strict=True) if is_small)
        for array, is_small in zip(arrays, are_small, strict=True):
            if not is_small and array.leaf.name.lower().startswith(
                "ckptkeeper-"
            ):  # its folder could have a pack's name
                counts[array.item] = 0
        return [
            is_small and counts[one.item] >= _WORTH_AN_INDEX for one, is_small in zip(arrays, are_small, strict=True)
        ]
