"""What a save returns: a handle at once, and a report when it is durable."""

import threading
from dataclasses import asdict, dataclass

from ckptkeeper.threads import waiting_in
from ckptkeeper.units import format_duration, format_size


@dataclass(frozen=True)
class SaveReport:
    """What a save took, once its step is durable. `SaveHandle.result` returns it, and `on_save` is given it.

    On several hosts, the figures are this process's own. `str(report)` is the line that is logged.
    """

    step: int
    path: str
    stall_seconds: float
    """How long `save` held up its caller, with `waited_seconds`, but not the wait for queued train steps."""
    waited_seconds: float
    """How long it waited for the previous save."""
    duration_seconds: float
    """From the end of those waits until the step was durable."""
    bytes_by_place: dict[str, int]
    """How much was `linked`, copied on the `device`, on the `host` or to `scratch`, or written `direct`."""
    peak_memory_bytes: int
    """The most that the process's resident memory rose during the save."""
    projected_memory_bytes: int

    @property
    def total_bytes(self) -> int:
        """The size of the array data, wherever it went."""
        return sum(self.bytes_by_place.values())

    def scalars(self, prefix: str = "checkpoint/") -> dict[str, float]:
        """Returns the figures as one flat dict, as W&B and TensorBoard take them.

        Args:
            prefix: Starts every name.

        Example::

            ck.Keeper("runs/pi0", on_save=lambda report: wandb.log(report.scalars()))
        """
        figures = {name: value for name, value in asdict(self).items() if isinstance(value, int | float)}
        figures |= {f"{place}_bytes": size for place, size in self.bytes_by_place.items()}
        return {prefix + name: value for name, value in figures.items()}

    def __str__(self) -> str:
        places = ", ".join(f"{format_size(size)} {place}" for place, size in self.bytes_by_place.items() if size)
        return (
            f"Saved step {self.step} to {self.path}: {places or 'no arrays'}; durable in "
            f"{format_duration(self.duration_seconds)}; stalled {format_duration(self.stall_seconds)} "
            f"({format_duration(self.waited_seconds)} for the previous save); "
            f"memory +{format_size(self.peak_memory_bytes)}"
        )


class SaveHandle:
    """A save that may still be in flight, as `Keeper.save` returns it. `step` is its number.

    Keeping it is optional: if the save fails, the Keeper's next call raises the error.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.unseen_error: BaseException | None = None
        """The save's error, until it has been raised once."""
        self.waiting_threads: set[int] = set()
        self._outcome: SaveReport | BaseException | None = None
        self._finished = threading.Event()

    def done(self) -> bool:
        """Returns whether the save has ended, well or not. Never waits."""
        return self._finished.is_set()

    @property
    def failed(self) -> bool:
        """Whether the save has ended with an error, which `result` raises."""
        return isinstance(self._outcome, BaseException)

    def result(self, timeout: float | None = None) -> SaveReport:
        """Waits until the step is durable and the policy is applied.

        Args:
            timeout: The most seconds to wait. None waits for as long as it takes.

        Returns:
            The save's report.

        Raises:
            TimeoutError: The save is still going on. It is not cancelled.
            CheckpointError: The save failed, and nothing was committed.

        Example::

            report = keeper.save(100, state).result()
            print(report.duration_seconds)
        """
        with waiting_in(self.waiting_threads):
            is_done = self._finished.wait(timeout)
        if not is_done:
            raise TimeoutError(f"Step {self.step} is still being saved after {timeout} s.")
        if isinstance(self._outcome, SaveReport):
            return self._outcome
        assert self._outcome
        self.unseen_error = None
        raise self._outcome

    def finish(self, outcome: SaveReport | BaseException, is_seen: bool = False) -> None:
        """For the Keeper. An error that `is_seen` is not raised again by its next call."""
        self._outcome = outcome
        self.unseen_error = outcome if isinstance(outcome, BaseException) and not is_seen else None
        self._finished.set()
