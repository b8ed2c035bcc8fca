"""One process of a `jax.distributed` job on loopback: `host_job.py PORT PROCESS PROCESSES RUN SCENARIO`."""

import functools
import json
import os
import signal
import sys
import time

import jax
import numpy as np
from jax._src import xla_bridge
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ckptkeeper as ck
from ckptkeeper.format.reading import OwnCheckpoint
from ckptkeeper.memory.limits import Limit
from ckptkeeper.memory.preflight import Preflight
from ckptkeeper.storage.local import LocalStore

SHAPES = {"sharded": (8, 2**17), "replicated": (8, 2**19), "half": (4, 6)}
SHAPES |= {f"packed{index}": (8, 3) for index in range(6)}


def values(name, step):
    return np.arange(np.prod(SHAPES[name]), dtype=np.float32).reshape(SHAPES[name]) + step


def placement(name):
    mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("host", "local"))
    spec = {"sharded": [("host", "local")], "replicated": [], "half": [None, "local"]}.get(name, [("host", "local")])
    return NamedSharding(mesh, PartitionSpec(*spec))


def state_at(step):
    arrays = {n: jax.make_array_from_callback(SHAPES[n], placement(n), values(n, step).__getitem__) for n in SHAPES}
    return arrays | {"step": step, "key": jax.random.key(step)}


def abstract():
    arrays = {name: jax.ShapeDtypeStruct(shape, np.float32, sharding=placement(name)) for name, shape in SHAPES.items()}
    return arrays | {"step": 0, "key": jax.random.key(0)}


def check(state, step):
    assert state["step"] == step and state["key"] == jax.random.key(step)
    for name in SHAPES:
        assert state[name].sharding == placement(name)
        assert all(np.array_equal(s.data, values(name, step)[s.index]) for s in state[name].addressable_shards)


def say(**facts):
    print("FACTS", json.dumps(facts), flush=True)


def error_of(action):
    try:
        action()
    except ck.CheckpointError as error:
        return f"{type(error).__name__}: {error}"


def train(keeper, steps, before_step=lambda step: None):
    """Steps in lockstep through a real collective, at a pace that differs between the hosts."""
    state, total, saved = state_at(0), jax.jit(lambda x: x[:, :1].sum()), []
    for step in steps:
        before_step(step)
        total(state["sharded"]).block_until_ready()
        time.sleep(0.002 * (1 + jax.process_index()))
        if keeper.maybe_save(step, state):
            saved.append(step)
        if len(saved) == 2:
            break
    return saved


def on_last_process(target, name, replacement):
    """Patches the last process alone. Returns the function that undoes it."""
    original = getattr(target, name)
    if jax.process_index() == jax.process_count() - 1:
        setattr(target, name, lambda *args: replacement(original, *args))
    return lambda: setattr(target, name, original)


def saves(run):
    process, generator = jax.process_index(), np.random.default_rng(jax.process_index())
    scratch = {"scratch": f"{run}-scratch-{process}", "scratch_budget": "64MiB"}  # each host has its own
    with ck.Keeper(run, keep=ck.Keep(last=2), host_budget=0, link_unchanged=True, **scratch) as keeper:
        keeper.track(generator=generator)
        for step in (1, 2, 3):
            generator.random()
            report = keeper.save(step, state_at(step)).result()
        say(written=report.total_bytes, steps=keeper.steps())
        expected = generator.random()
        read, read_into = [], LocalStore.read_into
        LocalStore.read_into = lambda store, key, out: read.append((store.url, key)) or read_into(store, key, out)
        state, step = keeper.resume(abstract())
        LocalStore.read_into = read_into
        fetched = {key.split("/")[2] for url, key in read if url == run}
        say(spooled=report.bytes_by_place["scratch"], fetched=sorted(fetched))
        check(state, step)
        check(keeper.restore(step=2), 2)
        assert generator.random() == expected

        say(differing=error_of(lambda: keeper.save(4, state | {"step": process})))
        say(exists=error_of(lambda: keeper.save(3, state)))
        undo = on_last_process(Preflight, "limits", lambda *_: [Limit("a full host", 2**30, 2**30, remedy="")])
        say(refused=error_of(lambda: keeper.save(4, state)))
        undo()

        def broken(*_):
            raise ck.StorageError("this host's mount has gone")

        undo = on_last_process(LocalStore, "sync", broken)
        say(failed=error_of(lambda: keeper.save(4, state_at(4)).result()))
        undo()
        say(folders=sorted(name for name in os.listdir(run) if name[0].isdigit()) if process == 0 else None)


def rotates(run):
    with ck.Keeper(run, keep=ck.Keep(last=2)) as keeper:
        for step in (1, 2, 3):
            keeper.save(step, state_at(step))
    with ck.Keeper(run) as keeper:
        state, step = keeper.resume(abstract())
        check(state, step)
        say(resumed=step, steps=keeper.steps())


def falls_back(run):
    read = []
    on_last_process(OwnCheckpoint, "_read", lambda real, *args: read.append(args[2:4]) or real(*args))
    with ck.Keeper(run) as keeper:
        state, step = keeper.resume(abstract())
        check(state, step)
        read.clear()
        check(keeper.restore(abstract()), step)
        say(resumed=step, sharded_chunks_read=sum(leaf.name == "sharded" for leaf, _ in read))
        say(tracked=error_of(lambda: keeper.track(generator=np.random.default_rng())))


def timed_then_signalled(run):
    with ck.Keeper(run + "-timed", save_every="0.3s") as keeper:
        say(timed=train(keeper, range(1, 20_000)))
    for number in (signal.SIGUSR1, signal.SIGTERM):

        def signal_one_host(step, number=number):
            multihost_utils.reached_preemption_sync_point(step)  # as other code in the program might
            if step == 50_050 and jax.process_index() == 1:
                os.kill(os.getpid(), number)

        try:
            with ck.Keeper(f"{run}-{number.name}") as keeper:
                train(keeper, range(50_000, 250_000, 10), signal_one_host)
        except ck.Preempted as preempted:
            say(**{number.name: [preempted.step, preempted.code]})
            if number == signal.SIGTERM:
                raise


def exits_at_the_sync_point(run):
    """Two Keepers, in a loop that would leave as soon as JAX's sync point tells it to."""
    state, total = state_at(0), jax.jit(lambda x: x[:, :1].sum())
    with ck.Keeper(run + "-a") as first, ck.Keeper(run + "-b") as second:
        for step in range(50_000, 70_000):
            if step == 50_003 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            total(state["sharded"]).block_until_ready()
            first.maybe_save(step, state)
            second.maybe_save(step, state)
            if multihost_utils.reached_preemption_sync_point(step):
                break


def loses_a_host(run, victim, fate):
    with ck.Keeper(run, host_timeout=60) as keeper:
        keeper.save(1, state_at(1)).result()
        keeper._cluster._timeout = 1.5  # starting up may be slow, but the test need not wait that long for the dead
        if jax.process_index() == int(victim):
            LocalStore.sync = lambda *_: time.sleep(600) if fate == "hangs" else os.kill(os.getpid(), signal.SIGKILL)
        say(lost=error_of(lambda: keeper.save(2, state_at(2)).result()))
    os._exit(3)  # JAX's own shutdown would wait for the missing process


if __name__ == "__main__":
    port, process, processes, run, scenario, *arguments = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    # Gloo would listen on whatever the host's name resolves to, and JAX has no setting for that.
    native = xla_bridge._jax if hasattr(xla_bridge, "_jax") else xla_bridge.xla_client._xla
    native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, int(processes), int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    globals()[scenario](run, *arguments)
