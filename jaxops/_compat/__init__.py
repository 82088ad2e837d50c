"""All that is private to JAX and Triton, or differs between their versions."""
