"""What `accelerate` recognises, what it leaves, and how it composes."""

import collections
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxops
from tests.support.backends import abstract, assert_close, normal

NODES, EDGES, WIDTH = 512, 4096, 32
GRAPH = abstract((NODES, WIDTH)), abstract((EDGES,), "int32"), abstract((EDGES,), "int32")


def layer(x, src, dst):
    return jax.ops.segment_sum(jax.nn.relu(x[src] - x[dst]), dst, len(x))


@pytest.fixture
def graph(rng):
    return tuple(map(jnp.asarray, (normal(rng, (NODES, WIDTH)), *rng.integers(NODES, size=(2, EDGES)))))


def rewritten(function, *arguments, **settings):
    rewrites = jaxops.explain(jaxops.accelerate(function), *arguments, **settings).rewrites
    return [rewrite.reason for rewrite in rewrites if rewrite.is_rewritten]


def with_gradient(function):
    return jax.jit(jax.value_and_grad(lambda *x: jnp.sin(function(*x)).sum()))


def test_a_layer_has_no_array_for_each_edge_and_runs_a_kernel(graph):
    step = with_gradient(jaxops.accelerate(layer))
    assert_close(step(*graph), with_gradient(layer)(*graph), 1e-4)
    assert step.lower(*graph).compile().memory_analysis().temp_size_in_bytes < 4 * EDGES * WIDTH
    assert {step.backend for step in jaxops.explain(step, *graph, device="cpu").operations} == {"llvm"}


def _softmax(scores, ids):
    weights = jnp.exp(scores - jax.ops.segment_max(scores, ids, NODES)[ids])
    return weights / jax.ops.segment_sum(weights, ids, NODES)[ids]


BAND = np.eye(NODES, k=1, dtype="float32")
PATTERNS = {
    "distances": ("elementwise work and a reduction", lambda x, *_: abs(x[:, None] - x[:64]).sum(-1)),
    "kernel_sum": ("a contraction", lambda x, *_: jnp.exp(-((x[:, :1] - x[:, 1]) ** 2)) @ x[:, 2]),
    "pair_potential": (
        "gathers, elementwise work and a reduction",
        lambda x, s, _: (
            1 / (1 + ((x[:, None, :3] - x[:, :3][jnp.tile(s, 16).reshape(NODES, -1)]) ** 2).sum(-1))
        ).mean(),
    ),
    "concatenated": ("2 einsums", lambda x, s, d: jnp.concatenate([x[s], x[d]], 1) @ x[:64] / 8),
    "experts": (
        "gathers and a contraction",
        lambda x, s, _: jnp.einsum("ti,tio->to", x, x.reshape(16, 32, 32)[s[:NODES] % 16]),
    ),
    "softmax": ("softmax", lambda x, s, d: _softmax(x[s], d)),
    "one_hot": ("one-hot", lambda x, s, _: jax.nn.one_hot(s, NODES) @ x),
    "constant": ("mostly zeros", lambda x, *_: BAND @ x),
    "chain": ("chain of 2", lambda x, *_: (x @ x.T) @ x[:, :8] / 512),
    "transposes": (
        "no transposed copy",
        lambda x, *_: jnp.einsum("abc,bd->dca", x.reshape(16, 32, 32), x.T) / 8,
    ),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", PATTERNS)
def test_each_pattern_keeps_its_value_and_gradient(graph, name):
    function = PATTERNS[name][1]
    assert_close(with_gradient(jaxops.accelerate(function))(*graph), with_gradient(function)(*graph), 2e-3)


@pytest.mark.parametrize("name", PATTERNS)
def test_each_pattern_is_recognised(name):
    words, function = PATTERNS[name]
    assert any(words in reason for reason in rewritten(function, *GRAPH, device="cpu"))


@pytest.mark.parametrize("name", ["one_hot", "constant"])
def test_a_dense_zero_times_nan_is_nan(graph, name):
    function, (x, *ends) = PATTERNS[name][1], graph
    fast, x = jaxops.accelerate(function), x.at[3, 0].set(np.nan).at[4, 1].set(np.inf)
    assert_close(jax.jit(fast)(x, *ends), function(x, *ends))
    cotangent = jnp.ones_like(function(*graph)).at[0, 0].set(np.nan)
    pulled = (jax.vjp(lambda x, f=f: f(x, *ends), graph[0])[1](cotangent) for f in (fast, function))
    assert_close(*pulled)


def test_what_does_not_gain_is_unchanged():
    def program(x, src, dst):
        return jax.nn.softmax(jnp.take(x, src[:4], 0) @ x.T).sum() + jnp.sort(dst)[0]

    programs = (jax.make_jaxpr(f)(*GRAPH) for f in (program, jaxops.accelerate(program)))
    assert len(set(map(str, programs))) == 1


def test_a_value_that_is_stored_anyway_is_read():
    def program(x, src, dst):
        messages = jnp.tanh(x[src])
        return messages, jax.ops.segment_sum(messages, dst, NODES)

    assert rewritten(program, *GRAPH, device="cpu") == ["a scatter, as one einsum"]


def test_on_a_gpu_only_work_that_xla_does_not_save_is_rewritten():
    assert not rewritten(layer, *GRAPH, device="H100")
    assert rewritten(PATTERNS["concatenated"][1], *GRAPH, device="H100")


def _costly(rows):
    return jnp.tanh(jnp.exp(jnp.sin(jnp.cos(rows))))


def _forces(x, src, dst):
    def energy(x):
        return _costly(jnp.square(x[jnp.tile(src, 8)] - x[jnp.tile(dst, 8)]).sum(1)).sum()

    return jax.grad(energy)(x[:, :3])


SLOWER = {
    "function_for_each_column": lambda x, s, d: jnp.tanh(x[s] * x[d]) @ x[:WIDTH, :7],
    "part_of_a_table": lambda x, s, _: jnp.tile(x, (32, 1))[jnp.tile(s, 16)][:, :1].sum(),
    "narrow_rows_gathered_twice": _forces,
    "saved_by_a_policy": jax.checkpoint(
        PATTERNS["concatenated"][1], policy=jax.checkpoint_policies.dots_saveable
    ),
}


@pytest.mark.parametrize("name", SLOWER)
def test_what_would_be_slower_is_left(name):
    assert not any("gathers" in reason for reason in rewritten(SLOWER[name], *GRAPH, device="cpu"))


def test_a_costly_value_with_several_readers_is_computed_once():
    def program(x, src, dst):
        messages = _costly(x[src])
        return [jax.ops.segment_sum(messages, ids, NODES) for ids in (src, dst)]

    assert rewritten(program, *GRAPH, device="cpu") == ["a scatter, as one einsum"] * 2


@pytest.mark.parametrize("name", ["softmax", "one_hot"])
def test_under_vmap_only_one_branch_runs(name):
    batch = (abstract((2, *x.shape), x.dtype) for x in GRAPH)
    assert "stablehlo.case" in jax.jit(jax.vmap(jaxops.accelerate(PATTERNS[name][1]))).lower(*batch).as_text()


def test_an_eager_call_of_a_jitted_function_compiles_once():
    fast = jaxops.accelerate(jax.jit(layer))
    (first,), (second,) = (jax.make_jaxpr(lambda *x: fast(*x))(*GRAPH).eqns for _ in range(2))
    assert first.params["jaxpr"] is second.params["jaxpr"]
    assert "jaxops" in str(first)


def _with_custom_vjp(x, src, dst):
    function = jax.custom_vjp(layer)
    function.defvjp(lambda *x: (layer(*x), None), lambda _, g: (2 * g, None, None))
    return function(x, src, dst)


def _in_shard_map(x, src, dst):
    mesh = jax.make_mesh(
        (2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    specs = {"in_specs": (P(None, "batch"), P(), P()), "out_specs": P(None, "batch")}
    return jax.shard_map(layer, mesh=mesh, **specs)(x, src, dst)


AROUND = {
    "while": lambda x, *ends: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], *ends)), (0, x)
    )[1],
    "scan": lambda x, *ends: lax.fori_loop(0, 2, lambda _, x: layer(x, *ends) / 8, x),
    "checkpoint": jax.checkpoint(layer),
    "custom_vjp": _with_custom_vjp,
    "shard_map": _in_shard_map,
    "grad": jax.grad(lambda *x: (layer(*x) ** 2).sum()),
    "vmap": lambda x, src, dst: jax.vmap(layer, (None, 0, 0))(
        x, jnp.stack([src, dst]), jnp.stack([dst, src])
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_it_looks_inside(graph, name):
    assert rewritten(AROUND[name], *GRAPH, device="cpu")
    assert_close(jax.jit(jaxops.accelerate(AROUND[name]))(*graph), jax.jit(AROUND[name])(*graph))


def test_a_custom_vjp_around_a_rewrite_holds(graph):
    gradient = jax.jit(jax.grad(lambda *x: jaxops.accelerate(_with_custom_vjp)(*x).sum()))(*graph)
    assert_close(gradient, np.full((NODES, WIDTH), 2.0))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_the_rules_of_a_custom_derivative_are_rewritten(kind):
    def backward(ends, cotangent):
        return layer(cotangent, *ends), None, None

    function = getattr(jax, f"custom_{kind}")(layer)
    if kind == "jvp":
        function.defjvp(lambda x, dx: (layer(*x), jax.ops.segment_sum(dx[0][x[1]], x[2], NODES)))
    else:
        function.defvjp(lambda x, *ends: (layer(x, *ends), ends), backward)
    assert len(jaxops.explain(with_gradient(jaxops.accelerate(function)), *GRAPH).operations) == 2


def test_sharded_arrays_are_left_and_keep_their_sharding(graph):
    mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        x = jax.device_put(graph[0], P("batch"))
        assert jax.typeof(jaxops.accelerate(lambda x: x @ jnp.ones((WIDTH, 256)))(x)).sharding.spec == P(
            "batch", None
        )
        assert "sharded" in str(jaxops.explain(jaxops.accelerate(lambda x: x @ jnp.ones((WIDTH, 256))), x))


def test_effects_run_once_and_in_order(graph):
    seen = []

    def program(x, src, dst):
        jax.debug.callback(lambda rows: seen.append(rows.shape), x[src], ordered=True)
        total = layer(x, src, dst)
        jax.debug.callback(lambda rows: seen.append(rows.shape), total, ordered=True)
        return total

    jax.jit(jaxops.accelerate(program))(*graph)
    jax.effects_barrier()
    assert seen == [(EDGES, WIDTH), (NODES, WIDTH)]


def test_arguments_and_results_are_any_pytrees(graph):
    Pair = collections.namedtuple("Pair", "total name")

    @jaxops.accelerate
    def program(data, *, repeats=1, name="total", after=jnp.negative):
        """Its own words."""
        return Pair(after(layer(*data["graph"])) * len(range(repeats)), name), None, jnp.sin(2.0)

    (total, name), nothing, weak = program({"graph": graph}, repeats=2, name="twice")
    assert_close(total, -2 * layer(*graph))
    assert (name, nothing, jax.typeof(weak).weak_type, program.__doc__) == (
        "twice",
        None,
        True,
        "Its own words.",
    )
    assert list(inspect.signature(program).parameters) == ["data", "repeats", "name", "after"]
    with pytest.raises(TypeError, match="takes a function"):
        jaxops.accelerate(graph)


def test_what_cannot_be_traced_runs_as_it_is():
    def count(state):
        state["steps"] += 1

    state, x = {"steps": jnp.zeros(())}, jnp.arange(3.0)
    with pytest.warns(UserWarning, match="left count as it is.* in place"):
        jaxops.accelerate(count)(state)
    with pytest.warns(UserWarning, match="must be concrete"):
        assert (len(jaxops.accelerate(lambda x: x[x > 0])(x)), state["steps"]) == (2, 1)
    with pytest.raises(ZeroDivisionError):
        jaxops.accelerate(lambda x: 1 / 0)(x)


def test_a_numpy_result_stays_one():
    assert jaxops.accelerate(lambda: np.array([2**40]))()[0] == 2**40


def test_it_leaves_its_own_primitives_and_obeys_options(graph):
    twice = jaxops.accelerate(jaxops.accelerate(layer))
    with jaxops.options(backend="xla", deterministic=True):
        assert [step.backend for step in jaxops.explain(twice, *GRAPH).operations] == ["xla"]


def test_explain_gives_lines_and_reasons(graph):
    def program(x, src, dst):
        return layer(x, src, dst), x.at[dst].mul(jnp.ones((EDGES, WIDTH)))

    step = jax.jit(jaxops.accelerate(program))
    step.lower(*graph)  # so that its trace is cached
    text = str(jaxops.explain(step, *graph, device="cpu"))
    assert f"test_accelerate.py:{layer.__code__.co_firstlineno + 1}\n" in text
    assert "Left scatter-mul to float32[512,32]: only scatters that add or take an extreme" in text
    assert "jaxops.accelerate" in str(jaxops.explain(layer, *GRAPH))


def test_a_long_program_needs_no_deep_recursion():
    def program(x, src, dst):
        rows = functools.reduce(lambda rows, _: lax.sin(rows), range(2000), x[src])
        return jax.ops.segment_sum(rows, dst, NODES)

    assert len(rewritten(program, *GRAPH, device="cpu")) == 1


def test_a_custom_jvp_that_is_not_elementwise_stays_outside(graph):
    mixing = jax.custom_jvp(lambda x: 2 * x)
    mixing.defjvp(lambda x, dx: (2 * x[0], dx[0][::-1]))

    def program(x, src, dst):
        return jax.ops.segment_sum(mixing(x[src]), dst, NODES)

    assert_close(with_gradient(jaxops.accelerate(program))(*graph), with_gradient(program)(*graph), 1e-4)


IDS, TABLE = np.arange(24, dtype="int32") % 5, np.arange(1, 11, dtype="float32").reshape(5, 2) / 4


def _close_thresholds(x):
    low, high = (lax.lt(x, np.array(limit, "float32")) for limit in (0.4999, 0.5001))
    return jax.ops.segment_sum((x * low + 2 * x * high)[IDS], IDS, 5)


CORNERS = {
    "count_down_the_rows": lambda x: (
        (IDS[:, None] == lax.broadcasted_iota("int32", (1, 5), 0)).astype("f") @ x
    ),
    "close_thresholds": _close_thresholds,
    "product_of_constants": lambda x: (
        (lambda y: lax.dot_general(y, y, (((), ()), ((), ()))))(jnp.ones(9)) * x[0, 0]
    ),
    "large_float16_cotangents": lambda x: (
        8192 * jnp.float32(jax.nn.one_hot(IDS, 5, dtype="float16") @ jnp.float16(x))
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners_keep_their_value_and_gradient(name):
    def both(function):
        return jax.jit(lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x)))(TABLE)

    with jaxops.options(backend="xla"), np.printoptions(precision=2):
        found = both(jaxops.accelerate(CORNERS[name]))
    assert_close(found, both(CORNERS[name]))


def _row(number, value):
    table = TABLE.copy()
    table[number] = value
    return table


_NEXT = (IDS + np.arange(24) // 12) % 5  # each segment gets two rows
# A function, its argument, and a row of its cotangent and of its tangent, which are otherwise 1.
NOT_FINITE = {
    "a maximum of -inf": (lambda x: jax.ops.segment_max(x[IDS], IDS, 6), _row(1, -np.inf), 1),
    "a minimum of inf": (lambda x: jax.ops.segment_min(2 * x[IDS], IDS, 6), _row(1, np.inf), 1),
    "a loser's slope": (lambda x: jax.ops.segment_max(jnp.sqrt(x[IDS]), _NEXT, 5), _row(1, 0), 1),
    "a loser's cotangent": (lambda x: jax.ops.segment_max(x[IDS], _NEXT, 5), TABLE, np.inf),
    "a segment with NaN": (lambda x: jax.ops.segment_max(x[IDS], _NEXT, 5), _row(1, np.nan), 1),
    "a loser in a reduction": (lambda x: jnp.sqrt(x[IDS.reshape(8, 3)]).max(1), _row(1, 0), 1),
    "a reduction with NaN": (lambda x: x[IDS.reshape(8, 3)].max(1), _row(1, np.nan), 1),
    "a slice": (lambda x: jax.ops.segment_sum(jnp.sqrt(x[IDS])[:, :1], IDS, 5), _row(1, [1, 0]), 1),
    "a split": (
        lambda x: jax.ops.segment_sum(jnp.split(jnp.sqrt(x[IDS]), 2, 1)[0], IDS, 5),
        _row(1, [1, 0]),
        1,
    ),
    "a one-hot": (lambda x: jax.nn.one_hot(IDS, 5) @ x, TABLE, np.inf),
    "a constant": (lambda x: np.eye(5, k=1, dtype="float32") @ x, TABLE, np.inf),
}


@pytest.mark.parametrize("name", NOT_FINITE)
def test_derivatives_that_are_not_finite_are_those_of_jax(name):
    function, x, row = NOT_FINITE[name]

    def derivatives(function, x):
        value, pull_back = jax.vjp(function, x)
        forward = jax.jvp(function, [x], [jnp.ones_like(x).at[0].set(row)])[1]
        return value, pull_back(jnp.ones_like(value).at[0].set(row)), forward

    with jaxops.options(backend="xla"):
        assert rewritten(function, x)
        found = jax.jit(derivatives, static_argnums=0)(jaxops.accelerate(function), x)
    assert_close(found, jax.jit(derivatives, static_argnums=0)(function, x))


@pytest.mark.parametrize("function", [jax.nn.softplus, jax.vmap(jax.nn.relu), jnp.sinc])
def test_a_rule_that_uses_itself_is_fused_and_traced_once(function):
    def program(x, src, dst):
        return jax.ops.segment_sum(function(x[src]), dst, NODES)

    assert "gathers" in rewritten(program, *GRAPH, device="cpu")[0]
    traces = (jax.make_jaxpr(jaxops.accelerate(program))(*GRAPH).eqns for _ in range(2))
    first, second = ([x.params["spec"] for x in each if "spec" in x.params] for each in traces)
    assert first == second != []


def test_slices_that_cover_a_function_are_fused_with_it():
    def program(x, src, dst):
        gates = jnp.tanh(x[src])
        return jax.ops.segment_sum(gates[:, :16] * gates[:, 16:], dst, NODES)

    assert rewritten(program, *GRAPH, device="cpu") == [
        "gathers, elementwise work and a scatter, as one einsum"
    ]


def test_a_sparse_product_can_be_transposed():
    band = np.eye(5, k=1, dtype="float32")
    with jaxops.options(backend="xla"):
        transposed = jax.linear_transpose(jaxops.accelerate(lambda x: band @ x), TABLE)
        assert_close(jax.jit(transposed)(TABLE), band.T @ TABLE)
