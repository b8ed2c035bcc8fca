"""Reading the real limit, from fixture trees, and sharing it among trainers."""

import os

import numpy as np
import pytest
from support import finish, run_python, start_python

from ckptkeeper.memory.limits import read_limits
from ckptkeeper.memory.processes import Peer, Presence
from ckptkeeper.units import GiB, MiB

V2_MOUNT = "30 24 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 24 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "32 24 0:28 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)


def limits_of(root, files, **options):
    """The limits besides the machine's own memory, as (total, used, trainers) by name."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    found = read_limits(root=str(root), **{"environ": {}} | options)
    return {limit.name: (limit.total, limit.used, limit.trainers) for limit in found[1:]}


def test_cgroup_v2_counts_ancestors_and_memory_high_but_not_cache(tmp_path):
    files = {
        "proc/self/mountinfo": V2_MOUNT.format(top="/"),
        "proc/self/cgroup": "0::/job/step",
        "proc/7/cgroup": "0::/job/other",
        "proc/8/cgroup": "0::/elsewhere",
        "sys/fs/cgroup/job/memory.max": 8 * GiB,
        "sys/fs/cgroup/job/memory.high": "max",
        "sys/fs/cgroup/job/memory.current": 7 * GiB,
        "sys/fs/cgroup/job/memory.stat": f"file {5 * GiB}\nshmem {GiB}\nactive_file {GiB}\ninactive_file {3 * GiB}",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.high": 4 * GiB,
        "sys/fs/cgroup/job/step/memory.current": GiB,
    }
    assert limits_of(tmp_path, files, peers=[Peer(7, False), Peer(8, False)]) == {
        "cgroup /job (memory.max)": (8 * GiB, 3 * GiB, 2),
        "cgroup /job/step (memory.high)": (4 * GiB, GiB, 1),
    }


@pytest.mark.parametrize(("top", "own"), [("/", "/"), ("/kubepods/pod1", "/kubepods/pod1"), ("/", "/../outside")])
def test_a_container_sees_its_own_group_as_the_top(tmp_path, top, own):
    files = {
        "proc/self/mountinfo": V2_MOUNT.format(top=top),
        "proc/self/cgroup": f"0::{own}",
        "sys/fs/cgroup/memory.max": 2 * GiB,
        "sys/fs/cgroup/memory.current": GiB,
    }
    assert list(limits_of(tmp_path, files).values()) == [(2 * GiB, GiB, 1)]


def test_cgroup_v1_counts_ancestors_that_are_visible_and_those_that_are_not(tmp_path):
    unlimited = 9223372036854771712
    files = {
        "proc/self/mountinfo": V1_MOUNTS.format(top="/docker"),
        "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/job\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": unlimited,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GiB,
        "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {6 * GiB}",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": 4 * GiB,
        "sys/fs/cgroup/memory/job/memory.usage_in_bytes": 3 * GiB,
        "sys/fs/cgroup/memory/job/memory.stat": f"inactive_file 1\ntotal_inactive_file {2 * GiB}",
    }
    assert limits_of(tmp_path, files) == {
        "cgroup /docker/job (memory.limit_in_bytes)": (4 * GiB, GiB, 1),
        "cgroup /docker (an ancestor's limit)": (6 * GiB, 5 * GiB, 1),
    }


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_the_commit_limit_counts_only_under_strict_overcommit(tmp_path, mode):
    files = {"proc/sys/vm/overcommit_memory": mode, "proc/meminfo": "CommitLimit: 4194304 kB\nCommitted_AS: 3145728 kB"}
    found = list(limits_of(tmp_path, files).values())
    assert [(total, used >= 3 * GiB) for total, used, _ in found] == [(4 * GiB, True)] * (mode == 2)


@pytest.mark.parametrize(
    ("environ", "total"),
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, 4 * GiB),
        ({"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "6"}, 3 * GiB),
        ({"SLURM_MEM_PER_GPU": "1024", "SLURM_GPUS_ON_NODE": "2"}, 2 * GiB),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
    ],
)
def test_slurms_allocation_is_a_limit(tmp_path, environ, total):
    assert limits_of(tmp_path, {}, environ=environ).get("SLURM's allocation", [None])[0] == total


def test_data_workers_count_against_memory_limit(tmp_path):
    def used():
        return limits_of(tmp_path, {}, memory_limit=GiB)["memory_limit"][1]

    before = used()
    worker = start_python("data = b'x' * 200 * 2**20; print(); input()")
    worker.stdout.readline()
    during = used()
    worker.stdin.write("\n")
    finish(worker)
    assert 190 * MiB < during - before < 260 * MiB


def test_a_memory_mapped_data_set_is_not_in_use_in_a_trainer_or_its_worker(tmp_path):
    def used():
        return limits_of(tmp_path, {}, environ={"SLURM_MEM_PER_NODE": "1000"})["SLURM's allocation"][1]

    for name in ("own", "worker's"):
        with open(tmp_path / name, "wb") as file:
            file.truncate(100 * MiB)
    code = """
        import mmap, os, sys
        data = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, prot=mmap.PROT_READ)
        data[::4096], print(), input()
    """
    before, worker = used(), start_python(code, tmp_path / "worker's")
    data = np.memmap(tmp_path / "own", np.uint8, "r")
    assert data[::4096].sum() == 0 and worker.stdout.readline() == "\n"
    during = used()
    worker.stdin.write("\n")
    finish(worker)
    assert during - before < 50 * MiB


def test_trainers_find_one_another_and_forget_the_dead(tmp_path):
    code = "import sys; from ckptkeeper.memory.processes import Presence; Presence(sys.argv[1]); print(); input()"
    children = [start_python(code, run) for run in ("this run", "this run", "another run")]
    presence = Presence("this run")
    for child in children:
        child.stdout.readline()
    peers = presence.peers()
    assert sorted(peers) == sorted(
        Peer(child.pid, same) for child, same in zip(children, (True, True, False), strict=True)
    )
    found = read_limits(GiB, peers, str(tmp_path), {})
    assert [limit.trainers for limit in found] == [4, 3]
    for child in children:
        child.kill()
        finish(child, -9)
    assert presence.peers() == []
    presence.close()


def test_this_machines_limits_are_readable():
    assert all(0 < limit.used < limit.total for limit in read_limits(environ=os.environ))


def test_a_save_shrinks_to_an_rlimit_and_is_refused_when_that_is_too_tight(run):
    code = """
        import resource, sys, numpy as np, psutil, ckptkeeper as ck
        state = {"w": np.ones(600 * 2**20, np.uint8)}
        with ck.Keeper(sys.argv[1], host_budget="4GiB") as keeper:
            keeper.save(1, {"w": np.ones(1)}).result()
            for step, room in ((2, 600), (3, 200)):
                resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room * 2**20, -1))
                try:
                    print(keeper.save(step, state).result().bytes_by_place["host"] < 300 * 2**20)
                except ck.InsufficientMemory as error:
                    print(error)
    """
    shrunk, refused = run_python(code, run)[0].splitlines()
    assert shrunk == "True" and "ulimit -d" in refused


def test_a_changed_limit_and_a_move_to_another_group_are_seen(tmp_path):
    files = {"proc/self/mountinfo": V2_MOUNT.format(top="/"), "proc/self/cgroup": "0::/a"}
    files |= {"sys/fs/cgroup/a/memory.max": "max", "sys/fs/cgroup/b/memory.max": GiB}
    assert limits_of(tmp_path, files) == {}
    assert limits_of(tmp_path, {"sys/fs/cgroup/a/memory.max": MiB}) == {"cgroup /a (memory.max)": (MiB, 0, 1)}
    assert limits_of(tmp_path, {"proc/self/cgroup": "0::/b"}) == {"cgroup /b (memory.max)": (GiB, 0, 1)}
