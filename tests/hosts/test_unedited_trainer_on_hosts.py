"""A trainer on Orbax's own API, in a real `jax.distributed` job, of which one process is signalled."""

import socket

import host_job
import numpy as np
import pytest
from support import finish, start_python, step_folders

import ckptkeeper as ck

TRAINER = """
    import ckptkeeper.orbax, host_job, jax, os, runpy, signal, time
    import orbax.checkpoint as ocp

    def unedited(run):
        ckptkeeper.orbax.install()
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(run + "-export", {"half": host_job.state_at(1)["half"]})
        state, total = {"half": host_job.state_at(7)["half"]}, jax.jit(lambda x: x.sum())
        if hasattr(ocp.v1, "save"):
            policy = ocp.v1.training.save_decision_policies.FixedIntervalPolicy(10**6)
            manager = ocp.v1.training.Checkpointer(run, save_decision_policy=policy)
            save = lambda step: manager.save_async(step, state)
        else:
            manager = ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(10**6))
            save = lambda step: manager.save(step, args=ocp.args.StandardSave(state))
        for step in range(20_000):
            total(state["half"]).block_until_ready()
            if step == 5 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            save(step)
            time.sleep(0.002)

    runpy.run_module("host_job", {"unedited": unedited}, "__main__")
"""


@pytest.mark.slow
def test_all_processes_save_one_step_and_exit(run):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    children = [start_python(TRAINER, port, index, 2, run, "unedited", env=environment) for index in range(2)]
    try:
        for child in children:
            finish(child, 143)
    finally:
        for child in children:
            child.kill()
    first, last = step_folders(run)
    assert first == 0 and last >= 5
    for path, step in ((run, 7), (f"{run}-export", 1)):
        loaded = ck.load(path, {"half": np.zeros((4, 6), np.float32)})
        assert np.array_equal(loaded["half"], host_job.values("half", step))
