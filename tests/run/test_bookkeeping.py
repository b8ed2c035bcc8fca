"""Records and the history: what could not be read back is refused, and what is only a log never costs a save."""

import shutil

import pytest
from support import save_steps, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.format import checksums
from ckptkeeper.run import layout
from ckptkeeper.run.history import SEGMENT_ENTRIES, History
from ckptkeeper.run.metrics import METRICS_LIMIT, check_metrics
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store

RECORD = layout.Record("id", 1, "1", layout.new_token(), 0.0, {"default": 5}, metrics={"loss": 0.5})


def test_no_flipped_bit_makes_a_record_newer_or_different():
    data = checksums.encode_document(RECORD)
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            assert checksums.decode_document(bytes(flipped), layout.Record, "path") == RECORD
        except ck.DamagedCheckpoint:
            continue


def test_a_flipped_version_in_an_old_step_damages_only_that_step(run):
    save_steps(run, [1, 2])
    record = run / "1" / layout.RECORD
    record.write_text(record.read_text().replace('"format_version": 2', '"format_version": 3'))
    with ck.Keeper(run) as keeper:
        assert keeper.resume(state_at(0))[1] == 2
        with pytest.raises(ck.DamagedCheckpoint, match="wrong checksum"):
            keeper.restore(step=1)


def test_a_history_that_cannot_be_written_costs_one_warning_and_nothing_else(run, caplog):
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        events = run / layout.PRIVATE / "events"
        shutil.rmtree(events)
        events.touch()
        for step in (1, 2, 3):
            keeper.save(step, state_at(step))
        keeper.wait()
        assert step_folders(run) == [3]
        events.unlink()
    assert caplog.text.count("history could not be written") == 1
    assert [event["step"] for event in Run(open_store(run)).events.read() if event["kind"] == "save"] == [1, 2, 3]


def test_a_detail_that_cannot_be_stored_does_not_take_the_history_with_it(run):
    history = History(open_store(run), "events")
    history.add("odd", reason="/runs/\udcff is full", metrics={"\udcff": 1.0}, thing=object(), step=1)
    for step in range(SEGMENT_ENTRIES):
        history.add("large", note="x" * 200_000, step=step)
    history.flush()
    odd, *large = history.read()
    assert (odd["reason"], odd["step"], "metrics" in odd) == ("/runs/\\udcff is full", 1, False)
    assert [event["step"] for event in large] == list(range(SEGMENT_ENTRIES))


def test_the_most_metrics_that_are_accepted_fit_in_a_record():
    metrics = {f"{number:0990}": 0.1 for number in range(METRICS_LIMIT // 1001)}
    check_metrics(metrics)
    data = checksums.encode_document(layout.Record("id", 1, "1", RECORD.token, 0.0, {}, metrics=metrics))
    assert abs(len(data) - METRICS_LIMIT) < 2000
    with pytest.raises(ValueError, match=r"15,713 metrics take 15\.0 MiB"):
        check_metrics(metrics | {"x" * 2000: 1.0})


def test_metrics_that_add_up_past_the_limit_leave_the_step_intact(run, monkeypatch):
    monkeypatch.setattr(checksums, "DOCUMENT_LIMIT", 2000)
    with ck.Keeper(run) as keeper:
        keeper.save(1, state_at(1), metrics={"a" * 1000: 1})
        with pytest.raises(ck.StateMismatch, match="The record would take"):
            keeper.record(1, {"b" * 1000: 1})
        assert keeper.resume(state_at(0))[1] == 1


def test_too_many_metrics_and_bad_text_are_refused_where_they_are_given(run):
    many = {f"eval/per_example/{number:060}": 0.5 for number in range(220_000)}
    with ck.Keeper(run, keep=ck.Keep(last=1)) as keeper:
        keeper.save(1, state_at(1))
        for call, cause in [
            (lambda: keeper.save(2, state_at(2), metrics=many), "220,000 metrics"),
            (lambda: keeper.save(2, state_at(2), metrics={"\udcff": 1}), "metric name .* not valid Unicode"),
            (lambda: keeper.record(1, {"\udcff": 1}), "metric name .* not valid Unicode"),
            (lambda: keeper.pin(1, "\udcff"), "note .* not valid Unicode"),
            (lambda: ck.Keeper(run, step_name="\udcff_{}"), "step_name=.* must be like"),
        ]:
            with pytest.raises(ValueError, match=cause):
                call()
        keeper.save(2, state_at(2))
    assert step_folders(run) == [2]
