"""What a family of operations hands to the runtime: a spec, an XLA lowering and kernels."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax

from jaxops._core.arrays import ArrayType
from jaxops._core.devices import Gpu
from jaxops._core.labels import Label, Term, label_sizes


class Spec(Protocol):
    """A frozen description of one operation, with a label on every axis and no sizes but its own."""

    @property
    def inputs(self) -> tuple[Term, ...]: ...

    @property
    def output(self) -> Term: ...

    @property
    def unsplittable(self) -> frozenset[Label]:
        """The labels along which a kernel cannot work on one shard at a time."""

    def result(self, operands: Sequence[Any]) -> ArrayType: ...


@dataclasses.dataclass(frozen=True)
class Problem:
    """A spec with its final shapes: all that a backend may base its plan on."""

    spec: Any
    operands: tuple[ArrayType, ...]
    deterministic: bool = False
    platform: str = "cuda"
    # XLA's partitioner will spread it over devices.
    partitioned: bool = False

    @property
    def result(self) -> ArrayType:
        return self.spec.result(self.operands)

    @property
    def sizes(self) -> dict[Label, int]:
        return label_sizes((*self.spec.inputs, self.spec.output), (*self.operands, self.result))

    @property
    def dtypes(self) -> list[np.dtype]:
        return [array.dtype for array in (*self.operands, self.result)]

    def __str__(self) -> str:
        return f"{self.spec} on {', '.join(map(str, self.operands))}"


class Verdict(NamedTuple):
    """Whether "auto" should prefer a kernel to XLA, and why."""

    wins: bool
    reason: str


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One backend's implementation of an operation."""

    # The reason why it cannot serve a problem, or None. The rest are called only on None.
    declines: Callable[[Problem, Gpu], str | None]
    verdict: Callable[[Problem, Gpu], Verdict]
    # The ways to tile a problem, most promising first.
    tilings: Callable[[Problem, Gpu], Sequence[Any]]
    # Takes the problem, the tiles, the backend's launcher and the operands.
    run: Callable[..., jax.Array]


def _sum_across(spec: Any, axes: tuple[str, ...], run: Callable[..., jax.Array], *shards: Any) -> jax.Array:
    return lax.psum(run(*shards), axes)


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    # Takes the problem and the operands.
    xla: Callable[..., jax.Array]
    kernels: Mapping[str, Kernel]
    # On an explicit mesh, whether the XLA lowering runs on each shard, as kernels do.
    xla_runs_per_shard: bool = False
    # Runs it on each shard and combines the results, where these mesh axes split labels that it reduces.
    across_shards: Callable[..., jax.Array] = _sum_across
