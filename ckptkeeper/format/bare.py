"""A bare item: a checkpoint whose one tree lies in the folder itself, as Orbax's one-shot checkpointers write it.

Ours is a step with only the default item, whose files are one level up. Its table of contents names them as in a step.
"""

from collections.abc import Callable
from typing import Any, cast

from ckptkeeper.format.contents import DEFAULT_ITEM
from ckptkeeper.format.orbax_files import TREE_METADATA
from ckptkeeper.storage import Store, join


def as_step(store: Store, folder: str) -> Store:
    """Returns a view of `store` in which the bare item `folder` is a step, with its files under `folder/default`."""
    return cast(Store, _StepView(store, folder))


def as_step_if_bare(store: Store, folder: str) -> Store:
    return as_step(store, folder) if store.exists(join(folder, TREE_METADATA)) else store


class _StepView:
    """Every operation of a store takes a key, or a list of keys, as its first argument, if it takes any."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder, self._item = store, folder, join(folder, DEFAULT_ITEM)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._store, name)
        return self._with_real_keys(member) if callable(member) else member

    def _with_real_keys(self, operation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **options: operation(*map(self._real, arguments[:1]), *arguments[1:], **options)

    def _real(self, key: Any) -> Any:
        if not isinstance(key, str):
            return [self._real(one) for one in key]
        is_in_item = f"{key}/".startswith(f"{self._item}/")
        return join(self._folder, key[len(self._item) + 1 :]) if is_in_item else key
