"""The command line. It never imports JAX."""
