"""Data iterators and random generators, whose states are saved with each step and put back by a resume."""

import json
import logging
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ckptkeeper.arrays import tagged_json
from ckptkeeper.errors import StateMismatch
from ckptkeeper.format.checksums import crc32c
from ckptkeeper.format.contents import tracked_key
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.storage import Store, join

log = logging.getLogger("ckptkeeper")

_PROTOCOLS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class _Accessors(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]


class SavedStates(NamedTuple):
    """What a step holds for one process's tracked objects."""

    encoded: dict[str, Any]
    problem: str | None = None
    """Why the saved states cannot be used. It matters only if something is tracked."""


class TrackedState:
    """The tracked objects' states at one save. It refers to their large arrays, and copies none."""

    def __init__(self, states: Mapping[str, Any]) -> None:
        self._encoder = tagged_json.Encoder()
        self._document = json.dumps({name: self._encoder.encode(one, name) for name, one in states.items()}).encode()
        self.nbytes = len(self._document) + self._encoder.attached_bytes

    def write(self, store: Store, folder: str, process: int) -> dict[str, tuple[int, int]]:
        """Writes the states into a step, before the objects move on. Returns each file's size and checksum."""
        files = {}

        def write_file(key: str, data: bytes | memoryview) -> None:
            store.write(join(folder, key), data)
            files[key] = len(data), crc32c(data)

        write_file(tracked_key(process), self._document)
        for index, block in enumerate(self._encoder.blocks()):
            write_file(_block_key(process, index), block)
        self._encoder = tagged_json.Encoder()  # lets go of the arrays
        return files

    def digest(self) -> int:
        state = xxhash.xxh3_64(self._document)
        for block in self._encoder.blocks():
            state.update(block)
        return state.intdigest()


def read_states(checkpoint: Checkpoint, process: int, processes: int) -> SavedStates:
    """Reads what `TrackedState.write` wrote for this process."""
    saved_by = checkpoint.tracked_processes()
    if not saved_by:
        return SavedStates({})
    if saved_by != processes:
        problem = (
            f"{checkpoint.path} has tracked objects for {saved_by} processes, but this job has {processes}. "
            f"Resume with {saved_by}, or without track() to start the data afresh."
        )
        return SavedStates({}, problem)
    document = checkpoint.read_file(tracked_key(process))
    return SavedStates(tagged_json.parse(document, lambda index: checkpoint.read_file(_block_key(process, index))))


class Tracker:
    """The objects that a Keeper tracks."""

    def __init__(self) -> None:
        self._objects: dict[str, _Accessors] = {}
        self._saved: SavedStates | None = None
        """From the last resume. Each state is taken out when an object gets it."""
        self._resumed_digests: dict[str, int] = {}
        """Of the states that objects had just after the last resume, until those objects are replaced."""

    def add(self, objects: Mapping[str, Any]) -> None:
        """Tracks objects. The first one that is given a name after a resume gets the saved state at once.

        A later one, such as the next epoch's iterator, does not. Nor does one whose predecessor has moved on.
        """
        for name, tracked in objects.items():
            new, old = _accessors(name, tracked), self._objects.get(name)
            TrackedState({name: new.get()})  # refuses now what the first save would refuse
            if old is None:
                self._put_back(name, new)
            elif name in self._resumed_digests:
                has_not_moved = self._resumed_digests.pop(name) == _digest(name, old)
                if has_not_moved and new.put != old.put:  # an object that is given its own state might clear it
                    new.put(old.get())
            self._objects[name] = new

    def snapshot(self) -> TrackedState | None:
        """The states to save. None if nothing is tracked."""
        return TrackedState({name: one.get() for name, one in self._objects.items()}) if self._objects else None

    def restore(self, saved: SavedStates) -> None:
        """Puts saved states into the objects that are tracked already, and keeps the rest for `add`."""
        self._saved, self._resumed_digests = saved, {}
        for name, accessors in self._objects.items():
            if self._put_back(name, accessors):
                self._resumed_digests[name] = _digest(name, accessors)

    def forget_saved(self) -> None:
        """For a resume that starts from scratch."""
        self._saved, self._resumed_digests = None, {}

    def _put_back(self, name: str, accessors: _Accessors) -> bool:
        if self._saved is None:
            return False
        if self._saved.problem:
            raise StateMismatch(self._saved.problem)
        if name not in self._saved.encoded:
            log.warning("The checkpoint has no state for %r, which therefore starts afresh.", name)
            return False
        accessors.put(tagged_json.decode(self._saved.encoded.pop(name)))
        return True


def _digest(name: str, accessors: _Accessors) -> int:
    return TrackedState({name: accessors.get()}).digest()


def _block_key(process: int, index: int) -> str:
    return f"ckptkeeper-tracked-{process}.{index}.bin"


def _accessors(name: str, tracked: Any) -> _Accessors:
    if isinstance(tracked, np.random.Generator | np.random.BitGenerator):
        generator: Any = getattr(tracked, "bit_generator", tracked)
        return _Accessors(lambda: generator.state, lambda state: setattr(generator, "state", state))
    if tracked is random or isinstance(tracked, random.Random):
        return _Accessors(tracked.getstate, tracked.setstate)
    for getter, setter in _PROTOCOLS:
        if hasattr(tracked, getter) and hasattr(tracked, setter):
            return _Accessors(getattr(tracked, getter), getattr(tracked, setter))
    raise TypeError(
        f"Cannot track {name!r}, a {type(tracked).__name__}: it needs get_state and set_state, or state_dict and "
        "load_state_dict, or to be a random generator. With Grain, track the iterator, not the dataset."
    )
