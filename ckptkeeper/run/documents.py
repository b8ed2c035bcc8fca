"""Reading and rewriting the manifest and the step records. Whoever rewrites one holds the editor's lock."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ckptkeeper.errors import DamagedCheckpoint, StorageError
from ckptkeeper.format.checksums import DOCUMENT_LIMIT, decode_document, encode_document, reread_if_damaged
from ckptkeeper.run.layout import MANIFEST, PRIVATE, RECORD, RUN_ID, Manifest, Record
from ckptkeeper.run.policy import Keep
from ckptkeeper.storage import MARKER, Store, join

T = TypeVar("T")


def read_manifest(store: Store) -> Manifest | None:
    """None if ckptkeeper has never written to the run."""
    return _read_manifest(store)[0]


def policy_of(manifest: Manifest | None) -> Keep | None:
    return Keep.from_json(manifest.policy) if manifest and manifest.policy is not None else None


def update_manifest(store: Store, change: Callable[[Manifest], Manifest]) -> Manifest:
    """Stores the changed manifest and returns it. In a new run, this also makes the run's id."""
    before, data = _read_manifest(store)
    manifest = change(before or Manifest(secrets.token_hex(16)))
    if not store.exists(RUN_ID):
        # On GCS, stock Orbax's clean-up deletes any folder of the run that lacks its marker.
        with suppress(FileExistsError):
            store.write(join(PRIVATE, MARKER), b"")
        swap(store, RUN_ID, manifest.run_id.encode(), None)
    if data is None or manifest != before:
        swap(store, MANIFEST, encode_document(manifest), data)
    return manifest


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


def _read_manifest(store: Store) -> tuple[Manifest | None, bytes | None]:
    try:
        manifest, data = _read(store, MANIFEST, Manifest)
        policy_of(manifest)
        return manifest, data
    except FileNotFoundError:
        with suppress(FileNotFoundError):  # a lost manifest takes only the policy with it
            return Manifest(store.read(RUN_ID, 0, 100).decode(errors="replace")), None
        return None, None
    except DamagedCheckpoint as error:
        problem = str(error)
    except (TypeError, ValueError) as error:
        problem = f"{store.path(MANIFEST)} holds no valid policy: {error}"
    raise DamagedCheckpoint(
        f"{problem} Nothing was deleted. Open the run with keep=, or remove that file and give the policy again: "
        "the steps hold the rest."
    )


def _read(store: Store, key: str, kind: type[T]) -> tuple[T, bytes]:
    def read() -> tuple[T, bytes]:
        data = store.read(key, 0, DOCUMENT_LIMIT + 1)
        return decode_document(data, kind, store.path(key)), data

    return reread_if_damaged(read)
