"""Reading every byte of one step, and collecting what is wrong with it. Takes no lock, and writes nothing."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from ckptkeeper.cli.finding import step_at
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import CheckpointError, DamagedCheckpoint
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import label
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import Preflight, reading_demand
from ckptkeeper.restoring.progress import progress_bar
from ckptkeeper.run.opening import Located, open_step
from ckptkeeper.run.retention import Step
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


def check_step(place: Located, step: Step | None, title: str) -> Finding:
    assert place.folder is not None
    size, problems = step.size if step else 0, []
    verdict: Verdict
    try:
        checkpoint = open_step(place.store, place.folder)
        items = [name for name in checkpoint.items if place.item in (None, name)]
        reads = _reads(checkpoint, items)
        size = size if step and not place.item else sum(read.bytes for read in reads)
        demand = reading_demand(checkpoint, checkpoint.arrays(place.item))
        projection = Preflight(place.store, Settings()).restore(checkpoint.path, demand)
        projection.check()
        problems = _carry_out(reads, projection.threads, title)
        verdict = "damaged" if problems else "intact" if checkpoint.checksummed else "unchecksummed"
    except CheckpointError as error:
        problems = [Problem(None, str(error))]
        verdict = "damaged" if isinstance(error, DamagedCheckpoint) else "unchecked"
    if problems and step and ((now := step_at(place)) is None or now.thinned != step.thinned):
        verdict, problems = "pruned", []
    path = place.store.path(join(place.folder, place.item or ""))
    return Finding(step.step if step else None, path, verdict, size, problems)


def _reads(checkpoint: Checkpoint, items: list[str]) -> list[_Read]:
    buffer, reads = chunks.ThreadBuffer(), []
    for item in items:
        if checkpoint.items[item].kind == "json" and not checkpoint.checksummed:
            reads.append(_Read(None, 0, partial(checkpoint.read_json, item)))
        for _, leaf in checkpoint.arrays(item):
            name, cells = label(item, leaf.path), list(grid.cells(grid.whole(leaf.shape), leaf.chunk))
            read = partial(checkpoint.read_chunk, item, leaf, buffer=buffer, take=lambda *_: None)
            reads += [_Read(name, leaf.nbytes // len(cells), partial(read, cell)) for cell in cells]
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
