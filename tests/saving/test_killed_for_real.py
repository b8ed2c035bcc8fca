"""`ck.save` and `ckptkeeper copy`, killed with SIGKILL at random moments. TEST_KILLS sets how often."""

import itertools
import os
import random
import signal
import time
import traceback

import pytest
from support import assert_same, finish, random_bits, save_steps, start_python

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.saving import destination
from ckptkeeper.storage import open_store

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("TEST_KILLS", 2))


def state_at(step):
    return {"step": step, "frozen": random_bits((2**18,), "uint32"), "w": random_bits((2**16,), "uint32", step)}


def names_in(location):
    return sorted(entry.name for entry in open_store(location).entries(""))


def in_child(work, seconds=None):
    """Runs `work`, and kills it `seconds` after it has called its argument. Returns the time from that call on."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            work(lambda: os.write(writing, b"."))
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(writing)
    os.read(reading, 1)
    began = time.monotonic()
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] in (0, signal.SIGKILL)
    os.close(reading)
    return time.monotonic() - began


def kill_saves(folder, is_atomic):
    moments, path = random.Random(0), f"{folder}/best"
    if not is_atomic:
        destination.exchange = lambda *arguments: False

    def save(begin, steps):
        ck.save(path, state_at(0), overwrite=True)
        begin()
        for step in steps:
            ck.save(path, state_at(step), overwrite=True)

    def check(_):
        found = []
        for name in ["best"] if is_atomic else [name for name in names_in(folder) if "tmp" not in name]:
            if is_atomic or not open_store(folder).commits.missing_file(names_in(f"{folder}/{name}")):
                found.append(ck.load(f"{folder}/{name}"))
                assert_same(found[-1], state_at(found[-1]["step"]))
        assert found
        if is_atomic or names_in(path) == names_in(f"{folder}-whole/best"):
            ck.save(path, state_at(0), overwrite=True)
            assert names_in(folder) == ["best"], names_in(folder)
        else:  # the old one stays, for its owner to move back
            open_store(folder).split()[0].delete_tree("run")

    in_child(lambda _: ck.save(f"{folder}-whole/best", state_at(0)))
    seconds = in_child(lambda begin: save(begin, [1]))
    for _ in range(KILLS):
        in_child(lambda begin: save(begin, itertools.count(1)), moments.uniform(0, 1.5 * seconds))
        in_child(check)


def kill_copies(source, folder):
    moments = random.Random(0)

    def copy(begin, name):
        open_store(folder).entries("")
        begin()
        assert main(["copy", source, f"{folder}/{name}", "--json"]) == 0

    def check(_, name):
        run = ck.Run(f"{folder}/{name}")
        assert run.steps() in ([], [3], [2, 3], [1, 2, 3])
        for step in run.steps():
            assert_same(ck.load(run.path, step=step), state_at(step))
        copy(bool, name)
        assert run.steps() == [1, 2, 3] and run.info(2).pinned and "last 3" in run.info(1).kept_because[0]
        assert open_store(run.path).read("train.log") == b"ended"
        assert main(["verify", run.path, "--json"]) == 0

    seconds = in_child(lambda begin: copy(begin, "whole"))
    for name in range(KILLS):
        in_child(lambda begin, name=name: copy(begin, name), moments.uniform(0, seconds))
        in_child(lambda begin, name=name: check(begin, name))


def in_fresh_process(function, *arguments):
    """That one has not started JAX, so it can fork."""
    finish(start_python(f"from {__name__} import *; {function.__name__}(*{arguments!r})"), timeout=30 * KILLS)


@pytest.mark.parametrize("is_atomic", [True, False])
def test_a_killed_save_leaves_a_whole_checkpoint(run, is_atomic):
    in_fresh_process(kill_saves, str(run), is_atomic)


def test_a_killed_copy_leaves_whole_steps_and_can_be_run_again(run, tmp_path):
    save_steps(run, [1, 2, 3], state_at, keep=ck.Keep(last=3), link_unchanged=True)
    ck.Run(run).pin(2)
    (run / "train.log").write_text("ended")
    in_fresh_process(kill_copies, str(run), str(tmp_path / "copies"))
