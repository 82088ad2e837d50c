"""`einsum` and `matmul`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxops._api.einsum.call import call, call_for
from jaxops._api.einsum.parse import parse_interleaved, parse_text
from jaxops._api.operands.operand import Multiplies
from jaxops._api.operands.sparse import as_einsum_operand
from jaxops._core.eager import shortcut
from jaxops._core.options import check_flag
from jaxops._plan.algebra import algebra_of

_parse_text = functools.lru_cache(4096)(parse_text)


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: Any = "auto",
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    conj: bool | Sequence[bool] = False,
    alpha: ArrayLike = 1,
    addend: ArrayLike | None = None,
    beta: ArrayLike = 1,
    deterministic: bool | None = None,
    memory_limit: float | None = None,
    combine: str | Callable[..., ArrayLike] = "mul",
    reduction: str = "add",
    fill_value: ArrayLike | None = None,
    sparse_like: Any = None,
    nse: int | str | None = None,
) -> Any:
    """`alpha * contraction + beta * addend`: a drop-in for `jnp.einsum` that makes no transposed copies.

    Args:
        subscripts: an equation such as "ij,jk->ik", or the first operand of the interleaved form
            `a, [0, 1], b, [1, 2], [0, 2]`. A label repeated in the output is zero off its diagonal.
        operands: arrays, scalars, `one_hot`s, or sparse arrays: a `coo`, a BCOO, a BCSR or any of SciPy's.
            Axes of size 1 broadcast.
        optimize: the order of three or more operands: an opt_einsum name, a bool, a path, an optimizer, or a
            cotengra tree. "auto" is jaxops's planner.
            With a `one_hot` or a sparse array, only a path or a tree overrides it.
        precision: as in JAX. 16-bit floats accumulate in float32.
        preferred_element_type: the contraction's dtype; by default the operands' promoted one.
        out_sharding: the result's sharding on an explicit mesh.
        conj: whether to conjugate all the operands, or a flag for each.
        alpha: a scalar, which may be complex, traced and differentiated.
        addend: broadcasts to the result. With a literal `beta=0` it is not read.
        beta: a scalar like `alpha`.
        deterministic: the same bits on every run; None follows `options`. Dense operands need none.
        memory_limit: the most bytes of any intermediate, in gradients too. Steps are fused, or labels sliced
            and looped over, to keep to it. By default it is the largest of 256 MiB, an operand and the
            result; a dense equation keeps to that only where it is cheap to.
        combine: "mul", "add", "min", "max" or a function, which joins the operands' elements into a term.
            There is a term for each value of all labels at which every one-hot is 1 and every sparse array
            has an entry. A function takes a scalar for each operand that is not a one-hot, and may use any
            elementwise JAX. The result has the dtype that it returns.
        reduction: "add", "mean", "max", "min" or "logsumexp", which joins the terms of an element.
        fill_value: an element that has no term. By default 0 for "add" and "mean", the dtype's highest value
            for "min", and otherwise its lowest.
        sparse_like: a sparse array of the result's shape. The result is then a `COO` with its coordinates,
            and only those elements are computed.
        nse: the result is then a `COO` of so many entries: the places that have a term, sorted and distinct,
            and then padding. More places than that is an error. Outside jit, "exact" counts them.

    >>> print(jaxops.einsum("ij,j->i", jnp.eye(2), jnp.array([1.0, 2.0]), alpha=3, addend=1))
    [4. 7.]
    >>> print(jaxops.einsum("ij,j->i", jnp.eye(2), jnp.array([1.0, 2.0]), combine="add", reduction="max"))
    [2. 3.]
    >>> print(jaxops.einsum("i,j->i", jnp.arange(2.0), jnp.arange(3.0), combine=lambda x, y: abs(x - y)))
    [3. 2.]
    """
    if isinstance(subscripts, str):
        equation, arrays = _parse_text(subscripts), list(operands)
    else:
        equation, arrays = parse_interleaved((subscripts, *operands))
    return call_for(sparse_like, nse)(
        equation,
        arrays,
        precision=precision,
        dtype=preferred_element_type,
        optimize=optimize,
        out_sharding=out_sharding,
        conj=conj,
        alpha=alpha,
        addend=addend,
        beta=beta,
        deterministic=deterministic,
        memory_limit=memory_limit,
        algebra=algebra_of(combine, reduction, equation.error),
        fill_value=fill_value,
        function=combine if callable(combine) else None,
    )


def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    sparse_like: Any = None,
    nse: int | str | None = None,
) -> Any:
    """`numpy.matmul`, with flags that swap an operand's last two axes without copying it.

    Batch axes broadcast, and a 1-D operand is a vector, which its flag leaves as it is.
    Either operand may be sparse, and so may the result, as in `einsum`. Dense ones give the same bits on
    every run.

    >>> jaxops.matmul(jnp.ones((5, 3, 2)), jnp.ones((3, 4)), transpose_a=True).shape
    (5, 2, 4)
    """
    if (caller := call_for(sparse_like, nse)) is call and (
        jitted := shortcut(
            matmul,
            (a, b),
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            precision=precision,
            preferred_element_type=preferred_element_type,
        )
    ):
        return jitted(a, b)
    a, b = as_einsum_operand(a, "matmul: a"), as_einsum_operand(b, "matmul: b")
    terms, free, inner = [], "", []
    for name, operand, flag, labels in (("a", a, transpose_a, "mk"), ("b", b, transpose_b, "kn")):
        if not (shape := operand.shape):
            raise ValueError(f"matmul: {name} is a scalar; it needs at least one axis")
        order = -1 if check_flag(f"transpose_{name}", flag) else 1
        term = "k" if len(shape) == 1 else labels[::order]
        terms.append(term if len(shape) == 1 else f"...{term}")
        free += term.replace("k", "")
        inner.append(shape[term.index("k") - len(term)])
    shapes = f"{a.shape} and {b.shape}"
    batches = zip(a.shape[-3::-1], b.shape[-3::-1])
    if any(left != right and 1 not in (left, right) for left, right in batches):
        raise ValueError(f"matmul: the batch axes of a and b do not broadcast, in shapes {shapes}")
    if inner[0] != inner[1]:  # einsum would broadcast a 1
        raise ValueError(
            f"matmul: the summed axis is {inner[0]} in a but {inner[1]} in b, of shapes {shapes}"
        )
    equation = dataclasses.replace(_parse_text(f"{','.join(terms)}->...{free}"), caller="matmul")
    return caller(equation, (a, b), precision=precision, dtype=preferred_element_type)


Multiplies._einsum, Multiplies._matmul = einsum, matmul
