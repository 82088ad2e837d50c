import re

import jax
import numpy as np
import pytest

import jaxops

X, IDS = np.ones((3, 4), "float32"), np.array([0, 1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jaxops.gather(X, [0.0]),
            TypeError,
            "gather: indices must be integers, not float64; convert",
        ),
        (lambda: jaxops.getitem(X, 1.5), TypeError, "must be integers, not float64"),
        (lambda: jaxops.segment_sum(X, IDS * 1.0), TypeError, "segment_ids must be integers"),
        (lambda: jaxops.gather(X, IDS, axis=2), ValueError, "axis 2 is out of range for x of shape (3, 4)"),
        (lambda: jaxops.gather_elements(X, IDS), ValueError, "must have the same rank"),
        (
            lambda: jaxops.gather_elements(X, np.zeros((1, 5), int)),
            ValueError,
            "longer on axis 0 only, not on 1",
        ),
        (lambda: jaxops.gather_nd(X, [[0, 0, 0]]), ValueError, "must hold 1 to 2 coordinates"),
        (lambda: jaxops.gather_nd(X, [[0]], batch_dims=1), ValueError, "must share that many axes"),
        (lambda: jaxops.scatter(X, IDS, np.ones(3)), ValueError, "shape (3,) do not broadcast to (3, 4)"),
        (lambda: jaxops.scatter(IDS, IDS, 0.5), TypeError, "updates of float32 do not fit x of int32"),
        (lambda: jaxops.scatter(X, IDS, 1, reduction="all"), ValueError, "one of 'update', 'add'"),
        (lambda: jaxops.gather(X, IDS, mode="wrap"), ValueError, "mode must be one of 'fill', 'drop'"),
        (lambda: jaxops.gather(X, IDS, include_self=True), TypeError, "no keyword 'include_self'"),
        (lambda: jaxops.gather(IDS, IDS, fill_value=np.nan), ValueError, "does not fit the result's"),
        (lambda: jaxops.gather(X[:0], IDS, mode="clip"), IndexError, "axis 0 is empty"),
        (
            lambda: jax.jit(lambda i: jaxops.gather(X[:0], i, mode="raise"))(IDS),
            IndexError,
            "axis 0 is empty",
        ),
        (lambda: jaxops.getitem(X, (True, [7]), mode="raise"), IndexError, "for axis 0 of size 3"),
        (lambda: jaxops.getitem(X, [slice(None), 0]), TypeError, "make the key a tuple"),
        (lambda: jaxops.getitem(X, 0, wrap_negative_indices=None), TypeError, "must be True or False"),
        (lambda: jaxops.gather(jax.random.split(jax.random.key(0)), 0), TypeError, "jax.random.key_data"),
        (lambda: jaxops.scatter(IDS.astype("int8"), 0, 300), ValueError, "300 does not fit x's dtype, int8"),
        (lambda: jaxops.getitem(X, (0, 4)), IndexError, "index 4 is out of range for axis 1 of size 4"),
        (lambda: jaxops.getitem(X, (0, 0, 0)), IndexError, "indexes 3 axes, but x has shape (3, 4)"),
        (lambda: jaxops.getitem(X, (..., ...)), IndexError, "only one ellipsis"),
        (lambda: jaxops.getitem(X, (IDS, IDS[:2])), IndexError, "shapes (3,), (2,) do not broadcast"),
        (lambda: jaxops.getitem(X, [True, False]), IndexError, "a mask of shape (2,) cannot index"),
        (lambda: jax.jit(lambda x: jaxops.getitem(x, x > 0))(X), TypeError, "use jnp.where(mask, a, b)"),
        (
            lambda: jax.jit(lambda n: jaxops.getitem(X, slice(n)))(1),
            TypeError,
            "a slice bound must be a Python",
        ),
        (lambda: jax.jit(jaxops.segment_sum)(X, IDS), ValueError, "pass num_segments"),
        (lambda: jax.jit(jaxops.segment_sum)(X, IDS, 2), TypeError, "num_segments must be a Python integer"),
        (lambda: jaxops.segment_mean(X, IDS[:2]), ValueError, "one id for each row of data"),
        (lambda: jaxops.segment_max(X * 1j, IDS), TypeError, "needs real data"),
        (lambda: jaxops.gather(X.astype(object), IDS), TypeError, "x has dtype object, which JAX lacks"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_big_endian_arrays_work_like_native_ones():
    assert jaxops.gather(np.arange(3, dtype=">f4"), np.array([2], ">i8")).tolist() == [2]
