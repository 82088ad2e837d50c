"""The CPU's row kernels between guard pages, on hostile indices, in short tasks that run in any order."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.llvm.cpus import FAMILIES
from jaxops._backends.llvm.rows import backend as row_backend
from jaxops._backends.llvm.tables import sorted_table
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import Backend, abstract, assert_close, normal
from tests.support.cpu_kernels import each_width, guarded_launcher, hostile
from tests.support.index_oracle import read_at, take_positions, write_at
from tests.support.one_hot_oracle import EXAMPLES, Example
from tests.support.segment_oracle import oracle, segment

WIDTHS = dict(zip(FAMILIES, (291, 77, 3)))


@pytest.fixture(autouse=True)
def llvm():
    return Backend.or_skip("llvm")


def guarded_primitive(fn, arguments, operands, vectors, random, copies=0, longest_sum=0, in_place=True):
    """The last primitive of `fn`, straight on `operands`: nothing has checked or clipped the indices."""
    with jaxops.options(backend="llvm"):
        *_, site = sites(*trace(fn, arguments), target_of("cpu"))
    problem = site.decision.problem
    (work,) = (work for work in row_backend.tilings(problem) if not work.schedule.copies)
    work = work.scheduled(copies_old=work.keeps_old and not in_place)
    if longest_sum:
        work = work.scheduled(copies=copies, longest_sum=longest_sum)
    elif copies and work.targets is not None:
        work = work.scheduled(
            copies=copies, sums_in_float64=work.total == "float32" and work.reduction != "max"
        )
    return row_backend.run(problem, work, guarded_launcher(vectors, random), *map(jnp.asarray, operands))


FALSE_PROMISES = {
    "mode": "promise_in_bounds",
    "indices_are_sorted": True,
    "unique_indices": True,
    "wrap_negative_indices": False,
}


@pytest.mark.sample(3)
@each_width
@pytest.mark.parametrize(("index_dtype", "axis"), [("int32", 0), ("int64", 1)])
def test_a_gather_reads_nothing_outside(x64, rng, vectors, index_dtype, axis):
    x = np.moveaxis(normal(rng, (11, WIDTHS[vectors])), 0, axis).copy()
    ids = hostile(rng, 50, 11, index_dtype)
    gather = functools.partial(jaxops.gather, axis=axis, **FALSE_PROMISES)
    found = np.asarray(guarded_primitive(gather, (x, ids), (x, ids), vectors, rng))
    positions = take_positions(x, ids, axis, wrap=False)
    np.testing.assert_array_equal(found[positions >= 0], read_at(x, positions, 0)[positions >= 0])


@pytest.mark.sample(5)
@each_width
@pytest.mark.parametrize(
    ("reduction", "dtype", "index_dtype", "copies", "in_place"),
    [
        ("add", "bfloat16", "int64", 0, True),
        ("add", "float32", "int32", 3, False),
        ("update", "int8", "int32", 0, False),
        ("update", "complex128", "int32", 0, True),
        ("max", "float64", "int32", 2, True),
    ],
)
def test_a_scatter_writes_nothing_outside(x64, rng, vectors, reduction, dtype, index_dtype, copies, in_place):
    x, updates = (normal(rng, (rows, WIDTHS[vectors]), dtype) for rows in (43, 90))
    ids = hostile(rng, 90, 43, index_dtype)
    scatter = functools.partial(jaxops.scatter, reduction=reduction, **FALSE_PROMISES)
    found = guarded_primitive(
        scatter, (x, ids, updates), (x, updates, ids), vectors, rng, copies, in_place=in_place
    )
    assert_close(found, write_at(x, take_positions(x, ids, wrap=False), updates, reduction))


@pytest.mark.parametrize("copies", [0, 2])
def test_a_kernel_wraps_negative_indices_once(rng, copies):
    x, updates, ids = (
        normal(rng, (43, 2)),
        normal(rng, (90, 2)),
        hostile(rng, 90, 43) - rng.choice([0, 43, 86], 90),
    )
    ids, positions = ids.astype("int32"), take_positions(x, ids.astype("int32"))
    add, run = (
        functools.partial(jaxops.scatter, reduction="add"),
        functools.partial(guarded_primitive, vectors=FAMILIES[1], random=rng),
    )
    found = run(add, (x, ids, updates), (x, updates, ids), copies=copies)
    assert_close(found, write_at(x, positions, updates, "add"))
    found = run(functools.partial(jaxops.gather, fill_value=0), (x, ids), (x, ids))
    assert_close(found, read_at(x, positions, 0))


@pytest.mark.sample(3)
@each_width
@pytest.mark.parametrize(("name", "copies"), [("sum", 0), ("sum", 5), ("argmax", 0)])
def test_segments_that_span_many_tasks(rng, vectors, name, copies):
    data, ids = normal(rng, (200, WIDTHS[vectors]), "int32"), hostile(rng, 200, 150)
    ids[60:] = np.sort(ids[60:])[::-1]  # so that each copy grows, downwards, and meets runs
    blank = np.zeros((150, WIDTHS[vectors]), "int32")
    found = guarded_primitive(segment(name, 150), (data, ids), (blank, data, ids), vectors, rng, copies)
    assert_close(found, oracle(name, data, ids, 150))


@pytest.mark.parametrize("places", [3, 150])
def test_a_sum_in_two_levels(rng, places):
    data, ids = normal(rng, (200, 19), "int32"), hostile(rng, 200, places)
    ids[120:] = np.sort(ids[120:])
    operands = np.zeros((places, 19), "int32"), data, ids
    found = guarded_primitive(
        segment("sum", places), (data, ids), operands, FAMILIES[1], rng, 3, longest_sum=2
    )
    assert_close(found, oracle("sum", data, ids, places))


def test_wide_rows_in_copies_do_not_drift(llvm):
    ids = np.tile(np.int32([0, 39_999]), 1 << 17)

    def total(x, ids):
        return jaxops.segment_sum(jnp.broadcast_to(x, (len(ids), 16)), ids, 40_000)[ids[:2]]

    with llvm.options():
        assert "reduced into 2 x" in jaxops.explain(total, np.float32(0.1), ids).operations[0].tiles
    assert_close(llvm.run(total, np.float32(0.1), ids), np.full((2, 16), 0.1 * 2**17), 2e-5)


def state_of(pair):
    return np.where(pair[0] == -np.inf, 0, pair[0]), np.where(pair[0] == -np.inf, 1, pair[1])


@pytest.mark.sample(2)
@each_width
@pytest.mark.parametrize("copies", [0, 3])
def test_both_halves_of_a_softmax(rng, vectors, copies):
    data, ids = normal(rng, (90, WIDTHS[vectors])), hostile(rng, 90, 20)
    blank = np.zeros((2, 20, WIDTHS[vectors]), "float32")
    state = guarded_primitive(segment("logsumexp", 20), (data, ids), (blank, data, ids), vectors, rng, copies)
    found = guarded_primitive(
        segment("softmax", 20), (data, ids), (data, *state_of(state), ids), vectors, rng
    )
    assert_close(found, oracle("softmax", data, ids, 20))


@pytest.mark.sample(4)
@each_width
@pytest.mark.parametrize(
    ("name", "copies"),
    [("sparse_times_dense", 0), ("edge_scores", 0), ("embedding_bag", 0), ("finite_elements", 2)],
)
def test_a_one_hot_step_follows_no_bad_index(rng, vectors, name, copies):
    sizes = dict(zip("edsfhblvinjm", (40, 9, 7, WIDTHS[vectors], 2, 9, 5, 6, 5, 8, 5, 8)))
    example = Example.make(rng, *EXAMPLES[name], sizes)
    classes = filter(None, example.classes)
    indices = [hostile(rng, x.size, size).reshape(x.shape) for x, size in zip(example.indices, classes)]
    step = functools.partial(example.ours, optimize=[tuple(range(len(example.classes)))])
    found = guarded_primitive(step, (indices, example.data), (*example.data, *indices), vectors, rng, copies)
    assert_close(found, example.expected(indices, example.data))


@pytest.mark.sample(2)
@each_width
@pytest.mark.parametrize("output", ["dku", "ek"])
def test_no_bad_index_leaves_a_block(rng, vectors, output):
    sizes = dict(zip("zikusde", (12, 4, 5, WIDTHS[vectors], 6, 7, 70)))
    hots = "zi,zk,es,ed" if "d" in output else "zi,zk,es"
    example = Example.make(rng, f"z,siu,eu,{hots}->{output}", "---" + "1" * len(hots.split(",")), sizes)
    classes = filter(None, example.classes)
    indices = [hostile(rng, x.size, size) for x, size in zip(example.indices, classes)]
    step = functools.partial(example.ours, optimize=[tuple(range(len(example.classes)))])
    *_, site = sites(*trace(step, (indices, example.data)), target_of("cpu"))
    assert "70 rows" in str(row_backend.tilings(site.decision.problem)[0])
    found = guarded_primitive(step, (indices, example.data), (*example.data, *indices), vectors, rng)
    assert_close(found, example.expected(indices, example.data))


ORDERS = {
    "none": lambda rng, true: None,
    "true": lambda rng, true: true,
    "unstable": lambda rng, true: np.concatenate([true[:90], true[90:110][::-1], true[110:]]),
    "repeated": lambda rng, true: np.where(np.arange(200) == 74, true[73], true),
    "hostile": lambda rng, true: hostile(rng, 200, 200),
}


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_the_sort_believes_no_claim(rng, is_sorted, order):
    keys = hostile(rng, 200, 150)
    keys = np.sort(keys.view("uint32")).view("int32") if is_sorted else keys
    claimed = ORDERS[order](rng, np.argsort(keys, kind="stable").astype("int32"))
    table = np.asarray(sorted_table(guarded_launcher(FAMILIES[1], rng), keys, 150, claimed))
    for key, (start, stop) in enumerate(itertools.pairwise(table[:151])):
        np.testing.assert_array_equal(table[151:][start:stop], np.flatnonzero(keys == key))
    # Only a true order, taken as it is, leaves negative padding in front.
    assert (table[0] > 0) == (order == "true")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_exponential_is_within_its_stated_error(x64, rng, dtype):
    gaps = rng.uniform(np.log(np.finfo(dtype).smallest_normal) + 1e-3, 0, (1, 50_000)).astype(dtype)
    state, ids = np.stack([np.zeros_like(gaps), np.ones_like(gaps)]), np.zeros(1, "int32")
    found = guarded_primitive(segment("softmax", 1), (gaps, ids), (gaps, *state, ids), FAMILIES[1], rng)
    expected = np.exp(gaps.astype(np.longdouble))
    assert (np.abs(np.asarray(found) - expected) / np.spacing(expected.astype(dtype))).max() < 1.5


def test_a_hot_place_among_many_is_summed_accurately(llvm):
    count = 1 << 20
    ids = np.where(np.arange(count) % 2, 7, np.arange(count) // 16).astype("int32")
    found = llvm.run(segment("sum", count // 16), np.full(count, 0.1, "float32"), ids)
    np.testing.assert_allclose(found, np.bincount(ids) * float(np.float32(0.1)), rtol=1e-6)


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
        (segment("sum", 1000), (1 << 17, 64), "llvm"),
        (segment("logsumexp", 1000), (1 << 17, 64), "llvm"),
        (segment("softmax", 1000), (1 << 17, 1), "xla"),
        (segment("sum", 1000), (1 << 24, 1), "llvm"),
        (segment("sum", 1 << 24), (1 << 24, 1), "xla"),
        (segment("sum", 1000), (1000, 64), "xla"),
        (jaxops.gather, (1 << 15, 64), "xla"),
        (jaxops.gather, (1 << 20, 64), "llvm"),
        (lambda x, ids: jaxops.gather(2 * x, ids[: 1 << 19]), (1 << 20, 64), "xla"),
    ],
)
def test_what_auto_takes(call, shape, chosen):
    assert backend_of(call, abstract(shape), abstract(shape[:1], "int32")) == chosen


@pytest.mark.parametrize(("rows", "chosen"), [(1 << 17, "llvm"), (1 << 21, "xla")])
def test_auto_leaves_it_to_xla_where_most_writes_lose(rows, chosen):
    types = abstract((1 << 17, 128)), abstract((rows,), "int32"), abstract((rows, 128))
    assert backend_of(jaxops.scatter, *types) == chosen


@pytest.mark.parametrize("reduction", ["gather", "add"])
def test_no_wrapped_copy_of_the_indices_is_stored(llvm, reduction):
    call = (
        jaxops.gather
        if reduction == "gather"
        else lambda x, ids: jaxops.scatter(x, ids, 1.0, reduction="add")
    )
    with llvm.options():
        compiled = jax.jit(call).lower(abstract((8,)), abstract((4096,), "int32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@pytest.mark.parametrize(
    ("sums", "entries", "length", "chosen"),
    [(2, 256, 1 << 10, "xla"), (2048, 256, 1 << 10, "llvm"), (2, 1, 1 << 18, "llvm")],
)
def test_auto_leaves_a_few_long_sums_over_entries_to_xla(sums, entries, length, chosen):
    def dots(ids, x, y):
        return jaxops.einsum("eks,sf,f->e", jaxops.one_hot(ids, 2), x, y, optimize=[(0, 1, 2)])

    ids = abstract((sums, entries), "int32")
    assert backend_of(dots, ids, abstract((2, length)), abstract((length,))) == chosen


def test_a_donated_array_is_updated_in_place(llvm):
    types = abstract((4096, 64)), abstract((8,), "int32"), abstract((8, 64))
    with llvm.options():
        add = jax.jit(functools.partial(jaxops.scatter, reduction="add"), donate_argnums=0)
        compiled = add.lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 8 and " copy(" not in compiled.as_text()
