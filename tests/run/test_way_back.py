"""The steps that would be the way back from trouble stay: from before a divergence, or before a half-copied step."""

import os

import ml_dtypes
import numpy as np
import pytest
from cli_runs import stock_run
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, random_bits, save_steps, state_at, step_folders
from terminal import cli

import ckptkeeper as ck
from ckptkeeper.format import chunks
from ckptkeeper.format.contents import FINITE, INFINITE, NAN, Leaf
from ckptkeeper.run.divergence import steps_before_divergence
from ckptkeeper.run.step import Step

SIZES = {"weights": 1000, "nu": 1000, "statistic": 1, "mask": 5000, "buffer": 100}


@pytest.mark.parametrize(
    ("turns", "kept", "advised"),
    [
        ({"statistic": {2: np.nan}, "weights": {8: np.nan}}, [1, 7], 7),
        ({"buffer": {2: np.nan}, "weights": {8: np.nan}}, [1, 7], 7),
        ({"nu": {5: np.inf}}, [4], 4),
        ({"mask": {0: -np.inf}}, [], None),
        ({"mask": {0: -np.inf}, "weights": {8: np.nan}}, [7], 7),
        ({"mask": {0: np.nan, 8: 0}, "weights": {8: np.nan}}, [7], 7),
        ({"statistic": {2: np.nan}, "nu": {5: np.inf, 8: np.nan}, "weights": {8: np.nan}}, [4, 7], 7),
        ({"statistic": {0: np.inf, 3: 0, 5: np.nan, 6: 0}}, [], None),
    ],
    ids=str,
)
def test_the_steps_from_before_leaves_turned_stay_and_resume_names_one(run, caplog, monkeypatch, turns, kept, advised):
    def state(step):
        leaves = {name: np.zeros(size, np.float32) for name, size in SIZES.items()}
        for name, values in turns.items():
            leaves[name][-1] = [0, *(value for since, value in values.items() if since <= step)][-1]
        return leaves

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    save_steps(run, range(1, 11), state, keep=ck.Keep(last=1))
    assert step_folders(run) == [*kept, 10]
    with ck.Keeper(run) as keeper:
        keeper.resume(state(0))
    assert f"rewind({advised})" in caplog.text if advised else "rewind" not in caplog.text
    assert cli("inspect", run, "--json").json["warnings"] == caplog.messages


def test_records_that_only_count_nan_leaves_still_give_the_way_back():
    def found(*facts):
        steps = [Step(at, str(at), nan_leaves=count, nonfinite=named) for at, (count, named) in enumerate(facts)]
        return [step.step for step in steps_before_divergence(steps)]

    assert found((0, None), (1, None), (1, None), (9, None)) == [2, 0]
    assert found((0, None), (1, {"w": (NAN, 8)}), (1, {"w": (NAN, 8)})) == [0]
    assert found((0, None), (0, {"nu": (INFINITE, 8)})) == [0]
    assert found((None, None), (0, {}), (0, {"nu": (INFINITE, 8)})) == [1]
    mask = {"mask": (INFINITE, 8000)}
    assert found((None, None), (0, mask), (1, mask | {"w": (NAN, 8)})) == [1, 0]


@pytest.mark.parametrize("name", sorted(DTYPES))
@given(seed=st.integers(0, 10**6), special=st.sampled_from([0, np.inf, -np.inf, np.nan]), huge=st.booleans())
def test_the_scan_agrees_with_numpy(name, seed, special, huge):
    dtype = chunks.dtype_named(name)
    array = random_bits((1 + seed % 40,), dtype, seed).copy()
    assert Leaf((), "", "numpy", name, array.shape).nbytes == array.nbytes
    with np.errstate(all="ignore"):
        if "float" in name or "complex" in name:
            if huge:
                array[:] = ml_dtypes.finfo(dtype).max
            array[seed % array.size] = special
        wide = array.astype(np.complex128 if "complex" in name else np.float64)
    assert chunks.scan(array) == (NAN if np.isnan(wide).any() else INFINITE if np.isinf(wide).any() else FINITE)


@pytest.mark.parametrize("name", ["loss", "eval/loss", "valLoss", "loss/total", "top1_error", "error_rate", "val_mse"])
def test_the_mode_may_be_left_out_for_a_loss(name):
    assert ck.Best(name).mode == "min"


@pytest.mark.parametrize("name", ["psnr", "mAP", "score", "neg_loss", "loss_scale", "lossless", "terrain", "loss/acc"])
def test_any_other_name_needs_a_mode(name):
    with pytest.raises(ValueError, match="needs a mode"):
        ck.Best(name)
    assert ck.Keep.from_json({"best": [{"metric": name, "n": 1, "mode": "min"}]}).best[0].mode == "min"


def test_milestones_off_the_grid_are_the_first_steps_after_each_multiple(run):
    save_steps(run, range(1, 170, 12), keep=ck.Keep(every=50))
    assert step_folders(run) == [61, 109, 157, 169]


HARMS = {
    "a missing chunk": lambda step: os.unlink(step / "default/w/c.0.0"),
    "a short chunk": lambda step: os.truncate(step / "default/w/c.0.0", 5),
    "missing metadata": lambda step: os.unlink(step / "default/_METADATA"),
    "no table of contents": lambda step: os.unlink(step / "ckptkeeper-contents.json"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_nothing_is_deleted_in_favour_of_a_half_copied_step(run, harm):
    save_steps(run, [1, 2, 3])
    HARMS[harm](run / "3")
    shown = cli("inspect", run, "--json").json
    assert (shown["resume_step"], shown["steps"][-1]["state"]) == (2, "damaged")
    assert "/3/" in cli("prune", run, "--keep-last", 1, "--yes").out.replace("\n", "")
    assert step_folders(run) == [2, 3]


@pytest.mark.parametrize(
    ("keep", "harmed", "kept"),
    [
        (ck.Keep(last=2), 13, [12, 13, 14]),
        (ck.Keep(every=10), 11, [11, 12, 14]),
        (ck.Keep(best=ck.Best("loss")), 11, [11, 12, 14]),
    ],
    ids=str,
)
def test_a_trainer_does_not_count_on_a_half_copied_step_for_any_rule(run, caplog, keep, harmed, kept):
    with ck.Keeper(run) as keeper:
        for step in (11, 12, 13):
            keeper.save(step, state_at(step), metrics={"loss": step})
    HARMS["a short chunk"](run / str(harmed))
    save_steps(run, [14], keep=keep)
    assert step_folders(run) == kept and f"Step {harmed} is damaged" in caplog.text


def test_a_step_whose_files_are_links_is_complete(run, tmp_path):
    save_steps(run, [1, 2])
    chunk = run / "2/default/w/c.0.0"
    chunk.symlink_to(chunk.rename(tmp_path / "annexed"))
    cli("prune", run, "--keep-last", 1, "--yes")
    assert step_folders(run) == [2]


def test_nothing_is_deleted_in_favour_of_a_half_copied_orbax_step(run):
    stock_run(run)
    for file in run.glob("300/*/ocdbt.process_0/d/*"):
        os.truncate(file, 1)
    for file in run.glob("300/*/d/*"):
        file.unlink()
    assert cli("inspect", run, "--json").json["resume_step"] == 200
    cli("adopt", run)
    cli("prune", run, "--keep-last", 1, "--yes")
    assert step_folders(run) == [200, 300]
