"""`explain`: what each jaxops operation in a function will lower to, and why."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from jaxops._compat.versions import source_line
from jaxops._core import devices
from jaxops._core.operation import Operation
from jaxops._core.primitive import OPERATIONS, Decision, decide
from jaxops._rewrite.api import listening
from jaxops._rewrite.tracing import arrays_apart
from jaxops._rewrite.walk import Finding
from jaxops._tools import costs


def _amount(count: Any, unit: str) -> str:
    if not isinstance(count, int):  # symbolic
        return f"{count} {unit}"
    power = min((len(str(int(float(f"{count:.3g}")))) - 1) // 3, 5)
    return f"{count / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"


@dataclasses.dataclass(frozen=True)
class ExplainedOperation:
    """One primitive. `call` is the public call that it is a step of.

    `flops`, `bytes` (the least that it moves) and `intermediate_bytes` (its result) are those of one run on
    one device. `repeats` counts its runs in the scans around it.
    """

    name: str
    call: str
    plan: str
    backend: str
    tiles: str | None
    reason: str
    flops: int = 0
    bytes: int = 0
    intermediate_bytes: int = 0
    is_backward: bool = False
    repeats: int = 1

    def __str__(self) -> str:
        cost = f"{_amount(self.flops, 'flop')}, moves {_amount(self.bytes, 'B')}"
        cost += f", makes {_amount(self.intermediate_bytes, 'B')}"
        rows = {
            "part of": f"the backward pass{' of ' * bool(self.call)}" * self.is_backward + self.call,
            "cost": cost + f", each of {self.repeats} times" * (self.repeats != 1),
            "backend": self.backend,
            "tiles": self.tiles,
            "reason": self.reason,
        }
        return "\n".join(
            [f"{self.name} {self.plan}", *(f"   {key:8} {text}" for key, text in rows.items() if text)]
        )


@dataclasses.dataclass(frozen=True)
class ExplainedRewrite:
    """What `accelerate` did with some equations, which come from `lines`, or why it left one."""

    is_rewritten: bool
    operation: str  # the one that gives the result
    reason: str
    lines: tuple[str, ...]

    def __str__(self) -> str:
        verb = "Rewrote" if self.is_rewritten else "Left"
        return "\n".join([f"{verb} {self.operation}: {self.reason}", *(f"   {line}" for line in self.lines)])


def _explained(finding: Finding) -> ExplainedRewrite:
    numbers: dict[str, set[int]] = {}
    for line in filter(None, (source_line([*node.callers, node.equation]) for node in finding.nodes)):
        path, _, number = line.rpartition(":")
        numbers.setdefault(path, set()).add(int(number))
    lines = tuple(f"{path}:{', '.join(map(str, sorted(own)))}" for path, own in numbers.items())
    operation = f"{finding.nodes[0].name} to {finding.nodes[0].result.aval.str_short()}"
    return ExplainedRewrite(finding.is_rewritten, operation, finding.text, lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """`peak_bytes` is the most that the steps' results and computed operands hold at once on a device."""

    device: str
    operations: tuple[ExplainedOperation, ...]
    peak_bytes: int | None = None  # None with symbolic shapes
    rewrites: tuple[ExplainedRewrite, ...] = ()  # of `accelerate`

    def __repr__(self) -> str:
        if not self.operations:
            advice = "\nTo run plain JAX through jaxops, wrap the function in jaxops.accelerate."
            first = (
                f"On {self.device}: no jaxops primitive. Transposes, diagonals and plain sums are XLA's own."
            )
            return "\n".join([first, *map(str, self.rewrites)]) + advice * (not self.rewrites)
        steps = (f"{number}. {operation}" for number, operation in enumerate(self.operations, 1))
        flops, moved = (
            sum(getattr(x, name) * x.repeats for x in self.operations) for name in ("flops", "bytes")
        )
        peak = "" if self.peak_bytes is None else f", peak {_amount(self.peak_bytes, 'B')}"
        total = f"In all: {_amount(flops, 'flop')}, moves {_amount(moved, 'B')}{peak}"
        return "\n".join([f"On {self.device}:", *map(str, self.rewrites), *steps, total])


@dataclasses.dataclass(frozen=True)
class Site:
    """A primitive in a traced function, with the decision that lowering will make for it."""

    equation: Any
    operation: Operation
    decision: Decision
    callers: tuple[Any, ...] = ()  # the equations around it, outermost first


def _equations(jaxpr: Any, callers: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each equation of a jaxops primitive, with the equations around it."""
    for equation in jaxpr.eqns:
        if equation.primitive in OPERATIONS:
            yield equation, callers
        for inner in costs.bodies(equation):
            yield from _equations(inner, (*callers, equation))


def _is_array(leaf: Any) -> bool:
    """A SciPy array, `np.float32` and a count such as `ids.max() + 1` have a shape and a dtype too."""
    is_static = hasattr(leaf, "tocoo") or isinstance(leaf, type | np.integer | np.bool_)
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not is_static


def with_static_arguments(
    fn: Callable[..., Any], args: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`fn` as a function of the arrays in `args` alone, and those arrays."""
    arrays, rebuilt = arrays_apart(tuple(args), _is_array)
    return lambda *others: fn(*rebuilt(*others)), arrays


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
    if device is None:
        return devices.current_target()
    return devices.named_target(device) if isinstance(device, str) else devices.device_target(device)


def sites(jaxpr: Any, inputs: Sequence[Any], target: devices.Target) -> Iterator[Site]:
    for equation, callers in _equations(jaxpr):
        operation, params, result = OPERATIONS[equation.primitive], equation.params, equation.outvars[0].aval
        mesh = result.sharding.mesh  # type: ignore[attr-defined]
        shared_by = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        avals = [var.aval for var in equation.invars[: len(params["spec"].inputs)]]
        count = _placed_devices(inputs) if mesh.empty else shared_by
        yield Site(
            equation,
            operation,
            decide(
                operation, params["spec"], params["options"], avals, result, target, count, params["computed"]
            ),
            callers,
        )


def _describe(site: Site) -> ExplainedOperation:
    choice, partition = site.decision.choice, site.decision.partition
    problem, names = (
        site.decision.problem,
        "/".join(str(equation.source_info.name_stack) for equation in (*site.callers, site.equation)),
    )
    calls = re.findall(r'(?:einsum|matmul|tensordot)\("[^"]*"\)', names)
    plan = f"{problem}{' on each shard' if partition else ''}"
    tiles = None if choice.tiles is None else str(choice.tiles)
    return ExplainedOperation(
        site.operation.name,
        "".join(calls[-1:]),
        plan,
        choice.backend,
        tiles,
        choice.reason,
        flops=costs.flops(problem),
        bytes=costs.moved_bytes(problem),
        intermediate_bytes=problem.result.size * problem.result.dtype.itemsize,
        is_backward=re.search(r"\btranspose\(", names) is not None,
        repeats=math.prod(x.params["length"] for x in site.callers if x.primitive.name == "scan"),
    )


def explain(fn: Callable[..., Any], *args: Any, device: Any = None, **kwargs: Any) -> Explanation:
    """Each jaxops operation in `fn(*args, **kwargs)`, with its plan, cost, backend, tiles and their reason.

    Nothing runs, so arguments may be `jax.ShapeDtypeStruct`s. Those that are not arrays are static.
    `device` is a `jax.Device`, or a name such as "H100" or "cpu" that this machine need not have.

    >>> x, w = jax.ShapeDtypeStruct((64, 64, 32, 64), "float32"), jnp.ones((32, 16))
    >>> record = jaxops.explain(lambda x, w: jaxops.einsum("abcd,cm->dmba", x, w), x, w, device="H100")
    >>> record.operations[0].backend
    'triton'
    """
    target = target_of(device)
    with listening(target) as findings, devices.tracing_hypothetically(target.hypothetical):
        jaxpr, inputs = trace(lambda args, kwargs: fn(*args, **kwargs), (args, kwargs))
    operations = tuple(map(_describe, sites(jaxpr, inputs, target)))
    return Explanation(target.kind, operations, costs.peak_bytes(jaxpr), tuple(map(_explained, findings)))
