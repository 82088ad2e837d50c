"""The tuner, on interpreted kernels and a scripted clock, and its cache."""

import contextlib
import dataclasses
import functools
import json
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.cross_compile import gpu_mesh
from jaxops._backends.xla import LOWERINGS
from jaxops._core import tuning_cache
from jaxops._core.backend import BACKENDS
from jaxops._core.devices import GPUS, Target
from jaxops._core.tuning_cache import Tuned, TuningCache
from jaxops._tools.autotune import api, timing
from jaxops._tools.autotune.timing import _why_untimeable
from tests.support.backends import abstract, assert_close, has_gpu, normal

TABLE, INDICES = normal(np.random.default_rng(0), (9, 64)), np.array([3, 3, 8, 0], "int32")
ENTRY = Tuned("xla", {}, {"xla": 1.0})


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path / "new folder"))
    return tmp_path / "new folder" / "tuning.json"


@pytest.fixture
def clock(triton, pallas, path, monkeypatch):
    """Microseconds by backend, with later tiles faster; and for the whole function with a kernel."""
    times = {"xla": 100.0, "triton": 80.0, "pallas": 50.0, "kernel": 90.0}

    def scripted(calls):
        return {
            each: times.get(getattr(each, "backend", each), 100) - place / 100
            for place, each in enumerate(calls)
        }

    monkeypatch.setattr(timing, "microseconds", scripted)
    monkeypatch.setattr(timing, "TILINGS_TRIED", 1)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # it would slow down every later test
    if not has_gpu():
        monkeypatch.setattr(timing, "_why_untimeable", lambda _: None)
        monkeypatch.setattr(api, "target_of", lambda _: Target("H100", "cuda", GPUS["H100"]))
    with jaxops.options(interpret=not has_gpu()):
        yield times


def chosen(fn, *args):
    return [(step.backend, step.tiles) for step in jaxops.explain(fn, *args).operations]


def test_winners_reach_jitted_functions_and_other_processes(clock, path, capsys, monkeypatch):
    gather, cleared = jax.jit(jaxops.gather), []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(gather.clear_cache()))
    monkeypatch.setattr(timing, "TILINGS_TRIED", 2)
    before = gather.lower(TABLE, INDICES).as_text()
    (tuned,) = jaxops.autotune(gather, TABLE, INDICES).operations
    assert {each.backend for each in tuned.candidates} == {"xla", "triton", "pallas"}
    assert tuned.winner == min(tuned.candidates, key=lambda each: each.microseconds)
    assert f"chosen  pallas      50.0 us   2.00x XLA's speed  {tuned.winner.tiles}" in capsys.readouterr().out
    assert cleared and "custom_call" in gather.lower(TABLE, INDICES).as_text() and "custom_call" not in before
    assert_close(gather(TABLE, INDICES), TABLE[INDICES])

    tuning_cache._opened.cache_clear()
    assert json.loads(path.read_text())["format"] == 1
    assert chosen(gather, TABLE, INDICES) == [("pallas", tuned.winner.tiles)]
    with jaxops.options(backend="triton"):
        assert chosen(gather, TABLE, INDICES) == [("triton", tuned.best()["triton"].tiles)]
    assert chosen(gather, TABLE, INDICES[:3]) == [("xla", None)]
    monkeypatch.setattr(tuning_cache, "KERNEL_VERSION", -1)
    assert chosen(gather, TABLE, INDICES) == [("xla", None)]


@pytest.mark.parametrize("times", [{"triton": 99.0, "pallas": 120.0}, {"kernel": 110.0}])
def test_xla_stays_without_a_clear_win_alone_and_in_the_function(clock, times):
    clock |= times
    assert jaxops.autotune(jaxops.gather, TABLE, INDICES).operations[0].winner.backend == "xla"
    assert "autotune chose it" in str(jaxops.explain(jaxops.gather, TABLE, INDICES))


@pytest.mark.parametrize(
    ("times", "winner"),
    [({"kernel": 110.0}, "xla"), ({"triton": 120.0, "pallas": 130.0, "kernel": 60.0}, "triton")],
)
def test_the_whole_function_also_decides_where_a_kernel_was_the_default(clock, times, winner):
    clock |= times
    total = functools.partial(jaxops.segment_sum, num_segments=9, deterministic=True)
    assert chosen(total, TABLE[:4], INDICES)[0][0] == "triton"
    assert jaxops.autotune(total, TABLE[:4], INDICES).operations[0].winner.backend == winner


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda out: out.at[1, 1].add(1e-3), "1 of its 256 values disagree"),
        (lambda out: out.at[0].set(jnp.nan), "64 of its 256 values disagree"),
        (lambda out: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_or_broken_candidate_is_reported_and_never_chosen(clock, monkeypatch, capsys, spoil, fault):
    kernels = BACKENDS["pallas"].kernels
    run = kernels["nest"].run
    monkeypatch.setitem(kernels, "nest", dataclasses.replace(kernels["nest"], run=lambda *a: spoil(run(*a))))
    assert jaxops.autotune(jaxops.gather, TABLE, INDICES).operations[0].winner.backend == "triton"
    assert "rejected pallas" in (printed := capsys.readouterr().out) and fault in printed


def test_skewed_indices_raise_no_false_alarm(clock, monkeypatch):
    """A right kernel that rounds its factors to TF32, where one row gets nearly all the edges."""
    kernels = BACKENDS["triton"].kernels

    def rounding(problem, tiles, launcher, *operands):
        factors = (jax.lax.reduce_precision(x, 8, 10) for x in operands[:-1])
        return LOWERINGS["nest"](problem, *factors, operands[-1])

    def layer(weights, messages, indices):
        return jaxops.einsum("e,ef,ed->df", weights, messages, jaxops.one_hot(indices, 256))

    monkeypatch.setitem(kernels, "nest", dataclasses.replace(kernels["nest"], run=rounding))
    indices = np.arange(10_000, dtype="int32").clip(max=255)
    report = jaxops.autotune(layer, np.ones(10_000, "float32"), np.ones((10_000, 128), "float32"), indices)
    assert report.operations[0].winner.backend == "triton", str(report)


def test_strict_promotion_rejects_no_candidate(clock):
    square = jnp.ones((16, 16), "bfloat16")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        report = jaxops.autotune(lambda x: jaxops.einsum("mk,nk->mn", x, x, addend=x), square)
    assert set(report.operations[0].best()) == {"xla", "triton", "pallas"}, str(report)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.sample(1)
def test_a_kernel_that_fails_within_the_function_is_not_left_in_force(clock, monkeypatch, error):
    scripted = timing.microseconds

    def failing(calls):
        if "kernel" in calls:
            raise error
        return scripted(calls)

    monkeypatch.setattr(timing, "microseconds", failing)
    with contextlib.suppress(KeyboardInterrupt):
        assert "the function failed with pallas" in str(jaxops.autotune(jaxops.gather, TABLE, INDICES))
    assert chosen(jaxops.gather, TABLE, INDICES) == [("xla", None)]
    assert bool(tuning_cache.tuning_cache().entries) == (error is MemoryError)


@pytest.mark.slow
def test_gradients_in_a_loop_are_tuned_on_the_real_indices(clock, monkeypatch):
    seen, race = [], api.race
    monkeypatch.setattr(api, "race", lambda sighting, bar: seen.append(sighting) or race(sighting, bar))

    def loss(table, batches):
        step = lambda total, batch: (total + (jaxops.gather(table, 8 - batch) ** 2).sum(), None)  # noqa: E731
        return jax.lax.scan(step, 0.0, batches)[0]

    report = jaxops.autotune(jax.grad(loss), abstract(TABLE.shape), np.stack([INDICES, INDICES]))
    assert [(each.name, each.winner.backend) for each in report.operations] == [
        ("gather", "pallas"),
        ("scatter", "pallas"),
    ]
    assert not any(each.fault for operation in report.operations for each in operation.candidates)
    for sighting in seen:
        np.testing.assert_array_equal(sighting.values[max(sighting.values)], 8 - INDICES)


@pytest.mark.slow
def test_tuning_keeps_determinism_and_precision(clock):
    def backends(fn, *args):
        return {
            each.backend for each in jaxops.autotune(fn, *args).operations[0].candidates if not each.fault
        }

    add = functools.partial(jaxops.scatter, reduction="add")
    assert "pallas" in backends(add, TABLE, INDICES, TABLE[:4])
    repeatable = functools.partial(add, deterministic=True), TABLE, INDICES, TABLE[:4]
    assert chosen(*repeatable)[0][0] == "triton"
    assert backends(*repeatable) == {"xla", "triton"} and "atomics" not in chosen(*repeatable)[0][1]

    square = abstract((16, 16))
    assert backends(jaxops.matmul, square, square) == {"xla", "triton", "pallas"}
    assert backends(functools.partial(jaxops.matmul, precision="highest"), square, square) == {
        "xla",
        "triton",
    }
    assert chosen(jaxops.matmul, square, square)[0][0] == "pallas"


def test_one_hots_and_shards_are_tuned(clock):
    def layer(x, indices):
        return jaxops.einsum("es,sf,ef->e", jaxops.one_hot(indices, 9), x, jnp.ones((4, 64)))

    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("data",))
    with jax.set_mesh(mesh):
        table = jax.ShapeDtypeStruct(
            (9, 128), "float32", sharding=jax.NamedSharding(mesh, jax.P(None, "data"))
        )
        operands = table, jax.device_put(INDICES, jax.P())
        (tuned,) = jaxops.autotune(jaxops.gather, *operands).operations
        assert chosen(jaxops.gather, *operands) == [("pallas", tuned.winner.tiles)]
    assert jaxops.autotune(layer, TABLE, INDICES).operations[0].winner.backend == "triton"


def test_what_cannot_be_tuned_says_why(clock, path, monkeypatch):
    with monkeypatch.context() as patch, jaxops.options(interpret=True):
        patch.setattr(timing, "_why_untimeable", _why_untimeable)
        report = str(jaxops.autotune(jaxops.gather, TABLE, INDICES))
    assert "would time the interpreter" in report and report.endswith("0 of 1.")
    assert "it met none" in str(jaxops.autotune(jaxops.gather, TABLE, abstract((4,), "int32")))
    assert "no kernel serves it" in str(jaxops.autotune(jaxops.gather, TABLE * 1j, INDICES))
    assert "nothing to tune" in str(jaxops.autotune(jnp.sin, TABLE))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jaxops.autotune(jnp.sin, x))(TABLE)
    assert not path.exists()


@pytest.mark.values
@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
def test_on_a_gpu_every_candidate_is_right(path, rng):
    def loss(table, weights, indices):
        return (jaxops.einsum("bld,dhf->hblf", jaxops.gather(table, indices), weights) ** 2).sum()

    operands = normal(rng, (999, 256)), normal(rng, (256, 4, 64)), rng.integers(0, 999, (8, 512))
    report = jaxops.autotune(jax.grad(loss, (0, 1)), *operands)
    assert len(report.operations) == 5 and all(each.winner for each in report.operations)
    assert not [each for operation in report.operations for each in operation.candidates if each.fault]


def test_a_function_with_no_operation_writes_nothing(path, capsys):
    assert not jaxops.autotune(jnp.cos, TABLE).operations
    assert capsys.readouterr().out.startswith("There is nothing to tune: no operation in fn can reach")
    assert not path.parent.exists()


@pytest.mark.compiled
@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_a_gpu_that_is_only_compiled_for_is_not_tuned(path):
    with jax.sharding.use_abstract_mesh(gpu_mesh("H100").abstract_mesh):
        tuning = jaxops.autotune(jaxops.gather, TABLE, INDICES)
    assert {each.backend for each in tuning.operations[0].candidates} == {"xla", "llvm"}
    assert "H100" not in path.read_text()


@pytest.mark.slow
def test_processes_that_write_at_once_lose_nothing(path):
    program = """
import sys
from jaxops._core.tuning_cache import Tuned, tuning_cache
cache = tuning_cache()
print(flush=True), input()
assert all(cache.store({f"{sys.argv[1]}{n}": Tuned("xla", {}, {})}) for n in range(20))
"""
    command = [sys.executable, "-c", program]
    writers = [
        subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for name in "ab"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n"), writer.stdin.flush()
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0]
    assert len(TuningCache(path).entries) == 40


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        (b'{"format": 1, "entr', 0o644, "damaged"),
        (b"", 0o644, "damaged"),
        (b"\xff\xfe\x00", 0o644, "damaged"),
        (b"[1]", 0o644, "damaged"),
        (b'{"format": 1, "entries": {"key": {"winner": "xla"}}}', 0o644, "damaged"),
        pytest.param(
            b'{"format": 1, "entries": {"key": {"microseconds": {"xla": 1%s}}}}' % (b"0" * 400),
            0o644,
            "damaged",
            id="huge",
        ),
        (b'{"format": 2}', 0o644, "has format 2"),
        (b'{"format": 1, "entries": {}}', 0o444, "read-only"),
    ],
)
def test_an_unusable_file_warns_once_and_is_left_alone(path, content, mode, message):
    path.parent.mkdir()
    path.write_bytes(content)
    path.chmod(mode)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert jaxops.explain(jaxops.gather, TABLE, INDICES, device="H100").operations[0].backend == "xla"
        cache = tuning_cache.tuning_cache()
        assert not cache.store({"a": ENTRY}) and not cache.store({"b": ENTRY})
    assert len(caught) == 1 and path.read_bytes() == content and set(cache.entries) == {"a", "b"}


def test_a_folder_that_cannot_be_made_costs_one_warning(path):
    path.parent.touch()
    with pytest.warns(RuntimeWarning, match="JAXOPS_CACHE_DIR"):
        assert not TuningCache(path).store({"a": ENTRY})


def test_a_file_system_without_locks_costs_one_warning(path, monkeypatch):
    monkeypatch.setattr(
        tuning_cache.filelock, "FileLock", mock.Mock(side_effect=NotImplementedError("no flock"))
    )
    with pytest.warns(RuntimeWarning, match="no flock"):
        assert not TuningCache(path).store({"a": ENTRY})


def test_a_write_keeps_a_link_and_the_permissions(path, tmp_path):
    shared = tmp_path / "team.json"
    TuningCache(shared).store({"a": ENTRY})
    shared.chmod(0o660)
    path.parent.mkdir()
    path.symlink_to(shared)
    assert TuningCache(path).store({"b": ENTRY})
    assert set(TuningCache(shared).entries) == {"a", "b"} and shared.stat().st_mode & 0o777 == 0o660


def test_a_file_of_format_1_opens_whole(path):
    """Its timings are of earlier kernels, so they are kept and not obeyed."""
    problem = "einsum mk,kn->mn on float32[9,64], float32[64,9]"
    key = f"NVIDIA H100 80GB HBM3 | kernels 1 | {problem} | 6be066d643c262bc"
    entry = {"winner": "triton", "tiles": {"triton": "unknown"}, "microseconds": {"triton": 5}, "extra": 1}
    path.parent.mkdir()
    path.write_text(json.dumps({"format": 1, "entries": {key: entry}}), encoding="utf-8-sig")
    assert "autotune" not in jaxops.explain(jaxops.matmul, TABLE, TABLE.T, device="H100").operations[0].reason
    assert tuning_cache.tuning_cache().entries[key].winner == "triton"
    assert tuning_cache.tuning_cache().store({"a": ENTRY})
    assert json.loads(path.read_text())["entries"][key] == entry


def test_the_fastest_plan_is_kept_beside_older_entries(path, monkeypatch, rng):
    arrays = [normal(rng, shape) for shape in ((3, 4), (4, 5), (5, 6))]
    chain = functools.partial(jaxops.einsum, "ij,jk,kl->il")
    TuningCache(path).store({"older": ENTRY})
    monkeypatch.setattr(timing, "microseconds", lambda calls: {x: 9.0 - at for at, x in enumerate(calls)})
    monkeypatch.setattr(timing, "_why_untimeable", lambda _: "only plans are in question")

    def first_step():
        return jaxops.explain(chain, *arrays).operations[0].plan.partition(" ")[0]

    untuned = first_step()
    (plan,) = jaxops.autotune(chain, *arrays).plans
    assert len(plan.microseconds) == 3 and plan.winner == min(plan.microseconds, key=plan.microseconds.get)
    tuning_cache._opened.cache_clear()
    assert plan.winner.startswith(first_step()) and first_step() != untuned
    assert_close(chain(*arrays), np.linalg.multi_dot([np.float64(x) for x in arrays]))
    document = json.loads(path.read_text())
    assert document["format"] == 1 and len(document["entries"]) == 2

    entries = tuning_cache.tuning_cache().entries
    entries |= {key: Tuned("no plan", {}, {}) for key in entries}
    jax.clear_caches()
    assert first_step() == untuned
