"""What depends on the versions installed."""

import importlib.metadata
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax._src import linear_util, source_info_util
from jax._src.ad_checkpoint import remat_p

# Importing `jax.extend` would load Pallas.
if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:
    Primitive = type(jax.lax.add_p)

__all__ = ["Primitive", "remat_p"]  # beside what is defined here


def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def mosaic_interpreter_state() -> ModuleType:
    """No public name clears Mosaic GPU's interpreter after a fault, or reads jax 0.11's verdict on races."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    return gpu_callbacks


def bind_equation(equation: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of an equation of a jaxpr, on other operands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def bind_with_rules(equation: Any, operands: Sequence[Any], wrap: Callable[..., Any]) -> Sequence[Any]:
    """`bind_equation` for a custom derivative, with `wrap` around each of its rules."""
    params = equation.primitive.get_bind_params(equation.params)
    function, *rules = params["subfuns"]
    wrapped = (linear_util.wrap_init(wrap(rule.call_wrapped), debug_info=rule.debug_info) for rule in rules)
    with equation.ctx.manager:
        return equation.primitive.bind(*operands, **params | {"subfuns": (function, *wrapped)})


# The closures in which JAX stages a rule or binds it again, each with its variable that holds the rule.
_RULE_HOLDERS = {
    "memoized": "fn",
    "jvp_jaxpr_thunk": "jvp",
    "jvp": "jvp_jaxpr_fun",
    "fwd_jaxpr_from_zeros": "fwd",
    "fwd": "fwd_jaxpr_thunk",
}


class Origin(NamedTuple):
    """Two equations with custom derivatives have the same rules if these are equal."""

    functions: tuple[Any, ...]
    arguments: tuple[Any, ...]  # their types, their trees, and the values of those that are static


def _as_key(value: Any) -> Any:
    try:
        return hash(value), repr(value), value  # 1 and 1.0 are equal, and so are 0.0 and -0.0
    except TypeError:
        return object()


def _unwrapped(rule: Any, arguments: list[Any]) -> Any:
    for transform, given in getattr(rule, "transforms", ()):
        arguments += [x for x in given if isinstance(x, jax.tree_util.PyTreeDef)]
        if transform.__name__ in ("_prepend_static_args", "_argnums_partial"):
            arguments += [_as_key(getattr(x, "val", x)) for x in given[-1]]
    function = getattr(rule, "f", rule)
    if inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("jax._src"):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if cell := cells.get(_RULE_HOLDERS.get(function.__name__, "")):
            return _unwrapped(cell.cell_contents, arguments)
    return getattr(function, "jaxops_origin", None) or _as_key(function)


def rule_origin(equation: Any) -> Origin:
    """The user's own functions, which JAX wraps anew in every trace.

    A wrapper that is not known here only makes equal rules look different. A rule that stands in for
    another has that one's origin as its `jaxops_origin`.
    """
    arguments = [atom.aval for atom in equation.invars]
    rules = (x for x in equation.params.values() if isinstance(x, linear_util.WrappedFun))
    return Origin(tuple(_unwrapped(rule, arguments) for rule in rules), tuple(arguments))


def with_jaxpr(old: Any, closed: Any) -> Any:
    """A closed jaxpr that has no constants, as whichever kind `old` is. Later versions have only one."""
    return closed if type(closed) is type(old) else closed.jaxpr


def as_if_called_from(equations: Sequence[Any]) -> Any:
    """A context in which new equations get the source lines and the names of these, outermost first."""
    names = source_info_util.current_name_stack()
    for equation in equations:
        names += equation.source_info.name_stack
    return source_info_util.user_context(equations[-1].source_info.traceback, name_stack=names)


def source_line(equations: Sequence[Any]) -> str | None:
    """The innermost line outside JAX that made the last of some nested equations, as "file:line"."""
    # A cached inner trace keeps the lines of its first caller, so a function of JAX is placed by its call.
    inner = (at for at, x in enumerate(equations[:-1]) if _is_from_jax(x.params["jaxpr"]))
    frame = source_info_util.user_frame(equations[next(inner, -1)].source_info.traceback)
    return frame and f"{frame.file_name}:{frame.start_line}"


def _is_from_jax(closed: Any) -> bool:
    return not source_info_util.is_user_filename(closed.jaxpr.debug_info.func_filename or "")


def producer_of(value: Any) -> tuple[str, Any] | None:
    """For a value in a program that is being traced, the name of the primitive that made it and its operands.

    An argument or a constant has the name "". Any other value, such as one of an eager call, gives None.
    """
    while isinstance(value, jax.core.Tracer):
        if hasattr(type(value), "parent"):
            equation: Any = value.parent
            return (equation.primitive.name, equation.in_tracers) if equation else ("", ())
        value = getattr(value, "primal", getattr(value, "val", None))  # under grad, jet or vmap
    return None


def vmaps_over(value: Any) -> dict[int, Any]:
    """The size of each vmap that maps a value, by a number that is its own for as long as it runs."""
    found = {}
    while isinstance(value, jax.core.Tracer):
        tracer: Any = value
        if hasattr(type(tracer), "batch_dim") and tracer.batch_dim is not None:
            found[id(tracer._trace.tag)] = tracer.val.shape[tracer.batch_dim]
        value = getattr(tracer, "primal", getattr(tracer, "val", None))
    return found
