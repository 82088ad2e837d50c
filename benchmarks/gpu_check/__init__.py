"""A whole check on a real GPU: run `python -m benchmarks.gpu_check --help` from a checkout."""
