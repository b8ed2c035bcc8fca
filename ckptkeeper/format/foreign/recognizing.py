"""Telling safetensors and msgpack files by their first bytes. A name may say nothing: Hugging Face's are hashes."""

import re
from contextlib import suppress
from typing import Literal

from ckptkeeper.storage import Store

SUFFIX = ".safetensors"
INDEX_SUFFIX = f"{SUFFIX}.index.json"
SHARD_NAME = re.compile(r"(?P<stem>.*)-[0-9]{5,}-of-[0-9]{5,}\.safetensors", re.DOTALL)
MSGPACK_FILE = "checkpoint"
"""Where Orbax's early versions keep an item's tree."""

_MSGPACK_MAPS = {*range(0x81, 0x90), 0xDE, 0xDF}  # 0x80 would be an empty tree, and is how a pickle starts


def file_format(store: Store, key: str) -> Literal["safetensors", "msgpack"] | None:
    """None for a file in any other format, and for a folder or a missing file."""
    start = b""
    with suppress(FileNotFoundError):
        start = store.read(key, 0, 9) if store.exists(key) else b""
    if start[4:] == b"\0\0\0\0{" or (start and key.endswith((SUFFIX, INDEX_SUFFIX))):
        return "safetensors"
    return "msgpack" if start and start[0] in _MSGPACK_MAPS else None
