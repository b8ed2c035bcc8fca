"""A step's named parts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ckptkeeper.arrays.tree import is_function
from ckptkeeper.format.contents import DEFAULT_ITEM


@jax.tree_util.register_pytree_with_keys_class
class Items(Mapping[str, Any]):
    """Several things saved as one step, each in its own folder and restorable on its own.

    It is a read-only mapping and a pytree, and has its items as attributes.

    Args:
        **items: Each is a pytree, a JSON value, or a function that writes plain files into the folder it is given.
            The name `metrics` is Orbax's, and is refused when the state is saved.

    >>> state = Items(params={"w": 1.0}, config={"name": "pi0"})
    >>> state.config == state["config"]
    True
    """

    def __init__(self, /, **items: Any) -> None:
        self._items = items

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_items", ()):
            raise AttributeError(f"There is no item {name!r}.")
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"Items({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "Items":
        return cls(**dict(zip(names, values, strict=True)))


@dataclass(frozen=True)
class Tree:
    """An item that is stored as arrays."""

    value: Any
    handler: str | None = None
    """The name of the Orbax handler that stock Orbax should read it with."""
    custom_metadata: Any = None


@dataclass(frozen=True)
class Json:
    """An item that is stored as one JSON file."""

    value: Any


@dataclass(frozen=True)
class Files:
    """An item that a callback writes into a folder."""

    write: Callable[[Path], object]
    handler: str | None = None
    """The name of the Orbax handler that can read the files."""
    every_process: bool = False
    """Whether each process adds files of its own. Otherwise only the first is asked."""


def classify(state: Any) -> dict[str, Tree | Json | Files]:
    """A state's items. One that is already wrapped keeps its kind."""
    if not isinstance(state, Items):
        return {DEFAULT_ITEM: Tree(state)}
    return {name: _classify(value) for name, value in state.items()}


def _classify(value: Any) -> Tree | Json | Files:
    if isinstance(value, Tree | Json | Files):
        return value
    if is_json(value):
        return Json(value)
    # A model can be callable too, but it has parameters, or is refused as a leaf.
    return Files(value) if is_function(value) else Tree(value)


def is_json(value: Any) -> bool:
    """Whether Python's JSON, which Orbax uses too and which has NaN and infinities, gives back this very value."""
    if type(value) is dict:
        return all(type(key) is str and is_json(one) for key, one in value.items())
    if type(value) is list:
        return all(map(is_json, value))
    return value is None or type(value) in (bool, int, float, str)
