"""Memory as the kernel counts it, in processes of their own."""

import ctypes
import errno
import json
import mmap
import os
import sys

import numpy as np
import pytest
from support import run_python

import ckptkeeper as ck
from ckptkeeper.units import MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ALLOWANCE = 64 * MiB

PRELUDE = """
        import json, os, sys, numpy as np, jax, jax.numpy as jnp, psutil, ckptkeeper as ck
        MiB, run = 2**20, sys.argv[1]
        ck.Keeper, ck.load, jnp.zeros(1)
        def status(name):
            return 1024 * int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])
        def peak(action):
            "The kernel's own high-water mark, so no spike is missed."
            open("/proc/self/clear_refs", "w").write("5")
            before = status("VmRSS")
            result = action()
            return status("VmHWM") - before, result
        def noise(shape, dtype=jnp.float32):
            return jax.block_until_ready(jax.jit(lambda: jnp.full(shape, 1.5, dtype))())
        step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
"""


def measure(code, run):
    return [json.loads(line) for line in run_python(PRELUDE + code, run)[0].splitlines()]


def test_the_peak_stays_within_the_budget_and_just_below_the_projection(run):
    code = """
        states = {
            "one huge leaf": lambda: {"w": noise((96 * MiB,))},
            "wide layers": lambda: {"w": noise((2, 4099, 8191), jnp.bfloat16), "v": noise((3, 9 * MiB))},
            "many leaves": lambda: {str(i): jax.device_put(np.ones(30_000, np.float32)) + 0 for i in range(700)},
            "fortran order": lambda: {"w": np.ones((6000, 9000), np.float32, order="F")[::-1]},
        }
        for name, make in states.items():
            state = make()
            advance = step if name in ("one huge leaf", "wide layers") else lambda state: state
            state = jax.block_until_ready(advance(state))
            scratch = {"scratch": f"{run}-scratch", "scratch_budget": "1GB"}
            with_scratch = [(0, scratch), (100 * MiB, scratch)] * (name == "wide layers")
            for index, (budget, more) in enumerate([(0, {}), (100 * MiB, {}), ("auto", {}), *with_scratch]):
                with ck.Keeper(f"{run}/{name}-{index}", host_budget=budget, **more) as keeper:
                    def save():
                        handle = keeper.save(1, state)
                        return jax.block_until_ready(advance(state)), handle.result()
                    used, (state, report) = peak(save)
                print(json.dumps([name, budget, used, report.projected_memory_bytes]))
    """
    rows = measure(code, run)
    assert len(rows) == 14
    for name, budget, used, projected in rows:
        assert used <= projected <= 1.25 * used + ALLOWANCE, (name, budget)
        assert budget == "auto" or used <= budget + ALLOWANCE, name


@pytest.mark.slow
def test_nothing_grows_from_save_to_save(run):
    code = """
        state, process = {"w": noise((2 * MiB,)), "b": noise((10,))}, psutil.Process()
        with ck.Keeper(run, keep=ck.Keep(last=1), save_every=1) as keeper:
            for number in range(1, 101):
                state = step(state)
                keeper.maybe_save(number, state)
                if number in (3, 100):
                    keeper.wait()
                    print(json.dumps([status("VmRSS"), process.num_threads(), process.num_fds()]))
    """
    early, late = measure(code, run)
    # The slack is for a thread that is just ending, a codec's thread that starts late, and the monitor's open file.
    assert late[0] - early[0] < 8 * MiB and late[1] - early[1] <= 3 and late[2] - early[2] <= 2


def test_a_restore_takes_one_state_and_its_budget_and_resume_never_holds_two(run):
    code = """
        init = lambda: {"w": jnp.full((64 * MiB,), 1.5), "v": jnp.full((7, 5 * MiB), 2, jnp.bfloat16)}
        with ck.Keeper(run) as keeper:
            keeper.save(1, init())
        with ck.Keeper(run, host_budget=32 * MiB) as keeper:
            used, (state, _) = peak(lambda: keeper.resume(init))
        size = sum(leaf.nbytes for leaf in state.values())
        print(used - size)
        with ck.Keeper(run, memory_limit=status("VmRSS") + size // 2) as keeper:
            used, (resumed, _) = peak(lambda: keeper.resume(state))
        print(used)
        assert resumed["w"][-1] == 1.5 and state["w"].is_deleted()
    """
    traced, with_no_room_for_two = measure(code, run)
    assert traced <= 32 * MiB + ALLOWANCE
    assert with_no_room_for_two <= 160 * MiB


@pytest.mark.slow
def test_memory_mapped_buffers_save_and_restore_in_place_under_the_budget(run):
    code = """
        os.makedirs(run)
        for order, view in (("C", np.s_[:, :]), ("F", np.s_[:, :]), ("C", np.s_[::-3, :100])):
            def mapped(name, mode):
                return np.memmap(f"{run}/{name}", np.float32, mode, shape=(8192, 8192), order=order)[view]
            mapped("buffer", "w+")[:] = np.arange(8192)[view[1]]
            source, target = mapped("buffer", "r"), mapped("copy", "w+")
            with ck.Keeper(f"{run}/{order}{source.shape}", host_budget=16 * MiB) as keeper:
                print(peak(lambda: keeper.save(1, {"replay": source}).result())[0])
                used, restored = peak(lambda: keeper.restore({"replay": target}, in_place=True))
            print(used)
            assert restored["replay"] is target and np.array_equal(mapped("copy", "r"), source)
            del source, target, restored
    """
    peaks = measure(code, run)
    assert len(peaks) == 6 and max(peaks) <= 16 * MiB + ALLOWANCE


def test_a_copy_on_write_mapping_keeps_its_changes(run, tmp_path):
    np.zeros(2**20, np.uint8).tofile(tmp_path / "buffer")
    buffer = np.memmap(tmp_path / "buffer", mode="c")
    buffer[:] = 7
    with ck.Keeper(run) as keeper:
        keeper.save(1, {"replay": buffer})
        assert (keeper.restore()["replay"] == 7).all() and (buffer == 7).all()


@pytest.mark.parametrize("direct", [True, False])
def test_written_and_read_data_stays_out_of_the_page_cache(run, monkeypatch, direct):
    def cached_bytes(path):
        view = np.memmap(path, mode="r")
        pages = np.zeros(-(-view.size // mmap.PAGESIZE), np.uint8)
        pointer = ctypes.c_void_p
        assert (
            ctypes.CDLL(None).mincore(pointer(view.ctypes.data), ctypes.c_size_t(view.size), pointer(pages.ctypes.data))
            == 0
        )
        return int((pages & 1).sum()) * mmap.PAGESIZE

    def refuse_direct(descriptor, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")

    if not direct:
        monkeypatch.setattr("fcntl.fcntl", refuse_direct)
    with ck.Keeper(run) as keeper:
        state = {"w": np.ones(40 * MiB, np.uint8)}
        if keeper.preflight(state).space.in_memory:
            pytest.skip("the temporary folder is in memory")
        keeper.save(1, state)
        keeper.restore()
    assert sum(map(cached_bytes, run.glob("1/default/w/c*"))) < 4 * MiB


def test_a_worker_forked_during_a_save_keeps_neither_the_staged_copy_nor_the_run(run):
    code = """
        import threading
        from ckptkeeper.storage.local import LocalStore
        forked, sync = threading.Event(), LocalStore.sync
        state = {"w": np.ones(200 * MiB, np.uint8)}
        with ck.Keeper(run) as keeper:
            LocalStore.sync = lambda *args: forked.wait() and sync(*args)
            before = status("RssAnon")
            keeper.save(1, state)
            if not os.fork():
                print(status("RssAnon") - before)
                keeper.close()
                os._exit(0)
            os.wait()
            forked.set()
    """
    assert measure(code, run)[0] < 20 * MiB
    assert ck.load(run)["w"].all()


def test_a_fallback_does_not_hold_the_half_restored_state(run):
    code = """
        import gc, glob
        init = lambda: {"w": jnp.ones((48 * MiB,))}
        with ck.Keeper(run) as keeper:
            for number in (1, 2):
                keeper.save(number, init()).result()
            os.truncate(max(glob.glob(f"{run}/2/default/w/c*"), key=lambda path: int(path.rpartition(".")[2])), 9)
            gc.disable()
            used, (state, number) = peak(lambda: keeper.resume(init))
        print(json.dumps([number, used - state["w"].nbytes]))
    """
    ((step, extra),) = measure(code, run)
    assert step == 1 and extra < 64 * MiB + ALLOWANCE


def test_copies_go_back_to_the_kernel_as_they_are_written(run):
    code = """
        import threading
        from ckptkeeper.saving import staging
        from ckptkeeper.storage.local import LocalStore
        staging._BLOCK, staging.chunks.HUGE_PAGE = 32 * MiB, 4096
        write, returned, levels = LocalStore.write, threading.Event(), []
        def watched(store, key, data):
            if len(data) > MiB and returned.wait(20):
                levels.append(status("RssAnon") - before)
            write(store, key, data)
        state = {f"{n:03}": np.ones(2 * MiB if n % 2 else 9, np.uint8) for n in range(256)}
        with ck.Keeper(run, compression="none") as keeper:
            LocalStore.write, before = watched, status("RssAnon")
            keeper.save(1, state)
            returned.set()
        print(json.dumps([levels[0], levels[-1]]))
    """
    ((first, last),) = measure(code, run)
    assert first > 250 * MiB and last < first / 2
