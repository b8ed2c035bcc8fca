"""`record`: adding metrics to a step, as an evaluator that is not written in Python would."""

from argparse import Namespace

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import named_steps, resolve
from ckptkeeper.cli.status import Status
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.run.policy import near_misses


def main(arguments: Namespace) -> Status:
    words = list(arguments.words)
    names = [] if "=" in words[0] else [words.pop(0)]
    metrics, _ = flatten_metrics(dict(map(_metric, words or [""])))
    run, (step,) = named_steps(resolve(arguments.path), names, "score")
    run.add_metrics(step.step, metrics)
    policy = run.policy()
    for rule in policy.best if policy else ():
        if rule.metric not in metrics | step.metrics and near_misses(rule.metric, metrics):
            output.complain(f"The policy ranks by {rule.metric!r}, which step {step.step} still lacks.")
    if arguments.json:
        output.print_json({"path": run.store.url, "step": step.step, "metrics": step.metrics | metrics})
    else:
        output.say(f"Recorded {', '.join(words)} for step {step.step}.")
    return Status.OK


def _metric(word: str) -> tuple[str, float]:
    name, _, value = word.rpartition("=")
    try:
        return name, float(value if name else "")
    except ValueError:
        raise ValueError(f"{word!r} is not a metric. Give a name and a number, as in eval/loss=0.31") from None
