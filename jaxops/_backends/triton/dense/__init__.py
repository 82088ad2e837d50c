"""The kernel for dense contractions."""
