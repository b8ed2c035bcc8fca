"""Settings as people type them: in keywords, config files, flags and the environment."""

import re
import signal
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, state_at, step_folders
from terminal import cli

import ckptkeeper as ck
from ckptkeeper.config.files import read_config, read_environment
from ckptkeeper.config.settings import SETTINGS, Interval, Settings
from ckptkeeper.units import GiB, format_duration, format_size, parse_count, parse_duration, parse_size, printable

CLEAN = 'save_every = "15m"\nhost_budget = "2GiB"\n[keep]\nlast = 2\nbest = "accuracy:max:3"\n'
MEANING = Settings(ck.Keep(last=2, best=ck.Best("accuracy", 3, "max")), Interval(seconds=900), 2 * GiB)


@pytest.fixture
def config(tmp_path):
    def write(content):
        (file := tmp_path / "keeper.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return write


def test_sizes_mean_what_people_expect():
    sizes = {
        2 * GiB: ["2GiB", "2 gib", "2Gi", " 2\N{NO-BREAK SPACE}GiB ", "2048MiB", 2 * GiB, np.int64(2 * GiB)],
        2 * 10**9: ["2 gb", "2GB", "2 Gb", "2G", "2000 MB", "2e9", 2e9],
        1500: ["1.5kB", "1500", "1500b", "1500 B", "1500 bytes"],
    }
    for size, spellings in sizes.items():
        assert [parse_size(text, "size") for text in spellings] == [size] * len(spellings)


def test_durations_mean_what_people_expect():
    durations = {
        900: ["15m", "15 min", "15 minutes", "900", "900s", 900, timedelta(minutes=15)],
        5400: ["1h30m", "1h 30m", "1H30M", "1.5h", "1:30:00"],
        172800: ["2d", "48h", "2-00:00:00"],
        0.5: ["0.5", "0.5s", "500ms"],
    }
    for seconds, spellings in durations.items():
        assert [parse_duration(text, "time") for text in spellings] == [seconds] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "values"),
    [
        (parse_size, ["", "lots", "1,5GB", "2 2GB", "-1GB", "inf", "nan", "50%", -1, True, 10**400, [1]]),
        (parse_duration, ["", "soon", "1:30", "1h30", "-5m", "inf", "5k", -1, True, 10**400]),
        (parse_count, ["", "1,000", "5.000", "1.5", "inf", "nan", 0, -1, 2.5, True]),
    ],
)
def test_what_is_unclear_is_refused_by_name(parse, values):
    for value in values:
        with pytest.raises(ValueError, match=r"^the_setting="):
            parse(value, "the_setting")


def test_a_count_keeps_all_its_digits():
    assert [parse_count(text, "n") for text in (str(2**62 + 1), "5_000", "1e4")] == [2**62 + 1, 5000, 10000]


@given(st.integers(0, 2**50), st.floats(0.001, 1e9))
def test_what_is_shown_can_be_typed_back(size, seconds):
    assert parse_size(format_size(size), "size") == pytest.approx(size, rel=0.05)
    assert parse_duration(format_duration(seconds), "time") == pytest.approx(seconds, rel=0.051)


@given(st.text())
def test_printable_text_holds_no_control_character(text):
    assert printable(text).isprintable()


def test_any_value_is_accepted_or_gets_a_value_error():
    text = st.text() | st.text("0123456789.,:-e GiBmh", max_size=8)
    keys = st.sampled_from(["last", "every", "best", "within", "max_bytes", "archive_items", "metric", "n", "mode"])
    values = st.recursive(
        text | st.integers() | st.floats() | st.booleans(),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
        max_leaves=4,
    )

    @given(values)
    def check(value):
        for name in SETTINGS:
            try:
                assert isinstance(Settings.parse({name: value}), Settings)
            except ValueError as error:
                assert str(error).endswith((".", "?"))

    check()


def test_save_every_counts_steps_unless_it_has_a_unit():
    intervals = [Settings.parse({"save_every": value}).save_every for value in (1000, "1000", "1e3", np.int32(1000))]
    assert intervals == [Interval(steps=1000)] * 4
    assert Settings.parse({"save_every": "1000s"}).save_every == Interval(seconds=1000)


def test_signals_go_by_name_or_number():
    for value in ("TERM, usr1", ["SIGTERM", int(signal.SIGUSR1)], [signal.SIGTERM, signal.SIGUSR1]):
        assert Settings.parse({"signals": value}).signals == (signal.SIGTERM, signal.SIGUSR1)
    assert Settings.parse({"signals": "none"}).signals == Settings.parse({"signals": []}).signals == ()
    with pytest.raises(ValueError, match="'SIGKILL' is not a signal that can be caught"):
        Settings.parse({"signals": "KILL"})


def test_keywords_files_flags_and_variables_agree(config, run):
    keywords = {"save_every": "15m", "host_budget": "2GiB", "keep": MEANING.keep}
    variables = {"SAVE_EVERY": "15m", "HOST_BUDGET": "2GiB", "KEEP_LAST": "2", "KEEP_BEST": "accuracy:max:3"}
    environment = {f"CKPTKEEPER_{name}": value for name, value in variables.items()} | {"CKPTKEEPER_GRACE": ""}
    for values in (keywords, read_config(config(CLEAN)), read_environment(environment)):
        assert Settings.parse(values) == MEANING
    ck.Keeper(run).close()
    planned = cli("prune", run, "--keep-last", "2", "--keep-best", "accuracy:max:3", "--json").json["runs"][0]
    assert ck.Keep.from_json(planned["policy"]) == MEANING.keep


@pytest.mark.parametrize(
    "content",
    [
        "\N{BYTE ORDER MARK}" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("host_budget", "Host-Budget").replace("keep", "KEEP").replace("max", "MAX"),
        CLEAN.replace("2\n", '" 2 "\n').replace("2GiB", " 2 gib "),
        CLEAN.replace('"accuracy:max:3"', '{metric = "accuracy", mode = "max", n = 3}'),
        CLEAN.replace("[keep]\n", "keep.").replace("best", "keep.best"),
    ],
    ids=["bom", "crlf", "cr", "capitals", "padding", "inline table", "dotted keys"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(config, content):
    assert Settings.parse(read_config(config(content))) == MEANING


WRONG_FILES = {
    "Did you mean 'host_budget'?": 'host_bugdet = "2GiB"',
    "Did you mean 'every'?": "[keep]\nevry = 5",
    "Did you mean 'metric'?": '[keep.best]\nmetrik = "loss"',
    "put `last` under [keep]": "keep_last = 2",
    "move it above the first [table]": "[keep]\nlast = 2\nsave_every = 5",
    "must be a policy": "keep = 2",
    "Keep() needs a rule": "[keep]",
    "(at line 2, column 16): 'host_budget = 2GiB'. TOML wants": "\nhost_budget = 2GiB",
    "left double quotation mark": "grace = \N{LEFT DOUBLE QUOTATION MARK}2m\N{RIGHT DOUBLE QUOTATION MARK}",
    "no-break space": 'grace =\N{NO-BREAK SPACE}"2m"',
    "Remove the Markdown code fences": f"```toml\n{CLEAN}```",
    "given twice": "save_every = 1\nsave-every = 2",
    "Save it as UTF-8": CLEAN.encode("utf-16"),
    "must be a path in quotes": "directory = 7",
    "needs a unit, as in '500GB'": "[keep]\nmax_bytes = 500",
    "needs a unit, as in '6h'": "[keep]\nwithin = 6",
    "needs a mode: 'eval/success:max'": '[keep]\nbest = "eval/success"',
    "larger than the limit of 64.0 KiB": "#" * 70000,
    "its values are nested too deeply": "keep = " + "[" * 30000,
    "nested too deeply": "a." * 30000 + "a = 1",
}


@pytest.mark.parametrize("cause", WRONG_FILES)
def test_a_wrong_file_is_named_with_the_cause(config, cause):
    with pytest.raises(ValueError, match=rf"keeper\.toml: .*{re.escape(cause)}"):
        read_config(config(WRONG_FILES[cause]))


def test_a_wrong_variable_is_named():
    with pytest.raises(ValueError, match="Did you mean 'CKPTKEEPER_KEEP_LAST'"):
        read_environment({"CKPTKEEPER_KEEPLAST": "2"})
    with pytest.raises(ValueError, match="environment variables: grace='soon'"):
        read_environment({"CKPTKEEPER_GRACE": "soon"})


def test_from_config_applies_the_file_and_keywords_override_it(config, run):
    file = config(f'directory = "{run}"\nsave_every = 2\n[keep]\nlast = 2')
    with ck.Keeper.from_config(file, save_every=3) as keeper:
        for step in range(1, 11):
            keeper.maybe_save(step, state_at(step))
    assert step_folders(run) == [6, 9]


def test_from_config_needs_a_directory(config):
    with pytest.raises(ValueError, match="names no directory"):
        ck.Keeper.from_config(config(""))


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("pi0-full", "last 2, every 5000, archive params + assets"),
        ("pi0-lora", "last 2, best 3 by max eval/success, best 1 by min loss, at most 93.1 GiB"),
        ("slurm-preemptible", "last 3, within 60 min"),
    ],
)
def test_the_example_configs_serve_a_keeper_and_the_command_line(tmp_path, monkeypatch, name, policy):
    monkeypatch.chdir(tmp_path)
    file = ROOT / "configs" / f"{name}.toml"
    with ck.Keeper.from_config(file) as keeper:
        keeper.save(1, ck.Items(params=state_at(1)), metrics={"loss": 1, "eval/success": 0})
    assert f"Policy (stored): {policy} " in cli("prune", "--config", file).words
    assert "A save fits." in cli("preflight", "--config", file).out


@pytest.mark.parametrize("metric", ["eval/success", "loss"])
def test_an_empty_mode_is_not_taken_for_min(tmp_path, metric):
    (file := tmp_path / "run.toml").write_text(f'[[keep.best]]\nmetric = "{metric}"\nmode = " "\n')
    with pytest.raises(ValueError, match="mode='' must be 'min' or 'max'"):
        ck.Keeper.from_config(file, directory=tmp_path / "run")
