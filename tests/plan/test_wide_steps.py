"""Steps with more arrays and one-hots than a Triton kernel has pointers."""

import functools

import jax
import pytest

import jaxops
from benchmarks.cross_compile import cross_compile
from tests.support.backends import assert_close
from tests.support.one_hot_oracle import Example

SIZES = {"e": 40, "a": 2, "b": 3, "c": 2, "d": 3, "g": 2, "h": 4, "f": 5, "i": 16, "o": 16}
# An equation, its one-hots, and what the kernel's tiles say.
STEPS = {
    "stored": ("ea,eb,ec,ed,eg,eh,af,bf,cf,df,ghf,e->ef", "111111------", "products"),
    "scattered": ("ea,eb,ec,ed,eg,eh,af,bf,cf,df,gf,e->hf", "111111------", "products"),
    "grouped": ("ea,eb,ec,ed,eg,eh,b,c,d,e,gi,aio->ho", "111111------", "grouped"),
}


def one_step(rng, name):
    equation, kinds, method = STEPS[name]
    example = Example.make(rng, equation, kinds, SIZES, padding=0)
    for number, indices in enumerate(example.indices):
        indices[number] = -1
    example.data[1] = example.data[1].astype("float16")
    return example, functools.partial(example.ours, optimize=[tuple(range(len(kinds)))]), method


@pytest.mark.parametrize("name", STEPS)
def test_values(triton, rng, name):
    example, step, method = one_step(rng, name)
    with triton.options():
        (explained,) = jaxops.explain(step, example.indices, example.data).operations
    assert explained.tiles.startswith(method)
    assert_close(
        triton.run(step, example.indices, example.data), example.expected(example.indices, example.data)
    )


@pytest.mark.compiled
@pytest.mark.sample(2)
@pytest.mark.parametrize("name", STEPS)
def test_compiles(rng, name):
    example, step, _ = one_step(rng, name)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (example.indices, example.data))
    with jaxops.options(backend="triton"):
        compiled = cross_compile(step, *types)
    assert "triton_kernel_call" in compiled.hlo
