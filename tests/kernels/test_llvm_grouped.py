"""The CPU's kernels for rows that share matrices: their values, and their reach between guard pages."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.llvm.compiler import host
from jaxops._backends.llvm.cpus import AVX2, FAMILIES
from jaxops._backends.llvm.grouped import kernel
from jaxops._backends.llvm.grouped.blocks import Cut, blocks_of
from jaxops._backends.llvm.grouped.work import MATRIX, RIGHT, SCORE, GroupedWork
from jaxops._backends.llvm.nests import KERNEL
from jaxops._backends.llvm.toolchain import launch_kernel
from jaxops._core.devices import Cpu
from jaxops._ir.types import accumulator_dtype
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import Backend, abstract, assert_close, normal, widened
from tests.support.cpu_kernels import hostile, processor_for, random_dtypes
from tests.support.guarded import run_guarded
from tests.support.one_hot_oracle import EXAMPLES, Example

SIZES = dict(zip("esdrtkiohjpv", (70, 9, 7, 3, 35, 2, 11, 19, 2, 3, 3, 2)))
EQUATIONS = {
    "edge_types": (*EXAMPLES["edge_types"], "float32"),
    "experts": ("tk,tkr,ti,rio->to", "-1--", "bfloat16"),
    "unpooled": ("tkr,ti,roi->kto", "1--", "float64"),
    "heads_with_gathered_scales": ("es,er,ed,s,eh,shi,rhio->dho", "111----", "complex64"),
    "scattered_features": ("er,es,jso,oprij->pie", "11--", "float32"),
}


@pytest.fixture(autouse=True)
def llvm():
    return Backend.or_skip("llvm")


def in_one_step(example):
    return {"optimize": [tuple(range(len(example.classes)))]}


def is_grouped(operation):
    return operation.backend == "llvm" and "matrices" in operation.tiles


def run_grouped(llvm, fn, *arguments):
    with llvm.options():
        operations = jaxops.explain(fn, *arguments).operations
    assert all(is_grouped(operation) for operation in operations if operation.name == "sparse_einsum")
    return llvm.run(fn, *arguments)


@pytest.mark.parametrize("name", EQUATIONS)
def test_values_and_gradients(llvm, x64, rng, name):
    equation, kinds, dtype = EQUATIONS[name]
    example = Example.make(rng, equation, kinds, SIZES, dtype)
    expected = example.expected(example.indices, example.data)
    cotangent = normal(rng, expected.shape, dtype)
    both = functools.partial(example.value_and_gradients, **in_one_step(example))
    found = run_grouped(llvm, both, example.indices, example.data, cotangent)
    assert_close(found, (expected, example.expected_gradients(cotangent)))


def test_vmap_and_second_derivatives_stay_in_the_kernels(llvm, rng):
    example = Example.make(rng, "es,er,ed,si,rio->do", "111--", SIZES)
    (src, types, dst), (x, matrices) = example.indices, example.data
    many_types, many_x = np.stack([types, types[::-1]]), np.stack([x, -2 * x[::-1]])
    direction, cotangent = normal(rng, matrices.shape), normal(rng, (SIZES["d"], SIZES["o"]))

    def curvature(types, x):
        def gradient(matrices):
            found = example.value_and_gradients(
                [src, types, dst], [x, matrices], cotangent, **in_one_step(example)
            )
            return found[0], found[1][0]

        return jax.jvp(gradient, (matrices,), (direction,))[1]

    found = run_grouped(llvm, jax.vmap(curvature), many_types, many_x)
    for at in range(2):
        moved = Example(
            example.equation, example.classes, [src, many_types[at], dst], [many_x[at], direction]
        )
        expected = moved.expected(moved.indices, moved.data), moved.expected_gradients(cotangent)[0]
        assert_close([leaf[at] for leaf in found], expected)


def test_padding_adds_nothing_where_its_data_is_nan(llvm, x64, rng):
    example = Example.make(rng, "es,er,ed,e,ei,rio->do", "111---", SIZES)
    indices = [hostile(rng, SIZES["e"], size, "int64") for size in filter(None, example.classes)]
    example.indices, cotangent = indices, normal(rng, (SIZES["d"], SIZES["o"]))
    is_live = np.all([(x >= 0) & (x < size) for x, size in zip(indices, example.classes)], axis=0)
    weights, x, matrices = example.data
    data = [np.where(is_live, weights, np.nan), np.where(is_live[:, None], x, np.nan), matrices]
    both = functools.partial(example.value_and_gradients, **in_one_step(example))
    expected = example.expected(indices, example.data), example.expected_gradients(cotangent)
    assert_close(run_grouped(llvm, both, indices, data, cotangent), expected)


@pytest.mark.parametrize("is_tampered", [False, True])
def test_prepared_one_hots(llvm, rng, is_tampered):
    example = Example.make(rng, *EXAMPLES["edge_types"], SIZES)
    cotangent, classes = normal(rng, (SIZES["d"], SIZES["o"])), filter(None, example.classes)
    prepared = [jaxops.one_hot(array, count).prepare() for array, count in zip(example.indices, classes)]

    def tampered(one_hot):
        (indices, order), structure = jax.tree.flatten(one_hot)
        return structure.unflatten([indices, hostile(rng, order.size, order.size)])

    both = functools.partial(example.value_and_gradients, one_hot=lambda x, _: x, **in_one_step(example))
    found = run_grouped(
        llvm, both, list(map(tampered, prepared)) if is_tampered else prepared, example.data, cotangent
    )
    assert_close(
        found, (example.expected(example.indices, example.data), example.expected_gradients(cotangent))
    )


def test_the_score_of_padding_is_zero_whatever_was_in_memory(llvm, x64, rng):
    """Straight on the primitive, where nothing has narrowed the indices."""
    example = Example.make(rng, "es,er,si,eo,rio->e", "11---", SIZES)
    indices = [hostile(rng, SIZES["e"], size, "int64") for size in filter(None, example.classes)]

    def launch(work, result, *operands):
        if not isinstance(work, GroupedWork):
            return launch_kernel(work, result, *operands)
        return jnp.array(run_guarded(kernel.generate(work, host()), host(), result, operands, rng)[0])

    with llvm.options():
        step = functools.partial(example.ours, **in_one_step(example))
        (site,) = sites(*trace(step, (indices, example.data)), target_of("cpu"))
    problem = site.decision.problem
    (work,) = KERNEL.tilings(problem, Cpu("any"))
    found = KERNEL.run(problem, work, launch, *map(jnp.asarray, (*example.data, *indices)))
    assert_close(found, example.expected(indices, example.data))


def random_work(random, form, processor):
    rows, lefts, groups, depth, width = map(int, random.integers((90, 2, 1, 8, 8), (200, 30, 6, 50, 150)))
    pooled = int(random.choice([0, 0, 1, 2, 45])) * (form == RIGHT)
    rights = rows // pooled if pooled else int(random.integers(2, 40))
    result_last = sorted(["left", MATRIX, RIGHT], key=form.__eq__)
    names = dict(zip(result_last, random_dtypes(random, processor)))
    total = np.result_type(*map(accumulator_dtype, names.values())).name
    return GroupedWork(
        form,
        pooled * rights or rows,
        *(lefts, groups, rights, depth, width),
        dtypes=names | {"total": total},
        is_scaled=form != SCORE and random.random() < 0.5,
        is_transposed=form == RIGHT and random.random() < 0.5,
        pooled=pooled,
    )


def random_blocks(random, work, vectors):
    """Small enough that every loop has several rounds, and most end short."""

    def cut(size, least):
        return Cut(size, int(random.integers(least, size + 1)) if random.random() < 0.8 else size)

    tile = dict(zip(("vectors", "height"), vectors.tiles[random.integers(3)]))
    tile["height"] //= 1 + (work.total.kind == "c")
    return blocks_of(work, vectors)._replace(
        **tile,
        stretches=Cut(work.rows, int(random.integers(5, 40))),
        depths=cut(work.depth, 3),
        columns=cut(work.width, 5),
        streams_matrices=random.random() < 0.5,
        batch=int(random.integers(3, 20)),
    )


def random_operands(random, work):
    """The last row of `left` is NaN. Only padding names it, or names rows that do not exist."""
    shapes = {"left": (work.lefts, work.depth), RIGHT: (work.rights, work.width)}
    shapes[MATRIX] = (work.groups, work.depth, work.width)
    arrays = {name: normal(random, shape, work.dtypes[name]) for name, shape in shapes.items()}
    arrays["scale"] = normal(random, work.rows, work.total) if work.is_scaled else np.ones(work.rows)
    counts = {"left_row": work.lefts - 1, "group": work.groups, "right_row": work.rights}
    arrays |= {name: hostile(random, work.rows, count) for name, count in counts.items()}
    if work.pooled:
        arrays["right_row"] = np.arange(work.rows, dtype="int32") // work.pooled
    is_live = np.all([(arrays[name] >= 0) & (arrays[name] < count) for name, count in counts.items()], axis=0)
    arrays["group"][~is_live & (arrays["group"] >= 0) & (arrays["group"] < work.groups)] = -1
    arrays["left"][-1] = arrays["scale"][~is_live] = np.nan
    keys = arrays["right_row" if work.form == RIGHT else "group"]
    order = np.argsort(keys, kind="stable")
    arrays["table"] = np.append(np.searchsorted(keys[order], np.arange(work.targets + 1)), order).astype(
        "int32"
    )
    return arrays, is_live


def by_a_loop(work, arrays, is_live):
    left, matrices, right, scale = (widened(arrays[name]) for name in ("left", MATRIX, RIGHT, "scale"))
    total = np.zeros({MATRIX: matrices, RIGHT: right, SCORE: scale}[work.form].shape, complex)
    for row in np.flatnonzero(is_live):
        source, group, target = (arrays[name][row] for name in ("left_row", "group", "right_row"))
        if work.form == MATRIX:
            total[group] += scale[row] * np.outer(left[source], right[target])
        elif work.form == RIGHT:
            total[target] += scale[row] * left[source] @ matrices[group]
        else:
            total[row] = left[source] @ matrices[group] @ right[target]
    return total


def guarded_twice(random, work, blocks, processor, arrays, shape):
    laid_out = arrays | {MATRIX: arrays[MATRIX].mT if work.is_transposed else arrays[MATRIX]}
    result = abstract(shape, work.total if work.form == SCORE else work.dtype(work.form))
    operands = [laid_out[name] for name in work.operands]
    return run_guarded(kernel.generate(work, processor, blocks), processor, result, operands, random)


@pytest.mark.parametrize("vectors", FAMILIES, ids=lambda vectors: vectors.name)
@pytest.mark.parametrize("form", [RIGHT, MATRIX, SCORE])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sample(12)
def test_random_plans_between_guard_pages(vectors, form, seed):
    random = np.random.default_rng([seed, vectors.nbytes, *form.encode()])
    processor = processor_for(vectors)
    work = random_work(random, form, processor)
    arrays, is_live = random_operands(random, work)
    expected = by_a_loop(work, arrays, is_live)
    blocks = random_blocks(random, work, vectors)
    before, after = guarded_twice(random, work, blocks, processor, arrays, expected.shape)
    assert before.tobytes() == after.tobytes()
    written = is_live if form == SCORE else slice(None)
    assert_close(after[written], expected[written] if work.total.kind == "c" else expected[written].real)


@pytest.mark.parametrize("form", [RIGHT, MATRIX, SCORE])
def test_no_missing_row_is_read_even_if_it_is_not_marked_as_padding(rng, form):
    dtypes = dict.fromkeys(["left", MATRIX, RIGHT, "total"], "float32")
    work = GroupedWork(form, 100, 5, 1, 7, 9, 10, dtypes, is_scaled=False, is_transposed=False, pooled=0)
    arrays, _ = random_operands(rng, work)
    arrays["left"][-1], arrays["group"][:] = 1, 0
    if form != RIGHT:
        arrays["table"] = np.array([0, work.rows, *range(work.rows)], "int32")
    shape = [work.rows] if form == SCORE else arrays[form].shape
    results = guarded_twice(rng, work, blocks_of(work, host().vectors), host(), arrays, shape)
    assert np.isfinite(results).all()


@pytest.mark.parametrize(
    ("rows", "groups", "side", "pooled"),
    [(1 << 24, 16, 64, 0), (1 << 20, 256, 2048, 1), (1 << 16, 8, 4096, 2)],
)
@pytest.mark.parametrize("form", [RIGHT, MATRIX, SCORE])
def test_temporaries_are_a_few_words_a_row(form, rows, groups, side, pooled):
    dtypes, places = dict.fromkeys(["left", MATRIX, RIGHT, "total"], "float32"), rows // (pooled or 8)
    work = GroupedWork(
        form, rows, places, groups, places, side, side, dtypes, False, False, pooled * (form == RIGHT)
    )
    program = kernel.generate(work, host(), blocks_of(work, AVX2))
    assert program.shared_bytes <= 16 * rows and program.stages[0].scratch_bytes <= 6 << 20
    assert program.stages[0].tasks >= 32


@pytest.mark.parametrize(
    ("tokens", "dtype", "is_taken"), [(4096, "float32", True), (4096, "int32", False), (4, "float32", False)]
)
def test_what_auto_takes(tokens, dtype, is_taken):
    def experts(ids, x, matrices):
        return jaxops.einsum("tke,ti,eio->to", jaxops.one_hot(ids, 8), x, matrices, optimize=[(0, 1, 2)])

    types = abstract((tokens, 2), "int32"), abstract((tokens, 64), dtype), abstract((8, 64, 64), dtype)
    assert is_grouped(jaxops.explain(experts, *types, device="cpu").operations[-1]) == is_taken
