"""The counting sort that orders rows by their matrix."""

import jax
import numpy as np
import pytest

from jaxops._backends.triton import BACKEND
from jaxops._backends.triton.sparse import buckets
from jaxops._compat.versions import Primitive
from jaxops._core.devices import GPUS
from jaxops._tools.explain import target_of


def by_counting(keys, groups, longest, interpret):
    """Through a primitive, as kernels must be launched."""
    gpu = GPUS["H100"] if interpret else target_of(None).gpu

    def run(keys):
        return buckets._by_counting(keys, groups, longest, BACKEND.launcher(gpu, interpret))

    count = Primitive("count")
    count.multiple_results = True
    shapes = keys.shape, (groups + (keys.size - 1) // longest, 3)
    count.def_abstract_eval(lambda _: [jax.core.ShapedArray(shape, "int32") for shape in shapes])
    jax.interpreters.mlir.register_lowering(count, jax.interpreters.mlir.lower_fun(run), cacheable=False)
    with BACKEND.lowering(gpu, interpret):
        return jax.jit(count.bind)(keys)


@pytest.mark.parametrize(
    ("length", "groups", "longest"), [(1, 1, 16), (1500, 5, 32), (700, 200, 16), (2100, 256, 1 << 30)]
)
def test_it_agrees_with_a_stable_sort(triton, rng, length, groups, longest):
    keys = rng.integers(-1, groups + 2, length).astype("int32")
    keys[keys == 2] = 3  # an empty group
    order, pieces = map(np.asarray, by_counting(keys, groups, longest, triton.interpreted))
    padded = np.where((keys < 0) | (keys >= groups), groups, keys)
    np.testing.assert_array_equal(order, np.argsort(padded, kind="stable"))

    expected, start = [], 0
    for group, size in enumerate(np.bincount(padded, minlength=groups)[:groups].tolist()):
        starts = range(start, start + max(size, 1), longest)
        expected += [[group, first, min(first + longest, start + size)] for first in starts]
        start += size
    assert pieces.tolist() == expected + [[groups - 1, start, start]] * (len(pieces) - len(expected))
