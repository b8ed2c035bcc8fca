"""The memory cgroups that this process is in, v1 and v2, and their limits. Only ever reads."""

import functools
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from ckptkeeper.memory.kernel_files import read_table, read_text

_UNLIMITED = 1 << 60


class Group(NamedTuple):
    root: str
    version: int
    path: PurePosixPath
    folder: str
    is_top: bool
    """Whether it is the highest group that this process can see."""

    def limits(self) -> Iterator[tuple[str, int, int]]:
        """Each limit's name, its size, and how much is in use that the kernel cannot reclaim."""
        is_v2, folder = self.version == 2, self.folder
        totals = {}
        for name in ("memory.max", "memory.high") if is_v2 else ("memory.limit_in_bytes",):
            text = read_text(f"{folder}/{name}")
            if text.isdecimal() and int(text) < _UNLIMITED:
                totals[name] = int(text)
        if not totals and (is_v2 or not self.is_top):
            return
        stat = read_table(f"{folder}/memory.stat")
        inherited = stat.get("hierarchical_memory_limit", _UNLIMITED)  # v1 reports what hidden ancestors allow
        if not totals and inherited < _UNLIMITED:
            totals["an ancestor's limit"] = inherited
        prefix = "" if is_v2 else "total_"
        reclaimable = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
        usage = read_text(f"{folder}/{'memory.current' if is_v2 else 'memory.usage_in_bytes'}")
        for name, total in totals.items():
            yield name, total, max(0, int(usage or 0) - reclaimable)

    def holds(self, pid: int) -> bool:
        other = _membership(read_text(f"{self.root}/proc/{pid}/cgroup"), self.version)
        return other is not None and other.is_relative_to(self.path)


def own_groups(root: str) -> list[Group]:
    """This process's groups and their ancestors. `root` is put before `/proc` and `/sys`."""
    return _find_groups(root, read_text(f"{root}/proc/self/cgroup"))


@functools.lru_cache(maxsize=1)  # every save asks, and the answer changes only if the process is moved
def _find_groups(root: str, memberships: str) -> list[Group]:
    found = []
    for line in read_text(f"{root}/proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[:1] == ["cgroup2"]:
            version = 2
        elif filesystem[:1] == ["cgroup"] and "memory" in filesystem[-1].split(","):
            version = 1
        else:
            continue
        own = _membership(memberships, version)
        if own is None:
            continue
        top = PurePosixPath(mount[3])
        # In a container the mount is often the container's own group, under whatever name the host gives it.
        paths = [path for path in (own, *own.parents) if path.is_relative_to(top) and ".." not in path.parts]
        for path in paths or [top]:
            found.append(Group(root, version, path, f"{root}{mount[4]}/{path.relative_to(top)}", path == top))
    return found


def _membership(memberships: str, version: int) -> PurePosixPath | None:
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if (controllers == "") if version == 2 else ("memory" in controllers.split(",")):
            return PurePosixPath(path)
    return None
