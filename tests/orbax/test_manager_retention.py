"""Orbax's options keep and delete through the stand-in what they do through Orbax."""

import dataclasses
import datetime
import shutil

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_manager import CheckpointManagerOptions as Options
from support import files_below, save_steps, step_folders

import ckptkeeper as ck
from ckptkeeper.orbax import CheckpointManager

OPTIONS = {field.name for field in dataclasses.fields(Options)}
LOSSES = [5, 1, 4, 2, 6, 3, 7]
policies = getattr(ocp.checkpoint_managers, "preservation_policy", None)


def loss(metrics):
    return metrics["eval"]["loss"]


def train(kind, run, steps, metrics=lambda step: {"eval": {"loss": LOSSES[step % 7]}}, **options):
    with kind(run, options=Options(**options)) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.JsonSave({"step": step}), metrics=metrics(step))
        return manager.all_steps(), manager.best_step()


def option_sets():
    yield {"max_to_keep": 2, "keep_period": 3}
    yield {"keep_period": 3}
    yield {"max_to_keep": 2, "save_interval_steps": 4, "save_on_steps": [3]}
    yield {"max_to_keep": 3, "should_save_fn": lambda step, latest: latest is None or step - latest > 1}
    yield {"max_to_keep": 2, "best_fn": loss, "best_mode": "min"}
    yield {"max_to_keep": 1, "keep_time_interval": datetime.timedelta(hours=1)}
    if "should_keep_fn" in OPTIONS:
        yield {"max_to_keep": 1, "should_keep_fn": lambda step: step in (1, 4)}
    if policies:
        rules = [policies.LatestN(1), policies.BestN(get_metric_fn=loss, n=1), policies.CustomSteps([1])]
        yield {"preservation_policy": policies.AnyPreservationPolicy(rules), "best_fn": loss}
        yield {"preservation_policy": policies.EveryNSteps(2, max_to_keep=2)}


@pytest.mark.parametrize("options", list(option_sets()), ids="-".join)
def test_a_run_that_switches_midway_keeps_what_orbax_would_and_until_it_ends_the_newest(run, tmp_path, options):
    expected, best = train(ocp.CheckpointManager, tmp_path / "stock", range(7), **options)
    newest = [6] if "best_fn" in options else []
    train(ocp.CheckpointManager, run, range(3), **options)
    train(CheckpointManager, run, range(3, 5), **options)
    assert train(CheckpointManager, run, range(5, 7), **options) == (sorted({*expected, *newest}), best)
    assert step_folders(run) == (expected if options.get("max_to_keep") else sorted({*expected, *newest}))
    assert train(ocp.CheckpointManager, run, [], **options)[1] == best


@pytest.mark.parametrize(("keeps", "expected"), [(True, [0, 1, 2, 3, 4, 6]), (False, [1, 3, 6])])
def test_steps_without_metrics_stay_if_the_option_says_so(run, keeps, expected):
    def metrics(step):
        return {"eval": {"loss": LOSSES[step]}} if step % 2 else None

    options = {"max_to_keep": 2, "best_fn": loss, "best_mode": "min", "keep_checkpoints_without_metrics": keeps}
    assert train(CheckpointManager, run, range(7), metrics, **options) == (expected, 1)
    assert step_folders(run) == (expected if keeps else [1, 3])


def test_nan_is_never_the_best_and_a_new_best_fn_ranks_the_old_steps(run):
    scores = [0.5, 0.3, float("nan"), 0.9]
    assert train(CheckpointManager, run, range(3), scores.__getitem__, max_to_keep=2, best_fn=float) == ([0, 1, 2], 0)
    assert train(CheckpointManager, run, [3], scores.__getitem__, max_to_keep=1, best_fn=lambda x: -x) == ([1, 3], 1)


def test_no_limit_replaces_a_stricter_stored_policy(run):
    save_steps(run, [1], keep=ck.Keep(last=1))
    train(CheckpointManager, run, [2, 3])
    assert step_folders(run) == [1, 2, 3]


def test_steps_that_orbax_would_not_rotate_are_not_adopted(run):
    train(ocp.CheckpointManager, run, [1, 2])
    shutil.copytree(run / "1", run / "best_1")
    before = files_below(run / "best_1")
    with CheckpointManager(run, keep=ck.Keep(last=1)) as manager:
        for step in (3, 4):
            manager.save(step, args=ocp.args.JsonSave({}))
    assert step_folders(run) == [1, 2, 4]
    train(CheckpointManager, run, [5], max_to_keep=1)
    assert step_folders(run) == [5]
    assert files_below(run / "best_1") == before


def test_orbax_leftovers_are_cleaned_at_the_first_save(run):
    names = ["ckpt_0007.orbax-checkpoint-tmp-3", "ckpt_0008.orbax-checkpoint-tmp", "other_7.orbax-checkpoint-tmp"]
    for name in names:
        (run / name / "default").mkdir(parents=True)
    train(CheckpointManager, run, [7], step_prefix="ckpt", step_format_fixed_length=4)
    assert sorted(path.name for path in run.glob("*_*")) == ["ckpt_0007", names[2]]


def test_a_second_series_in_one_folder_is_refused_before_it_can_prune_the_first(run):
    train(CheckpointManager, run, [1, 2], step_prefix="all")
    with pytest.raises(ValueError, match=r"'all_2'.*step_prefix"):
        train(CheckpointManager, run, [3], step_prefix="last", max_to_keep=1)
    assert train(CheckpointManager, run, [3], step_prefix="all")[0] == [1, 2, 3]


def test_delete_takes_any_step_but_one_that_a_person_pinned(run):
    train(ocp.CheckpointManager, run, [1])
    options = Options(max_to_keep=5, keep_time_interval=datetime.timedelta(hours=1))
    with CheckpointManager(run, options=options) as manager:
        for step in (2, 3):
            manager.save(step, args=ocp.args.JsonSave({}))
        manager.keeper.pin(2)
        manager.delete(1)
        manager.delete(3)
        with pytest.raises(ck.CheckpointError, match="pin"):
            manager.delete(2)
        assert manager.all_steps() == step_folders(run) == [2]
        assert manager.save(3, args=ocp.args.JsonSave({}))


def test_a_rule_releases_its_own_pins_but_not_one_set_on_top(run):
    hourly = {"max_to_keep": 1, "keep_time_interval": datetime.timedelta(0)}
    train(CheckpointManager, run, [1, 2, 3], **hourly)
    with ck.Keeper(run) as keeper:
        keeper.pin(2)
    train(CheckpointManager, run, [4], max_to_keep=1)
    assert step_folders(run) == [2, 4]


class Backwards:
    def build_name(self, step):
        return f"{step}-step"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_to_keep", 0),
        ("todelete_subdir", "../trash"),
        ("temporary_path_class", ocp.path.atomicity.CommitFileTemporaryPath),
        ("step_name_format", Backwards()),
        ("file_options", ocp.options.FileOptions(path_permission_mode=0o700)),
        ("multiprocessing_options", ocp.options.MultiprocessingOptions(primary_host=None)),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(run, name, value):
    with pytest.raises(ValueError, match=f"cannot honour.*{name}"):
        CheckpointManager(run, options=Options(**{name: value}))
    assert not run.exists()
