"""`einsum(combine=f)`: values, transformations, dtypes and refusals."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import P, lax
from jax.experimental import jet, sparse
from jax.scipy import special
from jax.sharding import AxisType

import jaxops
from jaxops._api.einsum import call
from jaxops._backends.llvm.rows.operations import lacking
from jaxops._core import primitive
from jaxops._ops.tracing import closure_of
from jaxops._plan import steps
from tests.support.backends import GENERAL, Backend, abstract, assert_close, has_gpu, normal
from tests.support.function_oracle import Layer, in_float64, padded_ids, with_gradients

_rng = np.random.default_rng(0)
# Over 12 edges a node, so that the value's pass also sums the derivatives for what lies as the result does.
SIZES = {"e": 96, "s": 6, "d": 6, "f": 4, "g": 3, "i": 5, "j": 14}
ENDS = padded_ids(_rng, 96, 6), padded_ids(_rng, 96, 6)
WIDE = SIZES | {"f": 16, "g": 32}  # a matrix then gets a step of its own
FEW = SIZES | {"e": 12}
FEW_ENDS = padded_ids(_rng, 12, 6), padded_ids(_rng, 12, 6)

GATED = Layer("es,ed,sf,df,sf->df", SIZES, lambda a, b, h: jax.nn.sigmoid(a + b) * h, ENDS)
SMOOTH = Layer("es,ed,sf,df->df", SIZES, lambda a, b: jnp.tanh(a * b + a), ENDS)
SPARSER = SMOOTH.but(sizes=FEW, indices=FEW_ENDS)
# The plan first counts the edges between each two nodes. Those from node 1 to node 2 are missing.
_SRC, _DST = padded_ids(_rng, 1500, 6), padded_ids(_rng, 1500, 6)
DENSE = SMOOTH.but(sizes=WIDE | {"e": 1500}, indices=(_SRC, np.where((_SRC == 1) & (_DST == 2), -1, _DST)))
PAIRS = Layer("if,jf->ij", SIZES, lambda x, y: abs(x - y))
LAYERS = {
    "gated": GATED,
    "few edges": GATED.but(sizes=FEW, indices=FEW_ENDS),
    "edge features": Layer("es,ed,sf,ef->df", SIZES, lambda h, e: jax.nn.relu(h + e) + e / 4, ENDS),
    "a result for each edge": Layer("es,ed,sf,df,f->e", FEW, lambda a, b, w: jnp.tanh(a + b) * w, FEW_ENDS),
    "then a matrix": Layer("es,ed,sf,df,fg->dg", WIDE, lambda a, b, w: jnp.tanh(a - b) * w, ENDS),
    "weighted edges": Layer("es,ed,e,sf->df", SIZES, lambda w, h: w * jnp.exp(h), ENDS),
    "an unread operand": Layer("es,ed,sf,dg->df", FEW, lambda a, _: jnp.sin(a), FEW_ENDS),
    "pairs": PAIRS,
    "pairs, then a matrix": Layer("if,jf,jg->ig", WIDE, lambda x, y, w: (x - y) ** 3 * w),
    "a kernel sum": Layer("i,j,j->i", SIZES, lambda x, y, w: jnp.exp(-((x - y) ** 2)) * w),
    "a diagonal and a scalar": Layer("jj,,ij->i", SIZES, lambda x, t, y: jnp.sin(x * t + y)),
    "one operand": Layer("ij->i", SIZES, jax.nn.softplus),
}
each_reduction = pytest.mark.parametrize("reduction", ["add", "mean", "max", "min", "logsumexp"])


def check(backend, layer, data, transform=with_gradients, **keywords):
    found = backend.run(transform(functools.partial(layer.ours, **keywords)), *data)
    expected = in_float64(transform(layer.plain), *data)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_close(found, expected)


def steps_of(function, *data):
    return jaxops.explain(function, *data).operations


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


@pytest.mark.sample(0, xla=1)
@pytest.mark.parametrize("seed", range(40))
def test_any_plan_gives_the_same(backend, monkeypatch, seed):
    def random_path(terms, *_):
        return [tuple(rng.choice(count, 2, replace=False).tolist()) for count in range(len(terms), 1, -1)]

    rng, names = (
        np.random.default_rng(seed),
        ["few edges", "a result for each edge", "weighted edges", "then a matrix"],
    )
    monkeypatch.setattr(steps, "cheapest_path", random_path)
    reduction = ["add", "max", "mean", "logsumexp", "add"][seed % 5]
    # No other test has these sizes, so jit holds no plan for them.
    sizes = FEW | {"f": 2, "s": 7 + seed + 40 * GENERAL.index(backend.name)}
    layer = LAYERS[names[seed % 4]].but(sizes=sizes, indices=FEW_ENDS, reduction=reduction)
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


def _loss(function):
    return lambda *data: sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(function(*data)))


def _gradient(function):
    return lambda *data: jax.grad(_loss(function), range(len(data)))(*data)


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
    "two orders": lambda f: _gradient(_gradient(_small(f))),
    "forward over reverse": lambda f: _forward(_gradient(_small(f))),
    "reverse over forward": lambda f: _gradient(_forward(_small(f))),
    "three orders": lambda f: _forward(_gradient(_gradient(_small(f)))),
    "vmap": lambda f: with_gradients(_mapped((1, None))(f)),
    "vmap of a gradient": lambda f: _mapped((0, 2))(_gradient(_small(f))),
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


def steeper(factor):
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    sine.defjvp(lambda x, moves: (sine(*x), factor * jnp.cos(*x) * moves[0]))
    return sine


def clipping(limit):
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -limit, limit),))
    return clipped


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
    function, x = _gradient(PAIRS.but(function=LACKED["lgamma"]).ours), abstract((512, 64))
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


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", IN_KERNELS | ON_XLA)
def test_the_elementwise_functions_of_jax_trace(name):
    scalar = jax.typeof(np.float32(0))
    closure = closure_of(_of_two(name), [scalar, scalar])
    assert name in ON_XLA or lacking(closure.body.plain) is None
    # A custom rule with arrays inside cannot be compared.
    assert name.endswith(("zeta", "exp1")) or closure.body == closure_of(_of_two(name), [scalar, scalar]).body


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


def _second_order(factor):
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    sine.defjvp(lambda x, moves: (jnp.sin(*x), steeper(factor)(x[0] + np.pi / 2) * moves[0]))
    return sine


MAKERS = {
    "a constant": lambda n: lambda a, b: a * b + n,
    "the sign of 0": lambda n: lambda a, b: a * b + (0.0, -0.0)[n - 2],
    "relu": lambda n: lambda a, b: jax.nn.relu(a - n * b),
    "an exponent": lambda n: lambda a, b: (a - b) ** n,
    "an order": lambda n: lambda a, b: a - b if n == 2 else b - a,
    "a custom_jvp": lambda n: lambda a, b: steeper(n)(a + b),
    "a custom_vjp": lambda n: lambda a, b: clipping(n)(a + b),
    "a second derivative": lambda n: lambda a, b: _second_order(n)(a + b),
    "a table": lambda n: lambda a, b: jnp.polyval(np.array([1, n], np.float32), a + b),
    "a branch": lambda n: lambda a, b: lax.cond(a > b, lambda: a * n, lambda: b),
    "a choice": lambda n: lambda a, b: jnp.select([a > n, b > 0], [a, b]),
}


@pytest.mark.parametrize("name", MAKERS)
def test_equal_lambdas_compile_once_and_unequal_ones_apart(monkeypatch, name):
    """What jit does not trace again, it does not compile again."""
    traces, evaluate, x, counts = [], call.evaluate, abstract((41,)), []
    monkeypatch.setattr(call, "evaluate", lambda *given: traces.append(None) or evaluate(*given))
    for number in (2, 2, 3):
        jax.eval_shape(functools.partial(jaxops.einsum, "i,j->i", combine=MAKERS[name](number)), x, x)
        counts.append(len(traces))
    assert counts == [1, 1, 2]


def test_a_long_chain_of_squares_traces_at_once():
    def function(a, b):
        return functools.reduce(lambda x, _: x * x, range(40), a - b) * b

    assert len(steps_of(PAIRS.but(function=function).ours, abstract((5, 4)), abstract((14, 4)))) == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("forward", ["xla", "llvm"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b + a,
        lambda a, b: jnp.tanh(a / 2) * jnp.exp(b) - a,
        lambda a, b: jax.nn.gelu(a + b + 3),
        lambda a, b: (a + 0.1) + (b + 0.7) / 3,
    ],
)
def test_the_gradient_of_a_maximum_finds_its_term_on_another_backend(rng, monkeypatch, function, forward):
    Backend.or_skip("llvm")
    layer = Layer("if,jf->ij", {"i": 24, "j": 24, "f": 9}, function, reduction="max")
    data, choose = layer.data(rng), primitive.choose
    used = set()

    def crossed(operation, problem, options, *rest):
        backend = forward if problem.spec.reduction.compares else {"xla": "llvm", "llvm": "xla"}[forward]
        used.add(
            (
                choice := choose(operation, problem, dataclasses.replace(options, backend=backend), *rest)
            ).backend
        )
        return choice

    monkeypatch.setattr(primitive, "choose", crossed)
    jax.config.update("jax_disable_most_optimizations", False)  # XLA then fuses multiplications and additions
    found = jax.jit(with_gradients(functools.partial(layer.ours, deterministic=True)))(*data)
    assert used == {"xla", "llvm"}
    assert_close(found, in_float64(with_gradients(layer.plain), *data))


@pytest.mark.parametrize("function", [lambda x, y: x * y + jnp.sin(y), lambda x, y: y * x + jnp.sin(y)])
def test_a_derivative_that_is_a_product_keeps_a_label_that_one_factor_has(function):
    def slope(y):
        return jax.grad(lambda x: jaxops.einsum("k,jk->", x, y, combine=function))(jnp.ones(2)).sum()

    assert_close(jax.grad(slope)(jnp.ones((3, 2))), np.ones((3, 2)))
