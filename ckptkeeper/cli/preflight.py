"""`preflight`: would this checkpoint, or a state of this size, save and restore on this machine?"""

from argparse import Namespace
from glob import glob
from typing import Any

from ckptkeeper.cli import output
from ckptkeeper.cli.finding import find_steps, resolve, step_at
from ckptkeeper.cli.options import as_flag, default_path, read_options
from ckptkeeper.cli.output import Row, count
from ckptkeeper.cli.status import Status
from ckptkeeper.config.files import read_environment
from ckptkeeper.config.settings import Settings
from ckptkeeper.memory.preflight import Preflight, reading_demand
from ckptkeeper.memory.projection import LARGEST_CHUNK, Demand, Projection
from ckptkeeper.run.opening import Located, open_step
from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, open_store
from ckptkeeper.units import format_duration, format_size, parse_size

_TYPICAL_LEAVES = 200
_DEVICE_FILES = {"gpu": ("/dev/nvidia[0-9]*", "/dev/kfd"), "tpu": ("/dev/accel[0-9]*",)}


def main(arguments: Namespace) -> Status:
    config = read_options(arguments)
    settings = _settings(arguments, config)
    device = arguments.device or next((kind for kind, files in _DEVICE_FILES.items() if any(map(glob, files))), "cpu")
    step, source = None, None
    if arguments.size is None:
        if arguments.path is None and "directory" not in config:
            raise ValueError("Give a run or a step, or the state's size, as in --size 52GB.")
        place, step = _checkpoint(default_path(config) if arguments.path is None else arguments.path)
        checkpoint = open_step(place.store, place.folder or "")
        reading = reading_demand(checkpoint, checkpoint.arrays(place.item))
        store, source = place.store, checkpoint.path
    else:
        store = open_store(config.get("directory", ".") if arguments.path is None else arguments.path)
        size = parse_size(arguments.size, "--size")
        reading = Demand(size, _TYPICAL_LEAVES, fixed_chunk=min(size, LARGEST_CHUNK))

    target = store if arguments.to is None else open_store(arguments.to)
    _require_folder(target)
    preflight = Preflight(target, settings, scratch=settings.scratch_for(target.url), only_looks=True)
    if arguments.write_speed is not None:
        preflight.learn(parse_size(arguments.write_speed.removesuffix("/s"), "--write-speed"), 1.0)
    elif step and not step.thinned and target is store:
        preflight.learn(step.plain_bytes or step.size, step.save_seconds)
    where = (reading.bytes, False) if device == "cpu" else (0, True)  # the state is not in memory yet
    save = preflight.save(Demand(reading.bytes, reading.leaves, max(1, reading.bytes)).placed(*where))
    restore = Preflight(store, settings).restore(source or store.url, reading.placed(*where))
    if arguments.json:
        about = {"ok": save.ok and restore.ok, "bytes": reading.bytes, "device": device, "checkpoint": source}
        output.print_json({**about, "save": _to_json(save), "restore": _to_json(restore)})
    else:
        _print(save, restore, source, device)
    return Status.OK if save.ok and restore.ok else Status.NO


def _settings(arguments: Namespace, config: dict[str, Any]) -> Settings:
    names = ("host_budget", "scratch", "scratch_budget", "memory_limit", "grace", "compression")
    flags = {name: value for name, value in vars(arguments).items() if name in names and value is not None}
    values = read_environment() | config | flags
    try:
        return Settings.parse({name: values.get(name) for name in names})
    except ValueError as error:
        raise as_flag(error) from None


def _checkpoint(path: str) -> tuple[Located, Step | None]:
    place = resolve(path)
    if place.folder is not None:
        return place, step_at(place)
    run, (step,) = find_steps(place, ["latest"])
    return Located(run.store, step.folder), step


def _require_folder(store: Store) -> None:
    parent, name = store.split()
    if name and parent.exists(name):
        raise ValueError(f"{store.url} is a file, not a folder. Check the path.")


def _print(save: Projection, restore: Projection, source: str | None, device: str) -> None:
    size, space, both = format_size(save.demand.bytes), save.space, (save, restore)
    where = (
        "in host memory (--device cpu)" if device == "cpu" else f"on a {device.upper()}, whose memory is not checked"
    )
    free = "no known limit" if space.bytes is None else f"{format_size(space.bytes)} free"
    unknown = "depends on the storage: give --write-speed"
    arrays = f" in {count(save.demand.leaves, 'array')}" if source else ""
    stall, spare = save.stall_seconds, "" if device == "cpu" else ", or less with spare device memory"
    output.facts(
        [
            ("State", f"{size}{arrays}, {where}"),
            ("From", source),
            ("Saved to", save.path),
            ("Storage", f"{format_size(save.disk_bytes)} a step, {free}"),
            ("Scratch", save.scratch_summary),
            ("Stall", unknown if stall is None else format_duration(stall) + spare),
            ("Durable in", unknown if save.save_seconds is None else format_duration(save.save_seconds)),
        ]
    )
    output.say()
    fixed = "threads, metadata, drivers" + (", and the step's files on tmpfs" if space.in_memory else "")
    rows = [
        ("the state itself", [one.demand.resident for one in both]),
        (fixed, [one.fixed_bytes - one.demand.resident for one in both]),
        (
            "chunks in flight",
            [one.peak_bytes - one.fixed_bytes - one.staged_bytes - one.scratch_memory for one in both],
        ),
        ("copies that let save return early", [one.staged_bytes for one in both]),
        *([("scratch, on tmpfs", [save.scratch_memory, 0])] if save.scratch_memory else []),
        ("peak", [one.peak_bytes for one in both]),
    ]
    cells = [Row([*(format_size(size) if size else "-" for size in sizes), name]) for name, sizes in rows]
    output.table(("save", "restore", "host memory"), cells, right=(0, 1))
    output.say()
    limits = []
    for limit in save.limits:
        name = f"{limit.name} (tightest)" if limit is save.binding else limit.name
        limits.append(Row((format_size(limit.free), format_size(limit.total), name)))
    output.table(("free", "of", "limit"), limits, right=(0, 1))
    output.say()
    for warning in filter(None, [*save.warnings, save.advice]):
        output.say(warning, "yellow")
    for name, one in zip(("save", "restore"), both, strict=True):
        output.say(str(one.refusal or f"A {name} fits."), "green" if one.ok else "red")


def _to_json(projection: Projection) -> dict[str, Any]:
    figures = ("ok", "path", "peak_bytes", "budget", "working_bytes", "staged_bytes", "fixed_bytes", "warnings")
    document = {name: getattr(projection, name) for name in figures}
    document["refusal"] = projection.refusal and str(projection.refusal)
    document["limits"] = [
        {"name": x.name, "total_bytes": x.total, "free_bytes": x.free, "tightest": x is projection.binding}
        for x in projection.limits
    ]
    if projection.disk_bytes:
        of_a_save = ("disk_bytes", "stall_seconds", "save_seconds", "scratch_room", "advice")
        document |= {name: getattr(projection, name) for name in of_a_save}
        document["free_disk_bytes"] = projection.space.bytes
    return document
