"""We store the dtypes that the installed Orbax stores, and no others."""

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import DTYPES, assert_same, random_bits, sharding

import ckptkeeper as ck
from ckptkeeper.format import chunks, dtypes

EXOTIC = sorted(name for name in dir(ml_dtypes) if name.startswith(("float", "int", "uint")))


@pytest.mark.parametrize("name", sorted(set(EXOTIC) - DTYPES))
def test_what_is_refused_stock_orbax_cannot_store_either(tmp_path, name):
    state = {"w": np.ones(4, getattr(ml_dtypes, name))}
    with pytest.raises(ck.StateMismatch, match=f"'w': has the dtype {name}, which the installed tensorstore lacks"):
        ck.save(tmp_path / "ours", state)
    with pytest.raises((ValueError, TypeError, KeyError)):
        ocp.PyTreeCheckpointer().save(tmp_path / "stock", state)


@pytest.mark.parametrize("route", ["cpu", "accelerator"])
def test_large_sharded_narrow_arrays_round_trip_and_stock_ones_load(tmp_path, small_chunks, request, route):
    host = {name: random_bits((16, 53), chunks.dtype_named(name)) for name in DTYPES if dtypes.is_narrow(name)}
    state = jax.device_put(host, sharding((2,), "x"))
    ocp.PyTreeCheckpointer().save(tmp_path / "stock", state)
    if route == "accelerator":
        request.getfixturevalue("accelerator")
    with ck.Keeper(tmp_path / "ours") as keeper:
        keeper.save(1, state)
    assert_same(ck.load(tmp_path / "ours"), host)
    assert_same(ck.load(tmp_path / "stock"), host)


def test_a_dtype_that_ml_dtypes_lacks_asks_for_an_upgrade_and_is_not_damage(run, monkeypatch):
    with ck.Keeper(run) as keeper:
        keeper.save(1, {"w": np.ones(2, ml_dtypes.float8_e5m2fnuz)})
    monkeypatch.delattr(ml_dtypes, "float8_e5m2fnuz")
    monkeypatch.delitem(np.sctypeDict, "float8_e5m2fnuz", raising=False)
    chunks.dtype_named.cache_clear()
    with pytest.raises(ck.NewerFormat, match="lacks the dtype float8_e5m2fnuz"):
        ck.load(run)
