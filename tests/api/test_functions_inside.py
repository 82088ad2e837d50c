"""`einsum(combine=f)`: values, transformations and dtypes."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import P, lax
from jax.experimental import jet, sparse
from jax.sharding import AxisType

import jaxops
from tests.support.backends import Backend, assert_close, has_gpu, normal
from tests.support.function_layers import (
    DENSE,
    ENDS,
    GATED,
    LAYERS,
    SIZES,
    SMOOTH,
    SPARSER,
    check,
    clipping,
    each_reduction,
    gradient_of,
    steeper,
    steps_of,
)
from tests.support.function_oracle import Layer, in_float64, with_gradients


@pytest.mark.sample(1)
@each_reduction
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_never_show_padding(backend, rng, name, reduction):
    layer = LAYERS[name].but(reduction=reduction)
    check(backend, layer, layer.data(rng))


@pytest.mark.sample(0, llvm=1)
@each_reduction
def test_a_function_meets_what_an_earlier_step_made_of_the_one_hots(backend, rng, reduction):
    layer = DENSE.but(reduction=reduction)
    assert any(step.plan.startswith("sf,df,sd->df") for step in steps_of(layer.ours, *layer.data(rng)))
    check(backend, layer, layer.data(rng))


@pytest.mark.sample(0, llvm=1)
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("layer", [SMOOTH, SPARSER], ids=["many edges", "few edges"])
def test_the_cotangent_of_a_place_with_no_term_goes_nowhere(backend, rng, layer, reduction):
    layer = layer.but(reduction=reduction)
    data, cotangent = layer.data(rng), normal(rng, (6, 4))

    def pulled(function, cotangent, *data):
        return jax.vjp(function, *data)[1](cotangent)

    expected = in_float64(functools.partial(pulled, layer.plain), cotangent, *data)
    cotangent[[0, -1]] = np.nan
    assert_close(backend.run(functools.partial(pulled, layer.ours), cotangent, *data), expected)


@pytest.mark.sample(0, llvm=1)
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("kind", ["coo", "bcoo", "scipy"])
def test_a_sparse_operand_gives_its_stored_values(backend, rng, kind, reduction):
    rows, columns = np.array([0, 0, 3, 3, 1], np.int32), np.array([1, 2, 2, 4, 1], np.int32)
    function = lambda x, w: jnp.cos(w + x)  # noqa: E731  (it is not 0 at 0)
    layer = Layer("ei,ej,jf,e->if", SIZES | {"e": 5}, function, (rows, columns), reduction)
    x, values = layer.data(rng)
    values[0] = 0

    def ours(x, own=values):
        matrix = {
            "coo": lambda: jaxops.coo(own, (rows, columns), (5, 14)),
            "bcoo": lambda: sparse.BCOO((own, np.stack([rows, columns], 1)), shape=(5, 14)),
            "scipy": lambda: scipy.sparse.coo_array((own, (rows, columns)), (5, 14)),
        }[kind]()
        return jaxops.einsum("jf,ij->if", x, matrix, combine=function, reduction=reduction, fill_value=0)

    value, gradients = in_float64(with_gradients(layer.plain), x, values)
    data = [x] if kind == "scipy" else [x, values]
    assert_close(backend.run(with_gradients(ours), *data), (value, gradients[: len(data)]))


def _forward(function):
    return lambda *data: jax.jvp(function, data, tuple(map(jnp.cos, lax.stop_gradient(data))))


def _scanned(function):
    return lambda a, b: lax.scan(lambda b, _: (function(a, b) / 8, None), b, length=2)[0]


def _mapped(axes):
    def transform(function):
        def mapped(*data):
            stacks = (x if axis is None else jnp.stack([x, x / 2], axis) for x, axis in zip(data, axes))
            return jax.vmap(function, axes)(*stacks)

        return mapped

    return transform


def _small(function):
    return lambda *data: function(*data) / 16


TRANSFORMS = {
    "forward": _forward,
    "two orders": lambda f: gradient_of(gradient_of(_small(f))),
    "forward over reverse": lambda f: _forward(gradient_of(_small(f))),
    "reverse over forward": lambda f: gradient_of(_forward(_small(f))),
    "three orders": lambda f: _forward(gradient_of(gradient_of(_small(f)))),
    "vmap": lambda f: with_gradients(_mapped((1, None))(f)),
    "vmap of a gradient": lambda f: _mapped((0, 2))(gradient_of(_small(f))),
    "scan": lambda f: with_gradients(_scanned(f)),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
}


@pytest.mark.sample(1, triton=0)
@pytest.mark.parametrize("reduction", ["add", "max", "logsumexp"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(backend, rng, name, reduction):
    layer = SMOOTH.but(reduction=reduction)
    check(backend, layer, layer.data(rng), TRANSFORMS[name])


@pytest.mark.sample(0, xla=1)
@pytest.mark.backends("xla", "llvm")
@pytest.mark.parametrize("reduction", ["add", "max"])
def test_jet(backend, rng, reduction):
    layer = SPARSER.but(reduction=reduction)
    a, b = layer.data(rng)

    def by_jvps(a, b):
        first = lambda t: jax.jvp(lambda t: layer.plain(a + t * a, b + t * b), [t], [1.0])  # noqa: E731
        (value, slope), (_, curve) = jax.jvp(first, [0.0], [1.0])
        return value, [slope, curve]

    found = backend.run(lambda a, b: jet.jet(layer.ours, (a, b), [(x, 0 * x) for x in (a, b)]), a, b)
    assert_close(found, in_float64(by_jvps, a, b))


@pytest.mark.sample(0, llvm=1)
@pytest.mark.parametrize("transform", [with_gradients, lambda f: with_gradients(_mapped((0, None, None))(f))])
@pytest.mark.parametrize(
    "closing",
    [
        lambda t: lambda a, b: jnp.tanh(a * t[0] + b) + jnp.exp(t).sum(),
        lambda t: lambda a, b: jax.nn.leaky_relu(a + b, t[1]) * t[0],
        lambda t: lambda a, b: jax.nn.elu(a - b, alpha=t.mean()),
    ],
)
def test_scalars_that_it_closes_over_get_gradients(backend, rng, closing, transform):
    def closed(method):
        return transform(lambda t, *data: method(SPARSER.but(function=closing(t)), *data))

    data = normal(rng, (2,)), *SPARSER.data(rng)
    assert_close(backend.run(closed(Layer.ours), *data), in_float64(closed(Layer.plain), *data))


def test_a_closure_is_read_at_each_call():
    scale, x = [2.0], jnp.arange(3.0)

    def function(x):
        return x * x * scale[0]

    for scale[0] in (2.0, 3.0, jnp.array(4.0), np.float32(5)):
        assert jaxops.einsum("i->", x, combine=function) == 5 * scale[0]


RULES = {
    "custom_jvp": SMOOTH.but(function=lambda a, b: steeper(3)(a + b)),
    "custom_vjp": SMOOTH.but(function=lambda a, b: clipping(0.3)(a * b)),
    "custom_vjp, then a matrix": LAYERS["then a matrix"].but(
        function=lambda a, b, w: clipping(0.3)(a - b) * w
    ),
    "custom_vjp of repeated entries": DENSE.but(function=lambda a, b: clipping(0.3)(a - b)),
    "stop_gradient": SMOOTH.but(function=lambda a, b: a * b + lax.stop_gradient(jnp.round(a) - a * b)),
    "relu at 0": SMOOTH.but(function=lambda a, b: jax.nn.relu(a - lax.stop_gradient(a)) + a * b),
}


@pytest.mark.sample(0, llvm=2)
@pytest.mark.parametrize("name", RULES)
def test_custom_derivatives_hold(backend, rng, name):
    check(backend, RULES[name], RULES[name].data(rng))


@pytest.mark.sample(1)
@pytest.mark.backends("llvm")
@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp"])
def test_custom_derivatives_hold_at_the_second_order(backend, rng, name):
    check(backend, RULES[name], RULES[name].data(rng), TRANSFORMS["two orders"])


@pytest.mark.sample(0, llvm=1)
@pytest.mark.backends("xla", "llvm")
@each_reduction
@pytest.mark.parametrize("name", ["then a matrix", "pairs, then a matrix", "a result for each edge"])
def test_memory_limit(backend, rng, name, reduction):
    layer = LAYERS[name].but(reduction=reduction)
    check(backend, layer, layer.data(rng), memory_limit=48)


@pytest.mark.skipif(has_gpu(0), reason="runs on 8 virtual CPU devices")
@pytest.mark.sample(0, llvm=1)
@pytest.mark.backends("xla", "llvm")
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("kind", ["explicit", "automatic", "shard_map"])
def test_meshes(backend, rng, kind, reduction):
    def layer_of(t):
        return GATED.but(function=lambda a, b, h: jax.nn.relu(a * t + b) * h**2 + a, reduction=reduction)

    def ours(ends, t, *data):
        placed = {"out_sharding": P(None, "f")} if kind == "explicit" else {}
        return layer_of(t).ours(*data, indices=ends, **placed)

    data, rows = (np.float32(0.5), *GATED.data(rng)), P(None, "f")
    expected = in_float64(with_gradients(lambda t, *data: layer_of(t).plain(*data)), *data)
    axis = AxisType.Auto if kind == "automatic" else AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((2, 2), ("e", "f"), (axis, axis))):
        entries = P() if kind == "shard_map" else P("e")
        ends, data = jax.device_put(ENDS, entries), jax.device_put(data, (P(), rows, rows, rows))
        run = jax.shard_map(ours, out_specs=rows) if kind == "shard_map" else ours
        with contextlib.nullcontext() if kind == "automatic" else backend.options():
            both = jax.jit(lambda ends, *data: with_gradients(functools.partial(run, ends))(*data))
            lowered = both.lower(ends, *data)
        assert ("jaxops_llvm" in lowered.as_text()) == (backend.name == "llvm" and kind != "automatic")
        assert_close(lowered.compile()(ends, *data), expected)
    # What has been traced under a mesh serves outside it.
    alone = with_gradients(lambda t, *data: layer_of(t).ours(*data))
    jax.jit(alone).lower(*map(np.asarray, data))


# The operands' dtypes, the function, and the result's dtype.
DTYPES = {
    "bool": ("bool bool", lambda a, b: a & ~b, "bool"),
    "a comparison": ("float32 float32", lambda a, b: a > b + 1, "bool"),
    "a count": ("float32 float32", lambda a, b: (a > b).astype("int32"), "int32"),
    "int32": ("int32 int32", lambda a, b: abs(a - b) * 3 // 2 % 5, "int32"),
    "int8": ("int8 int8", lambda a, b: a * b - a, "int8"),
    "uint8 to float": ("uint8 uint8", lambda a, b: a / (b + 1), "float32"),
    "a mask": ("float32 bool", lambda a, b: jnp.where(b, a, -1), "float32"),
    "a mask that multiplies": ("float32 bool", lambda a, b: jnp.exp(a) * b, "float32"),
    "bfloat16": ("bfloat16 bfloat16", lambda a, b: jax.nn.silu(a - b), "bfloat16"),
    "float16": ("float16 float16", lambda a, b: jnp.tanh(a) * b, "float16"),
    "float64": ("float64 float64", lambda a, b: jnp.exp(a - b), "float64"),
    "mixed floats": ("bfloat16 float32", lambda a, b: a * jnp.tanh(b), "float32"),
    "a float and an int": ("float32 int32", lambda a, b: jnp.sin(a + b), "float32"),
    "complex": ("complex64 complex64", lambda a, b: a * b - a, "complex64"),
    "complex to real": ("complex64 complex64", lambda a, b: abs(a - b.conj()), "float32"),
    "real to complex": ("float32 float32", lambda a, b: jnp.exp(1j * a) * b, "complex64"),
}


@pytest.mark.sample(1, triton=0)
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("name", DTYPES)
def test_the_result_has_the_dtype_that_it_returns(backend, request, rng, name, reduction):
    given, function, dtype = DTYPES[name]
    if "complex" in name and (backend.name != "xla" and (name, backend.name) != ("complex", "llvm")):
        backend = Backend("xla")
    if name == "float64":
        request.getfixturevalue("x64")
    layer = SPARSER.but(function=function, reduction="add" if dtype == "complex64" else reduction)
    data = [normal(rng, (6, 4), each) for each in given.split()]
    # A sum of bools is "or".
    oracle = (
        layer.but(function=lambda a, b: function(a, b) * 1, reduction="max") if dtype == "bool" else layer
    )
    transform = with_gradients if "float" in dtype or "complex" in dtype else lambda f: f
    found = jax.tree.leaves(backend.run(transform(layer.ours), *data))
    expected = jax.tree.leaves(in_float64(transform(oracle.plain), *data))
    assert found[0].dtype == dtype
    for ours, theirs in zip(found, expected):
        if ours.dtype != jax.dtypes.float0:
            assert_close(ours, theirs)


def test_weak_types_and_preferred_element_type():
    x, einsum = jnp.full(300, 1 + 2**-7, "bfloat16"), jaxops.einsum

    def type_of(*operands, **keywords):
        found = jax.eval_shape(
            lambda: einsum(",".join("i" * np.ndim(x) for x in operands) + "->", *operands, **keywords)
        )
        return found.dtype.name, found.weak_type

    assert type_of(x, 2.0, combine=lambda x, y: jnp.sin(x) * y) == ("bfloat16", False)
    assert type_of(x, combine=lambda x: jnp.where(x > 0, 1.0, 2.0)) == ("float32", True)
    assert type_of(x, combine=lambda x: x > 0, reduction="mean") == ("float32", False)
    assert type_of(x, 2.0, combine="min") == ("bfloat16", False)
    assert type_of(1.0, 2.0, combine="min") == ("float32", True)
    assert einsum("i->", x, combine=abs, preferred_element_type="float32") == 300 * (1 + 2**-7)
    assert einsum("i->", x, combine=lambda x: x > 0, preferred_element_type="int32") == 300
    assert einsum("i->", jnp.full(3, 100, "int8"), combine=abs, preferred_element_type="int32") == 300


def test_the_other_arguments_apply(rng):
    (x, y), ids = normal(rng, (2, 3), "complex64"), np.array([0, 0, -1, 2])
    found = jaxops.einsum("i,i->ii", x, y, combine=jnp.subtract, conj=[True, False], alpha=2, addend=1)
    assert_close(found, 2 * np.diag(x.conj() - y) + 1)
    assert jaxops.einsum("ec->c", jaxops.one_hot(ids, 3), combine=lambda: 2).tolist() == [4, 0, 2]
    assert jaxops.einsum("ij,j->i", np.ones((2, 0)), np.ones(0), combine=jnp.add).tolist() == [0, 0]
    assert jaxops.einsum("i,i->", np.ones(1), np.ones(3), combine=jnp.add) == 6


@pytest.mark.sample(0, llvm=1)
@each_reduction
@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize("layer", [GATED, Layer("ij,jf,fg->ig", SIZES, None)], ids=["graph", "chain"])
def test_min_and_max_by_name(backend, rng, layer, name, reduction):
    join = jnp.minimum if name == "min" else jnp.maximum
    layer = layer.but(function=lambda *x: functools.reduce(join, x), reduction=reduction)
    check(backend, layer, layer.data(rng), combine=name)


@pytest.mark.parametrize("function", [lambda x, y: x * y + y, lambda x, y: jnp.exp(4 * x) * y])
def test_a_term_just_short_of_the_maximum_gets_no_gradient(backend, function):
    """Each row has two equal best terms, and one that is a few units in the last place below them."""
    best = np.linspace(0.55, 0.95, 16, dtype="float32")[:, None]
    x, y = best - np.float32([0, 2**-21, 0, 0.5]), np.full(16, 1.3, "float32")

    def gradients(maxima):
        return jax.grad(lambda *data: maxima(*data).sum(), (0, 1))

    ours = functools.partial(jaxops.einsum, "ij,i->i", combine=function, reduction="max")
    expected = in_float64(gradients(lambda x, y: function(x, y[:, None]).max(1)), x, y)
    assert_close(backend.run(gradients(ours), x, y), expected)


@pytest.mark.parametrize("function", [lambda x, y: x * y + jnp.sin(y), lambda x, y: y * x + jnp.sin(y)])
def test_a_derivative_that_is_a_product_keeps_a_label_that_one_factor_has(function):
    def slope(y):
        return jax.grad(lambda x: jaxops.einsum("k,jk->", x, y, combine=function))(jnp.ones(2)).sum()

    assert_close(jax.grad(slope)(jnp.ones((3, 2))), np.ones((3, 2)))
