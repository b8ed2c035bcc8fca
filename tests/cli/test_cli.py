"""What holds for every command."""

import os
import re
import shlex
import subprocess

import msgspec
import numpy as np
import pytest
from cli_runs import add_leftover, own_run, stock_run
from support import ROOT, run_python, save_steps
from terminal import COMMAND, Terminal, cli, refusal, snapshot, without_colour

import ckptkeeper as ck
from ckptkeeper.cli.arguments import parse_arguments
from ckptkeeper.format.checksums import encode_document

COMMANDS = [
    "export",
    "record",
    "copy",
    "rm",
    "rewind",
    "inspect",
    "prune",
    "pin",
    "unpin",
    "adopt",
    "verify",
    "preflight",
    "report",
]
READERS = [
    ["inspect"],
    ["inspect", "latest"],
    ["verify"],
    ["preflight"],
    ["prune", "--keep-last", "1", "--aside", "--dry-run"],
    ["adopt", "--keep-last", "1", "--dry-run"],
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    add_leftover(own_run(folder / "own"), 600)
    stock_run(folder / "stock")
    (folder / "empty").mkdir()
    (folder / "notes.txt").write_text("not a config")
    return folder


def assert_fits(text):
    """Only a path, which must stay whole, may pass column 80."""
    assert [line for line in text.splitlines() if len(line) > 80 and "/" not in line.split()[-1]] == []


@pytest.mark.parametrize("name", ["own", "stock"])
def test_reading_commands_write_nothing_fit_80_columns_and_speak_json(runs, name):
    before = snapshot(runs)
    for command, *flags in READERS:
        out = cli(command, runs / name, *flags).out
        assert_fits(out)
        assert out.isascii()
        assert "\x1b" not in out
        assert isinstance(cli(command, runs / name, *flags, "--json").json, dict)
    assert cli("report", runs / name, "-o", "-").out.startswith("<!doctype html>")
    assert snapshot(runs) == before


def test_every_example_in_the_help_and_the_manual_parses(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    pages = [cli().out, *(cli(command, "--help").out for command in COMMANDS)]
    for page in pages:
        assert_fits(page)
        assert "examples:" in page
    assert "exit status" in pages[0]
    examples = re.findall(
        r"^(?:  |\$ )ckptkeeper (.+?)(?:  .*)?$", "".join(pages[1:]) + (ROOT / "docs/cli.md").read_text(), re.M
    )
    assert {parse_arguments(shlex.split(example)).command for example in examples} == set(COMMANDS)


def test_the_version_is_shown():
    assert re.fullmatch(r"ckptkeeper \d+\.\d+.*\n", cli("--version").out)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_path_gets_one_line_and_changes_nothing(runs, command):
    before, rest = snapshot(runs), {"record": ["a=1"], "copy": ["copy"], "export": ["a.safetensors"]}.get(command, [])
    for name, cause in {"absent": "does not exist", "empty": "is empty", "notes.txt": "is a file"}.items():
        assert f"{runs / name} {cause}" in refusal(command, runs / name, *rest)
    assert "empty" in refusal(command, "", *rest)
    assert "ftp" in refusal(command, "ftp://127.0.0.1/run", *rest)
    assert snapshot(runs) == before


WRONG_FLAGS = {
    "prnue own": "did you mean prune?",
    "prune own --keep-lats 2 -y": "did you mean --keep-last?",
    "prune own --keep-last": "expected one argument",
    "prune own --keep-last 0 -y": "--keep-last '0' must be a whole number",
    "prune own --keep-max-bytes 500 -y": "--keep-max-bytes '500' needs a unit",
    "prune own --keep-within 1:30 -y": "could be hours or minutes",
    "prune own --keep-every 200 --keep-every 300 -y": "given twice",
    "prune own --keep-best los:min -y": "Its metrics: loss",
    "prune own --store -y": "--store needs rules",
    "prune own --config absent.toml -y": "absent.toml: No such file",
    "prune own --config notes.txt -y": "notes.txt: Expected '='",
    "prune own absent --keep-last 1 -y": "absent does not exist",
    "prune own/100 --keep-last 1 -y": "is a single step",
    "prune . --keep-last 1 -y": "add --recursive",
    "prune --keep-last 1 -y": "Give a path",
    "pin own 100 150": "has no step 150. Its steps are 100, 200, 300, 400, 500",
    "pin own newest": "Give a number, latest or best",
    "pin own": "Name the step",
    "adopt . --keep-last 1": "add --recursive",
    "adopt stock --keep-best los:min": "Its metrics: loss",
    "inspect own --metric los": "Its metrics: loss",
    "inspect own/100 200": "is a single step",
    "preflight": "--size 52GB",
    "preflight --size big": "--size='big' is not a size",
    "preflight own --host-budget some": "--host-budget 'some' is not a size",
    "report own -o absent/page.html": "Cannot write absent/page.html",
    "report own -o own/ckptkeeper.json": "inside the run",
}


@pytest.mark.parametrize("line", WRONG_FLAGS)
def test_a_wrong_flag_gets_one_line_and_changes_nothing(runs, line, monkeypatch):
    monkeypatch.chdir(runs)
    before = snapshot(runs)
    assert WRONG_FLAGS[line] in refusal(*line.split())
    assert snapshot(runs) == before


def test_no_command_imports_jax_and_a_listing_imports_nothing_heavy(runs):
    run_python(
        """
        import sys
        from ckptkeeper.cli import main

        def loaded():
            return {"jax", "flax", "orbax", "numpy", "tensorstore", "rich"} & set(sys.modules)

        runs = [sys.argv[1] + "/own", sys.argv[1] + "/stock"]
        for run in runs:
            assert main(["prune", "-n", "--keep-last", "1", run]) == main(["adopt", "-n", run]) == 0
        assert main(["inspect", runs[0]]) == main(["report", "-o", "-", runs[0]]) == 0
        assert main(["unpin", runs[0], "100"]) == main(["inspect", sys.argv[1]]) == 0
        assert not loaded(), loaded()
        for run in runs:
            assert main(["verify", run]) == main(["preflight", run]) == main(["inspect", run, "latest"]) == 0
            assert main(["inspect", run]) == main(["report", "-o", "-", run]) == 0
        assert loaded() <= {"numpy", "tensorstore"}, loaded()
        """,
        runs,
    )


def test_a_closed_pipe_ends_the_command_quietly(runs):
    reader, writer = os.pipe()
    os.close(reader)
    child = subprocess.run([*COMMAND, "inspect", runs / "own"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (child.stderr, child.returncode) == (b"", 141)


def test_a_runs_own_text_cannot_drive_the_terminal(tmp_path):
    run, nasty = tmp_path / "a\x1b[2Jb", "[red]\x1b]0;title\x07"
    with ck.Keeper(run) as keeper:
        keeper.save(1, {"w": np.zeros(2), nasty: "text"}, metrics={nasty: 1})
        keeper.pin(1, nasty)
    for arguments in (["inspect", run], ["inspect", run, 1], ["inspect", tmp_path], ["verify", run], ["prune", run]):
        out = cli(*arguments).out
        assert "\\x1b" in out
        assert all(line.isprintable() for line in out.split("\n"))
    assert "\x1b" not in refusal("pin", run, 2)


def test_a_terminal_gets_colour_and_folded_lists_and_a_pipe_gets_every_step(run):
    save_steps(run, range(1, 43))
    shown = Terminal(*COMMAND, "inspect", run).finish()
    assert "\x1b[1m" in shown
    assert "37 more steps like these" in shown
    assert_fits(without_colour(shown))
    plain = Terminal(*COMMAND, "inspect", run, "--all", env={"NO_COLOR": "1"}).finish()
    assert "\x1b" not in plain
    assert plain.count("no policy") == cli("inspect", run).out.count("no policy") == 42


def test_a_newer_format_is_refused(run):
    manifest = own_run(run) / "ckptkeeper.json"
    manifest.write_bytes(encode_document(msgspec.defstruct("Newer", ["format_version"])(99)))
    before = snapshot(run)
    assert "Upgrade ckptkeeper" in refusal("prune", run, "--keep-last", 1, "--yes", status=3)
    assert snapshot(run) == before


def test_every_command_works_on_a_bucket(bucket):
    own_run(bucket)
    assert [run["path"] for run in cli("inspect", bucket.rpartition("/")[0], "--json").json["runs"]] == [bucket]
    cli("pin", f"{bucket}/100")
    cli("prune", bucket, "--keep-last", 1, "--yes")
    assert [step["step"] for step in cli("inspect", bucket, "--json").json["steps"]] == [100, 500]
    assert "params/w" in cli("inspect", f"{bucket}/500").out
    assert "2 intact" in cli("verify", bucket).out
    assert "A restore fits" in cli("preflight", bucket).out
    assert "no step to adopt" in cli("adopt", bucket).out
    assert "Step 200: 0.2, pruned" in cli("report", bucket, "-o", "-").out
    assert "does not exist" in refusal("inspect", f"{bucket}/absent")
