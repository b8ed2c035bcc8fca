"""The steps of `flax.training.checkpoints`, which are one msgpack file each. They are read, and never changed."""

from contextlib import suppress

from ckptkeeper.format.foreign.recognizing import file_format
from ckptkeeper.run.layout import STEP_NAME, number_of, series_of
from ckptkeeper.run.run import Run
from ckptkeeper.run.step import Step

_USUAL_PREFIX = "checkpoint"


def readable_steps(run: Run, *, fresh: bool = True) -> list[Step]:
    """The run's steps, oldest first. Until it has a step that is a folder, these are Flax's files."""
    listing = run.listing(fresh=fresh)
    return listing.steps if listing.steps or listing.other_series else flax_steps(run)


def flax_steps(run: Run) -> list[Step]:
    """Oldest first, and without those that `rewind(0)` chose to start afresh beside."""
    store, manifest = run.store, run.manifest()
    files = {entry.name for entry in store.entries("") if not entry.is_folder and STEP_NAME.fullmatch(entry.name)}
    files -= set(manifest.ignored if manifest else ())
    prefixes = [_USUAL_PREFIX] if run.step_name is None else [series_of(run.step_name), _USUAL_PREFIX]
    for prefix in filter(None, prefixes):
        series = sorted((name for name in files if series_of(name) == prefix), key=number_of)
        if any(file_format(store, name) == "msgpack" for name in series):
            steps = []
            for name in series:
                with suppress(FileNotFoundError):  # Flax has just pruned it
                    saved_at, items = store.modified(name), {"default": store.size(name)}
                    steps.append(Step(number_of(name), name, owned=False, saved_at=saved_at, items=items))
            return steps
    return []
