"""The CPU's cell kernel between guard pages, with padding, on every width of vector."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.llvm import BACKEND, totals
from jaxops._backends.llvm.cells import backend, kernel
from jaxops._backends.llvm.cells.work import CellWork
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import Backend, assert_close, normal
from tests.support.cpu_kernels import each_width, guarded_launcher, hostile
from tests.support.one_hot_oracle import Example

CASES = {
    "elements": ("ein,eij,ejm,m->n", "1-1-", {"i": 5, "j": 11, "n": 37, "m": 9}),
    "elasticity": ("ein,eiajb,ejm,mb->na", "1-1-", {"i": 2, "j": 4, "a": 3, "b": 3, "n": 13, "m": 9}),
    "deposition": ("eax,eby,ea,eb,e->xy", "11---", {"a": 2, "b": 3, "x": 5, "y": 7}),
    "interpolation": ("eax,eby,ea,eb,xyd->ed", "11---", {"a": 3, "b": 2, "x": 5, "y": 7, "d": 3}),
    "table": ("ex,ey,e->xy", "11-", {"x": 5, "y": 7}),
    "matrix_vector": ("er,ec,e,c->r", "11--", {"r": 9, "c": 5}),
    "bags": ("ekv,vd->de", "1-", {"k": 12, "v": 9, "d": 2}),
    "counts": ("ekv,e->e", "1-", {"k": 3, "v": 9}),
    "total": ("ekv,ek,vd->d", "1--", {"k": 3, "v": 9, "d": 5}),
}


@pytest.fixture(autouse=True)
def llvm():
    return Backend.or_skip("llvm")


def in_one_step(rng, name, dtype="float32", index_dtype="int32"):
    equation, kinds, sizes = CASES[name]
    example = Example.make(rng, equation, kinds, sizes | {"e": 70}, dtype, padding=0)
    example.indices = [x.astype(index_dtype) for x in example.indices]
    for array, count in zip(example.indices, filter(None, example.classes)):
        array[:8] = hostile(rng, array[:8].size, count, index_dtype).reshape(array[:8].shape)
    return example, {"optimize": [tuple(range(len(kinds)))]}


@pytest.mark.sample(7)
@each_width
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("dtype", "index_dtype", "copy_dtype"),
    [("float32", "int32", "float32"), ("bfloat16", "int32", "float64"), ("float64", "int64", "float64")],
)
def test_cells_touch_nothing_outside(x64, rng, monkeypatch, vectors, name, dtype, index_dtype, copy_dtype):
    monkeypatch.setattr(kernel, "TASK_TERMS", 50)
    monkeypatch.setattr(totals, "PAGE", 32)
    monkeypatch.setattr(kernel, "FAR_BYTES", 100)
    example, path = in_one_step(rng, name, dtype, index_dtype)
    *_, site = sites(
        *trace(lambda *xs: example.ours(*xs, **path), (example.indices, example.data)), target_of("cpu")
    )
    work = backend.work_of(problem := site.decision.problem)
    work = work._replace(indices=[index._replace(dtype=index_dtype) for index in work.indices])
    work = work._replace(copies=3, copy_dtype=copy_dtype) if work.copies else work

    old = [np.zeros(*problem.result)] * bool(problem.spec.old)
    found = BACKEND.kernels["nest"].run(
        problem, work, guarded_launcher(vectors, rng), *map(jnp.asarray, old + example.data + example.indices)
    )
    assert_close(found, example.expected(example.indices, example.data))


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["elements", "deposition", "interpolation"])
def test_a_nan_in_the_padding_reaches_no_value_or_gradient(llvm, rng, name):
    example, path = in_one_step(rng, name)
    example.indices[0][3] = -1
    cotangent = normal(rng, (value := example.expected(example.indices, example.data)).shape)
    expected = value, example.expected_gradients(cotangent)
    example.data[0][3] = np.nan

    def both(*arguments):
        return example.value_and_gradients(*arguments, **path)

    arguments = example.indices, example.data, cotangent
    with jaxops.options(backend="llvm"):
        assert all(
            isinstance(x.decision.choice.tiles, CellWork)
            for x in sites(*trace(both, arguments), target_of("cpu"))
        )
    assert_close(llvm.run(both, *arguments), expected)


def test_many_small_terms_at_one_place_are_not_lost(llvm):
    ids, weights = np.zeros((1 << 17, 2), "int32"), np.full((1 << 17, 2), 1e-8, "float32")
    weights[0] = 1

    def total(ids, weights, scale):
        return jaxops.einsum(
            "ekv,ek,e->v", jaxops.one_hot(ids, 1 << 17), weights, scale, optimize=[(0, 1, 2)]
        )

    found = jax.jit(total)(ids, weights, np.ones(1 << 17, "float32"))
    assert_close(found[0], weights.sum(dtype="float64"))


@pytest.mark.parametrize("queries", [5, 40])
def test_a_small_table_whose_last_axis_is_indexed_is_read_in_rows(llvm, rng, queries):
    codes, tables = rng.integers(-1, 7, (300, 8), "int32"), normal(rng, (queries, 8, 6))
    dense, cotangent = np.float64(codes[..., None] == np.arange(6)), normal(rng, (queries, 300))

    def with_gradient(codes, tables):
        value, back = jax.vjp(lambda x: jaxops.einsum("nmc,qmc->qn", jaxops.one_hot(codes, 6), x), tables)
        return value, *back(cotangent)

    expected = np.einsum("nmc,qmc->qn", dense, tables), np.einsum("nmc,qn->qmc", dense, cotangent)
    assert_close(llvm.run(with_gradient, codes, tables), expected)
    with llvm.options():
        assert f"tensor<8x6x{queries}xf32>" in jax.jit(with_gradient).lower(codes, tables).as_text()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("step", "width"), [(2, 16), (3, 21), (2, 21)])
def test_numbers_that_lie_a_few_apart_are_loaded_as_vectors(llvm, x64, rng, step, width, dtype):
    ids, table, x = (
        rng.integers(-1, 5, 30),
        normal(rng, (5, width, step), dtype),
        normal(rng, (30, width, step), dtype),
    )
    found = llvm.run(
        lambda ids, *xs: jaxops.einsum("va,afi,vfi->vf", jaxops.one_hot(ids, 5), *xs), ids, table, x
    )
    assert_close(found, (ids >= 0)[:, None] * (np.float64(table[ids]) * x).sum(-1))
