"""Saving one checkpoint with no run round it."""

import json
import logging
import os
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from ckptkeeper.arrays.items import Items, Tree
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import InsufficientDisk, StateMismatch
from ckptkeeper.format import bare
from ckptkeeper.format.checksums import crc32c, encode_document
from ckptkeeper.format.contents import CONTENTS, DEFAULT_ITEM, Contents, label
from ckptkeeper.format.orbax_files import SIGNATURE, STEP_METADATA
from ckptkeeper.hosts.cluster import join_cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.run.layout import RECORD, Record
from ckptkeeper.run.writer import Draft
from ckptkeeper.saving import staging, uniformity
from ckptkeeper.saving.assembly import Part, assemble
from ckptkeeper.saving.demand import demand_of, fit_on_disk
from ckptkeeper.saving.destination import Destination
from ckptkeeper.saving.encoding import Encoding
from ckptkeeper.saving.flattening import FlatState
from ckptkeeper.saving.job import Job
from ckptkeeper.saving.pipeline import Share, write_items
from ckptkeeper.saving.placement import Room
from ckptkeeper.saving.plan import Budget
from ckptkeeper.storage import MARKER, Store, join, useful_threads
from ckptkeeper.threads import map_parallel

log = logging.getLogger("ckptkeeper")

_started: WeakValueDictionary[tuple[int, str], "PendingSave"] = WeakValueDictionary()
"""By process and URL: a forked child has none of its parent's threads."""


def start_save(
    destination: Destination,
    state: Any,
    settings: Settings,
    *,
    overwrite: bool = False,
    custom_metadata: Mapping[str, Any] | None = None,
    background: bool = True,
    progress: Callable[[int], object] | None = None,
) -> "PendingSave":
    """Like `ckptkeeper.save` to a folder, but returns once `state` may be changed or donated.

    Args:
        state: A pytree, `Items`, or a `Tree`, which is a bare item with a handler's name and metadata of its own.
        custom_metadata: JSON for the checkpoint's `_CHECKPOINT_METADATA`.
        background: Whether to spend the budget on copies, so as to return early.
        progress: Is told how many bytes of the state each written file holds.
    """
    earlier = _started.get((os.getpid(), destination.url))
    if earlier:  # or this save would clear its files, as if it had been killed
        earlier.join()
    pending = PendingSave(destination, settings, custom_metadata or {}, not isinstance(state, Items))
    pending.start(Items(default=state) if isinstance(state, Tree) else state, overwrite, background, progress)
    _started[os.getpid(), destination.url] = pending
    return pending


class PendingSave:
    """A save that may still be writing. The program does not exit before it has ended."""

    def __init__(self, destination: Destination, settings: Settings, custom: Mapping[str, Any], is_bare: bool) -> None:
        self._destination, self._settings, self._is_bare = destination, settings, is_bare
        self._custom_metadata = json.loads(json.dumps(custom))  # a copy: the caller may change its own
        self._cluster = join_cluster(settings.host_timeout)
        self._waiting_threads: set[int] = set()
        self._job = Job(self._waiting_threads)
        self._error: BaseException | None = None
        self._is_done = False

    def done(self) -> bool:
        return self._is_done

    def join(self) -> None:
        self._job.join()

    def wait(self) -> None:
        """Returns once the checkpoint is durable, or raises what went wrong."""
        self.join()
        if self._error:
            raise self._error

    def start(self, state: Any, overwrite: bool, background: bool, progress: Callable[[int], object] | None) -> None:
        cluster, destination = self._cluster, self._destination
        store, self._job.progress = destination.store, progress
        flat: FlatState
        budget: Budget

        def offer() -> tuple[int, dict[str, str]]:
            nonlocal flat, budget
            flat = self._flatten(state)
            preflight, encoding = Preflight(destination.store, self._settings), Encoding(self._settings.compression)
            demand = demand_of(flat, cluster.processes, encoding)
            projection = preflight.save(demand)
            if isinstance(projection.refusal, InsufficientDisk):
                projection = fit_on_disk(flat, demand, preflight, None, cluster)
            projection.check()
            room = Room(staging.without_padding(projection.staged_bytes) if background else 0)
            budget = Budget.of(projection, room, encoding)._replace(stalls_training=background)
            digests = uniformity.digests(flat) if cluster.processes > 1 else {}
            return budget.chunk_bytes, {"the checkpoint's name": destination.name, **digests}

        def begin(offers: list[Any]) -> tuple[Draft, int]:
            uniformity.require_uniform([digests for _, digests in offers])
            return destination.begin(overwrite), min(chunk_bytes for chunk_bytes, _ in offers)

        draft, chunk_bytes = cluster.agree("begin", offer, begin)
        if not self._job.run(lambda: self._run(flat, store, Draft(*draft), budget, chunk_bytes)):
            self.wait()

    def _flatten(self, state: Any) -> FlatState:
        flat = FlatState(state)
        flat.check_savable(self._destination.store, has_tracked=False)
        for array in flat.arrays if self._is_bare else ():
            if array.leaf.name.partition("/")[0] in ("", STEP_METADATA, CONTENTS, RECORD):
                raise StateMismatch(
                    f"{label(array.item, array.leaf.path)} cannot have a folder of its own, and nothing was written. "
                    "Save it in a dict, under another key."
                )
        self._job.wait_for_steps([array.value for array in flat.arrays])
        return flat

    def _run(self, flat: FlatState, store: Store, draft: Draft, budget: Budget, chunk_bytes: int) -> None:
        cluster, budget = self._cluster, budget._replace(chunk_bytes=chunk_bytes)
        store = bare.as_step(store, draft.files) if self._is_bare else store
        share: Share

        def write_share() -> Part:
            nonlocal share
            share = write_items(
                flat, store, draft.files, budget, self._job, process=cluster.process, processes=cluster.processes
            )
            store.sync(share.unsynced)
            return share.part

        def commit(parts: list[Any]) -> None:
            files, record = self._metadata(flat, share, msgspec.convert(parts, list[Part]), draft)
            files = {join(draft.files, key): data for key, data in files.items()}
            threads = useful_threads(store, len(files), sum(map(len, files.values())))
            map_parallel(lambda key: store.write(key, files[key]), list(files), threads)
            store.write(join(draft.files, RECORD), encode_document(record))  # last: it makes the rest readable
            store.sync([*files, join(draft.files, RECORD)])
            self._destination.publish(draft)

        try:
            cluster.agree("commit", write_share, commit)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the staged copy of the state
            error.add_note(f"This happened while {self._destination.url} was being saved.")
            self._error, flat.arrays = error, []
            if cluster.is_primary:
                self._destination.abort(draft)
            if self._job.released_at and not self._waiting_threads:  # nobody may ever call `wait`
                log.error("The save to %s failed: %s", self._destination.url, error)
        finally:
            self._is_done = True

    def _metadata(
        self, flat: FlatState, share: Share, parts: list[Part], draft: Draft
    ) -> tuple[dict[str, bytes], Record]:
        now, seconds = time.time(), time.monotonic() - self._job.began
        step = assemble(share.written.items, flat.files, parts, {}, self._custom_metadata, (now - seconds, now))
        files = _of_bare_item(step.files) if self._is_bare else step.files
        return files, Record(
            run_id="",
            step=0,
            folder=self._destination.name,
            token=draft.token,
            saved_at=now,
            items=step.item_bytes,
            contents_crc32c=crc32c(files[CONTENTS]),
            save_seconds=seconds,
            nan_leaves=step.nan_leaves,
            nonfinite=step.nonfinite,
        )


def _of_bare_item(step_files: dict[str, bytes]) -> dict[str, bytes]:
    """A bare item's metadata names one handler, and its marker is the commit's to write."""
    metadata = json.loads(step_files[STEP_METADATA])
    metadata["item_handlers"] = metadata["item_handlers"][DEFAULT_ITEM]
    files = step_files | {STEP_METADATA: json.dumps(metadata).encode() + SIGNATURE}
    contents = msgspec.json.decode(files[CONTENTS], type=Contents)
    contents.files[STEP_METADATA] = len(files[STEP_METADATA]), crc32c(files[STEP_METADATA])
    marker = join(DEFAULT_ITEM, MARKER)
    del files[marker], contents.files[marker]
    return files | {CONTENTS: msgspec.json.encode(contents)}
