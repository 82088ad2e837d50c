"""Tracing `combine=f`: what is refused, what the kernels lack, and which functions are equal."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import jaxops
from tests.support.backends import Backend, abstract, assert_close
from tests.support.function_layers import (
    PAIRS,
    SIZES,
    SMOOTH,
    check,
    clipping,
    gradient_of,
    steeper,
    steps_of,
)
from tests.support.function_oracle import Layer, with_gradients


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: jnp.stack([x, y]).sum(), r"uses (broadcast_in_dim|stack) on float32\["),
        (lambda x, y: x * jnp.ones(3), r"uses mul on float32\[3\]"),
        (lambda x, y: (x, y), r"returns \('float32\[\]', 'float32\[\]'\)"),
        (lambda x, y: None, "returns None"),
        (lambda x, y: jnp.ones(2), r"returns float32\[2\]"),
        (lambda x, y: jax.debug.print("{}", x) or y, "uses debug_.*side effect"),
        (lambda x: x, "combine gets 2 scalars"),
    ],
)
def test_what_is_not_scalar_is_refused_by_name(function, message):
    with pytest.raises(TypeError, match=message):
        jaxops.einsum("i,j->i", np.ones(2), np.ones(3), combine=function)


def test_a_choice_among_many_works_without_jit():
    with jax.disable_jit():
        found = jax.eval_shape(PAIRS.but(function=LACKED["select"]).ours, abstract((5, 4)), abstract((3, 4)))
    assert found.shape == (5, 3)


def test_other_refusals():
    x = np.ones(2)
    with pytest.raises(ValueError, match="a path cannot order"):
        jaxops.einsum("i,j->", x, x, combine=jnp.add, optimize=[(0, 1)])
    for keywords in ({"combine": jnp.add, "reduction": "max"}, {"combine": "min"}):
        with pytest.raises(TypeError, match="complex numbers have no order"):
            jaxops.einsum("i,j->", x, x * 1j, **keywords)


LACKED = {
    "lgamma": lambda a, b: special.gammaln(abs(a) + 1) * jnp.sin(b),
    "cond": lambda a, b: lax.cond(a > b, jnp.sin, jnp.cos, a * b),
    "scan": lambda a, b: lax.scan(lambda x, _: (jnp.sin(x + b), None), a, length=3)[0],
    "interp": lambda a, b: jnp.interp(a * b, np.float32([-1, 0, 2]), np.float32([3, -1, 1])),
    "select": lambda a, b: jnp.select([a > 1, b > 0], [a * b, a - b], b),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("name", LACKED)
def test_an_operation_that_kernels_lack_runs_on_xla(rng, name, reduction):
    Backend.or_skip("llvm")
    layer = SMOOTH.but(function=LACKED[name], reduction=reduction)
    check(Backend("xla"), layer, layer.data(rng))
    large = PAIRS.but(function=LACKED[name]).ours, abstract((512, 64)), abstract((512, 64))
    (step,) = steps_of(*large)
    assert step.backend == "xla" and f"the kernels have no {name}" in step.reason.replace(" _", " ")


def test_xla_takes_the_terms_in_chunks():
    function, x = gradient_of(PAIRS.but(function=LACKED["lgamma"]).ours), abstract((512, 64))
    with jaxops.options(backend="xla"):
        memory = jax.jit(function).lower(x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 512 * 512 * 64 * 4 / 4


def _named(module, names):
    return {f"{module.__name__}.{name}": getattr(module, name) for name in names.split()}


IN_KERNELS = {
    **_named(jnp, "abs arctan2 cbrt ceil copy cos deg2rad exp exp2 expm1 fabs floor floor_divide fmax fmin"),
    **_named(jnp, "fmod heaviside hypot isfinite isinf isnan log log10 log1p logaddexp logaddexp2 mod"),
    **_named(jnp, "logical_xor maximum nan_to_num power reciprocal rint round sign sin sinc sqrt square tan"),
    **_named(jnp, "tanh trunc isclose float_power"),
    **_named(jax.nn, "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6"),
    **_named(jax.nn, "selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus"),
    **_named(special, "entr erf erfc expit logit xlog1py xlogy"),
}
ON_XLA = {
    **_named(
        jnp, "arccos arccosh arcsin arcsinh arctan arctanh cosh sinh copysign i0 nextafter signbit angle"
    ),
    **_named(special, "betaln digamma erfinv exp1 expi gamma gammainc gammaln i0e i1 ndtri spence zeta"),
    **_named(special, "kl_div log_ndtr ndtr rel_entr"),
    **_named(jnp, "log2"),
}
BINARY = "arctan2 floor_divide fmax fmin fmod heaviside hypot logaddexp logaddexp2 mod logical_xor maximum "
BINARY += "power isclose float_power kl_div rel_entr xlog1py xlogy copysign nextafter betaln gammainc zeta"


def _of_two(name):
    function = (IN_KERNELS | ON_XLA)[name]
    return function if name.rpartition(".")[2] in BINARY.split() else lambda a, b: function(a * b)


def _trace_of(function):
    """A part of the program that is the same object only where jit has not traced it again."""
    x = abstract((41,))
    program = jax.make_jaxpr(functools.partial(jaxops.einsum, "i,j->i", combine=function))(x, x)
    return [equation.params["spec"] for equation in program.eqns if "spec" in equation.params][-1]


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", IN_KERNELS | ON_XLA)
def test_the_elementwise_functions_of_jax_trace(name):
    Backend.or_skip("llvm")
    (step,) = steps_of(
        functools.partial(jaxops.einsum, "i,j->i", combine=_of_two(name)), *[abstract((1000,))] * 2
    )
    assert name in ON_XLA or "the kernels have no" not in step.reason
    # A custom rule with arrays inside cannot be compared.
    assert name.endswith(("zeta", "exp1")) or _trace_of(_of_two(name)) is _trace_of(_of_two(name))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", [name for name in IN_KERNELS | ON_XLA if not name.endswith("nextafter")])
def test_the_elementwise_functions_of_jax_keep_their_derivatives(rng, name):
    layer = Layer("i,j->i", SIZES, lambda a, b: 1.0 * _of_two(name)(a, b))
    start = 1.1 if name.endswith(("arccosh", "zeta")) else 0.1
    data = [rng.uniform(start, start + 0.8, size).astype(np.float32) for size in (5, 14)]
    if name.endswith(("zeta", "gammainc")):  # JAX lacks a derivative, or takes long to compile it
        return check(Backend("xla"), layer, data, lambda f: f)
    found = (Backend("xla") if name in ON_XLA else Backend.or_skip("llvm")).run(
        with_gradients(layer.ours), *data
    )
    assert_close(found, jax.jit(with_gradients(layer.plain))(*data))


def _steeper_at(order, factor):
    """The sine, whose derivative of this order is the first to be multiplied by `factor`."""
    if order == 1:
        return steeper(factor)
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda x, moves: (jnp.sin(*x), _steeper_at(order - 1, factor)(x[0] + np.pi / 2) * moves[0]))
    return sine


def _with_static(factor):
    scaled = jax.custom_vjp(lambda _, x: x, nondiff_argnums=(0,))
    scaled.defvjp(lambda n, x: (scaled(n, x), None), lambda n, _, cotangent: (n * cotangent,))
    return functools.partial(scaled, factor)


def _shifted_by_its_rule(shift):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda x, moves: (x[0] + shift, moves[0]))
    return identity


MAKERS = {
    "a constant": lambda n: lambda a, b: a * b + n,
    "the sign of 0": lambda n: lambda a, b: a * b + (0.0, -0.0)[n - 2],
    "relu": lambda n: lambda a, b: jax.nn.relu(a - n * b),
    "an exponent": lambda n: lambda a, b: (a - b) ** n,
    "an order": lambda n: lambda a, b: a - b if n == 2 else b - a,
    "a custom_jvp": lambda n: lambda a, b: steeper(n)(a + b),
    "a custom_vjp": lambda n: lambda a, b: clipping(n)(a + b),
    "a third derivative": lambda n: lambda a, b: _steeper_at(3, n)(a + b),
    "a static argument": lambda n: lambda a, b: _with_static(n)(a + b),
    "the value of a rule": lambda n: lambda a, b: _shifted_by_its_rule(n)(a + b),
    "a table": lambda n: lambda a, b: jnp.polyval(np.array([1, n], np.float32), a + b),
    "a branch": lambda n: lambda a, b: lax.cond(a > b, lambda: a * n, lambda: b),
    "a choice": lambda n: lambda a, b: jnp.select([a > n, b > 0], [a, b]),
}


@pytest.mark.parametrize("name", MAKERS)
def test_equal_lambdas_compile_once_and_unequal_ones_apart(name):
    """What jit does not trace again, it does not compile again."""
    first, equal, unequal = (_trace_of(MAKERS[name](number)) for number in (2, 2, 3))
    assert first is equal and first is not unequal


@pytest.mark.parametrize("order", [3, 6])
def test_rules_that_differ_late_keep_their_own_derivatives(order):
    def derivative(factor, x):
        def along(x):
            return jaxops.einsum(",->", x, x, combine=lambda a, _: _steeper_at(order, factor)(a))

        return functools.reduce(lambda f, _: lambda x: jax.jvp(f, [x], [1.0])[1], range(order), along)(x)

    found = jax.jit(lambda x: [derivative(factor, x) for factor in (2, 3)])(0.5)
    assert_close(found, [factor * np.sin(0.5 + order * np.pi / 2) for factor in (2, 3)])


def test_a_long_chain_of_squares_traces_at_once():
    def function(a, b):
        return functools.reduce(lambda x, _: x * x, range(40), a - b) * b

    assert len(steps_of(PAIRS.but(function=function).ours, abstract((5, 4)), abstract((14, 4)))) == 1


def test_the_derivative_of_erfc_runs_in_the_kernels(backend):
    """JAX splits its argument by bits, and asks for the closest exponential."""
    x = np.linspace(-4, 4, 9, dtype="float32")
    total = functools.partial(jaxops.einsum, "i,j->", combine=lambda a, b: special.erfc(a + b))
    slopes = backend.run(jax.grad(total), x, np.zeros(2, "float32"))
    assert_close(slopes, -4 / np.pi**0.5 * np.exp(-(np.float64(x) ** 2)))
