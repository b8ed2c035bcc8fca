"""Items that a callback writes, or reads, as plain files."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptkeeper.arrays.items import Files
from ckptkeeper.errors import StateMismatch
from ckptkeeper.format import names
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.format.reading import read_required, stays_inside
from ckptkeeper.storage import MARKER, Store, join
from ckptkeeper.units import MiB

_BLOCK = 8 * MiB


def store_files(store: Store, folder: str, item: str, files: Files) -> dict[str, tuple[int, int]]:
    """Runs the callback and copies what it wrote into the step. Returns each file's size and checksum.

    It writes into a scratch folder, so that processes do not see one another's half-written files. That is beside
    the step where possible, because the temporary folder is often small, or in memory.
    """
    scratch = Path(tempfile.mkdtemp(prefix="ckptkeeper-", dir=store.local_path(folder)))
    try:
        (scratch / item).mkdir()
        files.write(scratch / item)
        strays = sorted(path.name for path in scratch.iterdir() if path.name != item or not path.is_dir())
        if strays:
            raise StateMismatch(
                f"Item {item!r} wrote {strays[0]!r} outside its folder, where it would be lost. The function is "
                f"given a folder, not a file's name: write into it, for example to folder / {strays[0]!r}."
            )
        written = {}
        for parent, _, found in os.walk(scratch / item, followlinks=True):
            for path in (Path(parent, name) for name in found):
                key = path.relative_to(scratch).as_posix()
                if not names.is_safe(key) or not path.is_file():
                    raise StateMismatch(f"Item {item!r} wrote {key!r}, which is not a plain file with a usable name.")
                if key != join(item, MARKER):
                    store.upload(join(folder, key), path)
                    written[key] = _measure(path)
        return written
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def local_folder(store: Store, folder: str) -> Iterator[str]:
    """A folder of the store, for code that can only open local files. A bucket's gets a temporary copy."""
    if store.local_path(folder):
        yield store.path(folder)
        return
    with tempfile.TemporaryDirectory(prefix="ckptkeeper-") as scratch:
        for file in store.walk(folder):
            name = file.key[len(folder) + 1 :]
            if stays_inside(name):
                path = Path(scratch, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as copy:
                    for start in range(0, file.size, _BLOCK):
                        copy.write(read_required(store, file.key, _BLOCK, start))
        yield scratch


def _measure(path: Path) -> tuple[int, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(MiB):
            size, checksum = size + len(block), crc32c(block, checksum)
    return size, checksum
