"""How work that is left to XLA is spelled for a CPU."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support.backends import assert_close, normal
from tests.support.one_hot_oracle import Example

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these spellings are for a CPU")


def lowered_and_checked(example, rng):
    expected = example.expected(example.indices, example.data)
    cotangent, path = normal(rng, expected.shape), [tuple(range(len(example.classes)))]
    arguments = example.indices, example.data, cotangent
    with jaxops.options(backend="xla"):
        lowered = jax.jit(lambda *xs: example.value_and_gradients(*xs, optimize=path)).lower(*arguments)
    assert_close(lowered.compile()(*arguments), (expected, example.expected_gradients(cotangent)))
    return lowered.as_text()


@pytest.mark.parametrize(
    ("equation", "kinds"),
    [("ex,ey,e->xy", "11-"), ("eax,eby,ea,fxyd->efd", "11--"), ("ex,ey,ez,xydz->ed", "111-")],
)
def test_neighbouring_indices_become_one(rng, equation, kinds):
    example = Example.make(rng, equation, kinds, dict(zip("eabxyzdf", (23, 2, 3, 5, 7, 2, 4, 2))))
    assert "35x" in lowered_and_checked(example, rng)


@pytest.mark.parametrize("equation", ["ni,ni->n", "nij,kjn->kni", "iln,nli->n"])
def test_tiny_products_are_written_out(rng, equation):
    example = Example.make(rng, equation, "--", dict(zip("nijkl", (9, 2, 3, 4, 2))))
    assert "dot_general" not in lowered_and_checked(example, rng)


def test_a_merged_gather_reads_the_nearest_along_each_axis_if_promised():
    x, at = np.arange(12.0).reshape(3, 4), np.array([[0, 9], [7, 1]])
    with jaxops.options(backend="xla"):
        assert_close(jaxops.at(x)[at[:, 0], at[:, 1]].get(mode="promise_in_bounds"), np.array([3.0, 9.0]))
