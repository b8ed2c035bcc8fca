"""Writing a state's items into a folder, within a budget. It knows nothing of runs, locks or retention."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ckptkeeper.arrays.side_files import store_files
from ckptkeeper.saving import staging
from ckptkeeper.saving.assembly import Part, rows_of
from ckptkeeper.saving.capture import capture
from ckptkeeper.saving.compressing import Speeds
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.links import Links
from ckptkeeper.saving.plan import Budget, plan
from ckptkeeper.saving.write import Written, write
from ckptkeeper.storage import Store, join
from ckptkeeper.storage.scratch import Filling, copy_name

Files = dict[str, tuple[int, int]]
"""The size and checksum of each file, by its key in the folder."""


class Share(NamedTuple):
    """One process's share of a step."""

    part: Part
    """For `assembly.assemble`, which makes the step's metadata from the parts of all processes."""
    unsynced: list[str]
    written: Written


def write_items(
    state: FlatState,
    store: Store,
    folder: str,
    budget: Budget,
    job: Job,
    *,
    process: int = 0,
    processes: int = 1,
    links: Links | None = None,
    write_more: Callable[[], Files] | None = None,
    allocate: staging.Allocator = staging.allocate_fresh,
    speeds: Speeds | None = None,
    scratch: Filling | None = None,
) -> Share:
    """Runs the stages `plan`, `capture` and `write` for this process's share of `state`.

    The callbacks of files items, and `write_more`, run first, on the thread that started `job`. That thread is
    released as soon as nothing depends on its arrays.
    """
    job.check()
    files: Files = {}
    for item, callback in state.writers.items():
        if process == 0 or callback.every_process:
            files |= job.ask_caller(partial(store_files, store, folder, item, callback))()
    if write_more:
        files |= job.ask_caller(write_more)()
    planned = plan(state, folder, budget, job, process, processes, links)
    if scratch:
        scratch.keep(copy_name(chunk.key, chunk.stored_size, chunk.checksum) for chunk in planned.linked)
    with capture(planned, job, allocate, scratch) as captured:
        written = write(captured, store, folder, job, process, speeds or Speeds(), scratch)
    own = [*written.linked, *written.chunks]
    part = Part(rows_of(own), files, links.written(folder) if links else [])
    keys = [*files, *written.keys, *(chunk.key for chunk in written.linked)]
    return Share(part, [join(folder, key) for key in keys], written)
