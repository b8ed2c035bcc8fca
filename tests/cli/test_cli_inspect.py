import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from cli_runs import add_leftover, items_at, own_run, stock_run
from support import flip_bit, sharding
from terminal import cli

import ckptkeeper as ck


def test_a_run_shows_why_each_step_is_kept(run):
    own_run(run, keep=ck.Keep(last=1, every=300, best=ck.Best("loss"), archive_items="params"))
    cli("pin", run, 500, "--note", "on the robot")
    shown = cli("inspect", run, "--json").json
    assert [(step["step"], step["state"], step["reasons"]) for step in shown["steps"]] == [
        (200, "thinned", ["best loss"]),
        (300, "thinned", ["every 300"]),
        (500, "ok", ["newest", "pinned", "last 1"]),
    ]
    assert (shown["resume_step"], shown["writer"], shown["steps"][0]["metrics"]) == (500, None, {"loss": 0.2})
    words = cli("inspect", run).words
    assert "Policy last 1, every 300, best 1 by min loss, archive params Writer none Resumes from step 500" in words
    assert "KiB 0.2 thinned best loss" in words
    assert 'pinned: "on the robot"' in words


def test_a_run_shows_its_writer_leftovers_and_steps_set_aside(run):
    with ck.Keeper(own_run(run)) as keeper:
        keeper.rewind(400)
        add_leftover(run, 600)
        assert cli("inspect", run, "--json").json["reclaimable_bytes"] == 0
        words = cli("inspect", run).words
        assert f"Writer process {os.getpid()} on" in words
        assert "Leftovers 600 (4.9 KiB, a save in flight) Set aside 500 (" in words
    assert cli("inspect", run, "--json").json["reclaimable_bytes"] == 5000
    assert f"To free 4.9 KiB: ckptkeeper prune {run}" in cli("inspect", run).words


def test_nan_and_a_damaged_record_show_and_the_resume_step_is_the_one_that_resume_takes(run):
    with ck.Keeper(run) as keeper:
        for step, value in {1: 1, 2: np.nan, 3: 3}.items():
            keeper.save(step, items_at(value), metrics={"loss": value})
    flip_bit(run / "3" / "ckptkeeper-step.json", 800)
    shown = cli("inspect", run, "--json").json
    assert [step["state"] for step in shown["steps"]] == ["ok", "nan", "damaged"]
    assert "ckptkeeper-step.json" in cli("inspect", run).out
    assert shown["resume_step"] == ck.Keeper(run).resume(items_at(0))[1] == 2


def test_metrics_that_do_not_fit_are_named_and_can_be_chosen(run):
    with ck.Keeper(run) as keeper:
        keeper.save(1, items_at(1), metrics={f"evaluation/a_long_name_{n}": n + 0.5 for n in range(5)})
    out = cli("inspect", run).out
    assert max(map(len, out.splitlines()[1:])) <= 80
    assert ("for --metric" in out, "4.5" in out.split()) == (True, False)
    assert "4.5" in cli("inspect", run, "--metric", "evaluation/a_long_name_4").out.split()


def test_a_step_shows_its_tree_without_reading_arrays(run):
    weights = jax.device_put(jnp.ones((8, 4), jnp.bfloat16), sharding((4, 2), "x", None))
    long = "a_name_that_is_far_too_long_for_its_column_and_stays_whole"
    with ck.Keeper(run) as keeper:
        keeper.save(7, {"llm": {"w": weights, long: np.zeros(3)}, "key": jax.random.key(0), "note": "hi", "no": None})
    for chunk in run.rglob("c.*"):
        chunk.unlink()
    shown = cli("inspect", run / "7")
    assert "Mesh x=4, y=2" in shown.words
    assert f"llm/ 88 B {long} float64 [3] 24 B host w bfloat16 [8,4] 64 B P(x,-)" in shown.words
    assert max(map(len, shown.out.splitlines()[1:])) <= 80
    assert "llm/ 2 leaves 88 B no none" in cli("inspect", run, "latest", "--depth", 1).words
    leaves = cli("inspect", run, 7, "--json").json["tree"]["default"]["leaves"]
    weights = next(leaf for leaf in leaves if leaf["path"] == ["llm", "w"])
    assert (weights["shape"], weights["bytes"], weights["sharding"]["axis_names"]) == ([8, 4], 64, ["x", "y"])


def test_an_item_a_bare_array_and_a_lone_stock_checkpoint_can_be_inspected(tmp_path):
    assert list(cli("inspect", own_run(tmp_path / "a") / "100" / "params", "--json").json["tree"]) == ["params"]
    ck.Keeper(tmp_path / "b").save(1, np.zeros(3)).result()
    assert "default float64 [3]" in cli("inspect", tmp_path / "b" / "1").words
    ocp.PyTreeCheckpointer().save(tmp_path / "weights", {"w": np.zeros(5, np.int8)})
    assert "w int8 [5] 5 B" in cli("inspect", tmp_path / "weights").words
    assert "no checksums" in cli("verify", tmp_path / "weights").words


def test_a_folder_shows_every_run_below_it_once(tmp_path):
    add_leftover(own_run(tmp_path / "sweep" / "seed_1"), 600)
    stock_run(tmp_path / "sweep" / "seed_1" / "eval")
    shutil.copytree(tmp_path / "sweep" / "seed_1" / "eval", tmp_path / "old")
    (tmp_path / "logs" / "2024").mkdir(parents=True)
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    shown = cli("inspect", tmp_path, "--json").json
    runs = {os.path.relpath(run["path"], tmp_path): run["step_count"] for run in shown["runs"]}
    assert runs == {"old": 3, "sweep/seed_1": 5, "sweep/seed_1/eval": 3}
    assert shown["reclaimable_bytes"] == 5000
    assert shown["total_bytes"] == sum(part["total_bytes"] for part in shown["runs"] + shown["others"]) > 5 * 12000
    assert f"no policy {tmp_path.owner()} sweep/seed_1" in cli("inspect", tmp_path).words


def test_one_unreadable_run_does_not_hide_the_others(tmp_path):
    own_run(tmp_path / "good")
    (own_run(tmp_path / "bad") / "ckptkeeper.json").write_text("{")
    out, err = cli("inspect", tmp_path, status=1)
    assert ("good" in out, "bad/ckptkeeper.json" in err) == (True, True)


def test_linked_arrays_count_once(run):
    frozen = np.arange(2**19, dtype=np.float32)
    with ck.Keeper(run, link_unchanged=True, compression="none") as keeper:
        for step in (1, 2, 3):
            keeper.save(step, {"frozen": frozen, "step": step})
    assert frozen.nbytes < cli("inspect", run, "--json").json["total_bytes"] < 1.1 * frozen.nbytes
    assert cli("prune", run, "--keep-last", 1, "--yes", "--json").json["freed_bytes"] < 0.1 * frozen.nbytes
