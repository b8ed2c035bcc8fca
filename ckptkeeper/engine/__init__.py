"""Moving arrays between JAX and chunk files, inside a memory budget."""
