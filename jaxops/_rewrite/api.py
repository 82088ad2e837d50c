"""`accelerate`."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from jaxops._core.devices import Target, current_target
from jaxops._rewrite.tracing import traced_call
from jaxops._rewrite.walk import Finding, run

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclasses.dataclass(eq=False)
class _Listener:
    target: Target
    findings: list[Finding] = dataclasses.field(default_factory=list)


# A user context is part of jit's cache key, so a function that was traced before is traced again to be heard.
_listener = jax.make_user_context(None)


@contextlib.contextmanager
def listening(target: Target) -> Iterator[list[Finding]]:
    """What `accelerate` finds in the functions that are traced inside, for which it takes this target."""
    with _listener(listener := _Listener(target)):
        yield listener.findings


def accelerate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, with those of its contractions, gathers and scatters that gain from jaxops run through it.

    `fn` is plain JAX, perhaps another library's. The results are the same up to rounding, for indices out of
    range too, and so are the derivatives. What does not gain is left as it is.

    Arguments and results are any pytrees, whose leaves are static unless they are arrays. `fn` is traced in
    every call, so put `jax.jit` around the result. `explain` shows what is rewritten, and what is not.
    A function that cannot be traced, or that changes an argument in place, runs as it is, with a warning.

    >>> layer = jaxops.accelerate(lambda x, src, dst: jax.ops.segment_sum(jnp.square(x[src]), dst, 2))
    >>> print(jax.jit(layer)(jnp.array([1.0, 2.0]), jnp.array([0, 1, 1]), jnp.array([1, 1, 0])))
    [4. 5.]
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        try:
            program = traced_call(fn, args, kwargs)
        except Exception as error:  # if tracing is not to blame, the plain call raises it again
            obstacle = str(error).strip().partition("\n")[0] or type(error).__name__
        else:
            listener = _listener.value or _Listener(current_target())
            return run(program, listener.target, listener.findings)
        result, name = fn(*args, **kwargs), getattr(fn, "__name__", type(fn).__name__)
        warnings.warn(f"accelerate left {name} as it is, since it cannot be traced: {obstacle}", stacklevel=2)
        return result

    return accelerated
