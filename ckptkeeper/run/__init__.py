"""A run on disk: its manifest, step records, locks and history, and the changes made to it. No JAX."""
