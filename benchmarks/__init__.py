"""Benchmarks of jaxops: run `python -m benchmarks --help` from a checkout."""
