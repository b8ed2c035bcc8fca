"""A manager's reads. They need no Keeper, so an evaluator never stands in a trainer's way."""

import logging
import shlex
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp

from ckptkeeper.config.settings import Settings
from ckptkeeper.errors import DamagedCheckpoint, NoCheckpoint
from ckptkeeper.format.contents import DEFAULT_ITEM
from ckptkeeper.format.orbax_files import HANDLERS, METRICS_FILE, METRICS_ITEM
from ckptkeeper.format.reading import Checkpoint
from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.orbax import metadata
from ckptkeeper.orbax.errors import like_orbax
from ckptkeeper.orbax.handlers import Handlers
from ckptkeeper.orbax.restoring import restore_item, stored_leaves
from ckptkeeper.orbax.steps import Steps, read_metrics
from ckptkeeper.run.layout import MANIFEST
from ckptkeeper.run.opening import read_step
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, join

log = logging.getLogger("ckptkeeper")


def preflight(store: Store, settings: Settings) -> Preflight:
    """For a restore from `store`. If that is a run, the restore uses the copies that its writer left in scratch."""
    has_copies = settings.scratch and store.exists(MANIFEST)
    scratch = settings.scratch_for(store.url, jax.process_index()) if has_copies else None
    return Preflight(store, settings, scratch=scratch)


def read_latest(steps: Steps, read: Callable[[Checkpoint], Any], cluster: Cluster) -> tuple[int, Any]:
    """Calls `read` on the newest intact step. Returns that step's number, and the result."""
    latest = steps.latest

    def may_be_read(step: Step) -> bool:
        if latest is None or not steps.is_named(step) or steps.is_passed_over(step):
            return False
        # The caller may have been told `latest` already, so a newer step is taken only if that one has been pruned.
        return step.step <= latest or not steps.run.listing(fresh=False).find(latest)

    with like_orbax():
        if cluster.on_primary("latest", lambda: latest) is None:
            raise NoCheckpoint(f"No steps found in {steps.store.url}.")
        found = read_step(steps.run, None, read, fall_back=True, among=may_be_read, cluster=cluster)
    if found.damaged:
        log.warning(
            "Fell back to step %d, which is now this manager's latest_step(). The damaged steps %s are set aside, "
            "not deleted, once it saves.",
            found.step.step,
            [step.step for step in found.damaged],
        )
    steps.restored_latest(found.step, found.damaged)
    return found.step.step, found.value


def read_numbered(steps: Steps, number: int, read: Callable[[Checkpoint], Any]) -> Any:
    """Calls `read` on one step, and returns the result."""
    try:
        with like_orbax():
            return read_step(steps.run, number, read, among=steps.is_named).value
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(f"{error}\n{_remedy(steps, number)}").with_traceback(error.__traceback__) from None


def restore_items(
    checkpoint: Checkpoint, preflight: Preflight, handlers: Handlers, items: Any, keywords: Any, args: Any
) -> Any:
    """What `CheckpointManager.restore` returns."""
    names = _item_names(checkpoint)
    handlers.infer_single(DEFAULT_ITEM in names)
    calls = handlers.calls(items, keywords, args, saving=False)
    if not calls:
        wanted = [DEFAULT_ITEM] if handlers.single else names
        calls = {name: handlers.default_restore(name, _stored_handler(checkpoint, name)) for name in wanted}
    missing = sorted(calls.keys() - names)
    if missing:
        raise KeyError(f'Item "{missing[0]}" was not found in {checkpoint.path}. Available items: {names}')
    restored = {name: restore_item(checkpoint, name, calls[name], preflight) for name in sorted(calls)}
    return _as_returned(restored, handlers)


def describe_step(checkpoint: Checkpoint, handlers: Handlers) -> Any:
    """What `CheckpointManager.metadata` returns for a step."""
    names = _item_names(checkpoint)
    handlers.infer_single(DEFAULT_ITEM in names)
    found = metadata.read_step(checkpoint)
    items = {name: metadata.read_item(checkpoint, name, handlers.known(name)) for name in names}
    found.item_metadata = _as_returned(items, handlers)
    found.metrics = read_metrics(checkpoint.store, checkpoint.folder) or found.metrics
    return found


def _remedy(steps: Steps, damaged: int) -> str:
    """How to go on when the step that the caller named is damaged."""
    named = filter(steps.is_named, steps.run.listing().steps)
    others = [step.step for step in named if step.resumable and step.step != damaged]
    if not others:
        return "The run has no other whole step. Copy in a good one, or train in another folder."
    if others[-1] > damaged:
        return f"Restore another step. The newest is {others[-1]}."
    url = steps.store.url.replace("\\", "\\\\").replace('"', '\\"')
    code = f'import ckptkeeper; ckptkeeper.Keeper("{url}", step_name="{steps.step_name}").rewind({others[-1]})'
    return (
        f"restore(None) falls back to an older step by itself. To set step {damaged} aside and go on from step "
        f"{others[-1]}, call manager.keeper.rewind({others[-1]}), or run:\n  python -c {shlex.quote(code)}"
    )


def _stored_handler(checkpoint: Checkpoint, name: str) -> str | None:
    if stored_leaves(checkpoint, name) is not None:  # whichever of Orbax's APIs wrote it
        return HANDLERS["tree"]
    named = metadata.read_step(checkpoint).item_handlers
    return named.get(name) if isinstance(named, dict) else named


def _item_names(checkpoint: Checkpoint) -> list[str]:
    has_metrics = checkpoint.store.exists(join(checkpoint.folder, METRICS_FILE))
    return [*checkpoint.items, METRICS_ITEM] if has_metrics else list(checkpoint.items)


def _as_returned(items: dict[str, Any], handlers: Handlers) -> Any:
    if not handlers.single:
        return ocp.args.Composite(**items)
    if DEFAULT_ITEM not in items:
        raise ValueError(f"Unable to retrieve default item: the step has {sorted(items)}. Give them as `item_names`.")
    return items[DEFAULT_ITEM]
