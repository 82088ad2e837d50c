"""`einsum` and `matmul`: check the arguments, then evaluate under jit."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._api.einsum.evaluate import Request, contraction_dtype, evaluate
from jaxops._api.einsum.expand import known_indices
from jaxops._api.einsum.function import folding, traced_combine
from jaxops._api.einsum.parse import Equation, parse_interleaved, parse_text
from jaxops._api.indexing.fill import fill_array
from jaxops._api.operands.operand import Multiplies
from jaxops._api.operands.sparse import as_einsum_operand
from jaxops._core.arrays import as_operand
from jaxops._core.eager import shortcut
from jaxops._core.options import check_flag, current_options
from jaxops._core.precision import resolve_precision
from jaxops._core.producers import jit_inline
from jaxops._core.sharding import as_named_sharding
from jaxops._ir.reductions import MUL
from jaxops._plan.algebra import PLAIN, Algebra, algebra_of
from jaxops._plan.steps import freeze_optimize

_parse_text = functools.lru_cache(4096)(parse_text)


@jit_inline(static=1)
def _einsum(request: Request, operands: Sequence[Any], *scalars: Any) -> jax.Array:
    with jax.named_scope(str(request.equation)):
        return evaluate(request, *jax.tree.map(jax.numpy.asarray, (operands, *scalars)))


def _scalar(value: Any, name: str, equation: Equation) -> Any:
    if np.shape(value := as_operand(value, name)):
        raise equation.error(f"{name} must be a scalar, but its shape is {value.shape}")
    return None if type(value) is int and value == 1 else value


def _conj_flags(conj: Any, count: int, equation: Equation) -> tuple[bool, ...]:
    if not isinstance(conj, list | tuple | np.ndarray):
        return (check_flag("conj", conj),) * count
    if len(conj) != count:
        raise equation.error(f"conj has {len(conj)} flags for {count} operands")
    return tuple(check_flag("conj", flag) for flag in conj)


def _byte_count(limit: Any, equation: Equation) -> Any:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise TypeError(f"{equation}: memory_limit must be a number of bytes, such as 2**30, not {limit!r}")
    if not float(limit) > 0:
        raise equation.error(f"memory_limit must be more than 0 bytes, not {limit}")
    return float(limit)


def _path_of_tree(optimize: Any) -> Any:
    """A contraction tree of cotengra stands for its path. Its optimizers are callable, and stay so."""
    return optimize.get_path() if hasattr(optimize, "get_path") and not callable(optimize) else optimize


def call(
    equation: Equation,
    operands: Sequence[Any],
    precision: Any,
    dtype: DTypeLike | None,
    optimize: Any = "auto",
    out_sharding: Any = None,
    conj: Any = False,
    alpha: Any = 1,
    addend: Any = None,
    beta: Any = 1,
    deterministic: bool | None = None,
    memory_limit: Any = None,
    algebra: Algebra = PLAIN,
    fill_value: Any = None,
    function: Callable[..., Any] | None = None,
) -> jax.Array:
    arrays = [as_einsum_operand(x, f"{equation.caller}: operand {i}") for i, x in enumerate(operands)]
    if algebra.combine.compares and not algebra.splits:
        function, algebra = folding(algebra.combine), algebra._replace(combine=MUL)
    body, captured, is_weak = traced_combine(function, arrays, equation) if function else (None, [], False)
    alpha, beta = _scalar(alpha, "alpha", equation), _scalar(beta, "beta", equation)
    request = Request(
        equation,
        freeze_optimize(_path_of_tree(optimize)),
        resolve_precision(precision),
        None if dtype is None else jax.dtypes.canonicalize_dtype(dtype),
        as_named_sharding(out_sharding, arrays),
        _conj_flags(conj, len(arrays), equation),
        current_options(deterministic),
        reads_addend=isinstance(beta, jax.Array) or bool(beta != 0),
        trusts_order=tuple(hot.is_vouched_for for array in arrays for hot in array.one_hots),
        memory_limit=_byte_count(memory_limit, equation),
        algebra=algebra,
        function=body,
        function_is_weak=is_weak,
        known=known_indices(arrays),
    )
    if fill_value is not None:
        fill_value = fill_array(str(equation), fill_value, contraction_dtype(request, arrays)[0])
    if addend is None:
        return _einsum(request, arrays, alpha, None, None, fill_value, captured)
    return _einsum(request, arrays, alpha, beta, as_operand(addend, "addend"), fill_value, captured)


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
) -> jax.Array:
    """`alpha * contraction + beta * addend`: a drop-in for `jnp.einsum` that makes no transposed copies.

    Args:
        subscripts: an equation such as "ij,jk->ik", or the first operand of the interleaved form
            `a, [0, 1], b, [1, 2], [0, 2]`. A label repeated in the output is zero off its diagonal.
        operands: arrays, scalars, `one_hot`s, or sparse arrays: a `coo`, a BCOO, a BCSR or any of SciPy's.
            Axes of size 1 broadcast.
        optimize: the order of three or more operands: an opt_einsum name, a bool, a path, an optimizer, or a
            cotengra tree. With a `one_hot` or a sparse array, only a path or a tree overrides the planner.
        precision: as in JAX. 16-bit floats accumulate in float32.
        preferred_element_type: the contraction's dtype; by default the operands' promoted one.
        out_sharding: the result's sharding on an explicit mesh.
        conj: whether to conjugate all the operands, or a flag for each.
        alpha: a scalar, which may be complex, traced and differentiated.
        addend: broadcasts to the result. With a literal `beta=0` it is not read.
        beta: a scalar like `alpha`.
        deterministic: the same bits on every run; None follows `options`. Dense operands need none.
        memory_limit: the most bytes of any intermediate, in gradients too. Steps are fused, or labels sliced
            and looped over, to keep to it. By default a dense equation has no limit, and a sparse one the
            largest of 256 MiB, an operand and the result.
        combine: "mul", "add", "min", "max" or a function, which joins the operands' elements into a term.
            There is a term for each value of all labels at which every one-hot is 1 and every sparse array
            has an entry. A function takes a scalar for each operand that is not a one-hot, and may use any
            elementwise JAX. The result has the dtype that it returns.
        reduction: "add", "mean", "max", "min" or "logsumexp", which joins the terms of an element.
        fill_value: an element that has no term. By default 0 for "add" and "mean", the dtype's highest value
            for "min", and otherwise its lowest.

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
    dtype = preferred_element_type
    return call(
        equation,
        arrays,
        precision,
        dtype,
        optimize,
        out_sharding,
        conj,
        alpha,
        addend,
        beta,
        deterministic,
        memory_limit,
        algebra_of(combine, reduction, equation.error),
        fill_value,
        combine if callable(combine) else None,
    )


def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`numpy.matmul`, with flags that swap an operand's last two axes without copying it.

    Batch axes broadcast, and a 1-D operand is a vector, which its flag leaves as it is.
    Either operand may be sparse, as in `einsum`. Dense ones give the same bits on every run.

    >>> jaxops.matmul(jnp.ones((5, 3, 2)), jnp.ones((3, 4)), transpose_a=True).shape
    (5, 2, 4)
    """
    if jitted := shortcut(
        matmul,
        (a, b),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        precision=precision,
        preferred_element_type=preferred_element_type,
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
    return call(equation, (a, b), precision, preferred_element_type)


Multiplies._einsum, Multiplies._matmul = einsum, matmul
