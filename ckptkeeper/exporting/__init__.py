"""Writing safetensors, from a checkpoint without JAX or from a state in memory."""
