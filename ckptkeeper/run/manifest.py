"""Reading and updating a run's manifest, and writing it again if it is lost while the run trains."""

import logging
import math
import secrets
import time
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format.checksums import DOCUMENT_LIMIT
from ckptkeeper.run.documents import StoredManifest, read_manifest, write_manifest
from ckptkeeper.run.layout import ASIDE, MANIFEST, Manifest
from ckptkeeper.storage import Store, join

log = logging.getLogger("ckptkeeper")


class ManifestFile:
    """Whoever calls `update` holds the editor's lock."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._written_at = -math.inf
        self.backup: Manifest | None = None
        """Set by the writer, and then kept up to date. It stands in for a manifest that is damaged or deleted."""

    @property
    def is_resting(self) -> bool:
        """Whether it was written so recently that the store may throttle another write."""
        return time.monotonic() - self._written_at < self._store.rewrite_seconds

    def read(self) -> Manifest | None:
        if self.backup is None:
            return read_manifest(self._store).manifest
        stored = self._read_if_intact(self.backup)
        return stored.manifest if stored else self.backup

    def update(self, **changes: Any) -> Manifest:
        """Changes these fields, and creates the manifest if there is none."""
        stored = self._read_if_intact(self.backup) if self.backup else read_manifest(self._store)
        if stored is None:
            assert self.backup
            self.set_aside_if_damaged()
            log.warning("The manifest of %s was lost, and is written again with the same policy.", self._store.url)
            changes, stored = asdict(self.backup) | changes, read_manifest(self._store)
        manifest = replace(stored.manifest or Manifest(secrets.token_hex(16)), **changes)
        write_manifest(self._store, manifest, stored)
        if manifest != stored.manifest:
            self._written_at = time.monotonic()
        if self.backup:
            self.backup = manifest
        return manifest

    def set_aside_if_damaged(self) -> None:
        """The steps stay the run's own, since its id is also stored in a file of its own."""
        try:
            read_manifest(self._store)
        except DamagedCheckpoint:
            copy = join(ASIDE, f"damaged-{secrets.token_hex(4)}-{MANIFEST}")
            self._store.write(copy, self._store.read(MANIFEST, 0, DOCUMENT_LIMIT))
            self._store.delete(MANIFEST)
            log.warning("The manifest of %s was damaged. It is kept as %s.", self._store.url, self._store.path(copy))

    def _read_if_intact(self, backup: Manifest) -> StoredManifest | None:
        """Also brings the backup up to date."""
        with suppress(DamagedCheckpoint):
            stored = read_manifest(self._store)
            # A deleted manifest reads as one without a policy, and nothing else ever removes a policy.
            if stored.manifest and (stored.manifest.policy is not None or backup.policy is None):
                self.backup = stored.manifest
                return stored
        return None
