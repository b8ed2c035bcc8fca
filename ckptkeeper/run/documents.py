"""Reading and rewriting the manifest and the step records. Whoever rewrites one holds the editor's lock."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ckptkeeper.errors import DamagedCheckpoint, StorageError
from ckptkeeper.format.checksums import DOCUMENT_LIMIT, decode_document, encode_document, reread_if_damaged
from ckptkeeper.run.layout import MANIFEST, PRIVATE, RECORD, RUN_ID, Manifest, Record
from ckptkeeper.run.policy import Keep
from ckptkeeper.storage import MARKER, Store, join

T = TypeVar("T")


class StoredManifest(NamedTuple):
    manifest: Manifest | None
    """None if ckptkeeper has never written to the run."""
    data: bytes | None = None
    """The file's content, if it is there."""


def read_manifest(store: Store) -> StoredManifest:
    try:
        manifest, data = _read(store, MANIFEST, Manifest)
        policy_of(manifest)
        return StoredManifest(manifest, data)
    except FileNotFoundError:
        with suppress(FileNotFoundError):  # a lost manifest takes only the policy with it
            return StoredManifest(Manifest(store.read(RUN_ID, 0, 100).decode(errors="replace")))
        return StoredManifest(None)
    except DamagedCheckpoint as error:
        problem = str(error)
    except (TypeError, ValueError) as error:
        problem = f"{store.path(MANIFEST)} holds no valid policy: {error}"
    raise DamagedCheckpoint(
        f"{problem} Nothing was deleted. Open the run with keep=, or remove that file and give the policy again: "
        "the steps hold the rest."
    )


def policy_of(manifest: Manifest | None) -> Keep | None:
    return Keep.from_json(manifest.policy) if manifest and manifest.policy is not None else None


def write_manifest(store: Store, manifest: Manifest, before: StoredManifest) -> None:
    """Replaces the manifest that was read as `before`. In a new run, this also stores the run's id."""
    if not store.exists(RUN_ID):
        # On GCS, stock Orbax's clean-up deletes any folder of the run that lacks its marker.
        with suppress(FileExistsError):
            store.write(join(PRIVATE, MARKER), b"")
        swap(store, RUN_ID, manifest.run_id.encode(), None)
    if before.data is None or manifest != before.manifest:
        swap(store, MANIFEST, encode_document(manifest), before.data)


def read_record(store: Store, folder: str) -> Record | None:
    """The step's record, or None if it has none."""
    with suppress(FileNotFoundError):
        return _read(store, join(folder, RECORD), Record)[0]
    return None


def require_record(store: Store, folder: str) -> Record:
    record = read_record(store, folder)
    if record:
        return record
    raise DamagedCheckpoint(f"{store.path(join(folder, RECORD))} is missing.")


def update_record(store: Store, folder: str, change: Callable[[Record], Record]) -> Record:
    """Stores the changed record, and returns the one that it replaced."""
    record, data = _read(store, join(folder, RECORD), Record)
    swap(store, join(folder, RECORD), encode_document(change(record)), data)
    return record


def swap(store: Store, key: str, data: bytes, expected: bytes | None) -> None:
    """Like `store.replace`, but raises if the file is not as `expected`."""
    if not store.replace(key, data, expected):
        raise StorageError(f"{store.path(key)} was changed by someone else just now. Try again.")


def _read(store: Store, key: str, kind: type[T]) -> tuple[T, bytes]:
    def read() -> tuple[T, bytes]:
        data = store.read(key, 0, DOCUMENT_LIMIT + 1)
        return decode_document(data, kind, store.path(key)), data

    return reread_if_damaged(read)
