"""Trace a function of any pytrees, whose leaves are static unless they are arrays."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class TracedCall(NamedTuple):
    closed: Any
    arrays: list[Any]
    result_of: Callable[..., Any]  # makes the function's result from those of the jaxpr


def _is_argument(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUmM")


def arrays_apart(tree: Any, is_array: Callable[[Any], bool]) -> tuple[list[Any], Callable[..., Any]]:
    """Its arrays, and a function that makes the tree again from others."""
    leaves, structure = jax.tree.flatten(tree)
    statics = {at: leaf for at, leaf in enumerate(leaves) if not is_array(leaf)}
    count = len(leaves)

    def rebuilt(*arrays: Any) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(
            structure, [statics[x] if x in statics else next(given) for x in range(count)]
        )

    return list(filter(is_array, leaves)), rebuilt


def traced_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedCall:
    arrays, arguments_of = arrays_apart((args, kwargs), _is_argument)
    result_makers = []

    @functools.wraps(fn, updated=())
    def on_arrays(*arrays: Any) -> list[Any]:
        args, kwargs = copies = arguments_of(*arrays)
        before = jax.tree.leaves(copies)
        results, rebuilt = arrays_apart(fn(*args, **kwargs), lambda leaf: isinstance(leaf, jax.Array))
        # It was given copies, so its caller would never see the change.
        if len(after := jax.tree.leaves(copies)) != len(before) or any(map(operator.is_not, before, after)):
            raise TypeError("it changes an argument in place")
        result_makers.append(rebuilt)
        return results

    return TracedCall(jax.make_jaxpr(on_arrays)(*arrays), arrays, result_makers[0])
