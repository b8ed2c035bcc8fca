"""Naming files and layouts that ckptkeeper does not read, so that an error can say what to do with them."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from ckptkeeper.errors import StorageError
from ckptkeeper.storage import Store

_LFS_HEADER = b"version https://git-lfs"
_PICKLE_STARTS = [bytes([0x80, protocol]) for protocol in range(2, 6)]
_LFS_SIZES = range(120, 160)  # a version line, a SHA-256 and a size

_PYTORCH = "a PyTorch file. Read it with torch.load(weights_only=True)"
_NUMPY = "a NumPy file. Read it with numpy.load"
_PICKLE = "a pickle, which can run code when it is read. If you trust it, read it with pickle.load"
_ARCHIVE = "an archive. Unpack it"
_BY_SUFFIX = {
    ".safetensors": "a safetensors file. To read it, give its own path",
    ".eqx": "an Equinox file. Read it with equinox.tree_deserialise_leaves",
    **dict.fromkeys((".pt", ".pth", ".bin"), _PYTORCH),
    **dict.fromkeys((".npy", ".npz"), _NUMPY),
    **dict.fromkeys((".pkl", ".pickle"), _PICKLE),
    **dict.fromkeys((".tar", ".tgz", ".gz", ".zip"), _ARCHIVE),
}


def explain(store: Store) -> str | None:
    """What the root of `store` is, if it is a file, or a folder of weights in another format."""
    parent, name = store.split()
    entries = store.entries("")
    if not entries and name and parent.exists(name):
        return describe_file(parent, name)
    files = sorted(entry.name for entry in entries if not entry.is_folder)
    for file in files:
        if what := _format_of(file):
            return f"{store.url} has no Orbax or ckptkeeper checkpoint. Its {file} is {what}."
    return None


def describe_file(store: Store, key: str) -> str:
    """Says what a file that cannot be read is. Raises StorageError if it is a Git LFS pointer."""
    refuse_lfs_pointers(store, [key])
    start = store.read(key, 0, 2)
    if not start:
        return f"{store.path(key)} is an empty file. Copy or download it again."
    what = _format_of(key) or (_PICKLE if start in _PICKLE_STARTS else "a file in an unknown format")
    return f"{store.path(key)} is {what}. ckptkeeper reads its own checkpoints, Orbax's, Flax's and safetensors."


def refuse_lfs_pointers(store: Store, keys: Iterable[str]) -> None:
    """Raises StorageError if one of the files is the stub that Git leaves in place of a large file."""
    for key in keys:
        try:
            is_pointer = store.read(key, 0, len(_LFS_HEADER)) == _LFS_HEADER
        except FileNotFoundError:
            continue
        if is_pointer:
            raise StorageError(
                f"{store.path(key)} is a Git LFS pointer: its data was never downloaded. "
                "Run `git lfs pull` in that repository."
            ) from None


def refuse_lfs_pointers_below(store: Store, folder: str) -> None:
    refuse_lfs_pointers(store, (file.key for file in store.walk(folder) if file.size in _LFS_SIZES))


def _format_of(name: str) -> str | None:
    return _BY_SUFFIX.get(PurePosixPath(name).suffix.lower())
