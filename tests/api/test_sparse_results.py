"""`sparse_like`, `nse`, and the arithmetic and conversions of sparse arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxops
from jaxops import coo, einsum, matmul, one_hot
from tests.support.backends import abstract, assert_close, normal, widened
from tests.support.join_oracle import Example

SIZES = {"i": 33, "j": 34, "k": 35, "l": 36, "f": 3}


def dense(matrix):
    return widened(matrix.to_scipy().toarray())


def padded(arrays, length, fills):
    return [np.pad(x, (0, length - len(x)), constant_values=fill) for x, fill in zip(arrays, fills)]


@pytest.mark.sample(1, xla=0, triton=0)
@pytest.mark.parametrize(
    ("equation", "reduction"),
    [
        ("IJ,JK->ik", "add"),
        ("IJ,JK->ki", "max"),
        ("JI,JK,KL->il", "add"),
        ("IJ,IJ->ij", "add"),
        ("IJ,JK->ijk", "add"),
        ("IJ,jf->fi", "mean"),
        ("IJ->j", "add"),
    ],
)
def test_nse_gives_the_places_that_have_a_term(backend, rng, monkeypatch, equation, reduction):
    monkeypatch.setattr("jaxops._backends.xla.pairs.CPU_CHUNK", 128)
    example = Example(rng, equation, SIZES)
    places, cotangent = example.places(), normal(rng, example.shape)
    nse = places.shape[1] + 3
    (pulled,) = padded([cotangent[*places]], nse, [np.nan])

    def with_gradients(values, coordinates):
        def product(values):
            found = einsum(
                example.equation, *example.operands(values, coordinates), nse=nse, reduction=reduction
            )
            assert found.shape == example.shape and found.one_hots[0].is_sorted
            return found.values, found.coordinates

        found, pull_back, coordinates = jax.vjp(product, values, has_aux=True)
        return coordinates, found, pull_back(pulled)

    result, gradients = example.evaluate(reduction, cotangent)
    expected = padded(places, nse, example.shape), padded([result[*places]], nse, [0]), gradients
    assert_close(backend.run(with_gradients, example.values, example.coordinates), expected)


@pytest.mark.backends("xla", "llvm")
def test_columns_come_in_order_from_several_chunks_and_levels_of_summaries(backend, rng, monkeypatch):
    monkeypatch.setattr("jaxops._backends.xla.pairs.CPU_CHUNK", 1024)
    example = Example(rng, "IJ,JK->ik", {"i": 9, "j": 9, "k": 3000}, 600)
    example.sizes["k"], (j, k) = 300_000, example.coordinates[1]
    example.coordinates[1] = j, np.where(k < 200, k, k * 100)
    places = example.places()
    found = backend.run(
        lambda *own: matmul(*example.operands(*own), nse=places.shape[1]).coordinates,
        example.values,
        example.coordinates,
    )
    assert_close(found, list(places))


@pytest.mark.sample(1, xla=0)
@pytest.mark.backends("xla", "llvm")
def test_too_small_an_nse_gives_the_number_of_places(backend, rng, monkeypatch):
    monkeypatch.setattr("jaxops._backends.xla.pairs.CPU_CHUNK", 128)
    example = Example(rng, "IJ,JK->ik", SIZES)
    count = example.places().shape[1]
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{count} places have a term, but nse=5"):
        backend.run(
            lambda *own: matmul(*example.operands(*own), nse=5).values, example.values, example.coordinates
        )


def test_exact_counts_again_where_a_slice_of_a_tensor_overflows():
    row = coo(np.ones(3), ([1, 1, 1], [5, 0, 10**9]), (2, 2 * 10**9))
    with pytest.raises(ValueError, match="at least 9 places have a term, but nse=0"):
        einsum("ij,ik->ijk", row, row, nse=0)
    assert einsum("ij,ik->ijk", row, row, nse="exact").coordinates[2].tolist() == [0, 5, 10**9] * 3


@pytest.mark.backends("llvm")
def test_nse_under_vmap(backend, rng):
    members = [Example(rng, "IJ,JK->ik", SIZES) for _ in range(2)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *((x.values, x.coordinates) for x in members))
    found = backend.run(jax.vmap(lambda *own: matmul(*members[0].operands(*own), nse=400)), *stacked)
    assert_close(found.to_scipy().toarray(), np.stack([member.evaluate() for member in members]))


@pytest.mark.backends("llvm")
def test_an_order_that_mapping_has_undone_is_not_trusted(backend):
    matrix = coo(np.ones(3), ([0, 1, 2], [1, 2, 0]), (3, 3), indices_are_sorted=True)
    found = backend.run(lambda x: matmul(x, x, nse=3).coordinates, jax.tree.map(jnp.flip, matrix))
    assert_close(found, [np.array([0, 1, 2]), np.array([2, 0, 1])])


def test_no_term_at_all():
    empty = coo(np.zeros(0), ([], []), (4, 4))
    found = jax.jit(lambda: [matmul(empty, empty, nse=2), matmul(np.ones((4, 0)), np.ones((0, 4)), nse=2)])()
    assert_close([(x.values, x.coordinates) for x in found], [np.zeros(2), np.full(2, 4), np.full(2, 4)] * 2)


@pytest.mark.sample(1, xla=0, triton=0)
@pytest.mark.parametrize("equation", ["ij,kj->ik", "IJ,JK->ik", "ij,JK->ik"])
def test_sparse_like_computes_the_given_elements(backend, rng, equation):
    example, mask = Example(rng, equation, SIZES), Example(rng, "IK->ik", SIZES, 90)
    (like,), pulled = mask.operands(mask.values), normal(rng, 90)
    positions, (live,) = mask.listed()
    np.add.at(cotangent := np.zeros(example.shape), (positions["i"], positions["k"]), pulled[live])
    result, gradients = example.evaluate(cotangent=cotangent)
    np.put(expected := np.zeros(90), live, result[positions["i"], positions["k"]])

    def with_gradients(values):
        def product(values):
            found = einsum(example.equation, *example.operands(values), sparse_like=like)
            return found.values, found.coordinates

        found, pull_back, coordinates = jax.vjp(product, values, has_aux=True)
        return coordinates, found, pull_back(pulled)

    assert_close(backend.run(with_gradients, example.values), (mask.coordinates, expected, gradients))


MASK, IDS = np.arange(20).reshape(5, 4) % 3 == 0, np.array([3, 0, -1, 2, 2])
PATTERNS = {
    "scipy": lambda: (scipy.sparse.csr_array(MASK), MASK),
    "batch": lambda: (BCOO.fromdense(1.0 * MASK, n_batch=1), MASK),
    "one-hot": lambda: (one_hot(IDS, 4), IDS[:, None] == np.arange(4)),
    "transposed columns": lambda: (coo(np.zeros((2, 5)), ([3, 1],), (4, 5)).T, np.arange(4) % 2),
    "no sparse axis": lambda: (coo(np.zeros((1, 5, 4)), (), (5, 4)), 1),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", PATTERNS)
def test_sparse_like_with_every_kind_of_pattern_and_setting(rng, kind):
    x, y, z, (like, mask) = (
        normal(rng, (5, 3), "complex64"),
        normal(rng, (3, 4)),
        normal(rng, 4),
        PATTERNS[kind](),
    )

    @jax.jit
    def ways(x):
        settings = {"conj": [True, False, False], "alpha": 2, "addend": z, "optimize": [(1, 2), (0, 1)]}
        return [
            einsum("ij,jk,k->ik", x, y, z, sparse_like=like, **settings),
            einsum(
                "ij,jk->ik", x.real, y, sparse_like=like, combine=lambda x, y: abs(x - y), reduction="max"
            ),
        ]

    found, expected = ways(x), [2 * widened(x).conj() @ y * z + z, abs(x.real[..., None] - y).max(1)]
    assert_close([each.to_scipy().toarray() for each in found], [each * mask for each in expected])
    assert kind != "scipy" or found[0].one_hots[0].is_sorted


def test_arithmetic(rng):
    first, second = (Example(rng, "IJ->ij", {"i": 5, "j": 4}, 12) for _ in range(2))
    (a,), (b,), x, y = (
        first.operands(first.values),
        second.operands(second.values),
        first.evaluate(),
        second.evaluate(),
    )
    rows = coo(np.float32([[1, 2, 3, 4, 5]]), ([2],), (4, 5))
    unsigned = coo(np.uint8([3]), ([1], [1]), (5, 4))

    @jax.jit
    def results(a, b, step):
        arrays = [-a, a + step * b, a - b / 4, np.float32(2) * a * 3, sum([a, b]), a + rows.T, a - unsigned]
        return arrays, (a.sum(), a.sum(0), a.T.sum((-1,))), jax.grad(lambda s: (s * a / s**2).sum())(step)

    arrays, sums, slope = results(a, b, 0.5)
    expected = [-x, x + y / 2, x - y / 4, 6 * x, x + y, x + dense(rows).T, x - dense(unsigned)]
    assert_close([each.to_scipy().toarray() for each in arrays], expected)
    assert_close((sums, slope), (x.sum(), x.sum(0), x.sum(0), -4 * x.sum()))
    assert arrays[1].values.shape == (24,)
    assert a.astype("bfloat16").dtype == "bfloat16" and a.astype("bfloat16").to_scipy().dtype == "float32"
    assert coo(np.ones(2, bool), ([0, 0],), (1,)).sum() == 2


@pytest.mark.sample(1)
@pytest.mark.parametrize("form", ["plain", "wide", "dense axis", "transposed", "batch"])
def test_sum_duplicates_and_conversions(rng, form):
    ids, size = np.int32([3, -1, 0, 3, 0, 2]), 10**5 if form == "wide" else 4
    if form in ("plain", "wide"):
        matrix = coo(normal(rng, 6), (ids, ids), (size, size))
    elif form == "batch":
        matrix = jax.vmap(lambda values: coo(values, (ids,), (4,)))(normal(rng, (2, 6)))
    else:
        matrix = coo(normal(rng, (6, 2)), (ids,), (4, 2))
    matrix = matrix.T if form == "transposed" else matrix
    merged = jax.jit(lambda matrix: matrix.sum_duplicates(4))(matrix)
    assert merged.coordinates[0].reshape(-1, 4).tolist()[0] == [0, 2, 3, size]
    assert abs(merged.to_scipy() - matrix.to_scipy()).max() < 1e-6
    assert jax.eval_shape(lambda x: x.sum_duplicates(), matrix).values.shape == matrix.values.shape
    if form != "wide":
        assert_close(jax.jit(lambda x: x.to_bcoo().todense())(matrix), dense(matrix))


def test_a_one_hot_has_a_sum_and_a_transpose(rng):
    ids, x = np.array([2, 0, -1, 2, 1]), normal(rng, (5, 2), "float16")
    matrix = 1.0 * (ids[:, None] == np.arange(3))
    found = jax.jit(lambda p, q: (p.sum(0), p.sum(), q.sum(0), q @ x, q @ q.T, q.todense()))(
        p := one_hot(ids, 3), p.T
    )
    expected = matrix.sum(0), matrix.sum(), matrix.sum(1), matrix.T @ x, matrix.T @ matrix, matrix.T
    assert_close(found, expected)
    assert (found[3].dtype, found[4].dtype, p.T.shape) == ("float16", "float32", (3, 5))


def test_a_dense_result_that_cannot_fit_is_refused(monkeypatch):
    def square(values, ids, **keywords):
        matrix = coo(values, (ids, ids), (size, size))
        return jax.tree.leaves(matmul(matrix, matrix, **keywords))

    size, arguments = 20_000_000, (abstract((1000,)), abstract((1000,), "int32"))
    with pytest.raises(ValueError, match=r"20000000\], would take 1,600,000\.0 GB, .* nse, .* sparse_like"):
        jax.eval_shape(square, *arguments)
    assert jax.eval_shape(lambda *xs: square(*xs, nse=7), *arguments)[0].shape == (7,)
    size = 20_000
    monkeypatch.setattr("jaxops._api.einsum.fitting.available_bytes", lambda mesh: 4 * size**2)
    assert jax.eval_shape(lambda *xs: square(*xs), *arguments)[0].shape == (size, size)


def test_what_is_traced_for_a_larger_machine_is_not_refused(monkeypatch):
    def square(values, ids):
        return (matrix := coo(values, (ids, ids), (20_001, 20_001))) @ matrix

    def lookup(ids, table):
        return einsum("blv,vd->bld", one_hot(ids, 1000), table)

    monkeypatch.setattr("os.sysconf", lambda name: 1 << 14, raising=False)
    assert jax.eval_shape(lookup, abstract((4096, 8192), "int32"), abstract((1000, 4096))).size == 2**37
    arguments = abstract((10,)), abstract((10,), "int32")
    assert jaxops.explain(square, *arguments, device="H200").operations


@pytest.mark.backends("llvm")
def test_a_dense_axis_of_a_pattern_with_64_bit_types(backend, x64):
    assert_close(dense(einsum("ij,k->ijk", A, np.ones(2), nse=6)), np.stack([dense(A)] * 2, -1))


def test_padding_stays_zero_under_any_alpha():
    like = coo(np.ones(2), ([1, 3],), (3,))
    assert einsum("i->i", jnp.ones(3), alpha=np.inf, sparse_like=like).values.tolist() == [np.inf, 0]


def test_out_sharding_holds_where_padding_is_cleared():
    def largest(values, ids):
        matrix = coo(values, (ids,), (3,))
        return einsum("i->i", matrix, reduction="max", sparse_like=matrix, out_sharding=jax.P()).values

    mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    split = jax.NamedSharding(mesh, jax.P("x"))
    with jax.sharding.use_abstract_mesh(mesh):
        found = jax.eval_shape(largest, *(jax.ShapeDtypeStruct((4,), x, sharding=split) for x in "fi"))
    assert found.sharding.spec == jax.P(None)


def test_an_nse_that_cannot_be_too_small_calls_no_host():
    def lowered(nse):
        return jax.jit(lambda a: a.sum_duplicates(nse).values).lower(A).as_text()

    assert "callback" in lowered(2)
    assert "callback" not in lowered(None)


def test_exactly_as_many_entries_as_any_member_of_a_batch_needs():
    members = coo(np.ones(3), ([1, 1, 1],), (4,)), coo(np.ones(3), ([2, 0, 2],), (4,))
    merged = jax.tree.map(lambda *xs: jnp.stack(xs), *members).sum_duplicates("exact")
    assert (merged.values.tolist(), merged.coordinates[0].tolist()) == ([[3, 0], [1, 2]], [[1, 4], [0, 2]])


A, X = coo(np.ones(3), ([0, 1, 2], [1, 2, 0]), (3, 3)), np.ones((3, 3))


@pytest.mark.sample(8)
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: matmul(A, A, nse=3, sparse_like=A), ValueError, "pass only one"),
        (lambda: matmul(A, A, sparse_like=X), TypeError, "sparse_like must be .* not ndarray"),
        (lambda: matmul(A, X[0], sparse_like=A), ValueError, r"shape \(3, 3\), but the result's is \(3,\)"),
        (lambda: matmul(A, A, nse=-1), ValueError, "nse must be from 0"),
        (lambda: matmul(A, A, nse=True), TypeError, 'nse must be a number of entries or "exact"'),
        (lambda: matmul(A, A, nse="all"), TypeError, "not 'all'"),
        (lambda: jax.jit(lambda n: matmul(A, A, nse=n))(3), TypeError, "cannot be traced"),
        (lambda: jax.jit(lambda a: matmul(a, a, nse="exact"))(A), TypeError, "cannot be under jit"),
        (lambda: einsum("ij->", A, nse=1), ValueError, "a scalar has no coordinates"),
        (lambda: einsum("ij->ij", A, nse=3, addend=1), ValueError, "add a COO to the result"),
        (lambda: einsum("ij->ij", A, sparse_like=A, addend=X[:2]), ValueError, "does not broadcast"),
        (lambda: einsum("ij->ij", A, sparse_like=A, conj=[True] * 3), ValueError, "3 flags for 1 operands"),
        (lambda: einsum("ij,jk", A, sparse_like=A), ValueError, "names 2 operands but 1 was given"),
        (lambda: A + X, TypeError, "adds only to another, not to ndarray"),
        (lambda: jnp.ones((3, 3)) - A, TypeError, "adds only to another"),
        (
            lambda: A + coo(np.ones(1), ([0], [0]), (3, 4)),
            ValueError,
            r"\(3, 3\) and \(3, 4\) cannot be added",
        ),
        (lambda: A * X, TypeError, r"only by a scalar, not by ndarray\[3, 3\]"),
        (lambda: A / A, TypeError, "divided only by a scalar"),
        (lambda: A.sum(2), ValueError, "axis=2 is out of range"),
        (lambda: A.sum(0.5), TypeError, "axis must be an integer"),
        (lambda: jax.jit(jaxops.COO.to_scipy)(A), TypeError, "outside jit"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
