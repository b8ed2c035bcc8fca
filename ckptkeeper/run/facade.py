"""`ck.Run`: what a program beside the trainer may do with a run."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ckptkeeper.errors import NoCheckpoint
from ckptkeeper.format.contents import DEFAULT_ITEM
from ckptkeeper.format.orbax_files import STEP_METADATA
from ckptkeeper.run import run, watching
from ckptkeeper.run.metrics import check_metrics, flatten_metrics
from ckptkeeper.run.opening import locate, read_step
from ckptkeeper.storage import Location, join, open_store
from ckptkeeper.units import Duration, parse_count, parse_duration

if TYPE_CHECKING:
    from ckptkeeper.format.reading import Checkpoint

log = logging.getLogger("ckptkeeper")


class LeafInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class StepInfo:
    """What `Run.info` tells of a step."""

    step: int
    path: str
    saved_at: float
    """In seconds since the epoch. 0 if stock Orbax did not say."""
    size: int
    """The bytes that it takes on disk, with the files that it shares with other steps."""
    metrics: dict[str, float]
    """A value that was not finite is NaN."""
    custom_metadata: dict[str, Any]
    pinned: bool
    kept_because: tuple[str, ...]
    """The reasons that `ckptkeeper inspect` shows. Empty if the next prune deletes the step."""
    leaves: dict[str, LeafInfo] = field(repr=False)
    """The shape and dtype of each array, by its path. In a step of `Items`, that starts with the item's name."""


class Run:
    """A run, as an evaluator or a notebook sees it. It is safe beside a live trainer, and imports no JAX.

    Args:
        path: The run's folder, or a `gs://` or `s3://` URL. It need not exist yet, and is not created.

    Raises:
        NoCheckpoint: `path` is a single step.

    Example::

        run = ck.Run("runs/pi0")
        for step in run.watch(timeout="2h"):
            run.record(step, {"eval/loss": evaluate(ck.load(run.path, step=step))})
    """

    def __init__(self, path: Location) -> None:
        store = open_store(path)
        place = locate(store)
        if place.folder is not None:
            raise NoCheckpoint(f"{store.url} is a single checkpoint, not a run. Give its run: {place.store.url}")
        self.path = store.url
        self._run = run.Run(store)

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    def steps(self) -> list[int]:
        """Lists the steps that can be loaded.

        Returns:
            Their numbers, oldest first.

        Example::

            newest = run.steps()[-1]
        """
        return list(dict.fromkeys(step.step for step in self._run.listing().steps if not step.damage))

    def info(self, step: int | Literal["latest", "best"] = "latest") -> StepInfo:
        """Describes a step, without reading its arrays.

        Args:
            step: A number, "latest" or "best".

        Returns:
            Its metrics, custom metadata, size and leaves, and why it is kept.

        Raises:
            NoCheckpoint: There is no such step.
            DamagedCheckpoint: Its metadata is unreadable.

        Example::

            print(run.info("best").metrics)
        """
        listing = self._run.listing()
        (leaves, custom_metadata), found, _ = read_step(self._run, step, _describe, hold=False)
        if found not in listing.steps:  # it was saved or scored just now
            listing = self._run.listing(fresh=False)
        verdicts = self._run.plan(listing, self._run.policy()).verdicts
        reasons = next((v.reasons for v in verdicts if v.step.folder == found.folder and v.action != "drop"), ())
        return StepInfo(
            step=found.step,
            path=self._run.store.path(found.folder),
            saved_at=found.saved_at,
            size=found.size,
            metrics={name: math.nan if value is None else value for name, value in found.metrics.items()},
            custom_metadata=custom_metadata,
            pinned=found.pinned,
            kept_because=reasons,
            leaves=leaves,
        )

    def watch(self, *, after: int | None = None, timeout: Duration | None = None) -> Iterator[int]:
        """Yields the newest step, and then each later one as it is committed, in order.

        While the loop runs, no prune deletes or thins a step that it has not finished with, unless the disk or
        `max_bytes` has no room for it. After a rewind, the steps that are saved anew are yielded too.

        Args:
            after: Starts with the first step after this one, instead of the newest.
            timeout: Ends the loop once it has waited this long for a step. By default it waits for ever.

        Returns:
            An iterator of step numbers.

        Raises:
            ValueError: An argument is invalid.

        Example::

            for step in run.watch(after=0, timeout="2h"):
                print(step, run.info(step).metrics)
        """
        seconds = math.inf if timeout is None else parse_duration(timeout, "timeout")
        start = None if after is None else parse_count(after, "after", least=-1)
        return watching.watch(run.Run(self._run.store, finds_links=False), start, seconds)

    def record(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to a step. The trainer's `Best` rules count them from its next save on.

        Args:
            step: The step.
            metrics: Names and numbers, as for `Keeper.save`. They replace earlier values of the same names.

        Raises:
            NoCheckpoint: The step has been pruned, was never saved, or has not been adopted.

        Example::

            run.record(100, {"eval/loss": 0.31})
        """
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict of names and numbers, not a {type(metrics).__name__}.")
        numbers, skipped = flatten_metrics(metrics)
        check_metrics(numbers)
        if skipped:
            log.warning("These metrics are not single numbers, so they are not recorded: %s.", skipped)
        self._run.add_metrics(self._existing(step), numbers)

    def pin(self, step: int, note: str = "") -> None:
        """Keeps a step, with all its items, whatever the policy says.

        Args:
            step: The step.
            note: Why it is kept, for `ckptkeeper inspect` to show.

        Raises:
            NoCheckpoint: There is no such step.

        Example::

            run.pin(600, "in the paper")
        """
        self._run.pin(self._existing(step), note)

    def unpin(self, step: int) -> None:
        """Removes a step's pin, if it has one. The policy applies to it again from the next prune on.

        Args:
            step: The step.

        Raises:
            NoCheckpoint: There is no such step.

        Example::

            run.unpin(600)
        """
        self._run.unpin(self._existing(step))

    def _existing(self, step: int) -> int:
        """Looks before the editor's lock is taken, which would create a mistyped run's folder."""
        number = parse_count(step, "step", least=0)
        self._run.forget_steps({number})
        return self._run.find(number).step


def _describe(checkpoint: "Checkpoint") -> tuple[dict[str, LeafInfo], dict[str, Any]]:
    """Returns the leaves and the custom metadata."""
    from ckptkeeper.format.reading import read_orbax_json  # NumPy is a slow import

    is_bare = list(checkpoint.items) == [DEFAULT_ITEM]
    leaves = {
        "/".join(leaf.path if is_bare else (item, *leaf.path)): LeafInfo(leaf.shape, leaf.dtype)
        for item, leaf in checkpoint.arrays()
    }
    key = join(checkpoint.folder, STEP_METADATA)  # early versions of Orbax wrote none
    metadata = read_orbax_json(checkpoint.store, key) if checkpoint.store.exists(key) else {}
    return leaves, metadata.get("custom_metadata") or {}
