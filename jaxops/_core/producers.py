"""Where operands come from. XLA could compute some on the fly that a kernel needs written to memory first.

This is noted while tracing, as a parameter of the primitive, so lowering and `explain` read the same thing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._compat.versions import producer_of

# Their results are in memory in any case, as are a function's arguments.
_STORING = (
    "",
    "dot_general",
    "conv_general_dilated",
    "optimization_barrier",
    "sort",
    "while",
    "scan",
    "cond",
)
_OWN_STORING = ("jaxops_einsum", "jaxops_scatter", "jaxops_sparse_einsum")
_VIEWS = ("reshape", "squeeze", "jaxops_replan")


def _maker(value: Any) -> str:
    name, operands = producer_of(value) or ("", [])
    return _maker(operands[0]) if name in _VIEWS else name


def computed_positions(operands: Sequence[Any]) -> tuple[tuple[int, bool], ...]:
    """Each with whether it is only a transpose."""
    makers = enumerate(map(_maker, operands))
    return tuple((at, name == "transpose") for at, name in makers if name not in (*_STORING, *_OWN_STORING))


def jit_inline(static: int) -> Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]]:
    """`jax.jit` with some leading static arguments, which leaves no call in a traced program.

    There its primitives are bound again, so that they see what makes their operands.
    """

    def decorate(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        jitted = jax.jit(function, static_argnums=range(static))

        @functools.wraps(function)
        def call(*arguments: Any) -> jax.Array:
            leaves = jax.tree.leaves(arguments[static:])
            if not any(map(producer_of, leaves)):
                return jitted(*arguments)
            closed = jitted.trace(*arguments).jaxpr
            return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *leaves)[0]

        return call

    return decorate
