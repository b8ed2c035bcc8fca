"""A trainer that knows nothing of signals saves before one takes effect, and no signal waits for long."""

import signal
import threading

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.checkpoint_manager import CheckpointManagerOptions as Options
from support import finish, start_python, state_at, step_folders

from ckptkeeper.orbax import CheckpointManager
from ckptkeeper.triggers.holding import Hold


@pytest.fixture
def delivered(run):
    """The program's own handler. It notes the steps that were on disk when the signal took effect."""
    seen, arrived = [], threading.Event()

    def handle(number, frame):
        seen.append({folder.name: step_folders(folder) for folder in run.parent.iterdir()})
        arrived.set()

    before = signal.signal(signal.SIGTERM, handle)
    yield seen, arrived
    signal.signal(signal.SIGTERM, before)


def manager_of(run, **settings):
    return CheckpointManager(run, options=Options(save_interval_steps=1000), **settings)


def save(manager, step, **keywords):
    return manager.save(step, args=ocp.args.StandardSave(state_at(step)), **keywords)


@pytest.mark.parametrize("stride", [1, 64])
@pytest.mark.parametrize("asks_first", [False, True])
def test_the_next_call_saves_and_the_signal_then_takes_effect(run, delivered, stride, asks_first):
    seen, _ = delivered
    with manager_of(run) as manager:
        for step in range(0, 6 * stride, stride):
            if step == 3 * stride:
                signal.raise_signal(signal.SIGTERM)
                assert not seen
            if not asks_first or manager.should_save(step):
                save(manager, step)
            if step == 3 * stride:
                assert save(manager, step, force=True)  # as the program's handler may ask
    assert seen == [{"run": [0, 3 * stride]}]


def test_all_managers_of_a_loop_save_the_same_step(run, delivered):
    with manager_of(run) as actor, manager_of(run.with_name("critic")) as critic:
        for step in range(6):
            save(actor, step)
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
            save(critic, step)
    assert delivered[0] == [{"run": [0, 4], "critic": [0, 4]}]


def test_a_trainer_that_has_gone_over_to_an_interval_gets_its_signal_at_once(run, delivered):
    with CheckpointManager(run) as manager:
        for step in (0, 1, 100):
            save(manager, step)
        signal.raise_signal(signal.SIGTERM)
        assert len(delivered[0]) == 1
    assert len(delivered[0]) == 1


def test_a_signal_takes_effect_once_after_grace_if_no_call_comes(run, delivered):
    seen, arrived = delivered
    with manager_of(run, grace=0.3) as manager:
        for step in range(4):
            save(manager, step)
        signal.raise_signal(signal.SIGTERM)
        while not arrived.wait(0.01):
            pass
    assert len(seen) == 1


def test_grace_holds_while_the_main_thread_runs_no_handler(run):
    child = start_python(
        """
        import ctypes, sys, orbax.checkpoint as ocp
        from ckptkeeper.orbax import CheckpointManager
        manager = CheckpointManager(sys.argv[1], options=ocp.CheckpointManagerOptions(10), grace=0.3)
        for step in range(4):
            manager.save(step, args=ocp.args.JsonSave({}))
        ctypes.CDLL(None).system(b"kill $PPID; exec >&- 2>&-; read line")  # this call outlasts the signal
        """,
        run,
    )
    assert child.wait(120) == 143
    finish(child, 143)


@pytest.mark.parametrize(
    ("grace", "gap", "signal_after", "waited", "is_saving", "allowed"),
    [
        (None, 1, 0.5, 29, False, True),
        (None, 1, 0.5, 31, False, False),
        (None, 1, 0.5, 500, True, True),
        (60, 1, 0.5, 61, True, False),
        (None, 3600, 100, 0, False, False),  # an epoch has just begun
        (None, 3600, 3590, 0, False, True),
        (None, 1, 100, 0, False, False),  # the loop is over
    ],
)
def test_how_long_a_signal_is_held(grace, gap, signal_after, waited, is_saving, allowed):
    times = iter([0, gap, gap + signal_after + waited])
    hold = Hold(grace, lambda: next(times))
    hold.note_call(1)
    hold.note_call(2)
    hold.is_saving = is_saving
    assert hold.allows(gap + signal_after) == allowed
