"""The xla backend."""
