"""`explain`: what each jaxops operation in a function will lower to, and why."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxops._core import devices, masks
from jaxops._core.consumers import Scope
from jaxops._core.operation import Operation
from jaxops._core.primitive import OPERATIONS, Decision, Surroundings, decide
from jaxops._core.producers import computed_variables


@dataclasses.dataclass(frozen=True)
class ExplainedOperation:
    """One primitive. `call` is the public call that it is a step of."""

    name: str
    call: str
    plan: str
    backend: str
    tiles: str | None
    reason: str

    def __str__(self) -> str:
        rows = {"part of": self.call, "backend": self.backend, "tiles": self.tiles, "reason": self.reason}
        return "\n".join(
            [f"{self.name} {self.plan}", *(f"   {key:8} {text}" for key, text in rows.items() if text)]
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    device: str
    operations: tuple[ExplainedOperation, ...]

    def __repr__(self) -> str:
        if not self.operations:
            return (
                f"On {self.device}: no jaxops primitive. Transposes, diagonals and plain sums are XLA's own."
            )
        steps = (f"{number}. {operation}" for number, operation in enumerate(self.operations, 1))
        return "\n".join([f"On {self.device}:", *steps])


@dataclasses.dataclass(frozen=True)
class Site:
    """A primitive in a traced function, with the decision that lowering will make for it."""

    equation: Any
    operation: Operation
    decision: Decision


def _operands(scope: Scope, equation: Any, platform: str) -> Iterator[Any]:
    """As lowering sees them."""
    for operand in equation.invars:
        producer = scope.producers.get(id(operand))
        is_masked = (
            producer and producer.primitive is masks.mask_p and OPERATIONS[equation.primitive].skips_masks
        )
        skips = is_masked and masks.is_skipped(platform, operand.aval, equation.outvars[0].aval)
        yield producer.invars[0] if producer and skips else operand


def _equations(scope: Scope, platform: str) -> Iterator[tuple[Any, Surroundings]]:
    """Each of a jaxops primitive."""
    from jax.extend.core import jaxprs_in_params  # on import it would load Pallas

    for equation in scope.jaxpr.eqns:
        if equation.primitive in OPERATIONS:
            computed = computed_variables(scope.producers, list(_operands(scope, equation, platform)))
            read_only = frozenset(at for at, x in enumerate(equation.invars) if scope.is_argument(x))
            yield equation, Surroundings(computed, read_only, scope.fate(equation.outvars[0]))
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(Scope(inner, equation, scope), platform)


def with_static_arguments(
    fn: Callable[..., Any], args: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`fn` as a function of the arrays in `args` alone, and those arrays."""
    leaves, tree = jax.tree.flatten(tuple(args))
    is_array = [hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves]

    def with_arrays(*arrays: Any) -> Any:
        given = iter(arrays)
        return fn(
            *jax.tree.unflatten(
                tree, [next(given) if traced else leaf for leaf, traced in zip(leaves, is_array)]
            )
        )

    return with_arrays, [leaf for leaf, traced in zip(leaves, is_array) if traced]


def trace(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The live part of `fn`, and the values of its inputs."""
    with_arrays, arrays = with_static_arguments(fn, args)
    closed = jax.make_jaxpr(with_arrays)(*arrays)
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)[0], [
        *closed.consts,
        *arrays,
    ]


def _placed_devices(values: Sequence[Any]) -> int:
    shardings = (
        getattr(value, "sharding", None) for value in values if not isinstance(value, jax.core.Tracer)
    )
    return max((sharding.num_devices for sharding in shardings if sharding is not None), default=1)


def target_of(device: Any) -> devices.Target:
    if device is not None:
        return devices.named_target(device) if isinstance(device, str) else devices.device_target(device)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.abstract_device is None:
        return devices.device_target(devices.default_device())
    is_gpu = mesh.abstract_device.platform == "gpu"
    return (
        devices.gpu_target(mesh)
        if is_gpu
        else devices.platform_target(mesh.abstract_device.device_kind, mesh.abstract_device.platform)
    )


def sites(jaxpr: Any, inputs: Sequence[Any], target: devices.Target) -> Iterator[Site]:
    for equation, surroundings in _equations(Scope(jaxpr), target.platform):
        operation, params, result = OPERATIONS[equation.primitive], equation.params, equation.outvars[0].aval
        mesh = result.sharding.mesh  # type: ignore[attr-defined]
        shared_by = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        avals = [var.aval for var in equation.invars]
        count = _placed_devices(inputs) if mesh.empty else shared_by
        yield Site(
            equation,
            operation,
            decide(operation, params["spec"], params["options"], avals, result, target, count, surroundings),
        )


def _describe(site: Site) -> ExplainedOperation:
    choice, partition = site.decision.choice, site.decision.partition
    calls = re.findall(r'(?:einsum|matmul)\("[^"]*"\)', str(site.equation.source_info.name_stack))
    plan = f"{site.decision.problem}{' on each shard' if partition else ''}"
    tiles = None if choice.tiles is None else str(choice.tiles)
    return ExplainedOperation(
        site.operation.name, "".join(calls[-1:]), plan, choice.backend, tiles, choice.reason
    )


def explain(fn: Callable[..., Any], *args: Any, device: Any = None) -> Explanation:
    """Each jaxops operation in `fn(*args)`, with its plan, backend, tiles and the reason for them.

    Nothing runs, so `args` may be `jax.ShapeDtypeStruct`s. Arguments that are not arrays are static.
    `device` is a `jax.Device`, or a name such as "H100" or "cpu" that this machine need not have.

    >>> x, w = jax.ShapeDtypeStruct((64, 64, 32, 64), "float32"), jnp.ones((32, 16))
    >>> record = jaxops.explain(lambda x, w: jaxops.einsum("abcd,cm->dmba", x, w), x, w, device="H100")
    >>> record.operations[0].backend
    'triton'
    """
    target = target_of(device)
    return Explanation(target.kind, tuple(map(_describe, sites(*trace(fn, args), target))))
