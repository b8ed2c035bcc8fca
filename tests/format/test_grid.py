import math

from hypothesis import given, settings
from hypothesis import strategies as st

from ckptkeeper.format import grid

LENGTHS = st.integers(1, 70) | st.sampled_from([1152, 2048, 4099, 257152, 1_000_003, 50_000_017])


@settings(max_examples=300)
@given(
    axes=st.lists(st.tuples(LENGTHS, st.sampled_from([1, 1, 2, 8])), max_size=4),
    elements=st.sampled_from([2**20, 2**22, 2**24]),
    alone=st.booleans(),
)
def test_chunks_are_bounded_waste_little_and_have_one_writer(axes, elements, alone):
    shard, shape = tuple(length for length, _ in axes), tuple(length * ways for length, ways in axes)
    chunk = grid.chunk_shape(shape, shard, elements, tuple(range(len(shape))), alone)
    assert math.prod(chunk) * grid.count(shape, chunk) <= 1.02 * math.prod(shape)
    assert math.prod(chunk) >= min(math.prod(shard), elements / 64)
    if alone:
        assert math.prod(chunk) <= elements
    else:
        assert all(ways == 1 or length % step == 0 for (length, ways), step in zip(axes, chunk, strict=True))
        assert math.prod(chunk) <= elements or any(ways > 1 for _, ways in axes)


def test_an_inner_axis_is_cut_when_one_layer_is_too_large():
    shape = (18, 2, 2048, 16384)
    assert grid.chunk_shape(shape, shape, 2**22, (0, 1, 2, 3), True) == (1, 1, 256, 16384)
