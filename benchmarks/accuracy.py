"""Compare a result with the oracle's, computed in full float32 or wider."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Case, compiled_untuned

# Of |result - expected| / |expected|. A GPU multiplies float32 as TF32, and a chain rounds at each step.
TOLERANCES = {"float64": 1e-10, "complex64": 1e-3, "float32": 5e-3, "float16": 5e-3, "bfloat16": 2e-2}
CPU_TOLERANCES = TOLERANCES | {"float32": 1e-3}


class WrongResult(AssertionError):
    pass


def _is_narrow(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if _is_narrow(array) else array


def _relative_error(result: jax.Array, expected: jax.Array) -> jax.Array:
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return jnp.any(result != expected).astype(jnp.float32)
    # Equal infinities, such as an empty segment's maximum, are right. NaN never is.
    error = jnp.sum(abs(jnp.where(result == expected, 0, _widened(result) - expected)) ** 2)
    size = jnp.sum(abs(jnp.where(jnp.isfinite(expected), expected, 0)) ** 2)
    return jnp.where(error == 0, 0, jnp.sqrt(error / size))


class Checker:
    """Making one compiles all that a case's check needs, and runs nothing on the device."""

    def __init__(self, case: Case, on_cpu: bool = False) -> None:
        def widened_oracle(*arrays: jax.Array) -> Any:
            return case.oracle.run(*case.oracle.prepare(*map(_widened, arrays)))

        self._declared = jax.tree.leaves(case.result)
        self._makers = [argument.maker(seed) for seed, argument in enumerate(case.inputs)]
        self._tolerances = CPU_TOLERANCES if on_cpu else TOLERANCES
        # None where the first baseline is that very computation, so that its result can serve.
        self.expected: Callable[..., Any] | None = None
        if not on_cpu or any(map(_is_narrow, (*case.types, *self._declared))):
            with jax.default_matmul_precision("highest"):
                self.expected = compiled_untuned(widened_oracle, *case.types)
        wide = [jax.eval_shape(_widened, leaf) for leaf in self._declared]
        self._errors = compiled_untuned(
            functools.partial(jax.tree.map, _relative_error), self._declared, wide
        )

    def arguments(self) -> Sequence[jax.Array]:
        return jax.block_until_ready([make() for make in self._makers])

    def error(self, result: Any, expected: Any) -> float:
        """The largest relative error among the arrays of `result`. Raises WrongResult if it is too large."""
        arrays = jax.tree.leaves(result)
        for got, declared in zip(arrays, self._declared, strict=True):
            if (got.shape, got.dtype) != (declared.shape, declared.dtype):
                raise WrongResult(f"got {got.dtype}{got.shape}, not {declared.dtype}{declared.shape}")
        errors = list(map(float, self._errors(arrays, jax.tree.leaves(expected))))
        for got, error in zip(arrays, errors):
            if not error <= (tolerance := self._tolerances.get(got.dtype.name, 0)):
                raise WrongResult(f"the relative error is {error:.2g}, over {tolerance:g}")
        return max(errors)
