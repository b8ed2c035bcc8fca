"""One writer for each run, and editors and readers beside it, in real processes."""

import errno
import fcntl
import json
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_same, finish, run_python, save_steps, start_python, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.run import lease
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore

LAST = ck.Keep(last=1)

PRELUDE = """
import os, signal, sys
import ckptkeeper as ck
from ckptkeeper.run import layout, lease
from ckptkeeper.run.run import Run
from ckptkeeper.run.writer import Writer
from ckptkeeper.storage import open_store

lease.BEAT_SECONDS = 0.02
if sys.argv[2] == "elsewhere":
    lease._machine = lambda: "00000000"
run = Run(open_store(sys.argv[1]))

def freeze_before(owner, name, when=lambda *args: True):
    real = getattr(owner, name)
    def frozen(*args, **keywords):
        if when(*args):
            setattr(owner, name, real)
            os.kill(os.getpid(), signal.SIGSTOP)
        return real(*args, **keywords)
    setattr(owner, name, frozen)

def save(writer, step):
    writer.check_step(step)
    draft = writer.begin(step)
    try:
        writer.commit(draft, {}, layout.Record(writer.run_id, step, draft.folder, draft.token, 0, {}, nan_leaves=0))
    except BaseException:
        writer.abort(draft)
        raise
    writer.prune()
    writer.wait()
"""


@pytest.fixture
def start(run):
    """Starts a process that has `run`, and no JAX. To others, one that runs "elsewhere" has no process id."""
    children = []

    def start(code, where="here"):
        children.append(start_python(f"{PRELUDE}\n{code}", run, where))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def short_silence(monkeypatch):
    """Only for holders that are dead or frozen: on a loaded machine a live one might be silent for this long."""
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.1)


def hold(start, where):
    holder = start("writer = Writer(run, None, 0); print(); input(); writer.close()", where)
    assert holder.stdout.readline() == "\n"
    return holder


def wait_until_frozen(child):
    assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1]), child.stderr.read()


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_live_holder_is_named_and_one_that_ends_in_time_is_waited_for(run, start, where):
    holder = hold(start, where)
    with pytest.raises(ck.RunLocked, match=rf"process {holder.pid} on .*Stop that job"):
        ck.Keeper(run, lock_timeout=0.05)
    with ThreadPoolExecutor() as pool:
        successor = pool.submit(save_steps, run, [1], lock_timeout=60)
        time.sleep(0.1)
        assert not successor.done()
        holder.stdin.write("\n")
        finish(holder)
        successor.result()
    assert step_folders(run) == [1]


@pytest.mark.parametrize("fate", ["reaped", "zombie"])
def test_a_holder_that_was_killed_here_is_not_even_waited_for(run, start, fate, monkeypatch):
    holder = hold(start, "here")
    holder.kill()
    holder.wait() if fate == "reaped" else os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("waited"))
    ck.Keeper(run, lock_timeout=0).close()
    assert os.listdir(run / ".ckptkeeper" / "locks") == []


def test_a_holder_that_was_killed_on_another_node_never_blocks(run, start, short_silence):
    holder = hold(start, "elsewhere")
    holder.kill()
    holder.wait()
    save_steps(run, [1], lock_timeout=0)
    assert step_folders(run) == [1]


def test_a_step_of_the_clock_does_not_make_a_live_holder_dead(run, start, monkeypatch):
    hold(start, "here")
    monkeypatch.setattr("psutil.Process.create_time", lambda process: time.time() + 3600)
    with pytest.raises(ck.RunLocked):
        ck.Keeper(run, lock_timeout=0)


def test_a_copy_of_a_live_run_is_not_locked(run, tmp_path, start, short_silence):
    hold(start, "here")
    save_steps(shutil.copytree(run, tmp_path / "copy"), [1], lock_timeout=0)
    assert step_folders(tmp_path / "copy") == [1]


def test_of_writers_that_start_together_one_wins(run, start):
    code = """
input()
try:
    Writer(run, None, 0)
    print("won")
except ck.RunLocked:
    print("lost")
input()
"""
    rivals = [start(code) for _ in range(4)]
    for rival in rivals:
        print(file=rival.stdin, flush=True)
    assert sorted(rival.stdout.readline().strip() for rival in rivals) == ["lost", "lost", "lost", "won"]


@pytest.mark.parametrize(
    "moment",
    [
        "writer, 'check_step'",
        "run.store.commits, 'begin'",
        "run.store, 'sync'",
        "run.store.commits, 'publish'",
        "os, 'rename'",
        "run, 'prune'",
        "run.store.commits, 'withdraw'",
    ],
)
def test_a_frozen_writer_that_is_superseded_and_wakes_up_can_neither_commit_nor_delete(
    run, start, moment, short_silence
):
    save_steps(run, [1], keep=LAST)
    code = f"writer = Writer(run, None, 0); freeze_before({moment}); save(writer, 2); save(writer, 3)"
    frozen = start(code, "elsewhere")
    wait_until_frozen(frozen)
    with ck.Keeper(run) as successor:
        successor.rewind(1)
        frozen.send_signal(signal.SIGCONT)
        assert f"process {os.getpid()} on" in finish(frozen, status=1)[1].splitlines()[-1]
        assert step_folders(run) == [1]
        assert_same(successor.resume(state_at(0)), (state_at(1), 1))
        successor.save(2, state_at(2))
    assert sorted(os.listdir(run)) == [".ckptkeeper", "2", "ckptkeeper.json"]


def test_a_frozen_writer_that_wakes_up_in_a_thinning_leaves_the_step_whole(run, start, short_silence):
    def items(step):
        return ck.Items(params=state_at(step), moments=state_at(step))

    save_steps(run, [10], items, keep=ck.Keep(every=10, archive_items="params"))
    freeze = "freeze_before(run.store, 'replace', lambda key, *_: key.startswith('10/'))"
    frozen = start(f"writer = Writer(run, None, 0); {freeze}; save(writer, 11)", "elsewhere")
    wait_until_frozen(frozen)
    with ck.Keeper(run) as successor:
        successor.rewind(10)
        frozen.send_signal(signal.SIGCONT)
        finish(frozen)
        assert_same(successor.resume(items(0)), (items(10), 10))


def test_a_suspended_prune_neither_holds_up_training_nor_deletes_what_was_pinned_since(run, start, short_silence):
    save_steps(run, [1, 2])
    frozen = start("freeze_before(run.store.commits, 'withdraw'); list(map(run.delete, run.prune(ck.Keep(last=1))[1]))")
    wait_until_frozen(frozen)
    with ck.Keeper(run) as keeper:
        keeper.save(3, state_at(3)).result()
        keeper.pin(1)
    frozen.send_signal(signal.SIGCONT)
    finish(frozen, status=1)
    assert_same(ck.load(run, step=1), state_at(1))


def test_opening_again_in_one_process_finishes_the_first_keepers_save_and_closes_it(run):
    first = ck.Keeper(run)
    first.save(1, state_at(1))
    with ck.Keeper(run / ".." / run.name, lock_timeout=0) as second:
        assert second.resume(state_at(0))[1] == 1
        with pytest.raises(ck.RunLocked, match="a newer one"):
            first.save(2, state_at(2))
        first.close()
        second.save(2, state_at(2))
    assert step_folders(run) == [1, 2]


def test_a_forked_child_that_unwinds_leaves_its_parent_the_lock(run):
    code = "writer = Writer(run, None, 0)\nif not os.fork(): writer.close(); sys.exit()\nos.wait(); save(writer, 1)"
    run_python(f"{PRELUDE}\n{code}", run, "here")
    assert step_folders(run) == [1]


@pytest.mark.parametrize("opener", ["the same process", "its child"])
def test_a_writer_that_calls_exec_without_closing_does_not_lock_the_run(run, opener):
    again = f"{PRELUDE}\nlease.SILENCE_SECONDS = 0.1\nsave(Writer(run, None, 0), 1)"
    command = [sys.executable, "-c", again, str(run), "here"]
    if opener == "its child":
        command = ["/bin/sh", "-c", '"$@"; exit $?', "sh", *command]
    run_python(f"{PRELUDE}\nWriter(run, None, 0)\nos.execv({command[0]!r}, {command!r})", run, "here")
    assert step_folders(run) == [1]


def test_a_lock_file_that_cannot_be_removed_does_not_lock_its_own_holder_out(run, monkeypatch):
    def refuse(store, key):
        raise ck.StorageError("not now")

    with monkeypatch.context() as patch:
        keeper = ck.Keeper(run)
        patch.setattr(LocalStore, "delete", refuse)
        keeper.close()
    save_steps(run, [1], lock_timeout=0)
    assert step_folders(run) == [1]


def test_a_filesystem_without_flock_hard_links_or_direct_io_works(run, monkeypatch, small_chunks):
    def unsupported(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    real = fcntl.fcntl
    for name in ("fcntl.flock", "fcntl.lockf", "os.link"):
        monkeypatch.setattr(name, unsupported)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda fd, command, flags=0: unsupported() if flags else real(fd, command, flags)
    )
    state = {"w": state_at(1)["w"].repeat(100)}
    monkeypatch.setattr("ckptkeeper.storage.uncached._DIRECT_FROM", 64)
    save_steps(run, [1, 2], lambda _: state, keep=LAST, link_unchanged=True)
    assert step_folders(run) == [2]
    assert_same(ck.load(run), state)


def test_edits_from_other_processes_and_a_trainer_overwrite_nothing(run, start):
    code = """
print()
for turn in range(12):
    run.add_metrics(1, {f"{os.getpid()}/{turn}": 1.0})
    run.store_policy(ck.Keep(last=2 + turn))
    list(map(run.delete, run.prune(ck.Keep(last=1))[1]))
run.store_policy(ck.Keep(last=1, every=1000))
"""
    with ck.Keeper(run, keep=LAST) as keeper:
        keeper.save(1, state_at(1))
        keeper.pin(1)
        editors, step = [start(code) for _ in range(2)], 1
        while any(editor.poll() is None for editor in editors):
            keeper.save(step := step + 1, state_at(step))
            keeper.record(1, {f"trainer/{step}": 1})
        for editor in editors:
            finish(editor)
        keeper.save(step := step + 1, state_at(step))
    manifest = json.loads((run / "ckptkeeper.json").read_text())
    assert manifest["policy"] == {"last": 1, "every": 1000} and manifest["steps"] == step_folders(run) == [1, step]
    assert len(Run(open_store(run)).find(1).metrics) == 2 * 12 + step - 2


def test_a_step_stays_while_it_is_read_and_goes_once_its_reader_has_died(run, start):
    save_steps(run, [1], keep=LAST)
    reader = start("with run.reading(1): print(); input()")
    reader.stdout.readline()
    save_steps(run, [2])
    assert step_folders(run) == [1, 2]
    reader.kill()
    reader.wait()
    save_steps(run, [3])
    assert step_folders(run) == [3]


@pytest.mark.parametrize("call", ["entries", "read", "exists", "read_into"])
def test_a_reader_that_cannot_write_gets_a_whole_step_wherever_a_prune_overtakes_it(run, monkeypatch, call):
    real, write, countdown = getattr(LocalStore, call), LocalStore.write, [-1]

    def overtaken(store, *args):
        countdown[0] -= 1
        if countdown[0] == 0:
            keeper.save(step + 1, state_at(step + 1))
            keeper.wait()
        return real(store, *args)

    def read_only(store, key, data):
        if lease.READER in key:
            raise ck.StorageError("Read-only file system")
        write(store, key, data)

    with ck.Keeper(run, keep=LAST) as keeper:
        keeper.save(1, state_at(1))
        keeper.wait()
        monkeypatch.setattr(LocalStore, call, overtaken)
        monkeypatch.setattr(LocalStore, "write", read_only)
        for step in range(1, 100):
            countdown[0] = step
            state = ck.load(run)
            assert_same(state, state_at(state["step"]))
            if countdown[0] > 0:
                break
    assert 1 < step < 99


def test_an_evaluator_gets_whole_steps_while_the_trainer_keeps_one(run):
    code = """
        import sys, ckptkeeper as ck
        from support import assert_same, state_at
        seen = set()
        while len(seen) < 25:
            state = ck.load(sys.argv[1])
            assert_same(state, state_at(state["step"]))
            seen.add(state["step"])
    """
    with ck.Keeper(run, keep=LAST) as keeper:
        keeper.save(step := 1, state_at(step)).result()
        evaluator = start_python(code, run)
        while evaluator.poll() is None:
            keeper.save(step := step + 1, state_at(step))
        finish(evaluator)
        keeper.save(step := step + 1, state_at(step))
    assert step_folders(run) == [step]
