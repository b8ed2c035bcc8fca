"""Noticing that a gcsfuse mount hides a run's steps, which would look like a run that has lost them.

Without `--implicit-dirs`, it shows only the folders that were made through a mount.
"""

from ckptkeeper.errors import StorageError
from ckptkeeper.run.catalog import Listing
from ckptkeeper.run.layout import PRIVATE, Manifest
from ckptkeeper.storage import MARKER, Store, join
from ckptkeeper.storage.mounted import is_gcsfuse

_FILE, _FOLDER = "by-url.txt", "by-url"


def mark(store: Store) -> None:
    """A writer that uses a gs:// URL leaves a file that every mount shows, and a folder that only some do."""
    if store.url.startswith("gs://") and not store.exists(join(PRIVATE, _FILE)):
        store.write(join(PRIVATE, _FOLDER, MARKER), b"")
        store.write(join(PRIVATE, _FILE), b"")


def check(store: Store, manifest: Manifest | None, listing: Listing) -> None:
    if not (manifest and is_gcsfuse(store)):
        return
    names = {entry.name for entry in store.entries(PRIVATE)}
    # Release 0.1.0 left no mark. But every run has a history, even one whose steps were deleted by hand.
    if (_FILE in names and _FOLDER not in names) or (manifest.steps and not listing.steps and "events" not in names):
        raise StorageError(
            f"{store.url} was written through a gs:// URL, and this mount hides the folders that were made that way. "
            "Mount the bucket with --implicit-dirs, or use the URL."
        )
