"""Restoring a checkpoint inside the memory budget, with or without a Keeper."""

import logging
from collections.abc import Sequence
from typing import Any

import jax

from ckptkeeper.config.settings import Settings
from ckptkeeper.format.foreign.safetensors import SafetensorsCheckpoint
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.format.selecting import Rename
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.restoring import filling, fitting, initial
from ckptkeeper.restoring.matching import ArrayPlan, Options
from ckptkeeper.restoring.progress import progress_bar
from ckptkeeper.restoring.request import Request, Sources
from ckptkeeper.restoring.targets import Target
from ckptkeeper.run.opening import StepChoice, locate, read_folder, read_step, step_number
from ckptkeeper.run.run import Run
from ckptkeeper.storage import Location, open_store
from ckptkeeper.units import Size

log = logging.getLogger("ckptkeeper")

_ALONE = Cluster()
_own_writers: set[str] = set()


def load(
    path: Location,
    target: Any = None,
    *,
    step: StepChoice = None,
    subtree: str | None = None,
    rename: Rename = None,
    shardings: Any = None,
    partial: bool = False,
    cast: bool = False,
    dtype: Any = None,
    numpy: bool = False,
    in_place: bool = False,
    host_budget: Size = "auto",
    memory_limit: Size | None = None,
) -> Any:
    """Returns a saved state, without a Keeper. It works beside a live trainer, and on read-only storage.

    Args:
        path: A run, a step or an item, written by ckptkeeper, Orbax or Flax; a safetensors file; or the folder of a
            Hugging Face model.
        target: A state, real or abstract, whose structure the result takes. Without one, dicts and lists.
        step: For a run: a number, "latest" (the default) or "best".
        subtree: Restores only what is below a path such as "params/llm". The target describes that part.
        rename: Maps stored paths, with keys joined by "/", to the target's. It is a function, or a dict from regular
            expressions, which must match a whole path, to paths that may refer to their groups.
        shardings: One sharding, or a tree of them that is a prefix of the state.
        partial: Skips stored leaves that the target lacks, and keeps the target's leaves that were not stored.
        cast: Converts leaves to the target's dtypes.
        dtype: Converts floating-point arrays to this dtype.
        numpy: Returns NumPy arrays.
        in_place: Overwrites the target's NumPy arrays and deletes its JAX arrays, so that no second state is held.
        host_budget: A ceiling on the host memory that reading takes.
        memory_limit: A cap on the job's total memory, on top of the limits that are detected.

    Returns:
        The state. If the step has several items, an `Items`, unless the target is a dict.

    Raises:
        NoCheckpoint: There is no such run, step, item or subtree.
        StateMismatch: The target does not match the saved state. It lists every difference.
        DamagedCheckpoint: The step is damaged. `load` never falls back to an older one.
        InsufficientMemory: The state does not fit on the host or on its devices.

    Example::

        params = ck.load("runs/base", step="best", subtree="params", dtype=jnp.bfloat16)
    """
    store, folder, item = locate(open_store(path))
    preflight = Preflight(store, Settings.parse({"host_budget": host_budget, "memory_limit": memory_limit}))
    options, outline, run = (
        Options(shardings, partial, cast, dtype, numpy, in_place, rename),
        Target(target),
        Run(store),
    )
    may_differ = folder is None and step in (None, "latest", "best") and _may_change_between_processes(run)

    def read(checkpoint: Checkpoint) -> Any:
        return restore(checkpoint, outline, options, preflight, item=item, subtree=subtree, may_differ=may_differ)

    if folder is None:
        return read_step(run, step, read).value
    if step not in (None, "latest", step_number(folder)):
        raise ValueError(f"{store.path(folder)} is a single step, so step={step!r} cannot be chosen from it.")
    return read_folder(run, folder, read)


def note_own_writer(run: Run) -> None:
    """Records that the run's present writer belongs to this job, though perhaps to another of its processes."""
    writer = run.writer()
    if writer:
        _own_writers.add(writer.key)


def _may_change_between_processes(run: Run) -> bool:
    """This job's own Keeper cannot begin a save while one of its processes is in `load`, but it can finish one."""
    is_alone = not jax.distributed.is_initialized() or jax.process_count() == 1
    writer = None if is_alone else run.writer()
    return writer is not None and (writer.key not in _own_writers or _is_saving(run))


def _is_saving(run: Run) -> bool:
    listing = run.listing()
    return any(not listing.steps or left.step > listing.steps[-1].step for left in listing.leftovers)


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
    may_differ: bool = False,
) -> Any:
    """Matches `target` against an open checkpoint, and reads the result.

    When `resuming`, the target is an initial state, which gives up its JAX arrays if two states do not fit.
    The processes of `cluster` share the checking of the files that are not chunks, so they must share their errors.
    If their checkpoints `may_differ`, no array may span processes.
    """
    path, foreign, flat = checkpoint.path, not checkpoint.checksummed, isinstance(checkpoint, SafetensorsCheckpoint)
    checkpoint.copies = preflight.scratch.copies() if preflight.scratch else None
    request = Request(
        path,
        checkpoint.items,
        target,
        options,
        item=item,
        subtree=subtree,
        resuming=resuming,
        foreign=foreign,
        flat=flat,
    )
    if may_differ and any(plan.sharding and not plan.sharding.is_fully_addressable for plan in request.arrays):
        raise ValueError(
            f"{checkpoint.store.url} is being written, so the processes of this job might each choose another step. "
            "Give them all the same step=NUMBER, or use Keeper.restore, which makes them agree."
        )
    _report_gaps(path, request, resuming)
    if resuming:
        for slot in (plan.slot for plan in request.arrays):
            if slot and not (options.in_place and slot.kind == "numpy"):
                slot.release()
        missing = initial.new_leaves(target, request.missing, options.shardings)
    else:
        missing = {leaf_path: slot.value() for leaf_path, slot in request.missing.items()}
    # A step is fit to resume from only if the items that no state holds are intact too.
    files = [key for key, _ in checkpoint.files(checkpoint.items if resuming else request.items)]
    own_files = files[cluster.process :: cluster.processes]
    arrays = _read(checkpoint, request.arrays, own_files, preflight, options.in_place, resuming)
    return request.result(Sources(checkpoint, arrays, missing))


def _read(
    checkpoint: Checkpoint,
    plans: list[ArrayPlan],
    files: list[str],
    preflight: Preflight,
    in_place: bool,
    resuming: bool,
) -> dict[ArrayPlan, Any]:
    """Makes room for the arrays and reads them. If that fails, a note on the error says what became of the target."""
    path = checkpoint.path
    destinations = fitting.numpy_destinations(plans) if in_place else {}
    demand = fitting.demand(checkpoint, plans, destinations)
    projection = preflight.restore(path, demand)
    refusal = projection.refusal or fitting.device_refusal(path, plans)
    if destinations:  # what is overwritten cannot be had back, so the step is checked first
        filling.check_arrays(checkpoint, plans, files, projection)
    changes = []
    try:
        deleted = fitting.delete_jax_targets(plans) if in_place or (resuming and refusal) else 0
        if deleted:
            if not in_place:
                log.info("There is no room for two states, so the JAX arrays that resume was given are deleted.")
            changes.append(f"{deleted} of the target's JAX arrays were deleted to make room.")
            projection = preflight.restore(path, demand)
            refusal = projection.refusal or fitting.device_refusal(path, plans)
        if refusal:
            raise refusal
        if destinations:
            changes.append("The target's NumPy arrays may be partly overwritten.")
        with progress_bar("Restoring", demand.bytes) as advance:
            return filling.read_arrays(checkpoint, plans, files, destinations, projection, advance)
    except BaseException as error:
        for change in changes:
            error.add_note(change)
        raise


def _report_gaps(path: str, request: Request, resuming: bool) -> None:
    """Logs what the result will lack. Loading only a part of a step is no cause for a warning."""
    if request.missing or request.unused:
        unfilled = _counted([repr("/".join(leaf_path)) for leaf_path in request.missing])
        log.log(
            logging.WARNING if request.missing or resuming else logging.INFO,
            "%s is restored in part. Arrays read: %d. Left as in the target: %s. Saved but not used: %s.",
            path,
            len(request.arrays),
            unfilled,
            _counted(request.unused),
        )
    displaced = sum(plan.lost_its_devices for plan in request.arrays)
    if displaced:
        log.warning(
            "%d arrays of %s were saved on other devices, and go to the default device. Pass shardings= to place them.",
            displaced,
            path,
        )


def _counted(names: Sequence[str]) -> str:
    shown = [*names[:5], "..."] if len(names) > 5 else names
    return f"{len(names)} ({', '.join(shown)})" if names else "0"
