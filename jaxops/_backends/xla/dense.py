"""A contraction in jax.lax."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.arrays import align, are_fixed, cast
from jaxops._core.operation import Problem
from jaxops._ir.contraction import Contraction, Unary
from jaxops._ir.labels import Term, volume
from jaxops._ir.types import accumulator_dtype
from jaxops._ops.dense.epilogue import apply_epilogue
from jaxops._ops.dense.unary import in_lax

TINY = 4  # for each side of a product whose sum is written out


def is_written_out(problem: Problem[Contraction]) -> bool:
    """A batch of tiny products is then elementwise work for a CPU, which XLA fuses with its neighbours."""
    spec, sizes = problem.spec, problem.sizes
    lhs, rhs, output = map(set, (spec.lhs, spec.rhs, spec.output))
    sides = [volume(labels, sizes) for labels in (lhs - rhs, rhs - lhs, lhs - output)]
    is_tiny = all(isinstance(side, int) and 0 < side <= TINY for side in sides)
    return is_tiny and bool(lhs & rhs & output) and not problem.partitioned


def _in_whole_bytes(dtype: np.dtype) -> np.dtype:
    """XLA has no dot that converts to or from a dtype of under 8 bits."""
    if jax.dtypes.itemsize_bits(dtype) >= 8:
        return dtype
    return jnp.dtype("float32" if jnp.issubdtype(dtype, jnp.floating) else "int8")


def _product_dtype(dtype: np.dtype, factors: set[np.dtype]) -> np.dtype:
    """dot_general converts unlike factors to its result's dtype, so that must hold them."""
    if len(factors) == 1 or not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    for factor in factors:
        if jnp.issubdtype(factor, jnp.inexact):
            needed, held = jnp.finfo(factor), jnp.finfo(dtype)
            if needed.nmant > held.nmant or needed.maxexp > held.maxexp:
                dtype = jnp.promote_types(accumulator_dtype(dtype), accumulator_dtype(factor))
    return dtype


def _foldable_operand(problem: Problem[Contraction]) -> Term | None:
    """The larger operand's labels, if a GPU's matmul can read it where it lies."""
    spec, sizes = problem.spec, problem.sizes
    if problem.platform != "cuda" or not are_fixed(sizes.values()):
        return None
    larger = spec.rhs if problem.operands[1].size > problem.operands[0].size else spec.lhs
    runs = [kept for kept, _ in itertools.groupby(x in spec.output for x in larger if sizes[x] > 1)]
    has_batch = any(sizes[x] > 1 for x in {*spec.lhs} & {*spec.rhs} & {*spec.output})
    return larger if runs.count(False) == 1 and not has_batch else None


def contract(problem: Problem[Contraction], *operands: jax.Array) -> jax.Array:
    spec = problem.spec
    lhs, rhs, *epilogue = spec.unpack(operands)
    lhs, rhs = (cast(x, _in_whole_bytes(x.dtype)) for x in (lhs, rhs))
    batch = [label for label in spec.output if label in spec.lhs and label in spec.rhs]
    summed = sorted(set(spec.lhs) - set(spec.output))
    are_floats = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in problem.dtypes)
    if (
        problem.platform == "cpu"
        and are_floats
        and isinstance(spec.precision, tuple)
        and (not summed or is_written_out(problem))
    ):
        # As a dot, it would be formed in another order and then transposed, or a few terms at a time.
        wide, labels = (
            jnp.result_type(*map(accumulator_dtype, (lhs.dtype, rhs.dtype, spec.dtype))),
            (*summed, *spec.output),
        )
        left, right = (cast(align(x, term, labels), wide) for x, term in ((lhs, spec.lhs), (rhs, spec.rhs)))
        positions = itertools.product(*(range(problem.sizes[label]) for label in summed))
        total = functools.reduce(lax.add, (lax.mul(left[at], right[at]) for at in positions))
        return apply_epilogue(spec, total, *epilogue)
    if foldable := _foldable_operand(problem):
        summed.sort(key=foldable.index)
    elif problem.platform == "cpu" and sorted(summed, key=spec.lhs.index) == sorted(
        summed, key=spec.rhs.index
    ):
        summed.sort(key=spec.lhs.index)  # in any other order, both operands would be transposed

    def product_term(*terms: Any) -> tuple[str, ...]:
        return (*batch, *(label for term in terms for label in term if label not in (*batch, *summed)))

    terms = (spec.lhs, spec.rhs)
    swaps = product_term(*terms) != spec.output  # the other order may need no transpose
    if swaps and foldable and product_term(*terms[::-1]) != spec.output:
        swaps = foldable == spec.rhs  # XLA folds a transpose into the left operand only
    if swaps:
        lhs, rhs, terms = rhs, lhs, terms[::-1]
    summed_axes, batch_axes = (
        tuple([term.index(x) for x in group] for term in terms) for group in (summed, batch)
    )
    dtype = accumulator_dtype(spec.dtype) if spec.has_epilogue else spec.dtype
    dtype = _product_dtype(_in_whole_bytes(dtype), {lhs.dtype, rhs.dtype})
    total = lax.dot_general(lhs, rhs, (summed_axes, batch_axes), spec.precision, dtype)  # type: ignore[arg-type]
    return apply_epilogue(spec, align(total, product_term(*terms), spec.output), *epilogue)


def unary(problem: Problem[Unary], array: jax.Array) -> jax.Array:
    return in_lax(problem.spec, array)
