"""`accelerate`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxops._core.devices import Target, current_target
from jaxops._rewrite.walk import Finding, Program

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


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUmM")


def _apart(tree: Any) -> tuple[list[Any], Callable[..., Any]]:
    """Its arrays, and a function that makes the tree again from others."""
    leaves, structure = jax.tree.flatten(tree)
    statics = {at: leaf for at, leaf in enumerate(leaves) if not _is_array(leaf)}
    count = len(leaves)

    def rebuilt(*arrays: Any) -> Any:
        given = iter(arrays)
        return structure.unflatten(statics[at] if at in statics else next(given) for at in range(count))

    return list(filter(_is_array, leaves)), rebuilt


def accelerate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, with those of its contractions, gathers and scatters that gain from jaxops run through it.

    `fn` is plain JAX, perhaps another library's. The results are the same up to rounding, for indices out of
    range too, and so are the derivatives. What does not gain is left as it is.

    Arguments and results are any pytrees, whose leaves are static unless they are arrays. `fn` is traced in
    every call, so put `jax.jit` around the result. `explain` shows what is rewritten, and what is not.

    >>> layer = jaxops.accelerate(lambda x, src, dst: jax.ops.segment_sum(jnp.square(x[src]), dst, 2))
    >>> print(jax.jit(layer)(jnp.array([1.0, 2.0]), jnp.array([0, 1, 1]), jnp.array([1, 1, 0])))
    [4. 5.]
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        arrays, arguments_of = _apart((args, kwargs))
        result_makers = []

        @functools.wraps(fn, updated=())
        def on_arrays(*arrays: Any) -> list[Any]:
            args, kwargs = arguments_of(*arrays)
            results, rebuilt = _apart(fn(*args, **kwargs))
            result_makers.append(rebuilt)
            return results

        listener = _listener.value
        program = Program(
            jax.make_jaxpr(on_arrays)(*arrays), listener.target if listener else current_target()
        )
        if listener:
            listener.findings += program.findings
        results = program(*arrays)
        return result_makers[0](*(x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in results))

    return accelerated
