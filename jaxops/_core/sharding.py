"""Sharding in types, and the split of an operation over a mesh, both worked out from labels."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._core.arrays import Labelled
from jaxops._core.operation import Spec
from jaxops._ir.labels import Label, Term
from jaxops._ir.types import ArrayType

MeshAxes = tuple[str, ...]
Split = tuple[Label, MeshAxes]


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    current = jax.sharding.get_abstract_mesh()
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, current) if current.empty else current


def vary_together(operands: Sequence[Any]) -> list[Any]:
    """Under shard_map, mark every operand as varying over the mesh axes that any of them varies over."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return [
        operand if own == union else lax.pcast(operand, tuple(sorted(union - own)), to="varying")
        for operand, own in zip(operands, varying)
    ]


def varying_like(array: jax.Array, aval: Any) -> jax.Array:
    lacking = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(lacking)), to="varying") if lacking else array


def only_splits(sharding: NamedSharding) -> NamedSharding:
    """Without `reduced` and `unreduced`, which `reshard` adds and removes around a primitive."""
    spec = sharding.spec
    return (
        sharding.update(spec=PartitionSpec(*spec.partitions)) if spec.reduced or spec.unreduced else sharding
    )


def fully_summed(name: str, operand: Any) -> Any:
    """`operand` with a type that says nothing of pending sums, its own or its cotangent's."""
    aval = jax.typeof(operand)
    if pending := aval.sharding.spec.unreduced | aval.manual_axis_type.unreduced:
        raise ValueError(
            f"{name}: an operand is unreduced over {', '.join(sorted(pending))}; "
            "finish its sum with jax.reshard, or with psum inside shard_map"
        )
    return jax.reshard(operand, only_splits(aval.sharding)) if aval.sharding.spec.reduced else operand


def as_named_sharding(sharding: Any, operands: Sequence[Any]) -> NamedSharding | None:
    """A caller's `out_sharding` on an abstract mesh."""
    if sharding is None:
        return None
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    if not isinstance(sharding, PartitionSpec):
        raise TypeError(f"out_sharding must be a PartitionSpec or a NamedSharding, not {sharding!r}")
    if (mesh := mesh_of(map(jax.typeof, jax.tree.leaves(operands)))).empty:
        raise ValueError("out_sharding as a PartitionSpec needs a mesh: call under jax.set_mesh(mesh)")
    return NamedSharding(mesh, sharding)


def _splits(term: Term, sharding: NamedSharding) -> Iterator[Split]:
    for label, axes in zip(term, sharding.spec.partitions):
        if axes:
            yield label, axes if isinstance(axes, tuple) else (axes,)


def _operand_splits(terms: Iterable[Term], avals: Iterable[Any]) -> list[Split]:
    return [split for term, aval in zip(terms, avals) for split in _splits(term, aval.sharding)]


def _partition(term: Term, split: dict[Label, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(split.get(label) for label in term))


def is_sharded(operands: Iterable[Any]) -> bool:
    """Whether an operand's type splits it over an explicit mesh."""
    return any(any(jax.typeof(operand).sharding.spec.partitions) for operand in operands)


def shard_counts(term: Term, sharding: NamedSharding) -> dict[Label, int]:
    """The number of pieces of each label that is split."""
    sizes = sharding.mesh.shape
    return {label: math.prod(sizes[axis] for axis in axes) for label, axes in _splits(term, sharding)}


def infer_sharding(name: str, terms: Sequence[Term], output: Term, avals: Sequence[Any]) -> NamedSharding:
    """Each label of the result is split as the operands split it."""
    splits = dict.fromkeys(_operand_splits(terms, avals))
    kept = [(label, axes) for label, axes in splits if label in output]
    mesh_axes = [axis for _, axes in kept for axis in axes]
    if len(dict(kept)) < len(kept) or len(set(mesh_axes)) < len(mesh_axes):
        found = ", ".join(str(aval.sharding.spec) for aval in avals)
        raise ValueError(
            f"{name}: operands sharded as {found} leave the result's sharding open; pass out_sharding"
        )
    return NamedSharding(mesh_of(avals), _partition(output, dict(kept)))


def restricted_sharding(sharding: NamedSharding | None, term: Term, to: Term) -> NamedSharding | None:
    """Carry the sharding of an array labelled `term` over to one labelled `to`."""
    return sharding and NamedSharding(sharding.mesh, _partition(to, dict(_splits(term, sharding))))


def _ranked(given: Sequence[Split], wanted: Sequence[Split]) -> list[Split]:
    """Those that move the least come first."""
    return [*(pair for pair in wanted if pair in given), *given, *wanted]


def _settled(splits: Iterable[Split]) -> dict[Label, MeshAxes]:
    """Each label and each mesh axis goes to the first that asks for it."""
    settled: dict[Label, MeshAxes] = {}
    for label, axes in splits:
        if label not in settled and not any(axis in taken for taken in settled.values() for axis in axes):
            settled[label] = axes
    return settled


def passing_sharding(
    values: Sequence[Labelled], output: Term, wanted: NamedSharding | None
) -> NamedSharding | None:
    """For a result on the way to one sharded as `wanted`. Its operands' splits come first."""
    if wanted is None:
        return None
    given = _operand_splits([value.term for value in values], [jax.typeof(value.array) for value in values])
    ranked = _ranked(given, list(_splits(output, wanted)))
    return wanted.update(spec=_partition(output, _settled(pair for pair in ranked if pair[0] in output)))


def in_agreement(
    values: Sequence[Labelled], leader: NamedSharding | None = None, term: Term = (), alike: bool = False
) -> list[Any]:
    """The arrays, resharded to meet elementwise: as `leader` splits `term`, and else as the earliest does.

    One that merely lacks a split is left as it is, unless they must be `alike`.
    """
    avals = [jax.typeof(value.array) for value in values]
    own = [list(_splits(value.term, aval.sharding)) for value, aval in zip(values, avals)]
    split = _settled(itertools.chain(_splits(term, leader) if leader else (), *own))
    return [
        jax.reshard(array, NamedSharding(mesh_of(avals), _partition(labels, split)))
        if (alike and split) or any(split.get(label) != axes for label, axes in splits)
        else array
        for (array, labels), splits in zip(values, own)
    ]


def batched_sharding(sharding: NamedSharding | None, axis_data: Any) -> NamedSharding | None:
    """The sharding of a result to which vmap adds a leading axis."""
    if sharding is None:
        return None
    return NamedSharding(
        sharding.mesh, PartitionSpec(axis_data.explicit_mesh_axis, *sharding.spec.partitions)
    )


def placed_as(array: Any, sharding: Any) -> jax.Array:
    return jax.reshard(array, sharding) if sharding else array


def cotangent_sharding(aval: Any) -> NamedSharding | None:
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def on_first_shard(array: jax.Array, axes: MeshAxes) -> jax.Array:
    """Zero elsewhere, so that a sum over shards counts it once."""
    return jnp.where(lax.axis_index(axes) == 0, array, jnp.zeros_like(array))


@dataclasses.dataclass(frozen=True)
class Partition:
    """How the devices of a mesh share one operation: each runs a kernel on its own shards."""

    mesh: AbstractMesh
    spec: Spec
    split: dict[Label, MeshAxes]
    obstacle: str | None = None

    def shard_types(self, avals: Sequence[Any]) -> tuple[ArrayType, ...]:
        shardings = (NamedSharding(self.mesh, _partition(term, self.split)) for term in self.spec.inputs)
        return tuple(
            ArrayType(sharding.shard_shape(aval.shape), aval.dtype)
            for sharding, aval in zip(shardings, avals)
        )

    def per_shard(
        self,
        run: Callable[..., jax.Array],
        masks: Sequence[Term],
        across: Callable[..., jax.Array],
        result: NamedSharding,
    ) -> Callable[..., jax.Array]:
        reduced = tuple(
            axis for label, axes in self.split.items() if label not in self.spec.output for axis in axes
        )
        in_specs = tuple(_partition(term, self.split) for term in (*self.spec.inputs, *masks))
        on_shards = jax.shard_map(
            functools.partial(across, self.spec, reduced, run) if reduced else run,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=_partition(self.spec.output, self.split),
            axis_names=set(self.mesh.explicit_axes),
            check_vma=False,
        )
        return lambda *operands: jax.reshard(on_shards(*jax.reshard(operands, in_specs)), result.spec)


def partition(spec: Spec, avals: Sequence[Any], result: Any) -> Partition:
    """Split labels over an explicit mesh so that as little as possible has to move."""
    mesh = result.sharding.mesh
    given, wanted = _operand_splits(spec.inputs, avals), list(_splits(spec.output, result.sharding))
    if any(label in spec.unsplittable for label, _ in given):
        return Partition(mesh, spec, {}, "an axis that the kernel needs whole is sharded")
    ranked = _ranked(given, wanted)
    return Partition(mesh, spec, _settled(pair for pair in ranked if pair[0] not in spec.unsplittable))
