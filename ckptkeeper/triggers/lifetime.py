"""The Keepers that are open in this process: one for each run, and all closed at exit."""

import atexit
import ctypes
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable

_open: dict[str, tuple[Callable[[], None], multiprocessing.util.Finalize]] = {}
is_exiting = False
"""Whether the interpreter's exit is closing the Keepers."""


def register(url: str, close: Callable[[], None]) -> None:
    """Arranges for `close` to be called at exit, or when the run is opened again."""
    # Exit handlers run newest first, and ours must come before JAX's, which shuts down the coordination service.
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)
    # A child of `multiprocessing` runs these finalizers at exit, but no atexit handlers. They also run before
    # `multiprocessing` terminates the data workers, which ignore that for as long as a Keeper is open.
    _open[url] = close, multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)


def unregister(url: str) -> None:
    if url in _open:
        _, finalizer = _open.pop(url)
        finalizer.cancel()


def close_previous(url: str) -> None:
    """Closes the Keeper that has this run open, if any. A notebook cell that is run again leaves one behind."""
    if url in _open:
        close, _ = _open[url]
        close()


def is_failing() -> bool:
    """Whether an error, a Ctrl-C or an exit with a status other than 0 is on its way up, or has ended the program."""
    error = sys.exception() or (getattr(sys, "last_value", None) if is_exiting else None)
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def close_all() -> bool:
    """Closes every open Keeper, newest first. Prints the errors that nobody is left to catch, and returns if any."""
    has_failed = False
    for url in reversed(list(_open)):
        try:
            close_previous(url)
        except Exception:
            has_failed = True
            print(f"ckptkeeper: the last save to {url} FAILED.\n{traceback.format_exc()}", file=sys.stderr)
    return has_failed


def _close_at_exit() -> None:
    global is_exiting
    is_exiting = multiprocessing.parent_process() is None  # a child's uncaught error leaves no trace
    if close_all():
        # A scheduler must not take the job for done. Python's exit handlers cannot change the status, so this has
        # the C library call `_exit(1)`, after all of them have run.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
