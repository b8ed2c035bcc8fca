"""Real signals, sent to real training processes."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from support import assert_same, finish, save_steps, start_python, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.storage.local import LocalStore
from ckptkeeper.triggers import slurm

TRAINER = """
    import sys, time, ckptkeeper as ck
    from support import state_at
    from ckptkeeper.storage.local import LocalStore

    def pause(place):
        if place in sys.argv[2:]:
            print(place)
            input()

    def sync(store, keys, real=LocalStore.sync):
        if keys[-1].endswith("step.json"):
            pause("save " + keys[-1].partition(".")[0])
            if "fail" in sys.argv:
                raise ck.StorageError("the disk broke")
        real(store, keys)
    LocalStore.sync = sync

    with ck.Keeper(sys.argv[1], save_every=10, keep=ck.Keep(last=1)) as keeper:
        for step in range(keeper.resume(state_at(0))[1] + 1, 16):
            pause(f"step {step}")
            if keeper.maybe_save(step, state_at(step), force=step == 15) and step == 10:
                keeper.wait()
            if step == 12 and "evaluation" in sys.argv:
                print("evaluation")
                while not keeper.preempted:
                    time.sleep(0.01)
"""


def signal_at(child, place, number=signal.SIGTERM):
    assert child.stdout.readline().strip() == place, child.stderr.read()
    child.send_signal(number)
    with suppress(BrokenPipeError):
        print(file=child.stdin, flush=True)


@pytest.mark.parametrize(
    ("places", "number", "saved"),
    [
        (["step 3"], signal.SIGUSR1, 3),
        (["save 10"], signal.SIGTERM, 11),
        (["evaluation"], signal.SIGTERM, 13),
        (["step 10", "save 10"], signal.SIGTERM, 10),
    ],
    ids=["in a step", "in a save", "in an evaluation", "twice"],
)
def test_a_signal_gives_one_consistent_save_and_then_the_exit(run, places, number, saved):
    trainer = start_python(TRAINER, run, *places)
    for place in places:
        signal_at(trainer, place, number)
    assert f"Step {saved} is saved" in finish(trainer, status=128 + number)[1]
    assert sorted(os.listdir(run)) == [".ckptkeeper", str(saved), "ckptkeeper.json"]
    assert_same(ck.load(run), state_at(saved))


def test_a_signal_that_is_still_pending_at_close_takes_effect(run):
    trainer = start_python(TRAINER, run, "save 15")
    assert trainer.stdout.readline() == "save 15\n"
    trainer.terminate()
    trainer.stdin.write("\n")
    finish(trainer, status=-signal.SIGTERM)
    assert step_folders(run) == [15] and os.listdir(run / ".ckptkeeper" / "locks") == []


@pytest.mark.parametrize(("place", "status"), [("step 3", 1), ("save 15", -signal.SIGTERM)])
def test_a_failed_save_is_not_hidden_by_the_signal(run, place, status):
    save_steps(run, [14 if "15" in place else 1])
    trainer = start_python(TRAINER, run, place, "fail")
    signal_at(trainer, place)
    assert "the disk broke" in finish(trainer, status)[1]


WORKERS = """
import multiprocessing, os, signal, sys, time
import ckptkeeper as ck

def work(batches, shielded):
    if shielded:
        ck.worker_init_fn(0)
    while True:
        batches.send(os.getpid())

def on_child_exit(*_):  # as PyTorch's does
    raise RuntimeError("a data worker was killed")

if __name__ == "__main__":
    from support import state_at
    shielded, pipes = sys.argv[2] == "shielded", []
    with ck.Keeper(sys.argv[1]) as keeper:
        keeper.maybe_save(1, state_at(1))
        for method in ("fork", "spawn"):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            multiprocessing.get_context(method).Process(target=work, args=(theirs, shielded), daemon=True).start()
            theirs.close()
            pipes.append(ours)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL if shielded else on_child_exit)
        print(*(pipe.recv() for pipe in pipes))
        input()
        for pipe in pipes * 20_000 * shielded:  # more than a pipe holds
            pipe.recv()
        keeper.maybe_save(2, state_at(2))
"""


@pytest.mark.parametrize("workers", ["shielded", "plain"])
def test_a_signal_to_the_whole_job_still_lands_the_save_and_leaves_no_worker(run, tmp_path, workers):
    (script := tmp_path / "train.py").write_text(WORKERS)
    launch = "import os, sys; os.execv(sys.executable, [sys.executable, '-u', *sys.argv[1:]])"
    trainer = start_python(launch, script, run, workers, start_new_session=True)
    try:
        children = [psutil.Process(int(pid)) for pid in trainer.stdout.readline().split()]
        assert len(children) == 2, trainer.stderr.read()
        trainer.send_signal(signal.SIGSTOP)  # so that it hears of its own signal and of its workers' fate together
        # Otherwise a thread can take SIGTERM and stop before its handler, which then runs after the script's last call.
        os.waitpid(trainer.pid, os.WUNTRACED)
        os.killpg(trainer.pid, signal.SIGTERM)
        while workers == "plain" and any(child.status() != psutil.STATUS_ZOMBIE for child in children):
            time.sleep(0.01)
        trainer.send_signal(signal.SIGCONT)
        trainer.stdin.write("\n")
        finish(trainer, status=143)
        assert not any(child.is_running() for child in children)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(trainer.pid, signal.SIGKILL)
    assert_same(ck.load(run), state_at(2))


@pytest.fixture
def heard():
    """What reaches the handler that the program had before."""
    numbers = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGUSR1, before)


def test_handlers_are_installed_only_while_something_polls_and_only_for_the_chosen_signals(run, heard):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    with ck.Keeper(run, signals="USR1") as keeper:
        keeper.save(1, state_at(1))
        signal.raise_signal(signal.SIGUSR1)
        assert len(heard) == 1 and keeper.maybe_save(2, state_at(2)) is None
        assert signal.getsignal(signal.SIGTERM) == before[0]
        signal.raise_signal(signal.SIGUSR1)
        assert len(heard) == 1 and keeper.preempted
    assert len(heard) == 2 and signal.getsignal(signal.SIGUSR1) == before[1]


def test_every_open_keeper_hears_a_signal_whatever_the_order_of_closing(tmp_path, heard):
    keepers = [ck.Keeper(tmp_path / name) for name in "abc"]
    for keeper in keepers:
        keeper.maybe_save(1, state_at(1))
    keepers.pop(1).close()
    signal.raise_signal(signal.SIGUSR1)
    for keeper in reversed(keepers):
        with pytest.raises(ck.Preempted) as raised, keeper:
            keeper.maybe_save(2, state_at(2))
        assert (raised.value.step, raised.value.signal, raised.value.code) == (2, signal.SIGUSR1, 138)
    signal.raise_signal(signal.SIGUSR1)
    assert len(heard) == 1


def test_off_the_main_thread_it_saves_and_says_that_it_cannot_catch_signals(run, heard, caplog):
    with ThreadPoolExecutor() as pool, ck.Keeper(run, save_every=2) as keeper:
        pool.submit(lambda: [keeper.maybe_save(step, state_at(step)) for step in (1, 2, 3)]).result()
        signal.raise_signal(signal.SIGUSR1)
    assert step_folders(run) == [2] and len(heard) == 1 and "not on the main thread" in caplog.text


def test_a_keeper_that_is_closed_off_the_main_thread_swallows_no_later_signal(run, heard):
    keeper = ck.Keeper(run)
    keeper.maybe_save(1, state_at(1))
    with ThreadPoolExecutor() as pool:
        pool.submit(keeper.close).result()
    signal.raise_signal(signal.SIGUSR1)
    assert len(heard) == 1


@pytest.mark.parametrize(("grace", "saved"), [(0.1, [1]), ("1h", [1, 2]), (None, [1, 2])])
def test_when_only_one_save_fits_the_grace_the_one_in_flight_is_finished(run, monkeypatch, caplog, grace, saved):
    released, sync = threading.Event(), LocalStore.sync
    monkeypatch.setattr(LocalStore, "sync", lambda store, keys: released.wait(60) and sync(store, keys))
    with ck.Keeper(run, grace=grace) as keeper:
        keeper.maybe_save(1, state_at(1), force=True)
        signal.raise_signal(signal.SIGUSR1)
        threading.Timer(0.15, released.set).start()
        with pytest.raises(ck.Preempted) as raised:
            keeper.maybe_save(2, state_at(2))
        assert "may be cut off" in str(keeper.preflight(state_at(2))) or grace != 0.1
    assert step_folders(run) == saved and raised.value.step == saved[-1]
    assert ("may be cut off" in caplog.text) == (grace == 0.1)


def test_the_last_save_is_tried_however_short_memory_is(run, heard):
    with ck.Keeper(run, memory_limit="1MiB") as keeper:
        with pytest.raises(ck.InsufficientMemory):
            keeper.maybe_save(1, state_at(1), force=True)
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(ck.Preempted):
            keeper.maybe_save(2, state_at(2))
    assert_same(ck.load(run), state_at(2))


def test_under_slurm_a_save_lands_before_the_time_limit(run, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 50))
    with ck.Keeper(run) as keeper:
        for step in range(1, 6000):
            if keeper.maybe_save(step, state_at(step)):
                break
            time.sleep(0.01)
        assert keeper.maybe_save(step + 1, state_at(step + 1)) is None
    assert step_folders(run) == [step] and "SLURM ends this job in" in caplog.text


@pytest.mark.parametrize(
    ("answer", "left"),
    [("7 0:59", 59), ("7 2:03:04", 7384), ("8 1:00\n7 1-00:00:01", 86401), ("7 UNLIMITED", None), ("", None)],
)
def test_an_older_slurm_is_asked_how_long_the_job_has_left(tmp_path, monkeypatch, answer, left):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setattr(time, "time", lambda: 0)
    assert slurm.job_end_time({"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}) == left
    assert slurm.job_end_time({"SLURM_JOB_ID": "7", "PATH": str(tmp_path / "none")}) is None
