"""`export`: a step, or any checkpoint that can be loaded, as safetensors."""

from argparse import Namespace
from functools import partial

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_steps, resolve
from ckptkeeper.cli.output import count
from ckptkeeper.cli.status import Status
from ckptkeeper.errors import StateMismatch, StepExists
from ckptkeeper.exporting.export import Export
from ckptkeeper.run.opening import read_folder, read_step
from ckptkeeper.run.run import Run
from ckptkeeper.units import format_size, parse_size


def main(arguments: Namespace) -> Status:
    *step, out = arguments.rest
    if len(step) > 1:
        raise ValueError("Give at most one step, and then the file to write, as in: export RUN best model.safetensors")
    shard_size = arguments.max_shard_size
    export = Export(
        out,
        subtree=arguments.subtree,
        dtype=arguments.dtype,
        rename=dict(arguments.rename or ()),
        max_shard_size=None if shard_size is None else parse_size(shard_size, "--max-shard-size"),
        overwrite=arguments.overwrite,
    )
    place = resolve(arguments.path)
    write = partial(export.from_checkpoint, item=place.item)
    try:
        if place.folder is None or step:
            run, (chosen,) = find_steps(place, step or ["latest"])
            done = read_step(run, chosen, write).value
        else:
            done = read_folder(Run(place.store), place.folder, write)
    except (StepExists, StateMismatch) as error:  # nothing was changed, and other arguments would do
        raise ValueError(str(error)) from None
    if arguments.json:
        output.print_json(done._asdict())
    else:
        shards = f" in {len(done.files) - 1} shards" if len(done.files) > 1 else ""
        output.say(f"Exported {count(done.tensors, 'tensor')} of {done.source}: {format_size(done.bytes)}{shards}.")
        output.say(done.files[-1], "bold")
    return Status.OK
