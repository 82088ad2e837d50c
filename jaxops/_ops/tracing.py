"""Trace a JAX function of scalars to a body."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._compat.versions import Origin, bind_equation, rule_origin
from jaxops._core.arrays import cast
from jaxops._ir.body import CAST, CONSTANT, OPERAND, Body, Call, Op, Ops, constant
from jaxops._ops.formulas import OPERATIONS, results_of

# On a scalar these change nothing, unless it is the dtype.
_CONVERSIONS = (CAST, "broadcast_in_dim", "reshape", "reduce_sum", "squeeze", "transpose", "copy", "reshard")
_CONVERSIONS += ("stage", "pvary", "device_put", "name", "sharding_constraint")  # type: ignore[assignment]
_INLINED = ("jit", "closed_call", "checkpoint", "remat2")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_BITCASTS = {(f"float{n}", f"int{n}"): "float_as_bits" for n in (32, 64)}
_BITCASTS |= {(f"int{n}", f"float{n}"): "bits_as_float" for n in (32, 64)}
# A custom rule is followed through the other rules that it uses, until it ends or repeats, or is this deep.
DEEPEST_RULE = 4
# The custom rules around what is being read, outermost first. None where derivatives do not matter.
Enclosing = tuple[Origin, ...] | None


class NotScalar(TypeError):
    """A function does something that no body can hold."""

    def __init__(self, what: str, operation: str = "", is_choice: bool = False) -> None:
        """`is_choice` marks an array of conditions, as `jnp.select` and `jnp.piecewise` make."""
        super().__init__(what)
        self.operation, self.is_choice = operation, is_choice


class _At(NamedTuple):
    """A value that depends on the function's arguments, by its position among the operations."""

    position: int


def table_name(equation: Any) -> str | None:
    """That of an elementwise equation in the tables of operations, if they have it."""
    name, params = equation.primitive.name, equation.params
    dtypes = [atom.aval.dtype for atom in equation.invars]
    if name == "round":
        return (
            "round_to_even"
            if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            else "round_away"
        )
    if name == "select_n":
        return name if len(dtypes) == 3 and dtypes[0] == jnp.bool_ else None
    if name == "add_any":
        return "add"
    if name == "exp" and params.get("accuracy") == lax.AccuracyMode.HIGHEST:
        return "closest_exp"
    if name == "bitcast_convert_type":
        return _BITCASTS.get((dtypes[0].name, equation.outvars[0].aval.dtype.name))
    is_plain = all(value is None for value in params.values()) and len(set(dtypes)) == 1
    return name if name == "jaxops_with_tangent_of" or (name in OPERATIONS and is_plain) else None


def _power(x: Any, y: int, **_: Any) -> Any:
    total = x if y else jnp.ones_like(x)
    for bit in f"{abs(y):b}"[1:]:
        total = total * total * x if bit == "1" else total * total
    return 1 / total if y < 0 else total


# Primitives that keep their own derivatives, and whose values need no row in the tables.
_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "integer_pow": _power,
    "polynomial": lambda x, *numbers, **_: functools.reduce(lambda total, c: total * x + c, numbers[::-1]),
    "square": lambda x, **_: x * x,
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
}


def _inner_jaxpr(equation: Any) -> Any:
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def _by_value(thing: Any) -> Hashable:
    """An equation's parameters, in which jaxprs are equal if they say the same."""
    if isinstance(thing, dict | list | tuple):
        return type(thing), *map(_by_value, sorted(thing.items()) if isinstance(thing, dict) else thing)
    if not hasattr(thing, "eqns"):
        return thing
    jaxpr, consts = getattr(thing, "jaxpr", thing), getattr(thing, "consts", ())
    if not all(isinstance(x, np.ndarray | np.generic) for x in consts):
        return thing
    made = [*jaxpr.constvars, *jaxpr.invars, *(var for equation in jaxpr.eqns for var in equation.outvars)]
    numbers = {var: number for number, var in enumerate(made)}

    def named(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (x.aval, np.asarray(x.val).tobytes()) if hasattr(x, "val") else numbers[x] for x in atoms
        )

    steps = tuple((x.primitive, _by_value(x.params), named(x.invars)) for x in jaxpr.eqns)
    return tuple(var.aval for var in made), tuple(x.tobytes() for x in consts), steps, named(jaxpr.outvars)


def _is_scalar(atoms: Sequence[Any]) -> bool:
    return not any(atom.aval.shape or jnp.issubdtype(atom.aval.dtype, jax.dtypes.extended) for atom in atoms)


class _Reader:
    """A value is an `_At`, or else is known outside the function."""

    def __init__(self, dtypes: Sequence[Any], enclosing: Enclosing = (), captures: bool = False) -> None:
        self.ops = Ops(Op(OPERAND, jnp.dtype(dtype).name, value=at) for at, dtype in enumerate(dtypes))
        self.arguments = list(map(_At, range(len(dtypes))))
        self.enclosing, self.captures = enclosing, captures
        self.captured: list[Any] = []

    def position(self, value: Any, dtype: Any) -> int:
        if isinstance(value, _At):
            return value.position
        if self.captures and isinstance(value, jax.Array):
            self.captured += [value] * (not any(value is other for other in self.captured))
            number = next(at for at, other in enumerate(self.captured) if other is value)
            return self.ops.add(Op(OPERAND, dtype.name, value=len(self.arguments) + number))
        if isinstance(value, jax.core.Tracer):
            raise NotScalar("a derivative rule in combine closes over a traced value; make it an argument")
        return self.ops.add(constant(value, dtype))

    def body(self, closed: Any) -> Body:
        results = self.read(closed, self.arguments)
        return self.ops.finished(
            *(self.position(x, aval.dtype) for x, aval in zip(results, closed.out_avals))
        )

    def read(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *inputs]))

        def value_of(atom: Any) -> Any:
            return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self.equation(equation, list(map(value_of, equation.invars)))))
        return list(map(value_of, jaxpr.outvars))

    def equation(self, equation: Any, values: Sequence[Any]) -> Sequence[Any]:
        name, is_scalar = equation.primitive.name, _is_scalar([*equation.invars, *equation.outvars])
        shown = equation.params["name"] if name == "jit" else name
        if equation.effects and name != "custom_lin":
            raise NotScalar(f"uses {shown}, which has a side effect")
        if not any(isinstance(value, _At) for value in values):
            if self.captures and any(isinstance(value, jax.Array) for value in values):
                return _outside(equation, values)
            if name in _CONVERSIONS and is_scalar:
                return [np.asarray(values[0]).astype(equation.outvars[0].aval.dtype)]
            if not is_scalar:
                return _outside(equation, values)
        is_table = [not isinstance(x, _At) and bool(np.shape(x)) for x in values]
        is_traced_array = any(isinstance(x, jax.core.Tracer) and x.shape for x in values)
        if is_traced_array or not _is_scalar(
            [*equation.outvars, *(x for x, y in zip(equation.invars, is_table) if not y)]
        ):
            largest = max((atom.aval for atom in (*equation.invars, *equation.outvars)), key=lambda x: x.ndim)
            raise NotScalar(f"uses {shown} on {largest.str_short()}", shown, largest.dtype == jnp.bool_)
        if name in _INLINED:
            try:
                return self.read(_inner_jaxpr(equation), values)
            except NotScalar:  # what a library's function does inside is its own affair
                pass
        pairs = zip(values, equation.invars, is_table)
        arguments = tuple(self.position(x, atom.aval.dtype) for x, atom, is_whole in pairs if not is_whole)
        dtypes = [var.aval.dtype.name for var in equation.outvars]
        if name in _CONVERSIONS and is_scalar and len(arguments) == 1:
            first = self.ops[arguments[0]]
            if first.name == CONSTANT:
                return [_At(self.ops.add(constant(first.number, dtypes[0])))]
            return [_At(self.ops.cast(arguments[0], dtypes[0]))]
        if is_scalar and (listed := table_name(equation)):
            return [_At(self.ops.add(Op(listed, dtypes[0], arguments)))]
        calls = self._calls(equation, {at: np.asarray(values[at]) for at, x in enumerate(is_table) if x})
        shown += " in this form" * (shown in OPERATIONS)
        return [_At(self.ops.add(Op(shown, dtype, arguments, call))) for dtype, call in zip(dtypes, calls)]

    def _calls(self, equation: Any, tables: dict[int, np.ndarray]) -> list[Call]:
        """One for each result. `tables` holds the operands that are constant arrays."""
        name, avals = equation.primitive.name, [atom.aval for atom in equation.invars]
        dtypes = [aval.dtype for at, aval in enumerate(avals) if at not in tables]

        def function(*scalars: Any) -> Sequence[Any]:
            given = map(cast, scalars, dtypes)
            return bind_equation(
                equation, [tables[at] if at in tables else next(given) for at in range(len(avals))]
            )

        inners: list[Any] = [None] * len(equation.outvars)
        key: Hashable = (name, *dtypes, *((x.shape, x.tobytes()) for x in tables.values()))
        if name in _SPELLED_OUT:
            inners = [traced(functools.partial(_SPELLED_OUT[name], **equation.params), dtypes)]
        if name == "custom_lin" or (name in CUSTOM and tables):
            key = object()
        elif name in CUSTOM:
            key, inners = self._custom(equation, function, dtypes) or (object(), inners)
        else:
            key = (key, _by_value(equation.params))
        return [Call(key, function, at, inner) for at, inner in enumerate(inners)]

    def _custom(self, equation: Any, function: Any, dtypes: list[Any]) -> tuple[Hashable, list[Body]] | None:
        """Rules are told apart by what they trace to, since each call may define its own."""
        reader, results = _Reader(dtypes, None), [var.aval.dtype for var in equation.outvars]
        try:
            values = reader.read(_inner_jaxpr(equation), reader.arguments)
        except NotScalar:
            return None
        inners = [reader.ops.finished(reader.position(*pair)) for pair in zip(values, results)]

        name, own = equation.primitive.name, rule_origin(equation)
        if self.enclosing is None or own in self.enclosing:  # a rule that uses itself adds nothing new
            return (name, *inners, self.enclosing and self.enclosing.index(own)), inners
        if (
            len(self.enclosing) == DEEPEST_RULE
        ):  # from here on only the very same functions are known to agree
            return (name, *inners, own), inners

        def pulled_back(*scalars: Any) -> list[Any]:
            values, pull = jax.vjp(lambda *x: list(function(*x)), *scalars[: len(dtypes)])
            return [x for x in (*values, *pull([*scalars[len(dtypes) :]])) if x.dtype != jax.dtypes.float0]

        try:
            return (name, *inners, traced(pulled_back, [*dtypes, *results], (*self.enclosing, own))), inners
        except Exception:  # whatever a rule raises is for the day on which it is used
            return object(), inners


def _outside(equation: Any, values: Sequence[Any]) -> Sequence[Any]:
    """The results of an equation that reads no argument of the function."""
    if any(isinstance(value, jax.Array) for value in values) and _is_scalar(equation.outvars):
        return bind_equation(equation, values)
    with jax.ensure_compile_time_eval():
        results = bind_equation(equation, values)
    return [x if isinstance(x, jax.core.Tracer) else np.asarray(x) for x in results]


def _as_one_call(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*scalars: Any) -> Any:
        return function(*scalars)

    call.__name__ = name
    return jax.jit(call)


def _staged(function: Callable[..., Any], scalars: Sequence[Any]) -> Any:
    """The jaxpr and the result's type."""
    with jax.disable_jit(False):  # a library's function must show as one equation
        # A new function each time, or JAX would keep a trace that holds what the closure held before.
        return jax.make_jaxpr(functools.partial(function), return_shape=True)(*scalars)


def traced(function: Callable[..., Any], dtypes: Sequence[Any], enclosing: Enclosing = ()) -> Body:
    """`function` takes a scalar of each dtype, and gives one or several of one dtype."""
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    try:
        return _Reader(dtypes, enclosing).body(_staged(function, scalars)[0])
    except NotScalar as fault:  # the gradient of a loop keeps an array
        return _Reader(dtypes, enclosing).body(_staged(_as_one_call(function, fault.operation), scalars)[0])


class Closure(NamedTuple):
    """The body's operands are the function's arguments, and then the scalars that it closes over."""

    body: Body
    captured: list[Any]
    weak_type: bool


def _closure(function: Callable[..., Any], avals: Sequence[Any]) -> Closure:
    scalars = [jax.ShapeDtypeStruct((), aval.dtype, weak_type=aval.weak_type) for aval in avals]
    closed, result = _staged(function, scalars)
    reader = _Reader([aval.dtype for aval in avals], captures=True)
    results = reader.read(closed, reader.arguments)
    if not isinstance(result, jax.ShapeDtypeStruct) or result.shape:
        raise NotScalar(f"returns {jax.tree.map(lambda x: f'{x.dtype}{list(x.shape)}', result)}")
    body = reader.ops.finished(reader.position(results[0], result.dtype))
    return Closure(body, reader.captured, closed.out_avals[0].weak_type)


def closure_of(function: Callable[..., Any], avals: Sequence[Any]) -> Closure:
    """`function` is the user's. It takes an element of each array that `avals` describe."""
    try:
        return _closure(function, avals)
    except NotScalar as fault:
        if fault.is_choice:
            with contextlib.suppress(NotScalar):
                return _closure(_as_one_call(function, "select"), avals)
        raise


def composed(function: Callable[..., Any], count: int, *bodies: Body) -> Body:
    """`function` of the results of some bodies, which read the same `count` factors."""
    dtypes = functools.reduce(dict.__or__, (body.operands for body in bodies))

    def whole(*factors: Any) -> Any:
        return function(*(result for body in bodies for result in results_of(body, factors)))

    return traced(whole, [dtypes.get(at, bool) for at in range(count)])
