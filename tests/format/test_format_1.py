"""A run in format version 1, which every later version must open. Never regenerate it."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_same, sharding

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store


def items_at(step):
    """What the run holds. Step 10 is thinned, 20 is pinned, 30 is the newest, and 40 was set aside."""
    params = {
        "w": jax.device_put(np.arange(24, dtype=np.float32).reshape(4, 6) + step, sharding((2,), "x")),
        "layers": {0: jnp.full(3, step, jnp.bfloat16)},
    }
    rest = {"key": jax.random.key(step), "rate": jnp.asarray(0.5), "step": step, "name": "é", "host": np.arange(70.0)}
    return ck.Items(params=params, rest=rest | {"empty": [None, {}]}, config={"seed": 1})


@pytest.fixture
def old_run(run):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", run)


def test_it_verifies_and_keeps_its_policy_pins_metrics_and_history(old_run):
    assert main(["verify", str(old_run)]) == 0
    stored = Run(open_store(old_run))
    assert stored.policy() == ck.Keep(last=1, every=10, best=ck.Best("loss"), archive_items=["params"])
    steps = stored.listing().steps
    assert [(s.step, s.owned, s.thinned, s.pinned, s.metrics) for s in steps] == [
        (10, True, True, False, {"loss": 0.1}),
        (20, True, False, True, {"loss": 0.2}),
        (30, True, False, False, {"loss": 0.3}),
    ]
    assert stored.pin_note(steps[1]) == "in the paper"
    assert {"save", "thin", "pin", "aside"} <= {event["kind"] for event in stored.events.read()}
    (aside,) = stored.aside()
    assert_same(ck.load(old_run / aside.folder / "params"), items_at(40).params)
    assert_same(ck.load(old_run, step="best").params, items_at(10).params)


def test_it_loads_without_a_target_as_it_was_saved(old_run):
    restored = ck.load(old_run)
    assert_same(ck.Items(**{name: restored[name] for name in items_at(30)}), items_at(30))
    assert restored.params["w"].sharding == sharding((2,), "x") and restored.rest["rate"].weak_type
    assert (restored.assets / "note.txt").read_text() == "30"


def test_training_resumes_in_it_and_carries_on(old_run):
    generator = np.random.default_rng(99)
    with ck.Keeper(old_run) as keeper:
        keeper.track(generator=generator)
        state, step = keeper.resume(items_at(0))
        assert_same(state, items_at(30))
        assert (step, generator.random()) == (30, np.random.default_rng(0).random(4)[3])
        keeper.save(31, items_at(31)).result()
        assert keeper.steps() == [10, 20, 30, 31]
