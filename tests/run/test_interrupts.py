"""Ctrl-C at every line of a call. After each, the process could exit, no lock is left, and the next save commits."""

import dis
import itertools
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress

import jax
import numpy as np
import pytest
from support import assert_same

import ckptkeeper as ck
from ckptkeeper.run import lease
from ckptkeeper.storage import open_store

PACKAGE = os.path.dirname(ck.__file__) + os.sep


def tiny(step):
    return {"w": np.full(2, step)}


def interrupt(call, done):
    """Runs `call`, and interrupts it at the first line that is not in `done`. Returns that line and the exception."""
    hit = []

    def trace_line(frame, event, _):
        line = frame.f_code.co_filename, frame.f_lineno
        # No signal lands on a bare `try:` or `pass`, so the compiler leaves them outside the enclosing handlers.
        if line not in done and event == "line" and frame.f_code.co_code[frame.f_lasti] != dis.opmap["NOP"]:
            done.add(line)
            hit.extend([f"{line[0]}:{line[1]}", KeyboardInterrupt()])
            raise hit[1]  # which also ends the tracing
        return trace_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: trace_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        next(call() for _ in [0])  # in a generator, an `except` that is cut short cannot spoil `sys.exception()`
        assert not hit, f"The Ctrl-C at {hit[0]} was swallowed."
    except KeyboardInterrupt:
        assert hit
    finally:
        sys.settrace(before)
    return hit


@contextmanager
def without_hanging():
    def give_up(*_):
        pytest.fail("It hangs.")

    handler = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(30)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)


def every_interrupt(call, check, done):
    """Calls `check` after each, while the traceback is still alive, as it is in a notebook."""
    count, threads_before = len(done), set(threading.enumerate())
    while hit := interrupt(call, done):
        try:
            with without_hanging():
                while any(not thread.daemon for thread in set(threading.enumerate()) - threads_before):
                    time.sleep(0.001)
                check()
        except BaseException as error:
            error.add_note(f"This was after a Ctrl-C at {hit[0]}.")
            raise
    check()
    assert len(done) > count + 20


def locks(run):
    return [holder.kind for holder in lease.holders(open_store(run))]


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


CALLS = {
    "record": lambda keeper, step: keeper.record(step, {"loss": 1}),
    "pin": lambda keeper, step: keeper.pin(step, "good"),
    "resume": lambda keeper, step: keeper.resume(tiny(0)),
    "save": lambda keeper, step: keeper.save(step + 1, tiny(step + 1)),
    "save_from_gpu": lambda keeper, step: keeper.save(
        step + 1, ck.Items(params=jax.device_put(np.ones(300)), notes=lambda folder: (folder / "note").write_text("a"))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("names", ["record pin resume", "save save_from_gpu"])
def test_a_keeper_works_on_after_a_ctrl_c_at_any_line(run, names, request):
    step, done = 1, set()

    def check():
        nonlocal step
        with suppress(KeyboardInterrupt):  # a save that had begun may report it once more
            keeper.wait()
        assert locks(run) == [lease.WRITER]
        if name == "pin":
            keeper.unpin(step)
        step = keeper.steps()[-1] + 1  # the interrupted save's own number, unless it has committed
        keeper.save(step, tiny(step)).result()
        keeper.wait()
        assert [folder for folder in os.listdir(run) if folder[0].isdigit()] == [str(step)]

    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(step, tiny(step)).result()
        for name in names.split():
            if name == "save_from_gpu":
                request.getfixturevalue("gpu")
            # For speed, a line that several calls run is interrupted in the first, unless it takes or frees locks.
            done -= {line for line in done if line[0].endswith(("/keeper.py", "/run.py", "/lease.py"))}
            every_interrupt(lambda: CALLS[name](keeper, step), check, done)  # noqa: B023
    assert_same(ck.load(run, step=step), tiny(step))
    assert locks(run) == []


def test_a_close_that_a_ctrl_c_cut_short_is_finished_by_the_next(run):
    steps, handler = itertools.count(1), signal.getsignal(signal.SIGTERM)

    def start_saving():
        nonlocal keeper, step
        keeper, step = ck.Keeper(run, keep=ck.Keep(last=1), lock_timeout=0), next(steps)
        keeper.maybe_save(step, tiny(step), force=True)

    def check():
        keeper.close()  # as the end of `with`, or of the process, does
        assert locks(run) == [] and signal.getsignal(signal.SIGTERM) == handler
        assert (run / str(step)).is_dir(), "the save in flight was lost"
        start_saving()

    keeper = step = None
    start_saving()
    every_interrupt(lambda: keeper.close(), check, set())
