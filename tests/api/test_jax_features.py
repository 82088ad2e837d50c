"""The rest of JAX, and the libraries on top of it, around every primitive."""

import concurrent.futures
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals

import jaxops
from tests.support import ROOT, training_step
from tests.support.backends import Backend, assert_close, normal, widened
from tests.support.training_step import loss, plain_loss

ARGUMENTS = training_step.arguments()
_rng = np.random.default_rng(0)
X, IDS = normal(_rng, (6, 4)), np.array([2, 0, 2, 5, 1, 2], "int32")

# Each takes rows and one id for each row, and nothing in it depends on their number.
CALLS = {
    "einsum": lambda x, ids: jaxops.einsum("ni,nj,nk->ijk", x, x, x, alpha=2, addend=x[0]),
    "diagonal": lambda x, ids: jaxops.einsum("ni->nii", x),
    "gather": lambda x, ids: jaxops.gather(x, ids),
    "gather_elements": lambda x, ids: jaxops.gather_elements(x, ids[:, None] % 4, 1),
    "gather_nd": lambda x, ids: jaxops.gather_nd(x, jnp.stack([ids, ids % 4], 1)),
    "getitem": lambda x, ids: jaxops.at(x)[ids, ::-2].get(),
    **{
        reduction: lambda x, ids, reduction=reduction: jaxops.scatter(x, ids, x, reduction=reduction)
        for reduction in ("update", "add", "mul", "mean", "max")
    },
    "deterministic": lambda x, ids: jaxops.segment_sum(x, ids, 6, deterministic=True),
    **{
        name: lambda x, ids, name=name: getattr(jaxops, f"segment_{name}")(x, ids % 3, 3)
        for name in ("softmax", "logsumexp", "argmax")
    },
    "one_hot": lambda x, ids: jaxops.einsum("ed,es,sf->df", *[jaxops.one_hot(ids, x.shape[0])] * 2, x),
    "prepared": lambda x, ids: jaxops.einsum("ed,ef->df", jaxops.one_hot(ids, 6).prepare(), x),
}


def with_gradient(call):
    return lambda x, ids: (call(x, ids), jax.grad(lambda x: (call(x, ids).astype(x.dtype) ** 2).sum())(x))


@functools.cache
def ordinary(name):
    return jax.jit(with_gradient(CALLS[name]))(X, IDS)


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", CALLS)
def test_export_with_a_symbolic_shape(name):
    (n,) = jax.export.symbolic_shape("n")
    types = jax.ShapeDtypeStruct((n, 4), X.dtype), jax.ShapeDtypeStruct((n,), IDS.dtype)
    platforms = ("cpu", "cuda", "tpu")
    exported = jax.export.export(jax.jit(with_gradient(CALLS[name])), platforms=platforms)(*types)
    assert_close(exported.call(X, IDS), ordinary(name))


def test_export_for_a_gpu_holds_no_kernel(triton):
    with triton.options(), pytest.raises(ValueError, match="export cannot hold a kernel"):
        jax.export.export(jax.jit(jaxops.gather), platforms=["cuda"])(X, IDS)


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", CALLS)
def test_strict_promotion_and_debug_nans(name):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans(True):
        found = with_gradient(CALLS[name])(X, IDS)
    assert_close(found, ordinary(name))


def test_strict_promotion_refuses_mixed_operands():
    with (
        jax.numpy_dtype_promotion("strict"),
        pytest.raises(ValueError, match="no available implicit dtype promotion"),
    ):
        jaxops.matmul(X, X.T.astype("float16"))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_debug_nans_names_the_primitive(wrap):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="jaxops_scatter"):
        wrap(lambda x: jaxops.segment_sum(x, np.zeros(2, int), 1))(jnp.array([np.inf, -np.inf]))


@pytest.mark.parametrize("name", ["xla", "triton"])
def test_64_bits(x64, name):
    weights, batch = jax.tree.map(widened, ARGUMENTS[0]), jax.tree.map(np.int64, ARGUMENTS[1])
    found = Backend.or_skip(name).run(jax.grad(loss), weights, batch)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float64"}
    assert_close(found, jax.jit(jax.grad(plain_loss))(weights, batch))


def test_the_checkpoint_policy_saves_contractions(capsys):
    def saved(policy):
        print_saved_residuals(jax.checkpoint(loss, policy=policy), *ARGUMENTS)
        return [line.split()[0] for line in capsys.readouterr().out.splitlines() if "argument" not in line]

    assert saved(jax.checkpoint_policies.dots_saveable) == []
    assert saved(jaxops.dots_saveable) == ["f32[32,16]", "f32[32,8]"]
    print_saved_residuals(jax.checkpoint(lambda x: jnp.sin(x @ x.T), policy=jaxops.dots_saveable), X)
    assert "f32[6,6]" in capsys.readouterr().out
    found = jax.jit(jax.grad(jax.checkpoint(loss, policy=jaxops.dots_saveable)))(*ARGUMENTS)
    assert_close(found, jax.jit(jax.grad(plain_loss))(*ARGUMENTS))


@pytest.mark.parametrize("reduction", ["update", "add", "max"])
def test_a_donated_buffer_is_written_in_place(reduction):
    x = jnp.zeros((4096, 4))
    write = jax.jit(functools.partial(jaxops.scatter, reduction=reduction), donate_argnums=0)
    assert write.lower(x, IDS, X).compile().memory_analysis().temp_size_in_bytes < x.nbytes // 8
    expected, address = (
        jaxops.scatter(x, IDS, X, reduction=reduction).block_until_ready(),
        x.unsafe_buffer_pointer(),
    )
    found = write(x, IDS, X)
    assert x.is_deleted() and found.unsafe_buffer_pointer() == address
    assert_close(found, expected)


def test_threads_keep_their_own_options(triton):
    def work(number):
        backend = triton if number % 2 else Backend("xla")
        return backend.run(lambda x: jaxops.segment_sum(jaxops.matmul(x, X.T), IDS, 6), X * number)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for number, found in enumerate(pool.map(work, range(8))):
            assert_close(found, np.eye(6)[IDS].T @ (number * widened(X)) @ X.T)


@pytest.mark.slow
def test_the_persistent_compilation_cache_is_hit(tmp_path):
    program = """
import jax
from tests.support.training_step import arguments, loss
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(jax.grad(loss))(*arguments())
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program],
            env=os.environ | settings | {"PYTHONHASHSEED": seed},
            cwd=ROOT,
            text=True,
        )
        for seed in "12"
    )
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second


def test_flax():
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, weights):
            self.table, self.up, self.experts = (
                nnx.Param(weights[name]) for name in ("table", "up", "experts")
            )

        def __call__(self, batch, loss):
            return loss({name: getattr(self, name)[...] for name in ("table", "up", "experts")}, batch)

    @nnx.jit(static_argnums=2)
    def gradient(model, batches, loss):
        step = nnx.remat(lambda model, batch: model(batch, loss))
        mapped = nnx.vmap(step, in_axes=(None, 0))
        scanned = nnx.scan(mapped, in_axes=(None, 0), out_axes=0)
        return nnx.grad(lambda model: scanned(model, batches).sum())(model)

    model = Model(jax.tree.map(jnp.asarray, ARGUMENTS[0]))
    batches = jax.tree.map(lambda ids: ids.reshape(2, 2, -1), ARGUMENTS[1])
    assert_close(gradient(model, batches, loss), gradient(model, batches, plain_loss))


def test_equinox_with_a_one_hot_in_the_module():
    eqx = pytest.importorskip("equinox")

    class Convolution(eqx.Module):
        weight: jax.Array
        targets: jaxops.OneHot | jax.Array
        einsum: object

        def __call__(self, x):
            return self.einsum("ed,ei,io->do", self.targets, x, self.weight)

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(model, batch):
        return (eqx.filter_vmap(eqx.filter_checkpoint(model))(batch) ** 2).sum()

    weight, batch = jnp.asarray(X[:4]), jnp.stack([X, -2 * X])
    ours = Convolution(weight, jaxops.one_hot(IDS, 6).prepare(), jaxops.einsum)
    plain = Convolution(weight, jax.nn.one_hot(IDS, 6), jnp.einsum)
    assert_close(gradient(ours, batch).weight, gradient(plain, batch).weight)
