"""Compiled for a GPU with producers and consumers around the call, "auto" moves no more than plain JAX."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from benchmarks.compiled import moved_bytes
from benchmarks.cross_compile import cross_compile
from benchmarks.workloads.layouts import random_layout
from jaxops._backends.common.contraction_layout import contraction_layout
from jaxops._backends.triton.dense.rival import copied_by_xla
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import abstract, shapes_of

pytestmark = pytest.mark.compiled

LAYOUTS = {
    "batch innermost": ("biw,iow->bow", {"b": 32, "i": 32, "o": 32, "w": 16384}, "float32"),
    "mode product": ("abcd,cm->abmd", {"a": 96, "b": 96, "c": 64, "d": 64, "m": 32}, "float32"),
    "result transposed": ("acd,db->cba", {"a": 384, "b": 96, "c": 376, "d": 384}, "float32"),
    **{f"seed {seed}": random_layout(seed) for seed in (0, 1, 227)},
}


def operands(equation, sizes, dtype):
    return [abstract(shape, dtype) for shape in shapes_of(equation, sizes)]


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", LAYOUTS)
def test_xla_is_not_charged_for_transposes_that_it_folds(name):
    einsum, types = functools.partial(jaxops.einsum, LAYOUTS[name][0]), operands(*LAYOUTS[name])
    (site,) = sites(*trace(einsum, types), target_of("H100"))
    layout = contraction_layout(site.decision.problem)
    charged = sum(layout.nbytes) + 2 * sum(layout.nbytes[tensor] for tensor in copied_by_xla(layout))
    with jaxops.options(backend="xla"):
        assert charged <= 1.05 * moved_bytes(cross_compile(einsum, *types))


def bytes_over_plain_jax(layer, plain, *types):
    ours, theirs = (cross_compile(functools.partial(layer, ops), *types) for ops in (jaxops, plain))
    return moved_bytes(ours) / moved_bytes(theirs)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.sample(1)
def test_a_contraction_between_elementwise_work(name):
    def layer(ops, x, w):
        return jax.nn.relu(ops.einsum(LAYOUTS[name][0], 2 * x + 1, w))

    assert bytes_over_plain_jax(layer, jnp, *operands(*LAYOUTS[name])) <= 1.05


@pytest.mark.parametrize("width", [4, 128])
def test_messages_are_not_stored_before_a_sorted_sum(width):
    def layer(ops, x, w, src, dst):
        return ops.segment_sum(x[src] * w[:, None], dst, len(x), indices_are_sorted=True)

    x, w, ids = abstract((2**17, width)), abstract((2**21,)), abstract((2**21,), "int32")
    assert bytes_over_plain_jax(layer, jax.ops, x, w, ids, ids) <= 1.05


def test_messages_are_not_stored_before_a_sorted_one_hot_weighs_them():
    def layer(ops, x, w, src, dst):
        if ops is jax.ops:
            return ops.segment_sum(x[src] * w[:, None], dst, len(x), indices_are_sorted=True)
        return ops.einsum("ed,ef,e->df", ops.one_hot(dst, len(x), indices_are_sorted=True), x[src], w)

    x, w, ids = abstract((2**17, 128)), abstract((2**21,)), abstract((2**21,), "int32")
    assert bytes_over_plain_jax(layer, jax.ops, x, w, ids, ids) <= 1.05
