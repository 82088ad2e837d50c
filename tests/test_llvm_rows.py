"""The CPU's row kernels between guard pages, on hostile indices, in short tasks that run in any order."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.llvm.cpus import FAMILIES
from jaxops._backends.llvm.rows import kernel, sort
from jaxops._backends.llvm.rows.backend import KERNELS
from jaxops._backends.llvm.rows.work import Work
from jaxops._core.devices import Cpu
from jaxops._tools.explain import sites, target_of, trace
from tests.backends import Backend, abstract, assert_close, normal
from tests.guarded import run_guarded
from tests.index_oracle import read_at, take_positions, write_at
from tests.one_hot_oracle import EXAMPLES, Example
from tests.test_llvm_kernels import processor_for
from tests.test_segments import oracle, segment

each_width = pytest.mark.parametrize("vectors", FAMILIES, ids=lambda vectors: vectors.name)
WIDTHS = dict(zip(FAMILIES, (147, 77, 3)))


@pytest.fixture(autouse=True)
def llvm():
    return Backend.or_skip("llvm")


def guarded_primitive(fn, arguments, operands, vectors, random):
    """The one primitive of `fn`, straight on `operands`: nothing has checked or clipped the indices."""
    processor = processor_for(vectors)

    def launch(description, result, *operands, in_place=False):
        name, text = description.split(" ", 1)
        if name == "sort":
            program = sort.generate(sort.Sort(*json.loads(text), block=37, narrowest=4))
        else:
            program = kernel.generate(Work.parse(text), processor, length=7)
        start = operands[-1] if in_place else None
        before, after = run_guarded(program, processor, result, operands, random, start)
        assert before.tobytes() == after.tobytes()
        return jnp.array(after)

    with jaxops.options(backend="llvm"):
        (site,) = sites(*trace(fn, arguments), target_of("cpu"))
    problem, row_kernel = site.decision.problem, KERNELS[site.operation.name]
    plans = row_kernel.tilings(problem, Cpu("any"))
    return row_kernel.run(problem, plans[0], launch, *map(jnp.asarray, operands))


def hostile(random, count, size, dtype="int32"):
    """Most of them name one place, and some are the extremes of their dtype or just out of range."""
    limits = np.iinfo(dtype)
    extremes = [
        limits.min,
        limits.max,
        limits.max // 2 + 1,
        -1,
        size,
        limits.min + 1,
        min(2**32 + 1, limits.max),
    ]
    ids = np.where(random.random(count) < 0.6, size // 2, random.integers(0, size, count)).astype(dtype)
    ids[random.choice(count, len(extremes), replace=False)] = extremes
    return ids


FALSE_PROMISES = {
    "mode": "promise_in_bounds",
    "indices_are_sorted": True,
    "unique_indices": True,
    "wrap_negative_indices": False,
}


@each_width
@pytest.mark.parametrize(("index_dtype", "axis"), [("int32", 0), ("int64", 1)])
def test_a_gather_reads_nothing_outside(x64, rng, vectors, index_dtype, axis):
    x = np.moveaxis(normal(rng, (11, WIDTHS[vectors])), 0, axis).copy()
    ids = hostile(rng, 50, 11, index_dtype)
    gather = functools.partial(jaxops.gather, axis=axis, **FALSE_PROMISES)
    found = np.asarray(guarded_primitive(gather, (x, ids), (x, ids), vectors, rng))
    positions = take_positions(x, ids, axis, wrap=False)
    np.testing.assert_array_equal(found[positions >= 0], read_at(x, positions, 0)[positions >= 0])


@each_width
@pytest.mark.parametrize(
    ("reduction", "dtype", "index_dtype"),
    [("add", "bfloat16", "int64"), ("update", "int8", "int32"), ("max", "float64", "int32")],
)
def test_a_scatter_writes_nothing_outside(x64, rng, vectors, reduction, dtype, index_dtype):
    x, updates = (normal(rng, (rows, WIDTHS[vectors]), dtype) for rows in (23, 90))
    ids = hostile(rng, 90, 23, index_dtype)
    scatter = functools.partial(jaxops.scatter, reduction=reduction, **FALSE_PROMISES)
    found = guarded_primitive(scatter, (x, ids, updates), (x, updates, ids), vectors, rng)
    assert_close(found, write_at(x, take_positions(x, ids, wrap=False), updates, reduction))


@each_width
@pytest.mark.parametrize("name", ["sum", "argmax"])
def test_segments_that_span_many_tasks(rng, vectors, name):
    data, ids = normal(rng, (200, WIDTHS[vectors]), "int32"), hostile(rng, 200, 150)
    blank = np.zeros((150, WIDTHS[vectors]), "int32")
    found = guarded_primitive(segment(name, 150), (data, ids), (blank, data, ids), vectors, rng)
    assert_close(found, oracle(name, data, ids, 150))


@each_width
@pytest.mark.parametrize("name", ["sparse_times_dense", "edge_scores", "embedding_bag", "finite_elements"])
def test_a_one_hot_step_follows_no_bad_index(rng, vectors, name):
    sizes = dict(zip("edsfhblvinjm", (40, 9, 7, WIDTHS[vectors], 2, 9, 5, 6, 3, 8, 3, 8)))
    example = Example.make(rng, *EXAMPLES[name], sizes)
    classes = filter(None, example.classes)
    indices = [hostile(rng, x.size, size).reshape(x.shape) for x, size in zip(example.indices, classes)]
    step = functools.partial(example.ours, optimize=[tuple(range(len(example.classes)))])
    found = guarded_primitive(step, (indices, example.data), (*example.data, *indices), vectors, rng)
    assert_close(found, example.expected(indices, example.data))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logsumexp_is_right_to_the_last_bits_at_every_gap(llvm, x64, dtype):
    limits = np.finfo(dtype)
    gaps = np.linspace(np.log(limits.smallest_normal) + 1e-3, 0, 4001).astype(dtype)
    data = np.stack([gaps, np.zeros_like(gaps)])
    found = llvm.run(segment("logsumexp", 1), data, np.zeros(2, "int32"))
    expected = np.log1p(np.exp(gaps.astype(np.longdouble)))
    np.testing.assert_allclose(np.asarray(found[0]), expected.astype(dtype), rtol=0, atol=2 * limits.eps)


def backend_of(fn, *types):
    return jaxops.explain(fn, *types, device="cpu").operations[-1].backend


@pytest.mark.parametrize(
    ("call", "shape", "chosen"),
    [
        (segment("sum", 1000), (1 << 17, 64), "xla"),
        (segment("sum", 1000, indices_are_sorted=True), (1 << 17, 64), "llvm"),
        (segment("sum", 1 << 17), (1 << 17, 64), "llvm"),
        (segment("logsumexp", 1000), (1 << 17, 64), "llvm"),
        (segment("sum", 1000), (1 << 24, 1), "xla"),
        (segment("sum", 1000), (1000, 64), "xla"),
        (jaxops.gather, (1 << 17, 64), "xla"),
    ],
)
def test_what_auto_takes(call, shape, chosen):
    assert backend_of(call, abstract(shape), abstract(shape[:1], "int32")) == chosen


@pytest.mark.parametrize(("length", "chosen"), [(1 << 10, "llvm"), (1 << 20, "xla")])
def test_auto_leaves_long_sums_to_xla(length, chosen):
    def dots(ids, x, y):
        return jaxops.einsum("es,sf,f->e", jaxops.one_hot(ids, 2), x, y, optimize=[(0, 1, 2)])

    assert backend_of(dots, abstract((2048,), "int32"), abstract((2, length)), abstract((length,))) == chosen


def test_a_donated_array_is_updated_in_place(llvm):
    types = abstract((4096, 64)), abstract((8,), "int32"), abstract((8, 64))
    with llvm.options():
        add = jax.jit(functools.partial(jaxops.scatter, reduction="add"), donate_argnums=0)
        compiled = add.lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 8 and " copy(" not in compiled.as_text()
