"""How a manager learns of a preemption, and who then ends the job: the program, or the signal that was held back."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import orbax.checkpoint as ocp

from ckptkeeper.config.settings import Settings
from ckptkeeper.orbax.writing import ManagerKeeper
from ckptkeeper.triggers.holding import Hold
from ckptkeeper.units import format_duration

log = logging.getLogger("ckptkeeper")


class PreemptionWatch:
    def __init__(self, settings: Settings, open_keeper: Callable[[], ManagerKeeper], *, read_only: bool) -> None:
        """`open_keeper` makes the manager the run's writer, so it is called only when there is a need."""
        self._open, self._read_only, self._has_schedule = open_keeper, read_only, bool(settings.save_every)
        self._hold = Hold(settings.grace) if settings.signals and not read_only else None
        """For a program that does not ask `reached_preemption`. None once a signal has been passed on."""
        self._holder: ManagerKeeper | None = None
        """The Keeper that holds signals back, once the program is known to call at every step."""
        self._program_asks = self._has_warned = False
        self._declined_step: int | None = None
        self.step: int | None = None
        """The latest step at which the job was known to be preempted."""
        self.owes_signal = False
        """Whether a signal has come, and is held back until the step is saved."""

    def ask(self, step: int) -> bool:
        """For `reached_preemption`. From now on the program is in charge, and no signal is passed on."""
        self._program_asks = not self._read_only
        if self._holder:
            self._holder.stop_holding()
        self._stop_holding()
        self.poll(step)
        # A signal that comes just after `save` has passed over this step must not end the job without a save.
        return self.step == step and step != self._declined_step

    def poll(self, step: int) -> bool:
        """Looks for a preemption. Returns whether the Keeper has a reason of its own to save."""
        due = preempted = False
        if self._hold:
            self._hold.note_call(step)
        # This depends on step numbers alone, so all processes begin at the same call.
        is_main = threading.current_thread() is threading.main_thread()
        if self._hold and (self._holder or (self._hold.is_every_step and is_main)):
            self._holder = self._open()
            due, preempted = self._holder.is_due_holding(step, self._hold)
            self.owes_signal = preempted
        elif not self._read_only and (self._program_asks or self._has_schedule):
            keeper = self._open()
            due = keeper.is_due(step, catch_signals=self._program_asks)
            preempted = due and keeper.preempted
        if preempted or (not self._program_asks and ocp.utils.reached_preemption(step)):
            self.step = step
        return due

    def poll_forced(self, step: int) -> None:
        """For a save that did not ask whether it is due."""
        if self._hold:
            self.poll(step)

    def poll_unsavable(self, step: int) -> None:
        """For a step that the run has already. There is nothing for a signal to wait for."""
        if self._holder:
            self.poll(step)
        if self.owes_signal:
            with self.last_save():
                pass

    def note_answer(self, step: int, is_wanted: bool) -> None:
        """Call with what `should_save` returns."""
        self._declined_step = None if is_wanted else step
        if self._hold and not is_wanted:
            self._hold.note_declined()

    def note_save(self, step: int, keeper: ManagerKeeper) -> bool:
        """Call as a save starts. Returns whether it is for a preemption."""
        self._declined_step = None
        if self.step == step and not (self._program_asks or self.owes_signal):
            keeper.note_preemption(step, signal.SIGTERM)
        return self.step == step

    @contextmanager
    def last_save(self) -> Iterator[None]:
        """Lets the signal that is owed take effect after the block, once no save is in flight."""
        hold, keeper = self._hold, self._holder
        assert hold and keeper
        hold.is_saving = True
        try:
            yield
        finally:
            self._stop_holding()
            keeper.pass_signal_on()

    def warn_if_unprotected(self, directory: str) -> None:
        """Call after a save. The program may yet ask `reached_preemption`, so one call alone tells nothing."""
        hold = self._hold
        if hold and hold.stride and not hold.expects_call and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A signal will end this job without a save to %s, because the program calls too seldom: %s. To save "
                "first, call save at every step and leave the interval to Orbax's options, or ask reached_preemption "
                "at every step. If a step takes longer than %s, set `grace` as well.",
                directory,
                f"after {hold.stride} steps and {format_duration(hold.gap)}",
                format_duration(hold.patience),
            )

    def _stop_holding(self) -> None:
        self._hold, self._holder, self.owes_signal = None, None, False
