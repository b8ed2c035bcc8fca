"""Orbax's options: those that become Keeper settings, those that are refused, and the ones that say when to save."""

import dataclasses
from datetime import UTC, datetime
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

import orbax.checkpoint as ocp

from ckptkeeper.orbax.errors import CannotHonour
from ckptkeeper.orbax.steps import StepInfo
from ckptkeeper.run.layout import STEP_NAME
from ckptkeeper.storage import Store

_HONOURED = {
    *("max_to_keep", "keep_period", "keep_time_interval", "should_keep_fn", "preservation_policy"),
    *("best_fn", "best_mode", "keep_checkpoints_without_metrics", "prevent_write_metrics", "todelete_subdir"),
    *("save_interval_steps", "save_on_steps", "should_save_fn", "save_decision_policy"),
    *("step_prefix", "step_format_fixed_length", "step_name_format"),
    *("create", "read_only", "save_root_metadata", "enable_async_checkpointing"),
    *("async_options.timeout_secs", "async_options.post_finalization_callback"),
    "enable_should_save_is_saving_in_progress_check",
}
_ONLY_FOR_SPEED = {
    *("cleanup_tmp_directories", "enable_background_delete", "num_deletion_threads", "lightweight_initialize"),
    *("single_host_load_and_broadcast", "file_options.skip_sync_file_validations"),
    *("async_options.barrier_sync_fn", "async_options.create_directories_asynchronously"),
    "multiprocessing_options.barrier_sync_key_prefix",
}
_GROUPS = ("async_options", "multiprocessing_options", "file_options", "atomicity_options")
_REMEDIES = {
    "todelete_full_path": "Steps are deleted in the background, so nothing is gained by moving them.",
    "file_options.path_permission_mode": "Set the mode of the run's folder, or the umask.",
    "multiprocessing_options.primary_host": "Process 0 commits, to storage that all processes share.",
    "multiprocessing_options.active_processes": "Every process of the job takes part in a save.",
}


def refuse_unsupported(options: Any, prefix: str = "") -> None:
    """Raises for an option that is set and cannot be honoured.

    That includes any option that a later Orbax adds, since it may change what is saved or deleted.
    """
    defaults = type(options)()
    for field in dataclasses.fields(options):
        name, value = prefix + field.name, getattr(options, field.name)
        if name in _GROUPS and value is not None:
            refuse_unsupported(value, f"{name}.")
        elif name not in _HONOURED | _ONLY_FOR_SPEED and value != getattr(defaults, field.name):
            remedy = _REMEDIES.get(name, "")
            raise CannotHonour(
                f"ckptkeeper cannot honour the option {name}={value!r}. Remove it. {remedy}".rstrip(),
                affects_retention=name == "todelete_full_path",
            )


def trash_folder(options: Any, store: Store) -> str | None:
    """The folder of the run that dropped steps are moved to. Like Orbax, a bucket has none."""
    name = options.todelete_subdir
    if name is None or not store.local_path(""):
        return None
    folder = PurePosixPath(name)
    if not folder.parts or folder.is_absolute() or ".." in folder.parts or STEP_NAME.fullmatch(folder.parts[0]):
        raise CannotHonour(
            f"ckptkeeper cannot honour todelete_subdir={name!r}. Name a folder inside the run, and not like a step.",
            affects_retention=True,
        )
    return str(folder)


def step_name(options: Any) -> str:
    """The Keeper setting that names folders as the options do."""
    names = options.step_name_format or ocp.step.standard_name_format(
        step_prefix=options.step_prefix, step_format_fixed_length=options.step_format_fixed_length
    )
    prefix, separator, digits = names.build_name(0).rpartition("_")
    template = prefix + separator + ("{}" if len(digits) == 1 else f"{{:0{len(digits)}}}")
    if set(prefix) & set("{}/") or any(template.format(n) != names.build_name(n) for n in (0, 7, 1234567890)):
        raise CannotHonour(
            f"ckptkeeper cannot honour a step_name_format or step_prefix that gives names like {names.build_name(7)!r}."
            " A name is a number, perhaps padded with zeros, perhaps after a prefix and an underscore."
        )
    return template


def wants_save(options: Any, step: int, saved: Any, in_flight: int | None, preempted: bool) -> bool:
    """Whether Orbax would save a step that is later than all of `saved`."""
    policy = options.save_decision_policy
    if policy:
        context = SimpleNamespace(  # Orbax's own class has other fields in each version
            is_saving_in_progress=in_flight is not None
            and getattr(options, "enable_should_save_is_saving_in_progress_check", True),
            in_progress_step=in_flight,
            reached_preemption=preempted,
            multiprocessing_options=options.multiprocessing_options,
            cancel_in_progress_save=lambda: None,
        )
        return bool(policy.should_save(StepInfo(step, datetime.now(UTC)), saved.infos, context=context))
    if options.should_save_fn:
        return bool(options.should_save_fn(step, saved.latest)) or preempted
    every = options.save_interval_steps
    is_scheduled = bool(every and step % every == 0) or step in (options.save_on_steps or ())
    return preempted or is_scheduled or saved.latest is None
