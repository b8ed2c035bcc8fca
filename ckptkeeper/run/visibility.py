"""Noticing that a gcsfuse mount hides a run's steps, which would look like a run that has lost them.

Without `--implicit-dirs`, it shows only the folders that were made through a mount.
"""

from ckptkeeper.errors import StorageError
from ckptkeeper.run.catalog import Listing
from ckptkeeper.run.layout import MANIFEST, PRIVATE, Manifest
from ckptkeeper.storage import MARKER, Store, join
from ckptkeeper.storage.drivers import GCSFUSE
from ckptkeeper.storage.mounted import MountedStore

_FILE, _FOLDER, _HISTORY = "by-url.txt", "by-url", "events"


def mark(store: Store) -> None:
    """A writer that uses a gs:// URL leaves a file that every mount shows, and a folder that only some do."""
    if isinstance(store, MountedStore):
        store.make_folder(join(PRIVATE, _HISTORY))  # before the manifest, since `check` looks for it
    elif store.url.startswith("gs://") and not store.exists(join(PRIVATE, _FILE)):
        store.write(join(PRIVATE, _FOLDER, MARKER), b"")
        store.write(join(PRIVATE, _FILE), b"")


def check(store: Store, manifest: Manifest | None, listing: Listing) -> None:
    if not (manifest and isinstance(store, MountedStore) and store.driver is GCSFUSE):
        return
    names = {entry.name for entry in store.entries(PRIVATE)}
    # Release 0.1.0 left no mark. But every run has a history, even one whose steps were deleted by hand.
    if (_FILE in names and _FOLDER not in names) or (not listing.steps and _HISTORY not in names):
        raise StorageError(
            f"{store.url} was written through a gs:// URL, and this mount hides the folders that were made that way. "
            f"Mount the bucket with --implicit-dirs, or use the URL. If you deleted them all, delete {MANIFEST} too."
        )
