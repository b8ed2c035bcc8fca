"""What a training script sees and hears: `on_save`, and the restore's progress bar."""

import json
import sys

from support import save_steps, state_at, step_folders
from terminal import Terminal, without_colour

import ckptkeeper as ck
from ckptkeeper.restoring.progress import progress_bar

# Holds the first chunk back until a line is typed.
SLOW_RESTORE = """
import sys
import ckptkeeper as ck
from ckptkeeper.format.reading import OwnCheckpoint

read_chunk, typed = OwnCheckpoint.read_chunk, []
def slowly(*arguments, **keywords):
    typed or typed.append(input())
    return read_chunk(*arguments, **keywords)
OwnCheckpoint.read_chunk = slowly
print("restored", ck.load(sys.argv[1])["w"].shape)
"""


def test_on_save_gets_each_report_once_the_step_is_there(run):
    logged = []
    save_steps(run, [1, 2], on_save=lambda report: logged.append((report.step, step_folders(run), report.scalars())))
    assert [entry[:2] for entry in logged] == [(1, [1]), (2, [1, 2])]
    scalars = json.loads(json.dumps(logged[0][2]))
    assert scalars["checkpoint/duration_seconds"] > 0
    assert all(isinstance(value, int | float) for value in scalars.values())


def test_a_failing_on_save_is_logged_and_costs_no_step(run, caplog):
    with ck.Keeper(run, on_save=lambda report: 1 / 0) as keeper:
        keeper.save(1, state_at(1))
        keeper.save(2, state_at(2))
    assert step_folders(run) == [1, 2]
    assert caplog.text.count("on_save failed") == 2


def test_a_long_restore_shows_a_bar_and_gives_the_cursor_back(run):
    save_steps(run, [1], lambda step: {"w": state_at(step)["w"]})
    terminal = Terminal(sys.executable, "-c", SLOW_RESTORE, run)
    terminal.expect("0/48 bytes")
    terminal.type("\n")
    shown = terminal.finish()
    assert "Restoring" in shown
    assert "48/48 bytes" in without_colour(shown)
    assert shown.rindex("\x1b[?25l") < shown.rindex("\x1b[?25h") < shown.index("restored (3, 4)")


def test_there_is_no_bar_in_a_log_file_or_for_a_short_read(capsys, monkeypatch):
    with progress_bar("Restoring", 10, delay=0) as advance:
        advance(10)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("Restoring", 10, delay=600) as advance:
        advance(10)
    assert capsys.readouterr() == ("", "")
