"""Reading a part of a file past the page cache."""

import numpy as np

from ckptkeeper.format import chunks
from ckptkeeper.storage import open_store


def test_a_range_is_read_at_any_alignment_and_ends_with_the_file(location):
    store, data = open_store(location), np.random.default_rng(0).bytes(200_001)
    store.write("file", data)
    for start, size in [(0, 65536), (1, 65536), (4095, 40_962), (7, 9), (150_000, 50_001), (150_000, 60_000)]:
        found = store.read_range("file", start, size, chunks.allocate(size + 8192).data)
        assert found == data[start : start + size]
