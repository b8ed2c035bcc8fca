"""The Keepers that are open in this process: one for each run, and all closed at exit."""

import atexit
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable

_open: dict[str, tuple[Callable[[], None], multiprocessing.util.Finalize]] = {}


def register(url: str, close: Callable[[], None]) -> None:
    """Arranges for `close` to be called at exit, or when the run is opened again."""
    # Exit handlers run newest first, and ours must come before JAX's, which shuts down the coordination service.
    atexit.unregister(close_all)
    atexit.register(close_all)
    # A child of `multiprocessing` runs these finalizers at exit, but no atexit handlers. They also run before
    # `multiprocessing` terminates the data workers, which ignore that for as long as a Keeper is open.
    _open[url] = close, multiprocessing.util.Finalize(None, close_all, exitpriority=0)


def unregister(url: str) -> None:
    if url in _open:
        _, finalizer = _open.pop(url)
        finalizer.cancel()


def close_previous(url: str) -> None:
    """Closes the Keeper that has this run open, if any. A notebook cell that is run again leaves one behind."""
    if url in _open:
        close, _ = _open[url]
        close()


def close_all() -> None:
    """Closes every open Keeper, newest first, and prints the errors that nobody is left to catch."""
    for url in reversed(list(_open)):
        try:
            close_previous(url)
        except Exception:
            print(f"ckptkeeper: the last save to {url} FAILED.\n{traceback.format_exc()}", file=sys.stderr)
