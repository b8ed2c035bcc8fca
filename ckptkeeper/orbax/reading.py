"""A manager's reads. They need no Keeper, so an evaluator never stands in a trainer's way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import orbax.checkpoint as ocp

from ckptkeeper.errors import DamagedCheckpoint, NoCheckpoint
from ckptkeeper.format.contents import DEFAULT_ITEM
from ckptkeeper.format.orbax_files import HANDLERS, METRICS_FILE, METRICS_ITEM
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax import metadata
from ckptkeeper.orbax.errors import like_orbax
from ckptkeeper.orbax.handlers import Handlers
from ckptkeeper.orbax.restoring import restore_item, stored_leaves
from ckptkeeper.orbax.steps import Steps, read_metrics
from ckptkeeper.run.opening import open_step
from ckptkeeper.run.run import describe_steps
from ckptkeeper.storage import join


def restore_step(
    steps: Steps, step: int, handlers: Handlers, preflight: Preflight, items: Any, keywords: Any, args: Any
) -> Any:
    with _opened(steps, step, handlers) as checkpoint:
        calls, names = handlers.calls(items, keywords, args, saving=False), _item_names(checkpoint)
        if not calls:
            wanted = [DEFAULT_ITEM] if handlers.single else names
            calls = {name: handlers.default_restore(name, _stored_handler(checkpoint, name)) for name in wanted}
        if missing := sorted(calls.keys() - names):
            raise KeyError(f'Item "{missing[0]}" was not found in {checkpoint.path}. Available items: {names}')
        restored = {name: restore_item(checkpoint, name, calls[name], preflight) for name in sorted(calls)}
    return _as_returned(restored, handlers)


def read_latest(steps: Steps, read: Callable[[int], Any]) -> tuple[int, Any]:
    """A trainer in another process may have pruned the step that was the latest when it was listed."""
    tried = None
    with like_orbax():
        while steps.infos and steps.infos[-1].step != tried:
            tried = steps.infos[-1].step
            with suppress(NoCheckpoint):
                return tried, read(tried)
            steps.forget()
        raise NoCheckpoint(f"No steps found in {steps.store.url}.")


def describe_step(steps: Steps, step: int, handlers: Handlers) -> Any:
    with _opened(steps, step, handlers) as checkpoint:
        found = metadata.read_step(checkpoint)
        items = {name: metadata.read_item(checkpoint, name, handlers.known(name)) for name in _item_names(checkpoint)}
        found.item_metadata = _as_returned(items, handlers)
        found.metrics = read_metrics(steps.store, checkpoint.folder) or found.metrics
    return found


@contextmanager
def _opened(steps: Steps, step: int, handlers: Handlers) -> Iterator[Checkpoint]:
    def require_present() -> None:
        listed = steps.run.listing(fresh=False).steps
        if not any(one.folder == steps.folder(step) for one in listed):
            raise NoCheckpoint(f"{steps.store.url} has no step {step}. {describe_steps(listed)}") from None

    with like_orbax(), steps.run.reading(step):
        require_present()
        try:
            checkpoint = open_step(steps.store, steps.folder(step))
            if handlers.single is None:
                handlers.single = DEFAULT_ITEM in checkpoint.items
            yield checkpoint
        except DamagedCheckpoint as error:
            require_present()  # it may have been pruned meanwhile
            error.add_note(f"To go on from an older step N, call manager.keeper.rewind(N). Step {step} is set aside.")
            raise


def _stored_handler(checkpoint: Checkpoint, name: str) -> str | None:
    if stored_leaves(checkpoint, name) is not None:  # whichever of Orbax's APIs wrote it
        return HANDLERS["tree"]
    named = metadata.read_step(checkpoint).item_handlers
    return named.get(name) if isinstance(named, dict) else named


def _item_names(checkpoint: Checkpoint) -> list[str]:
    has_metrics = checkpoint.store.exists(join(checkpoint.folder, METRICS_FILE))
    return [*checkpoint.items, *[METRICS_ITEM] * has_metrics]


def _as_returned(items: dict[str, Any], handlers: Handlers) -> Any:
    if not handlers.single:
        return ocp.args.Composite(**items)
    if DEFAULT_ITEM not in items:
        raise ValueError(f"Unable to retrieve default item: the step has {sorted(items)}. Give them as `item_names`.")
    return items[DEFAULT_ITEM]
