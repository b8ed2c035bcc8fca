"""Frames that we join from blocks must be what blosc itself reads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import Blosc
from support import run_python

from ckptkeeper.format import blosc
from ckptkeeper.format.chunks import ChunkFault
from ckptkeeper.units import MiB

NOISE = np.random.default_rng(0).integers(0, 256, 2 * MiB, np.uint8)
STRETCHES = {"zeros": NOISE * 0, "noise": NOISE, "small": NOISE % 4}
stretches = st.tuples(
    st.sampled_from(list(STRETCHES)), st.sampled_from([16, 4096, 70_000, MiB // 2 - 16, MiB // 2, MiB + 16])
)


@settings(max_examples=60)
@given(st.lists(stretches, min_size=1, max_size=4), st.sampled_from([1, 2, 4, 8, 16]), st.booleans())
def test_a_joined_frame_decodes_to_its_data(parts, width, is_strong):
    data = np.concatenate([STRETCHES[kind][:size] for kind, size in parts])
    out = np.empty_like(data)
    size = blosc.compress(data, width, blosc.STRONG if is_strong else blosc.FAST, out)
    if size is None:
        assert sum(size for kind, size in parts if kind != "noise") < 10_000
    else:
        assert Blosc().decode(out[:size]) == data.tobytes()
        assert np.array_equal(blosc.decompress(out[:size], len(data), np.empty_like(data)), data)


@pytest.mark.parametrize("size", [16, 70_000, MiB + 16])
def test_blosc_reads_data_behind_a_stored_header(size):
    assert Blosc().decode(blosc.stored_header(size) + NOISE[:size].tobytes()) == NOISE[:size].tobytes()


@pytest.mark.parametrize("field", [4, 8, 12], ids=["data", "block", "frame"])
def test_a_header_that_claims_a_huge_size_is_refused(field):
    data, out = STRETCHES["small"], np.empty(2 * MiB, np.uint8)
    frame = out[: blosc.compress(data, 1, blosc.STRONG, out)]
    frame[field : field + 4] = [255, 255, 255, 127]
    with pytest.raises(ChunkFault, match="header"):
        blosc.decompress(frame, len(data), np.empty_like(data))


def test_compressing_leaves_the_start_method_of_data_workers_open():
    run_python("""
        import multiprocessing, numpy
        from ckptkeeper.format import blosc
        blosc.compress_block(numpy.zeros(1000, "u1"), 1, blosc.FAST)
        multiprocessing.set_start_method("spawn")
    """)
