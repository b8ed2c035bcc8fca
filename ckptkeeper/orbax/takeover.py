"""Examining a folder that stock Orbax may have used, before a manager becomes its writer."""

from contextlib import suppress

from ckptkeeper.errors import DamagedCheckpoint
from ckptkeeper.format.orbax_files import STEP_METADATA
from ckptkeeper.format.reading import read_orbax_json
from ckptkeeper.orbax.steps import Steps
from ckptkeeper.run import layout
from ckptkeeper.run.folders import written_by_us
from ckptkeeper.storage import MARKER, join


def require_one_series(steps: Steps) -> None:
    """Refuses a run whose own steps are named otherwise. Orbax allows that, but our policy would delete them."""
    others = [step for step in steps.run.listing().steps if step.owned and not steps.is_named(step)]
    if others:
        raise ValueError(
            f"{steps.store.url} has the step {others[-1].folder!r}, which this manager would call "
            f"{steps.folder(others[-1].step)!r}. A folder holds one series: use the step_prefix and "
            "step_format_fixed_length that it was saved with, or another folder."
        )


def unfinished_saves(steps: Steps) -> list[str]:
    """The folders of the saves that stock Orbax began under this manager's names, and never committed."""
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
