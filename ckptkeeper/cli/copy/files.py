"""Copying the files of a checkpoint, or those beside a run's steps, and checking the copies."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from ckptkeeper.cli.checking import check_step
from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import DamagedCheckpoint, InsufficientDisk, StorageError
from ckptkeeper.format.orbax_files import STEP_METADATA, TREE_METADATA
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.memory.projection import LARGEST_CHUNK, Demand
from ckptkeeper.restoring.progress import progress_bar
from ckptkeeper.run.documents import read_record
from ckptkeeper.run.layout import PIN, PRIVATE, RECORD
from ckptkeeper.run.opening import Located
from ckptkeeper.storage import MARKER, File, Store, join
from ckptkeeper.storage.transfer import Advance, begin_alike, open_file
from ckptkeeper.threads import map_parallel
from ckptkeeper.units import MiB, format_size

_IN_ONE_PIECE = LARGEST_CHUNK + MiB  # a chunk has a header or a trailer
_SIGNS_OF_A_CHECKPOINT = (TREE_METADATA, STEP_METADATA, RECORD, MARKER)


class Copier:
    """Copies from one store to another. Files that are hard links to one another stay so, where they can."""

    def __init__(self, source: Store, destination: Store, settings: Settings) -> None:
        self._source, self._destination, self._settings = source, destination, settings
        self._copies: dict[tuple[int, int], str] = {}
        """By its identity, where each file with several links is in the destination."""
        self._checked: set[tuple[int, int] | None] = set()
        """The identities of those whose copies this process has read back."""
        self.written_bytes = 0

    def files_of(self, folder: str) -> list[File]:
        """Lists a checkpoint's files. Its marker is the commit's to write, and a draft is a rewrite under way."""
        files = self._source.walk(folder)
        drafts = join(folder, "ckptkeeper-")
        files = [file for file in files if not (file.key.startswith(drafts) and file.key.endswith(".draft"))]
        files = [file for file in files if file.key != join(folder, MARKER)]
        return [file._replace(size=self._source.size(file.key)) if file.is_link else file for file in files]

    def remember(self, folder: str) -> None:
        """Notes a step that is in both stores under one name, so that other steps can link to its files."""
        files = self.files_of(folder) if self._destination.can_link and self._source.can_link else []
        self._copies |= {file.identity: file.key for file in files if file.identity and file.links > 1}

    def require_room(self, files: Iterable[File]) -> None:
        can_link, free = self._destination.can_link, self._destination.space().bytes
        if free is None:
            return
        sizes = {(can_link and file.identity) or file.key: file.size for file in files}
        needed = sum(size for identity, size in sizes.items() if identity not in self._copies)
        if needed > free:
            raise InsufficientDisk(
                f"The copy needs {format_size(needed)}, and {self._destination.url} has {format_size(free)} free. "
                "Free some space, or name fewer steps."
            )

    def is_partial_copy(self, folder: str) -> bool:
        """Whether the destination's folder of this name holds nothing that the source's lacks."""
        there = self._destination
        sizes = {file.key: file.size for file in self.files_of(folder)}
        may_differ = (join(folder, PIN), join(folder, RECORD))
        files = [file for file in there.walk(folder) if file.size and file.key not in may_differ]

        def is_copy(file: File) -> bool:
            key, size = file.key, file.size
            return sizes.get(key) == size and begin_alike(self._source, key, there, key, size)

        return all(map_parallel(is_copy, files, self._threads(files)))

    def copy_checkpoint(self, folder: str, draft: str, title: str) -> None:
        """Durably fills the uncommitted folder `draft`, and reads it back."""
        files = self.files_of(folder)
        keys = {file.key: draft + file.key.removeprefix(folder) for file in files}
        threads = self._threads(files)
        with progress_bar(f"Copying {title}", sum(file.size for file in files), delay=0.2) as advance:
            sizes = map_parallel(lambda file: self._copy(file, keys[file.key], advance), files, threads)
        written = dict(zip(files, sizes, strict=True))
        self._destination.sync([*keys.values(), *self._mark_items(folder, draft, keys)])
        # The record has a checksum of its own, and an evaluator may have rewritten the source's by now.
        record = read_record(self._destination, draft)
        files = [file for file in files if file.key != join(folder, RECORD)]
        if record and record.contents_crc32c is not None:
            links = [file for file in files if not written[file] and file.identity in self._checked]
            self._check_checksums(folder, draft, title, {file.key.removeprefix(f"{folder}/") for file in links})
            self._checked.update(file.identity for file in files if file.links > 1)
            # What is left to compare is the step's metadata, and whatever someone has put beside its items.
            is_bare = join(folder, TREE_METADATA) in keys
            items = (f"{folder}/",) if is_bare else tuple(f"{folder}/{item}/" for item in record.items)
            files = [file for file in files if not file.key.startswith(items)]
        with progress_bar(f"Checking {title}", sum(file.size for file in files), delay=0.2) as advance:
            map_parallel(lambda file: advance(self._compare(file, keys[file.key])), files, threads)
        self.written_bytes += sum(sizes)

    def copy_loose_files(self, files: list[File]) -> tuple[int, list[str]]:
        """Copies the files that are new, or that have grown. Returns how many, and the keys of those that differ."""
        sizes = {file.key: file.size for top in _tops(files) for file in self._present(top)}

        def copy(file: File) -> bool | None:
            size = sizes.get(file.key)
            is_history = file.key.startswith(f"{PRIVATE}/")  # its files are rewritten as they grow
            if size is not None and not is_history and not self._begins_with_copy(file, size):
                return None
            if size != file.size:
                self._stream(file, file.key, lambda _: None)
                self._compare(file, file.key)
            advance(file.size)
            return size != file.size

        # A checkpoint among them must not look like one until its other files are there.
        stages: dict[int, list[File]] = {}
        for file in files:
            name = PurePosixPath(file.key).name
            stage = _SIGNS_OF_A_CHECKPOINT.index(name) if name in _SIGNS_OF_A_CHECKPOINT else -1
            stages.setdefault(stage, []).append(file)
        self.require_room(file._replace(identity=None) for file in files if sizes.get(file.key) != file.size)
        outcomes: dict[File, bool | None] = {}
        with progress_bar("Copying other files", sum(file.size for file in files), delay=0.2) as advance:
            for _, batch in sorted(stages.items()):
                # Nor ever, if some of them are another checkpoint's.
                differing = [PurePosixPath(file.key) for file in outcomes if outcomes[file] is None]
                mixed = {folder for path in differing for folder in path.parents}
                outcomes |= {file: None for file in batch if PurePosixPath(file.key).parent in mixed}
                batch = [file for file in batch if file not in outcomes]
                outcomes |= zip(batch, map_parallel(copy, batch, self._threads(batch)), strict=True)
        copied = [file for file in files if outcomes[file]]
        self.written_bytes += sum(file.size for file in copied)
        users_files = [file for file in copied if not file.key.startswith(f"{PRIVATE}/")]
        return len(users_files), [file.key for file in files if outcomes[file] is None]

    def _begins_with_copy(self, file: File, size: int) -> bool:
        return size <= file.size and begin_alike(self._source, file.key, self._destination, file.key, size)

    def _present(self, top: str) -> list[File]:
        store = self._destination
        return [File(top, store.size(top))] if store.exists(top) else store.walk(top)

    def _threads(self, files: list[File]) -> int:
        piece = min(_IN_ONE_PIECE, max((file.size for file in files), default=0) + 1)
        demand = Demand(bytes=0, fixed_chunk=piece, chunk_copies=2)
        projection = Preflight(self._destination, self._settings).restore(self._source.url, demand)
        projection.check()
        return projection.threads

    def _copy(self, file: File, key: str, advance: Advance) -> int:
        """Returns the bytes that were written."""
        earlier = self._copies.get(file.identity) if file.identity else None
        if earlier and self._destination.link(earlier, key):
            advance(file.size)
            return 0
        if file.size > _IN_ONE_PIECE:
            self._stream(file, key, advance)
        else:
            self._destination.write(key, self._source.read(file.key) if file.size else b"")
            advance(file.size)
        return file.size

    def _stream(self, file: File, key: str, advance: Advance) -> None:
        self._destination.replace_from(key, open_file(self._source, file.key, file.size, advance), file.size)

    def _mark_items(self, folder: str, draft: str, keys: dict[str, str]) -> list[str]:
        """Gives items a marker where Orbax would miss it: in a bucket, and in place of an empty folder."""
        if join(folder, TREE_METADATA) in keys:
            return []
        needs_markers = self._destination.commits.missing_file(()) is not None
        filled = {key.removeprefix(f"{folder}/").partition("/")[0] for key in keys}
        items = [entry.name for entry in self._source.entries(folder) if entry.is_folder]
        items = [item for item in items if item not in filled or needs_markers]
        markers = [join(draft, item, MARKER) for item in items if join(folder, item, MARKER) not in keys]
        for marker in markers:
            self._destination.write(marker, b"")
        return markers

    def _check_checksums(self, folder: str, draft: str, title: str, skip: set[str]) -> None:
        finding = check_step(Located(self._destination, draft), None, f"Checking {title}", self._settings, skip)
        if finding.verdict == "intact":
            return
        fault = finding.problems[0].fault.replace(f"{finding.path}/", "") if finding.problems else "It has gone."
        error = DamagedCheckpoint if finding.verdict == "damaged" else StorageError
        raise error(
            f"The copy of {self._source.path(folder)} failed its check, and was not kept: {fault} "
            "`ckptkeeper verify` tells whether the source is damaged."
        )

    def _compare(self, file: File, key: str) -> int:
        """Returns the bytes that were compared."""
        if not begin_alike(self._source, file.key, self._destination, key, file.size):
            raise StorageError(
                f"The copy of {self._source.path(file.key)} differs from it. It may have just changed. Try again."
            )
        return file.size


def _tops(files: list[File]) -> set[str]:
    """The files and folders to list, so as to find these. The steps that are set aside are not among them."""
    return {"/".join(file.key.split("/")[: 2 if file.key.startswith(f"{PRIVATE}/") else 1]) for file in files}
