"""Reading settings from a TOML file and from the environment. `settings` says what the values mean."""

import io
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptkeeper.config.settings import KEEP_RULES, SETTINGS, Settings, check_keys
from ckptkeeper.units import KiB, format_size

CONFIG_LIMIT = 64 * KiB
ENVIRONMENT_PREFIX = "CKPTKEEPER_"

_DOTS_IN_A_LINE = 400  # tomllib takes quadratic time and memory over a key like `a.a.a...`


def read_config(file: str | os.PathLike[str]) -> dict[str, Any]:
    """A TOML file's settings, checked, as keywords for `Keeper`."""
    try:
        values = _normal_keys(_read_toml(Path(os.path.expanduser(file))))
        check_keys(values, ["directory", *SETTINGS], "setting")
        if not isinstance(values.get("directory", ""), str):
            raise ValueError(f"directory={values['directory']!r} must be a path in quotes.")
        Settings.parse({name: value for name, value in values.items() if name != "directory"})
    except RecursionError:
        raise ValueError(f"{file}: its values are nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    if "directory" in values:
        values["directory"] = values["directory"].strip()
    return values


def read_environment(environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Reads the `CKPTKEEPER_*` variables, for `Keeper(directory, **read_environment())`.

    Args:
        environ: The variables. An empty one counts as unset.

    Returns:
        Keywords for `Keeper`. The `CKPTKEEPER_KEEP_*` variables together make the policy.

    Raises:
        ValueError: A variable is unknown, or its value is invalid.

    Example:
        >>> read_environment({"CKPTKEEPER_HOST_BUDGET": "2GiB", "CKPTKEEPER_KEEP_LAST": "3"})
        {'host_budget': '2GiB', 'keep': {'last': '3'}}
    """
    given = {name: value for name, value in environ.items() if name.startswith(ENVIRONMENT_PREFIX) and value.strip()}
    names = [*(name for name in SETTINGS if name != "keep"), *(f"keep_{rule}" for rule in KEEP_RULES)]
    check_keys(given, [ENVIRONMENT_PREFIX + name.upper() for name in names], "environment variable")
    values: dict[str, Any] = {}
    for variable, value in given.items():
        name = variable.removeprefix(ENVIRONMENT_PREFIX).lower()
        if name.startswith("keep_"):
            values.setdefault("keep", {})[name.removeprefix("keep_")] = value
        else:
            values[name] = value
    try:
        Settings.parse(values)
    except ValueError as error:
        raise ValueError(f"In the {ENVIRONMENT_PREFIX}* environment variables: {error}") from None
    return values


def _read_toml(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        data = stream.read(CONFIG_LIMIT + 1)
    if len(data) > CONFIG_LIMIT:
        raise ValueError(f"it is larger than the limit of {format_size(CONFIG_LIMIT)}.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()  # accepts any line ending
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8.") from None
    if any(line.count(".") > _DOTS_IN_A_LINE for line in text.split("\n")):
        raise RecursionError
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(_explain_syntax_error(error, text)) from None


def _explain_syntax_error(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Quotes the line, and names what pasting from a document or a chat has most likely left in it."""
    where = re.search(r"at line ([0-9]+)", str(error))
    line = text.split("\n")[int(where[1]) - 1] if where else text.rstrip().rpartition("\n")[2]
    typographic = [c for c in line.partition("#")[0] if not c.isascii() and not c.isalnum()]
    if line.lstrip().startswith("```"):
        advice = "Remove the Markdown code fences."
    elif typographic:
        advice = f"Retype its {unicodedata.name(typographic[0], '?').lower()} in plain ASCII."
    else:
        advice = 'TOML wants each key once, as key = 5000, key = true or key = "2GiB".'
    return f"{error}: {line.strip()[:100]!r}. {advice}"


def _normal_keys(value: Any) -> Any:
    """Respells keys at any depth, so that `Host-Budget` becomes `host_budget`."""
    if isinstance(value, list):
        return [_normal_keys(one) for one in value]
    if not isinstance(value, dict):
        return value
    table = {re.sub(r"[-\s]", "_", key.strip().lower()): _normal_keys(one) for key, one in value.items()}
    if len(table) < len(value):
        raise ValueError(f"one of the keys {', '.join(map(repr, value))} is given twice, in two spellings.")
    return table
