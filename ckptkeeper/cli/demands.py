"""What moving a state would take, judged from a checkpoint's metadata or from a size alone."""

from collections.abc import Iterable
from dataclasses import replace

from ckptkeeper.format import chunks
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.projection import ACCELERATOR_COPIES, Demand


def reading_demand(checkpoint: Checkpoint, items: Iterable[str]) -> Demand:
    """For reading the arrays without keeping them."""
    arrays = [leaf for item in items for leaf in checkpoint.items[item].leaves if leaf.is_array]
    largest = max((chunks.file_size(leaf.chunk, chunks.dtype_named(leaf.dtype)) for leaf in arrays), default=1)
    return Demand(
        bytes=sum(leaf.nbytes for leaf in arrays),
        leaves=len(arrays),
        resident=checkpoint.retained_bytes(largest),
        chunk_copies=checkpoint.chunk_copies,
        fixed_chunk=largest,
    )


def placed(demand: Demand, on_accelerator: bool) -> Demand:
    """For a state that is not in memory yet. On a CPU it needs room itself; elsewhere its chunks are copied twice."""
    if on_accelerator:
        return replace(demand, chunk_copies=demand.chunk_copies + ACCELERATOR_COPIES, cold_accelerator=True)
    return replace(demand, resident=demand.resident + demand.bytes)
