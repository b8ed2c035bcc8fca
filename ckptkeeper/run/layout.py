"""The names and documents of a run folder. docs/format.md describes them."""

import re
import secrets
from typing import Annotated, Any

import msgspec

MANIFEST = "ckptkeeper.json"
RECORD = "ckptkeeper-step.json"
PIN = "ckptkeeper-pinned"
RULE_PIN = "kept by Orbax's "
"""Starts the note of a pin that the stand-in manager made for a rule, and may release."""

PRIVATE = ".ckptkeeper"
RUN_ID = f"{PRIVATE}/run-id"
LOCKS = f"{PRIVATE}/locks"
ASIDE = f"{PRIVATE}/aside"

TEMPORARY = ".orbax-checkpoint-tmp"
_TOKEN_DIGITS = 24  # far longer than stock Orbax's counter, so the two are never confused

STEP_NAME = re.compile(r"(?:(?P<prefix>.+)_)?(?P<step>[0-9]{1,19})")
SHADOW_NAME = re.compile(rf"(?P<folder>.+){re.escape(TEMPORARY)}-(?P<token>[0-9]{{{_TOKEN_DIGITS}}})")
MANIFEST_DRAFT = re.compile(rf"{re.escape(MANIFEST)}\.[0-9a-f]{{12}}\.draft")

ItemName = Annotated[str, msgspec.Meta(pattern=r"^(?!\.\.?$)[^/\x00]+$")]


class Manifest(msgspec.Struct):
    run_id: str
    policy: dict[str, Any] | None = None
    steps: list[int] = []
    """An index of the steps that the run owns. The records are the truth, and this is rebuilt from them."""
    ignored: list[str] = []
    """Names in the folder that look like checkpoints, and that `rewind(0)` chose to start afresh beside."""


class Record(msgspec.Struct, omit_defaults=True):
    run_id: str
    step: int
    folder: str
    """The name it was saved under. A copy under another name is not the run's to delete."""
    token: Annotated[str, msgspec.Meta(pattern=rf"^[0-9]{{{_TOKEN_DIGITS}}}$")]
    saved_at: float
    items: dict[ItemName, int]
    contents_crc32c: int | None = None
    """None for a step that stock Orbax wrote."""
    save_seconds: float | None = None
    """Less the time that an urgent save would not have spent compressing."""
    plain_bytes: int | None = None
    """Its size without compression, which with `save_seconds` tells how long a save of some state will take."""
    metrics: dict[str, float | None] = {}
    nan_leaves: int | None = None
    """How many leaves hold NaN. None for a step that stock Orbax wrote."""
    nonfinite: dict[str, tuple[int, int]] | None = None
    """By name, the level (`INFINITE` or `NAN`) and the bytes of leaves that are not finite. Early records lack it."""
    shared: dict[str, dict[str, int]] = {}
    """Its keys are the items whose files may be hard links. Its values are not used: the disk says what is shared."""
    dropped_items: list[ItemName] = []


def number_of(folder: str) -> int:
    """Returns the number in a step's name."""
    return int(folder.rpartition("_")[2])


def series_of(folder: str) -> str:
    """Returns the prefix of a step's name, or of a `step_name` template. It is empty for a plain number."""
    return folder.rpartition("_")[0]


def final_name(temporary: str) -> str:
    """Returns the name of the folder that a temporary folder stands for."""
    return temporary.partition(TEMPORARY)[0]


def new_token() -> str:
    return f"{secrets.randbelow(10**_TOKEN_DIGITS):0{_TOKEN_DIGITS}}"


def shadow(folder: str, token: str) -> str:
    """Returns the temporary name under which a step is built, and deleted. Stock Orbax skips such names."""
    return f"{folder}{TEMPORARY}-{token}"
