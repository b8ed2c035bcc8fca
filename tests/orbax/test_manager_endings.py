"""What a run holds once it has ended, and where dropped steps go."""

import contextlib
import signal

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_manager import CheckpointManagerOptions as Options
from support import assert_same, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.orbax import CheckpointManager

RETURNS = {10: 1.0, 20: 9.0, 30: 3.0, 40: 2.0}


def train(run, returns=RETURNS, **options):
    options = Options(best_fn=lambda metrics: metrics["return"], max_to_keep=1, **options)
    manager = CheckpointManager(run, options=options)
    for step, value in returns.items():
        manager.save(step, args=ocp.args.StandardSave(state_at(step)), metrics={"return": value})
    manager.wait_until_finished()
    return manager


def test_after_a_normal_end_the_latest_step_is_the_best(run):
    with train(run):
        assert step_folders(run) == [20, 40]
    with CheckpointManager(run) as manager:
        assert_same(manager.restore(manager.latest_step()), state_at(20))


@pytest.mark.parametrize(
    ("error", "steps"),
    [(RuntimeError(), [20, 40]), (KeyboardInterrupt(), [20, 40]), (SystemExit(143), [20, 40]), (SystemExit(0), [20])],
)
def test_the_newest_step_stays_if_the_run_is_interrupted(run, error, steps):
    with pytest.raises(type(error)), contextlib.closing(train(run)):
        raise error
    assert step_folders(run) == steps


def test_the_newest_step_stays_after_a_preemption(run):
    with train(run) as manager:
        manager.reached_preemption(40)
        signal.raise_signal(signal.SIGTERM)
        assert manager.reached_preemption(41)
    assert step_folders(run) == [20, 40]


@pytest.mark.parametrize("why", ["pinned", "keep_period", "no finite score", "the best is incomplete"])
def test_the_newest_step_stays_if_it_is_wanted_or_needed(run, why):
    returns = dict.fromkeys(RETURNS, float("nan")) if why == "no finite score" else RETURNS
    with train(run, returns, keep_period=40 if why == "keep_period" else None) as manager:
        if why == "pinned":
            manager.keeper.pin(40)
        if why == "the best is incomplete":
            (run / "20" / "default" / "_METADATA").unlink()
    assert 40 in step_folders(run)


@pytest.mark.skipif(not hasattr(ocp.checkpoint_managers, "preservation_policy"), reason="older Orbax has no policies")
@pytest.mark.parametrize(("interval", "steps"), [(20, [20]), (1000, [30])])
def test_a_policy_without_the_latest_steps_leaves_what_orbax_would_but_never_nothing(run, interval, steps):
    policy = ocp.checkpoint_managers.preservation_policy.EveryNSteps(interval)
    with CheckpointManager(run, options=Options(preservation_policy=policy)) as manager:
        for step in (10, 20, 30):
            manager.save(step, args=ocp.args.JsonSave({}))
    assert step_folders(run) == steps


def test_a_manager_that_saved_nothing_drops_nothing(run):
    train(run)
    with train(run, {}) as manager:
        manager.keeper.steps()
    assert step_folders(run) == [20, 40]


def test_todelete_subdir_gets_the_steps_that_would_be_deleted(run):
    for steps in ((10, 20, 30), (10,)):
        with CheckpointManager(run, options=Options(max_to_keep=2, todelete_subdir="old/steps")) as manager:
            for step in steps:
                manager.save(step, args=ocp.args.StandardSave(state_at(step)))
            for step in manager.all_steps():
                manager.delete(step)
    assert step_folders(run) == []
    assert sorted(path.name.partition(".")[0] for path in (run / "old/steps").iterdir()) == ["10", "10", "20", "30"]
    assert_same(ck.load(run / "old/steps/20"), state_at(20))
