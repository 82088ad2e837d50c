"""jaxops plugged into other libraries, at the places that they offer for it."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
import pytest

import jaxops
from tests.support.backends import assert_close, normal, operands_of, widened

EQUATION = "abx,bcy,cdx,dae->eyx"
OPERANDS = operands_of(np.random.default_rng(0), EQUATION, dict(zip("abcdexy", [3, 4, 5, 2, 6, 2, 3])))


def with_gradient(function):
    def both(*arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return value, pull_back(value)

    return both


def primitives_of(function, *arguments):
    text = str(jax.make_jaxpr(function)(*arguments))
    return {name for name in ("dot_general", "jaxops_einsum", "jaxops_scatter") if f" {name}[" in text}


def assert_same(ours, theirs, *arguments):
    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(with_gradient(function))(*arguments) for function in (ours, theirs)))


@functools.cache
def expected_contraction():
    with jax.enable_x64():
        plain = jax.jit(with_gradient(functools.partial(jnp.einsum, EQUATION)))
        return jax.tree.map(np.asarray, plain(*map(widened, OPERANDS)))


def assert_contracts(function):
    assert primitives_of(function, *OPERANDS) == {"jaxops_einsum"}
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(with_gradient(function))(*OPERANDS), expected_contraction())


@pytest.mark.parametrize("layer", ["dense", "attention"])
def test_flax_linen(rng, layer):
    nn = pytest.importorskip("flax.linen")

    def model(dot, einsum):
        if layer == "dense":
            return nn.Dense(5, dot_general=dot)
        products = {
            "qk_attn_weights_einsum_cls": lambda: einsum,
            "attn_weights_value_einsum_cls": lambda: einsum,
        }
        return nn.MultiHeadDotProductAttention(2, qkv_dot_general=dot, out_dot_general=dot, **products)

    ours, theirs = model(jaxops.dot_general, jaxops.einsum), model(jax.lax.dot_general, jnp.einsum)
    x = normal(rng, (2, 3, 4))
    weights = jax.tree.map(
        lambda w: normal(rng, w.shape) / 2, jax.eval_shape(ours.init, jax.random.key(0), x)
    )
    assert primitives_of(ours.apply, weights, x) == {"jaxops_einsum"}
    assert_same(ours.apply, theirs.apply, weights, x)


@pytest.mark.parametrize("layer", ["linear", "attention"])
def test_flax_nnx(rng, layer):
    nnx = pytest.importorskip("flax.nnx")

    def model(dot):
        if layer == "linear":
            return nnx.Linear(4, 5, dot_general=dot, preferred_element_type=jnp.float32, rngs=nnx.Rngs(0))
        dots = {"qkv_dot_general": dot, "out_dot_general": dot}
        return nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0), **dots)

    def split(dot):
        graph, types = nnx.split(nnx.eval_shape(lambda: model(dot)))
        return lambda weights, x: nnx.merge(graph, weights)(x), types

    (ours, types), (theirs, _) = split(jaxops.dot_general), split(jax.lax.dot_general)
    arguments = jax.tree.map(lambda w: normal(rng, w.shape) / 2, types), normal(rng, (2, 3, 4))
    assert "jaxops_einsum" in primitives_of(ours, *arguments)
    assert_same(ours, theirs, *arguments)


def test_opt_einsum():
    assert_contracts(functools.partial(opt_einsum.contract, EQUATION, backend="jaxops"))


def test_an_expression_of_opt_einsum():
    expression = opt_einsum.contract_expression(EQUATION, *(x.shape for x in OPERANDS))
    assert_contracts(functools.partial(expression, backend="jaxops"))


def test_an_expression_with_constants():
    *given, constants = *OPERANDS[:2], OPERANDS[2:]
    expression = opt_einsum.contract_expression(
        EQUATION, *(x.shape for x in given), *constants, constants=[2, 3]
    )
    with jax.default_matmul_precision("highest"):
        assert_close(expression(*given, backend="jaxops"), expected_contraction()[0])


@pytest.fixture
def tree():
    cotengra = pytest.importorskip("cotengra")
    return cotengra.einsum_tree(EQUATION, *(x.shape for x in OPERANDS), optimize=[(1, 3), (0, 1), (0, 1)])


def test_a_tree_of_cotengra_orders_an_einsum(tree):
    def steps(optimize):
        explained = jaxops.explain(functools.partial(jaxops.einsum, EQUATION, optimize=optimize), *OPERANDS)
        return sorted(operation.flops for operation in explained.operations)

    assert steps(tree) == steps([(1, 3), (0, 1), (0, 1)]) != steps("auto")
    assert_contracts(functools.partial(jaxops.einsum, EQUATION, optimize=tree))


@pytest.mark.parametrize("way", ["plain", "sliced", "scaled"])
def test_cotengra_contracts_through_jaxops(tree, way):
    def contract(*operands):
        if way == "scaled":  # which takes more than contractions from the backend
            mantissa, exponent = tree.contract(operands, backend="jaxops", strip_exponent=True)
            return mantissa * 10**exponent
        cut = tree.remove_ind("c").remove_ind("y") if way == "sliced" else tree
        return cut.contract(operands, backend="jaxops")

    assert_contracts(contract)


def test_autoray_finds_jaxops_and_still_finds_jax():
    autoray = pytest.importorskip("autoray")
    assert autoray.get_lib_fn("jaxops", "tensordot") is jaxops.tensordot
    assert autoray.get_lib_fn("jax", "tensordot") is jnp.tensordot


@pytest.mark.parametrize(
    "name",
    ["sum", "complex", "linalg.svd", "linalg.qr", "linalg.expm", "fft.fft", "random.normal",
     "random.default_rng", "scipy.special.erf", "scipy.sparse.linalg.cg"],
)  # fmt: skip
def test_the_rest_of_autoray_is_as_with_jax(name):
    autoray = pytest.importorskip("autoray")
    assert autoray.get_lib_fn("jaxops", name) is autoray.get_lib_fn("jax", name)


def test_autoray_makes_the_arrays_that_it_makes_with_jax():
    autoray = pytest.importorskip("autoray")

    def made(like):
        do = functools.partial(autoray.do, like=like)
        do("random.seed", 1)
        noise = do("random.array", (3, 2), dtype="complex64")
        factors = autoray.get_namespace(like).linalg.svd(noise)
        moved = do("to_device", do("from_numpy", np.ones(2), dtype="float16"), "cpu:1")
        return [(x.tolist(), x.dtype, x.device) for x in (noise, *factors, moved)]

    assert made("jaxops") == made("jax")


@pytest.mark.parametrize("like", ["jaxops", "numpy"])
def test_autoray_still_reports_an_unknown_function(like):
    with pytest.raises(ImportError, match=r"linalg\.nothing"):
        pytest.importorskip("autoray").do("linalg.nothing", like=like)


FINDS = (
    "assert autoray.get_lib_fn('jaxops', 'einsum') is jaxops.einsum; autoray.get_lib_fn('jaxops', 'fft.fft')"
)
IMPORTS = {
    "autoray first": f"import autoray, jaxops; {FINDS}",
    "jaxops first": f"import jaxops, autoray; {FINDS}",
    "no autoray": "sys.modules['autoray'] = None; import jaxops",
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("order", IMPORTS)
@pytest.mark.slow
def test_autoray_in_a_new_process(order):
    pytest.importorskip("autoray")
    script = f"import sys; {IMPORTS[order]}; assert 'jax.numpyops' not in sys.modules"
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def graph_network(jraph, ops):
    def joined(*parts):
        return jnp.tanh(sum(parts))

    return jraph.GraphNetwork(
        joined,
        joined,
        joined,
        aggregate_edges_for_nodes_fn=ops.segment_sum,
        aggregate_nodes_for_globals_fn=ops.segment_mean,
        aggregate_edges_for_globals_fn=ops.segment_max,
        attention_logit_fn=joined,
        attention_normalize_fn=ops.segment_softmax,
        attention_reduce_fn=jnp.multiply,
    )


MODELS = {
    "graph_network": graph_network,
    "convolution": lambda jraph, ops: jraph.GraphConvolution(jnp.sin, ops.segment_sum, add_self_edges=True),
    "deep_sets": lambda jraph, ops: jraph.DeepSets(jnp.add, jnp.sin, ops.segment_min),
}


@pytest.mark.parametrize("name", MODELS)
def test_jraph(rng, name):
    jraph = pytest.importorskip("jraph")
    senders, receivers = jnp.array([[0, 1, 2, 2, 3, 4, 4], [1, 2, 1, 0, 4, 3, 4]])

    def run(ops, nodes, edges, globals_):
        graph = jraph.GraphsTuple(nodes, edges, receivers, senders, globals_, *jnp.array([[3, 2], [4, 3]]))
        result = MODELS[name](jraph, ops)(graph)
        return result.nodes, result.edges, result.globals

    features = [normal(rng, (rows, 3)) for rows in (5, 7, 2)]
    assert primitives_of(functools.partial(run, jaxops), *features) == {"jaxops_scatter"}
    assert_same(functools.partial(run, jaxops), functools.partial(run, jraph), *features)
