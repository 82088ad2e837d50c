"""Compare a result with the oracle's, computed in full float32."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Case

# Of |result - expected| / |expected|. float32 is multiplied as TF32, and a chain rounds at each step.
TOLERANCES = {"float32": 5e-3, "float16": 5e-3, "bfloat16": 2e-2}


class WrongResult(AssertionError):
    pass


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def expected_result(case: Case, arguments: Sequence[jax.Array]) -> Any:
    def widened_oracle(*arrays: jax.Array) -> Any:
        return case.oracle.run(*case.oracle.prepare(*map(_widened, arrays)))

    with jax.default_matmul_precision("highest"):
        return jax.jit(widened_oracle)(*arguments)


@jax.jit
def _relative_error(result: jax.Array, expected: jax.Array) -> jax.Array:
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return jnp.any(result != expected).astype(jnp.float32)
    # Equal infinities, such as an empty segment's maximum, are right. NaN never is.
    error = jnp.sum(jnp.where(result == expected, 0, _widened(result) - expected) ** 2)
    size = jnp.sum(jnp.where(jnp.isfinite(expected), expected, 0) ** 2)
    return jnp.where(error == 0, 0, jnp.sqrt(error / size))


def checked_error(case: Case, result: Any, expected: Any) -> float:
    """The largest relative error among the arrays of `result`. Raises WrongResult if it is too large."""
    errors = []
    for got, wanted, declared in zip(*map(jax.tree.leaves, (result, expected, case.result)), strict=True):
        if (got.shape, got.dtype) != (declared.shape, declared.dtype):
            raise WrongResult(f"got {got.dtype}{got.shape}, not {declared.dtype}{declared.shape}")
        error, tolerance = float(_relative_error(got, wanted)), TOLERANCES.get(got.dtype.name, 0)
        if not error <= tolerance:
            raise WrongResult(f"the relative error is {error:.2g}, over {tolerance:g}")
        errors.append(error)
    return max(errors)
