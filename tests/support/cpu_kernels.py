"""Processors, dtypes, indices and a launcher for the tests of the generated CPU kernels."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._backends.llvm.compiler import host
from jaxops._backends.llvm.cpus import AVX2, AVX512, FAMILIES, Processor
from jaxops._backends.llvm.descriptions import described, restored
from jaxops._backends.llvm.launch import GENERATORS
from jaxops._backends.llvm.rows.work import RowWork
from jaxops._backends.llvm.tables import Sort
from tests.support.guarded import run_guarded

each_width = pytest.mark.parametrize("vectors", FAMILIES, ids=lambda vectors: vectors.name)
REAL, COMPLEX = ("float32", "float64", "bfloat16", "float16"), ("complex64", "complex128")


def processor_for(vectors):
    """This CPU without its wider vectors. LLVM builds vectors that it lacks out of narrower ones."""
    if "avx2" not in host().features or vectors is AVX512:
        return host()
    if vectors is AVX2:
        return Processor(
            "haswell", frozenset(x for x in host().features if not x.startswith(("avx512", "avx10")))
        )
    return Processor("x86-64", frozenset({"64bit", "sse", "sse2"}))


def random_dtypes(random, processor):
    real = [name for name in REAL if name != "float16" or processor.converts_float16]
    result = str(random.choice([*real, *COMPLEX, "float32", "float32"]))
    if random.random() < 0.7:
        return [result] * 4
    others = [str(name) for name in random.choice([*real, *COMPLEX * (result in COMPLEX)], 3)]
    return [*others[:2], result, others[2]]


def guarded_launcher(vectors, random):
    processor = processor_for(vectors)

    def launch(given, result, *operands, in_place=False):
        work = restored(described(given), GENERATORS)
        small = {Sort: {"block": 37, "narrowest": 4}, RowWork: {"length": 11}}.get(type(work), {})
        program = GENERATORS[type(work)](work, processor, **small)
        start = operands[-1] if in_place else None
        before, after = run_guarded(program, processor, result, operands, random, start)
        assert before.tobytes() == after.tobytes()
        return jnp.array(after)

    return launch


def hostile(random, count, size, dtype="int32"):
    """Most of them name one place, and some are the extremes of their dtype or just out of range."""
    limits = np.iinfo(dtype)
    extremes = [
        limits.min,
        limits.max,
        limits.max // 2 + 1,
        -1,
        size,
        limits.min + 1,
        min(2**32 + 1, limits.max),
    ]
    ids = np.where(random.random(count) < 0.6, size // 2, random.integers(0, size, count)).astype(dtype)
    ids[random.choice(count, len(extremes), replace=False)] = extremes
    return ids
