import errno
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import assert_same, flip_bit, sharding

import ckptkeeper as ck
from ckptkeeper.format import blosc
from ckptkeeper.format.blosc import FAST, STRONG
from ckptkeeper.saving.compressing import Haste, Trial, choose_codec
from ckptkeeper.storage import Space, uncached
from ckptkeeper.storage.local import LocalStore
from ckptkeeper.units import MiB

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 0.02, (600, 1000)).astype(np.float32)
NOISE = RNG.integers(0, 256, 2 * MiB + 100, np.uint8)
HALF_FULL = np.concatenate([NOISE, NOISE * 0])


def chunk_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("c.*"))


def save(run, state, step=1, **settings):
    with ck.Keeper(run, **settings) as keeper:
        return keeper.save(step, state).result()


@pytest.fixture
def codec_calls(monkeypatch):
    """The codec and the thread's niceness, for each chunk that is compressed."""
    calls, real = [], blosc.compress

    def compress(data, width, codec, out):
        calls.append((codec, os.nice(0)))
        return real(data, width, codec, out)

    monkeypatch.setattr(blosc, "compress", compress)
    return calls


@pytest.mark.parametrize("compression", ["auto", "max", "none"])
def test_we_and_stock_orbax_read_every_bit_back(run, compression):
    state = {
        "float32": jax.device_put(WEIGHTS, sharding((2,), "x")),
        "bfloat16": jnp.asarray(WEIGHTS, jnp.bfloat16),
        "complex": WEIGHTS[:100].astype(np.complex128),
        "mask": WEIGHTS > 0,
        "noise": NOISE,
        "half_full": HALF_FULL,
    }
    save(run, state, compression=compression)
    assert_same(ck.load(run), state)
    assert_same(ck.load(run, numpy=True), state)
    assert_same(ck.load(run, subtree="float32", shardings=sharding((4,), None, "x")), WEIGHTS)
    with ocp.CheckpointManager(run) as manager:
        assert_same(manager.restore(1), state)
    limits = {"float32": 0.9, "bfloat16": 0.8, "mask": 0.2, "half_full": 0.51, "noise": 1.001}
    for name, limit in limits.items():
        ratio = chunk_bytes(run / "1/default" / name) / state[name].nbytes
        assert ratio > 1 if compression == "none" else ratio < limit


@pytest.mark.parametrize(
    ("storage_speed", "cores", "haste", "expected"),
    [
        (0.2e9, 2, Haste.BACKGROUND, STRONG),
        (0.2e9, 0.2, Haste.BACKGROUND, FAST),
        (3e9, 2, Haste.AWAITED, FAST),
        (3e9, 8, Haste.AWAITED, STRONG),
        (0.2e9, 2, Haste.URGENT, STRONG),
        (1.2e9, 2, Haste.URGENT, FAST),
        (3e9, 2, Haste.URGENT, None),
    ],
)
def test_auto_takes_the_strongest_codec_that_keeps_ahead_of_the_storage(storage_speed, cores, haste, expected):
    assert choose_codec(Trial(0.87, 1 / 1.5e9), Trial(0.84, 1 / 0.8e9), cores, storage_speed, haste) == expected
    assert choose_codec(Trial(1.0, 1 / 1.5e9), Trial(0.99, 1 / 0.8e9), cores, storage_speed, haste) is None


def test_compressing_is_at_low_priority_only_while_nobody_waits(run, codec_calls, monkeypatch):
    normal, saved = os.nice(0), threading.Event()
    with ck.Keeper(run, compression="max", on_save=lambda report: saved.set()) as keeper:
        keeper.save(1, {"w": WEIGHTS})
        assert saved.wait(60)
        monkeypatch.setattr(ck.Keeper, "preempted", True)
        keeper.save(2, {"w": WEIGHTS})
    assert codec_calls == [(STRONG, min(19, normal + 10)), (STRONG, normal)]


def test_what_the_train_loop_waits_for_is_stored_as_it_is_until_the_storage_proves_slow(run, codec_calls):
    with ck.Keeper(run, host_budget=0) as keeper:
        keeper.save(1, {"w": WEIGHTS}).result()
        assert not codec_calls and chunk_bytes(run / "1") > WEIGHTS.nbytes
        keeper._budgeter.speeds.storage.add(MiB, 1000.0, MiB)
        keeper.save(2, {"w": WEIGHTS}).result()
    assert codec_calls == [(STRONG, os.nice(0))] and chunk_bytes(run / "2") < 0.9 * WEIGHTS.nbytes
    assert_same(ck.load(run, step=1), {"w": WEIGHTS})


def test_damage_is_found_before_anything_is_decoded(run, monkeypatch):
    save(run, {"w": WEIGHTS})
    flip_bit(run / "1/default/w/c.0.0", 8 * 5000)
    monkeypatch.setattr(blosc, "decompress", lambda *_: pytest.fail("decoded"))
    with pytest.raises(ck.DamagedCheckpoint, match=r"c\.0\.0 has a wrong checksum"):
        ck.load(run)


def test_a_frame_of_the_same_size_in_the_wrong_place_is_caught(run):
    save(run, {"a": NOISE, "b": NOISE[::-1]})
    os.replace(run / "1/default/b/c.0", run / "1/default/a/c.0")
    with pytest.raises(ck.DamagedCheckpoint, match="belongs elsewhere"):
        ck.load(run, subtree="a")


def test_a_step_that_fits_only_once_compressed_is_saved(run, monkeypatch):
    monkeypatch.setattr(LocalStore, "space", lambda self: Space(4 * MiB))
    with ck.Keeper(run, host_budget=0) as keeper:
        state, _ = keeper.resume({"buffer": HALF_FULL})
        keeper.save(1, state).result()
        with pytest.raises(ck.InsufficientDisk, match="once compressed"):
            keeper.save(2, {"buffer": np.tile(HALF_FULL, 2)})
    assert chunk_bytes(run) < 0.51 * HALF_FULL.nbytes
    with pytest.raises(ck.InsufficientDisk):
        save(run, state, step=2, compression="none")


def test_a_save_that_fills_the_disk_after_all_leaves_nothing_behind(run, monkeypatch):
    def write(descriptor, data, real=uncached.write):
        if len(data) > MiB:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor, data)

    monkeypatch.setattr(LocalStore, "space", lambda self: Space(4 * MiB))
    monkeypatch.setattr(uncached, "write", write)
    with ck.Keeper(run) as keeper:
        keeper.save(1, {"buffer": HALF_FULL * 0})
        with pytest.raises(ck.InsufficientDisk, match="No space left"):
            keeper.save(2, {"buffer": HALF_FULL}).result()
        keeper.save(3, {"buffer": HALF_FULL * 0})
    assert sorted(path.name for path in run.glob("[0-9]*")) == ["1", "3"]


@pytest.mark.parametrize(("before", "after"), [("max", "auto"), ("auto", "none"), ("none", "auto")])
def test_a_resumed_file_is_linked_only_into_an_array_with_the_same_codecs(run, before, after):
    state = {"w": WEIGHTS}
    save(run, state, compression=before, link_unchanged=True)
    with ck.Keeper(run, compression=after, link_unchanged=True) as keeper:
        keeper.resume(state)
        linked = [keeper.save(step, state).result().bytes_by_place["linked"] for step in (2, 3)]
    assert linked == [0 if "none" in (before, after) else WEIGHTS.nbytes, WEIGHTS.nbytes]
    assert_same(ck.load(run), state)
    with ocp.CheckpointManager(run) as manager:
        assert_same(manager.restore(2), state)


def test_linking_is_advised_although_the_codec_has_changed(run, caplog):
    with ck.Keeper(run, host_budget=0) as keeper:
        keeper.save(1, {"w": WEIGHTS}).result()
        keeper._budgeter.speeds.storage.add(MiB, 1000.0, MiB)
        keeper.save(2, {"w": WEIGHTS})
    assert chunk_bytes(run / "2") < chunk_bytes(run / "1") and "link_unchanged=True" in caplog.text


def test_a_reopened_run_expects_a_save_to_take_as_long_as_the_last_however_well_it_compressed(run):
    report = save(run, {"w": NOISE * 0})
    with ck.Keeper(run) as keeper:
        assert 0 < keeper.preflight({"w": NOISE}).save_seconds <= report.duration_seconds


def test_the_setting_is_checked():
    with pytest.raises(ValueError, match="'auto', 'max' or 'none'"):
        ck.config.read_environment({"CKPTKEEPER_COMPRESSION": "gzip"})
