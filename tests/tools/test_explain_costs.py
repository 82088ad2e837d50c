"""The figures of `explain`, against counts by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support.backends import abstract

A, B, C = abstract((10, 20)), abstract((20, 30)), abstract((30, 5))
IDS = abstract((7,), "int32")


def figures(explanation):
    return [(step.flops, step.bytes, step.intermediate_bytes) for step in explanation.operations]


def chain(a, b, c):
    return jaxops.einsum("ij,jk,kl->il", a, b, c, optimize=[(0, 1), (0, 1)])


def test_dense_steps():
    explained = jaxops.explain(chain, A, B, C)
    assert figures(explained) == [(12_000, 4 * (200 + 600 + 300), 1200), (3000, 4 * (300 + 150 + 50), 200)]
    assert explained.peak_bytes == 1200 + 200
    assert "cost     12 kflop, moves 4.4 kB, makes 1.2 kB" in str(explained)
    assert str(explained).endswith("In all: 15 kflop, moves 6.4 kB, peak 1.4 kB")


def test_indices_read_only_their_rows():
    def lookups(x, ids):
        hot = jaxops.one_hot(ids, 20)
        scaled = jaxops.einsum("e,ej,jk->k", ids * 0.5, hot, x, optimize=[(0, 1, 2)])
        return jaxops.segment_sum(jaxops.gather(x, ids), ids, 3), scaled

    product, gather, scatter = figures(jaxops.explain(lookups, B, IDS))
    assert product == (2 * 210, 4 * (7 + 7 + 210 + 30), 120)
    assert (gather, scatter) == ((0, 4 * (7 + 210 + 210), 840), (210, 4 * (7 + 210 + 90), 360))


def test_the_peak_frees_what_is_dead():
    def layers(x, w):
        for _ in range(4):
            x = jax.jit(jaxops.matmul)(x, w)
        return x.sum()

    types = A, abstract((20, 20))
    assert jaxops.explain(layers, *types).peak_bytes == 2 * 800
    # The gradient keeps three results, beside a cotangent and the first part of the weights' gradient.
    assert jaxops.explain(jax.grad(layers, 1), *types).peak_bytes >= 4 * 800 + 1600


def test_backward_steps_are_marked():
    for wrap in (lambda f: f, jax.jit):
        loss = jax.value_and_grad(lambda a, b, c, wrap=wrap: wrap(chain)(a, b, c).sum())
        steps = jaxops.explain(loss, A, B, C).operations
        assert [step.is_backward for step in steps] == [False, False, True, True]
        assert 'the backward pass of einsum("ij,jk,kl->il")' in str(steps[-1])


def test_a_scan_repeats_its_steps():
    def powers(x, w):
        return jax.lax.scan(lambda x, _: (jnp.tanh(jaxops.matmul(x, w)), None), x, length=6)[0]

    explained = jaxops.explain(powers, A, abstract((20, 20)))
    assert [step.repeats for step in explained.operations] == [6]
    assert "In all: 48 kflop" in str(explained)


def test_keyword_arguments():
    explained = jaxops.explain(jaxops.matmul, B, b=abstract((20, 4)), transpose_a=True, device="H100")
    assert figures(explained)[0][2] == 4 * 30 * 4


def test_numpy_counts_flags_and_dtypes_are_static():
    ids = np.arange(30)
    assert jaxops.explain(jaxops.segment_sum, abstract((30,)), ids, num_segments=ids.max() + 1).operations
    keywords = {"transpose_a": np.True_, "preferred_element_type": np.float16}
    assert figures(jaxops.explain(jaxops.matmul, B, B, **keywords))[0][2] == 2 * 30 * 30


def test_symbolic_shapes_have_no_peak():
    explained = jaxops.explain(jaxops.matmul, abstract(jax.export.symbolic_shape("n, 20")), B)
    assert explained.peak_bytes is None and "1200*n flop" in str(explained)


def test_no_reason_on_a_gpu_speaks_of_the_cpu():
    data, ids = abstract((64, 8)), abstract((64,), "int32")
    text = str(jaxops.explain(lambda x, ids: jaxops.segment_softmax(x, ids, 4), data, ids, device="H100"))
    assert "not triton" in text and "CPU" not in text
