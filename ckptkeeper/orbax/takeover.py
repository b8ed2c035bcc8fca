"""What the primary process does to a folder so that our policy treats it as Orbax's options would."""

from contextlib import suppress

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format.orbax_files import STEP_METADATA
from ckptkeeper.format.reading import read_orbax_json
from ckptkeeper.orbax.policy import Retention
from ckptkeeper.orbax.steps import Info, Steps
from ckptkeeper.run import layout
from ckptkeeper.run.catalog import written_by_us
from ckptkeeper.run.retention import Step
from ckptkeeper.storage import MARKER, join


def require_one_series(steps: Steps) -> None:
    """Orbax lets managers share a folder under different prefixes. Here one's policy would delete the other's steps."""
    if others := [step for step in steps.run.listing().steps if step.owned and not steps.is_named(step)]:
        raise ValueError(
            f"{steps.store.url} has the step {others[-1].folder!r}, which this manager would call "
            f"{steps.folder(others[-1].step)!r}. A folder holds one series: use the step_prefix and "
            "step_format_fixed_length that it was saved with, or another folder."
        )


def take_over(steps: Steps, retention: Retention) -> None:
    """Clears stock Orbax's unfinished saves, and adopts the steps that it would rotate."""
    for folder in _unfinished(steps):
        steps.store.delete_tree(folder)
    if not retention.rotates:
        return
    # The caller's best_fn may raise, so it runs before any step becomes ours to delete.
    scores = {step.step: _new_scores(steps.describe(step), retention) for step in steps.stored() if not step.damage}
    steps.run.adopt(folders=[steps.folder(number) for number in scores])
    for step in steps.stored():
        if step.owned and scores.get(step.step):
            steps.run.add_metrics(step.step, scores[step.step])
    update_pins(steps, retention)


def update_pins(steps: Steps, retention: Retention, coming: Info | None = None) -> None:
    """Runs before each save, whose prune then sees the pins. Until then the newest step is safe without one."""
    stored = [step for step in steps.stored() if not step.damage]
    infos = [*map(steps.describe, stored), *([coming] if coming else [])]
    wanted: dict[int, str] = {}
    for name, rule in retention.pin_rules if infos else ():
        wanted |= {info.step: name for info, keeps in zip(infos, rule(infos), strict=True) if keeps}
    for step in stored:
        if step.step not in wanted:
            _release_pin(steps, step)
        elif step.owned and not step.pinned:
            steps.run.pin(step.step, layout.RULE_PIN + wanted[step.step])


def make_deletable(steps: Steps, number: int) -> None:
    """For a step that the caller has asked to delete."""
    for step in steps.stored():
        if step.step == number:
            _release_pin(steps, step)
            steps.run.adopt(folders=[step.folder])


def _release_pin(steps: Steps, step: Step) -> None:
    """Leaves a pin that a person set."""
    if step.pinned and steps.run.pin_note(step).startswith(layout.RULE_PIN):
        steps.run.unpin(step.step)


def _new_scores(info: Info, retention: Retention) -> dict[str, float | None]:
    if not retention.reads_metrics:
        return {}
    scores = retention.scores(info.metrics)
    if info.metrics is None:  # with prevent_write_metrics, the recorded score is all that is left
        return {name: score for name, score in scores.items() if name not in info.recorded}
    return {name: score for name, score in scores.items() if (name, score) not in info.recorded.items()}


def _unfinished(steps: Steps) -> list[str]:
    store, listing = steps.store, steps.run.listing(fresh=False)

    def is_named(folder: str) -> bool:
        match = layout.STEP_NAME.fullmatch(folder)
        return match is not None and folder == steps.folder(int(match["step"]))

    def never_committed(folder: str) -> bool:
        """A step that was uploaded from a disk lacks the marker too, but it has the time of its commit."""
        if not store.exists(join(folder, MARKER)) and not written_by_us(store, folder):
            with suppress(DamagedCheckpoint, TypeError, KeyError):
                return read_orbax_json(store, join(folder, STEP_METADATA))["commit_timestamp_nsecs"] is None
        return False

    found = [name for name in listing.orbax_leftovers if is_named(name.partition(layout.TEMPORARY)[0])]
    if store.commits.missing_file(()):  # where the marker is the commit, stock Orbax writes under the final name
        others = {entry.name for entry in store.entries("")} - {step.folder for step in listing.steps}
        found += [name for name in others if is_named(name) and never_committed(name)]
    return found
