"""Compare this checkout of jaxops with another: `python -m benchmarks.compare --help`."""
