"""The one-shot and the v1 stand-ins in buckets."""

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import assert_same, state_at

import ckptkeeper as ck
import ckptkeeper.orbax
from ckptkeeper.storage import open_store

pytestmark = pytest.mark.slow
needs_v1 = pytest.mark.skipif(not hasattr(getattr(ocp, "v1", None), "save"), reason="this Orbax has no v1 API")


@pytest.fixture(autouse=True)
def installed():
    with ckptkeeper.orbax.install():
        yield


def names_in(url):
    return sorted(entry.name for entry in open_store(url).entries(""))


def test_one_shot_checkpointers(bucket):
    path = f"{bucket}/best"
    with ocp.StandardCheckpointer() as checkpointer:
        with pytest.raises(FileNotFoundError):
            checkpointer.restore(path)
        checkpointer.save(path, state_at(1))
        with pytest.raises(ValueError, match="already"):
            checkpointer.save(path, state_at(2))
        assert_same(checkpointer.restore(path, state_at(0)), state_at(1))
    ocp.PyTreeCheckpointer().save(path, state_at(2), force=True, custom_metadata={"epoch": 2})
    assert_same(ocp.PyTreeCheckpointer().restore(path), state_at(2))
    found = ocp.PyTreeCheckpointer().metadata(path)
    assert getattr(found, "item_metadata", found)["w"].shape == (3, 4)
    assert getattr(found, "item_metadata", None) is None or found.custom_metadata == {"epoch": 2}
    assert names_in(bucket) == ["best"]


@needs_v1
def test_v1_functions(bucket):
    path, v1 = f"{bucket}/final", ocp.v1
    with pytest.raises(v1.errors.InvalidLayoutError):
        v1.load(path)
    v1.save(path, state_at(1))
    things = {"state": state_at(2), "config": {"name": "pi0"}, "bare": jnp.arange(3)}
    v1.save_checkpointables_async(path, things, overwrite=True).result()
    assert_same(v1.load(path, v1.metadata(path)), state_at(2))
    assert_same(v1.load_checkpointables(path), things)
    assert set(v1.checkpointables_metadata(path).metadata) == set(things)
    assert names_in(bucket) == ["final"]


@needs_v1
def test_v1_checkpointer(bucket):
    from test_v1 import Iterator

    training = ocp.v1.training
    keep = training.preservation_policies.BestN(get_metric_fn=lambda metrics: metrics["loss"], reverse=True, n=1)
    with training.Checkpointer(bucket, preservation_policy=keep, custom_metadata={"name": "pi0"}) as checkpointer:
        for step, loss in ((1, 0.1), (2, 0.5), (2, 0.4)):
            things = {"state": state_at(loss), "data": Iterator(step)}
            assert checkpointer.save_checkpointables(step, things, overwrite=True, metrics={"loss": loss})
        with pytest.raises(ck.StateMismatch):
            checkpointer.save(2, {"a.b": np.ones(1), "a": {"b": np.ones(1)}}, overwrite=True, metrics={"loss": 0})
        loaded = training.Checkpointer(bucket).load_checkpointables(None, {"state": state_at(0.0), "data": Iterator()})
        assert_same(loaded["state"], state_at(0.4))
        assert loaded["data"].position == 2 and checkpointer.metadata(2).metadata["w"].shape == (3, 4)
    reader = training.Checkpointer(bucket)
    assert (reader.latest.step, reader.latest.metrics) == (1, {"loss": 0.1})
    assert reader.root_metadata().custom_metadata == {"name": "pi0"}
    assert not ck.Run(bucket)._run.aside()
