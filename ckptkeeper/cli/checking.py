"""Reading every byte of one step, and collecting what is wrong with it. Takes no lock, and writes nothing."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Literal, NamedTuple

from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import CheckpointError, DamagedCheckpoint, NoCheckpoint
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import chunk_name, label
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import Preflight, reading_demand
from ckptkeeper.restoring.progress import progress_bar
from ckptkeeper.run.opening import Located, read_folder, read_step
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.storage import join
from ckptkeeper.threads import map_parallel

Verdict = Literal["intact", "damaged", "unchecksummed", "unchecked", "pruned"]


class Problem(NamedTuple):
    leaf: str | None
    """None for a file that belongs to no array."""
    fault: str
    """The first that was found."""
    chunks: int = 1


class Finding(NamedTuple):
    step: int | None
    path: str
    verdict: Verdict
    bytes: int
    problems: list[Problem]


class _Read(NamedTuple):
    leaf: str | None
    bytes: int
    run: Callable[[], object]


class _DamageFound(DamagedCheckpoint):
    """Raised, and not returned, so that `read_step` looks for another cause: a prune, or Git LFS."""

    def __init__(self, size: int, problems: list[Problem]) -> None:
        self.size, self.problems = size, problems


def check_step(
    place: Located, step: Step | None, title: str, settings: Settings | None = None, skip: Collection[str] = ()
) -> Finding:
    """Checks the step or item at `place`. `step` is its entry in the run's listing, if it has one.

    `skip` has the paths in the step of chunk files that are known to be good.
    """
    assert place.folder is not None
    run, check = Run(place.store), partial(_check, place.item, title, settings or Settings(), skip)
    size, problems = 0, []
    verdict: Verdict
    try:
        if step:
            verdict, size = read_step(run, step, check, hold=False).value
        else:
            verdict, size = read_folder(run, place.folder, check, hold=False)
    except _DamageFound as found:
        verdict, size, problems = "damaged", found.size, found.problems
    except NoCheckpoint:
        verdict = "pruned"
    except CheckpointError as error:
        verdict = "damaged" if isinstance(error, DamagedCheckpoint) else "unchecked"
        problems = [Problem(None, str(error))]
    if step and not (place.item and size):
        size = step.size
    path = place.store.path(join(place.folder, place.item or ""))
    return Finding(step.step if step else None, path, verdict, size, problems)


def _check(
    item: str | None, title: str, settings: Settings, skip: Collection[str], checkpoint: Checkpoint
) -> tuple[Verdict, int]:
    """Returns the verdict on an undamaged checkpoint, and the bytes that were read."""
    reads = _reads(checkpoint, [name for name in checkpoint.items if item in (None, name)], skip)
    size = sum(read.bytes for read in reads)
    demand = reading_demand(checkpoint, checkpoint.arrays(item))
    projection = Preflight(checkpoint.store, settings).restore(checkpoint.path, demand)
    projection.check()
    if problems := _carry_out(reads, projection.threads, title):
        raise _DamageFound(size, problems)
    return "intact" if checkpoint.checksummed else "unchecksummed", size


def _reads(checkpoint: Checkpoint, items: list[str], skip: Collection[str]) -> list[_Read]:
    buffer, reads = chunks.ThreadBuffer(), []
    for item in items:
        if checkpoint.items[item].kind == "json" and not checkpoint.checksummed:
            reads.append(_Read(None, 0, partial(checkpoint.read_json, item)))
        for _, leaf in checkpoint.arrays(item):
            name, cells = label(item, leaf.path), list(grid.cells(grid.whole(leaf.shape), leaf.chunk_shape))
            read = partial(checkpoint.read_chunk, item, leaf, buffer=buffer, take=lambda *_: None)
            wanted = [cell for cell in cells if not skip or join(item, chunk_name(leaf, cell)) not in skip]
            reads += [_Read(name, leaf.nbytes // len(cells), partial(read, cell)) for cell in wanted]
    reads += [_Read(None, size, partial(checkpoint.check_file, key)) for key, size in checkpoint.files(items)]
    return reads


def _carry_out(reads: list[_Read], threads: int, title: str) -> list[Problem]:
    with progress_bar(title, sum(read.bytes for read in reads), delay=0.2) as advance:

        def attempt(read: _Read) -> str | None:
            try:
                read.run()
            except DamagedCheckpoint as error:
                return str(error)
            finally:
                advance(read.bytes)
            return None

        faults = map_parallel(attempt, reads, threads)
    problems: dict[str, Problem] = {}
    for read, fault in zip(reads, faults, strict=True):
        if fault:
            known = problems.get(read.leaf or fault, Problem(read.leaf, fault, 0))
            problems[read.leaf or fault] = known._replace(chunks=known.chunks + 1)
    return list(problems.values())
