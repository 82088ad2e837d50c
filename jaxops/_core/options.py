"""The settings that steer lowering, and the context manager that changes them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxops._core.backend import BACKENDS, FALLBACK


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "auto"
    interpret: bool = False
    deterministic: bool = False
    tiles: str | None = None  # those of the named backend that print as this; set by the tuner alone
    # Set by `accelerate` alone: how JAX drops the derivative of a term that loses an extreme. That is by
    # "mul" with 0, or by "select_n", which a gradient follows with a product. Either lets a NaN through.
    losers: str | None = None

    def __str__(self) -> str:
        flags = [name for name in ("interpret", "deterministic") if getattr(self, name)]
        return ",".join([self.backend, *flags])


# Unlike a ContextVar, a user context is part of jit's cache key.
active_options = jax.make_user_context(Options())


def backend_names() -> tuple[str, ...]:
    return ("auto", FALLBACK, *BACKENDS)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def current_options(deterministic: bool | None = None) -> Options:
    """The options in force, overridden by one call's `deterministic` argument."""
    if deterministic is None:
        return active_options.value
    return dataclasses.replace(active_options.value, deterministic=check_flag("deterministic", deterministic))


@contextlib.contextmanager
def options(
    backend: str | None = None, interpret: bool | None = None, deterministic: bool | None = None
) -> Iterator[None]:
    """Steer the jaxops operations traced inside the block. Options left unnamed stay as they were.

    Args:
        backend: "auto" (the default) picks the fastest. "xla", "llvm", "triton" or "pallas" is obeyed,
            or raises.
        interpret: run the backend's real kernels on the CPU, with every memory access checked.
        deterministic: give the same bits on every run, gradients included.

    >>> with jaxops.options(backend="xla"):
    ...     print(jaxops.einsum("i,i", jnp.ones(3), jnp.ones(3)))
    3.0
    """
    chosen = current_options(deterministic)
    if backend is not None:
        if backend not in backend_names():
            raise ValueError(
                f"backend must be one of {', '.join(map(repr, backend_names()))}, not {backend!r}"
            )
        chosen = dataclasses.replace(chosen, backend=backend)
    if interpret is not None:
        chosen = dataclasses.replace(chosen, interpret=check_flag("interpret", interpret))
    with active_options(chosen):
        yield
