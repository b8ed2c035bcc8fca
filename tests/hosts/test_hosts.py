"""Real `jax.distributed` jobs on loopback, with two devices in each process. The scenarios are in host_job.py."""

import json
import shutil
import signal
import socket

import host_job
import orbax.checkpoint as ocp
import pytest
from support import assert_same, finish, flip_bit, sharding, start_python, step_folders

import ckptkeeper as ck


def start(processes, run, *scenario):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = "import runpy; runpy.run_module('host_job', run_name='__main__')"
    environment = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    return [start_python(code, port, index, processes, run, *scenario, env=environment) for index in range(processes)]


def facts(children, status=0):
    """What each process said, once all have ended."""
    try:
        outputs = [finish(child, status)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    said = [[json.loads(line[6:]) for line in output.splitlines() if line.startswith("FACTS ")] for output in outputs]
    return [{key: value for line in lines for key, value in line.items()} for lines in said]


@pytest.fixture(scope="module")
def four_hosts(tmp_path_factory):
    run = tmp_path_factory.mktemp("four") / "run"
    return run, facts(start(4, run, "saves"))


def test_every_byte_is_written_once_and_the_work_is_shared(four_hosts):
    _, said = four_hosts
    written = [host["written"] for host in said]
    assert sum(written) == sum(host_job.values(name, 0).nbytes for name in host_job.SHAPES) + 8 + 8
    assert max(written) < sum(written) / 2
    assert [host["steps"] for host in said] == [[2, 3]] * 4


def test_each_host_saves_through_its_own_scratch_and_fetches_only_what_other_hosts_wrote(four_hosts):
    _, said = four_hosts
    assert [host["spooled"] for host in said] == [host["written"] for host in said]
    assert {leaf for host in said for leaf in host["fetched"]} == {"replicated"}


def test_a_refusal_or_a_failure_on_one_host_is_raised_on_all_and_commits_nothing(four_hosts):
    _, said = four_hosts
    for host in said:
        assert host["refused"].startswith("InsufficientMemory") and host["exists"].startswith("StepExists")
        assert host["failed"].startswith("StorageError") and "this host's mount has gone" in host["failed"]
        assert "Processes 0 and 1 differ in 'step'" in host["differing"]
    assert "On process 3" in said[0]["refused"]
    assert said[0]["folders"] == ["2", "3"]


def test_one_process_and_stock_orbax_restore_what_four_wrote(four_hosts):
    run, _ = four_hosts
    expected = {name: host_job.values(name, 3) for name in host_job.SHAPES}
    assert_same(ck.load(run, expected, partial=True), expected)
    target = ck.load(run, shardings=sharding((1,))) | {"step": 0}
    restore_args = ocp.checkpoint_utils.construct_restore_args(target)
    restore_args["key"].dtype = restore_args["key"].global_shape = None
    with ocp.CheckpointManager(run) as manager:
        stock = manager.restore(3, args=ocp.args.PyTreeRestore(target, restore_args=restore_args))
    assert_same({name: stock[name] for name in expected}, expected)


def test_two_hosts_resume_what_four_wrote_and_fall_back_together_for_damage_that_one_sees(four_hosts, run):
    shutil.copytree(four_hosts[0], run)
    flip_bit(run / "3/default/sharded/c.0.0")
    said = facts(start(2, run, "falls_back"))
    assert [host["resumed"] for host in said] == [2, 2]
    assert said[1]["sharded_chunks_read"] == 4
    assert all("tracked objects for 4 processes, but this job has 2" in host["tracked"] for host in said)
    assert step_folders(run) == [2]


@pytest.mark.slow
def test_two_hosts_save_prune_and_resume_in_a_bucket(bucket):
    assert facts(start(2, bucket, "rotates")) == [{"resumed": 3, "steps": [2, 3]}] * 2
    assert_same(ck.load(bucket, subtree="sharded", step=2, numpy=True), host_job.values("sharded", 2))


def test_timed_saves_and_a_signal_to_one_host_land_on_one_step_everywhere(run):
    first, second = facts(start(2, run, "timed_then_signalled"), status=143)
    assert first == second
    assert step_folders(f"{run}-timed") == first["timed"] and len(first["timed"]) == 2
    for number in (signal.SIGUSR1, signal.SIGTERM):
        step, code = first[number.name]
        assert (step_folders(f"{run}-{number.name}"), code) == ([step], 128 + number)


@pytest.mark.slow
def test_every_keeper_has_saved_by_the_step_at_which_jax_tells_other_code_to_exit(run):
    facts(start(2, run, "exits_at_the_sync_point"), status=143)
    assert len(step_folders(f"{run}-a")) == 1 and step_folders(f"{run}-a") == step_folders(f"{run}-b")


@pytest.mark.parametrize(("victim", "fate"), [(1, "dies"), pytest.param(0, "hangs", marks=pytest.mark.slow)])
def test_a_host_that_dies_or_hangs_commits_nothing_and_the_other_says_why(run, victim, fate):
    children = start(2, run, "loses_a_host", victim, fate)
    try:
        (survivor,) = facts([children[1 - victim]], status=3)
    finally:
        children[victim].kill()
    finish(children[victim], -signal.SIGKILL)
    assert f"Process {victim} of 2 did not answer" in survivor["lost"]
    assert step_folders(run) == [1]
    with ck.Keeper(run):
        assert [path.name for path in run.glob("[0-9]*")] == ["1"]
