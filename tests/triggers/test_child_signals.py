"""A data worker that dies of the preemption signal makes PyTorch's SIGCHLD handler raise, at any moment."""

import os
import signal
import sys
import threading
import time

import pytest
from support import finish, run_python, start_python, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.hosts.requests import SaveRequests
from ckptkeeper.triggers import child_exits, signals


def on_child_exit(*_):
    raise RuntimeError("a data worker was killed")


@pytest.fixture(autouse=True)
def restore_child_handler():
    yield
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def test_the_signal_is_heard_wherever_in_our_handler_the_childs_handler_raises():
    def child_dies_at(line):
        """Returns whether our handler has that many lines."""
        listener, lines = signals.SignalListener(SaveRequests()), iter(range(line, -1, -1))

        def trace(frame, event, _):
            if event in ("call", "line") and next(lines, None) == 0:
                signal.getsignal(signal.SIGCHLD)(signal.SIGCHLD, frame)  # as the interpreter would
            return trace

        signal.signal(signal.SIGCHLD, on_child_exit)
        listener.start([signal.SIGUSR1])
        sys.settrace(trace)
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            sys.settrace(None)
            listener.mark_handled()
            listener.close()
        assert listener.requests.poll() == signal.SIGUSR1
        assert signal.getsignal(signal.SIGCHLD) is on_child_exit
        return next(lines, None) is not None

    assert [child_dies_at(line) for line in range(250)][-1]


def test_the_save_lands_if_the_worker_is_signalled_before_the_trainer(run):
    with pytest.raises(ck.Preempted), ck.Keeper(run) as keeper:
        keeper.maybe_save(1, state_at(1))
        signal.signal(signal.SIGCHLD, on_child_exit)  # as the loader of an evaluation would
        for _ in range(3000):
            if signal.getsignal(signal.SIGCHLD) is on_child_exit:
                time.sleep(0.01)
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        signal.raise_signal(signal.SIGCHLD)
        keeper.maybe_save(2, state_at(2))
    assert step_folders(run) == [2]


def test_a_worker_that_dies_without_a_preemption_still_raises(run, monkeypatch):
    monkeypatch.setattr(child_exits, "_SIGNAL_DELAY_SECONDS", 0.02)
    signal.signal(signal.SIGCHLD, on_child_exit)
    with ck.Keeper(run) as keeper:
        keeper.maybe_save(1, state_at(1))
        with pytest.raises(RuntimeError, match="worker was killed"):
            signal.raise_signal(signal.SIGCHLD)
    assert signal.getsignal(signal.SIGCHLD) is on_child_exit


REPEAT = """
    import os, signal, sys, threading, time
    from ckptkeeper.hosts.requests import SaveRequests
    from ckptkeeper.triggers import signals

    def on_child_exit(*_):
        raise RuntimeError("a data worker was killed")

    def trainer(ready):
        os.setsid()
        for _ in range(2):
            if not os.fork():
                time.sleep(60)
                os._exit(0)
        for _ in range(4):  # a signal may be delivered to any thread
            threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        listener = signals.SignalListener(SaveRequests())
        signal.signal(signal.SIGCHLD, on_child_exit)
        listener.start([signal.SIGTERM])
        os.write(ready, b".")
        while not listener.requests.poll():
            time.sleep(0.001)
        os.wait(), os.wait()

    failures = 0
    for attempt in range(int(sys.argv[1])):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                trainer(writer)
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        os.read(reader, 1)
        if attempt % 2:  # so that both signals arrive together
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
        os.killpg(pid, signal.SIGTERM)
        time.sleep(0.002 * (attempt % 2))
        os.kill(pid, signal.SIGCONT)
        failures += bool(os.waitpid(pid, 0)[1])
        os.close(reader), os.close(writer)
    print(failures)
"""


def test_a_signal_to_the_whole_job_is_heard_every_time():
    output, errors = run_python(REPEAT, os.environ.get("SIGNAL_REPEATS", 40))
    assert output == "0\n", errors


def test_shielded_workers_end_with_a_parent_that_never_opens_a_keeper():
    code = """
        import multiprocessing, time
        import ckptkeeper as ck

        def work(ready):
            ck.worker_init_fn(0)
            ready.set()
            time.sleep(60)

        context = multiprocessing.get_context("fork")
        context.Process(target=work, args=(ready := context.Event(),), daemon=True).start()
        ready.wait()
    """
    finish(start_python(code), timeout=30)
