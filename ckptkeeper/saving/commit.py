"""The last stage of a save: adding the step's metadata to what all processes wrote, and making it a step of the run."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptkeeper.run.layout import Record
from ckptkeeper.run.writer import Draft, Writer
from ckptkeeper.saving.assembly import Part, assemble
from ckptkeeper.saving.pipeline import Share


class OrbaxMetadata(NamedTuple):
    """JSON for stock Orbax's readers."""

    custom: Mapping[str, Any]
    metrics: Any
    """None stands for the step's flattened metrics."""


class Description(NamedTuple):
    """What a step holds besides arrays and files items."""

    json_files: dict[str, bytes]
    metrics: dict[str, float | None]
    for_orbax: OrbaxMetadata


def commit(writer: Writer, draft: Draft, own: Share, parts: list[Part], description: Description, began: float) -> None:
    """Runs on the primary process. Its `own` files are synced together with the metadata."""
    now, seconds = time.time(), time.monotonic() - began
    custom, metrics = description.for_orbax
    if metrics is None:
        metrics = {name: math.nan if value is None else value for name, value in description.metrics.items()}
    step = assemble(own.written.items, description.json_files, parts, metrics, custom, (now - seconds, now))
    record = Record(
        run_id=writer.run_id,
        step=draft.step,
        folder=draft.folder,
        token=draft.token,
        saved_at=now,
        items=step.item_bytes,
        contents_crc32c=step.contents_crc32c,
        save_seconds=seconds - own.written.avoidable_seconds,
        plain_bytes=sum(step.item_bytes.values()) + step.compression_gain,
        metrics=description.metrics,
        nan_leaves=step.nan_leaves,
        nonfinite=step.nonfinite,
        shared={item: {} for item in step.linkable_items},
    )
    writer.commit(draft, step.files, record, own.unsynced)
