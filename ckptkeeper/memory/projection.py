"""The preflight: what a save or a restore will take, and whether that fits. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ckptkeeper.errors import InsufficientDisk, InsufficientMemory
from ckptkeeper.memory.limits import Limit
from ckptkeeper.storage import Space
from ckptkeeper.storage.scratch import ScratchRoom
from ckptkeeper.threads import CORES
from ckptkeeper.units import GiB, KiB, MiB, format_duration, format_size

Budget = int | Literal["auto"]
Compression = Literal["auto", "max", "none"]

ALLOWANCE = 40 * MiB
"""Threads, metadata, rounding and a workspace. With the leaves' metadata and the least working set, 64 MiB at most."""
ACCELERATOR_ALLOWANCE = GiB
"""The driver's, the compiler's and the pinned pool's share, taken once in a process."""
LARGEST_CHUNK = 16 * MiB
SMALLEST_CHUNK = 4 * MiB

_ACCELERATOR_COPIES = 2  # of a chunk in the pinned pool, which grows in blocks of twice what is asked
_LEAF_METADATA = 7 * KiB  # measured for each leaf: 3.5 KiB in a save, and 6.5 KiB in a resume
_CODEC_MEMORY = 4 * MiB  # the blocks and tables that compressing one chunk takes
_COPY_SECONDS = 0.1 / 1e9  # for a byte, into fresh host memory
_LONG_WAIT_SECONDS = 5.0
_SPOOL_THREADS = 8 if CORES >= 8 else 4  # as for a run on a local disk

LOCAL_DISK_BYTES_PER_SECOND = 1e9
"""What a scratch disk is taken to manage, until a save has measured it."""


@dataclass(frozen=True)
class Demand:
    """What a save or a restore has to move."""

    bytes: int
    """The array data that this process writes or reads."""
    leaves: int = 1
    stored_bytes: int = 0
    """What the step adds to the storage, over all processes. Zero for a restore."""
    resident: int = 0
    """Host memory needed for good, outside the budget: restored arrays, or a state that does not exist yet."""
    chunk_copies: int = 1
    """How many times its size a chunk in flight takes."""
    fixed_chunk: int = 0
    """The size of the largest chunk, where that cannot be chosen."""
    cold_accelerator: bool = False
    """Whether this is the process's first transfer with an accelerator, which takes `ACCELERATOR_ALLOWANCE`."""
    compresses: bool = False
    packed_leaves: int = 0
    """How many of the leaves have no files of their own."""
    compression_gain: int = 0
    """How much of `stored_bytes` compression saves. It is estimated only if the step would not fit otherwise."""
    skips_scratch: bool = False

    def placed(self, resident: int, on_accelerator: bool) -> "Demand":
        """This demand, for arrays that will take `resident` more bytes of host memory, or are on an accelerator."""
        copies = self.chunk_copies + _ACCELERATOR_COPIES * on_accelerator
        return replace(self, resident=self.resident + resident, chunk_copies=copies, cold_accelerator=on_accelerator)


@dataclass(frozen=True)
class Projection:
    """What a save or a restore would take, as `Keeper.preflight` returns it. It prints as a table.

    `ok` says whether the operation fits, and `check()` raises if it does not. A projection that is refused for lack of
    memory still describes the smallest way to try: the smallest chunks, one thread and no copies.

    Example::

        projection = keeper.preflight(init_state)
        if not projection.ok:
            print(projection)
    """

    action: str
    path: str
    demand: Demand
    limits: Sequence[Limit]
    space: Space
    budget: int
    """The host budget, after shrinking to what is free."""
    chunk_bytes: int
    threads: int
    staged_bytes: int
    """How much may wait in host memory for the background writer."""
    fixed_bytes: int
    """The allowance, whatever stays resident, and the step itself if the folder is in memory."""
    bytes_per_second: float | None = None
    grace: float | None = None
    workspaces: int = 0
    """How many chunks may be compressed, or packs of small arrays be filled, at once."""
    scratch: ScratchRoom | None = None
    """With `bytes` cut to what this save may use."""
    spool_threads: int = 0
    """How many chunks may be on their way to scratch at once. They take memory beside the chunks in flight."""
    spool_bytes_per_second: float = LOCAL_DISK_BYTES_PER_SECOND

    @property
    def scratch_room(self) -> int:
        return self.scratch.bytes if self.scratch else 0

    @property
    def scratch_memory(self) -> int:
        return self.scratch_room if self.scratch and self.scratch.in_memory else 0

    @property
    def spooled_room(self) -> int:
        """How much may wait in scratch for the background writer."""
        return self.scratch_room if self.spool_threads else 0

    @property
    def working_bytes(self) -> int:
        """The memory of the chunks in flight."""
        return _working_set(self.demand, self.chunk_bytes, self.threads)

    @property
    def peak_bytes(self) -> int:
        """The most extra host memory that the operation takes."""
        working = self.working_bytes
        if self.staged_bytes >= _staging_for(self.demand):
            working -= working // self.demand.chunk_copies  # a staged chunk is written from where it lies
        return (
            self.fixed_bytes
            + working
            + _workspace_bytes(self.demand, self.chunk_bytes, self.workspaces)
            + self.staged_bytes
            + self.spool_threads * _working_set(self.demand, self.chunk_bytes, 1)
            + self.scratch_memory
        )

    @property
    def binding(self) -> Limit:
        """The limit that leaves this process the smallest share, and so sets the budget."""
        return min(self.limits, key=lambda limit: limit.share)

    @property
    def disk_bytes(self) -> int:
        """The storage that the step takes. Each array has metadata, and its chunks may be padded."""
        demand = self.demand
        stored = demand.stored_bytes - demand.compression_gain
        metadata = 16 * KiB * (demand.leaves - demand.packed_leaves) + KiB * demand.packed_leaves + MiB
        return demand.stored_bytes and stored + stored // 50 + metadata

    @property
    def disk_files(self) -> int:
        stored = self.demand.stored_bytes
        return stored and 2 * stored // self.chunk_bytes + 3 * (self.demand.leaves - self.demand.packed_leaves) + 20

    @property
    def save_seconds(self) -> float | None:
        """The time until the step is durable, at the speed of the run's last save."""
        return self.demand.stored_bytes / self.bytes_per_second if self.bytes_per_second else None

    @property
    def stall_seconds(self) -> float | None:
        """How long the train loop waits, without spare device memory. None if that depends on an unknown speed."""
        staged, direct = min(self.demand.bytes, self.staged_bytes), self._direct_bytes
        copying = max(staged * _COPY_SECONDS, (self.demand.bytes - staged - direct) / self.spool_bytes_per_second)
        if not direct:
            return copying
        return max(copying, direct / self.bytes_per_second) if self.bytes_per_second else None

    @property
    def _direct_bytes(self) -> int:
        return max(0, self.demand.bytes - self.staged_bytes - self.spooled_room)

    @property
    def advice(self) -> str | None:
        """What would shorten a long stall."""
        return self.advice_for(self._direct_bytes, self.bytes_per_second)

    def advice_for(self, direct_bytes: int, bytes_per_second: float | None) -> str | None:
        """The same, for a save that writes so much direct, at such a speed."""
        if not bytes_per_second or 2 * bytes_per_second > self.spool_bytes_per_second:
            return None
        if direct_bytes / bytes_per_second < _LONG_WAIT_SECONDS:
            return None
        wait = (
            f"Training waits about {format_duration(direct_bytes / bytes_per_second)} at each save for {self.path}, "
            f"which takes {format_size(bytes_per_second)} a second."
        )
        if not self.scratch:
            return f"{wait} With scratch= set to a folder on a fast local disk, it would wait only for that disk."
        remedy = "Free some space there, or raise scratch_budget, which by default leaves a fifth of the disk free."
        if self.scratch.in_memory:
            remedy = "It is on tmpfs, which counts as memory: give a folder on a disk."
        room = f"The scratch folder {self.scratch.path} has room for {format_size(self.scratch_room)}"
        return f"{wait} {room}, and {format_size(direct_bytes)} does not fit. {remedy}"

    @property
    def warnings(self) -> list[str]:
        if self.grace is None or self.save_seconds is None or self.save_seconds <= self.grace:
            return []
        return [
            f"A save to {self.path} takes about {format_duration(self.save_seconds)}, but grace is "
            f"{format_duration(self.grace)}: a save on preemption may be cut off. Ask for an earlier signal."
        ]

    @property
    def refusal(self) -> InsufficientMemory | InsufficientDisk | None:
        """The error that `check` raises, or None if the operation fits."""
        return self._memory_refusal() or self._disk_refusal()

    def _memory_refusal(self) -> InsufficientMemory | None:
        # Other trainers only shrink the budget. They may be idle, so what fits in the free memory is not refused.
        limit = min(self.limits, key=lambda limit: limit.free)
        if self.peak_bytes <= limit.free:
            return None
        causes = ""
        if self.demand.resident:
            causes += f" {format_size(self.demand.resident)} of that is the state itself."
        if self.space.in_memory and self.disk_bytes:
            causes += " The folder is on tmpfs, so its files count as memory."
        return InsufficientMemory(
            f"Cannot {self.action} {self.path}: it needs {format_size(self.peak_bytes)} of host memory even "
            f"at the smallest working set, and {format_size(limit.free)} is free under {limit.name} "
            f"({format_size(limit.used)} of {format_size(limit.total)} in use).{causes} "
            f"Nothing was written. To make room, {limit.remedy}."
        )

    def _disk_refusal(self) -> InsufficientDisk | None:
        space, compressed = self.space, " once compressed" if self.demand.compression_gain else ""
        if space.bytes is not None and self.disk_bytes > space.bytes:
            lack = f"{format_size(self.disk_bytes)} of disk space{compressed}, and {format_size(space.bytes)} is free"
        elif space.files is not None and self.disk_files > space.files:
            lack = f"{self.disk_files} inodes, and {space.files} are free"
        else:
            return None
        return InsufficientDisk(
            f"Cannot {self.action} {self.path}: it needs {lack}. Older steps stay until a new one is committed. "
            "Nothing was written. Free some space, for example with `ckptkeeper prune`, or use another folder."
        )

    @property
    def ok(self) -> bool:
        """Whether the operation fits in memory and on disk."""
        return self.refusal is None

    def check(self) -> None:
        """Raises InsufficientMemory or InsufficientDisk unless the operation fits."""
        refusal = self.refusal
        if refusal:
            raise refusal

    def __str__(self) -> str:
        rows = [
            ("array data", format_size(self.demand.bytes)),
            ("host budget", format_size(self.budget)),
            ("peak extra memory", format_size(self.peak_bytes)),
        ]
        for limit in self.limits:
            notes = f", {limit.trainers} trainers" if limit.trainers > 1 else ""
            notes += " (tightest)" if limit is self.binding else ""
            rows.append((limit.name, f"{format_size(limit.free)} free of {format_size(limit.total)}{notes}"))
        if self.disk_bytes:
            free = "no known limit" if self.space.bytes is None else f"{format_size(self.space.bytes)} free"
            stall = self.stall_seconds
            rows.append(("storage", f"{format_size(self.disk_bytes)} needed, {free}"))
            if self.scratch_summary:
                rows.append(("scratch", self.scratch_summary))
            rows.append(("expected stall", "set by the disk's speed" if stall is None else format_duration(stall)))
        width = max(len(name) for name, _ in rows)
        verdict = str(self.refusal or f"OK to {self.action} {self.path}.")
        remarks = filter(None, [*self.warnings, self.advice, verdict])
        return "\n".join([*(f"{name:<{width}}  {value}" for name, value in rows), *remarks])

    @property
    def scratch_summary(self) -> str | None:
        where = self.scratch and self.scratch.path + ", which counts as memory" * self.scratch.in_memory
        return where and f"room for {format_size(self.scratch_room)} in {where}"


def project(
    action: str,
    path: str,
    demand: Demand,
    limits: Sequence[Limit],
    space: Space,
    host_budget: Budget,
    threads: int,
    bytes_per_second: float | None = None,
    grace: float | None = None,
    scratch: ScratchRoom | None = None,
) -> Projection:
    """Spends the budget on chunks in flight, then on workspaces, and then on copies that let a save return early."""
    fixed = ALLOWANCE + _LEAF_METADATA * demand.leaves + demand.resident
    if demand.cold_accelerator:
        fixed += ACCELERATOR_ALLOWANCE
    if space.in_memory and demand.stored_bytes:
        fixed += demand.bytes
    room = max(0, min(limit.share for limit in limits) - fixed)
    # Training goes on beside a background save, so even a budget that was asked for leaves some room.
    budget = room // 2 if host_budget == "auto" else min(host_budget, room * 3 // 4)
    usable = budget - max(0, _LEAF_METADATA * demand.leaves - 16 * MiB)  # a vast tree's metadata outgrows the allowance

    chunk = demand.fixed_chunk or LARGEST_CHUNK
    while not demand.fixed_chunk and chunk > SMALLEST_CHUNK and 2 * _working_set(demand, chunk, threads) > usable:
        chunk //= 2
    while threads > 1 and _working_set(demand, chunk, threads) > max(usable, min(room, 2 * SMALLEST_CHUNK)):
        threads -= 1
    spare = max(0, usable - _working_set(demand, chunk, threads))
    workspaces = min(CORES, threads) if demand.compresses or demand.packed_leaves else 0
    while workspaces > 1 and 2 * _workspace_bytes(demand, chunk, workspaces) > spare:
        workspaces -= 1
    spare = max(0, spare - _workspace_bytes(demand, chunk, workspaces))
    staged = min(spare, _staging_for(demand)) if demand.stored_bytes else 0
    projection = Projection(
        action, path, demand, limits, space, budget, chunk, threads, staged, fixed, bytes_per_second, grace, workspaces
    )
    return _with_scratch(projection, scratch, room, spare - staged) if scratch else projection


def _with_scratch(projection: Projection, scratch: ScratchRoom, room: int, unspent: int) -> Projection:
    """`room` is the free memory beyond the fixed part, and `unspent` is what the host budget still has."""
    demand, staged = projection.demand, projection.staged_bytes
    beyond_budget = max(0, room * 3 // 4 - projection.budget)
    if scratch.shared_with_run is not None:
        scratch = scratch._replace(bytes=max(0, min(scratch.bytes, scratch.shared_with_run - projection.disk_bytes)))
    if scratch.in_memory:
        allowed = unspent + beyond_budget * scratch.was_asked_for
        scratch = scratch._replace(bytes=min(scratch.bytes, allowed, _staging_for(demand)))
    threads = 0
    if scratch.bytes and staged < _staging_for(demand):
        each = max(1, _working_set(demand, projection.chunk_bytes, 1))
        # These buffers shorten the stall more than staged copies would. The first are had even with no budget.
        least = min(beyond_budget - scratch.in_memory * scratch.bytes, max(each, 2 * SMALLEST_CHUNK))
        threads = min(projection.threads, _SPOOL_THREADS, max(staged, least) // each)
        staged = max(0, staged - threads * each)
    return replace(projection, scratch=scratch, spool_threads=threads, staged_bytes=staged)


def _staging_for(demand: Demand) -> int:
    """The host memory that a copy of all the data takes, with its padding."""
    return demand.bytes + demand.bytes // 50 + 4 * KiB * demand.leaves


def _workspace_bytes(demand: Demand, chunk: int, workspaces: int) -> int:
    """The allowance covers one workspace of the smallest size, so that a save can compress under any budget."""
    each = min(chunk, demand.bytes) + _CODEC_MEMORY
    return max(0, workspaces * each - SMALLEST_CHUNK - _CODEC_MEMORY)


def _working_set(demand: Demand, chunk: int, threads: int) -> int:
    most = max(chunk, demand.bytes) if demand.fixed_chunk else demand.bytes
    return min(chunk * threads, most) * demand.chunk_copies
