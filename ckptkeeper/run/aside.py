"""The steps that a rewind or a fallback has moved out of a run, without deleting them."""

import re
import secrets
from contextlib import suppress
from typing import NamedTuple

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.run.documents import require_record
from ckptkeeper.run.layout import ASIDE, PIN, RECORD
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, join

_NAME = re.compile(r"(?P<step>[0-9]{1,19})-(?P<reason>[a-z]+)-(?P<whose>own|foreign)-[0-9a-f]+")


class Aside(NamedTuple):
    step: int
    folder: str
    reason: str
    deletable: bool
    """It is the run's own, and is not pinned."""


def new_aside_folder(step: int, reason: str, owned: bool) -> str:
    return join(ASIDE, f"{step}-{reason}-{'own' if owned else 'foreign'}-{secrets.token_hex(4)}")


def list_aside(store: Store) -> list[Aside]:
    found = []
    for entry in store.entries(ASIDE):
        match = _NAME.fullmatch(entry.name)
        if match and entry.is_folder and not entry.is_link:
            folder = join(ASIDE, entry.name)
            deletable = match["whose"] == "own" and not store.exists(join(folder, PIN))
            found.append(Aside(int(match["step"]), folder, match["reason"], deletable))
    return sorted(found)


def is_damaged_and_replaced(store: Store, aside: Aside, newest: Step) -> bool:
    """Returns whether a fallback passed over the step as damaged, and `newest` has been saved since."""
    if aside.reason != "fallback":
        return False
    with suppress(DamagedCheckpoint):
        record = require_record(store, aside.folder)
        # A fallback also moves thinned steps out of the way, and those are not damaged.
        return not record.dropped_items and record.saved_at < newest.saved_at
    with suppress(FileNotFoundError):
        return aside.step <= newest.step or store.modified(join(aside.folder, RECORD)) < newest.saved_at
    return False
