"""The ways in which values that land on one place combine, as records."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reduction:
    """What holds of a reduction on every backend. Each backend has a table of how it carries one out."""

    name: str
    # For a dtype, the value that changes nothing.
    identity: Callable[[Any], np.ndarray]
    # Joins two partial results, in either order. None where they are not single values, or order matters.
    combine: Callable[[Any, Any], jax.Array] | None = None
    # Where the state is a pair, makes the answer from its two parts.
    finish: Callable[[Any, Any], jax.Array] = lambda first, second: second
    # In the old value and the updates together.
    is_linear: bool = False
    # It does arithmetic, so floats are widened for it and the order of updates can change its bits.
    rounds: bool = False
    # It needs values that have an order.
    compares: bool = False
    # Where the state is a pair, the reduction that keeps its first part.
    leader: "Reduction | None" = None
    # The second part, and the result, is the position of the entry that leads.
    gives_position: bool = False
    # Devices that each hold some of the terms can join their results with collectives.
    joins_shards: bool = False

    def joined(self, first: Any, second: Any) -> jax.Array:
        assert self.combine is not None
        return self.combine(first, second)

    def __repr__(self) -> str:
        return self.name


def _zero(dtype: Any) -> np.ndarray:
    return np.zeros((), dtype)


def _bounds(dtype: Any) -> np.ndarray:
    if dtype == jnp.bool_:
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    if np.isinf(np.array(np.inf, dtype)):
        return np.array([-np.inf, np.inf], dtype)
    return np.array([jnp.finfo(dtype).min, jnp.finfo(dtype).max], dtype)  # some 8-bit floats have no infinity


def _logsumexp(highest: Any, total: Any) -> jax.Array:
    """The shift counts as a constant. Where every term is -inf the gradient is 0."""
    highest = jax.lax.stop_gradient(highest)
    return highest + jnp.log(jnp.where(highest == -jnp.inf, 1, total))


def _mean(total: Any, count: Any) -> jax.Array:
    """It is 0 where there is no term."""
    return total / jnp.where(count == 0, 1, count).astype(total.dtype)


UPDATE = Reduction("update", _zero, is_linear=True)
ADD = Reduction("add", _zero, jax.lax.add, is_linear=True, rounds=True, joins_shards=True)
MUL = Reduction("mul", lambda dtype: np.ones((), dtype), jax.lax.mul, rounds=True)
MIN = Reduction("min", lambda dtype: _bounds(dtype)[1, ...], jax.lax.min, compares=True, joins_shards=True)
MAX = Reduction("max", lambda dtype: _bounds(dtype)[0, ...], jax.lax.max, compares=True, joins_shards=True)
ARGMIN = Reduction("argmin", MIN.identity, compares=True, leader=MIN, gives_position=True)
ARGMAX = Reduction("argmax", MAX.identity, compares=True, leader=MAX, gives_position=True)
# A maximum m, and the sum of exp(value - m).
EXP = Reduction(
    "exp", MAX.identity, finish=_logsumexp, rounds=True, compares=True, leader=MAX, joins_shards=True
)
# A sum and a count. The front end forms each by ADD, so no backend meets it.
MEAN = Reduction("mean", _zero, finish=_mean, is_linear=True, rounds=True, leader=ADD)
