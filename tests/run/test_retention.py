"""The one decision on which steps stay: a table of policies over one history, and what holds for any history."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ckptkeeper import Best, Keep
from ckptkeeper.run.retention import decide, rank
from ckptkeeper.run.step import Step, total_bytes

HOUR = 3600
LOSS = [0.9, 0.5, 0.3, None, 0.4, 0.3, 0.6, 0.7, 0.8, 0.85]
ACCURACY = [0.1, 0.9, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, None, 0.6]
ALL = list(range(100, 1001, 100))


def step(number, **facts):
    return Step(number, str(number), **{"nan_leaves": 0, "items": {"params": 10, "moments": 20}} | facts)


HISTORY = [
    step(number, saved_at=number / 100 * HOUR, metrics={"loss": loss, "accuracy": accuracy})
    for number, loss, accuracy in zip(ALL, LOSS, ACCURACY, strict=True)
]


def changed(**facts_by_step):
    return [replace(one, **facts_by_step.get(f"s{one.step}", {})) for one in HISTORY]


def outcome(steps, policy):
    """The steps that stay, with those to be thinned as negative numbers."""
    signs = {"keep": 1, "thin": -1}
    return [signs[v.action] * v.step.step for v in decide(steps, policy).verdicts if v.action != "drop"]


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (None, ALL),
        (Keep(every=1), ALL),
        (Keep(last=1), [1000]),
        (Keep(last=3), [800, 900, 1000]),
        (Keep(last=99), ALL),
        (Keep(every=300), [300, 600, 900, 1000]),
        (Keep(every=7000), [1000]),
        (Keep(every=250), [300, 500, 800, 1000]),
        (Keep(multiples_of=250), [500, 1000]),
        (Keep(last=2, every=400), [400, 800, 900, 1000]),
        (Keep(best=Best("loss")), [600, 1000]),
        (Keep(best=Best("loss", n=3)), [300, 500, 600, 1000]),
        (Keep(best=Best("loss", n=99)), [n for n in ALL if n != 400]),
        (Keep(best=Best("loss", mode="max")), [100, 1000]),
        (Keep(best=[Best("loss"), Best("accuracy", n=2, mode="max")]), [200, 600, 800, 1000]),
        (Keep(within="2h"), [800, 900, 1000]),
        (Keep(within="119m"), [900, 1000]),
        (Keep(max_bytes=90), [800, 900, 1000]),
        (Keep(max_bytes=89), [900, 1000]),
        (Keep(last=4, every=300, max_bytes=120), [300, 600, 900, 1000]),
        (Keep(last=4, every=300, max_bytes=90), [600, 900, 1000]),
        (Keep(last=4, best=Best("loss", n=2), max_bytes=1), [300, 600, 1000]),
        (Keep(last=2, every=300, archive_items="params"), [-300, -600, 900, 1000]),
        (Keep(best=Best("loss"), archive_items=["params"]), [-600, 1000]),
        (Keep(every=300, within="4h", archive_items="params"), [-300, 600, 700, 800, 900, 1000]),
        (Keep(every=300, archive_items=["params", "moments"]), [300, 600, 900, 1000]),
        (Keep(every=300, archive_items="params", max_bytes=50), [-600, -900, 1000]),
    ],
    ids=str,
)
def test_policies_over_one_history(policy, kept):
    assert outcome(HISTORY, policy) == outcome(HISTORY[::-1], policy) == kept
    assert policy is None or Keep.from_json(policy.to_json()) == policy


NAN = {"nan_leaves": 5}


@pytest.mark.parametrize(
    ("history", "policy", "kept"),
    [
        (changed(s200={"pinned": True}), Keep(last=1, max_bytes=1), [200, 1000]),
        (changed(s300={"pinned": True}), Keep(every=300, archive_items="params"), [300, -600, -900, 1000]),
        (changed(s100={"owned": False}, s1000={"owned": False}), Keep(last=1), [100, 900, 1000]),
        (changed(s1000={"damage": "unreadable"}), Keep(last=1), [900, 1000]),
        (changed(s1000={"thinned": True}), Keep(last=1, every=500), [500, 900, 1000]),
        (changed(s800=NAN, s900=NAN, s1000=NAN), Keep(last=1, max_bytes=1), [700, 1000]),
        (changed(s1000=NAN), Keep(every=300, archive_items="params"), [-300, -600, 900, 1000]),
        (changed(s900=NAN), Keep(last=1), [1000]),
        ([step(1, nan_leaves=1), step(2, nan_leaves=1), step(3, nan_leaves=1)], Keep(last=1), [3]),
        ([step(1, nan_leaves=1), step(2, nan_leaves=1), step(3, nan_leaves=9)], Keep(last=1), [2, 3]),
        ([step(1, nan_leaves=None), step(2, nan_leaves=None), step(3, **NAN)], Keep(last=1), [2, 3]),
        (changed(s1000={"saved_at": 0.0}), Keep(last=1), [1000]),
        (changed(s100={"saved_at": 0.0}, s800={"saved_at": 0.0}), Keep(within="1h"), [800, 900, 1000]),
    ],
)
def test_what_no_rule_may_drop_or_thin(history, policy, kept):
    assert outcome(history, policy) == kept


def test_every_verdict_gives_its_reasons():
    history = changed(s100={"pinned": True}, s1000=NAN)
    decision = decide(history, Keep(last=1, every=600, best=Best("loss")))
    reasons = {verdict.step.step: verdict.reasons for verdict in decision.verdicts}
    assert [reasons[number] for number in (100, 200, 600, 900, 1000)] == [
        ("pinned",),
        ("no rule keeps it",),
        ("every 600", "best loss"),
        ("last before NaN",),
        ("newest", "last 1"),
    ]
    assert decision.freed_bytes == 6 * 30 and decision.warnings == []


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (Keep(best=Best("los", mode="min")), ["'los'", "['accuracy', 'loss']"]),
        (Keep(max_bytes=29), ["max_bytes is 29 B", "30 B"]),
        (Keep(every=500, archive_items="parms"), ["['parms']", "['moments', 'params']", "stays whole"]),
    ],
)
def test_a_policy_that_cannot_be_met_warns(policy, words):
    (warning,) = decide(HISTORY, policy).warnings
    assert [word for word in words if word not in warning] == []
    assert all(number > 0 for number in outcome(HISTORY, policy))


def test_max_bytes_counts_linked_arrays_once():
    linked = [step(number, shared={"params": {"frozen": 8}}) for number in (1, 2, 3)]
    assert total_bytes(linked) == 8 + 3 * 22
    assert outcome(linked, Keep(max_bytes=8 + 2 * 22)) == [2, 3]
    assert decide(linked, Keep(last=1)).freed_bytes == 2 * 22


@pytest.mark.parametrize(
    "make",
    [
        Keep,
        lambda: Keep(archive_items="params"),
        lambda: Keep(best=[]),
        lambda: Keep(last=0),
        lambda: Keep(last=-1),
        lambda: Keep(last=True),
        lambda: Keep(every=0.5),
        lambda: Keep(best="loss"),
        lambda: Keep(within="soon"),
        lambda: Best("loss", n=0),
        lambda: Best("loss", mode="lowest"),
    ],
)
def test_a_policy_that_means_nothing_is_refused(make):
    with pytest.raises(ValueError):
        make()


facts = st.fixed_dictionaries(
    {},
    optional={
        "owned": st.booleans(),
        "pinned": st.booleans(),
        "thinned": st.booleans(),
        "damage": st.just("unreadable"),
        "saved_at": st.floats(0, 10),
        "nan_leaves": st.none() | st.integers(0, 2),
        "metrics": st.fixed_dictionaries({"loss": st.none() | st.integers(0, 3)}),
    },
)
histories = st.dictionaries(st.integers(0, 12), facts).map(lambda found: [step(n, **found[n]) for n in sorted(found)])
policies = st.builds(
    lambda rules, archive: Keep(**rules, archive_items=archive),
    st.fixed_dictionaries(
        {},
        optional={
            "last": st.integers(1, 3),
            "every": st.integers(1, 5),
            "best": st.builds(Best, st.just("loss"), st.integers(1, 2)),
            "within": st.integers(1, 5),
            "max_bytes": st.integers(1, 200),
        },
    ).filter(bool),
    st.sampled_from([None, "params"]),
)


@given(histories, policies)
def test_no_policy_touches_a_protected_step_and_a_second_prune_spares_them_too(history, policy):
    resumable = [one for one in history if one.owned and one.resumable]
    counted = [one for one in resumable if one.nan_leaves is not None]
    protected = [one for one in history if one.pinned or one.damage or not one.owned] + resumable[-1:]
    protected += [one for one in counted if one.nan_leaves == 0][-1:]
    ours = [one for one in history if one.owned and not one.damage]
    best = {one.step for rule in policy.best for one in rank(ours, rule)[: rule.n]}
    for _ in range(2):
        kept = outcome(history, policy)
        assert {one.step for one in protected} <= set(kept) and best <= set(map(abs, kept))
        history = [one for one in history if one.step in map(abs, kept)]
