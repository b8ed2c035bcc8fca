"""The entries that Orbax's manager gives to its `logger`."""

import dataclasses
import time
from typing import Any

from orbax.checkpoint.logging import step_statistics


def save_entry(step: int, directory: str, times: tuple[float, ...], blocking: bool, preempted: bool) -> dict[str, Any]:
    """`times` are those of the call, of the end of the wait for the previous save, and of the end of the capture."""
    began, waited, captured = times
    entry = step_statistics.SaveStepStatistics(
        step=step,
        directory=directory,
        reached_preemption=preempted,
        preemption_received_at=began if preempted else None,
        synchronous=blocking,
        wait_for_prev_start_time=began,
        wait_for_prev_duration_secs=waited - began,
        checkpointer_blocking_start_time=waited,
        checkpointer_blocking_duration_secs=captured - waited,
        get_old_steps_start_time=captured,
        get_old_steps_duration_secs=0.0,  # they are found in the background
        checkpoint_manager_blocking_start_time=began,
        checkpoint_manager_blocking_duration_secs=time.time() - began,
    )
    return dataclasses.asdict(entry)


def restore_entry(step: int, directory: str, began: float) -> dict[str, Any]:
    seconds = time.time() - began
    entry = step_statistics.RestoreStepStatistics(
        step=step,
        directory=directory,
        checkpointer_start_time=began,
        checkpointer_duration_secs=seconds,
        checkpoint_manager_start_time=began,
        checkpoint_manager_duration_secs=seconds,
    )
    return dataclasses.asdict(entry)
