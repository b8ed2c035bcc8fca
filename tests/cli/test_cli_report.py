import json
import re
import signal
from html.parser import HTMLParser

import pytest
from cli_runs import items_at, own_run, stock_run
from hypothesis import given
from hypothesis import strategies as st
from terminal import cli, refusal

import ckptkeeper as ck
from ckptkeeper.cli.report.axes import number_axis, size_axis, step_axis, time_axis


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.elements, self.texts = [], []
        self.source = cli("report", run, "-o", "-").out
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def shapes(self, kind):
        return [attributes for _, attributes in self.elements if attributes.get("class") == kind]


def add_history(run, name, entries):
    (folder := run / ".ckptkeeper" / name).mkdir(exist_ok=True)
    (folder / "0.json").write_text(json.dumps(entries))


def test_the_page_draws_what_a_real_run_recorded(run):
    own_run(run, keep=ck.Keep(last=1, best=ck.Best("loss")))
    with ck.Keeper(run, signals=["USR2"]) as keeper, pytest.raises(ck.Preempted):
        keeper.resume(items_at(0))
        keeper.pin(500)
        keeper.maybe_save(501, items_at(501))
        signal.raise_signal(signal.SIGUSR2)
        keeper.maybe_save(502, items_at(502), metrics={"loss": float("nan")})
    page = Page(run)
    counts = {"dot kept": 1, "dot pinned": 1, "dot pruned": 3, "mark nan": 1, "mark restart": 2, "mark preempt": 2}
    assert {kind: len(page.shapes(kind)) for kind in counts} == counts
    assert len(page.shapes("bar stall")) >= 5
    assert all(page.shapes(kind) for kind in ("line used", "line job", "line limit", "line commit", "mark save"))
    assert float(page.shapes("dot kept")[0]["cy"]) > max(float(dot["cy"]) for dot in page.shapes("dot pruned"))
    assert {"Resumed from step 500", "Preempted by SIGUSR2, with step 502 saved"} <= set(page.texts)


def test_the_page_needs_nothing_else_and_a_runs_text_stays_text(tmp_path):
    run, nasty = tmp_path / '"><i id=x>', '"><script>alert("é")</script>'
    with ck.Keeper(run) as keeper:
        keeper.save(1, items_at(1), metrics={nasty: 1})
        keeper.pin(1, nasty)
    page = Page(run)
    assert nasty in page.texts
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.elements}
    assert not [found for _, found in page.elements if {"src", "href"} & set(found) or found.get("id") == "x"]
    assert not re.search(r"https?:|url\(|@import", page.source)


def test_a_stock_run_and_an_empty_run_have_pages(tmp_path):
    assert len(Page(stock_run(tmp_path / "stock")).shapes("dot kept")) == 3
    ck.Keeper(tmp_path / "empty").close()
    assert "There is no step yet." in Page(tmp_path / "empty").texts


def test_a_long_history_makes_a_small_page_that_keeps_its_one_spike(run):
    ck.Keeper(run).close()
    times = range(10**9, 10**9 + 30 * 5000, 30)
    add_history(run, "memory", [{"time": t, "kind": "sample", "used": 90 if t == times[777] else 10} for t in times])
    saves = [{"time": t, "kind": "save", "step": t, "stall_seconds": 9 if t == times[777] else 1} for t in times]
    add_history(run, "events", [*saves, {"time": 1, "kind": "save", "step": "junk"}, {"time": 1e99, "kind": "open"}])
    page = Page(run)
    assert len(page.source) < 400_000
    assert len({point.split(",")[1] for point in page.shapes("line used")[0]["points"].split()}) == 2
    assert len({bar["height"] for bar in page.shapes("bar stall")}) == 2


def test_the_page_goes_beside_the_user_and_never_unasked_into_the_run(run, monkeypatch):
    monkeypatch.chdir(own_run(run))
    assert "inside the run" in refusal("report", ".")
    monkeypatch.chdir(run.parent)
    assert cli("report", "run").out == "Wrote run-report.html\n"
    assert (run.parent / "run-report.html").read_text().endswith("</html>\n")


@given(
    st.lists(st.floats(-1e299, 1e299), min_size=1, max_size=3),
    st.lists(st.integers(0, 2**63 - 1), min_size=1, max_size=3),
    st.lists(st.floats(0, 1e11), min_size=1, max_size=3),
)
def test_any_values_get_an_axis_that_holds_them(numbers, steps, times):
    axes = [(number_axis(numbers), numbers), (step_axis(steps, 5), steps), (size_axis(steps), steps)]
    for axis, values in [*axes, (time_axis(times), times)]:
        assert all(0 <= axis.share(value) <= 1 for value in values)
        assert len(axis.ticks) <= 12
