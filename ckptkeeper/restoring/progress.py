"""A progress bar for long reads. It shows only on a terminal, and only once a read has proved long."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptkeeper.units import printable


@contextmanager
def progress_bar(title: str, total: int, delay: float = 1.0) -> Iterator[Callable[[int], object]]:
    """Yields a function that any thread may call with the bytes that it has just read."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn())
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(printable(title), total=total)
    timer = threading.Timer(delay, bar.start)
    timer.start()
    try:
        yield lambda size: bar.advance(task, size)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
