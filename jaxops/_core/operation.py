"""What a family of operations hands to the core: its name and its spec."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import jax
import numpy as np
from jax import lax

from jaxops._ir.labels import Label, Term, label_sizes
from jaxops._ir.types import ArrayType, types_of

NEST = "nest"  # the kind of work of every operation that a `Nest` describes


class Spec(Protocol):
    """A frozen description of one operation, with a label on every axis and no sizes but its own."""

    @property
    def inputs(self) -> tuple[Term, ...]: ...

    @property
    def output(self) -> Term: ...

    @property
    def unsplittable(self) -> frozenset[Label]:
        """The labels along which a kernel cannot work on one shard at a time."""

    @property
    def own_sizes(self) -> dict[Label, int]:
        """The sizes of the labels that the operands and the result may not show."""

    def result(self, operands: Sequence[Any]) -> ArrayType: ...


SpecT = TypeVar("SpecT", bound=Spec, covariant=True)
OtherT = TypeVar("OtherT", bound=Spec)


@dataclasses.dataclass(frozen=True)
class Problem(Generic[SpecT]):
    """A spec with its final shapes: all that a backend may base its plan on."""

    spec: SpecT
    operands: tuple[ArrayType, ...]
    deterministic: bool = False
    platform: str = "cuda"
    # XLA's partitioner will spread it over devices.
    partitioned: bool = False
    # The positions of the operands that XLA could compute on the fly, but must store for a kernel.
    computed: frozenset[int] = frozenset()
    transposed: frozenset[int] = frozenset()  # those among them that a matmul could read as they lie

    def part(self, spec: OtherT, operands: Iterable[Any]) -> "Problem[OtherT]":
        """Another problem that is solved on the way to this one, under the same conditions."""
        return Problem(spec, types_of(operands), self.deterministic, self.platform, self.partitioned)

    @property
    def result(self) -> ArrayType:
        return self.spec.result(self.operands)

    @property
    def sizes(self) -> dict[Label, int]:
        held = label_sizes((*self.spec.inputs, self.spec.output), (*self.operands, self.result))
        return held | self.spec.own_sizes

    @property
    def dtypes(self) -> list[np.dtype]:
        return [array.dtype for array in (*self.operands, self.result)]

    def __str__(self) -> str:
        return f"{self.spec} on {', '.join(map(str, self.operands))}"


def _sum_across(spec: Any, axes: tuple[str, ...], run: Callable[..., jax.Array], *shards: Any) -> jax.Array:
    return lax.psum(run(*shards), axes)


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    work: str  # the kind of description that it hands to a backend
    # On an explicit mesh, whether the XLA lowering runs on each shard, as kernels do.
    xla_runs_per_shard: bool = False
    # Runs it on each shard and combines the results, where these mesh axes split labels that it reduces.
    across_shards: Callable[..., jax.Array] = _sum_across
    # A named backend that has no kernel for it leaves it to XLA, where it would otherwise raise.
    is_optional: bool = False
