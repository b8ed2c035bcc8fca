"""A stand-in for Orbax's `CheckpointManager`, on top of `Keeper`."""

from ckptkeeper.orbax.manager import CheckpointManager

__all__ = ["CheckpointManager"]
