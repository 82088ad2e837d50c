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
_VIEWS = ("reshape", "squeeze")


def _is_computed(value: Any) -> bool:
    name, operands = producer_of(value) or ("", [])
    return _is_computed(operands[0]) if name in _VIEWS else name not in (*_STORING, *_OWN_STORING)


def computed_positions(operands: Sequence[Any]) -> tuple[int, ...]:
    return tuple(at for at, operand in enumerate(operands) if _is_computed(operand))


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
