"""Wrap negative indices in jax.lax, for a kernel that does not do so as it reads them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxops._core.operation import Problem
from jaxops._ir.nest import Index, Nest
from jaxops._ops.index.keys import wrapped


def wrapped_first(
    problem: Problem[Nest], operands: Sequence[Any], but: Collection[Index] = ()
) -> tuple[Problem[Nest], list[Any]]:
    """An equal problem in which no index wraps `but` some, and its operands."""
    nest, arrays = problem.spec, list(operands)
    first, indices = bool(nest.old) + len(nest.factors), list(nest.indices)
    for at, index in enumerate(nest.indices):
        if index.wraps and index not in but:
            arrays[first + at], indices[at] = (
                wrapped(arrays[first + at], index.classes),
                index._replace(wraps=False),
            )
    return dataclasses.replace(problem, spec=dataclasses.replace(nest, indices=tuple(indices))), arrays
