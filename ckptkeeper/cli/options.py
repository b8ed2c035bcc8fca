"""Settings from flags and from `--config`. A flag overrides the file."""

from argparse import Namespace
from typing import Any

from ckptkeeper.config.files import read_config
from ckptkeeper.config.settings import KEEP_RULES, SETTINGS, parse_keep
from ckptkeeper.run.policy import Keep
from ckptkeeper.run.step import Step


def read_options(arguments: Namespace) -> dict[str, Any]:
    try:
        return {} if arguments.config is None else read_config(arguments.config)
    except OSError as error:
        raise ValueError(f"--config {arguments.config}: {error.strerror}.") from None


def read_rules(arguments: Namespace, config: dict[str, Any]) -> Keep | None:
    """Returns None if no rule is given. The environment is ignored: a forgotten variable must not delete steps."""
    flags = {rule: value for rule in KEEP_RULES if (value := getattr(arguments, f"keep_{rule}", None)) is not None}
    if "every" in flags:
        if len(set(flags["every"])) > 1:
            raise ValueError("--keep-every is given twice, and a policy has only one. Pin the other steps.")
        flags["every"] = flags["every"][0]
    if "archive_items" in flags:
        flags["archive_items"] = ",".join(flags["archive_items"])
    rules = config.get("keep", {}) | flags
    try:
        return parse_keep(rules) if rules else None
    except ValueError as error:
        raise as_flag(error, "--keep-") from None


def require_metrics(rules: Keep | None, steps: list[Step], url: str) -> None:
    """Refuses a `Best` rule whose metric no step has, which is probably misspelt."""
    seen = sorted({name for step in steps for name in step.metrics})
    for best in rules.best if rules else ():
        if best.metric not in seen:
            raise ValueError(
                f"No step of {url} has the metric {best.metric!r}, so its best step is unknown. "
                f"Its metrics: {', '.join(seen) or 'none'}. Nothing was changed."
            )


def as_flag(error: ValueError, prefix: str = "--") -> ValueError:
    """Returns the same error, naming `--host-budget` where it named `host_budget=`."""
    name, equals, rest = str(error).partition("=")
    if not equals or name not in (*SETTINGS, *KEEP_RULES):
        return error
    return ValueError(f"{prefix}{name.replace('_', '-')} {rest}")


def default_path(config: dict[str, Any]) -> str:
    if "directory" not in config:
        raise ValueError("Give a path, or a --config file that has a directory.")
    return config["directory"]
