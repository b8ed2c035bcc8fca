"""A folder on the node's own disk, which holds copies of the newest step's files. Nothing in it is trusted.

    ckptkeeper-scratch-<user id>/
        <digest of the run's URL>-<process>/    locked while that process has the run open
            newest/                             copies of the files of the last step that it committed
            pending/                            those of the step that it is saving

The lock only tells other jobs what to leave alone. Nothing is lost if they do not.
"""

from ckptkeeper.storage.scratch.copies import Copies, copy_name
from ckptkeeper.storage.scratch.filling import Filling
from ckptkeeper.storage.scratch.folder import Scratch, ScratchRoom
from ckptkeeper.storage.scratch.nameless import NamelessFile

__all__ = ["Copies", "Filling", "NamelessFile", "Scratch", "ScratchRoom", "copy_name"]
