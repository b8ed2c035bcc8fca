"""Every limit on this process's memory, and how much of each is in use. Only ever reads."""

import os
import resource
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from ckptkeeper.memory import cgroups
from ckptkeeper.memory.kernel_files import read_table, read_text
from ckptkeeper.memory.processes import Peer, tree_usage
from ckptkeeper.units import KiB, MiB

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
        """This process's part of what is free."""
        return self.free // self.trainers


def read_limits(
    memory_limit: int | None = None,
    peers: Sequence[Peer] = (),
    root: str = "",
    environ: Mapping[str, str] = os.environ,
) -> list[Limit]:
    """The limits that apply now, the machine's memory first. `root` is put before `/proc` and `/sys`."""
    machine = psutil.virtual_memory()
    everyone = 1 + len(peers)
    used = machine.total - machine.available
    limits = [
        Limit("the machine's memory", machine.total, used, "stop other programs, or use a larger machine", everyone)
    ]
    commit = commit_charge(root) if read_text(f"{root}/proc/sys/vm/overcommit_memory") == "2" else None
    if commit:
        remedy = "raise vm.overcommit_ratio, add swap, or use fewer data workers"
        limits.append(Limit("the commit limit (strict overcommit)", commit[1], commit[0] + _STACKS, remedy, everyone))
    return [*limits, *_cgroups(root, peers), *_rlimits(), *_job_limits(memory_limit, peers, environ)]


def commit_charge(root: str = "") -> tuple[int, int] | None:
    """The machine's commit charge, and its commit limit."""
    info = read_table(f"{root}/proc/meminfo")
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
        value = environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else 0

    per_cpu, per_gpu = number("MEM_PER_CPU") * number("CPUS_ON_NODE"), number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return (number("MEM_PER_NODE") or per_cpu or per_gpu) * MiB or None  # zero asks for the whole node


def _rlimits() -> Iterator[Limit]:
    for kind, flag, field in ((resource.RLIMIT_AS, "-v", "vms"), (resource.RLIMIT_DATA, "-d", "data")):
        total, _ = resource.getrlimit(kind)
        if total != resource.RLIM_INFINITY:
            used = getattr(psutil.Process().memory_info(), field, 0) + _STACKS
            yield Limit(f"the rlimit (ulimit {flag})", total, used, f"raise `ulimit {flag}`")


def _cgroups(root: str, peers: Sequence[Peer]) -> Iterator[Limit]:
    remedy = "give the job or container more memory, or use fewer data workers"
    for group in cgroups.own_groups(root):
        for name, total, used in group.limits():
            trainers = 1 + sum(group.holds(peer.pid) for peer in peers)
            yield Limit(f"cgroup {group.path} ({name})", total, used, remedy, trainers)
