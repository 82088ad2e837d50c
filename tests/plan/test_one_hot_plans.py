import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile
from jaxops import one_hot
from jaxops._core.devices import GPUS
from tests.support.backends import Backend, abstract, assert_close, normal
from tests.support.one_hot_oracle import EXAMPLES, Example, abstract_example

NODES, EDGES = 169_343, 1_166_243
GRAPH = {"e": EDGES, "s": NODES, "d": NODES}
FULL_SIZE = {
    "sparse_times_dense": (GRAPH | {"f": 128}, "float32"),
    "edge_scores": (GRAPH | {"h": 8, "f": 16}, "float32"),
    "edge_types": (GRAPH | {"r": 16, "i": 64, "o": 64}, "float32"),
    "experts": ({"t": 8192, "k": 2, "e": 8, "i": 512, "o": 512}, "bfloat16"),
}


def full_size(name):
    """The example forward and with its gradients, each with its arguments."""
    example = abstract_example(*EXAMPLES[name], *FULL_SIZE[name])
    arguments = (example.indices, example.data)
    return (example.ours, *arguments), (
        example.value_and_gradients,
        *arguments,
        jax.eval_shape(example.ours, *arguments),
    )


def steps(equation, kinds, sizes):
    example = abstract_example(equation, kinds, sizes)
    return [step.name for step in jaxops.explain(example.ours, example.indices, example.data).operations]


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", FULL_SIZE)
def test_temporaries_on_the_default_device(name):
    for (fn, *arguments), limit in zip(full_size(name), (256 << 20, 512 << 20)):
        assert jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes <= limit


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize(("gpu", "deterministic"), [("H100", False), ("H100", True), ("T4", False)])
@pytest.mark.parametrize("name", FULL_SIZE)
@pytest.mark.slow
def test_compiled_at_full_size(name, gpu, deterministic):
    for (fn, *arguments), limit in zip(full_size(name), (256 << 20, 512 << 20)):
        with jaxops.options(deterministic=deterministic):
            compiled = cross_compile(fn, *arguments, gpu=gpu)
        assert compiled.temporary_bytes <= limit
        grouped = [kernel for kernel in compiled.kernels if "grouped" in kernel.name]
        assert bool(grouped) == (gpu == "H100" and name in ("edge_types", "experts"))
        assert all(kernel.uses_tensor_cores and not kernel.spilled_bytes for kernel in grouped)
        if deterministic:
            assert not any(re.search(r"\b(red|atom)\.global", kernel.ptx) for kernel in compiled.kernels)


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize(
    ("gpu", "dtype", "precision"),
    [("L4", "float32", "default"), ("A100", "float32", "highest"), ("L4", "float16", "default")],
)
@pytest.mark.slow
def test_matrix_work_fits_smaller_gpus(gpu, dtype, precision):
    example = abstract_example(*EXAMPLES["experts"], FULL_SIZE["experts"][0] | {"i": 520}, dtype)
    with jax.default_matmul_precision(precision), jaxops.options(backend="triton"):
        kernels = cross_compile(
            example.value_and_gradients, example.indices, example.data, abstract((8192, 512), dtype), gpu=gpu
        ).kernels
    assert len(kernels) >= 4
    assert all(k.shared_memory <= GPUS[gpu].shared_memory and not k.spilled_bytes for k in kernels)


@pytest.mark.compiled
@pytest.mark.slow
def test_matrix_work_on_unaligned_rows_does_not_spill():
    example = abstract_example(*EXAMPLES["experts"], FULL_SIZE["experts"][0] | {"i": 515}, "bfloat16")
    with jaxops.options(backend="triton"):
        kernels = cross_compile(example.ours, example.indices, example.data).kernels
    assert [kernel.uses_tensor_cores for kernel in kernels if "grouped" in kernel.name] == [True]
    assert not any(kernel.spilled_bytes for kernel in kernels)


@pytest.mark.parametrize(
    ("depth", "dtype", "precision", "reason"),
    [(515, "bfloat16", "default", "2 bytes at a time"), (512, "float32", "highest", "no tensor cores")],
)
def test_auto_leaves_slow_matrix_work_to_xla(depth, dtype, precision, reason):
    example = abstract_example(*EXAMPLES["experts"], FULL_SIZE["experts"][0] | {"i": depth}, dtype)
    with jax.default_matmul_precision(precision):
        (step,) = jaxops.explain(example.ours, example.indices, example.data, device="H100").operations
    assert step.backend == "xla" and reason in step.reason


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize("name", ["sparse_times_dense", "edge_scores", "experts"])
@pytest.mark.slow
def test_prepared_one_hots_are_not_sorted_again(name):
    _, (_, indices, data, cotangent) = full_size(name)
    example = abstract_example(*EXAMPLES[name], *FULL_SIZE[name])
    classes = [count for count in example.classes if count]
    prepared = jax.eval_shape(
        lambda indices: [one_hot(*pair).prepare() for pair in zip(indices, classes)], indices
    )

    def fn(*arguments):
        return example.value_and_gradients(*arguments, one_hot=lambda hot, _: hot)

    compiled = cross_compile(fn, prepared, data, cotangent)
    assert compiled.kernels
    # A sort is left in the loop that mends a false order, which a true one never enters.
    sorts = [line for line in compiled.hlo.splitlines() if re.search(r" sort\(|__cub\$", line)]
    assert sorts and all("true_order)/while/body" in line for line in sorts)


@pytest.mark.parametrize("name", FULL_SIZE)
def test_gradients_stay_fused_and_save_only_the_operands(name):
    (forward, indices, data), (with_gradients, *arguments) = full_size(name)
    found = [step.name for step in jaxops.explain(with_gradients, *arguments).operations]
    assert found == ["sparse_einsum"] * (1 + len(data))
    saved = jax.eval_shape(lambda i, d: jax.vjp(lambda d: forward(i, d), d)[1], indices, data)
    assert max(x.size for x in jax.tree.leaves(saved)) <= max(x.size for x in (*indices, *data))


@pytest.mark.parametrize(
    ("equation", "kinds", "sizes", "last"),
    [
        # The narrower side of the weights is the one that travels along the edges.
        ("ed,es,si,io->do", "11--", GRAPH | {"i": 256, "o": 16}, ["einsum", "sparse_einsum"]),
        ("ed,es,si,io->do", "11--", GRAPH | {"i": 16, "o": 256}, ["einsum"]),
        ("es,sf->ef", "1-", GRAPH | {"f": 8}, ["gather"]),
        ("ed,ef->df", "1-", GRAPH | {"f": 8}, ["scatter"]),
        # Joining two lists of entries on their class must not pair each with each.
        ("es,ds,ef->df", "11-", GRAPH | {"f": 8}, ["gather"]),
    ],
)
def test_the_planner_costs_by_entries(equation, kinds, sizes, last):
    assert steps(equation, kinds, sizes)[-len(last) :] == last


def test_a_one_hot_selects_from_two_arrays_apart(rng):
    sizes = {"b": 4, "a": 20, "t": 32, "i": 32, "r": 2, "o": 32}
    example = Example.make(rng, "ba,bti,air,aro->bto", "1---", sizes)
    plan = str(jaxops.explain(example.ours, example.indices, example.data))
    assert "->btr" in plan
    cotangent = normal(rng, (4, 32, 32))
    assert_close(
        Backend("xla").run(example.value_and_gradients, example.indices, example.data, cotangent),
        (example.expected(example.indices, example.data), example.expected_gradients(cotangent)),
    )


def test_a_long_chain_of_hops(rng):
    hops, ids, x = 20, rng.integers(0, 6, (2, 9)), normal(rng, (6, 2))
    operands = [x, [0, "f"]]
    for hop in range(hops):
        operands += [one_hot(ids[0], 6), [f"e{hop}", hop], one_hot(ids[1], 6), [f"e{hop}", hop + 1]]
    adjacency = np.eye(6)[ids[1]].T @ np.eye(6)[ids[0]]
    assert_close(jaxops.einsum(*operands, [hops, "f"]), np.linalg.matrix_power(adjacency, hops) @ x)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["sparse_times_dense", "edge_types"])
@pytest.mark.slow
def test_deterministic_in_any_order_of_programs(triton, rng, name):
    from jaxops._backends.triton.interpret import grid_order

    if not triton.interpreted:
        pytest.skip("a GPU chooses its own order")
    example = Example.make(
        rng, *EXAMPLES[name], {"e": 400, "d": 60, "s": 70, "f": 8, "r": 9, "i": 16, "o": 16}
    )
    cotangent, runs = normal(rng, example.expected(example.indices, example.data).shape), []
    for seed in range(2):
        grid_order.seed(seed)
        runs.append(
            triton.run(
                example.value_and_gradients, example.indices, example.data, cotangent, deterministic=True
            )
        )
    jax.tree.map(np.testing.assert_array_equal, *runs)


HOT, X = one_hot([0, 1, 2], 4), np.ones((4, 2), "float32")


def test_attributes():
    assert (HOT.shape, HOT.prepare().shape) == ((3, 4), (3, 4))
    np.testing.assert_array_equal(HOT.todense(), np.eye(4)[:3])
    assert jaxops.einsum("ec,cf", HOT, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: one_hot([0.5], 4), TypeError, "one_hot: indices must be integers, not float64"),
        (lambda: one_hot([0], 4.0), TypeError, "num_classes must be an integer"),
        (lambda: one_hot([0], -1), ValueError, "num_classes must be 0 or more"),
        (lambda: jax.jit(lambda n: one_hot([0], n))(4), TypeError, "cannot be traced"),
        (
            lambda: jaxops.einsum("ec,cf", HOT, X[:3]),
            ValueError,
            r"c is 4 in operand 0 \(its num_classes\) but 3 in operand 1",
        ),
        (lambda: jaxops.einsum("e,cf", HOT, X), ValueError, r"operand 0 has 1 label.* \(3, 4\)"),
        *(
            (call, TypeError, "only an operand of jaxops.einsum")
            for call in (
                lambda: jaxops.gather_elements(X, HOT),
                lambda: jaxops.einsum("ef->ef", X, addend=HOT),
                lambda: jnp.einsum("ec,cf", HOT, X),
                lambda: jnp.sum(HOT),
                lambda: np.asarray(HOT),
                lambda: 2 * HOT,
                lambda: HOT[0],
            )
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
