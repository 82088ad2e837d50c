"""`dot_general` and `transpose`, against JAX's own."""

import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from tests.support.backends import abstract, assert_close, normal, widened

MATMUL = (((1,), (0,)), ((), ()))
CASES = {
    "matmul": ("ik,kj->ij", (5, 3), (3, 4), MATMUL),
    "crossed": ("kbila,ljabk->abij", (2, 3, 4, 5, 6), (5, 7, 6, 3, 2), (([3, 0], [0, 4]), ([4, 1], [2, 3]))),
    "outer": ("i,j->ij", (3,), (4,), (((), ()), ((), ()))),
    "bare_axes": ("bk,bkj->bj", (2, 3), (2, 3, 4), ((1, 1), (0, 0))),
}


@pytest.mark.sample(2, xla=4)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, rng, name):
    equation, *shapes, numbers = CASES[name]
    a, b = (normal(rng, shape) for shape in shapes)
    left, right, output = re.split(",|->", equation)

    def with_gradients(a, b):
        value, pull_back = jax.vjp(lambda a, b: jaxops.dot_general(a, b, numbers), a, b)
        return value, *pull_back(value)

    value = np.einsum(equation, widened(a), widened(b))
    backward = (f"{output},{right}->{left}", b), (f"{output},{left}->{right}", a)
    expected = value, *(np.einsum(each, value, other) for each, other in backward)
    assert_close(backend.run(with_gradients, a, b), expected)


def test_it_takes_every_argument_of_lax():
    ours, theirs = (list(inspect.signature(f).parameters) for f in (jaxops.dot_general, lax.dot_general))
    assert ours[: len(theirs)] == theirs


def type_or_error(dot, a, b, preferred):
    try:
        result = jax.eval_shape(lambda a, b: dot(a, b, MATMUL, None, preferred), a, b)
    except TypeError as error:
        return str(error)
    return result.dtype, result.weak_type


@pytest.mark.parametrize("preferred", [None, "int8", "int32", "bfloat16", float])
def test_result_types_are_those_of_lax(preferred):
    dtypes = ("bool", "uint8", "int32", "float16", "bfloat16", "complex64")
    weak = [jax.ShapeDtypeStruct((2, 2), dtype, weak_type=True) for dtype in ("int32", "float32")]
    for a, b in itertools.combinations_with_replacement([*(abstract((2, 2), d) for d in dtypes), *weak], 2):
        ours, theirs = (type_or_error(dot, a, b, preferred) for dot in (jaxops.dot_general, lax.dot_general))
        assert ours == theirs, (a, b)


@pytest.mark.parametrize(
    "dtypes", [("int8", "int8", "int32"), ("bfloat16", "bfloat16", "float32"), ("int32", "float16", None)]
)
def test_mixed_and_widened_values(rng, dtypes):
    a, b = (normal(rng, (40, 40), dtype) * np.array(30, dtype) for dtype in dtypes[:2])
    found = jaxops.dot_general(a, b, MATMUL, preferred_element_type=dtypes[2], precision="highest")
    assert_close(found, widened(a) @ widened(b))


@pytest.mark.parametrize(
    "numbers", [(((0,), (0,)), ((), ())), (((-1,), (0,)), ((), ())), (((1,), (0,)), ((1,), (0,)))]
)
def test_errors_are_those_of_lax(numbers):
    a, b = jnp.ones((1, 3)), jnp.ones((3, 4))
    with pytest.raises(TypeError) as theirs:
        lax.dot_general(a, b, numbers)
    with pytest.raises(TypeError, match=re.escape(str(theirs.value))):
        jaxops.dot_general(a, b, numbers)


def test_malformed_dimension_numbers():
    with pytest.raises(TypeError, match="dimension_numbers must be"):
        jaxops.dot_general(jnp.ones((3, 3)), jnp.ones((3, 3)), ((1,), (0,)))


def test_out_sharding(rng):
    a, b = normal(rng, (4, 6)), normal(rng, (6, 2))
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        shards = jax.device_put(a, P(None, "x")), jax.device_put(b, P("x"))
        found = jaxops.dot_general(*shards, MATMUL, out_sharding=P("x", None))
    assert found.sharding.spec == P("x", None)
    assert_close(found, widened(a) @ b)


@pytest.mark.skipif(
    "reduction_order" not in inspect.signature(lax.dot_general).parameters,
    reason="this JAX has no such order",
)
def test_an_order_of_additions_is_left_to_jax():
    def ordered(a):
        return jaxops.dot_general(a, a, MATMUL, reduction_order="linear")

    assert "reduction_order" in str(jax.make_jaxpr(ordered)(jnp.ones((3, 3))))


@pytest.mark.parametrize("axes", [None, (1, -1, 0), [0, 1, 2], np.array([2, 0, 1])])
def test_transpose(rng, axes):
    x = normal(rng, (2, 3, 4))
    value, pull_back = jax.vjp(lambda x: jaxops.transpose(x, axes), x)
    np.testing.assert_array_equal(value, np.transpose(x, axes))
    np.testing.assert_array_equal(pull_back(value)[0], x)


@pytest.mark.parametrize("axes", [(0,), (0, 0), (0, 2), (-3, 0)])
def test_transpose_names_each_axis_once(axes):
    with pytest.raises(ValueError, match="must name each axis"):
        jaxops.transpose(jnp.ones((2, 3)), axes)
