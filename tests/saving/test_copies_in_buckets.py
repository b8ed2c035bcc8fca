"""With link_unchanged, a bucket copies unchanged chunks inside the service."""

import threading

import numpy as np
import pytest
from support import assert_same, random_bits

import ckptkeeper as ck
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store

FROZEN = {f"frozen{number}": random_bits((70_000 + number,), np.uint8) for number in range(3)}
FROZEN_BYTES = sum(array.nbytes for array in FROZEN.values())
on_one_emulator = pytest.mark.parametrize("faulty", ["gs"], indirect=True)  # the quicker one


def state_at(step):
    return FROZEN | {"trained": np.full(70_000, step, np.uint8)}


def save(keeper, step):
    """Returns how many bytes were copied."""
    report = keeper.save(step, state_at(step)).result()
    keeper.wait()
    return report.bytes_by_place["linked"]


def is_copy(call):
    return "rewriteTo" in call.url or "X-Amz-Copy-Source" in call.headers


def chunk_key(url, step):
    return next(file.key for file in open_store(url).walk(f"{step}/default/frozen0") if "/c" in file.key[-4:])


def test_unchanged_chunks_are_copied_after_a_resume_too_and_outlive_their_source(bucket):
    with ck.Keeper(bucket, link_unchanged=True, keep=ck.Keep(last=2)) as keeper:
        assert [save(keeper, step) for step in (1, 2)] == [0, FROZEN_BYTES]
    with ck.Keeper(bucket, link_unchanged=True) as keeper:
        keeper.resume(state_at(0))
        assert save(keeper, 3) == FROZEN_BYTES
    steps = Run(open_store(bucket)).listing().steps
    assert [(step.step, step.size > FROZEN_BYTES, step.shared) for step in steps] == [(2, True, {}), (3, True, {})]
    assert_same(ck.load(bucket), state_at(3))


@on_one_emulator
def test_copies_run_at_once_take_one_request_each_and_are_read_back_once(faulty):
    together = threading.Barrier(len(FROZEN), timeout=30)

    def wait_for_the_others(call):
        if is_copy(call):
            together.wait()

    with ck.Keeper(faulty.url, link_unchanged=True) as keeper:
        save(keeper, 1)
        faulty.calls, faulty.fault = [], wait_for_the_others
        for step in range(2, 6):
            assert save(keeper, step) == FROZEN_BYTES
    chunks = [call for call in faulty.calls if "frozen" in call.url and "%2Fc" in call.url]
    assert [call.kind for call in chunks if not is_copy(call)] == ["read"] * len(FROZEN)
    assert sum(map(is_copy, chunks)) == 4 * len(FROZEN)


@pytest.mark.parametrize(
    ("faulty", "harm"),
    [("gs", "changed")]
    + [pytest.param("gs", harm, marks=pytest.mark.slow) for harm in ("deleted", 503, "lose")]
    + [pytest.param("s3", harm, marks=pytest.mark.slow) for harm in ("ignore", 501)],
    indirect=["faulty"],
)
def test_a_copy_that_fails_or_whose_source_has_changed_is_uploaded(faulty, harm):
    store = open_store(faulty.url)
    with ck.Keeper(faulty.url, link_unchanged=True) as keeper:
        save(keeper, 1)
        key, hit = chunk_key(faulty.url, 1), set()

        def fault(call):
            if is_copy(call) and (harm != "lose" or call.url not in hit):
                hit.add(call.url)
                return harm

        if harm in ("changed", "ignore"):
            assert store.replace(key, b"\0" * 8 + (data := store.read(key))[8:], data)
        if harm == "deleted":
            store.delete(key)
        faulty.fault = None if harm in ("changed", "deleted") else fault
        copied = save(keeper, 2)
    assert copied == (FROZEN_BYTES if harm == "lose" else 0 if isinstance(harm, int) else FROZEN_BYTES - 70_000)
    assert_same(ck.load(faulty.url, step=2), state_at(2))


def test_a_copy_never_overwrites(bucket):
    store = open_store(bucket)
    store.write("1/a", b"ours")
    store.write("2/a", b"a successor's")
    version = store.objects("1")["1/a"].version
    assert [store.copy_if_unchanged("1/a", version, key) for key in ("3/a", "2/a")] == [True, False]
    assert (store.read("3/a"), store.read("2/a")) == (b"ours", b"a successor's")


@on_one_emulator
@pytest.mark.slow
def test_a_chunk_that_was_damaged_on_its_first_upload_is_found_and_written_afresh(faulty, caplog):
    with ck.Keeper(faulty.url, link_unchanged=True) as keeper:
        save(keeper, 1)
        _, _, bucket, root = faulty.url.split("/", 3)
        objects, name = faulty.emulator.buckets[bucket], f"{root}/{chunk_key(faulty.url, 1)}"
        objects[name] = b"\0" * 8 + objects[name][0][8:], objects[name][1]
        for step in (2, 3):
            save(keeper, step)
    assert "is damaged" in caplog.text
    assert_same(ck.load(faulty.url, step=3), state_at(3))
