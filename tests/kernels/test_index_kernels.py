"""What is particular to the indexing kernels, and to XLA's lowering for a GPU."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile
from jaxops._core.devices import named_target
from jaxops._core.primitive import implementation
from jaxops._tools.explain import sites, trace
from tests.support.backends import abstract, assert_close, normal
from tests.support.index_oracle import REDUCTIONS, take_positions, write_at
from tests.support.segment_oracle import oracle, segment


def bits_under_three_orders(triton, fn, *args):
    from jaxops._backends.triton import interpret

    results = set()
    for seed in range(3):
        interpret.grid_order.seed(seed)
        results.add(np.asarray(triton.run(fn, *args)).tobytes())
    return results


@pytest.mark.parametrize("name", ["sum", "prod", "logsumexp"])
def test_deterministic_bits_do_not_depend_on_the_order_of_programs(triton, rng, name):
    data, ids = 1 + normal(rng, (700, 4)) / 9, rng.integers(0, 3, 700)
    assert len(bits_under_three_orders(triton, segment(name, 3, deterministic=True), data, ids)) == 1


def test_atomics_do_depend_on_it(triton, rng):
    if not triton.interpreted:
        pytest.skip("a GPU may happen to keep its order")
    data, ids = normal(rng, (1500, 4)), rng.integers(0, 3, 1500)
    assert len(bits_under_three_orders(triton, segment("sum", 3), data, ids)) > 1


def test_a_hot_target_gets_one_atomic_a_chunk(triton, rng, monkeypatch):
    if not triton.interpreted:
        pytest.skip("counts the interpreter's accesses")
    from jaxops._backends.triton import interpret

    atomics, resolve = [], interpret._Memory.resolve

    def counting(memory, access, pointers, mask):
        atomics.append(mask.data.sum() * (access == "atomic"))
        return resolve(memory, access, pointers, mask)

    monkeypatch.setattr(interpret._Memory, "resolve", counting)
    counts = triton.run(segment("sum", 4), np.ones(4096, "int32"), np.arange(4096) % 4)
    assert counts.tolist() == [1024] * 4 and 0 < sum(atomics) <= 4096 // 64


@pytest.mark.slow
def test_runs_cross_three_launches_and_several_column_blocks(triton, rng):
    for rows, width in ((40_000, 1), (150, 300)):
        data, ids = normal(rng, (rows, width)), np.sort(rng.zipf(1.5, rows) % 50)
        assert_close(
            triton.run(segment("sum", 50, indices_are_sorted=True), data, ids), oracle("sum", data, ids, 50)
        )


@pytest.mark.parametrize("reduction", [name for name in REDUCTIONS if name != "mean"])
@pytest.mark.parametrize("rows", [4, 400])
def test_the_xla_lowering_for_a_gpu_is_right_and_has_no_colliding_float_writes(
    rng, monkeypatch, reduction, rows
):
    monkeypatch.setattr("jaxops._backends.xla.ordered_scatter.CHUNK_ELEMENTS", 64)
    x, indices, updates = normal(rng, (2, rows, 3)), rng.integers(0, 5, (2, 23)), normal(rng, (2, 23, 3))
    settings = {"reduction": reduction, "deterministic": True, "wrap_negative_indices": False}
    write = jax.vmap(functools.partial(jaxops.scatter, **settings))
    with jaxops.options(backend="xla"):
        (site,) = sites(*trace(write, (x, indices, updates)), named_target("T4"))
    lowering = jax.jit(implementation(site.operation, site.decision.problem, site.decision.choice, False))
    expected = [write_at(a, take_positions(a, i), u, reduction) for a, i, u in zip(x, indices, updates)]
    assert_close(lowering(x, updates, indices), np.stack(expected))
    scatters = re.findall(
        r"f32\[[^\n]*= scatter.*?unique_indices=(\w+)",
        str(lowering.trace(x, updates, indices).jaxpr),
        re.DOTALL,
    )
    assert reduction in ("min", "max") or scatters == ["True"]


ROWS, IDS, TABLE = abstract((2**21, 128)), abstract((2**21,), "int32"), abstract((2**17, 128))


def gather_gradient(table, ids, rows):
    return jax.vjp(lambda table: jaxops.gather(table, ids, deterministic=True), table)[1](rows)


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize("gpu", ["H100", "T4"])
@pytest.mark.parametrize(
    "call", [(segment("sum", 2**17, deterministic=True), ROWS, IDS), (gather_gradient, TABLE, IDS, ROWS)]
)
@pytest.mark.slow
def test_deterministic_sums_need_little_memory(gpu, call):
    compiled = cross_compile(*call, gpu=gpu)
    assert compiled.temporary_bytes <= 128 << 20
    assert compiled.kernels
    assert not any(re.search(r"\b(atom|red)\.", kernel.ptx) for kernel in compiled.kernels)


ROW_KERNELS = {
    "gather": lambda x, ids, rows: jaxops.gather(x, ids),
    "unique": lambda *args: jaxops.scatter(*args, reduction="add", unique_indices=True),
    "atomic add": lambda *args: jaxops.scatter(*args, reduction="add"),
    "atomic max": lambda *args: jaxops.scatter(*args, reduction="max"),
    "sorted": lambda *args: jaxops.scatter(*args, reduction="mul", indices_are_sorted=True),
    "logsumexp": lambda x, ids, rows: jaxops.segment_logsumexp(rows, ids, len(x), True),
    "argmax": lambda x, ids, rows: jaxops.segment_argmax(rows, ids, len(x)),
}


@pytest.mark.compiled
@pytest.mark.parametrize(("dtype", "width"), [("float32", 100), ("bfloat16", 4096)])
@pytest.mark.parametrize("name", ROW_KERNELS)
@pytest.mark.sample(1)
def test_row_kernels_use_16_byte_accesses_and_do_not_spill(name, dtype, width):
    args = abstract((999, width), dtype), abstract((9000,), "int32"), abstract((9000, width), dtype)
    with jaxops.options(backend="triton"):
        kernels = cross_compile(ROW_KERNELS[name], *args).kernels
    assert kernels and all(16 in kernel.load_widths and kernel.spilled_bytes == 0 for kernel in kernels)
    if name == "atomic add":
        assert re.search(r"(atom|red)\.global\.gpu\.relaxed\.add\.v4\.f32", kernels[0].ptx)
    elif name != "atomic max":
        assert all(16 in kernel.store_widths for kernel in kernels)


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float64", "bool"])
@pytest.mark.slow
def test_narrow_rows_of_other_dtypes_compile(x64, dtype):
    args = abstract((99, 3), dtype), abstract((100,), "int32"), abstract((100, 3), dtype)
    with jaxops.options(backend="triton"):
        run = [ROW_KERNELS[name] for name in ("gather", "atomic max", "sorted", "argmax")]
        kernels = cross_compile(lambda *args: [f(*args) for f in run], *args, gpu="A100").kernels
    assert len(kernels) >= 4 and not any(kernel.spilled_bytes for kernel in kernels)


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize("name", ["gather", "atomic add", "sorted"])
@pytest.mark.slow
def test_over_2_to_the_31_elements(name):
    from benchmarks.sectors import sector_use

    def arguments(rows):
        return abstract((rows, 128)), abstract((rows,), "int32"), abstract((rows, 128))

    def has_wide_offsets(rows):
        """Any kernel widens its offsets to bytes. Here a row's number is scaled to elements in 64 bits."""
        ptx = cross_compile(ROW_KERNELS[name], *arguments(rows)).kernels[0].ptx
        return bool(re.search(r"shl\.b64\s[^;]*, (7|9);|(mul|mad)\.wide\.[su]32\s[^;]*, (128|512)[,;]", ptx))

    with jaxops.options(backend="triton"):
        assert has_wide_offsets(2**24 + 8) and not has_wide_offsets(1000)
        assert sector_use(
            ROW_KERNELS[name], *arguments(2**24 + 8)
        )  # runs the last programs, with addresses checked


@pytest.mark.compiled
def test_a_donated_array_is_updated_in_place():
    with jaxops.options(backend="triton"):
        compiled = cross_compile(
            ROW_KERNELS["unique"], TABLE, abstract((64,), "int32"), abstract((64, 128)), donate_argnums=0
        )
    assert compiled.temporary_bytes < 4096 and " copy(" not in compiled.hlo


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda rows, ids: jaxops.gather(rows, ids), "xla"),
        (segment("sum", 9), "xla"),
        (segment("sum", 9, indices_are_sorted=True), "xla"),
        (segment("sum", 2**21, indices_are_sorted=True), "triton"),
        (lambda rows, ids: jaxops.segment_sum(2 * rows, ids, 2**21, indices_are_sorted=True), "xla"),
        (segment("sum", 9, deterministic=True), "triton"),
        (segment("logsumexp", 9), "triton"),
    ],
)
def test_what_auto_takes(call, expected):
    assert [op.backend for op in jaxops.explain(call, ROWS, IDS, device="H100").operations] == [expected]
