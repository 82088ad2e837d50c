"""Benchmarks of jaxops: run `python -m benchmarks --help` from a checkout."""

import pathlib

ROOT = pathlib.Path(__file__).resolve().parent.parent
