"""Restoring and resuming: choose a step, match it to a target, and fill the arrays."""
