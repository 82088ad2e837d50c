"""Choose the rewrites of a jaxpr, last equation first, and run it with them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._compat.versions import as_if_called_from, bind_equation, with_jaxpr
from jaxops._core.arrays import with_weak_type
from jaxops._core.devices import Target
from jaxops._core.options import current_options
from jaxops._core.sharding import varying_like
from jaxops._rewrite import reductions
from jaxops._rewrite.contractions import contraction
from jaxops._rewrite.graph import Node, Value, graph_of
from jaxops._rewrite.regions import Left
from jaxops._rewrite.rewrites import SIZEABLE, Rewrite, Situation
from jaxops._rewrite.softmax import softmax_shift
from jaxops._rewrite.survey import Survey, gather_refusal

# A rule gives a rewrite, raises `Left` with its reason for none, or gives None if it has nothing to say.
RULES: dict[str, Callable[[Node, Situation], Rewrite | None]] = {
    **dict.fromkeys(("scatter-add", "scatter-max", "scatter-min"), reductions.scatter),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), reductions.reduce),
    **dict.fromkeys(("dot_general", "transpose"), contraction),
    "gather": softmax_shift,
}
# The primitives that are looked into, with their parameters that hold programs.
BODIES = {
    **dict.fromkeys(("jit", "scan", "remat2", "checkpoint", "shard_map"), ("jaxpr",)),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call"), ("call_jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}


class Finding(NamedTuple):
    """A rewrite, or an equation that was left."""

    text: str
    nodes: Sequence[Node]
    is_rewritten: bool


def _is_notable(node: Node) -> bool:
    is_kind = node.name in ("gather", "dot_general") or node.name.startswith("scatter")
    sizes = (value.size for value in (node.result, *node.inputs[node.name == "gather" :])) if is_kind else ()
    return any(not isinstance(size, int) or size >= SIZEABLE for size in sizes)


def _default_reason(node: Node) -> str:
    if not node.is_ordinary:
        return "its arrays are sharded, empty or of symbolic shape"
    if node.name == "gather":
        return gather_refusal(node) or "its result is stored in any case, or XLA fuses it with what follows"
    return "only scatters that add or take an extreme are rewritten"


class Program:
    """A jaxpr, and what is to be done with each equation that is still needed."""

    def __init__(self, closed: Any, target: Target) -> None:
        self.closed, self.graph = closed, graph_of(closed)
        self.findings: list[Finding] = []
        self._steps: list[tuple[Node, Rewrite | dict[str, Any]]] = []
        needed = set(self.graph.outputs)
        situation = Situation(Survey(self.graph), needed, target, current_options())
        for node in reversed(self.graph.nodes):
            if node.equation.effects or not needed.isdisjoint(node.outputs):
                rewrite = self._rewrite(node, situation)
                self._steps.append((node, rewrite or self._bodies(node, target)))
                needed.update((rewrite or node).inputs)
        self._steps.reverse()
        self.findings.reverse()

    @property
    def is_changed(self) -> bool:
        return any(finding.is_rewritten for finding in self.findings)

    def _rewrite(self, node: Node, situation: Situation) -> Rewrite | None:
        rewrite, reason = None, None
        try:
            rewrite = RULES[node.name](node, situation) if node.name in RULES and node.is_ordinary else None
        except Left as left:
            reason = str(left)
        if rewrite:
            self.findings.append(Finding(rewrite.summary, rewrite.nodes, True))
        elif _is_notable(node):
            self.findings.append(Finding(reason or _default_reason(node), [node], False))
        return rewrite

    def _bodies(self, node: Node, target: Target) -> dict[str, Any]:
        """The programs inside it, for each parameter in which one has changed."""
        changed = {}
        for name in BODIES.get(node.name, ()):
            given = node.params[name]
            programs = [Program(each, target) for each in (given if isinstance(given, tuple) else [given])]
            self.findings += [finding for program in programs for finding in program.findings][::-1]
            if any(program.is_changed for program in programs):
                changed[name] = programs
        return changed

    def _traced_again(self) -> Any:
        if not self.is_changed:
            return self.closed
        # Inside a jit, any new constants stay out of the way of the primitive that holds this.
        closed = jax.make_jaxpr(jax.jit(lambda *arrays: self(*arrays)))(*(x.aval for x in self.graph.inputs))
        return with_jaxpr(self.closed, closed)

    @staticmethod
    def _bind(node: Node, bodies: dict[str, Any], operands: Sequence[Any]) -> Sequence[Any]:
        params = node.params
        if node.name == "shard_map" and bodies:
            settings = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
            inner = bodies["jaxpr"][0]
            return jax.shard_map(
                lambda *x: tuple(inner(*x)), axis_names=params["newly_manual_axes"], **settings
            )(*operands)
        changes = {}
        for name, programs in bodies.items():
            jaxprs = tuple(program._traced_again() for program in programs)
            changes[name] = jaxprs if isinstance(params[name], tuple) else jaxprs[0]
        return bind_equation(
            node.equation.replace(params=params | changes) if changes else node.equation, operands
        )

    def __call__(self, *arguments: Any) -> list[Any]:
        if not self.is_changed:
            jaxpr = getattr(self.closed, "jaxpr", self.closed)
            return jax.core.eval_jaxpr(jaxpr, getattr(self.closed, "consts", ()), *arguments)
        known = dict(zip(self.graph.inputs, arguments))
        last_reads = {x: at for at, (node, step) in enumerate(self._steps) for x in _inputs(node, step)}

        def read(value: Value) -> Any:
            return known.get(value, value.constant)

        for at, (node, step) in enumerate(self._steps):
            with as_if_called_from([*node.callers, node.equation]):
                if isinstance(step, Rewrite):
                    aval = node.result.aval
                    known[node.result] = varying_like(with_weak_type(step.emit(read), aval.weak_type), aval)
                else:
                    known.update(zip(node.outputs, self._bind(node, step, list(map(read, node.inputs)))))
            for value in _inputs(node, step):  # an eager call frees each array after its last use
                if last_reads[value] == at and None not in value.users:
                    known.pop(value, None)
        return list(map(read, self.graph.outputs))


def _inputs(node: Node, step: Rewrite | dict[str, Any]) -> Sequence[Value]:
    return step.inputs if isinstance(step, Rewrite) else node.inputs
