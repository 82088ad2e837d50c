"""Note the problems that lowering a function poses, and the values that they meet when it runs."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.devices import Device
from jaxops._core.operation import Operation, Problem
from jaxops._core.options import Options
from jaxops._core.tuning_cache import key_of
from jaxops._ir.nest import Old


@dataclasses.dataclass
class Sighting:
    """One distinct problem. `values` holds, by position, the operands that cannot be random."""

    operation: Operation
    problem: Problem
    options: Options
    device: Device
    backend: str
    values: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def needed(self) -> list[int]:
        """Indices, and the identities in a blank scatter's x."""
        is_blank = getattr(self.problem.spec, "old", None) is Old.BLANK
        return [
            position
            for position, operand in enumerate(self.problem.operands)
            if not jnp.issubdtype(operand.dtype, jnp.inexact) or (is_blank and position == 0)
        ]

    def watching(self, run: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def keep(position: int, value: Any) -> Any:
            self.values.setdefault(position, np.array(value))
            return value

        def watched(*operands: Any) -> jax.Array:
            passed = list(operands)
            for position in self.needed:
                like = jax.ShapeDtypeStruct(*self.problem.operands[position])
                passed[position] = jax.pure_callback(
                    lambda x, at=position: keep(at, x), like, passed[position]
                )
            return run(*passed)

        return watched


_sightings: contextvars.ContextVar[dict[str, Sighting] | None] = contextvars.ContextVar("seen", default=None)


def is_recording() -> bool:
    return _sightings.get() is not None


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Sighting]]:
    """Collect, by cache key, the problems lowered in the block. That code reports when it runs."""
    sightings: dict[str, Sighting] = {}
    token = _sightings.set(sightings)
    try:
        yield sightings
    finally:
        _sightings.reset(token)


def record(sighting: Sighting, run: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`run`, made to report its operands."""
    sightings = _sightings.get()
    assert sightings is not None
    key = key_of(sighting.operation.name, sighting.problem, sighting.device)
    return sightings.setdefault(key, sighting).watching(run)
