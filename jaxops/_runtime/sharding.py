"""Sharding in types, and the split of an operation over a mesh, both worked out from labels."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._runtime.arrays import ArrayType
from jaxops._runtime.labels import Label, Term
from jaxops._runtime.operation import Spec

MeshAxes = tuple[str, ...]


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


def _splits(term: Term, sharding: NamedSharding) -> Iterator[tuple[Label, MeshAxes]]:
    for label, axes in zip(term, sharding.spec.partitions):
        if axes:
            yield label, axes if isinstance(axes, tuple) else (axes,)


def _operand_splits(terms: Iterable[Term], avals: Iterable[Any]) -> list[tuple[Label, MeshAxes]]:
    return [split for term, aval in zip(terms, avals) for split in _splits(term, aval.sharding)]


def _partition(term: Term, split: dict[Label, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(split.get(label) for label in term))


def is_sharded(operands: Iterable[Any]) -> bool:
    """Whether an operand's type splits it over an explicit mesh."""
    return any(any(jax.typeof(operand).sharding.spec.partitions) for operand in operands)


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


def batched_sharding(sharding: NamedSharding | None, axis_data: Any) -> NamedSharding | None:
    """The sharding of a result to which vmap adds a leading axis."""
    if sharding is None:
        return None
    return NamedSharding(
        sharding.mesh, PartitionSpec(axis_data.explicit_mesh_axis, *sharding.spec.partitions)
    )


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
        self, run: Callable[..., jax.Array], across: Callable[..., jax.Array], result: NamedSharding
    ) -> Callable[..., jax.Array]:
        reduced = tuple(
            axis for label, axes in self.split.items() if label not in self.spec.output for axis in axes
        )
        in_specs = tuple(_partition(term, self.split) for term in self.spec.inputs)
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
    split: dict[Label, MeshAxes] = {}
    for label, axes in (*(pair for pair in wanted if pair in given), *given, *wanted):
        is_free = not any(axis in taken for taken in split.values() for axis in axes)
        if is_free and label not in split and label not in spec.unsplittable:
            split[label] = axes
    return Partition(mesh, spec, split)
