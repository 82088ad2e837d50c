"""On a CPU, a large operand's padding is masked only when a product turns out not to be finite."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops._core import masks
from tests.backends import Backend, abstract, assert_close, normal

NODES, READ = 12, 9


def layer(x, w, src):
    return jaxops.einsum("es,si,io->eo", jaxops.one_hot(src, len(x)), x, w, optimize=[(1, 2), (0, 1)])


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", ["xla", "llvm"])
@pytest.mark.parametrize("unread", [3.0, np.nan, np.inf])
def test_unread_rows_reach_no_value_or_gradient(rng, monkeypatch, name, unread):
    monkeypatch.setattr(masks, "FEWEST_ELEMENTS", 1)
    x, w, src = normal(rng, (NODES, 7)), normal(rng, (7, 2)), rng.integers(READ, size=31)
    cotangent, one_hot = normal(rng, (31, 2)), np.eye(NODES)[src]
    expected = one_hot @ x @ w, one_hot.T @ cotangent @ w.T, (one_hot @ x).T @ cotangent
    x[READ:] = unread

    def with_gradients(x, w):
        value, pull_back = jax.vjp(lambda x, w: layer(x, w, src), x, w)
        return value, *pull_back(cotangent)

    assert "jaxops_mask" in str(jax.make_jaxpr(with_gradients)(x, w))
    assert_close(Backend.or_skip(name).run(with_gradients, x, w), expected)
    if name == "xla":
        assert_close([part[0] for part in jax.vmap(with_gradients, (0, None))(x[None], w)], expected)


def test_the_masked_copy_is_made_only_in_a_branch():
    Backend.or_skip("llvm")
    types = abstract((1024, 512)), abstract((512, 8)), abstract((64,), "int32")
    entry = jax.jit(layer).lower(*types).compile().as_text().partition("ENTRY")[2]
    made = [line for line in entry.splitlines() if "= f32[1024,512]" in line and "parameter(" not in line]
    assert "conditional(" in entry and not made
