"""Data position and random state come back with the step."""

import random
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, flip_bit, save_steps, state_at

import ckptkeeper as ck


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def grain_dataset():
    import grain

    source = grain.MapDataset.range(50).shuffle(seed=1).repeat().batch(4)
    return iter(source.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=8)))


def grain_loader():
    import grain

    sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding(), shuffle=True, seed=1)
    return iter(grain.DataLoader(data_source=list(range(50)), sampler=sampler, operations=[grain.transforms.Batch(4)]))


@pytest.mark.parametrize("track_first", [True, False])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (grain_dataset, next),
        (grain_loader, next),
        (lambda: np.random.default_rng(0), lambda rng: rng.integers(100, dtype=np.uint32)),
        (lambda: np.random.Generator(np.random.MT19937(0)), lambda rng: rng.normal()),
        (lambda: np.random.Generator(np.random.Philox(0)), lambda rng: rng.normal()),
        (lambda: np.random.RandomState(0), lambda rng: rng.normal()),
        (lambda: random.Random(0), lambda rng: rng.gauss()),
    ],
    ids=["Grain dataset", "Grain loader", "PCG64", "MT19937", "Philox", "RandomState", "random"],
)
def test_after_a_resume_the_data_goes_on_where_the_save_was_made(run, make, draw, track_first):
    with ck.Keeper(run) as keeper:
        keeper.track(data=(data := make()))
        for _ in range(15):
            draw(data)
        keeper.save(15, state_at(15))
        expected = [draw(data) for _ in range(5)]
    with ck.Keeper(run) as keeper:
        data = make()
        calls = [lambda: keeper.track(data=data), lambda: keeper.resume(state_at(0))]
        for call in calls if track_first else reversed(calls):
            call()
        assert_same([draw(data) for _ in range(5)], expected)


def test_a_state_dict_keeps_its_types_and_is_copied_before_save_returns(run):
    plain = {"text": "é", 3: (1, 2**100, None), (1, 2): {b"\xff"}, "dict": {"float": float("inf")}, "on": [True]}
    arrays = [np.arange(6, dtype=">u2").reshape(2, 3), np.float32(1.5), jnp.ones(2, jnp.bfloat16), jax.random.key(7)]
    with ck.Keeper(run) as keeper:
        keeper.track(loader=(holder := Holder(OrderedDict(plain=dict(plain), arrays=arrays))))
        keeper.save(1, state_at(1))
        holder.state["plain"].clear()
    with ck.Keeper(run) as keeper:
        keeper.track(loader=(holder := Holder()))
        keeper.resume(state_at(0))
    assert holder.state["plain"] == plain
    assert_same(holder.state["arrays"], [arrays[0].astype("<u2"), *arrays[1:]])
    assert list(map(type, holder.state["arrays"])) == list(map(type, arrays))


def test_what_cannot_be_tracked_is_refused_at_once_and_does_not_spoil_saves(run):
    with ck.Keeper(run) as keeper:
        with pytest.raises(TypeError, match="'data', a list_iterator: it needs get_state"):
            keeper.track(data=iter([1]))
        with pytest.raises(ck.StateMismatch, match=r"'data/hook'.*pickling"):
            keeper.track(data=Holder({"hook": print}))
        assert keeper.save(1, state_at(1)).result().step == 1


@pytest.mark.parametrize("track_first", [True, False])
def test_an_object_that_the_checkpoint_lacks_starts_afresh_with_a_warning(run, caplog, track_first):
    save_steps(run, [1])
    with ck.Keeper(run) as keeper:
        calls = [lambda: keeper.track(data=Holder(0)), lambda: keeper.resume(state_at(0))]
        for call in calls if track_first else reversed(calls):
            call()
    assert caplog.text.count("no state for 'data'") == 1


def test_large_tracked_arrays_are_stored_in_checked_blocks(run):
    with ck.Keeper(run) as keeper:
        keeper.track(replay=(holder := Holder()))
        for step in (1, 2):
            holder.state = np.full(5 * 2**20, step, np.uint8)
            keeper.save(step, state_at(step))
            holder.state[:] = 0
        keeper.wait()
        flip_bit(run / "2" / "ckptkeeper-tracked-0.1.bin")
        assert keeper.resume(state_at(0))[1] == 1
    assert (holder.state == 1).all()
