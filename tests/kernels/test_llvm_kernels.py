"""The generated CPU kernels, between guard pages, over random layouts and plans, at each vector width."""

import dataclasses
import itertools
import math
import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._backends.common.contraction_layout import OUT
from jaxops._backends.llvm.cpus import AVX2, AVX512, BITS128
from jaxops._backends.llvm.dense.cost import complete
from jaxops._backends.llvm.dense.kernel import with_tiles
from jaxops._backends.llvm.dense.tiling import _panels, _smallest_blocks, tilings
from jaxops._backends.llvm.dense.work import DenseWork, strided_axes
from jaxops._core.arrays import ceil_div
from tests.support.cpu_kernels import COMPLEX, processor_for, random_dtypes
from tests.support.guarded import run_guarded

SIZES = (1, 2, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 31, 48, 67)


def random_terms(random):
    """lhs, rhs (None for a unary contraction), the result and the addend (or None), and the sizes."""
    is_unary, sizes, terms = random.random() < 0.2, {}, ([], [], [])
    kinds = [(0,), (0, 2), (0, 2)] if is_unary else [(0, 1, 2), *[(0, 2), (1, 2), (0, 1)] * 2]
    for label in string.ascii_lowercase[: random.integers(1, 10)]:
        if math.prod(sizes.values()) * (size := int(random.choice(SIZES))) <= 300_000:
            sizes[label] = size
            for tensor in kinds[random.integers(len(kinds))]:
                terms[tensor].extend(label * (1 + (tensor < 2 and size < 6 and random.random() < 0.05)))
    lhs, rhs, output = (
        "".join(random.permutation(term)) if random.random() < 0.7 else "".join(term) for term in terms
    )
    addend = "".join(x for x in output if random.random() < 0.8) if random.random() < 0.3 else None
    return (lhs, None if is_unary else rhs, output, addend), sizes


def random_tiles(random, work, vectors):
    """Any lanes that the planner offers, with everything else drawn at random."""
    plans = tilings(work, vectors)
    tiles = plans[random.integers(len(plans))]
    if random.random() < 0.25:
        return tiles
    blocks = tiles.blocks
    extents = [
        int(random.integers(1, axis.size + 1)) if random.random() < 0.5 else axis.size for axis in work.axes
    ]
    for at in blocks.lanes[:-1]:
        extents[at] = work.axes[at].size
    for at in blocks.lanes[-1:]:
        extents[at] = max(extents[at], ceil_div(blocks.width, blocks.lane_length // blocks.extents[at]))
    tiles = complete(dataclasses.replace(blocks, extents=tuple(extents)))
    steps = tiles.blocks.steps
    return dataclasses.replace(
        tiles,
        order="".join(random.permutation(list("BMN"))),
        packed=(random.random() < 0.5, random.random() < 0.5 and len(work.operands) == 2),
        splits=ceil_div(steps, int(random.integers(1, steps + 1))) if random.random() < 0.5 else 1,
        prefetched=tuple(tensor for tensor in (*work.operands, OUT) if random.random() < 0.3),
    )


def small_integers(random, shape, dtype):
    """Sums of their products are exact, so a result must equal the reference, rounded once."""
    real, imaginary = random.integers(-3, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype in COMPLEX else real).astype(jnp.dtype(dtype))


def check_kernel(random, vectors, terms, sizes, choose_tiles):
    processor = processor_for(vectors)
    dtypes = tuple(
        None if term is None else name for term, name in zip(terms, random_dtypes(random, processor))
    )
    work = DenseWork(strided_axes([term or "" for term in terms], sizes), dtypes, random.random() < 0.3)
    tiles = choose_tiles(random, work, vectors)

    def array(tensor):
        return small_integers(random, [sizes[label] for label in terms[tensor]], dtypes[tensor])

    operands = [array(tensor) for tensor in work.operands]
    equation = f"{','.join(terms[: len(operands)])}->{terms[OUT]}"
    expected = np.einsum(equation, *(x.astype(np.complex128) for x in operands), optimize=True)
    if work.scaled:
        operands.append(small_integers(random, (), work.scale_dtype.name))
        expected = expected * operands[-1]
    if terms[3] is not None:
        operands += [small_integers(random, (), work.scale_dtype.name), array(3)]
        shape = [sizes[label] if label in terms[3] else 1 for label in terms[OUT]]
        expected = expected + operands[-2] * operands[-1].astype(np.complex128).reshape(shape)
    with np.errstate(over="ignore"):
        expected = np.asarray(expected if dtypes[OUT] in COMPLEX else expected.real).astype(work.dtype(OUT))
    result = jax.ShapeDtypeStruct(expected.shape, expected.dtype)
    program = with_tiles(tiles)
    assert "alloca" not in str(program.module)  # XLA's threads have small stacks
    for found in run_guarded(program, processor, result, operands, random):
        assert (found == expected).all(), f"{terms} {sizes} {dtypes}: {tiles}"


@pytest.mark.parametrize(("vectors", "seed"), list(itertools.product((AVX512, AVX2, BITS128), range(2))))
@pytest.mark.sample(2)
def test_random_layouts_and_plans(vectors, seed):
    random = np.random.default_rng([seed, vectors.nbytes])
    for _ in range(30):
        check_kernel(random, vectors, *random_terms(random), random_tiles)


@pytest.mark.parametrize("vectors", [AVX512, AVX2, BITS128], ids=lambda vectors: vectors.name)
def test_the_blocks_of_a_matmul(vectors):
    def panel_tiles(random, work, vectors):
        starts = [x for x in _smallest_blocks(work, False, vectors) if x.lane_group == "M"]
        panels = [blocks for start in starts for blocks in _panels(start)]
        return complete(panels[random.integers(len(panels))])

    random = np.random.default_rng(vectors.nbytes)
    for _ in range(2):
        sizes = {x: int(random.integers(2, 6) if x in "ace" else random.integers(16, 50)) for x in "abcdef"}
        terms = ["".join(random.permutation(list(term))) for term in ("abef", "cdef", "abcd")]
        check_kernel(random, vectors, (*terms, None), sizes, panel_tiles)


def test_a_matmul_of_awkward_extents_wastes_little_on_overlapping_tiles():
    axes = strided_axes(["kp", "nk", "pn", ""], {"k": 146, "p": 292, "n": 730})
    work = DenseWork(axes, ("float64", "float64", "float64", None))
    tiles = tilings(work, AVX2)[0]
    blocks, sums = tiles.blocks, math.prod([*tiles.tile, *tiles.tile_counts.values()])
    assert math.prod(blocks.counts) * sums * blocks.width * blocks.lengths["K"] < 1.04 * work.products
