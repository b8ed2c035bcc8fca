"""Keeping data workers alive while the trainer makes its last save."""

import os
import signal
from collections.abc import Iterable
from contextlib import closing
from types import FrameType

from ckptkeeper.config.settings import DEFAULT_SIGNALS


def worker_init_fn(*worker: int, signals: Iterable[int] = DEFAULT_SIGNALS) -> None:
    """Makes a data worker survive a preemption signal that is sent to the whole job.

    A worker that dies of the signal can fail the train loop before it reaches its last save. Pass this function to
    the data loader, which calls it in each worker. The workers still end when their parent exits.

    Args:
        *worker: The worker's index and count, as loaders pass them. They are not used.
        signals: The signals to survive. Give the Keeper's `signals`, if you changed them.

    Example::

        loader = torch.utils.data.DataLoader(dataset, num_workers=8, worker_init_fn=ck.worker_init_fn)
    """
    import multiprocessing

    for number in signals:
        # At exit, `multiprocessing` sends SIGTERM to its daemons and waits for them, so they cannot always ignore it.
        may_mean_exit = number == signal.SIGTERM and multiprocessing.current_process().daemon
        signal.signal(number, _exit_unless_training if may_mean_exit else signal.SIG_IGN)


def _exit_unless_training(number: int, frame: FrameType | None) -> None:
    """Ends this worker unless one of its ancestors has a Keeper open."""
    import multiprocessing

    import psutil

    from ckptkeeper.memory.processes import Presence

    with closing(Presence("")) as presence:
        trainers = {peer.pid for peer in presence.peers()}
    # A fork server's children are started for another process, which outlives the server.
    parents = [multiprocessing.parent_process(), *psutil.Process().parents()]
    if trainers.isdisjoint(parent.pid for parent in parents if parent):
        os._exit(0)
