"""What becomes of a result: XLA may never store what it fuses into a consumer, and a kernel always does."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

from jaxops._core.producers import OWN_STORING, STORING, VIEWS

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "shard_map")
# On a CPU, XLA reads a scatter's updates from memory too.
_READING_MEMORY = (*STORING, *OWN_STORING, "jaxops_gather", "jaxops_softmax", "scatter-add", "scatter-max")
_ELEMENTWISE = (
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "select_n", "square", "integer_pow"),
    *("exp", "log", "log1p", "tanh", "logistic", "erf", "sqrt", "rsqrt", "sin", "cos"),
)
LONGEST_CHAIN = 32


class Fate(enum.Enum):
    STORED = "it is stored in any case"
    OVERWRITTEN = "elementwise work turns it, in place, into something that is stored"
    UNKNOWN = "XLA may fuse it with what follows, and never store it"


def inner_jaxpr(equation: Any) -> Any:
    """The body of an equation that is a mere call, which XLA inlines, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    return getattr(body, "jaxpr", body)


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """A jaxpr, and the equation of an outer one that holds it. Variables are known by their `id`."""

    jaxpr: Any
    caller: Any = None
    outer: "Scope | None" = None

    @functools.cached_property
    def producers(self) -> dict[int, Any]:
        return {id(result): equation for equation in self.jaxpr.eqns for result in equation.outvars}

    @functools.cached_property
    def uses(self) -> dict[int, list[Any]]:
        uses: dict[int, list[Any]] = {}
        for equation in self.jaxpr.eqns:
            for operand in dict.fromkeys(map(id, equation.invars)):
                uses.setdefault(operand, []).append(equation)
        return uses

    def is_argument(self, variable: Any) -> bool:
        """Whether the whole program was given it, and may not overwrite it."""
        if not (found := _positions(variable, self.jaxpr.invars)) or self.outer is None:
            return bool(found)
        if inner_jaxpr(self.caller) is None:
            return False
        is_donated = self.caller.params.get("donated_invars", [False] * len(self.jaxpr.invars))[found[0]]
        return not is_donated and self.outer.is_argument(self.caller.invars[found[0]])

    def _heir(self, equation: Any) -> Any:
        """The operand whose memory an elementwise result takes over. There can be only one."""
        result = equation.outvars[0].aval
        for operand in equation.invars:
            producer = self.producers.get(id(operand))
            is_spread = producer is not None and producer.primitive.name == "broadcast_in_dim"
            if (operand.aval.shape, operand.aval.dtype) == (result.shape, result.dtype) and not is_spread:
                return operand
        return None

    def _fate_in(self, equation: Any, variable: Any, steps: int) -> Fate:
        name = equation.primitive.name
        if name in _READING_MEMORY:
            return Fate.STORED
        if name in VIEWS:
            return self.fate(equation.outvars[0], steps)
        if body := inner_jaxpr(equation):
            return Scope(body, equation, self).fate(
                body.invars[_positions(variable, equation.invars)[0]], steps
            )
        is_heir = name in _ELEMENTWISE and self._heir(equation) is variable
        is_kept = is_heir and self.fate(equation.outvars[0], steps) is not Fate.UNKNOWN
        return Fate.OVERWRITTEN if is_kept else Fate.UNKNOWN

    def fate(self, variable: Any, steps: int = LONGEST_CHAIN) -> Fate:
        uses = self.uses.get(id(variable), [])
        if not steps:
            return Fate.UNKNOWN
        # Following every use of every use could take exponential time.
        fates = [self._fate_in(use, variable, (steps - 1) // len(uses)) for use in uses]
        for at in _positions(variable, self.jaxpr.outvars):
            is_passed = self.outer is not None and inner_jaxpr(self.caller) is not None
            fates.append(
                self.outer.fate(self.caller.outvars[at], steps - 1)
                if self.outer and is_passed
                else Fate.STORED
            )
        return Fate.STORED if Fate.STORED in fates else fates[0] if len(fates) == 1 else Fate.UNKNOWN


def _positions(variable: Any, variables: Sequence[Any]) -> list[int]:
    return [at for at, other in enumerate(variables) if other is variable]


def fate_when_lowered(module_context: Any, nest: Sequence[tuple[Any, Any]]) -> Fate:
    """`nest` holds each jaxpr being lowered, outermost first, and the equation that it has reached."""
    known, scope, caller = module_context.cached_primitive_lowerings.setdefault(__name__, {}), None, None
    for jaxpr, equation in nest:
        scope, caller = (
            known.setdefault((id(jaxpr), id(caller), scope), Scope(jaxpr, caller, scope)),
            equation,
        )
    return scope.fate(caller.outvars[0]) if scope and caller else Fate.UNKNOWN
