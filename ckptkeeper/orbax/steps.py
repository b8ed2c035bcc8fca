"""The steps that a manager reports. As in Orbax they are listed once, and a save counts from the moment it starts."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format.orbax_files import METRICS_FILE
from ckptkeeper.format.reading import read_orbax_json
from ckptkeeper.run.layout import Manifest
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step
from ckptkeeper.saving.reports import SaveHandle
from ckptkeeper.storage import Store, join


@dataclass
class StepInfo:
    """A step as Orbax's policies expect it."""

    step: int
    time: datetime
    recorded: dict[str, float | None] = field(default_factory=dict)
    """The metrics in the step's record."""
    read_metrics: Callable[[], Any] = lambda: None

    @functools.cached_property
    def metrics(self) -> Any:
        """The metrics as they were passed to `save`."""
        return self.read_metrics()


class _Save(NamedTuple):
    info: StepInfo
    handle: SaveHandle


class _ReadersRun(Run):
    def manifest(self) -> Manifest | None:
        """Ignores a damaged manifest. The steps can be read without it, and the manager's Keeper replaces it."""
        with suppress(DamagedCheckpoint):
            return super().manifest()
        return None


class Steps:
    """A cached list of steps. It only reads the run: changes go through the manager's Keeper."""

    def __init__(self, store: Store, step_name: str) -> None:
        self.store, self.run, self.step_name = store, _ReadersRun(store, step_name), step_name
        self.passed_over: list[Step] = []
        """The damaged steps that a restore fell back from. They are not reported."""
        self.keeper_is_shared = False
        """Whether the caller has the Keeper. It may then rewind or delete at any time."""
        self._infos: list[StepInfo] | None = None
        self._pending: _Save | None = None
        """The latest save, until it has been waited for."""
        self._latest_saved: int | None = None
        """The latest step, while a save of our own tells it without a listing."""
        self._prune_may_be_running = False

    @property
    def latest(self) -> int | None:
        if self._infos is None and self._latest_saved is not None:
            return self._latest_saved
        return self.infos[-1].step if self.infos else None

    @property
    def infos(self) -> list[StepInfo]:
        """Oldest first."""
        if self._infos is None:
            self._infos = self._list()
        return self._infos

    @property
    def numbers(self) -> list[int]:
        return [info.step for info in self.infos]

    def forget(self) -> None:
        """Makes the next question list the run again."""
        self._infos = self._latest_saved = None
        self._prune_may_be_running = self._pending is not None

    def forget_pins(self) -> None:
        """Call when pins have changed. Between saves, the steps that were read before are not read again."""
        self.run = _ReadersRun(self.store, self.step_name)

    def save_started(self, info: StepInfo, handle: SaveHandle) -> None:
        self._pending = _Save(info, handle)
        self._infos, self._latest_saved = None, info.step
        self._prune_may_be_running = True

    def save_awaited(self) -> None:
        """Does nothing if the save is still in flight."""
        if self._pending and self._pending.handle.done():
            if self._pending.handle.failed or self.keeper_is_shared:
                self._latest_saved = None
            self._pending = self._infos = None

    def restored_latest(self, step: Step, damaged: list[Step]) -> None:
        """Makes `step`, which a restore chose as the newest intact one, the latest."""
        self.passed_over += damaged
        if self.latest != step.step:
            self.forget()
            self._infos = [info for info in self.infos if info.step <= step.step]

    def folder(self, number: int) -> str:
        return self.step_name.format(number)

    def is_named(self, step: Step) -> bool:
        """Whether the step's folder has the name that this manager would give it."""
        return step.folder == self.folder(step.step)

    def is_passed_over(self, step: Step) -> bool:
        return any((step.folder, step.saved_at) == (one.folder, one.saved_at) for one in self.passed_over)

    def describe(self, step: Step) -> StepInfo:
        saved_at = datetime.fromtimestamp(step.saved_at, UTC)
        return StepInfo(step.step, saved_at, step.metrics, functools.partial(read_metrics, self.store, step.folder))

    def _list(self) -> list[StepInfo]:
        listing = self.run.listing(fresh=self._pending is None or self._latest_saved is None)
        pending = None
        # A save that has failed counts until its error is raised, which all processes do at the same call.
        if self._pending and (not self._pending.handle.done() or self._pending.handle.unseen_error):
            pending = self._pending.info
        if pending and not listing.find(pending.step):
            folder, time = self.folder(pending.step), pending.time.timestamp()
            listing.steps.append(Step(pending.step, folder, saved_at=time, metrics=pending.recorded, nan_leaves=0))
        steps = listing.steps
        if self._prune_may_be_running:  # in the background, and perhaps in another process
            verdicts = self.run.plan(listing, self.run.policy()).verdicts
            steps = [verdict.step for verdict in verdicts if verdict.action != "drop"]
        steps = [step for step in steps if self.is_named(step) and not self.is_passed_over(step)]
        return [pending if pending and step.step == pending.step else self.describe(step) for step in steps]


def read_metrics(store: Store, folder: str) -> Any:
    key = join(folder, METRICS_FILE)
    return read_orbax_json(store, key) if store.exists(key) else None
