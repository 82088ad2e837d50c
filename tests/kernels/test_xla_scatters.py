"""What the lowering of a scatter hands to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import einsum, one_hot
from jaxops._backends.xla.ordered_scatter import SCATTERS, ordered_scatter
from jaxops._ir.reductions import ADD
from tests.support.backends import assert_close, normal


def test_the_ordered_sum_of_a_gpu_exports_with_a_symbolic_shape(rng):
    x, ids = normal(rng, (6, 4)), np.array([2, 0, 2, 5, 1, 2], "int32")
    numbers = jax.lax.ScatterDimensionNumbers((1,), (0,), (0,))
    total = jax.jit(lambda rows, ids: ordered_scatter(jnp.zeros((6, 4)), ids[:, None], rows, numbers, ADD))
    exported = jax.export.export(total)(*jax.export.symbolic_args_specs((x, ids), "n, ..."))
    for each in (ids, ids * 0):
        assert_close(exported.call(x, each), np.eye(6)[each].T @ x)


@pytest.mark.parametrize("ids", [[0, 1, 1, -1, -1], [9, -5, 0, 2, -1], [-1, 9, -1, 9, -1]])
def test_what_xla_is_promised_covers_the_padding(monkeypatch, ids):

    def checking(x, starts, updates, numbers, indices_are_sorted, **flags):
        assert indices_are_sorted
        total = jax.lax.scatter_add(x, starts, updates, numbers, **flags)
        return jnp.where((jnp.diff(starts[:, 0]) >= 0).all(), total, jnp.nan)

    monkeypatch.setitem(SCATTERS, ADD, checking)
    with jaxops.options(backend="xla"):
        found = jax.jit(lambda i: einsum("ec,e->c", one_hot(i, 4, indices_are_sorted=True), jnp.ones(5)))(
            np.array(ids)
        )
    assert found.tolist() == [ids.count(number) for number in range(4)]
