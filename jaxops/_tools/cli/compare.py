"""One equation beside jnp.einsum: its plan, its error and its time."""

import functools
import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum

import jaxops
from jaxops._api.einsum.parse import ELLIPSIS, Equation, apply_shapes, parse_text
from jaxops._ir.labels import Term, distinct
from jaxops._tools.measure import relative_error, time_in_turn

MOST_ELEMENTS = 2**31  # in all: the float64 reference alone then takes 16 GiB


def _read_sizes(equation: Equation, words: Sequence[str]) -> dict[str, int]:
    labels = distinct(*equation.inputs)
    if ELLIPSIS in labels:
        raise ValueError('the command line cannot size "..."; give those axes labels')
    sizes: dict[str, int] = {}
    for word in re.sub(r"\s*=\s*", "=", " ".join(words)).replace(",", " ").split():
        if not (match := re.fullmatch(r"(.)=(\d+(?:_\d+)*)", word)):
            raise ValueError(f"a size is a label and a whole number, such as i=64, not {word!r}")
        if match[1] not in labels:
            raise ValueError(f"{match[1]} is not a label of {equation}")
        if sizes.setdefault(match[1], int(match[2])) != int(match[2]):
            raise ValueError(f"{match[1]} is given two sizes, {sizes[match[1]]} and {match[2]}")
    if missing := [label for label in labels if label not in sizes]:
        raise ValueError(f"{equation} needs a size for {', '.join(missing)}, such as {missing[0]}=64")
    return sizes


def _spelled(inputs: Sequence[Term], output: Term) -> str:
    return f"{','.join(map(''.join, inputs))}->{''.join(output)}"


def compare(text: str, words: Sequence[str], dtype: str, backend: str, device: str | None) -> None:
    equation = parse_text(text)
    sizes = _read_sizes(equation, words)
    shapes = [tuple(sizes[label] for label in term) for term in equation.inputs]
    output = apply_shapes(equation, shapes).output
    if distinct(output) != output:
        raise ValueError(
            "jnp.einsum cannot repeat a label in the output, so there is nothing to compare with"
        )
    if (count := sum(map(math.prod, [*shapes, [sizes[label] for label in output]]))) > MOST_ELEMENTS:
        raise ValueError(
            f"the arrays hold {count:,} elements; the command line takes up to {MOST_ELEMENTS:,}"
        )
    plain = _spelled(equation.inputs, output)
    random = np.random.default_rng(0)
    with jax.enable_x64(dtype == "float64"), jaxops.options(backend=backend):
        operands = [jnp.asarray(random.standard_normal(shape, np.float32), dtype) for shape in shapes]
        ours, theirs = (jax.jit(functools.partial(einsum, plain)) for einsum in (jaxops.einsum, jnp.einsum))
        for target in (None, device) if device else (None,):
            print(jaxops.explain(ours, *operands, device=target), end="\n\n")
        exact = opt_einsum.contract(plain, *(np.asarray(operand).astype(np.float64) for operand in operands))
        calls = {f: functools.partial(f, *operands) for f in (ours, theirs)}
        ms = [timing.median_ms for timing in time_in_turn(calls, rounds=5).values()]
        print(f"{'':14}{'time':>12}   relative error against NumPy in float64")
        for name, function, time in zip(("jaxops.einsum", "jnp.einsum"), (ours, theirs), ms):
            print(f"{name:14}{time:9.3f} ms   {relative_error(function(*operands), exact):.1e}")
    print(f"jaxops runs at {ms[1] / ms[0]:.2f} times the speed of jnp.einsum")
