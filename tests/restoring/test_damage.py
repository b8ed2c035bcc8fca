"""Damage is detected and never returned as data, and nothing is deleted on its account."""

import errno
import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, files_below, flip_bit, save_steps, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.cli import main
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.local import LocalStore

MANIFEST, RECORD = "ckptkeeper.json", "ckptkeeper-step.json"


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def rich_state(step):
    params = {"w": np.arange(64.0) + step, "twin": np.arange(64.0) - step, "name": "text"}
    return ck.Items(params=params, assets=lambda folder: (folder / "vocabulary.txt").write_text("words"))


def resume(run):
    with ck.Keeper(run) as keeper:
        keeper.track(data=np.random.default_rng())
        state, step = keeper.resume(ck.Items(params=rich_state(0)["params"]))
    assert_same(state["params"], rich_state(step)["params"])
    return step


@pytest.fixture
def rich_run(run, small_chunks):
    with ck.Keeper(run) as keeper:
        keeper.track(data=np.random.default_rng(0))
        for step in (1, 2):
            keeper.save(step, rich_state(step), metrics={"loss": 0.5})
    return run


def put_back(run):
    (aside,) = Run(open_store(run)).aside()
    (run / aside.folder).rename(run / str(aside.step))


HARMS = {
    "flipped": lambda path: flip_bit(path, 8 * (path.stat().st_size // 2)),
    "short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", ["flipped", *(pytest.param(x, marks=pytest.mark.slow) for x in ("short", "missing"))])
def test_harm_to_any_file_is_named_and_resume_falls_back(rich_run, harm, caplog, capsys):
    files = {name: data for name, data in files_below(rich_run / "2").items() if data}
    assert {RECORD, "params/_METADATA", "params/w/zarr.json", "params/w/c.1", "assets/vocabulary.txt"} <= files.keys()
    for name, data in files.items():
        caplog.clear()
        HARMS[harm](rich_run / "2" / name)
        assert main(["verify", str(rich_run / "2")]) != 0
        assert os.path.basename(name) in "".join("".join(capsys.readouterr()).split())
        assert resume(rich_run) == 1, name
        assert f"2/{name}" in caplog.text and "set aside" in caplog.text
        put_back(rich_run)
        (rich_run / "2" / name).write_bytes(data)
    assert resume(rich_run) == 2


@pytest.mark.parametrize("source", ["2/params/w/c.1", "2/params/twin/c.0", "1/params/w/c.0"])
def test_a_whole_chunk_in_the_wrong_place_is_caught(rich_run, source):
    shutil.copyfile(rich_run / source, rich_run / "2/params/w/c.0")
    with pytest.raises(ck.DamagedCheckpoint, match=r"w/c\.0 (holds a chunk that belongs|is longer|is shorter)"):
        ck.load(rich_run / "2" / "params")


def test_no_flipped_bit_of_a_record_or_the_manifest_changes_what_it_says(run):
    save_steps(run, [1], keep=ck.Keep(last=3))

    def read():
        return (reader := Run(open_store(run))).policy(), reader.listing().steps

    intact = read()
    for path in (run / MANIFEST, run / "1" / RECORD):
        for position in range(0, 8 * path.stat().st_size, 3):
            flip_bit(path, position)
            with suppress(ck.DamagedCheckpoint, ck.NewerFormat):
                assert (found := read()) == intact or found[1][0].damage
            flip_bit(path, position)


@pytest.mark.parametrize("in_place", [False, True])
def test_after_a_fallback_the_damaged_step_can_be_saved_again(run, in_place):
    save_steps(run, [1, 2, 3])
    flip_bit(run / "3/default/w/c.0.0")
    (run / "2" / RECORD).unlink()
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(state_at(0), in_place=in_place), (state_at(1), 1))
        keeper.save(2, state_at(2))
    assert step_folders(run) == [1, 2]
    assert [(one.step, one.reason) for one in Run(open_store(run)).aside()] == [(2, "fallback"), (3, "fallback")]


def purge(run):
    """As the clean-up of a scratch filesystem does: the files go and the folders stay."""
    for path in run.glob("[0-9]*/**/*"):
        if path.is_file():
            path.unlink()


@pytest.mark.parametrize("harm", [purge, lambda run: [flip_bit(path) for path in run.glob("*/default/w/c.*")]])
def test_with_no_intact_step_resume_raises_and_never_starts_from_scratch(run, harm):
    save_steps(run, [1, 2])
    harm(run)
    with ck.Keeper(run) as keeper:
        with pytest.raises(ck.DamagedCheckpoint, match=r"(?s)step 2: .*step 1: .*rewind\(0\)"):
            keeper.resume(state_at(0))
        assert step_folders(run) == [1, 2]
        keeper.rewind(0)
        assert keeper.resume(state_at(0))[1] == 0


def test_a_newest_step_that_has_vanished_is_reported(run, caplog):
    save_steps(run, [1, 2])
    shutil.rmtree(run / "2")
    with ck.Keeper(run) as keeper:
        assert keeper.resume(state_at(0))[1] == 1
    assert "Step 2" in caplog.text and "has gone" in caplog.text


@pytest.mark.parametrize("file", ["c.0.0", "_METADATA", RECORD])
def test_a_read_error_is_retried_and_never_taken_for_damage(run, monkeypatch, file):
    save_steps(run, [1, 2])
    failures, real = [0], os.open

    def flaky(path, *args, **kwargs):
        if str(path).startswith(str(run / "2")) and str(path).endswith(file) and failures[0]:
            failures[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *args, **kwargs)

    monkeypatch.setattr("ckptkeeper.storage.os_errors._FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(os, "open", flaky)
    with ck.Keeper(run) as keeper:
        failures[0] = 3
        assert keeper.resume(state_at(0))[1] == 2 and failures == [0]
        failures[0] = 1000
        with pytest.raises(ck.StorageError, match="Input/output error"):
            keeper.resume(state_at(0))
    assert step_folders(run) == [1, 2]


def test_wrong_bytes_that_are_seen_only_once_are_not_damage(run, monkeypatch):
    save_steps(run, [1, 2])
    seen, read_into = set(), LocalStore.read_into

    def garble_once(store, key, buffer):
        count = read_into(store, key, buffer)
        buffer[0] ^= key not in seen
        seen.add(key)
        return count

    monkeypatch.setattr(LocalStore, "read_into", garble_once)
    with ck.Keeper(run) as keeper:
        assert_same(keeper.resume(state_at(0)), (state_at(2), 2))
    assert seen


def test_a_mismatch_causes_no_fallback(run):
    save_steps(run, [1, 2], lambda step: {"w": np.ones(step)})
    with ck.Keeper(run) as keeper, pytest.raises(ck.StateMismatch):
        keeper.resume({"w": np.ones(1)})
    assert step_folders(run) == [1, 2]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["", "..", "../2", "1"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["last", "best", "metric", "within", "default", "..", "/"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@st.composite
def garbled(draw, data):
    """Any bytes, a splice, endless nesting, or one field of the wrong kind, under a stale or a correct checksum."""
    kind = draw(st.sampled_from(["bytes", "splice", "nested", "field", "signed", "signed", "signed"]))
    if kind == "bytes":
        return draw(st.binary()), False
    if kind == "splice":
        at = draw(st.integers(0, len(data)))
        return data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 9)) :], False
    if kind == "nested":
        return b'{"policy":' + b"[" * 100_000, False
    body = json.loads(data)
    body[draw(st.sampled_from([*body, "shared", "dropped_items", "metrics"]))] = draw(values)
    if kind == "signed":
        del body["crc32c"]
        body["crc32c"] = crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
    return json.dumps(body).encode(), kind == "signed"


@pytest.mark.parametrize("file", [MANIFEST, f"3/{RECORD}"])
def test_a_garbled_document_gives_a_clear_error_and_never_a_deletion(run, file):
    save_steps(run, [1, 2, 3], keep=ck.Keep(last=3))
    intact = files_below(run)

    @settings(max_examples=200)
    @given(garbled(intact[file]))
    def check(case):
        data, is_signed = case
        for name in (MANIFEST, f"3/{RECORD}"):
            (run / name).write_bytes(data if name == file else intact[name])
        editor = Run(open_store(run))
        try:
            listing = editor.listing()
            assert all(file in step.damage for step in listing.steps if step.damage)
            assert listing.leftovers == []
            if is_signed:  # it may be a valid policy that someone meant
                assert editor.plan(listing, editor.policy()).verdicts[-1].action == "keep"
            else:
                assert editor.prune()[1] == []
        except (ck.DamagedCheckpoint, ck.NewerFormat) as error:
            assert file in str(error)
        assert step_folders(run) == [1, 2, 3]

    check()
