"""Restoring a checkpoint inside the memory budget, with or without a Keeper."""

import logging
from typing import Any

from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import InsufficientMemory
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.restoring import filling, fitting
from ckptkeeper.restoring.matching import Options
from ckptkeeper.restoring.progress import progress_bar
from ckptkeeper.restoring.request import Request
from ckptkeeper.restoring.targets import Target
from ckptkeeper.run.opening import StepChoice, locate, read_folder, read_step, step_number
from ckptkeeper.run.run import Run
from ckptkeeper.storage import Location, open_store
from ckptkeeper.units import Size, format_size

log = logging.getLogger("ckptkeeper")

_ALONE = Cluster()


def load(
    path: Location,
    target: Any = None,
    *,
    step: StepChoice = None,
    subtree: str | None = None,
    shardings: Any = None,
    partial: bool = False,
    cast: bool = False,
    dtype: Any = None,
    numpy: bool = False,
    in_place: bool = False,
    host_budget: Size = "auto",
    memory_limit: Size | None = None,
) -> Any:
    """Restores without a Keeper: it takes no writer's lock, and works on read-only storage.

    Args:
        path: A run, a step or an item, written by ckptkeeper or by stock Orbax.
        target: A state, real or abstract, whose structure the result takes. Without one, dicts and lists.
        step: For a run: a number, "latest" (the default) or "best".
        subtree: Restores only what is below a path such as "params/llm". The target describes that part.
        shardings: One sharding, or a tree of them that is a prefix of the state.
        partial: Skips stored leaves that the target lacks, and keeps the target's leaves that were not stored.
        cast: Converts leaves to the target's dtypes.
        dtype: Converts floating-point arrays to this dtype.
        numpy: Returns NumPy arrays.
        in_place: Overwrites the target's NumPy arrays and deletes its JAX arrays, so that no second state is held.
        host_budget: A ceiling on the host memory that reading takes.
        memory_limit: A cap on the job's total memory, on top of the limits that are detected.
    """
    store, folder, item = locate(open_store(path))
    preflight = Preflight(store, Settings.parse({"host_budget": host_budget, "memory_limit": memory_limit}))
    options, wanted, run = Options(shardings, partial, cast, dtype, numpy, in_place), Target(target), Run(store)

    def read(checkpoint: Checkpoint) -> Any:
        return restore(checkpoint, wanted, options, preflight, item=item, subtree=subtree)

    if folder is None:
        return read_step(run, step, read).value
    if step not in (None, "latest", step_number(folder)):
        raise ValueError(f"{store.path(folder)} is a single step, so step={step!r} cannot be chosen from it.")
    return read_folder(run, folder, read)


def restore(
    checkpoint: Checkpoint,
    target: Target,
    options: Options,
    preflight: Preflight,
    cluster: Cluster = _ALONE,
    *,
    item: str | None = None,
    subtree: str | None = None,
    resuming: bool = False,
) -> Any:
    """When `resuming`, the target must cover the whole state, and gives up its memory if two states do not fit.

    The processes of `cluster` share the checking of the files that are not chunks, so they must share their errors.
    """
    request = Request(checkpoint, target, options, item, subtree, every_item=resuming)
    # A step is fit to resume from only if the items that no state holds are intact too.
    files = [key for key, _ in checkpoint.files(checkpoint.items if resuming else request.items)]
    arrays, in_place = request.wanted, options.in_place
    projection = preflight.restore(checkpoint.path, fitting.demand(checkpoint, arrays))
    if resuming and not in_place and (not projection.ok or fitting.device_shortfall(arrays)):
        log.info("There is no room for two states, so the restored one takes the memory of the one given to resume.")
        in_place = True
    if in_place:
        fitting.take_over_targets(arrays)
        projection = preflight.restore(checkpoint.path, fitting.demand(checkpoint, arrays))
    projection.check()
    if shortfall := fitting.device_shortfall(arrays):
        device, need, free = shortfall
        raise InsufficientMemory(
            f"Cannot restore {checkpoint.path}: it needs {format_size(need)} on {device}, and {format_size(free)} is "
            "free. Spread it with shardings=NamedSharding(mesh, PartitionSpec(...)) or a tree of those, or pass "
            "numpy=True."
        )
    if defaulted := sum(wanted.defaulted for wanted in arrays):
        log.warning(
            "%d arrays of %s were saved on other devices, and go to the default device. Pass shardings= to place them.",
            defaulted,
            checkpoint.path,
        )
    if request.absent:
        log.info("%s lacks %d of the target's leaves, which stay as they are.", checkpoint.path, len(request.absent))
    with progress_bar("Restoring", projection.demand.bytes) as advance:
        filling.read_arrays(checkpoint, arrays, files[cluster.process :: cluster.processes], projection, advance)
    return request.result()
