"""Make a JAX primitive of an operation: binding, abstract evaluation and lowering."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import batching, mlir, xla
from jax.sharding import NamedSharding

from jaxops._compat.versions import Primitive
from jaxops._core import sharding
from jaxops._core.backend import BACKENDS, FALLBACK, FALLBACKS
from jaxops._core.devices import Target, gpu_target, platform_target
from jaxops._core.dispatch import Choice, choose, first_line, warn_of_fallback
from jaxops._core.masks import Mask, Recipe, batched_masks, split_masks
from jaxops._core.operation import Operation, Problem, Spec
from jaxops._core.options import Options
from jaxops._core.producers import computed_positions
from jaxops._core.recording import Sighting, is_recording, record
from jaxops._ir.labels import fresh_label
from jaxops._ir.nest import Nest
from jaxops._ir.types import types_of

OPERATIONS: dict[Primitive, Operation] = {}
_FATAL_DTYPES = ("float6_e2m3fn", "float6_e3m2fn", "int1", "uint1")


@dataclasses.dataclass(frozen=True)
class Decision:
    """A choice of backend, the problem that each device then solves, and how they share the work."""

    choice: Choice
    problem: Problem
    partition: sharding.Partition | None


def decide(
    operation: Operation,
    spec: Spec,
    options: Options,
    avals: Sequence[Any],
    result: Any,
    target: Target,
    devices: int,
    computed: Sequence[tuple[int, bool]],
    obstacle: str | None = None,
) -> Decision:
    """`devices` counts those that share the operation; inside shard_map each has its own, so it is 1."""
    whole = local = Problem(
        spec,
        types_of(avals),
        options.deterministic,
        target.platform,
        devices > 1,
        frozenset(at for at, _ in computed),
        frozenset(at for at, is_transposed in computed if is_transposed),
    )
    mesh, partition = result.sharding.mesh, None
    if devices > math.prod(mesh.shape[axis] for axis in mesh.explicit_axes):
        obstacle = (
            obstacle or "on an automatic mesh only XLA's own operations are partitioned; use an explicit mesh"
        )
    elif devices > 1:
        partition = sharding.partition(spec, avals, result)
        local = dataclasses.replace(whole, operands=partition.shard_types(avals), partitioned=False)
        obstacle = obstacle or partition.obstacle
    choice = choose(operation, local, options, target, obstacle)
    xla_per_shard = operation.xla_runs_per_shard and partition and not partition.obstacle
    # The tuner needs the problem that a kernel would get.
    if choice.backend != FALLBACK or xla_per_shard or (choice.device and is_recording()):
        return Decision(choice, local, partition)
    return Decision(choice, whole, None)


def implementation(
    operation: Operation, problem: Problem, choice: Choice, interpret: bool
) -> Callable[..., jax.Array]:
    """The chosen backend as a function of the operands."""
    if choice.backend == FALLBACK:
        return functools.partial(FALLBACKS[FALLBACK].lowerings[operation.work], problem)
    backend = BACKENDS[choice.backend]
    launcher = backend.launcher(choice.device, interpret)
    return functools.partial(backend.kernels[operation.work].run, problem, choice.tiles, launcher)


def _sharing_devices(context: Any) -> int:
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return context.num_devices


def lower_operation(
    operation: Operation,
    ctx: Any,
    *operands: Any,
    spec: Spec,
    options: Options,
    masks: tuple[Recipe, ...],
    computed: tuple[tuple[int, bool], ...],
    **_: Any,
) -> Any:
    module, (result,) = ctx.module_context, ctx.avals_out
    mesh = result.sharding.mesh
    platforms = tuple(ctx.platforms or module.platforms)
    target = (
        gpu_target(mesh) if platforms == ("cuda",) else platform_target(name := "/".join(platforms), name)
    )
    obstacle = "jax.export cannot hold a kernel call" if module.lowering_parameters.for_export else None
    devices = _sharing_devices(module.axis_context)
    question = (operation, spec, options, ctx.avals_in[: len(spec.inputs)], result, target, devices, computed)
    decision = decide(*question, obstacle)
    try:
        return _lower_as_decided(operation, ctx, operands, options, masks, decision)
    except Exception as error:  # compilers fail in every way
        if options.backend != "auto" or decision.choice.backend == FALLBACK:
            raise
        kernel = f"the {decision.choice.backend} kernel for {operation.name} {decision.problem}"
        warn_of_fallback(fault := f"{kernel} did not compile ({first_line(error)})")
    return _lower_as_decided(operation, ctx, operands, options, masks, decide(*question, fault))


def _lower_as_decided(
    operation: Operation,
    ctx: Any,
    operands: Sequence[Any],
    options: Options,
    masks: tuple[Recipe, ...],
    decision: Decision,
) -> Any:
    choice, (result,) = decision.choice, ctx.avals_out
    problem = decision.problem
    run = implementation(operation, problem, choice, options.interpret)
    if choice.device and is_recording():
        run = record(Sighting(operation, problem, options, choice.device, choice.backend), run)
    if masks:
        run = functools.partial(FALLBACKS[FALLBACK].with_masks, problem, run, masks)
    if decision.partition:
        run = decision.partition.per_shard(
            run, [x.term for x in masks], operation.across_shards, result.sharding
        )
    else:
        run = _unsharded(run, result.sharding.mesh, result.sharding.spec)
    if choice.backend == FALLBACK:
        return _lower_function(ctx, run, operands)
    with BACKENDS[choice.backend].lowering(choice.device, options.interpret):
        return _lower_function(ctx, run, operands)


def _unsharded(function: Callable[..., Any], mesh: Any, specs: Any) -> Callable[..., Any]:
    """On an explicit mesh the function sees no sharding, and XLA's partitioner spreads it."""
    axes = mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=specs) if axes else function


def _lower_function(
    ctx: Any, function: Callable[..., Any], operands: Sequence[Any], multiple_results: bool = False
) -> Any:
    mesh = ctx.avals_out[0].sharding.mesh
    # Within one device nothing varies, and kernel calls have no rule for types that do.
    avals_in, avals_out = (
        [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    with (
        jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext(),
        # The caller's promotion rules were applied to the operands; they do not bind the lowering.
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        ctx = ctx.replace(avals_in=avals_in, avals_out=avals_out)
        return mlir.lower_fun(function, multiple_results)(ctx, *operands)


def lower_with_xla(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Any]:
    """Lower a function that returns a list and knows nothing of meshes."""
    mesh, specs = ctx.avals_out[0].sharding.mesh, [aval.sharding.spec for aval in ctx.avals_out]
    return _lower_function(ctx, _unsharded(function, mesh, specs), operands, multiple_results=True)


def _abstract_eval(
    operation: Operation,
    *avals: Any,
    spec: Spec,
    out_sharding: NamedSharding | None,
    weak_type: bool,
    **_: Any,
) -> Any:
    shape, dtype = spec.result(avals[: len(spec.inputs)])
    placed = out_sharding or sharding.infer_sharding(operation.name, spec.inputs, spec.output, avals)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    manual = jax.sharding.ManualAxisType(varying=varying)
    return jax.core.ShapedArray(shape, dtype, weak_type, sharding=placed, manual_axis_type=manual)


class _Primitive(Primitive):
    def bind(self, *operands: Any, **params: Any) -> Any:
        return super().bind(*operands, **params | {"computed": computed_positions(operands)})


def define_primitive(operation: Operation) -> Primitive:
    """The primitive `jaxops_<name>`, complete but for its derivative and batching rules."""
    primitive = _Primitive(f"jaxops_{operation.name}")
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(functools.partial(_abstract_eval, operation))
    # Not cacheable: an interpreted kernel's host callback belongs to the module that it was lowered in.
    mlir.register_lowering(primitive, functools.partial(lower_operation, operation), cacheable=False)
    OPERATIONS[primitive] = operation
    return primitive


def bind(
    primitive: Primitive,
    operands: Sequence[Any],
    spec: Spec,
    options: Options,
    out_sharding: NamedSharding | None = None,
    weak_type: bool = False,
    masks: Sequence[Mask] = (),
    computed: Any = None,
) -> jax.Array:
    """A product may have `masks`, which follow its operands. A term counts only where they all hold.

    They only keep out infinities and NaNs: the caller promises that they change no finite value that is used.
    `computed` is found anew, and is here so that a rule can pass on all its parameters.
    """
    operands, recipes = (
        [*operands, *(x for mask in masks for x in mask.sources)],
        tuple(x.recipe for x in masks),
    )
    name = OPERATIONS[primitive].name
    for dtype in (x.dtype for x in map(jax.typeof, operands) if x.dtype.name in _FATAL_DTYPES):
        raise TypeError(
            f"jaxops cannot take {dtype}, on which XLA ends the process; cast the array in NumPy first"
        )
    operands = sharding.vary_together([sharding.fully_summed(name, operand) for operand in operands])
    placed = out_sharding and sharding.only_splits(out_sharding)
    result = primitive.bind(
        *operands, spec=spec, options=options, out_sharding=placed, weak_type=weak_type, masks=recipes
    )
    return result if placed is out_sharding else jax.reshard(result, out_sharding)


def batch_by_label(
    primitive: Primitive,
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    spec: Nest,
    out_sharding: Any,
    masks: Any,
    **params: Any,
) -> Any:
    """The batching rule of every primitive whose spec is a nest: the mapped axis becomes one more label."""
    own, masks = split_masks(operands, masks)
    own, own_axes = list(own), list(axes[: len(own)])
    if all(axis is None for axis in own_axes):
        masks = batched_masks(masks, axes, None)
        return bind(primitive, own, spec, out_sharding=out_sharding, masks=masks, **params), None
    if spec.old:  # every member of the batch writes to an array of its own
        own[0], own_axes[0] = (
            batching.bdim_at_front(own[0], axes[0], axis_data.size, axis_data.explicit_mesh_axis),
            0,
        )
    label, placed = (
        fresh_label("vmap", spec.given, *spec.inputs),
        sharding.batched_sharding(out_sharding, axis_data),
    )
    masks = batched_masks(masks, axes, label)
    return bind(primitive, own, spec.mapped(label, own_axes), out_sharding=placed, masks=masks, **params), 0
