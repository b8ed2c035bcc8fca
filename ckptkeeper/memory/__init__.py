"""How much memory there is, how much an operation needs, and where its use is heading. No JAX."""
