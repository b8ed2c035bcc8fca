"""The commands that change a run: prune, pin, unpin and adopt."""

import errno
import os
import shutil
import threading

import numpy as np
import orbax.checkpoint as ocp
import pytest
from cli_runs import add_leftover, items_at, own_run, stock_run
from support import assert_same, files_below, step_folders
from terminal import COMMAND, Terminal, cli, snapshot

import ckptkeeper as ck
from ckptkeeper.storage.local import LocalStore

ALL = [100, 200, 300, 400, 500]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    return own_run(folder / "own", keep=ck.Keep(last=5)), stock_run(folder / "stock")


@pytest.fixture
def run(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "run")


@pytest.fixture
def stock(originals, tmp_path):
    return shutil.copytree(originals[1], tmp_path / "stock")


def policy(run):
    return cli("inspect", run, "--json").json["policy"]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", ALL),
        ("--keep-last 2", [400, 500]),
        ("--keep-every 200", [200, 400, 500]),
        ("--keep-best loss --keep-best loss:max", [100, 200, 500]),
        ("--keep-within 1d", ALL),
        ("--keep-max-bytes 1B", [500]),
    ],
)
def test_flags_apply_once_and_do_what_the_dry_run_said(run, flags, kept):
    plan = cli("prune", run, *flags.split(), "--dry-run", "--yes", "--json").json
    assert [step["step"] for step in plan["runs"][0]["steps"] if step["action"] == "keep"] == kept
    assert step_folders(run) == ALL
    size = sum(len(data) for path, data in files_below(run).items() if path[0].isdigit() and int(path[:3]) not in kept)
    done = cli("prune", run, *flags.split(), "--yes", "--json").json
    assert step_folders(run) == kept
    assert done["freed_bytes"] == plan["planned_bytes"] == pytest.approx(size, rel=0.25)
    assert (policy(run), list(run.glob("*tmp*"))) == ({"last": 5}, [])


def test_the_plan_gives_reasons_bytes_and_what_the_stored_policy_would_have_kept(run):
    words = cli("prune", run, "--keep-last", 1, "--keep-best", "loss", "-n").words
    assert "0.9 drop no rule keeps it" in words
    assert "0.2 keep best loss" in words
    assert "The stored policy (last 5) would keep 3 of those that go." in words
    assert "Plan: delete 3 steps. Frees " in words


def test_stored_rules_bind_the_next_trainer(run):
    cli("prune", run, "--keep-last", 2, "--store", "--yes")
    with ck.Keeper(run) as keeper:
        keeper.save(600, items_at(600))
    assert step_folders(run) == [500, 600]


def test_a_flag_overrides_one_rule_of_the_config_and_the_environment_has_no_say(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTKEEPER_KEEP_LAST", "1")
    assert "Nothing to prune" in cli("prune", run, "--yes").out
    (file := tmp_path / "keeper.toml").write_text(f'directory = "{run}"\n[keep]\nlast = 4\nbest = "loss"')
    cli("prune", "--config", file, "--keep-last", 2, "--yes")
    assert step_folders(run) == [200, 400, 500]


def test_thinning_leaves_the_archived_items_loadable(run):
    flags = ["--keep-last", 1, "--keep-every", 300, "--keep-archive-items", "params"]
    assert "thin every 300; drops opt" in cli("prune", run, *flags, "--yes").words
    assert not (run / "300" / "opt").exists()
    assert_same(ck.load(run / "300" / "params"), {"w": np.full(1000, 300, np.float32)})
    assert "2 intact" in cli("verify", run).out


def test_off_a_terminal_it_needs_yes(run):
    before = snapshot(run)
    assert "Add --yes" in cli("prune", run, "--keep-last", 1, "--store", status=1).err
    assert cli("prune", run, "--keep-last", 1, "--json", status=1).json["applied"] is False
    assert snapshot(run) == before


@pytest.mark.parametrize("answer", ["\n", "no\n", "\x04"])
def test_on_a_terminal_anything_but_yes_writes_nothing(run, answer):
    before, terminal = snapshot(run), Terminal(*COMMAND, "prune", run, "--keep-last", 1)
    terminal.expect("[y/N]")
    terminal.type(answer)
    assert "Nothing was deleted" in terminal.finish(status=1)
    assert snapshot(run) == before


def test_a_yes_deletes_only_what_was_shown_and_is_still_unwanted(run):
    terminal = Terminal(*COMMAND, "prune", run, "--keep-last", 1)
    terminal.expect("[y/N]")
    with ck.Keeper(run, keep=ck.Keep(last=9)) as keeper:
        keeper.save(600, items_at(600))
        keeper.pin(200)
    terminal.type("y\n")
    assert "Left 1 step alone" in terminal.finish()
    assert step_folders(run) == [200, 500, 600]


def test_leftovers_go_and_steps_set_aside_only_on_request_and_never_if_pinned(run):
    with ck.Keeper(run) as keeper:
        keeper.pin(400)
        keeper.rewind(300)
    leftover = add_leftover(run, 600)
    assert "--aside deletes them" in cli("prune", run, "--yes").words
    assert not leftover.exists()
    assert len(cli("inspect", run, "--json").json["aside"]) == 2
    cli("prune", run, "--aside", "--yes")
    assert [aside["step"] for aside in cli("inspect", run, "--json").json["aside"]] == [400]


def test_many_runs_are_pruned_each_by_its_own_policy_or_all_by_the_flags(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "deep" / "other")
    add_leftover(other, 600)
    assert "Plan: clear 1 leftover." in cli("prune", tmp_path, "--yes").out
    assert "Plan: delete 2 steps." in cli("prune", run, other, run, "--keep-last", 4, "--yes").out
    cli("prune", tmp_path, "--keep-last", 1, "--yes", "--recursive")
    assert step_folders(run) == step_folders(other) == [500]


def test_a_save_in_flight_is_untouched_and_a_pin_binds_the_live_trainer(run, monkeypatch):
    reached, release, sync = threading.Event(), threading.Event(), LocalStore.sync

    def held(store, keys):
        if any("600.orbax" in key for key in keys) and threading.current_thread() is not threading.main_thread():
            reached.set()
            release.wait(120)
        sync(store, keys)

    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        monkeypatch.setattr(LocalStore, "sync", held)
        keeper.save(600, items_at(600))
        try:
            assert reached.wait(120)
            cli("pin", run / "500")
            assert "a save in flight" in cli("prune", run, "--yes").words
            assert step_folders(run) == [500]
        finally:
            release.set()
    assert step_folders(run) == [500, 600]
    assert "2 intact" in cli("verify", run).out


@pytest.mark.parametrize("writing", ["", "--keep-every 300 --keep-archive-items params --store"])
def test_it_works_where_no_file_can_be_made_until_it_has_freed_space(run, monkeypatch, writing):
    def full(path, flags, *arguments, _open=os.open, **keywords):
        if flags & os.O_CREAT and (not writing or list(run.glob("100*"))):
            raise OSError(errno.EDQUOT, "Disk quota exceeded", path)
        return _open(path, flags, *arguments, **keywords)

    add_leftover(run, 600)
    monkeypatch.setattr(os, "open", full)
    assert "Freed" in cli("prune", run, "--keep-last", 1, *writing.split(), "--yes").out
    assert (step_folders(run), list(run.glob("*tmp*"))) == ([300, 500] if writing else [500], [])
    assert not (run / "300" / "opt").exists()


@pytest.mark.parametrize("call", ["rename", "rmdir"])
def test_a_step_that_will_not_go_is_reported_and_a_later_prune_finishes(run, monkeypatch, call):
    def busy(path, *arguments, _real=getattr(os, call), **keywords):  # noqa: B008
        if str(path).startswith(f"{run}/200"):
            raise OSError(errno.EBUSY, "Device or resource busy", path)
        return _real(path, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, busy)
        out, err = cli("prune", run, "--keep-last", 1, "--yes", status=3)
    assert ("busy" in err, "Freed" in out, [path.name[:3] for path in run.glob("[1-4]*")]) == (True, False, ["200"])
    cli("prune", run, "--keep-last", 1, "--yes")
    assert list(run.glob("[1-4]*")) == []


def test_no_link_is_followed_out_of_the_run(run, tmp_path):
    outside = shutil.copytree(run, tmp_path / "outside")
    before = snapshot(outside)
    shutil.rmtree(run / "100")
    (run / "100").symlink_to(outside / "100")
    (run / "200" / "params" / "link").symlink_to(outside / "200")
    (run / f"600.orbax-checkpoint-tmp-{'7' * 24}").symlink_to(outside / "300")
    (run / ".ckptkeeper" / "aside").mkdir()
    (run / ".ckptkeeper" / "aside" / "400-rewind-own-0a").symlink_to(outside / "400")
    assert "links are never adopted" in cli("adopt", run).words
    assert "symbolic link" in cli("pin", run, 100, status=3).err
    cli("prune", run, "--keep-last", 1, "--aside", "--yes")
    assert (step_folders(run), snapshot(outside)) == ([100, 500], before)


def test_a_pin_keeps_a_step_until_it_is_lifted(run):
    assert cli("pin", run, 100, "latest", "--note", "paper", "--json").json["steps"][0]["pinned"]
    cli("prune", run, "--keep-last", 1, "--store", "--yes")
    assert [(x["step"], x["note"]) for x in cli("inspect", run, "--json").json["steps"]] == [
        (100, "paper"),
        (500, "paper"),
    ]
    assert "The next save or prune will drop it." in cli("unpin", run / "100").words
    assert "was not pinned" in cli("unpin", run, 100).words
    assert step_folders(run) == [100, 500]
    cli("prune", run, "--yes")
    assert step_folders(run) == [500]


def test_prune_leaves_a_stock_run_alone_and_explains_adopt(stock):
    before = snapshot(stock)
    words = cli("prune", stock, "--keep-last", 1, "--store", "--yes", status=1).words
    assert "To let this policy free" in words
    assert f"ckptkeeper adopt {stock}" in words
    assert snapshot(stock) == before


def test_adopt_deletes_nothing_and_the_run_stays_orbaxs_to_read(stock):
    cli("pin", stock, 100)
    assert cli("adopt", stock, 100, "--json").json["adopted"] == [100]
    assert "drops or thins 1 step" in cli("adopt", stock, "--keep-last", 1).words
    assert (step_folders(stock), policy(stock)) == ([100, 200, 300], {"last": 1})
    cli("prune", stock, "--yes")
    with ocp.CheckpointManager(stock) as manager:
        assert sorted(manager.all_steps()) == [100, 300]
        assert manager.restore(300, args=ocp.args.StandardRestore({"w": np.zeros(1000, np.float32)}))["w"][0] == 300


def test_orbaxs_own_leftovers_go_once_adopted_and_silent(stock):
    dead, live = stock / "400.orbax-checkpoint-tmp-1", stock / "500.orbax-checkpoint-tmp"
    for folder in (dead, live):
        folder.mkdir()
        (folder / "data").write_text("x")
    os.utime(dead / "data", (0, 0))
    cli("prune", stock, "--yes")
    assert dead.exists()
    cli("adopt", stock)
    assert "Orbax may still be writing it" in cli("prune", stock, "--yes").words
    assert (dead.exists(), live.exists()) == (False, True)
