"""The benchmark of einsum on the CPU: `python -m benchmarks.cpu --help`."""
