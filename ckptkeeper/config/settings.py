"""A Keeper's settings. Keywords, config files, flags and environment variables are all parsed here."""

import difflib
import os
import re
import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, get_args

from ckptkeeper.memory.projection import Budget, Compression
from ckptkeeper.run.policy import Best, Keep
from ckptkeeper.storage.scratch import Scratch
from ckptkeeper.units import KiB, parse_count, parse_duration, parse_size

DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

KEEP_RULES = [rule.name for rule in fields(Keep)]

# Whoever types `max_bytes = 500` means gigabytes, and taking it for bytes would delete nearly every step.
_BARE_NUMBERS = {"max_bytes": (4 * KiB, "GB"), "within": (100, "h")}


@dataclass(frozen=True)
class Interval:
    """How often to save. Exactly one of the two fields is set."""

    steps: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Settings:
    keep: Keep | None = None
    save_every: Interval | None = None
    host_budget: Budget = "auto"
    device_budget: Budget = "auto"
    scratch: str | None = None
    scratch_budget: Budget = "auto"
    memory_limit: int | None = None
    signals: tuple[signal.Signals, ...] = DEFAULT_SIGNALS
    grace: float | None = None
    compression: Compression = "auto"
    link_unchanged: bool = False
    lock_timeout: float = 15.0
    host_timeout: float = 600.0
    step_name: str | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Settings":
        """Parses values as people give them. None means the default."""
        check_keys(values, _PARSERS, "setting")
        return cls(**{name: _PARSERS[name](value, name) for name, value in values.items() if value is not None})

    def scratch_for(self, run_url: str, process: int = 0) -> Scratch | None:
        return Scratch(self.scratch, self.scratch_budget, run_url, process) if self.scratch else None


def check_keys(given: Iterable[str], known: Collection[str], what: str) -> None:
    """Raises ValueError for the first key that is not known, with a hint at what was meant."""
    for key in given:
        if key in known:
            continue
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
        if what == "setting" and key.removeprefix("keep_") in KEEP_RULES:
            hint = f"It is a retention rule: put `{key.removeprefix('keep_')}` under [keep]."
        elif what != "setting" and key in ("directory", *_PARSERS):
            hint = "It is a setting: move it above the first [table]."
        elif nearest:
            hint = f"Did you mean {nearest[0]!r}?"
        else:
            hint = f"The choices are {', '.join(known)}."
        raise ValueError(f"unknown {what} {key!r}. {hint}")


def parse_keep(value: Any, setting: str = "keep") -> Keep:
    """Parses a Keep, or a table of rules. A Best may be a table, or text like `loss` and `accuracy:max:3`."""
    if isinstance(value, Keep):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"{setting}={value!r} must be a policy: Keep(last=2) in Python, a [keep] table in a file.")
    check_keys(value, KEEP_RULES, "retention rule")
    for rule, (least, example) in _BARE_NUMBERS.items():
        bare = str(value.get(rule)).strip()
        if re.fullmatch(r"[0-9]*\.?[0-9]+", bare) and float(bare) < least:
            raise ValueError(f"{rule}={value[rule]!r} needs a unit, as in '{bare}{example}'.")
    lists = {
        "best": [_best(rule) for rule in _listed(value.get("best"))],
        "archive_items": _listed(value.get("archive_items")),
    }
    return Keep(**{**value, **lists})


def _budget(value: Any, setting: str) -> Budget:
    try:
        return "auto" if isinstance(value, str) and value.strip().lower() == "auto" else parse_size(value, setting)
    except ValueError as error:
        raise ValueError(f"{error} The default is 'auto'.") from None


def _folder(value: Any, setting: str) -> str | None:
    if value is False:
        return None
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or re.search(r"^\s*[a-z][a-z0-9+.-]*:/|\0", text, re.IGNORECASE):
        raise ValueError(f"{setting}={value!r} must be a folder on the node's own disk, like '/local' or '$TMPDIR'.")
    return None if text.strip().lower() in ("", "none", "off", "false") else text.strip()


def _best(value: Any) -> Best:
    if isinstance(value, str):
        match = re.fullmatch(r"(?s)(?P<metric>.+?)(?::(?P<mode>min|max))?(?::(?P<n>[0-9]+))?", value, re.IGNORECASE)
        value = {key: part for key, part in match.groupdict().items() if part} if match else {}
    if not isinstance(value, Mapping):
        return value
    check_keys(value, ["metric", "n", "mode"], "key of `best`")
    mode: Any = str(value["mode"]).strip().lower() if "mode" in value else None
    return Best(value.get("metric", ""), value.get("n", 1), mode)


def _interval(value: Any, setting: str) -> Interval:
    """A bare number counts steps."""
    if isinstance(value, int | float) or hasattr(value, "__index__") or re.fullmatch(r"[-+\d\s._,e]*", str(value)):
        return Interval(steps=parse_count(value, setting))
    with suppress(ValueError):
        seconds = parse_duration(value, setting)
        if seconds:
            return Interval(seconds=seconds)
    raise ValueError(f"{setting}={value!r} must be a number of steps, or a duration like '15m' or '1h30m'.")


def _signals(value: Any, setting: str) -> tuple[signal.Signals, ...]:
    known = {name: one for name, one in signal.Signals.__members__.items() if name not in ("SIGKILL", "SIGSTOP")}
    known |= {str(int(one)): one for one in known.values()}
    names = [str(one).strip().upper() for one in _listed(value) if str(one).lower() != "none"]
    names = [name if name.isdecimal() else "SIG" + name.removeprefix("SIG") for name in names]
    for name in names:
        if name not in known:
            raise ValueError(f"{setting}: {name!r} is not a signal that can be caught, like 'SIGTERM' or 'SIGUSR1'.")
    return tuple(dict.fromkeys(known[name] for name in names))


def _compression(value: Any, setting: str) -> str:
    text = str(value).strip().lower()
    if text not in get_args(Compression):
        raise ValueError(f"{setting}={value!r} must be 'auto', 'max' or 'none'.")
    return text


def _switch(value: Any, setting: str) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{setting}={value!r} must be true or false.")
    return text in ("true", "yes", "on", "1")


def _step_name(value: Any, setting: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"([^{}/\x00\ud800-\udfff]+_)?\{(:0[0-9]{1,2}d?)?\}", value):
        raise ValueError(f"{setting}={value!r} must be like '{{}}', '{{:08}}' or 'checkpoint_{{}}'.")
    return value


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return [] if value is None else [value]


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "keep": parse_keep,
    "save_every": _interval,
    "host_budget": _budget,
    "device_budget": _budget,
    "scratch": _folder,
    "scratch_budget": _budget,
    "memory_limit": parse_size,
    "signals": _signals,
    "grace": parse_duration,
    "compression": _compression,
    "link_unchanged": _switch,
    "lock_timeout": parse_duration,
    "host_timeout": parse_duration,
    "step_name": _step_name,
}
SETTINGS = list(_PARSERS)
