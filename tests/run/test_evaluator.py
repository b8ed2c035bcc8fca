"""`ck.Run` beside a live trainer."""

import math
import threading

import numpy as np
import pytest
from cli_runs import items_at, stock_run
from support import finish, save_steps, start_python, state_at

import ckptkeeper as ck
from ckptkeeper.run import lease, watching
from ckptkeeper.run.facade import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.base import Space
from ckptkeeper.storage.local import LocalStore


def train(keeper, *steps, state=state_at):
    for step in steps:
        keeper.save(step, state(step))
    keeper.wait()
    return keeper.steps()


@pytest.mark.parametrize("location", ["local", "gs"], indirect=True)
def test_a_lagging_evaluator_sees_every_step_and_the_best_stays(location):
    with ck.Keeper(location, keep=ck.Keep(last=1, best=ck.Best("eval/loss"))) as keeper:
        train(keeper, 1)
        run, seen = Run(location), []
        for step in run.watch(timeout=0):
            run.record(step, {"eval": {"loss": np.float32(abs(step - 2))}})
            if step == 1:
                assert train(keeper, 2, 3, 4) == [1, 2, 3, 4]
                assert run.info(3).kept_because == ("awaited by a watcher",)
            seen.append(step)
        assert seen == [1, 2, 3, 4]
        assert train(keeper, 5) == [2, 5]


@pytest.mark.parametrize("other_scores", [0, 3])
def test_a_trainer_acts_on_the_new_score_of_an_old_step(run, other_scores, monkeypatch):
    monkeypatch.setattr("ckptkeeper.run.rescoring._LINES", 3)
    monkeypatch.setattr("ckptkeeper.run.pruning._NEWEST_CONFIRMED", 1)
    with ck.Keeper(run, keep=ck.Keep(last=2, best=ck.Best("loss"))) as keeper:
        for step, loss in {1: 0.1, 2: 0.2, 3: 0.3}.items():
            keeper.save(step, state_at(step), metrics={"loss": loss})
        keeper.wait()
        Run(run).record(1, {"loss": 0.9})
        for score in range(other_scores):
            Run(run).record(3, {"other": score})
        assert train(keeper, 4) == [2, 3, 4]


def test_a_metric_that_a_watcher_may_still_record_is_not_missed_aloud(run, caplog):
    with ck.Keeper(run, keep=ck.Keep(last=1, best=ck.Best("loss"))) as keeper:
        with lease.hold(open_store(run), lease.Position(0).kind):
            train(keeper, 1, 2)
        assert "No step has the metric" not in caplog.text
        train(keeper, 3)
        assert "No step has the metric" in caplog.text


def test_a_killed_watcher_spares_nothing_and_imported_no_jax(run):
    watcher = """
        import sys
        from ckptkeeper.run.facade import Run
        run = Run(sys.argv[1])
        for step in run.watch():
            run.record(step, {"score": 1}), run.pin(step), run.unpin(step)
            print(run.info(step).leaves["w"].shape, run.steps(), "jax" in sys.modules)
            input()
    """
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        train(keeper, 1)
        child = start_python(watcher, run)
        assert child.stdout.readline() == "(3, 4) [1] False\n"
        assert train(keeper, 2, 3) == [1, 2, 3]
        child.kill()
        finish(child, -9)
        assert train(keeper, 4) == [4]
    ck.Keeper(run).close()
    assert not list((run / ".ckptkeeper/locks").iterdir())


def test_awaited_steps_stay_whole_and_give_way_to_a_full_disk(run, monkeypatch):
    with ck.Keeper(run, keep=ck.Keep(last=1, every=2, archive_items="params")) as keeper:
        train(keeper, 1, state=items_at)
        steps = Run(run).watch()
        next(steps)
        assert train(keeper, 2, 3, 4, state=items_at) == [1, 2, 3, 4]
        monkeypatch.setattr(LocalStore, "space", lambda _: Space(0 if (run / "3").exists() else None))
        monkeypatch.setattr("ckptkeeper.memory.projection.Projection.disk_bytes", 100)
        assert train(keeper, 5, state=items_at) == [1, 2, 4, 5]
        assert [list(ck.load(run, step=step)) for step in (2, 4)] == [["params"], list(ck.load(run))]
        assert next(steps) == 2


def test_awaited_steps_give_way_to_max_bytes(run):
    save_steps(run, [1])
    with ck.Keeper(run, keep=ck.Keep(last=1, max_bytes=2.5 * Run(run).info().size)) as keeper:
        steps = Run(run).watch()
        next(steps)
        assert train(keeper, 2, 3, 4) == [1, 3, 4]


def test_steps_that_are_saved_anew_after_a_rewind_are_seen(run):
    with ck.Keeper(run, keep=ck.Keep(last=1, multiples_of=10)) as keeper:
        train(keeper, 10, 20, 30)
        steps = Run(run).watch(after=10, timeout=0)
        assert [next(steps), next(steps)] == [20, 30]
        keeper.rewind(10)
        train(keeper, 15, 20, 25)
        assert list(steps) == [15, 20, 25]


def test_a_watcher_may_start_before_the_run_exists(run, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(watching.time, "sleep", lambda _: waiting.is_set() or (waiting.set(), save_steps(run, [1, 2])))
    assert list(Run(run).watch(timeout=0)) == Run(run).steps() == []
    with pytest.raises(ck.NoCheckpoint):
        Run(run).record(1, {"loss": 1})
    assert not run.exists()
    steps = Run(run).watch()
    assert [next(steps), next(steps)] == [1, 2]


def test_info_describes_our_steps_and_stock_orbaxs(run, tmp_path):
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(7, items_at(7), metrics={"loss": math.inf}, custom_metadata={"commit": "abc"})
    Run(run).pin(7)
    info = Run(run).info()
    assert (info.step, info.custom_metadata, info.kept_because) == (
        7,
        {"commit": "abc"},
        ("newest", "pinned", "last 1"),
    )
    assert info.leaves == {"params/w": ((1000,), "float32"), "opt/m": ((2000,), "float32")}
    assert math.isnan(info.metrics["loss"])
    stock = Run(stock_run(tmp_path / "stock"))
    assert (stock.info(200).metrics, list(stock.watch(after=100, timeout=0))) == ({"loss": 0.2}, [200, 300])
    with pytest.raises(ck.NoCheckpoint, match="Give its run"):
        Run(run / "7")
