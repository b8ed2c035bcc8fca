"""A run in format version 2, which every later version must open. Never regenerate it."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import ROOT, assert_same, sharding

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store

FIXTURES = ROOT / "tests" / "fixtures"


def items_at(step):
    """What the run holds. Step 10 is thinned, and 20 and 30 were linked to its `frozen`.

    `params` is packed. Step 20 was compressed with zstd and 30 with lz4, but `hashed` is stored as it is.
    """
    hashed = np.arange(2100, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    params = {
        "frozen": jnp.asarray(np.arange(20_000) % 251, jnp.float32),
        "adapter": jnp.asarray(np.arange(9000) % 13 + step, jnp.bfloat16),
        "hashed": (hashed ^ hashed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9),
        "sharded": jax.device_put(np.arange(24, dtype=np.float32).reshape(4, 6) + step, sharding((2,), "x")),
        "biases": [jnp.full(3, step + index, jnp.float32) for index in range(6)],
    }
    rest = {"key": jax.random.key(step), "step": step, "name": "é", "moments": np.arange(5000, dtype=np.float32) + step}
    return ck.Items(params=params, rest=rest, config={"seed": 1})


class Cursor:
    """Its state is too large to be inline."""

    order = np.zeros(0, np.uint8)

    def get_state(self):
        return {"order": self.order}

    def set_state(self, state):
        self.order = state["order"]


@pytest.fixture
def old_run(run):
    return shutil.copytree(FIXTURES / "format-2", run)


def test_it_verifies_and_loads_as_it_was_saved(old_run):
    assert main(["verify", str(old_run)]) == 0
    stored = Run(open_store(old_run))
    assert stored.policy() == ck.Keep(last=2, every=10, archive_items=["params"])
    assert [(s.step, s.thinned, s.metrics) for s in stored.listing().steps] == [
        (step, step == 10, {"loss": step / 100}) for step in (10, 20, 30)
    ]
    assert_same(ck.load(old_run, step=10).params, items_at(10).params)
    for step in (20, 30):
        assert_same(ck.load(old_run, step=step), items_at(step))


@pytest.mark.parametrize("item", ["20/params", "30/params", "30/rest"])
def test_stock_orbax_reads_it(old_run, item):
    step, name = item.split("/")
    assert_same(ocp.PyTreeCheckpointer().restore(old_run / item), items_at(int(step))[name])


def test_training_resumes_in_it_and_links_to_its_files(old_run):
    generator, cursor = np.random.default_rng(99), Cursor()
    with ck.Keeper(old_run, link_unchanged=True) as keeper:
        keeper.track(generator=generator, cursor=cursor)
        state, step = keeper.resume(items_at(0))
        assert_same(state, items_at(30))
        assert (step, generator.random()) == (30, np.random.default_rng(0).random(4)[3])
        assert cursor.order.tolist() == [30] * 270_000
        assert keeper.save(31, items_at(31)).result().bytes_by_place["linked"] == 80_000
    assert_same(ck.load(old_run), items_at(31))


def test_steps_of_both_versions_share_a_run(run):
    shutil.copytree(FIXTURES / "format-1", run)
    before = ck.load(run, step=20, subtree="params")
    with ck.Keeper(run) as keeper:
        keeper.save(31, items_at(31))
    assert main(["verify", str(run)]) == 0
    assert_same(ck.load(run, step=20, subtree="params"), before)
    assert_same(ck.load(run), items_at(31))
