"""Where a run's bytes live: file operations and a commit protocol, for filesystems and for object stores."""

import importlib
import os
import re

from ckptkeeper.errors import StorageError
from ckptkeeper.storage.base import MARKER, Entry, File, Space, join, nested_threads, together, traverse, useful_threads
from ckptkeeper.storage.commits import Store
from ckptkeeper.storage.mounted import open_folder

__all__ = [
    "MARKER",
    "Entry",
    "File",
    "Location",
    "Space",
    "Store",
    "join",
    "nested_threads",
    "open_store",
    "together",
    "traverse",
    "useful_threads",
]

Location = str | os.PathLike[str]


_SERVICES = {"s3": ("s3", "S3"), "gs": ("gcs", "Gcs")}
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<rest>.*)|(?P<short>s3|gs):/(?P<tail>.*)", re.I | re.S)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")


def open_store(location: Location) -> Store:
    """The store rooted at a folder, or at a `gs://` or `s3://` URL. Creates nothing."""
    text = os.fspath(location)
    if not text.strip():
        raise ValueError("The checkpoint path is empty. Give a folder.")
    # `pathlib` turns gs://b into gs:/b. Taking that for a local folder would leave the run on a disk that vanishes.
    url = _URL.fullmatch(text.strip())
    if url:
        return _open_bucket(text, (url["scheme"] or url["short"]).lower(), url["rest"] or url["tail"] or "")
    if "://" in text or re.search(r"/(s3|gs):/", text):
        raise ValueError(f"{text!r} has a URL inside a local path. Give the URL alone, without making it absolute.")
    return open_folder(text)


def _open_bucket(text: str, scheme: str, path: str) -> Store:
    if scheme not in _SERVICES:
        raise ValueError(f"{text!r} is not a folder, a gs:// URL or an s3:// URL.")
    bucket, *parts = [part for part in path.split("/") if part] or [""]
    if not _BUCKET.fullmatch(bucket) or {".", ".."} & set(parts):
        raise ValueError(f"{text!r} must look like {scheme}://bucket/folder, without '.' or '..' as a folder.")
    extra, kind = _SERVICES[scheme]
    try:
        service = getattr(importlib.import_module(f"{__name__}.{extra}"), kind)
    except ImportError as error:
        raise StorageError(f"{text} needs a client ({error}). Install ckptkeeper with its [{extra}] extra.") from error
    from ckptkeeper.storage.bucket import BucketStore  # tensorstore is slow to import

    return BucketStore(service(bucket), "/".join(parts))
