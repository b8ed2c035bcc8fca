"""Where real services and gateways differ from the plain protocol."""

import gc
import io
import signal
import threading
import uuid
import weakref

import numpy as np
import pytest
import stores
from support import assert_same, run_python, save_steps, state_at

import ckptkeeper as ck
from ckptkeeper.run import lease
from ckptkeeper.run.history import History
from ckptkeeper.run.run import Run
from ckptkeeper.storage import conditions, open_store
from ckptkeeper.storage.gcs import Gcs
from ckptkeeper.storage.service import PART

REWRITE_SECONDS = Gcs.rewrite_seconds  # the fixtures set it to 0
on_s3, on_gcs = (pytest.mark.parametrize("faulty", [scheme], indirect=True) for scheme in ("s3", "gs"))


def test_a_chunk_outlasts_timeouts_and_gateways_errors(faulty, monkeypatch):
    monkeypatch.setattr("ckptkeeper.storage.service.FIRST_PAUSE_SECONDS", 0)
    store, memory = open_store(faulty.url), memoryview(bytearray(9))
    faults = [499, 520, 524, (400, "RequestTimeout") if faulty.scheme == "s3" else 408]
    for kind in ("write", "read"):
        pending = 2 * faults
        faulty.fault = lambda call, kind=kind, left=pending: left.pop() if left and call.kind == kind else None
        store.write("a", b"data") if kind == "write" else store.read_into("a", memory)
        assert not pending
    assert memory[:4] == b"data"


@pytest.mark.parametrize("fault", [503, "lose"])
def test_a_written_buffer_is_let_go_at_once(faulty, fault):
    store, array, faults = open_store(faulty.url), np.ones(1000, np.uint8), [fault]
    store.entries("")
    faulty.fault = lambda call: faults.pop() if faults and call.kind == "write" else None
    gc.disable()
    try:
        store.write("a", array.data)
        array = weakref.ref(array)
        assert array() is None
    finally:
        gc.enable()


@pytest.fixture(params=[(501, "NotImplemented"), "ignore"], ids=["501", "ignored"])
def unconditional(request, faulty):
    """The URL of a run on a service that does not enforce conditions."""
    caches = conditions.conditions_for, conditions._warn_once
    faulty.fault = lambda call: request.param if {"If-Match", "If-None-Match"} & set(call.headers) else None
    for cache in caches:
        cache.cache_clear()
    yield faulty.url
    for cache in caches:
        cache.cache_clear()


@on_s3
def test_without_conditional_writes_a_read_checks_first_and_the_user_is_told_once(unconditional, caplog):
    store, other = open_store(unconditional), open_store(unconditional)
    assert store.replace("m", b"ours", None) and other.replace("m", b"theirs", b"ours")
    assert not store.replace("m", b"stale", b"ours") and not store.replace("m", b"stale", None)
    with pytest.raises(FileExistsError):
        store.write("m", b"stale")
    other.touch("m")
    assert store.read("m") == b"theirs"
    store.delete("m")
    with pytest.raises(FileNotFoundError):
        other.touch("m")
    assert store.walk("") == [] and caplog.text.count("does not enforce conditional writes") == 1


@on_s3
@pytest.mark.slow
def test_a_run_works_without_conditional_writes(unconditional):
    save_steps(unconditional, [1, 2], keep=ck.Keep(last=1))
    assert_same(ck.load(unconditional), state_at(2))
    open_store(unconditional).replace_from("large", io.BytesIO(bytes(PART + 1)), PART + 1)
    assert open_store(unconditional).size("large") == PART + 1


def test_a_service_that_enforces_conditions_takes_one_request_a_write(faulty, caplog):
    store = open_store(faulty.url)
    store.write("first", b"")
    faulty.calls = []
    assert store.replace("m", b"1", None) and store.replace("m", b"2", b"1")
    store.touch("m")
    assert [call.kind for call in faulty.calls] == ["write"] * 3 and not caplog.text
    assert not any("Expect" in call.headers for call in faulty.calls)


@pytest.fixture
def one_write_a_second(faulty, monkeypatch):
    """The names of the objects whose writes were refused."""
    monkeypatch.setattr(Gcs, "rewrite_seconds", REWRITE_SECONDS)
    monkeypatch.setattr(faulty.emulator, "limits_rewrites", True)
    monkeypatch.setattr(faulty.emulator, "throttled", [])
    return faulty.emulator.throttled


@on_gcs
def test_the_history_never_writes_one_object_twice_in_a_second(faulty, one_write_a_second):
    history = History(open_store(faulty.url), "events")
    for step in range(4):
        history.add("save", step=step)
        history.flush()
    assert [event["step"] for event in history.read()] == [0, 1, 2, 3] and one_write_a_second == []


@on_gcs
@pytest.mark.slow
def test_a_heartbeat_is_not_throttled(faulty, one_write_a_second):
    writes = threading.Semaphore(0)
    faulty.fault = lambda call: writes.release() if call.kind == "write" else None
    with lease.hold(open_store(faulty.url), lease.reader(1)) as check:
        assert writes.acquire(timeout=60) and writes.acquire(timeout=60)
        check()
    assert one_write_a_second == []


@on_gcs
@pytest.mark.slow
def test_nothing_is_throttled_from_opening_a_run_to_the_exit_after_a_preemption(faulty, one_write_a_second):
    code = """
        import signal, sys, numpy as np, ckptkeeper as ck
        with ck.Keeper(sys.argv[1], keep=ck.Keep(last=1), save_every=2) as keeper:
            for step in range(1, 9):
                if step == 5:
                    signal.raise_signal(signal.SIGTERM)
                keeper.maybe_save(step, {"w": np.ones(3)})
    """
    run_python(code, faulty.url, status=128 + signal.SIGTERM)
    run = Run(open_store(faulty.url))
    assert [step.step for step in run.listing().steps] == [5] and one_write_a_second == []
    assert [event["kind"] for event in run.events.read()][-3:] == ["delete", "save", "preempt"]


@on_gcs
def test_a_pruned_step_leaves_no_folders_in_a_hierarchical_namespace(faulty, monkeypatch):
    bucket = f"{stores.BUCKET}-{uuid.uuid4().hex[:8]}"
    faulty.emulator.buckets[bucket], faulty.emulator.folders[bucket] = {}, set()
    monkeypatch.setattr(faulty.emulator, "page_size", 3)
    save_steps(f"gs://{bucket}/run", [1, 2], keep=ck.Keep(last=1))
    assert {folder.split("/")[1] for folder in faulty.emulator.folders[bucket]} == {"", ".ckptkeeper", "2"}
    assert_same(ck.load(f"gs://{bucket}/run"), state_at(2))


@on_gcs
def test_a_flat_bucket_is_asked_for_folders_once(faulty):
    store = open_store(faulty.url)
    for folder in ("1", "2"):
        store.write(f"{folder}/a", b"")
        store.delete_tree(folder)
    assert sum("/folders" in call.url for call in faulty.calls) == 1
