"""What every contraction goes through: check the settings, then evaluate under jit."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops._api.einsum import sparse_results
from jaxops._api.einsum.evaluate import Request, check_addend, contraction_dtype, evaluate
from jaxops._api.einsum.expand import given_hots, known_indices, sized
from jaxops._api.einsum.function import folding, traced_combine
from jaxops._api.einsum.parse import Equation, SizedEquation
from jaxops._api.indexing.fill import fill_array
from jaxops._api.operands.coo import COO
from jaxops._api.operands.sparse import as_einsum_operand
from jaxops._core.arrays import as_operand
from jaxops._core.options import check_flag, current_options
from jaxops._core.precision import resolve_precision
from jaxops._core.producers import jit_inline
from jaxops._core.sharding import as_named_sharding
from jaxops._ir.labels import Term
from jaxops._ir.reductions import MUL
from jaxops._ops.replan import open_to_vmap
from jaxops._plan.algebra import PLAIN, Algebra
from jaxops._plan.batches import Mapped
from jaxops._plan.steps import freeze_optimize


@jit_inline(static=1)
def _einsum(request: Request, *given: Any) -> jax.Array:
    with jax.named_scope(str(request.equation)):
        result = evaluate(request, *(arguments := jax.tree.map(jax.numpy.asarray, given)))
    leaves, structure = jax.tree.flatten(arguments)
    if len(jax.tree.leaves(arguments[0])) < 3 and request.memory_limit is None:  # there is only one plan
        return result
    return open_to_vmap(result, _OfLeaves(request, structure), leaves, len(request.mapped.sizes))


@dataclasses.dataclass(frozen=True)
class _OfLeaves:
    request: Request
    structure: Any

    def __call__(self, *leaves: Any) -> jax.Array:
        request = dataclasses.replace(self.request, mapped=Mapped.of(leaves))
        return _einsum(request, *jax.tree.unflatten(self.structure, leaves))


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
        function, algebra = folding(algebra.combine, equation), algebra._replace(combine=MUL)
    body, captured, is_weak = (
        (None, [], False) if function is None else traced_combine(function, arrays, equation)
    )
    alpha, beta = _scalar(alpha, "alpha", equation), _scalar(beta, "beta", equation)
    beta, addend = (None, None) if addend is None else (beta, as_operand(addend, "addend"))
    request = Request(
        equation,
        freeze_optimize(_path_of_tree(optimize)),
        resolve_precision(precision),
        None if dtype is None else jax.dtypes.canonicalize_dtype(dtype),
        as_named_sharding(out_sharding, arrays),
        _conj_flags(conj, len(arrays), equation),
        current_options(deterministic),
        reads_addend=isinstance(beta, jax.Array) or bool(beta != 0),
        trusts_order=tuple(hot.is_vouched_for for hot in given_hots(arrays)),
        memory_limit=_byte_count(memory_limit, equation),
        algebra=algebra,
        function=body,
        function_is_weak=is_weak,
        known=known_indices(arrays),
        mapped=Mapped.of((arrays, alpha, beta, addend, fill_value, captured)),
    )
    if fill_value is not None:
        fill_value = fill_array(str(equation), fill_value, contraction_dtype(request, arrays)[0])
    return _einsum(request, arrays, alpha, beta, addend, fill_value, captured)


def _sampled_addend(equation: Equation, addend: Any, output: Term, pattern: COO) -> jax.Array:
    addend = jax.lax.broadcast_to_rank(jax.numpy.asarray(as_operand(addend, "addend")), pattern.ndim)
    check_addend(equation, addend, pattern.shape)
    axes = tuple(map(str, range(len(output))))  # the output may repeat a label
    own, hots = sparse_results.sampled(equation, SizedEquation((axes,), axes, {}), pattern)
    return call(own, [addend, *hots], None, None)


def _sparse_call(equation: Equation, given: Sequence[Any], like: Any, nse: Any, **settings: Any) -> COO:
    """`settings` are those of `call`."""
    operands = [as_einsum_operand(x, f"{equation.caller}: operand {i}") for i, x in enumerate(given)]
    addend, optimize = (
        settings.get("addend"),
        freeze_optimize(_path_of_tree(settings.get("optimize", "auto"))),
    )
    if nse is None:
        pattern = sparse_results.given_pattern(equation, operands, like)
    elif like is not None:
        raise equation.error("sparse_like and nse each choose the result's entries; pass only one")
    elif addend is not None:
        raise equation.error("with nse the result has no place for all of an addend; add a COO to the result")
    else:
        options = current_options(settings.get("deterministic"))
        pattern = sparse_results.pattern_of_terms(equation, operands, nse, options)
        if sparse_results.only_sums_duplicates(operands, pattern) and not settings.get("function"):
            optimize = optimize if isinstance(optimize, tuple) and optimize else ((0,),)
    shaped = sized(equation, operands)
    sampled, hots = sparse_results.sampled(equation, shaped, pattern)
    settings["optimize"] = sparse_results.sampled_path(optimize, len(operands), len(hots))
    settings["conj"] = (
        *_conj_flags(settings.get("conj", False), len(operands), equation),
        *[False] * len(hots),
    )
    if addend is not None:
        settings["addend"] = _sampled_addend(equation, addend, shaped.output, pattern)
    result = dataclasses.replace(pattern, values=call(sampled, [*operands, *hots], **settings))
    is_filled = settings.get("algebra", PLAIN) != PLAIN or settings.get("fill_value") is not None
    is_scaled = any(type(settings.get(name, 1)) is not int for name in ("alpha", "beta"))  # perhaps by a NaN
    return result._with_values(result._live_values()) if is_filled or is_scaled else result


def call_for(like: Any, nse: Any) -> Callable[..., Any]:
    """`call`, or what takes its place for a sparse result."""
    return call if like is None and nse is None else functools.partial(_sparse_call, like=like, nse=nse)
