"""`inspect FOLDER --metric`: the runs in the order of their best steps."""

from argparse import Namespace

from ckptkeeper.cli import output
from ckptkeeper.cli.folder_table import state_of_run
from ckptkeeper.cli.inventory import Inventory
from ckptkeeper.cli.output import Row, count
from ckptkeeper.cli.status import Status
from ckptkeeper.cli.step_table import age, metric
from ckptkeeper.cli.survey import Survey
from ckptkeeper.run.policy import Best
from ckptkeeper.run.retention import rank
from ckptkeeper.storage import Store


def rank_runs(store: Store, arguments: Namespace) -> Status:
    """The first `--metric` ranks. Any others are shown for the same step."""
    inventory = Inventory(store, measure=False)
    rule = _rule(arguments.metric[0], inventory.surveys, store.url)
    names = [rule.metric, *arguments.metric[1:]]
    best = [(rank(survey.steps, rule)[:1], survey) for survey in inventory.surveys]
    ranked = [(steps[0], survey) for steps, survey in best if steps]
    ranked.sort(key=lambda pair: pair[0].metrics[rule.metric] or 0, reverse=rule.mode == "max")
    unranked = [survey.url for steps, survey in best if not steps]
    if arguments.json:
        runs = [
            {"path": survey.url, "step": step.step, "value": step.metrics[rule.metric], "metrics": step.metrics}
            for step, survey in ranked
        ]
        about = {"path": store.url, "metric": rule.metric, "mode": rule.mode}
        output.print_json({**about, "runs": runs, "unranked": unranked, "failures": inventory.failures})
        return inventory.status

    def short(url: str) -> str:
        return url.removeprefix(store.url).lstrip("/") or "."

    rows = [
        Row(
            [
                str(place),
                *(metric(step, name) for name in names),
                str(step.step),
                age(step.saved_at),
                state_of_run(survey),
                short(survey.url),
            ]
        )
        for place, (step, survey) in enumerate(ranked, 1)
    ]
    output.say(f"{store.url}, by {'lowest' if rule.mode == 'min' else 'highest'} {rule.metric}", "bold")
    header = ["#", *(output.shorten(name, 17) for name in names), "step", "age", "state", "run"]
    output.table(header, rows, right=range(len(names) + 3))
    if unranked:
        output.say(
            f"{count(len(unranked), 'run has', 'runs have')} no value: {output.some([*map(short, unranked)])}", "dim"
        )
    return inventory.status


def _rule(text: str, surveys: list[Survey], url: str) -> Best:
    """The mode is the one given, or else the one that the runs' policies agree on, or that the name implies."""
    name, _, mode = text.rpartition(":")
    name = name if mode in ("min", "max") else text
    seen = sorted({one for survey in surveys for step in survey.steps for one in step.metrics})
    if name not in seen:
        raise ValueError(
            f"No run below {url} has the metric {name!r}. Their metrics: {output.some(seen, 30) or 'none'}."
        )
    if name != text:
        return Best(name, mode="min" if mode == "min" else "max")
    modes = {rule.mode for survey in surveys if survey.policy for rule in survey.policy.best if rule.metric == name}
    try:
        return Best(name, mode=modes.pop() if len(modes) == 1 else None)
    except ValueError:
        raise ValueError(f"Say whether high or low is better: --metric {name}:max, or {name}:min.") from None
