"""A loop that feeds several Keepers, such as one for each seed."""

import signal
from contextlib import ExitStack

import pytest
from support import state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store


@pytest.fixture
def sent_again():
    """The signals that reach the program's own handler, which in most programs ends the process."""
    numbers = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGTERM, before)


def train(folder, signal_at, *, steps=40, state=lambda step, seed: state_at(step), polls=lambda step, seed: True):
    with ExitStack() as stack:
        keepers = [stack.enter_context(ck.Keeper(folder / str(seed), save_every=5)) for seed in range(4)]
        for step in range(1, steps + 1):
            for seed, keeper in enumerate(keepers):
                if (step, seed) == signal_at:
                    signal.raise_signal(signal.SIGTERM)
                if polls(step, seed):
                    keeper.maybe_save(step, state(step, seed), force=step == steps)


def newest(folder):
    return [max(step_folders(folder / str(seed)), default=None) for seed in range(4)]


def preemptions(run):
    return [event["step"] for event in Run(open_store(run)).events.read() if event["kind"] == "preempt"]


@pytest.mark.parametrize(("signal_at", "saved"), [((7, 0), 7), ((7, 2), 8), ((1, 1), 2), ((5, 3), 6)])
def test_every_seed_saves_the_same_step_before_the_exit(tmp_path, sent_again, signal_at, saved):
    with pytest.raises(ck.Preempted) as raised:
        train(tmp_path, signal_at)
    assert newest(tmp_path) == [saved] * 4 and raised.value.step == saved
    assert [preemptions(tmp_path / str(seed)) for seed in range(4)] == [[saved]] * 4
    assert sent_again == []


def test_one_seeds_failure_is_raised_after_the_others_have_saved(tmp_path, sent_again):
    with pytest.raises(ck.StateMismatch):
        train(tmp_path, (7, 0), state=lambda step, seed: {"w": object()} if (step, seed) == (7, 1) else state_at(step))
    assert newest(tmp_path) == [7, 5, 7, 7]


def test_a_keeper_that_is_called_less_often_is_waited_for(tmp_path, sent_again):
    with pytest.raises(ck.Preempted):
        train(tmp_path, (6, 0), polls=lambda step, seed: seed < 3 or step % 4 == 0)
    assert newest(tmp_path) == [6, 6, 6, 8]


def test_a_keeper_that_is_no_longer_called_delays_the_exit_by_ten_steps_at_most(tmp_path, sent_again):
    with pytest.raises(ck.Preempted) as raised:
        train(tmp_path, (7, 0), polls=lambda step, seed: seed < 3 or step < 7)
    assert raised.value.step <= 17 and min(newest(tmp_path)[:3]) >= 7
    assert sent_again == []


def test_a_signal_in_the_last_round_takes_effect_once_all_have_saved_and_closed(tmp_path, sent_again):
    train(tmp_path, (7, 2), steps=7)
    assert newest(tmp_path) == [7] * 4 and sent_again == [signal.SIGTERM]


def test_a_loop_that_saves_by_itself_is_recorded_as_preempted_once(run, sent_again):
    with ck.Keeper(run) as keeper:
        assert not keeper.is_due(1)
        signal.raise_signal(signal.SIGTERM)
        assert keeper.is_due(2) and keeper.preempted
        keeper.wait()
        keeper.save(2, state_at(2))
        keeper.wait()
        assert preemptions(run) == [2]
    assert preemptions(run) == [2] and sent_again == []
