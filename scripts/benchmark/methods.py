"""The ways of saving and restoring that are compared. Each has `save`, `wait`, `restore` and `close`."""

import itertools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numcodecs  # noqa: F401
import numpy as np
import orbax.checkpoint as ocp

import ckptkeeper as ck
import ckptkeeper.format.foreign.checkpoint  # no import is timed, of Orbax's or of ours
import ckptkeeper.orbax
from ckptkeeper.cli import main as command_line
from ckptkeeper.format.chunks import allocate
from ckptkeeper.storage import open_store
from ckptkeeper.threads import CORES, map_parallel

BLOCK, THREADS = 16 * 2**20, 4


class Method:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def prepare(self, state: Any) -> None:
        """Runs before each save, and is not timed."""

    def save(self, step: int, state: Any) -> None:
        pass

    def begin_training(self, state: Any) -> Any:
        return state

    def after_step(self, step: int, state: Any, is_due: bool) -> None:
        if is_due:
            self.save(step, state)

    def wait(self) -> None:
        pass

    def close(self) -> None:
        pass


class Keeper(Method):
    def __init__(self, directory: str, **settings: Any) -> None:
        self._keeper = ck.Keeper(directory, **settings)
        self.close, self.restore = self._keeper.close, self._keeper.resume

    def save(self, step: int, state: Any) -> None:
        self.wait = self._keeper.save(step, state).result

    def begin_training(self, state: Any) -> Any:
        return self._keeper.resume(state)[0]

    def after_step(self, step: int, state: Any, is_due: bool) -> None:
        if handle := self._keeper.maybe_save(step, state):
            self.wait = handle.result


class PreemptedKeeper(Keeper):
    """Every save is made as after a preemption signal."""

    def __init__(self, directory: str) -> None:
        ck.Keeper.preempted = True
        super().__init__(directory)


class KeeperWithScratch(Keeper):
    def __init__(self, directory: str, **settings: Any) -> None:
        super().__init__(directory, scratch=f"{directory}-scratch", scratch_budget="8GB", **settings)


class Load(Method):
    def restore(self, target: Any) -> Any:
        return ck.load(self.directory, target)


class Verify(Method):
    def restore(self, target: Any) -> None:
        assert command_line(["verify", self.directory, "--json"]) == 0


class Manager(Method):
    """Orbax's manager, or the stand-in for it."""

    def __init__(
        self, directory: str, kind: Any = ocp.CheckpointManager, chunked: bool = False, **handler: Any
    ) -> None:
        handlers = {"item_handlers": ocp.PyTreeCheckpointHandler(**handler)} if handler else {}
        self._manager, self._chunked = kind(directory, **handlers), chunked
        self.wait, self.close = self._manager.wait_until_finished, self._manager.close

    def save(self, step: int, state: Any) -> None:
        chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2 * BLOCK), state) if self._chunked else None
        self._manager.save(step, args=ocp.args.PyTreeSave(state, save_args=chunks))

    def restore(self, target: Any) -> Any:
        args = ocp.args.PyTreeRestore(target, restore_args=ocp.checkpoint_utils.construct_restore_args(target))
        return self._manager.restore(self._manager.latest_step(), args=args)


class Copy(Method):
    """The shortest stall that a copy in host memory allows: every core copies, and nothing else is done."""

    def prepare(self, state: Any) -> None:
        self._copy = None

    def save(self, step: int, state: Any) -> None:
        shards = [shard.data for leaf in jax.tree.leaves(state) for shard in leaf.addressable_shards]
        flat = [np.asarray(shard).reshape(-1).view(np.uint8) for shard in shards]
        blocks = [data[start : start + BLOCK] for data in flat for start in range(0, len(data), BLOCK)]
        starts = [0, *itertools.accumulate(map(len, blocks))]
        self._copy = copy = allocate(starts[-1])
        threads = min(CORES, starts[-1] // BLOCK)
        map_parallel(lambda at: np.copyto(copy[starts[at] : starts[at + 1]], blocks[at]), range(len(blocks)), threads)


class Raw(Method):
    """The storage's own speed: the same bytes, already in aligned host memory, with no checksum or metadata."""

    def __init__(self, directory: str, direct: bool) -> None:
        self.directory, self._flags, self._threads = directory, os.O_DIRECT if direct else 0, THREADS

    def prepare(self, state: Any) -> None:
        leaves = [np.asarray(leaf).reshape(-1).view(np.uint8) for leaf in jax.tree.leaves(state)]
        size = sum(map(len, leaves))
        self._data = allocate(size + -size % mmap.PAGESIZE)
        np.concatenate(leaves, out=self._data[:size])

    def save(self, step: int, state: Any) -> None:
        self._each_block(partial(self._write, step), self._data)

    def restore(self, target: Any) -> np.ndarray:
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(target))
        self._each_block(self._read, data := allocate(size + -size % mmap.PAGESIZE))
        return data

    def _each_block(self, work: Any, data: np.ndarray) -> None:
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(lambda start: work(start, data[start : start + BLOCK].data), range(0, len(data), BLOCK)))

    def _write(self, step: int, start: int, block: memoryview) -> None:
        Path(self.directory, str(step)).mkdir(parents=True, exist_ok=True)
        with open(os.open(f"{self.directory}/{step}/{start}", os.O_WRONLY | os.O_CREAT | self._flags), "wb", 0) as file:
            assert file.write(block) == len(block)
            os.fsync(file)

    def _read(self, start: int, block: memoryview) -> None:
        with open(os.open(f"{self.directory}/1/{start}", os.O_RDONLY | self._flags), "rb", 0) as file:
            assert file.readinto(block) == len(block)


class CopyBesideRaw(Copy):
    """Both at once, and a train step after the copy, as in an asynchronous save. They share cores and memory."""

    def __init__(self, directory: str) -> None:
        self._raw, self._pool = Raw(directory, direct=True), ThreadPoolExecutor(1)

    def prepare(self, state: Any) -> None:
        super().prepare(state)
        self._raw.prepare(state)

    def save(self, step: int, state: Any) -> None:
        self.wait = self._pool.submit(self._raw.save, step, None).result
        super().save(step, state)


class RawBucket(Raw):
    def __init__(self, directory: str, threads: int = THREADS) -> None:
        self._threads, self._bucket = threads, open_store(directory)

    def _write(self, step: int, start: int, block: memoryview) -> None:
        self._bucket.write(f"{step}/{start}", block)

    def _read(self, start: int, block: memoryview) -> None:
        self._bucket.read_into(f"1/{start}", block)


METHODS = {
    "Keeper": Keeper,
    "Keeper, max": partial(Keeper, compression="max"),
    "Keeper, none": partial(Keeper, compression="none"),
    "Keeper, urgent": PreemptedKeeper,
    "Keeper, 256 MiB": partial(Keeper, host_budget="256MiB"),
    "Keeper, 128 MiB": partial(Keeper, host_budget="128MiB"),
    "Keeper, 128 MiB, scratch": partial(KeeperWithScratch, host_budget="128MiB"),
    "Keeper, 128 MiB, scratch, none": partial(KeeperWithScratch, host_budget="128MiB", compression="none"),
    "Keeper, 128 MiB, local disk": partial(Keeper, host_budget="128MiB"),
    "Keeper, no device copy": partial(Keeper, device_budget=0),
    "Keeper, links": partial(Keeper, link_unchanged=True),
    "ck.load": Load,
    "ck.load of Orbax's": Load,
    "verify": Verify,
    "stand-in": partial(Manager, kind=ckptkeeper.orbax.CheckpointManager),
    "Orbax": Manager,
    "Orbax, uncompressed": partial(Manager, use_compression=False),
    "Orbax, plain chunks": partial(Manager, chunked=True, use_compression=False, use_ocdbt=False),
    "Orbax, low memory": partial(
        Manager,
        use_compression=False,
        save_device_host_concurrent_gb=3,
        save_concurrent_gb=3,
        copy_device_arrays_for_async_transfer=True,
    ),
    "bare copy": Copy,
    "bare copy, beside raw": CopyBesideRaw,
    "raw, buffered": partial(Raw, direct=False),
    "raw, direct": partial(Raw, direct=True),
    "raw, bucket": RawBucket,
    "raw, bucket, 16 threads": partial(RawBucket, threads=16),
}
