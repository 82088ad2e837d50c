"""Make a case, with its baselines, of an einsum equation and the sizes of its labels."""

import collections
import functools
import importlib
import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum

import jaxops
from benchmarks.case import Case, Implementation, Input

# With at most this many products for each element, a fused multiply and sum can beat a matmul.
FEW_PRODUCTS = 8

Term = str  # the labels of one array
Path = Sequence[tuple[int, ...]]


def _terms(equation: str, sizes: Mapping[str, int]) -> list[Term]:
    """The labels of each operand, then those of the result."""
    operands, arrow, output = "".join(equation.split()).partition("->")
    labels = operands.replace(",", "")
    if "..." in equation:
        raise ValueError(f"{equation}: give each axis a label in place of ...")
    for label in (label for label in labels if label not in sizes):
        raise ValueError(f"{equation}: {label} has no size")
    for label in (label for label in output if label not in labels):
        raise ValueError(f"{equation}: {label} is in the output but in no operand")
    if len(set(output)) < len(output):
        raise ValueError(f"{equation}: plain JAX, which is the oracle, cannot repeat a label in the output")
    implicit = "".join(sorted(label for label in labels if labels.count(label) == 1))
    return [*operands.split(","), output if arrow else implicit]


def _elements(terms: Sequence[Term], sizes: Mapping[str, int]) -> list[int]:
    return [math.prod(sizes[label] for label in term) for term in terms]


def _shrunk(terms: Sequence[Term], sizes: Mapping[str, int], scale: float) -> dict[str, int]:
    """Halve the longest label until the arrays are small enough. Short labels give a case its character."""
    shrunk = {label: sizes[label] for term in terms for label in term}
    wanted = scale * sum(_elements(terms, sizes))
    while sum(_elements(terms, shrunk)) > wanted and max(shrunk.values(), default=1) > 1:
        shrunk[max(shrunk, key=shrunk.__getitem__)] //= 2
    return shrunk


def _multiply_sum(terms: Sequence[Term], *operands: jax.Array) -> jax.Array:
    *inputs, output = terms
    labels = list(dict.fromkeys(label for term in (output, *inputs) for label in term))
    factors = []
    for term, operand in zip(inputs, operands):
        axes = [labels.index(label) for label in term]
        ordered = jnp.einsum(operand.astype(jnp.float32), axes, sorted(set(axes)))
        factors.append(jnp.expand_dims(ordered, [axis for axis in range(len(labels)) if axis not in axes]))
    product = functools.reduce(jnp.multiply, factors)
    return product.sum(range(len(output), len(labels))).astype(operands[0].dtype)


def _in_letters(equation: str) -> str:
    """The other libraries know only ASCII letters, of which a whole network would need too many."""
    labels = dict.fromkeys(label for label in equation if label not in ",->")
    return equation.translate(dict(zip(map(ord, labels), string.ascii_letters)))


def _in_library(name: str, steps: Sequence[tuple[Sequence[int], str]], *operands: Any) -> Any:
    library, waiting = importlib.import_module(name), list(operands)
    # Without `optimize`, NumPy and CuPy would not call a BLAS.
    keywords = {"optimize": True} if name in ("numpy", "cupy") else {}
    for positions, equation in steps:
        waiting.append(library.einsum(equation, *[waiting.pop(at) for at in positions], **keywords))
    # The result may be a transposed view. JAX delivers a row-major array, so these must too.
    if name == "torch":
        return waiting[0].contiguous()
    return (library if name == "cupy" else np).asarray(waiting[0], order="C")


def _inputs(terms: Sequence[Term], sizes: Mapping[str, int], dtype: str, is_long: bool) -> tuple[Input, ...]:
    """A long product would leave the dtype's range, so its factors are scaled for a result of about 1."""
    *operands, output = terms
    uses = collections.Counter("".join(operands))

    def deviation(term: Term) -> float:
        return math.prod(sizes[label] ** (-0.5 / uses[label]) for label in term if label not in output)

    return tuple(
        Input(tuple(sizes[label] for label in term), dtype, deviation=deviation(term) if is_long else 1)
        for term in operands
    )


def einsum_case(
    suite: str,
    name: str,
    equation: str,
    sizes: Mapping[str, int],
    dtype: str = "float32",
    scale: float = 1,
    path: Path | str | None = None,
) -> Case:
    """All libraries follow `path`, which may name a search of opt_einsum's. Without it jaxops plans."""
    terms = _terms(equation, sizes)
    sizes = _shrunk(terms, sizes, scale)
    inputs = _inputs(terms, sizes, dtype, is_long=path is not None)
    symbols = {ord(label): opt_einsum.get_symbol(number) for number, label in enumerate(sizes)}
    plain = f"{','.join(terms[:-1])}->{terms[-1]}".translate(symbols)
    shapes = [argument.shape for argument in inputs]
    pairs, plan = opt_einsum.contract_path(plain, *shapes, shapes=True, optimize=path or "auto")
    given = {"optimize": pairs} if path else {}

    baselines = {"jax": Implementation(functools.partial(jnp.einsum, plain, **given))}
    if not path and math.prod(sizes.values()) <= FEW_PRODUCTS * max(_elements(terms, sizes)):
        by_hand = Implementation(functools.partial(_multiply_sum, terms))
        baselines = {"jnp.einsum": baselines["jax"], "multiply_sum": by_hand}
    steps = [(step[0], _in_letters(step[2])) for step in plan.contraction_list]
    # A BLAS has no 16-bit arithmetic.
    for library in ("torch", "cupy", *(("pytblis", "numpy") if jnp.dtype(dtype).itemsize > 2 else ())):
        run = functools.partial(_in_library, library, steps)
        baselines[library.replace("pytblis", "tblis")] = Implementation(run, library)
    return Case(
        suite,
        name,
        inputs,
        Implementation(functools.partial(jaxops.einsum, plain, **given)),
        baselines,
        flops=float(plan.opt_cost),
        description=f"{equation} {' '.join(f'{label}={size}' for label, size in sizes.items())} {dtype}",
    )
