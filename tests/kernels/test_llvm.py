"""The CPU backend within JAX: when it is taken, its threads, and programs that outlive their process."""

import concurrent.futures
import gc
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from llvmlite import ir

import jaxops
from jaxops._backends.llvm import launch
from jaxops._backends.llvm.code import Code
from jaxops._backends.llvm.compiler import start_compiling
from jaxops._backends.llvm.toolchain import is_tested_platform, toolchain_fault
from tests.support import ROOT
from tests.support.backends import abstract, assert_close, has_gpu, normal, operands_of, shapes_of, widened

pytestmark = pytest.mark.skipif(has_gpu(0) or not is_tested_platform(), reason="needs x86-64 Linux alone")

EQUATION, SIZES = "acd,db->cba", {"a": 64, "b": 24, "c": 40, "d": 32}
# One of its sums is split among tasks, and the other's products are too small for a normal float.
PROGRAM = """
import hashlib, pathlib, pickle, sys
import jax, numpy as np, jaxops
from jax.experimental import serialize_executable
x = np.random.default_rng(0).standard_normal((64, 100, 300), np.float32)
def f(x):
    return jaxops.einsum("aib,aic->cb", x[:, :, :5], x), jaxops.einsum("aib,jb->ija", 1e-19 * x, 1e-20 * x[0])
def check(results):
    expected = np.einsum("aib,aic->cb", x[:, :, :5].astype(float), x.astype(float))
    np.testing.assert_allclose(results[0], expected, atol=1e-2)
    print("bits", [hashlib.sha1(np.asarray(result)).hexdigest() for result in results])
"""


def contract(x, y):
    return jaxops.einsum(EQUATION, x, y)


def output_of(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=os.environ | environment, cwd=ROOT, text=True, timeout=120)


def only_step(fn, *args):
    (step,) = jaxops.explain(fn, *args).operations
    return step


@pytest.mark.parametrize(
    ("equation", "sizes", "dtype", "expected", "reason"),
    [
        (EQUATION, SIZES, "float32", "llvm", "transposed copies"),
        (EQUATION, SIZES, "complex64", "llvm", "transposed copies"),
        (EQUATION, SIZES, "int32", "xla", "not int32"),
        (EQUATION, dict.fromkeys("abcd", 8), "float32", "xla", "too small"),
        ("ni,nj->ij", {"n": 10**5, "i": 8, "j": 8}, "float32", "llvm", "these extents"),
        ("ik,kj->ij", dict.fromkeys("ijk", 2048), "float32", "xla", "plain, large matmul"),
        ("ij,j->i", dict.fromkeys("ij", 2048), "float32", "xla", "with a vector"),
        ("abc,ab->c", {"a": 5, "b": 4000, "c": 80}, "float32", "llvm", "tall matrix"),
        ("i,ij->j", {"i": 8, "j": 10**6}, "float32", "xla", "with a vector"),
        ("i,j->ij", dict.fromkeys("ij", 2048), "float32", "xla", "fuses"),
        ("ij,ij->i", dict.fromkeys("ij", 2048), "float32", "xla", "fuses"),
        ("ij->i", dict.fromkeys("ij", 2048), "float32", "xla", "fuses"),
        ("ij->j", dict.fromkeys("ij", 2048), "float32", "llvm", "an outer axis"),
        ("ijkl->ljik", dict.fromkeys("ijkl", 40), "float32", "llvm", "each cache line"),
    ],
)
def test_auto_takes_the_kernel_where_it_wins(equation, sizes, dtype, expected, reason):
    arguments = [abstract(shape, dtype) for shape in shapes_of(equation, sizes)]
    step = only_step(lambda *operands: jaxops.einsum(equation, *operands), *arguments)
    assert step.backend == expected and reason in step.reason


def test_auto_leaves_xla_a_transpose_that_it_can_fold():
    x, w = abstract((8, 1024)), abstract((1024, 1024))
    assert only_step(jaxops.matmul, x, w).backend == "llvm"
    assert only_step(lambda x, w: jaxops.matmul(2 * x, w), x, w).backend == "llvm"
    assert only_step(lambda x, w: jaxops.matmul(x, w.T), x, w).backend == "xla"


def test_outer_products_take_a_kernel_only_on_their_way_to_a_matmul(rng):
    sizes = {"a": 2, "b": 3, "c": 256, "d": 512, "e": 4}

    def products_backends(equation, operands):
        fn = jax.jit(lambda *operands: jaxops.einsum(equation, *operands, optimize=False))
        assert_close(fn(*operands), np.einsum(equation, *map(widened, operands), optimize=True))
        return [step.backend for step in jaxops.explain(fn, *operands).operations[:-1]]

    for equation, expected in {
        "c,d,a,b,ace->bde": ["llvm"] * 3,
        "c,d,a,b->abcd": ["xla"] * 2,
        "c,d,a,acd->a": ["xla"] * 2,  # no matmul: XLA can fuse such a sum
    }.items():
        assert products_backends(equation, operands_of(rng, equation, sizes)) == expected


def test_a_plain_product_that_is_left_to_xla_does_not_copy_the_matrix():
    product = jax.jit(lambda x, y: jaxops.einsum("acb,cb->a", x, y))
    compiled = product.lower(abstract((64, 256, 128)), abstract((256, 128))).compile()
    assert launch.TARGET not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 64 * 256 * 128


def test_on_an_untested_platform_it_runs_only_when_named(rng, monkeypatch):
    monkeypatch.setattr("jaxops._backends.llvm.is_tested_platform", lambda: False)
    operands = operands_of(rng, EQUATION, SIZES)
    assert "untested" in only_step(contract, *operands).reason
    with jaxops.options(backend="llvm"):
        assert only_step(contract, *operands).backend == "llvm"


def test_when_named_it_says_what_it_cannot_serve():
    x = jnp.ones((4, 4))
    with jaxops.options(backend="llvm"):
        with pytest.raises(ValueError, match="not int32"):
            jaxops.matmul(x.astype(int), x.astype(int))
        with pytest.raises(ValueError, match="algorithm"):
            jaxops.matmul(x, x, precision="BF16_BF16_F32")


def install_ffi(monkeypatch, folder, major, minor):
    (header := folder / "xla/ffi/api/c_api.h").parent.mkdir(parents=True)
    header.write_text(f"#define XLA_FFI_API_MAJOR {major}\n#define XLA_FFI_API_MINOR {minor}\n")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(folder))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    monkeypatch.setattr(launch, "register", launch.register.__wrapped__)


def test_a_later_minor_version_of_the_ffi_is_served(monkeypatch, tmp_path):
    install_ffi(monkeypatch, tmp_path, 0, 99)
    assert toolchain_fault.__wrapped__() is None


def test_a_later_major_version_of_the_ffi_is_named_with_its_cure(monkeypatch, tmp_path):
    install_ffi(monkeypatch, tmp_path, 1, 0)
    fault = toolchain_fault.__wrapped__()
    assert "version 1.0 of XLA's FFI" in fault and "Upgrade jaxops" in fault and "llvmlite" not in fault


@pytest.mark.slow
def test_without_llvmlite_auto_uses_xla_and_says_why():
    program = f"""
import sys
sys.modules["llvmlite"] = None
{PROGRAM}
check(jax.jit(f)(x))
print(jaxops.explain(f, x))
"""
    output = output_of(program, PYTHONWARNINGS="ignore")
    assert "backend  llvm" not in output and 'pip install --upgrade "llvmlite' in output


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "complex64"])
def test_a_permutation_keeps_every_kind_of_value(dtype):
    special = [-0.0, 0.0, np.inf, -np.inf, np.nan, jnp.finfo(dtype).max, -jnp.finfo(dtype).tiny]
    x = np.resize(np.array(special, jnp.dtype(dtype)), (5, 9, 11))
    with jaxops.options(backend="llvm"):
        assert np.asarray(jaxops.einsum("abc->cab", x)).tobytes() == x.transpose(2, 0, 1).tobytes()


def test_an_infinity_counts_once_where_vectors_overlap():
    x, y = np.ones((2, 3, 1003), np.float32)
    x[0, -5], y[1, -5], x[2, -5] = np.inf, -np.inf, np.nan
    with jaxops.options(backend="llvm"):
        assert "along the sum" in only_step(lambda: jaxops.einsum("bk,bk->b", x, y)).tiles
        np.testing.assert_array_equal(jaxops.einsum("bk,bk->b", x, y), [np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("equation", ["abc->cab", "abc->ca", "aab->ba", "aba->"])
def test_derivatives_and_batches_of_one_operand(rng, equation):
    def derivatives(einsum):
        gradient = jax.grad(lambda x: jnp.sin(einsum(equation, x)).sum())
        return jax.jit(jax.vmap(lambda x: jax.jvp(gradient, (x,), (x,)), 2))

    x = normal(rng, (5, 5, 2, 5))
    with jaxops.options(backend="llvm"):
        assert {step.backend for step in jaxops.explain(derivatives(jaxops.einsum), x).operations} == {"llvm"}
        assert_close(derivatives(jaxops.einsum)(x), derivatives(jnp.einsum)(x))


def test_the_checkpoint_policy_keeps_a_kernel_from_running_again(rng):
    def gradient(einsum, policy):
        layer = jax.checkpoint(lambda x, y: jnp.sin(einsum(EQUATION, x, y)), policy=policy)
        return jax.jit(jax.value_and_grad(lambda x, y: layer(x, y).sum(), (0, 1)))

    operands = [x / 4 for x in operands_of(rng, EQUATION, SIZES)]
    # The value and two gradients, and the value again unless it was saved.
    for policy, calls in ((jaxops.dots_saveable, 3), (jax.checkpoint_policies.nothing_saveable, 4)):
        assert gradient(jaxops.einsum, policy).lower(*operands).as_text().count(f"@{launch.TARGET}") == calls
    found = gradient(jaxops.einsum, jaxops.dots_saveable)(*operands)
    assert_close(found[1], gradient(jnp.einsum, None)(*operands)[1])


def test_a_sum_over_an_explicit_mesh_and_its_gradient(rng):
    x, y = operands_of(rng, EQUATION, SIZES)
    mesh = jax.make_mesh((4, 2), ("a", "d"))

    def value_and_gradients(einsum, **placement):
        def fn(x, y):
            value, pull_back = jax.vjp(lambda x, y: einsum(EQUATION, x, y, **placement), x, y)
            return value, pull_back(value)

        return jax.jit(fn)

    expected = value_and_gradients(jnp.einsum)(x, y)
    with jax.set_mesh(mesh), jaxops.options(backend="llvm"):
        placed = jax.device_put((x, y), (P("a", None, "d"), P("d")))
        ours = value_and_gradients(jaxops.einsum, out_sharding=P(None, None, "a")).lower(*placed).compile()
        assert ours.as_text().count(f'"{launch.TARGET}"') == 3 and "all-gather" not in ours.as_text()
        assert_close(ours(*placed), expected)


def test_a_complex_epilogue_is_fused(rng):
    x, y, addend = (normal(rng, shape, "complex64") for shape in [(9, 5), (7, 5), (9,)])

    def fn(x, y, addend, alpha, beta):
        return jaxops.einsum("ik,jk->ji", x, y, alpha=alpha, addend=addend, beta=beta)

    def plain(x, y, addend, alpha, beta):
        return alpha * y @ x.T + beta * addend

    def value_and_gradients(fn):
        value, pull_back = jax.vjp(fn, x, y, addend, np.complex64(2 - 1j), np.float32(3))
        return value, pull_back(value)

    with jaxops.options(backend="llvm"):
        assert "beta * addend" in only_step(fn, x, y, addend, np.complex64(1j), 3).plan
        assert_close(jax.jit(lambda: value_and_gradients(fn))(), value_and_gradients(plain))


def test_each_distinct_step_is_compiled_once(monkeypatch):
    programs, compiling = [], launch.compiling
    monkeypatch.setattr(launch, "compiling", lambda *given: programs.append(given) or compiling(*given))
    x = abstract((13, 13))
    with jaxops.options(backend="llvm"):
        for equation in ("ab,bc,cd,de->ae", "pq,qr->pr"):
            jax.jit(lambda x, e=equation: jaxops.einsum(e, *[x] * (e.count(",") + 1), optimize=False)).lower(
                x
            )
    assert 1 <= len(programs) <= 2  # a step may take its operands in either order


def test_a_faulty_kernel_raises_while_lowering_can_still_fall_back():
    unfinished = Code(ir.Module(), "kernel", 0).module
    with pytest.raises(RuntimeError):
        start_compiling(unfinished, ["kernel"], launch.host())


def test_compiling_leaves_the_garbage_collector_alone(monkeypatch):
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("that state is the whole process's"))
    with jaxops.options(backend="llvm"):
        assert launch.TARGET in jax.jit(jaxops.matmul).lower(abstract((7, 19)), abstract((19, 5))).as_text()


@pytest.mark.slow
def test_a_kernel_keeps_little_memory():
    program = """
import gc, pathlib, jax, jaxops
def resident_after(lengths):
    with jaxops.options(backend="llvm"):
        for length in lengths:
            x, ids = jax.ShapeDtypeStruct((9, 2), "float32"), jax.ShapeDtypeStruct((length,), "int32")
            jax.jit(jaxops.gather).lower(x, ids)
    jax.clear_caches(), gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096
print(-resident_after(range(10, 70)) + resident_after(range(70, 130)))
"""
    assert int(output_of(program)) / 60 < 0.05 * 2**20


@pytest.mark.parametrize("order", ["shuffled", "ascending"])
@pytest.mark.slow
def test_indices_that_another_thread_refills_reach_nothing_outside(order):
    """JAX shares a NumPy array that is aligned to 64 bytes. Each of these kernels reads its keys twice."""
    program = f"""
import threading, jax, jax.numpy as jnp, numpy as np, jaxops
random, count = np.random.default_rng(0), 1 << 18
memory = np.zeros(count + 16, np.int32)
ids = memory[-memory.ctypes.data % 64 // 4 :][:count]
def sums(places, width):
    return places, lambda ids: jaxops.segment_sum(jnp.ones((count, width)), ids, places)
def layer(ids):
    kinds, rows = jaxops.one_hot(jnp.arange(count) % 2, 2), jnp.ones((count, 8))
    operands = kinds, jaxops.one_hot(ids, 50), rows, jnp.ones((2, 8, 8))
    return jaxops.einsum("er,ed,ei,rio->do", *operands, optimize=[(0, 1, 2, 3)])
for places, fn in (sums(50_000, 40), sums(40_000, 16), (50, layer)):
    fills = [random.integers(0, top, count, np.int32) for top in (places, 3, places)]
    fills = [np.sort(fill) if {order == "ascending"} else fill for fill in fills[:2]] + fills[2:]
    done = threading.Event()
    def refill():
        while not done.is_set():
            for fill in fills:
                ids[:] = fill
    with jaxops.options(backend="llvm"):
        call = jax.jit(fn).lower(ids).compile()
    (thread := threading.Thread(target=refill, daemon=True)).start()
    assert all(np.isfinite(call(ids)).all() for _ in range(30))
    done.set(), thread.join()
print("done")
"""
    assert output_of(program, MALLOC_PERTURB_="129") == "done\n"


@pytest.mark.slow
def test_a_result_past_2_to_the_31_elements():
    if os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 6 * 2**30:
        pytest.skip("needs 6 GiB of free memory")
    x, y = (np.arange(size) % prime for size, prime in ((2**16 + 5, 13), (2**15 + 3, 17)))
    with jaxops.options(backend="llvm"):
        result = jaxops.einsum("i,j->ij", x.astype(jnp.bfloat16), y.astype(jnp.bfloat16))
    rows = [1, 2**15 + 1, 2**16 - 7, 2**16 - 6, 2**16, 2**16 + 4]
    assert result.size > 2**31
    np.testing.assert_array_equal(widened(np.asarray(result)[rows]), np.outer(x[rows], y))
    np.testing.assert_array_equal(widened(np.asarray(result)[:, -1]), x * y[-1])


@pytest.mark.slow
def test_many_threads_and_devices_at_once(rng):
    x, y = operands_of(rng, EQUATION, SIZES | {"a": 512})
    mesh = jax.make_mesh((8,), ("a",))
    on_shards = jax.shard_map(contract, mesh=mesh, in_specs=(P("a"), P()), out_specs=P(None, None, "a"))
    placed = jax.device_put((x, y), (NamedSharding(mesh, P("a")), NamedSharding(mesh, P())))
    calls = [(jax.jit(contract), (x, y)), (jax.jit(contract), placed), (jax.jit(on_shards), placed)]
    for call, arguments in calls:
        text = call.lower(*arguments).compile().as_text()
        assert launch.TARGET in text and "all-gather" not in text
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda pair: np.asarray(pair[0](*pair[1])), calls * 8, timeout=60))
    assert_close(results, [np.einsum(EQUATION, widened(x), widened(y), optimize=True)] * len(results))


def test_an_automatic_mesh_and_an_export_use_xla(rng):
    x, y = operands_of(rng, EQUATION, SIZES | {"a": 512})
    mesh = jax.make_mesh((8,), ("a",), (AxisType.Auto,))
    text = jax.jit(contract).lower(jax.device_put(x, NamedSharding(mesh, P("a"))), y).compile().as_text()
    assert launch.TARGET not in text and "all-gather" not in text
    exported = jax.export.export(jax.jit(contract))(x, y)
    assert launch.TARGET not in exported.mlir_module()
    assert_close(exported.call(x, y), np.einsum(EQUATION, widened(x), widened(y), optimize=True))


@pytest.mark.slow
def test_programs_outlive_their_process_and_bits_their_threads(tmp_path):
    saved = f"pathlib.Path({str(tmp_path / 'executable')!r})"
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    writing = f"""{PROGRAM}
steps = jaxops.explain(f, x).operations
assert [step.backend for step in steps] == ["llvm"] * 2 and "splits" in steps[0].tiles
executable = jax.jit(f).lower(x).compile()
check(executable(x))
{saved}.write_bytes(pickle.dumps(serialize_executable.serialize(executable)))
"""
    loading_on_one_core = f"""
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
{PROGRAM}
check(serialize_executable.deserialize_and_load(*pickle.loads({saved}.read_bytes()))(x))
"""
    leaving_before_it_runs = f"""{PROGRAM}
executable = serialize_executable.deserialize_and_load(*pickle.loads({saved}.read_bytes()))
from jaxops._backends.llvm import launch
assert len(launch._published) == 2, "a queued call would need Python, which may be exiting"
queued = executable(jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, x: jax.numpy.sin(x), x))(x))
"""
    on_an_older_cpu = f"""{PROGRAM}
from jaxops._backends.llvm import compiler, cpus, launch
launch.host = compiler.host = lambda: cpus.Processor("x86-64", frozenset(["64bit", "sse", "sse2"]))
assert "4 lanes" in jaxops.explain(f, x).operations[1].tiles
jax.monitoring.register_event_listener(lambda event, **_: print(event))
check(jax.jit(f).lower(x).compile()(x))
"""
    assert output_of(writing, **cache) == output_of(loading_on_one_core) != ""
    assert output_of(leaving_before_it_runs) == ""
    events = output_of(on_an_older_cpu, **cache)
    assert "cache_hits" in events and "cache_misses" not in events


def test_a_kernel_that_cannot_be_compiled_on_loading_raises():
    call = jax.ffi.ffi_call(launch.TARGET, abstract((4,)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot compile later"):
        call(jnp.ones(4), description="later []", key=np.int64(launch._key("later []"))).block_until_ready()


@pytest.mark.slow
def test_autotune_keeps_a_winner_for_this_cpu(rng, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    operands = operands_of(rng, EQUATION, SIZES)
    (tuned,) = jaxops.autotune(contract, *operands).operations
    assert set(tuned.best()) == {"xla", "llvm"} and not any(each.fault for each in tuned.candidates)
    assert "autotune chose" in only_step(contract, *operands).reason
    with jaxops.options(backend="llvm"):
        assert only_step(contract, *operands).tiles == tuned.best()["llvm"].tiles
        assert_close(contract(*operands), np.einsum(EQUATION, *map(widened, operands)))
    model = next(
        line for line in pathlib.Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    )
    assert model.partition(":")[2].strip() in "".join(path.read_text() for path in tmp_path.glob("*.json"))


def test_a_program_of_an_earlier_release_is_refused():
    call = jax.ffi.ffi_call("jaxops_llvm_1", abstract((4,)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="jaxops_llvm_1"):
        call(jnp.ones(4), description="rows []", key=np.int64(0)).block_until_ready()
