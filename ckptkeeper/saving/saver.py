"""Running saves one at a time, in step with the job's other processes, and never losing an error."""

import logging
import math
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import jax

from ckptkeeper.hosts.cluster import Cluster
from ckptkeeper.memory.projection import LARGEST_CHUNK
from ckptkeeper.saving import uniformity
from ckptkeeper.saving.assembly import Part
from ckptkeeper.saving.links import Links

if TYPE_CHECKING:
    from ckptkeeper.triggers.monitor import Monitor
from ckptkeeper.config.settings import Settings
from ckptkeeper.run.metrics import flatten_metrics
from ckptkeeper.run.writer import Draft, Writer
from ckptkeeper.saving.planner import Planner
from ckptkeeper.saving.reports import SaveHandle, SaveReport
from ckptkeeper.saving.save import OrbaxMetadata, Save
from ckptkeeper.storage import Store
from ckptkeeper.threads import Task, try_start

log = logging.getLogger("ckptkeeper")


class Saver:
    """Only the primary process has a `writer`."""

    def __init__(
        self,
        store: Store,
        writer: Writer | None,
        cluster: Cluster,
        planner: Planner,
        monitor: "Monitor",
        settings: Settings,
        on_save: Callable[[SaveReport], object] | None,
    ) -> None:
        self._store, self._writer, self._cluster, self._planner = store, writer, cluster, planner
        self._monitor, self._on_save, self._step_name = monitor, on_save, settings.step_name
        self._links = Links(store) if settings.link_unchanged else None
        self._task: Task | None = None
        self._skipped_metrics: set[str] = set()
        self.handle: SaveHandle | None = None
        """The latest save's."""
        self.finished_at = -math.inf
        self.newest: int | None = None
        """The step that was last saved or resumed, or is in flight."""

    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any],
        for_orbax: OrbaxMetadata,
        tracked: Callable[[], bytes | None],
    ) -> SaveHandle:
        called = time.monotonic()
        self.wait_for_commit()
        waited = time.monotonic() - called
        prepared: list[Save] = []

        def prepare() -> tuple[int, dict[str, str]]:
            numbers = self.numbers(metrics)
            if self._writer:
                self._writer.check_step(step, numbers)
            prepared.append(save := Save(self._store, self._planner, self._links, state, numbers, for_orbax, tracked()))
            save.projection.check()
            digests = uniformity.digests(save.snapshot) if self._cluster.processes > 1 else {}
            return save.projection.chunk_bytes, {"the step's number": str(step), **digests}

        draft, chunk_bytes = self._cluster.agree("begin", prepare, lambda offers: self._begin(step, offers))
        prepared[0].draft = Draft(*draft)
        return self._start(prepared[0], chunk_bytes, waited)

    def wait_for_commit(self) -> None:
        """Raises the error of a save that failed, once."""
        if self._task and not self._task.is_current:  # `on_save` may call the Keeper
            self._task.join()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.handle and self.handle.unseen_error:
            self.handle.result()

    def numbers(self, metrics: Mapping[str, Any]) -> dict[str, float | None]:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict of names and numbers, not a {type(metrics).__name__}.")
        with jax.transfer_guard("allow"):
            numbers, skipped = flatten_metrics(metrics)
        if news := sorted(set(skipped) - self._skipped_metrics):
            self._skipped_metrics.update(news)
            log.warning("These metrics are not single numbers, so they are not recorded: %s.", news)
        return numbers

    def _begin(self, step: int, offers: list[Any]) -> tuple[Draft, int]:
        assert self._writer
        uniformity.require_uniform([digests for _, digests in offers])
        chunk_bytes = min(LARGEST_CHUNK, *(chunk_bytes for chunk_bytes, _ in offers))
        return self._writer.begin(step, self._step_name and self._step_name.format(step)), chunk_bytes

    def _start(self, save: Save, chunk_bytes: int, waited: float) -> SaveHandle:
        """From here on `_finish` ends the save, even one that has failed: the other processes expect to hear."""
        self.handle = handle = SaveHandle(save.draft.step)
        previous, self.newest, self._monitor.saving = self.newest, handle.step, True
        failure = None

        def write() -> Part:
            if failure:
                raise failure
            return save.write(commits=self._cluster.is_primary)

        def finish() -> None:
            outcome = self._finish(save, write, waited)
            if not isinstance(outcome, SaveReport):
                self.newest = previous
            self._monitor.saving, self.finished_at = False, time.monotonic()
            handle.finish(outcome)
            if isinstance(outcome, SaveReport):
                self._announce(outcome, save.metrics)

        self._task, healthy = None, False
        try:
            save.plan(self._cluster, chunk_bytes)
            self._task = try_start(finish)
            healthy = save.capture(wait=self._task is not None)
        except BaseException as error:
            failure = error
        if not self._task:  # the plan failed, or no thread can be had: a save that blocks is better than none
            finish()
        if not (healthy and self._task):
            self.wait_for_commit()
        if failure:
            raise failure
        return handle

    def _finish(self, save: Save, write: Callable[[], Part], waited: float) -> SaveReport | BaseException:
        writer = self._writer

        def commit(parts: list[Any]) -> None:
            assert writer
            save.commit(writer, parts)
            writer.prune()  # before the others hear, so that all processes then see the same steps

        try:
            with writer.writing(save.draft) if writer else nullcontext():
                self._cluster.agree("commit", write, commit)
            return save.report(waited)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the staged copy of the state
            error.add_note(f"This happened while step {save.draft.step} was being saved to {self._store.url}.")
            save.release()
            if writer:
                writer.abort(save.draft)
            return error

    def _announce(self, report: SaveReport, metrics: dict[str, float | None]) -> None:
        log.info("%s", report)
        if self._writer:
            self._writer.run.note("save", **report.scalars(""), metrics=metrics)
        self._monitor.sample(record=True)
        try:
            if self._on_save:
                self._on_save(report)
        except Exception:
            log.exception("on_save failed for step %d, which is safely saved.", report.step)
