"""An export's files: naming them, refusing what would not fit, and making them appear only once all are whole."""

import errno
import io
import math
import os
import secrets
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import CheckpointError, InsufficientDisk, StepExists, StorageError
from ckptkeeper.exporting.tensors import Tensor, choose_tensors, float_name, in_shards
from ckptkeeper.exporting.writing import WINDOW, ReadChunk, write_file
from ckptkeeper.format.foreign.raw import RawCheckpoint
from ckptkeeper.format.foreign.recognizing import INDEX_SUFFIX, SHARD_NAME, SUFFIX
from ckptkeeper.format.foreign.safetensors import SafetensorsCheckpoint, encode_index
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.format.selecting import Rename, Renamer
from ckptkeeper.memory.preflight import Preflight, reading_demand
from ckptkeeper.memory.projection import Demand
from ckptkeeper.restoring.progress import progress_bar
from ckptkeeper.storage import Location, Store, join, open_store
from ckptkeeper.units import MiB, Size, format_size, parse_size

_MOST_MEMORY = 128 * MiB
_MOST_THREADS = 4
_METADATA = {"format": "pt"}
"""Transformers refuses a file that names no framework. The bytes are the same for all."""

_Write = Callable[[Path, list[Tensor]], None]


class Exported(NamedTuple):
    source: str
    files: list[str]
    tensors: int
    bytes: int


class Export:
    """Checks its arguments at once, and writes nothing until it is given a source."""

    def __init__(
        self,
        path: Location,
        *,
        subtree: str | None = None,
        dtype: Any = None,
        rename: Rename = None,
        max_shard_size: Size | None = None,
        overwrite: bool = False,
        host_budget: Size = "auto",
    ) -> None:
        # Split as text: resolving a symbolic link would write into what it points to, such as a download cache.
        folder, slash, self.name = os.fspath(path).rpartition("/")
        if not self.name.endswith(SUFFIX) or self.name == SUFFIX or SHARD_NAME.fullmatch(self.name):
            raise ValueError(f"{os.fspath(path)!r} must be a file's path like 'model{SUFFIX}', with no shard number.")
        self.store = open_store(folder or slash or ".")
        self._stem = self.name.removesuffix(SUFFIX)
        self._index, self._drafts = self._stem + INDEX_SUFFIX, f".{self.name}.draft-"
        self._subtree, self._dtype, self._renamer = subtree, float_name(dtype), Renamer(rename)
        self._shard_bytes = math.inf if max_shard_size is None else parse_size(max_shard_size, "max_shard_size")
        self._overwrite, self._settings = overwrite, Settings.parse({"host_budget": host_budget})

    def from_checkpoint(self, checkpoint: Checkpoint, item: str | None = None) -> Exported:
        sources = (
            {checkpoint.store.path(key) for key in checkpoint.keys} if isinstance(checkpoint, RawCheckpoint) else ()
        )
        if any(self.store.path(name) in sources for name in self.old_files(check=False)):
            raise ValueError(f"{self.store.path(self.name)} is the export's own source. Give another path.")
        tensors = self.tensors(checkpoint.path, checkpoint.items, item)
        demand = reading_demand(checkpoint, [(tensor.item, tensor.source) for tensor in tensors])
        is_safetensors = isinstance(checkpoint, SafetensorsCheckpoint)
        metadata = next(iter(checkpoint.items.values())).custom_metadata if is_safetensors else None
        return self.write(checkpoint.path, tensors, checkpoint.read_chunk, demand, metadata)

    def tensors(self, source: str, items: Any, item: str | None = None) -> list[Tensor]:
        return choose_tensors(source, items, item, self._subtree, self._renamer, self._dtype)

    def write(
        self,
        source: str,
        tensors: list[Tensor],
        read: ReadChunk,
        demand: Demand,
        metadata: dict[str, str] | None = None,
    ) -> Exported:
        """`demand` is what reading the tensors' chunks takes."""
        old, threads = self.old_files(), self._threads(source, demand)
        shards, size = in_shards(tensors, self._shard_bytes), _bytes(tensors)
        names = [f"{self._stem}-{at:05}-of-{len(shards):05}{SUFFIX}" for at in range(1, len(shards) + 1)]
        files = dict(zip(names if len(shards) > 1 else [self.name], shards, strict=True))
        homes = {tensor.written.name: name for name, shard in files.items() for tensor in shard}
        index = encode_index(homes, size) if len(shards) > 1 else None
        with progress_bar("Exporting", size) as advance, self._storage_errors():

            def write(path: Path, shard: list[Tensor]) -> None:
                write_file(path, shard, metadata or _METADATA, read, threads, advance)

            is_bucket = self.store.commits.missing_file(())  # a mounted one, too, may take only sequential writes
            (self._upload if is_bucket else self._write_locally)(files, index, old, write)
        written = [*files, *([self._index] if index else [])]
        for name in (name for name in old if name not in written):
            self.store.delete(name)
        return Exported(source, list(map(self.store.path, written)), len(tensors), size)

    def old_files(self, *, check: bool = True) -> list[str]:
        """The files of an earlier export of this name, its index first. With `check`, raises unless they may go."""
        entries = {entry.name: entry for entry in self.store.entries("")}
        shards = [name for name in entries if (match := SHARD_NAME.fullmatch(name)) and match["stem"] == self._stem]
        old = [name for name in (self._index, self.name, *sorted(shards)) if name in entries]
        if check and any(entries[name].is_folder for name in old):
            raise StepExists(f"A folder is in the way of {self.store.path(self.name)}. Give another path.")
        if check and old and not self._overwrite:
            raise StepExists(
                f"{self.store.path(old[0])} exists. Give another path, or to replace it, overwrite=True (--overwrite)."
            )
        return old

    def _threads(self, source: str, demand: Demand) -> int:
        budget = self._settings.host_budget
        settings = replace(self._settings, host_budget=_MOST_MEMORY if budget == "auto" else min(budget, _MOST_MEMORY))
        demand = replace(demand, fixed_chunk=demand.fixed_chunk + WINDOW)
        projection = replace(Preflight(self.store, settings).restore(source, demand), action="export")
        projection.check()
        return min(projection.threads, _MOST_THREADS)

    def _write_locally(
        self, files: dict[str, list[Tensor]], index: bytes | None, old: list[str], write: _Write
    ) -> None:
        store, folder = self.store, self._drafts + secrets.token_hex(6)
        for entry in store.entries(""):
            if entry.name.startswith(self._drafts) and entry.is_folder:  # a killed export's
                store.delete_tree(entry.name)
        _require_room(store, sum(map(_bytes, files.values())))
        drafts = {name: join(folder, str(at)) for at, name in enumerate([*files, *([self._index] if index else [])])}
        try:
            for name, draft in drafts.items():
                store.write(draft, b"" if name in files else index or b"")
                if name in files:
                    write(Path(store.path(draft)), files[name])
            store.sync(list(drafts.values()))
            if index and self._index in old:  # or a kill would leave it in front of a mixture of old and new shards
                store.delete(self._index)
                store.sync([])
            for name, draft in drafts.items():
                os.replace(store.path(draft), store.path(name))
            store.sync([])
        finally:
            with suppress(CheckpointError):
                store.delete_tree(folder)

    def _upload(self, files: dict[str, list[Tensor]], index: bytes | None, old: list[str], write: _Write) -> None:
        """An object is written from start to end, so each shard is put together in the temporary folder first."""
        store, added = self.store, []
        if self._index in old and any(name in old for name in files if name != self.name):
            raise StepExists(
                f"The shards of {store.path(self._index)} have the names of the new ones, so in a bucket a failure "
                "would lose both exports. Give another path, or delete the old one first."
            )
        with tempfile.TemporaryDirectory(prefix="ckptkeeper-") as scratch:
            advice = "It is put together there for the bucket: set TMPDIR to a larger disk, or choose smaller shards."
            _require_room(open_store(scratch), max(map(_bytes, files.values())), advice)
            try:
                for name, shard in files.items():
                    draft = Path(scratch, "shard")
                    draft.write_bytes(b"")
                    write(draft, shard)
                    with draft.open("rb") as file:
                        store.replace_from(name, file, draft.stat().st_size)
                    added += [name] if index else []
            except BaseException:
                with suppress(CheckpointError):
                    for name in added:
                        store.delete(name)
                raise
        if index:
            store.replace_from(self._index, io.BytesIO(index), len(index))

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = InsufficientDisk if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageError
            raise kind(
                f"{self.store.path(self.name)} could not be written: {error}. Check the free space and permissions."
            ) from error


def _bytes(tensors: Collection[Tensor]) -> int:
    return sum(tensor.written.nbytes for tensor in tensors)


def _require_room(store: Store, size: int, advice: str = "Free some space, or use another folder.") -> None:
    free = store.space().bytes
    if free is not None and size > free:
        raise InsufficientDisk(
            f"The export needs {format_size(size)} in {store.url}, and {format_size(free)} is free. {advice}"
        )
