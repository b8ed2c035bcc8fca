"""`ckptkeeper.save`: a state in memory as one checkpoint, or as safetensors."""

import os
from typing import Any

import jax

from ckptkeeper.config.settings import Settings
from ckptkeeper.exporting.export import Export
from ckptkeeper.format import chunks, grid
from ckptkeeper.format.contents import Leaf
from ckptkeeper.format.foreign.recognizing import SUFFIX
from ckptkeeper.format.reading import Take
from ckptkeeper.format.selecting import Rename
from ckptkeeper.hosts.cluster import Cluster, join_cluster
from ckptkeeper.memory.projection import SMALLEST_CHUNK, Demand
from ckptkeeper.restoring.progress import progress_bar
from ckptkeeper.run.opening import open_step
from ckptkeeper.saving.cutting import cut_state
from ckptkeeper.saving.destination import Destination
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.standalone import start_save
from ckptkeeper.storage import Location, open_store
from ckptkeeper.units import Size

_PATIENCE_SECONDS = 6 * 3600.0  # the other processes wait while the first writes the whole file


def save(
    path: Location,
    state: Any,
    *,
    overwrite: bool = False,
    host_budget: Size = "auto",
    subtree: str | None = None,
    dtype: Any = None,
    rename: Rename = None,
    max_shard_size: Size | None = None,
) -> None:
    """Writes one checkpoint with no run round it, and returns once it is durable.

    In a job of several processes, all must call it.

    Args:
        path: A new folder, which stock Orbax can read too, or a file that ends in ".safetensors". It may be a URL.
        state: A pytree, or `Items`. In safetensors, a tensor's name is its keys joined by ".".
        overwrite: Replaces a checkpoint at `path`, once the new one is whole. A run, its steps and folders of other
            files are never replaced.
        host_budget: A ceiling on the host memory that writing takes.
        subtree: For safetensors: writes only what is below a path such as "params".
        dtype: For safetensors: converts floating-point arrays to this dtype.
        rename: For safetensors: maps the state's paths to tensors' names, as in `load`.
        max_shard_size: For safetensors: splits a larger export into shards with an index, as Hugging Face does.

    Raises:
        StepExists: Something is at `path` already.
        StateMismatch: The state cannot be stored. It lists every leaf at fault.
        InsufficientMemory, InsufficientDisk: The save does not fit.

    Example::

        ck.save("exports/averaged", jax.tree.map(lambda a, b: (a + b) / 2, first, second))
        ck.save("exports/model.safetensors", state, subtree="params", dtype=jnp.bfloat16)
    """
    options: dict[str, Any] = {"subtree": subtree, "dtype": dtype, "rename": rename, "max_shard_size": max_shard_size}
    if os.fspath(path).endswith(SUFFIX):
        _export(Export(path, overwrite=overwrite, host_budget=host_budget, **options), state, host_budget)
        return
    for name in (name for name, value in options.items() if value is not None):
        raise ValueError(
            f"{name}= is only for a path that ends in {SUFFIX}. Change the state itself before you save it."
        )
    _save_folder(path, state, overwrite, host_budget)


def _save_folder(path: Location, state: Any, overwrite: bool, host_budget: Size) -> None:
    destination, settings = Destination(open_store(path)), Settings.parse({"host_budget": host_budget})
    with progress_bar("Saving", FlatState(state).nbytes // jax.process_count()) as advance:
        start_save(destination, state, settings, overwrite=overwrite, background=False, progress=advance).wait()


def _export(export: Export, state: Any, host_budget: Size) -> None:
    cluster, flat = join_cluster(_PATIENCE_SECONDS), FlatState(state)
    if any(array.is_global for array in flat.arrays):
        _export_through_checkpoint(export, state, host_budget, cluster)
    else:
        cluster.on_primary("export", lambda: _export_own_arrays(export, flat))


def _export_own_arrays(export: Export, state: FlatState) -> None:
    jax.block_until_ready([array.value for array in state.arrays])
    items, own = cut_state(state, SMALLEST_CHUNK, 0, 1)
    by_cell = {(chunk.item, chunk.leaf.path, chunk.cell): chunk for chunk in own}

    def read_chunk(item: str, leaf: Leaf, cell: grid.Shape, buffer: chunks.ThreadBuffer, take: Take) -> None:
        chunk = by_cell[item, leaf.above + leaf.path, cell]
        file = buffer.take(chunk.size)
        chunk.fill(file)
        take(grid.region(cell, leaf.shape, leaf.chunk_shape), chunk.elements(file))

    try:
        demand = Demand(state.nbytes, len(state.arrays), fixed_chunk=SMALLEST_CHUNK).placed(0, state.uses_accelerator())
        export.write("The state", export.tensors("The state", items), read_chunk, demand)
    finally:
        for chunk in own:  # on the CPU backend, a view that lives on stops the next step from donating
            chunk.pieces = []


def _export_through_checkpoint(export: Export, state: Any, host_budget: Size, cluster: Cluster) -> None:
    """One process must write a file, and none holds all the arrays. So they meet on the storage."""
    store, folder = export.store, f".{export.name}.parts"
    cluster.on_primary("free", export.old_files)
    _save_folder(store.path(folder), state, True, host_budget)

    def convert() -> None:
        try:
            export.from_checkpoint(open_step(store, folder))
        finally:
            store.delete_tree(folder)

    cluster.on_primary("export", convert)
