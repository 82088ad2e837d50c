"""Choose the rewrites of a jaxpr, last equation first, and run it with them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._compat.versions import as_if_called_from, bind_equation, bind_with_rules, with_jaxpr
from jaxops._core.arrays import with_weak_type
from jaxops._core.devices import Target
from jaxops._core.options import current_options
from jaxops._core.sharding import varying_like
from jaxops._ops.tracing import CUSTOM
from jaxops._rewrite import reductions
from jaxops._rewrite.contractions import contraction
from jaxops._rewrite.graph import Node, Policy, Value, graph_of
from jaxops._rewrite.regions import NotRewritten
from jaxops._rewrite.rewrites import SIZEABLE, Rewrite, Situation
from jaxops._rewrite.softmax import softmax_shift
from jaxops._rewrite.survey import Survey, gather_refusal
from jaxops._rewrite.tracing import TracedCall, traced_call

# A rule gives a rewrite, raises `NotRewritten` with a reason, or gives None if it has nothing to say.
RULES: dict[str, Callable[[Node, Situation], Rewrite | None]] = {
    **dict.fromkeys(("scatter-add", "scatter-max", "scatter-min"), reductions.scatter),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), reductions.reduce),
    **dict.fromkeys(("dot_general", "transpose"), contraction),
    "gather": softmax_shift,
}
# The primitives that are looked into, with their parameters that hold programs.
BODIES = {
    **dict.fromkeys(("jit", "scan", "remat2", "checkpoint", "shard_map"), ("jaxpr",)),
    **dict.fromkeys((*CUSTOM, "closed_call"), ("call_jaxpr",)),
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
    if node.is_saved:
        return "the policy of a checkpoint saves it, and would not know a kernel"
    if not node.is_ordinary:
        return "its arrays are sharded, empty or of symbolic shape"
    if node.name == "gather":
        return gather_refusal(node) or "its result is stored in any case, or XLA fuses it with what follows"
    return "only scatters that add or take an extreme are rewritten"


class Program:
    """A jaxpr, and what is to be done with each equation that is still needed."""

    def __init__(self, closed: Any, target: Target, policy: Policy = None) -> None:
        self.graph, self.target, self.policy = graph_of(closed, policy, opens_all=False), target, policy
        survey = Survey(self.graph)
        if survey.note_stored(self._choose(survey)):
            self._choose(survey)

    def _choose(self, survey: Survey) -> set[Value]:
        """Gives the values that are stored."""
        self.findings: list[Finding] = []
        self._steps: list[tuple[Node, Rewrite | dict[str, Any]]] = []
        needed = set(self.graph.outputs)
        situation = Situation(survey, needed, self.target, current_options())
        for node in reversed(self.graph.nodes):
            if node.equation.effects or not needed.isdisjoint(node.outputs):
                rewrite = self._rewrite(node, situation)
                self._steps.append((node, rewrite or self._bodies(node)))
                needed.update((rewrite or node).inputs)
        self._steps.reverse()
        self.findings.reverse()
        return needed

    @property
    def is_changed(self) -> bool:
        return any(finding.is_rewritten for finding in self.findings)

    def _rewrite(self, node: Node, situation: Situation) -> Rewrite | None:
        rewrite, reason = None, None
        try:
            rewrite = RULES[node.name](node, situation) if node.name in RULES and node.is_ordinary else None
        except NotRewritten as left:
            reason = str(left)
        if rewrite:
            situation.survey.note_computed(rewrite.nodes)
            self.findings.append(Finding(rewrite.summary, rewrite.nodes, True))
        elif _is_notable(node):
            self.findings.append(Finding(reason or _default_reason(node), [node], False))
        return rewrite

    def _bodies(self, node: Node) -> dict[str, Any]:
        """The programs inside it, for each parameter in which one has changed."""
        changed = {}
        for name in BODIES.get(node.name, ()):
            policy = node.params.get("policy") or self.policy
            programs = [_inner(each, self.target, policy) for each in _as_tuple(node.params[name])]
            self.findings += [finding for program in programs for finding in program.findings][::-1]
            if any(program.is_changed for program in programs):
                changed[name] = programs
        return changed

    @functools.cached_property
    def _closed(self) -> Any:
        # Inside a jit, any new constants stay out of the way of the primitive that holds this.
        return jax.make_jaxpr(jax.jit(lambda *arrays: self(*arrays)))(*(x.aval for x in self.graph.inputs))

    def _rule(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: run(traced_call(rule, arguments, {}), self.target, [])

    def _bind(self, node: Node, bodies: dict[str, Any], operands: Sequence[Any]) -> Sequence[Any]:
        params = node.params
        if node.name == "shard_map" and bodies:
            settings = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
            inner = bodies["jaxpr"][0]
            return jax.shard_map(
                lambda *x: tuple(inner(*x)), axis_names=params["newly_manual_axes"], **settings
            )(*operands)
        changes = {}
        for name, programs in bodies.items():
            pairs = zip(_as_tuple(params[name]), programs)
            jaxprs = tuple(with_jaxpr(old, new._closed) if new.is_changed else old for old, new in pairs)
            changes[name] = jaxprs if isinstance(params[name], tuple) else jaxprs[0]
        equation = node.equation.replace(params=params | changes) if changes else node.equation
        if changes and node.name in CUSTOM:  # a derivative runs the rules, and not the function
            return bind_with_rules(equation, operands, self._rule)
        return bind_equation(equation, operands)

    def __call__(self, *arguments: Any) -> list[Any]:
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


def _as_tuple(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


# JAX compiles once for each inner jaxpr that it has cached, so each gets the same rewritten one every time.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()


def _inner(closed: Any, target: Target, policy: Policy) -> Program:
    known, key = _programs.setdefault(closed, {}), (target, current_options(), id(policy))
    if key not in known:
        known[key] = Program(closed, target, policy)
    return known[key]


def run(function: TracedCall, target: Target, findings: list[Finding]) -> Any:
    """Its result. What was found on the way is added to `findings`."""
    closed, program = function.closed, Program(function.closed, target)
    findings += program.findings
    unchanged = functools.partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts)
    results = (program if program.is_changed else unchanged)(*function.arrays)
    return function.result_of(*(x if isinstance(x, jax.Array) else jnp.asarray(x) for x in results))
