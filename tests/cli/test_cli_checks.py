"""verify and preflight."""

import errno
import json
import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from cli_runs import own_run, stock_run
from support import flip_bit
from terminal import cli

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.run import opening
from ckptkeeper.units import GiB


def verdicts(*arguments, status):
    return {step["step"]: step["verdict"] for step in cli("verify", *arguments, "--json", status=status).json["steps"]}


def test_verify_names_every_damaged_leaf(run, small_chunks):
    with ck.Keeper(run) as keeper:
        for step in (1, 2):
            keeper.save(step, {name: {"w": np.arange(200.0)} for name in ("fine", "flipped", "short", "missing")})
    folder = run / "2" / "default"
    flip_bit(folder / "flipped.w" / "c.0")
    flip_bit(folder / "flipped.w" / "c.1")
    os.truncate(folder / "short.w" / "c.1", 10)
    (folder / "missing.w" / "c.2").unlink()
    words = cli("verify", run, status=1).words
    assert "'flipped/w': default/flipped.w/c.0 has a wrong checksum. 1 more chunk too." in words
    assert "'short/w': default/short.w/c.1 is shorter" in words
    assert "'missing/w': default/missing.w/c.2 is missing." in words
    assert ("fine" in words, "1 intact, 1 damaged" in words) == (False, True)
    assert "2/default" in cli("verify", folder, status=1).out.split()
    assert verdicts(run, 1, status=0) == verdicts(run / "1", status=0) == {1: "intact"}


def test_verify_finds_a_flipped_bit_in_any_file_of_a_step(run):
    own_run(run)
    files = [path for path in (run / "500").rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) > 8
    for file, position in zip(sorted(files), np.random.default_rng(0).integers(0, 300, len(files)), strict=True):
        flip_bit(file, int(position))
        assert verdicts(run, 500, status=1) == {500: "damaged"}, file
        flip_bit(file, int(position))


def test_verify_checks_the_steps_of_a_run_whose_manifest_is_damaged(run):
    (own_run(run) / "ckptkeeper.json").write_text("{")
    out, err = cli("verify", run, status=1)
    assert ("5 intact" in out, "ckptkeeper.json" in err) == (True, True)


def test_verify_says_that_stock_steps_have_no_checksums_and_still_finds_lost_files(run):
    stock_run(run)
    assert "its format has no checksums" in cli("verify", run).out
    shutil.rmtree(run / "200" / "default" / "ocdbt.process_0" / "d")
    assert verdicts(run, status=1) == {100: "unchecksummed", 200: "damaged", 300: "unchecksummed"}


def test_a_read_error_is_not_called_damage(run, monkeypatch):
    def denied(path, *arguments, _open=os.open, **keywords):
        if str(path).endswith("200/opt/m/c.0"):
            raise OSError(errno.EACCES, "Permission denied", path)
        return _open(path, *arguments, **keywords)

    own_run(run)
    monkeypatch.setattr(os, "open", denied)
    assert verdicts(run, 200, 300, status=3) == {200: "unchecked", 300: "intact"}


def test_a_step_that_is_pruned_while_it_is_read_is_not_called_damaged(run, monkeypatch):
    def open_then_prune(store, folder, _open=opening.open_step):
        checkpoint = _open(store, folder)
        cli("prune", run, "--keep-last", 3, "--yes")
        return checkpoint

    own_run(run)
    monkeypatch.setattr(opening, "open_step", open_then_prune)
    assert list(verdicts(run, status=0).values()) == ["pruned", "pruned", "intact", "intact", "intact"]


def test_preflight_projects_a_checkpoint_as_the_keeper_does(run):
    state = {"w": np.zeros(2**20, np.float32)}
    with ck.Keeper(run) as keeper:
        keeper.save(1, state).result()
        expected = keeper.preflight(state)
    save = cli("preflight", run, "--device", "cpu", "--json").json["save"]
    assert save["peak_bytes"] == pytest.approx(expected.peak_bytes + state["w"].nbytes, rel=0.01)
    assert save["disk_bytes"] == pytest.approx(expected.disk_bytes, rel=0.01)
    assert save["save_seconds"] > 0
    assert "the machine's memory" in cli("preflight", run).out


def test_preflight_refuses_with_figures_and_creates_nothing(run):
    words = cli("preflight", run, "--size", "1GiB", "--device", "cpu", "--memory-limit", "1GiB", status=1).words
    assert "memory_limit (tightest)" in words
    assert "1.0 GiB of that is the state itself" in words
    assert "of disk space" in cli("preflight", run, "--size", "100PB", "--device", "gpu", status=1).words
    assert not run.exists()


def test_preflight_gives_the_stall_and_warns_of_a_short_grace(run, monkeypatch):
    monkeypatch.setenv("CKPTKEEPER_HOST_BUDGET", "0")
    flags = ["--size", "256MiB", "--device", "cpu", "--write-speed", "1MiB/s", "--grace", "30s"]
    save = cli("preflight", run, *flags, "--json").json["save"]
    assert (save["stall_seconds"], save["peak_bytes"] < GiB / 3) == (pytest.approx(256), True)
    assert "may be cut off" in cli("preflight", run, *flags).words


def test_preflight_projects_a_stock_restore_as_the_library_does(tmp_path, monkeypatch, capsys):
    ocp.PyTreeCheckpointer().save(tmp_path / "stock", {"w": np.ones(2**20)})
    projections, project = [], Preflight.restore
    monkeypatch.setattr(Preflight, "restore", lambda *given: projections.append(project(*given)) or projections[-1])
    ck.load(tmp_path / "stock")
    peaks = [projection.peak_bytes for projection in projections]
    assert main(["preflight", str(tmp_path / "stock"), "--device", "cpu", "--json"]) == 0
    assert [json.loads(capsys.readouterr().out)["restore"]["peak_bytes"]] == peaks
