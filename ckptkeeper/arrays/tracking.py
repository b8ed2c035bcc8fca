"""Data iterators and random generators, saved with each step as tagged JSON. Nothing is ever pickled."""

import base64
import json
import logging
import math
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckptkeeper.errors import StateMismatch
from ckptkeeper.format import chunks

log = logging.getLogger("ckptkeeper")

_PROTOCOLS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class Tracker:
    def __init__(self) -> None:
        self._objects: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {}
        self._unclaimed: dict[str, Any] | None = None
        self._problem: str | None = None

    def add(self, objects: Mapping[str, Any]) -> None:
        """An object that is added after the resume gets its state at once."""
        for name, tracked in objects.items():
            get, put = _accessors(name, tracked)
            if name not in self._objects:
                self._put_back(name, put)
            _encode(get(), name)  # refuses now what the first save would refuse
            self._objects[name] = get, put

    def capture(self) -> bytes | None:
        states = {name: _encode(get(), name) for name, (get, _) in self._objects.items()}
        return json.dumps(states).encode() if states else None

    def restore(self, data: bytes | None, problem: str | None = None) -> None:
        """`problem` says why the states that were saved cannot be used. It matters only if something is tracked."""
        self._unclaimed, self._problem = json.loads(data) if data else {}, problem
        for name, (_, put) in self._objects.items():
            self._put_back(name, put)

    def _put_back(self, name: str, put: Callable[[Any], object]) -> None:
        if self._problem:
            raise StateMismatch(self._problem)
        if self._unclaimed is None:
            return
        if name in self._unclaimed:
            put(_decode(self._unclaimed.pop(name)))
        else:
            log.warning("The checkpoint has no state for %r, which therefore starts afresh.", name)


def _accessors(name: str, tracked: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(tracked, np.random.Generator | np.random.BitGenerator):
        generator: Any = getattr(tracked, "bit_generator", tracked)
        return lambda: generator.state, lambda state: setattr(generator, "state", state)
    if tracked is random or isinstance(tracked, random.Random):
        return tracked.getstate, tracked.setstate
    for getter, setter in _PROTOCOLS:
        if hasattr(tracked, getter) and hasattr(tracked, setter):
            return getattr(tracked, getter), getattr(tracked, setter)
    raise TypeError(
        f"Cannot track {name!r}, a {type(tracked).__name__}: it needs get_state and set_state, or state_dict and "
        "load_state_dict, or to be a random generator. With Grain, track the iterator, not the dataset."
    )


def _encode(value: Any, where: str) -> Any:
    """JSON's own values stand for themselves. Anything else is an object with one key, which names its type."""
    if isinstance(value, np.generic):
        return {"numpy_scalar": _encode(np.asarray(value), where)}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, bytes | bytearray):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key, where), _encode(one, f"{where}/{key}")] for key, one in value.items()]}
    if isinstance(value, list | tuple | set):
        kind = "list" if isinstance(value, list) else "tuple" if isinstance(value, tuple) else "set"
        return {kind: [_encode(one, f"{where}/{index}") for index, one in enumerate(value)]}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return {"torch": _encode(value.detach().cpu().numpy(), where)}
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return {
                "jax_key": [str(jax.random.key_impl(value)), _encode(np.asarray(jax.random.key_data(value)), where)]
            }
        return {"jax": _encode(np.asarray(value), where)}
    if isinstance(value, np.ndarray) and value.dtype.name in chunks.DTYPES:
        data = value.astype(chunks.dtype_named(value.dtype.name)).tobytes()
        return {"array": [value.dtype.name, value.shape, base64.b64encode(data).decode()]}
    raise StateMismatch(
        f"The tracked state {where!r} is a {type(value).__name__}, which could only be stored by pickling. "
        "Return numbers, text, bytes, arrays, lists and dicts."
    )


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, body),) = value.items()
    return _DECODERS[tag](body)


def _array(body: list[Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(body[2]), chunks.dtype_named(body[0])).reshape(body[1]).copy()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "dict": lambda body: {_decode(key): _decode(one) for key, one in body},
    "list": lambda body: [_decode(one) for one in body],
    "tuple": lambda body: tuple(map(_decode, body)),
    "set": lambda body: set(map(_decode, body)),
    "array": _array,
    "numpy_scalar": lambda body: _decode(body)[()],
    "torch": lambda body: sys.modules["torch"].from_numpy(_decode(body)),
    "jax": lambda body: sys.modules["jax"].numpy.asarray(_decode(body)),
    "jax_key": lambda body: sys.modules["jax"].random.wrap_key_data(_decode(body[1]), impl=body[0]),
}
