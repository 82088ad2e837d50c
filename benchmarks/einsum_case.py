"""Make a case, with its baselines, of an einsum equation and the sizes of its labels."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import opt_einsum

import jaxops
from benchmarks.case import Case, Implementation, Input
from jaxops._api.einsum.parse import ELLIPSIS, apply_shapes, parse_text
from jaxops._ir.labels import Term

# With at most this many products for each element, a fused multiply and sum can beat a matmul.
FEW_PRODUCTS = 8


def _terms(equation: str, sizes: Mapping[str, int]) -> list[Term]:
    """The labels of each operand, then those of the result."""
    parsed = parse_text(equation)
    for label in (label for term in parsed.inputs for label in term if label not in sizes):
        advice = "give each axis a label in place of ..." if label == ELLIPSIS else f"{label} has no size"
        raise parsed.error(advice)
    output = apply_shapes(parsed, [tuple(sizes[label] for label in term) for term in parsed.inputs]).output
    if len(set(output)) < len(output):
        raise parsed.error("plain JAX cannot repeat a label in the output, so there is nothing to compare")
    return [*parsed.inputs, output]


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


# PyTorch and CuPy may return a transposed view. The others deliver row-major results, so these must too.
def _torch_einsum(equation: str, *operands: Any) -> Any:
    import torch

    return torch.einsum(equation, *operands).contiguous()


def _cupy_einsum(equation: str, *operands: Any) -> Any:
    import cupy

    return cupy.asarray(cupy.einsum(equation, *operands, optimize=True), order="C")


def einsum_case(
    suite: str, name: str, equation: str, sizes: Mapping[str, int], dtype: str = "float32", scale: float = 1
) -> Case:
    terms = _terms(equation, sizes)
    sizes = _shrunk(terms, sizes, scale)
    shapes = [tuple(sizes[label] for label in term) for term in terms[:-1]]
    # PyTorch and CuPy know only ASCII letters.
    letters = {label: opt_einsum.get_symbol(number) for number, label in enumerate(sizes)}
    *inputs, output = ("".join(letters[label] for label in term) for term in terms)
    plain = f"{','.join(inputs)}->{output}"

    spellings = {"jax": Implementation(functools.partial(jnp.einsum, plain))}
    if math.prod(sizes.values()) <= FEW_PRODUCTS * max(_elements(terms, sizes)):
        by_hand = Implementation(functools.partial(_multiply_sum, terms))
        spellings = {"jnp.einsum": spellings["jax"], "multiply_sum": by_hand}
    return Case(
        suite,
        name,
        inputs=tuple(Input(shape, dtype) for shape in shapes),
        jaxops=Implementation(functools.partial(jaxops.einsum, plain)),
        baselines={
            **spellings,
            "torch": Implementation(functools.partial(_torch_einsum, plain), "torch"),
            "cupy": Implementation(functools.partial(_cupy_einsum, plain), "cupy"),
        },
        flops=float(opt_einsum.contract_path(plain, *shapes, shapes=True)[1].opt_cost),
        description=f"{equation} {' '.join(f'{label}={size}' for label, size in sizes.items())} {dtype}",
    )
