"""The Keepers that are open in this process: one for each run, and all closed at exit."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable

_open: dict[str, Callable[[], None]] = {}


def register(url: str, close: Callable[[], None]) -> None:
    # Exit handlers run last first, and ours must come before JAX's, which takes down the coordination service.
    atexit.unregister(close_all)
    atexit.register(close_all)
    _open[url] = close


def unregister(url: str) -> None:
    _open.pop(url, None)


def close_previous(url: str) -> None:
    """Opening a run again, as a notebook cell does, ends the Keeper that had it."""
    if close := _open.get(url):
        close()


def close_all() -> None:
    for url, close in reversed(list(_open.items())):
        try:
            close()
        except Exception:
            print(f"ckptkeeper: the last save to {url} FAILED.\n{traceback.format_exc()}", file=sys.stderr)


os.register_at_fork(after_in_child=_open.clear)
