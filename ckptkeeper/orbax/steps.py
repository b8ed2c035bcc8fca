"""The steps that a manager reports. As in Orbax they are listed once, and a save counts from the moment it starts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ckptkeeper.format.orbax_files import METRICS_FILE
from ckptkeeper.format.reading import read_orbax_json
from ckptkeeper.run.retention import Step
from ckptkeeper.run.run import Run
from ckptkeeper.saving.reports import SaveHandle
from ckptkeeper.storage import Store, join


@dataclass
class Info:
    """A step as Orbax's policies expect it."""

    step: int
    time: datetime
    recorded: dict[str, float | None] = field(default_factory=dict)
    """The metrics in the step's record."""
    read_metrics: Callable[[], Any] = lambda: None

    @functools.cached_property
    def metrics(self) -> Any:
        """As they were passed to `save`."""
        return self.read_metrics()


class Steps:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.run, self.folder = store, Run(store), name.format
        self._pending: tuple[Info, SaveHandle] | None = None
        """The latest save, until it has been waited for."""
        self._pruning = False
        self._infos: list[Info] | None = None
        self._last_save: SaveHandle | None = None
        """Until it fails or the run is reloaded, it tells the latest step without a listing."""
        self.keeper_is_lent = False
        """The caller may then rewind or delete at any time, so a finished save tells nothing."""

    @property
    def latest(self) -> int | None:
        if self._infos is None and self._last_save:
            return self._last_save.step
        return self.infos[-1].step if self.infos else None

    @property
    def infos(self) -> list[Info]:
        """Oldest first."""
        if self._infos is None:
            self._list(fresh=not (self._pending and self._last_save))
        return self._infos or []

    def forget(self) -> None:
        self._infos, self._last_save, self._pruning = None, None, self._pending is not None

    def started(self, info: Info, handle: SaveHandle) -> None:
        self._pending, self._last_save, self._infos, self._pruning = (info, handle), handle, None, True

    def finished(self) -> None:
        """Unless the save is still in flight."""
        if self._pending and self._pending[1].done():
            self._last_save = None if self._pending[1].failed or self.keeper_is_lent else self._last_save
            self._pending = self._infos = None

    def stored(self) -> list[Step]:
        """What is on disk now, under the names that this manager gives."""
        return [step for step in self.run.listing().steps if self.is_named(step)]

    def is_named(self, step: Step) -> bool:
        return step.folder == self.folder(step.step)

    def describe(self, step: Step) -> Info:
        saved_at = datetime.fromtimestamp(step.saved_at, UTC)
        return Info(step.step, saved_at, step.metrics, functools.partial(read_metrics, self.store, step.folder))

    def _list(self, fresh: bool) -> None:
        # A save that has failed counts until its error is raised, which all processes do at the same call.
        counts = self._pending and (not self._pending[1].done() or self._pending[1].unseen_error)
        listing, pending = self.run.listing(fresh=fresh), self._pending[0] if self._pending and counts else None
        if pending and not listing.find(pending.step):
            folder, time = self.folder(pending.step), pending.time.timestamp()
            listing.steps.append(Step(pending.step, folder, saved_at=time, metrics=pending.recorded, nan_leaves=0))
        steps = listing.steps
        if self._pruning:  # the prune runs in the background, and perhaps in another process
            verdicts = self.run.plan(listing, self.run.policy()).verdicts
            steps = [verdict.step for verdict in verdicts if verdict.action != "drop"]
        named = filter(self.is_named, steps)
        self._infos = [pending if pending and one.step == pending.step else self.describe(one) for one in named]


def read_metrics(store: Store, folder: str) -> Any:
    key = join(folder, METRICS_FILE)
    return read_orbax_json(store, key) if store.exists(key) else None
