"""The whole product on buckets, unchanged."""

import itertools
import json
import signal
import sys
import threading
from collections import Counter

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import assert_same, files_below, finish, run_python, save_steps, sharding, start_python, state_at

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.orbax import CheckpointManager
from ckptkeeper.run import layout, lease
from ckptkeeper.run.run import Run
from ckptkeeper.storage import MARKER, open_store
from ckptkeeper.threads import map_parallel

on_one_emulator = pytest.mark.parametrize("faulty", ["gs"], indirect=True)  # the quicker one


def folders(url):
    return sorted(entry.name for entry in open_store(url).entries("") if entry.name[0].isdigit())


def steps(url):
    return [step.step for step in Run(open_store(url)).listing().steps]


def upload(folder, url):
    store, files = open_store(url), files_below(folder)
    map_parallel(lambda key: store.write(key, files[key]), list(files), 4)


def spoil(url, key):
    data = (store := open_store(url)).read(key)
    assert store.replace(key, bytes([data[0] ^ 1]) + data[1:], data)


def assert_resumes(keeper, step):
    state, done = keeper.resume(state_at(0))
    assert done == step
    assert_same(state, state_at(step))


def test_a_run_is_pruned_pinned_rewound_and_resumed_past_damage(bucket):
    with ck.Keeper(bucket, keep=ck.Keep(last=3)) as keeper:
        assert_resumes(keeper, 0)
        keeper.save(1, state_at(1))
        keeper.pin(1, "good")
        for step in (2, 3, 4, 5):
            keeper.save(step, state_at(step))
    assert folders(bucket) == ["1", "3", "4", "5"]
    spoil(bucket, "4/default/w/c.0.0")
    with ck.Keeper(bucket) as keeper:
        keeper.rewind(4)
        assert_resumes(keeper, 3)
        keeper.save(4, state_at(40))
    assert folders(bucket) == ["1", "3", "4"]
    assert_same(ck.load(bucket), state_at(40))
    rewound = Run(open_store(bucket)).aside()[-1]
    assert_same(ck.load(f"{bucket}/{rewound.folder}"), state_at(5))


def test_items_with_shards_files_and_odd_names_are_thinned_and_open_in_stock_orbax(bucket, tmp_path):
    params = {"a b#1": jnp.arange(16, dtype=jnp.bfloat16, device=sharding((2,), "x"))}
    state = ck.Items(params=params, optimizer={"m": np.ones(3)}, assets=lambda to: (to / "note").write_text("hi"))
    save_steps(bucket, [2, 3], lambda _: state, keep=ck.Keep(last=1, every=2, archive_items=["params"]))
    store = open_store(bucket)
    assert folders(bucket) == ["2", "3"] and store.read("3/assets/note") == b"hi"
    assert store.walk("2/optimizer") == store.walk("2/assets") == []
    assert_same(ck.load(f"{bucket}/2/params", params), params)
    for file in store.walk("3/params"):
        open_store(tmp_path).write(file.key, store.read(file.key))
    assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "3/params"), params)


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    """Step 1 in stock Orbax's default layout, step 2 in plain zarr, and step 3 not committed."""
    folder = tmp_path_factory.mktemp("stock")
    for step in (1, 2, 3):
        with ocp.CheckpointManager(folder, item_handlers=ocp.PyTreeCheckpointHandler(use_ocdbt=step == 1)) as manager:
            manager.save(step, args=ocp.args.PyTreeSave(state_at(step)))
        (folder / f"{step}" / MARKER).touch()
    (folder / "3" / MARKER).unlink()
    return folder


def test_every_command_works_on_a_run_that_stock_orbax_began(bucket, stock_run, capsys, tmp_path):
    def command(*arguments, status=0):
        assert main(arguments) == status, capsys.readouterr()
        return capsys.readouterr().out

    upload(stock_run, bucket)
    for step in (1, 2):
        assert_same(ck.load(bucket, step=step), state_at(step))
    assert [step["step"] for step in json.loads(command("inspect", bucket, "--json"))["steps"]] == [1, 2]
    command("adopt", bucket)
    with ck.Keeper(bucket) as keeper:
        assert_resumes(keeper, 2)
        keeper.save(4, state_at(4), metrics={"loss": 0.5})
    assert "float32" in command("inspect", f"{bucket}/4")
    assert "run" in command("inspect", bucket.removesuffix("/run"))
    command("preflight", bucket)
    command("report", bucket, "-o", str(tmp_path / "report.html"))
    assert "loss" in (tmp_path / "report.html").read_text()
    command("verify", bucket)
    command("pin", bucket, "1")
    command("prune", bucket, "--keep-last", "1", "--yes")
    assert steps(bucket) == [1, 4] and "2" not in folders(bucket)
    command("unpin", bucket, "1")
    assert not Run(open_store(bucket)).find(1).pinned
    spoil(bucket, "4/default/w/c.0.0")
    assert "c.0.0" in command("verify", bucket, "4", status=1)


def test_the_stand_in_manager_saves_prunes_and_restores(bucket):
    with CheckpointManager(bucket, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        for step in (1, 2):
            items = {"state": ocp.args.StandardSave(state_at(step)), "config": ocp.args.JsonSave({"step": step})}
            manager.save(step, args=ocp.args.Composite(**items))
        manager.wait_until_finished()
        restored = manager.restore(manager.latest_step())
        assert (list(manager.all_steps()), restored.config) == ([2], {"step": 2})
    assert_same(restored.state, state_at(2))
    assert folders(bucket) == ["2"]


@pytest.mark.slow
def test_a_killed_writer_leaves_no_step_and_one_that_just_exits_commits(faulty):
    code = """
        import sys, numpy as np, ckptkeeper as ck
        for step in sys.argv[2:]:
            state = {"w": np.arange(12, dtype=np.float32).reshape(3, 4) + int(step), "step": int(step)}
            ck.Keeper(sys.argv[1]).save(int(step), state)
    """

    def kill_before_the_second_commit(call):
        if call.kind == "write" and f"run/2/{MARKER}" in call.url.replace("%2F", "/"):
            child.kill()
            return "drop"

    faulty.fault = kill_before_the_second_commit
    child = start_python(code, faulty.url, 1, 2)
    finish(child, -signal.SIGKILL)
    faulty.fault = None
    assert open_store(faulty.url).exists(f"2/{layout.RECORD}") and steps(faulty.url) == [1]
    run_python(code, faulty.url, 2)
    assert folders(faulty.url) == ["1", "2"]
    assert_same(ck.load(faulty.url), state_at(2))


@on_one_emulator
@pytest.mark.parametrize("act", ["save and prune", "rewind"])
def test_a_kill_after_any_request_loses_no_step_and_shows_no_partial_one(faulty, act):
    """Each state that the bucket goes through is copied to a run of its own, and examined there."""
    save_steps(faulty.url, [1, 2][: 1 + (act == "rewind")], keep=ck.Keep(last=1 + (act == "rewind")))
    _, _, name, root = faulty.url.split("/", 3)
    objects, states = faulty.emulator.buckets[name], []

    def remember(_call):
        state = {key[len(root) :]: one for key, one in objects.copy().items() if key.startswith(root)}
        state = {key: one for key, one in state.items() if not key.startswith((f"/{layout.LOCKS}", "/.ckptkeeper/ev"))}
        if not states or state != states[-1]:
            states.append(state)

    with ck.Keeper(faulty.url) as keeper:
        faulty.fault = remember
        keeper.rewind(1) if act == "rewind" else keeper.save(2, state_at(2))
    faulty.fault = None
    assert len(states) > 10
    for number, state in enumerate(states):
        for key, (data, _) in state.items():
            faulty.emulator.store(objects, f"{root}-{number}{key}", data, {})
        listed = Run(open_store(url := f"{faulty.url}-{number}")).listing()
        assert listed.steps and (act != "rewind" or listed.steps[0].step == 1)
        for step in listed.steps:
            assert step.owned and not step.damage
            assert {key for key in state if key.startswith(f"/{step.folder}/")} == {
                key for whole in (states[0], states[-1]) for key in whole if key.startswith(f"/{step.folder}/")
            }
        assert {*folders(url)} <= {s.folder for s in listed.steps} | {f for x in listed.leftovers for f in x.folders}


@on_one_emulator
@pytest.mark.parametrize("wakes", ["before", "after"])
def test_a_superseded_writer_neither_commits_nor_harms_nor_blocks_its_successor(faulty, wakes, monkeypatch):
    save_steps(faulty.url, [1])
    frozen, thaw, store = threading.Event(), threading.Event(), open_store(faulty.url)
    old = ck.Keeper(faulty.url)
    write = old._store.write

    def write_late(key, data):
        if key.startswith("2/"):
            frozen.set()
            thaw.wait()
        write(key, data)

    def wake():
        thaw.set()
        with pytest.raises((ck.CheckpointError, FileExistsError)):
            old.close()

    monkeypatch.setattr(old._store, "write", write_late)
    monkeypatch.setattr("ckptkeeper.triggers.lifetime.close_previous", lambda url: None)
    try:
        old.save(2, state_at(666))
        assert frozen.wait(60)
        store.delete(lease.holders(store, lease.WRITER)[0].key)  # as after its heartbeat has stopped
        with ck.Keeper(faulty.url) as new:
            if wakes == "before":
                wake()
            assert_resumes(new, 1)
            new.save(2, state_at(2)).result()
            if wakes == "after":
                wake()
    finally:
        thaw.set()
    assert steps(faulty.url) == [1, 2]
    assert_same(ck.load(faulty.url), state_at(2))


@on_one_emulator
def test_chunks_that_arrive_after_a_failed_save_do_not_block_the_step(faulty):
    with ck.Keeper(faulty.url) as keeper:
        faulty.fault = lambda call: 403 if call.kind == "write" and "c.0.0" in call.url else None
        with pytest.raises(ck.StorageError, match="denied"):
            keeper.save(1, state_at(1)).result()
        faulty.fault = None
        open_store(faulty.url).write("1/default/w/c.0.0", b"from a host that had not yet heard")
        keeper.save(1, state_at(1))
    assert folders(faulty.url) == ["1"]
    assert_same(ck.load(faulty.url), state_at(1))


def test_a_save_and_a_prune_outlast_throttling_and_lost_answers(faulty):
    faults = itertools.cycle([None, None, 503, None, None, None, "lose"])
    faulty.fault = lambda call: next(faults)
    save_steps(faulty.url, [1, 2], keep=ck.Keep(last=1))
    assert_same(ck.load(faulty.url), state_at(2))
    assert folders(faulty.url) == ["2"]


@on_one_emulator
def test_the_requests_of_a_save_do_not_grow_with_the_run(faulty, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 3600)
    counts = []
    with ck.Keeper(faulty.url) as keeper:
        for step in range(1, 6):
            faulty.calls = []
            keeper.save(step, state_at(step))
            keeper.wait()
            counts.append(Counter(call.kind for call in faulty.calls))
    assert counts[1] == counts[-1] and counts[-1].total() < 60


@on_one_emulator
def test_a_run_loads_from_a_bucket_that_can_only_be_read(faulty):
    save_steps(faulty.url, [1])
    faulty.fault = lambda call: 403 if call.kind in ("write", "delete") else None
    assert_same(ck.load(faulty.url), state_at(1))


@on_one_emulator
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_saves_and_a_restore_stay_within_the_budget_and_give_it_back(faulty):
    code = """
        import sys, numpy as np, ckptkeeper as ck
        def status(name):
            return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1]) // 1024
        state = {"w": np.ones(40 * 2**20, np.float32)}
        with ck.Keeper(sys.argv[1], host_budget="100MiB", keep=ck.Keep(last=1)) as keeper:
            open("/proc/self/clear_refs", "w").write("5")
            before = status("VmRSS")
            for step in (1, 2):
                keeper.save(step, state).result()
            left = status("VmRSS") - before
            keeper.restore(state, in_place=True)
        print(status("VmHWM") - before, left)
    """
    peak, left = map(int, run_python(code, faulty.url)[0].split())
    open_store(faulty.url).delete_tree("2")
    assert peak <= 100 + 64 and left <= 48
