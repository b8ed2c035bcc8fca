"""`install` and `ckptkeeper run`, with the calls that Brax and Flax's guide make."""

import logging
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.training import orbax_utils
from orbax.checkpoint import CheckpointManager as ImportedEarlier
from support import assert_same, finish, flip_bit, save_steps, start_python, state_at, step_folders

import ckptkeeper as ck
import ckptkeeper.orbax
from ckptkeeper.cli import main
from ckptkeeper.orbax.one_shot import warn_of_stock
from ckptkeeper.run.layout import RECORD

UNSUPPORTED = ocp.CheckpointManagerOptions(file_options=ocp.options.FileOptions(path_permission_mode=0o700))


@pytest.fixture
def installed():
    warn_of_stock.cache_clear()
    with ckptkeeper.orbax.install() as installation:
        yield installation


def is_ours(folder):
    return (folder / RECORD).exists()


def save(manager, step):
    with manager:
        manager.save(step, args=ocp.args.StandardSave(state_at(step)))


class Logging(ImportedEarlier):
    def __init__(self, name, directory):
        super().__init__(directory)
        self.name, self._saved = name, []

    def save(self, step, **keywords):
        self._saved.append(step)
        return super().save(step, **keywords)


def test_names_and_subclasses_from_before_are_taken_over_until_it_is_undone(run, caplog):
    caplog.set_level(logging.INFO, "ckptkeeper")
    with ckptkeeper.orbax.install(keep={"last": 1}):
        plain, derived = ImportedEarlier(run), Logging("a", run)
        assert isinstance(plain, ocp.CheckpointManager) and isinstance(derived, Logging)
        save(plain, 1)
        save(derived, 2)
    save(ocp.CheckpointManager(run), 3)
    assert step_folders(run) == [2, 3] and is_ours(run / "2") and not is_ours(run / "3")
    assert (derived.name, derived._saved) == ("a", [2])
    assert caplog.text.count(f"Took over Orbax's CheckpointManager for {run}") == 1


class Prying(ImportedEarlier):
    def count(self):
        return len(self._checkpoints)


def test_what_cannot_be_honoured_goes_to_stock_with_one_warning(run, installed, caplog):
    for step in (1, 2):
        save(ocp.CheckpointManager(run, options=UNSUPPORTED), step)
    assert not is_ours(run / "2") and caplog.text.count("path_permission_mode") == 1
    assert Prying(run.with_name("other")).count() == 0 and "_checkpoints" in caplog.text
    assert not installed.taken_over


def test_it_is_refused_where_stock_would_keep_other_steps(run, installed):
    with pytest.raises(ValueError, match="max_to_keep=0"):
        ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(max_to_keep=0))
    save_steps(run, [1])
    with pytest.raises(ValueError, match=r"path_permission_mode.*pins"):
        ocp.CheckpointManager(run, options=UNSUPPORTED)


def test_braxs_calls(tmp_path, installed):
    params = ({"mean": jnp.arange(3.0), "count": jnp.int32(2)}, {"kernel": jnp.ones((2, 3))})
    folder = tmp_path / "000000000640"
    folder.mkdir()
    for _ in range(2):
        ocp.PyTreeCheckpointer().save(folder, params, force=True, save_args=orbax_utils.save_args_from_target(params))
        (folder / "ppo_network_config.json").write_text("{}")

    def load():
        found = ocp.PyTreeCheckpointer().metadata(folder)
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), getattr(found, "item_metadata", found))
        return ocp.PyTreeCheckpointer().restore(folder, ocp.args.PyTreeRestore(restore_args=as_numpy), item=None)

    ours = load()
    installed.undo()
    assert is_ours(folder) and list(map(type, jax.tree.leaves(ours))) == [np.ndarray] * 3
    assert_same(ours, params)
    assert_same(load(), ours)


def test_a_checkpoint_may_be_added_to_the_folder_of_another(run, tmp_path):
    with ckptkeeper.orbax.install(), ocp.CheckpointManager(run) as manager:
        manager.save(1, args=ocp.args.StandardSave(state_at(1)))
        ocp.PyTreeCheckpointer().save(tmp_path / "bare", state_at(1))
    for outer in (run / "1", tmp_path / "bare"):
        ocp.PyTreeCheckpointer().save(outer / "stock", state_at(4))
        with ckptkeeper.orbax.install():
            checkpointer = ocp.PyTreeCheckpointer()
            for step in (2, 3):
                checkpointer.save(outer / "ema", state_at(step), force=True)
            assert [checkpointer.restore(outer / name)["step"] for name in ("ema", "stock")] == [3, 4]
        assert is_ours(outer / "ema") and ck.load(outer)["step"] == 1
    with pytest.raises(ValueError, match="inside"):
        checkpointer.save(run / "1/default", state_at(2), force=True)


def test_the_standard_checkpointer_goes_both_ways(tmp_path):
    make_key = jax.random.key if hasattr(ocp.v1, "save") else jax.random.PRNGKey  # the older refuses a typed target
    state = {"layers": {0: jnp.ones(3, jnp.bfloat16)}, "key": make_key(1), "step": 4}
    kinds = {"ours": ckptkeeper.orbax.StandardCheckpointer, "stock": ocp.StandardCheckpointer}
    for writer, reader in (("ours", "stock"), ("stock", "ours"), ("ours", "ours")):
        with kinds[writer]() as checkpointer:
            checkpointer.save(tmp_path / writer, state, force=True)
        assert_same(kinds[reader]().restore(tmp_path / writer, state), state)
    checkpointer = kinds["ours"](host_budget="64MiB")
    with pytest.raises(ValueError, match="already"):
        checkpointer.save(tmp_path / "ours", state)
    with pytest.raises(FileNotFoundError):
        checkpointer.restore(tmp_path / "missing")
    flip_bit(tmp_path / "ours" / "_METADATA", 99)
    with pytest.raises(ck.DamagedCheckpoint):
        checkpointer.restore(tmp_path / "ours", state)


def test_force_never_deletes_a_run_and_other_handlers_are_left_to_stock(run, installed, caplog):
    save_steps(run, [1])
    for path in (run, run / "1"):
        with pytest.raises(ck.StepExists):
            ocp.PyTreeCheckpointer().save(path, state_at(2), force=True)
    assert_same(ck.load(run), state_at(1))
    checkpointer = ocp.Checkpointer(ocp.JsonCheckpointHandler())
    checkpointer.save(run.with_name("json"), {"a": 1})
    assert checkpointer.restore(run.with_name("json")) == {"a": 1} and "left to stock Orbax" in caplog.text


def start(*argv, **options):
    return start_python("import sys, ckptkeeper.cli; sys.exit(ckptkeeper.cli.main())", "run", *argv, **options)


@pytest.mark.slow
def test_run_saves_on_sigterm_and_leaves_the_best_step_at_a_normal_end(run, tmp_path):
    (tmp_path / "train.py").write_text(
        """
import os, signal, sys
assert "jax" not in sys.modules
import orbax.checkpoint as ocp
options = ocp.CheckpointManagerOptions(10, max_to_keep=1, best_fn=lambda metrics: -abs(metrics["step"] - 10))
manager = ocp.CheckpointManager(sys.argv[1], options=options)
for step in range((manager.latest_step() or 0) + 1, 21):
    if step == 15:
        os.kill(os.getpid(), signal.SIGTERM)
    manager.save(step, args=ocp.args.JsonSave({}), metrics={"step": step})
"""
    )
    _, errors = finish(start(tmp_path / "train.py", run), -signal.SIGTERM)
    assert step_folders(run) == [10, 15] and "Took over" in errors
    finish(start("--host-budget", "1GiB", "-m", "train", run, cwd=tmp_path))
    assert step_folders(run) == [10]


def test_run_leaves_the_programs_arguments_and_errors_alone(tmp_path):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "a b.py").write_text("import sys, beside; print(__name__, sys.argv[1:]); raise ValueError('mine')")
    output, errors = finish(start("--grace", "1m", tmp_path / "a b.py", "-m", "--", "--grace", "--help"), 1)
    assert output == "__main__ ['-m', '--', '--grace', '--help']\n"
    assert "ValueError: mine" in errors and "took over nothing" in errors


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "Name the program"),
        (["python", "train.py"], "Leave out `python`"),
        (["-m", "no_such_trainer.main"], "no module"),
        (["--host-budget", "lots", "train.py"], "--host-budget"),
    ],
)
def test_run_refuses_a_wrong_command(argv, message, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    assert main(["run", *argv]) == 2
    assert message in capsys.readouterr().err
