"""Sparse arrays as operands, against the dense arrays that NumPy builds from the same entries."""

import functools
import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import P
from jax.experimental.sparse import BCOO, BCSR

import jaxops
from jaxops import coo, einsum
from tests.support.backends import assert_close, has_gpu, normal, operands_of, widened


def entries_of(rng, shape, sparse, count=11, dtype="float32"):
    """In no order, with repeats, a stored zero and padding."""
    coordinates = tuple(rng.integers(-1, size + 1, count) for size in shape[:sparse])
    values = normal(rng, (count, *shape[sparse:]), dtype)
    for array in coordinates:
        array[:3] = 0
    values[:1] = 0
    return values, coordinates


def densified(values, coordinates, shape):
    dense = widened(np.zeros(shape, values.dtype))
    for entry, value in enumerate(widened(values)):
        at = tuple(array[entry] for array in coordinates)
        if all(0 <= position < size for position, size in zip(at, shape)):
            dense[at] += value
    return dense


def thin(rng, shape):
    """Mostly zeros, with a first row of nothing else."""
    dense = normal(rng, shape) * (rng.random(shape) < 0.4)
    dense[0] = 0
    return dense


SIZES = {"i": 5, "j": 4, "k": 3, "f": 6, "o": 1}
# The first operand is sparse along so many axes.
EQUATIONS = [
    ("ij,jf->if", 2),
    ("ij,if->fj", 2),
    ("ijk,jf,kf->if", 3),
    ("ijf,jf->i", 2),
    ("ifk,k->fi", 1),
    ("ii,if->f", 2),
    ("iji,j->i", 2),
    ("ij,if,jf->", 2),
]


@pytest.mark.sample(2, triton=1)
@pytest.mark.parametrize(("equation", "sparse"), EQUATIONS)
def test_values_and_gradients(backend, rng, equation, sparse):
    shape, dense = (operands := operands_of(rng, equation, SIZES))[0].shape, operands[1:]
    values, coordinates = entries_of(rng, shape, sparse)

    def expected(values, *dense):
        return np.einsum(equation, densified(values, coordinates, shape), *map(widened, dense))

    def with_gradients(values, dense):
        result, pull_back = jax.vjp(
            lambda v, d: einsum(equation, coo(v, coordinates, shape), *d), values, dense
        )
        return result, *pull_back(cotangent)

    def gradient(at, arguments):
        """The result is linear in each argument."""
        basis = np.eye(arguments[at].size).reshape(-1, *arguments[at].shape)
        parts = [(expected(*arguments[:at], x, *arguments[at + 1 :]) * cotangent).sum() for x in basis]
        return np.reshape(parts, arguments[at].shape)

    cotangent, arguments = normal(rng, expected(values, *dense).shape), [values, *dense]
    wanted = [expected(*arguments), *(gradient(at, arguments) for at in range(len(arguments)))]
    assert_close(backend.run(with_gradients, values, dense), wanted)


def test_members(rng):
    values, coordinates = entries_of(rng, (5, 4), 2)
    a, dense, x = (
        coo(values, coordinates, (5, 4)),
        densified(values, coordinates, (5, 4)),
        normal(rng, (4, 5)),
    )
    assert (a.shape, a.ndim, a.dtype, a.T.shape) == ((5, 4), 2, np.float32, (4, 5))
    assert repr(a) == "COO(float32[5, 4], 11 entries)" and coo(a) is a
    np.testing.assert_array_equal(a.values, values)
    np.testing.assert_array_equal(a.T.coordinates, coordinates[::-1])
    assert all(hot.is_prepared for hot in a.prepare().one_hots)
    found = jax.jit(lambda a, y: (a.T.todense(), a @ y, y @ a, x @ a, a @ a.T))(a.prepare(), x)
    assert_close(found, (dense.T, dense @ x, x @ dense, x @ dense, dense @ dense.T))


def test_transpose_with_dense_axes(rng):
    values, coordinates = entries_of(rng, (5, 4, 3), 2)
    a = coo(values, coordinates, (5, 4, 3))
    assert (a.T.shape, a.T.T.shape) == ((3, 4, 5), (5, 4, 3))
    assert_close(a.T.todense(), densified(values, coordinates, (5, 4, 3)).T)


def test_every_way_to_write_an_equation(rng):
    values, coordinates = entries_of(rng, (5, 1, 4), 3, dtype="complex64")
    a, dense = coo(values, coordinates, (5, 1, 4)), densified(values, coordinates, (5, 1, 4))
    x, y = normal(rng, (3, 4), "complex64"), normal(rng, (5,))

    @jax.jit
    def ways(a):
        return [
            einsum("...j,...j->...", a, x),
            einsum(x, [1, 2], a, [0, 1, 2], [1, 0], conj=[False, True]).T,
            einsum("kj,ikj,i->k", x, a, y, optimize=[(1, 2), (0, 1)], alpha=2, addend=1),
            einsum("ikj,i,kj->k", a, y, x, optimize=[(1, 2), (0, 1)]),
        ]

    summed = np.einsum("ikj,i,kj->k", dense, y, x)
    assert_close(ways(a), [(dense * x).sum(-1), (dense.conj() * x).sum(-1), 2 * summed + 1, summed])


def test_a_path_counts_the_operands_as_given():
    a, x = coo(np.ones(3), ([0, 1, 2], [1, 2, 0]), (3, 3)), np.ones((3, 3))

    def steps(path):
        explained = jaxops.explain(lambda: einsum("ij,jk,kl->il", a, x, x, optimize=path))
        return [step.name for step in explained.operations if not step.plan.startswith("->")]

    assert steps([(0, 1), (0, 1)]) == ["sparse_einsum", "einsum"]
    assert steps([(1, 2), (0, 1)]) == ["einsum", "sparse_einsum"]
    with pytest.raises(ValueError, match=r"\(0, 3\) does not fit the 3 operands"):
        steps([(0, 3)])
    with pytest.raises(ValueError, match="leaves 2 operands"):
        steps([(1, 2)])


@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_scipy_formats(rng, kind):
    dense, x = thin(rng, (6, 4)), normal(rng, (4, 3))
    for name in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil"):
        matrix = getattr(scipy.sparse, f"{name}_{kind}")(dense)
        assert_close(jaxops.matmul(matrix, x), dense @ x)
        assert [hot.is_sorted for hot in coo(matrix).one_hots] == [name == "csr", name == "csc"]


def test_scipy_keeps_its_entries():
    data, columns, pointers = np.float32([1, 0, 2, 4]), np.int64([2, 0, 2, 1]), np.int64([0, 0, 3, 3, 4])
    a = coo(scipy.sparse.csr_array((data, columns, pointers), (4, 3)))
    np.testing.assert_array_equal([a.values, *a.coordinates], [data, [1, 1, 1, 3], columns])
    vector = scipy.sparse.coo_array(np.float32([0, 2, 3]))
    assert_close(einsum("ij,j->i", a, vector), [np.array([0, 9, 0, 8])])


@pytest.mark.sample(1)
@pytest.mark.parametrize(("batch", "dense_axes"), [(0, 0), (1, 0), (0, 1), (2, 1)])
@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_jax_formats(backend, rng, kind, batch, dense_axes):
    dense = thin(rng, (*(3, 2)[:batch], 5, 4, *[2] * dense_axes))
    matrix = jax.jit(functools.partial(kind.fromdense, nse=23, n_batch=batch, n_dense=dense_axes))(dense)
    equation, x = f"...ij{'k' * dense_axes},jf->...if", normal(rng, (4, 3))

    def loss(data, matrix):
        rebuilt = jax.tree.unflatten(jax.tree.structure(matrix), [data, *jax.tree.leaves(matrix)[1:]])
        return (einsum(equation, rebuilt, x) ** 2).sum() / 2, einsum(equation, rebuilt, x)

    gradient, found = backend.run(jax.grad(loss, has_aux=True), matrix.data, matrix)
    assert_close(found, expected := np.einsum(equation, widened(dense), x))
    # Padding holds zeros, and the loss is quadratic in the data.
    assert gradient.shape == matrix.data.shape
    assert_close((gradient * matrix.data).sum(), (expected**2).sum())


def test_what_jax_formats_allow():
    shared = BCOO((jnp.float32([[1, 2, 4]]), jnp.int32([[[0, -1], [1, 0], [2, 2]]])), shape=(3, 2, 2))
    assert_close(coo(shared).todense(), np.broadcast_to([[0, 1], [2, 0]], (3, 2, 2)))
    unindexed = BCOO((jnp.ones((3, 2)), jnp.zeros((3, 0), int)), shape=(2,))
    assert_close(coo(unindexed).todense(), np.full(2, 3))
    padded = BCSR((jnp.float32([1, 2, np.nan]), jnp.int32([1, 0, 0]), jnp.int32([0, 0, 2])), shape=(2, 2))
    assert_close(coo(padded).todense(), np.array([[0, 0], [2, 1]]))


def test_the_order_of_csr_is_used():
    matrix = scipy.sparse.eye_array(500, format="csr")
    for given in (matrix, BCSR.from_scipy_sparse(matrix)):
        explained = jaxops.explain(jaxops.matmul, given, np.ones((500, 8), "float32"))
        assert "m=sorted index" in explained.operations[-1].plan


@pytest.mark.backends("xla", "llvm")
@pytest.mark.parametrize("entries", [5, 16, 43])
def test_row_ids_ascend_whatever_the_pointers(backend, rng, monkeypatch, entries):
    if backend.name == "llvm":
        monkeypatch.setattr(importlib.import_module("jaxops._backends.llvm.pointers.kernel"), "BLOCK", 8)
    pointers = rng.integers(-3, entries + 4, (3, 8), "int32")
    pointers[0].sort()
    pointers[1, :2] = -(2**31), 2**31 - 1

    def rows(pointers):
        return coo(BCSR((jnp.ones(entries), jnp.zeros(entries, int), pointers), shape=(7, 2))).coordinates[0]

    expected = (pointers[:, None] <= np.arange(entries)[:, None]).sum(-1) - 1
    assert_close(backend.run(jax.vmap(rows, 1), pointers.T), expected)


@pytest.mark.parametrize("width", [(), (3,), (40,)])
@pytest.mark.parametrize("are_valid", [False, True])
def test_csr_times_dense_follows_its_pointers(backend, rng, width, are_valid):
    entries, shape = 9000 if backend.name != "triton" else 90, (23, 17)
    pointers = rng.integers(-3, entries + 4, shape[0] + 1, "int32")
    pointers[:4] = -(2**31), 2**31 - 1, 7, 7
    pointers = np.sort(pointers // 50).clip(2, entries - 3) if are_valid else pointers
    values, columns = normal(rng, (entries,)), rng.integers(-1, shape[1] + 1, entries, "int32")
    rows = (pointers <= np.arange(entries)[:, None]).sum(-1) - 1
    dense = np.einsum(
        "e,ei,ej->ij",
        np.float64(values),
        *(x[:, None] == np.arange(n) for x, n in zip((rows, columns), shape)),
    )
    x, cotangent = normal(rng, (shape[1], *width)), normal(rng, (shape[0], *width))

    def with_gradient(values, columns, pointers, x):
        value, back = jax.vjp(lambda x: jaxops.matmul(BCSR((values, columns, pointers), shape=shape), x), x)
        return value, *back(cotangent)

    assert_close(backend.run(with_gradient, values, columns, pointers, x), (dense @ x, dense.T @ cotangent))
    if backend.name == "llvm":
        with backend.options():
            assert "pointers" in str(jaxops.explain(with_gradient, values, columns, pointers, x))


@pytest.mark.parametrize("kind", ["csr", "csc"])
def test_a_large_scipy_matrix_is_taken_as_it_lies(rng, kind):
    matrix = scipy.sparse.random_array((150, 170), density=0.2, format=kind, rng=rng, dtype="float32")
    matrix.indices, matrix.indptr = np.int64(matrix.indices), np.int64(matrix.indptr)
    dense, x, y = np.float64(matrix.toarray()), normal(rng, (170, 2)), normal(rng, (3, 150))
    assert_close(jaxops.matmul(matrix, x), dense @ x)
    assert_close(jax.vmap(lambda y: jaxops.matmul(y, matrix))(y), y @ dense)
    assert_close(einsum("bi,ij,jf->bf", y, matrix, x, memory_limit=600), y @ dense @ x)
    assert_close(einsum("ij,kj->ik", matrix, matrix), dense @ dense.T)
    assert_close(einsum("ij,ij->ij", matrix, matrix, sparse_like=matrix).todense(), dense * dense)


def test_a_csr_matrix_of_symbolic_shape(rng):
    matrix = scipy.sparse.random_array((5, 7), density=0.5, format="csr", rng=rng, dtype="float32")
    arrays = matrix.data, matrix.indices, matrix.indptr, normal(rng, 7)

    def product(values, columns, pointers, x):
        return jaxops.matmul(BCSR((values, columns, pointers), shape=(pointers.size - 1, x.size)), x)

    shapes = jax.export.symbolic_args_specs(arrays, ("e", "e", "m + 1", "n"))
    assert_close(jax.export.export(jax.jit(product))(*shapes).call(*arrays), matrix @ arrays[-1])


def test_rows_that_have_no_pointers_are_empty(backend, rng):
    matrix = scipy.sparse.random_array((150, 170), density=0.2, format="csr", rng=rng, dtype="float32")
    x = normal(rng, 170)
    expected, pointers = np.pad(matrix @ x, (0, 2850)), matrix.indptr
    matrix.resize(3000, 170)
    matrix.indptr = pointers
    assert_close(backend.run(lambda x: jaxops.matmul(matrix, x), x), expected)


def test_nothing_stored():
    x = np.full((3, 2), np.nan, "float32")
    for matrix in (coo(np.zeros(0), ([], []), (4, 3)), scipy.sparse.csr_array((4, 3))):
        assert_close(jaxops.matmul(matrix, x), np.zeros((4, 2)))
    empty = BCSR((jnp.zeros(0), jnp.zeros(0, int), jnp.zeros(1, int)), shape=(0, 3))
    assert jaxops.matmul(empty, x).shape == (0, 2)


def test_wide_indices_stay_out_of_range(x64):
    a = coo(np.array([1.0, 2.0]), (jnp.array([2**32, 1]), jnp.array([0, 1])), (2, 2))
    b = BCSR((a.values, jnp.array([2**32, 1]), jnp.array([0, 1, 2])), shape=(2, 2))
    assert_close([a.todense(), coo(b).todense()], [np.diag([0, 2])] * 2)


@pytest.mark.backends("xla", "llvm")
def test_vmap_stacks_and_slices(backend, rng):
    members, x = [entries_of(rng, (5, 4), 2) for _ in range(3)], normal(rng, (4, 2))
    values, coordinates = jax.tree.map(lambda *xs: np.stack(xs), *members)

    def both_ways(values, coordinates):
        stack = jax.vmap(lambda v, c: coo(v, c, (5, 4)))(values, coordinates)
        return stack @ x, jax.vmap(lambda a: a @ x)(stack)

    expected = np.stack([densified(*member, (5, 4)) @ x for member in members])
    assert_close(backend.run(both_ways, values, coordinates), [expected] * 2)


def test_the_gradient_of_a_pytree(rng):
    a = coo(np.float32([1, 2, np.nan]), ([0, 1, 2], [1, 1, 0]), (2, 2), indices_are_sorted=True)
    gradient = jax.jit(jax.grad(lambda a: (a @ jnp.array([3.0, 5.0])).sum(), allow_int=True))(a)
    assert_close(gradient.values, np.array([5, 5, 0]))


@pytest.mark.skipif(has_gpu(0), reason="runs on virtual CPU devices")
@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["coo", "bcsr"])
def test_entries_split_over_a_mesh(backend, rng, kind):
    pointers, columns = np.int32([0, 3, 3, 10, 15]), rng.integers(0, 5, 16, "int32")
    rows, values, x = np.repeat(np.arange(5), [3, 0, 7, 5, 1]), normal(rng, 16), normal(rng, (5, 6))

    def product(values, rows, columns, x):
        if kind == "coo":
            return coo(values, (rows, columns), (4, 5), indices_are_sorted=True) @ x
        return jaxops.matmul(BCSR((values, columns, pointers), shape=(4, 5)), x)

    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"))):
        placed = jax.device_put((values, rows, columns, x), (P("d"), P("d"), P("d"), P(None, "m")))
        found = backend.run(product, *placed)
    assert jax.typeof(found).sharding.spec == P(None, "m")
    assert_close(found, densified(values, (rows, columns), (4, 5)) @ x)


@pytest.mark.parametrize("axes", [0, 1, (0, 2), ([2, -3], [0, 2]), np.array([[1], [1]])], ids=str)
def test_tensordot(rng, axes):
    values, coordinates = entries_of(rng, (5, 4, 3), 3)
    dense, x = densified(values, coordinates, (5, 4, 3)).astype("float32"), normal(rng, (3, 4, 5))
    both = jax.jit(lambda *xs: [jaxops.tensordot(each, x, axes) for each in xs])
    assert_close(both(dense, coo(values, coordinates, (5, 4, 3))), [np.tensordot(dense, x, axes)] * 2)


V, IDS, X = np.ones(3), np.arange(3), np.ones((3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: coo(V, (IDS, IDS[:2]), (3, 3)),
            ValueError,
            r"one length, but their shapes are \(3,\), \(2,\)",
        ),
        (lambda: coo(V, (IDS[:, None],), (3,)), ValueError, "must be 1-D"),
        (lambda: coo(V, (IDS, V), (3, 3)), TypeError, "coordinates of axis 1 must be integers, not float64"),
        (lambda: coo(V, np.stack([IDS, IDS]), (3, 3)), TypeError, "coordinates must be a tuple"),
        (lambda: coo(V, (IDS, IDS), (3,)), ValueError, r"2 arrays of coordinates for the shape \(3,\)"),
        (lambda: coo(V, (IDS,), (3, 2)), ValueError, r"values must have the shape \(3, 2\), not \(3,\)"),
        (lambda: coo(V[:2], (IDS,), (3,)), ValueError, r"values must have the shape \(3,\), not \(2,\)"),
        (lambda: coo(V, (IDS,)), TypeError, "shape must be a tuple of integers"),
        (lambda: coo(V, (IDS,), (3.0,)), TypeError, "shape must be a tuple of integers"),
        (lambda: coo(V, (IDS,), (-3,)), ValueError, "negative size"),
        (lambda: coo(X), TypeError, "not ndarray alone"),
        (lambda: coo(coo(V, (IDS,), (3,)), indices_are_sorted=True), ValueError, "brings its own order"),
        (
            lambda: einsum("ij,jk", coo(V, (IDS, IDS), (3, 5)), X),
            ValueError,
            "j is 5 in operand 0 but 3 in operand 1",
        ),
        (lambda: np.asarray(coo(V, (IDS,), (3,))), TypeError, r"call its \.todense"),
        (lambda: jaxops.tensordot(X, X, 3), ValueError, r"axes=3 does not fit the shapes \(3, 4\) and"),
        (lambda: jaxops.tensordot(X, X[:1], (0, 0)), ValueError, r"\[3\] in a but \[1\] in b"),
        (lambda: jaxops.tensordot(X, X, ([0, -2], [0, 1])), ValueError, "axis of a .* named twice"),
        (lambda: jaxops.tensordot(X, X, (0, 2)), ValueError, "axis of b is out of range"),
        (lambda: jaxops.tensordot(X, X, 1.0), TypeError, "axes must be a count"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_other_library_is_loaded_unasked():
    program = (
        "import sys, numpy as np, jaxops\n"
        "jaxops.explain(lambda x: jaxops.coo(x, ([0, 1], [1, 0]), (2, 2)) @ x, np.ones(2), device='cpu')\n"
        "print([*sys.modules.keys() & {'scipy.sparse', 'jax.experimental.sparse', 'jax._src.pallas'}])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_in_one_step_what_is_absent_is_not_multiplied():
    identity, x = scipy.sparse.eye_array(2, format="csr"), np.float32([[np.nan] * 8, [1] * 8])
    assert_close(einsum("ij,jf->if", identity, x, optimize=[(0, 1)]), x)


@pytest.mark.backends("triton")
def test_a_sorted_bcoo_may_count_rows_from_the_end(backend):
    indices = np.int32([[-1, 0], [0, 1], [1, 0], [2, 1]])
    matrix = BCOO((np.float32([1, 2, 3, 4]), indices), shape=(3, 2), indices_sorted=True)
    x = np.float32([[1] * 8, [10] * 8])
    product = backend.run(lambda matrix, x: einsum("ij,jf->if", matrix, x, optimize=[(0, 1)]), matrix, x)
    assert_close(product, np.repeat([[20], [3], [41]], 8, 1))
