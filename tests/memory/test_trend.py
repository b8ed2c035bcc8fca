"""Growth that is not ours: a warning and an early save for a leak, and no false alarm."""

import random
import re

import pytest
from support import run_python, step_folders

from ckptkeeper.memory.processes import Usage
from ckptkeeper.memory.trend import Sample, find_leak, remember
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.units import GiB, MiB


def first_alarm(used, seconds, seed, limit=16 * GiB, every=1):
    """Feeds a noisy history. Returns when the first leak is found, and the leak."""
    noise, samples = random.Random(seed), []
    for now in range(0, seconds, every):
        level = int(used(now)) + noise.randrange(200 * MiB)
        samples = remember(samples, Sample(now, limit - level, [Usage(1, "trainer", GiB), Usage(2, "worker", level)]))
        assert len(samples) <= 256
        if leak := find_leak(samples):
            return now, leak
    return None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "used",
    [
        lambda t: 8 * GiB,
        lambda t: 15.5 * GiB,
        lambda t: 2 * GiB + min(t, 200) * 20 * MiB,  # a shuffle buffer fills
        lambda t: 4 * GiB + (t > 300) * 9 * GiB,  # an evaluation compiles
        lambda t: 4 * GiB + (t % 100) * 30 * MiB,  # workers restart with each epoch
        lambda t: 4 * GiB + (t % 200 > 180) * 10 * GiB,
        lambda t: 12 * GiB - 3 * GiB * 0.99**t * 0.5,  # a cache levels off
    ],
)
def test_a_normal_run_gets_no_alarm(used, seed):
    assert first_alarm(used, 700, seed) is None


@pytest.mark.parametrize(("lifetime", "every"), [(100, 1), (3600, 2), (3 * 86400, 120)])
def test_a_leak_is_found_in_good_time_with_its_process_and_the_time_left(lifetime, every):
    now, leak = first_alarm(lambda t: 6 * GiB + 10 * GiB * t / lifetime, lifetime, 0, every=every)
    assert now < 0.6 * lifetime
    assert leak.seconds_left == pytest.approx(lifetime - now, rel=0.25)
    assert [process.name for process in leak.growing] == ["worker"]


@pytest.mark.slow
def test_leaking_workers_are_named_and_a_save_lands_before_the_limit(run):
    code = """
        import subprocess, sys, time, numpy as np, psutil, ckptkeeper as ck
        from ckptkeeper.triggers import monitor
        monitor._SHORTEST_PAUSE, monitor._PAUSE_PER_COST = 0.03, 0
        leak = "import sys\\nheld = []\\nfor _ in sys.stdin: held.append(b'x' * 2**21); print(flush=True)"
        worker = subprocess.Popen([sys.executable, "-c", leak], stdin=-1, stdout=-1, bufsize=0)
        state = ck.Keeper and {"w": np.ones(9)}
        limit = psutil.Process().memory_info().rss + 400 * 2**20
        with ck.Keeper(sys.argv[1], save_every=10**6, memory_limit=limit) as keeper:
            for step in range(1, 200):
                worker.stdin.write(b"\\n"), worker.stdout.readline(), time.sleep(0.015)
                if keeper.maybe_save(step, state):
                    break
        worker.stdin.close()
        print(worker.pid)
    """
    output, errors = run_python(code, run)
    assert re.search(rf"In about .* s a save will no longer fit under memory_limit.*pid {output.strip()}, \+", errors)
    assert len(step_folders(run)) == 1
    samples = Run(open_store(run)).memory.read()
    assert samples[-1]["job"] > samples[0]["job"] and samples[-1]["commit"] > 0
