"""Every limit on this process's memory, and how much of each is in use. Only ever reads."""

import os
import resource
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from ckptkeeper.memory.processes import Peer, tree_usage
from ckptkeeper.units import KiB, MiB

_UNLIMITED = 1 << 60
_STACKS = 256 * MiB  # our threads' stacks and arenas: never resident, but these limits count them


class Limit(NamedTuple):
    name: str
    total: int
    used: int
    remedy: str
    trainers: int = 1
    """How many training processes, this one included, draw on it."""

    @property
    def free(self) -> int:
        return max(0, self.total - self.used)

    @property
    def share(self) -> int:
        return self.free // self.trainers


def read_limits(
    memory_limit: int | None = None,
    peers: Sequence[Peer] = (),
    root: Path = Path("/"),
    environ: Mapping[str, str] = os.environ,
) -> list[Limit]:
    """`root` stands in for `/` when reading `/proc` and `/sys`."""
    machine = psutil.virtual_memory()
    everyone = 1 + len(peers)
    used = machine.total - machine.available
    limits = [
        Limit("the machine's memory", machine.total, used, "stop other programs, or use a larger machine", everyone)
    ]
    if _text(root / "proc/sys/vm/overcommit_memory") == "2" and (commit := commit_charge(root)):
        remedy = "raise vm.overcommit_ratio, add swap, or use fewer data workers"
        limits.append(Limit("the commit limit (strict overcommit)", commit[1], commit[0] + _STACKS, remedy, everyone))
    return [*limits, *_cgroups(root, peers), *_rlimits(), *_job_limits(memory_limit, peers, environ)]


def commit_charge(root: Path = Path("/")) -> tuple[int, int] | None:
    """The machine's commit charge, and its commit limit."""
    info = _table(root / "proc/meminfo")
    return (info["Committed_AS"] * KiB, info["CommitLimit"] * KiB) if "Committed_AS" in info else None


def _job_limits(memory_limit: int | None, peers: Sequence[Peer], environ: Mapping[str, str]) -> Iterator[Limit]:
    caps = {
        ("memory_limit", "raise memory_limit, or use fewer data workers"): memory_limit,
        ("SLURM's allocation", "ask for more with --mem, or use fewer data workers"): _slurm_allocation(environ),
    }
    if any(cap is not None for cap in caps.values()):
        job = [os.getpid(), *(peer.pid for peer in peers if peer.same_job)]
        used = sum(process.bytes for process in tree_usage(job))
        yield from (Limit(name, cap, used, remedy, len(job)) for (name, remedy), cap in caps.items() if cap is not None)


def _slurm_allocation(environ: Mapping[str, str]) -> int | None:
    def number(name: str) -> int:
        return int(value) if (value := environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    per_cpu, per_gpu = number("MEM_PER_CPU") * number("CPUS_ON_NODE"), number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return (number("MEM_PER_NODE") or per_cpu or per_gpu) * MiB or None  # zero asks for the whole node


def _rlimits() -> Iterator[Limit]:
    for kind, flag, field in ((resource.RLIMIT_AS, "-v", "vms"), (resource.RLIMIT_DATA, "-d", "data")):
        if (total := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = getattr(psutil.Process().memory_info(), field, 0) + _STACKS
            yield Limit(f"the rlimit (ulimit {flag})", total, used, f"raise `ulimit {flag}`")


def _cgroups(root: Path, peers: Sequence[Peer]) -> Iterator[Limit]:
    remedy = "give the job or container more memory, or use fewer data workers"
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        version = 2 if filesystem[:1] == ["cgroup2"] else 1 if filesystem[:1] == ["cgroup"] else 0
        if not version or (version == 1 and "memory" not in filesystem[-1].split(",")):
            continue
        own = _membership(root, "self", version)
        if own is None:
            continue
        top = PurePosixPath(mount[3])
        others = [_membership(root, str(peer.pid), version) for peer in peers]
        # In a container the mount is often the container's own group, under whatever name the host gives it.
        groups = [group for group in (own, *own.parents) if group.is_relative_to(top) and ".." not in group.parts]
        for group in groups or [top]:
            folder = root / mount[4].lstrip("/") / group.relative_to(top)
            trainers = 1 + sum(other is not None and other.is_relative_to(group) for other in others)
            for name, total, used in _group_limits(folder, version, is_top=group == top):
                yield Limit(f"cgroup {group} ({name})", total, used, remedy, trainers)


def _group_limits(folder: Path, version: int, is_top: bool) -> Iterator[tuple[str, int, int]]:
    names = ("memory.max", "memory.high") if version == 2 else ("memory.limit_in_bytes",)
    totals = {name: int(text) for name in names if (text := _text(folder / name)).isdecimal()}
    totals = {name: total for name, total in totals.items() if total < _UNLIMITED}
    if not totals and not (is_top and version == 1):
        return
    stat = _table(folder / "memory.stat")
    if not totals and (inherited := stat.get("hierarchical_memory_limit", _UNLIMITED)) < _UNLIMITED:
        totals["an ancestor's limit"] = inherited
    usage = _text(folder / ("memory.current" if version == 2 else "memory.usage_in_bytes"))
    prefix = "" if version == 2 else "total_"
    reclaimable = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    for name, total in totals.items():
        yield name, total, max(0, int(usage or 0) - reclaimable)


def _membership(root: Path, process: str, version: int) -> PurePosixPath | None:
    for line in _text(root / "proc" / process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if (controllers == "") if version == 2 else ("memory" in controllers.split(",")):
            return PurePosixPath(path)
    return None


def _table(file: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _text(file).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""
