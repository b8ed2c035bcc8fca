"""The files inside a step: Orbax's metadata, our table of contents, and the chunks. No JAX."""
