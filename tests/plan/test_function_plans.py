"""The steps of an einsum with a function inside, and of its gradient."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ir.nest import PART
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import abstract
from tests.support.function_oracle import Layer

SIZES = {"e": 200_000, "s": 5000, "d": 5000, "f": 64, "g": 32, "i": 700, "j": 900}
EDGES = SIZES["e"] * SIZES["f"]
PAIRS = SIZES["i"] * SIZES["j"]


def problems_of(equation, function, reduction="add", order=0):
    layer = Layer(equation, SIZES, function, reduction=reduction)
    count = 2 * equation.startswith("es,ed")
    shapes = [abstract(layer.shape(term)) for term in layer.terms[count:-1]]

    def call(indices, data):
        return layer.ours(*data, indices=indices)

    for _ in range(order):
        call = jax.grad(lambda *x, f=call: sum(jnp.sum(y * y) for y in jax.tree.leaves(f(*x))), 1)
    arguments = [abstract((SIZES["e"],), "int32")] * count, shapes
    problems = (site.decision.problem for site in sites(*trace(call, arguments), target_of("cpu")))
    return [x for x in problems if getattr(x.spec, "factors", True)]  # the rest only count entries


def work(problem):
    return math.prod(
        size for label, size in problem.sizes.items() if label not in getattr(problem.spec, "given", ())
    )


def test_a_matrix_after_the_function_meets_the_nodes_and_not_the_edges():
    edges, matmul = problems_of("es,ed,sf,df,fg->dg", lambda a, b, w: jnp.tanh(a + b) * w)
    assert (work(edges), work(matmul)) == (EDGES, 5000 * 64 * 32)


def test_a_function_of_the_nodes_is_stored_for_a_matmul():
    function, matmul = problems_of("if,fg->ig", lambda x, w: jnp.tanh(x) * w)
    assert (work(function), work(matmul)) == (700 * 64, 700 * 64 * 32)


def test_a_label_that_only_the_function_has_is_summed_before_a_matmul():
    distances, matmul = problems_of("if,jf,jg->ig", lambda x, y, w: abs(x - y) * w)
    assert (work(distances), work(matmul)) == (PAIRS * 64, PAIRS * 32)


@pytest.mark.sample(2)
@pytest.mark.parametrize("reduction", ["add", "mean", "max", "logsumexp"])
@pytest.mark.parametrize(
    ("equation", "function", "terms"),
    [
        ("es,ed,sf,df,sf->df", lambda a, b, h: jax.nn.sigmoid(a + b) * h, EDGES),
        ("es,ed,sf,df,f->e", lambda a, b, w: jax.nn.leaky_relu(a + b) * w, EDGES),
        ("es,ed,sf,df,e->df", lambda a, b, w: jnp.tanh(a - b) * w, EDGES),
        ("es,ed,sf,df,fg->dg", lambda a, b, w: jnp.tanh(a + b) * w, EDGES),
        ("i,j,j->i", lambda x, y, w: jnp.exp(-abs(x - y)) * w, PAIRS),
        ("i,j,j,jg->ig", lambda x, y, w, v: jnp.exp(-abs(x - y)) * w * v, PAIRS),
    ],
)
def test_no_step_stores_an_element_for_each_term(equation, function, terms, reduction):
    problems = problems_of(equation, function, reduction, order=2)
    assert max(problem.result.size for problem in problems) < terms / 4


def test_cotangents_with_one_place_share_a_pass():
    problems = problems_of("es,ed,sf,df,sf->df", lambda a, b, h: jax.nn.sigmoid(a + b) * h, order=1)
    # The value with the derivative for b, and then the cotangents of a and h.
    assert [x.spec.output for x in problems] == [(PART, "d", "f"), (PART, "s", "f")]


def test_indices_are_compiled_in_only_if_they_are_constants_of_the_program():
    table, x = np.array([0, 2, 2], np.int32), abstract((5000, 3))

    def known(function, *arguments):
        site, *_ = sites(*trace(function, arguments), target_of("cpu"))
        return site.decision.problem.spec.indices[0].known

    def call(x, table=table):
        return jaxops.einsum("pi,ni,np->n", jaxops.one_hot(table, 3), x, x, combine=jnp.arctan2)

    assert known(call, x) == (0, 2, 2) and known(call, x, table) is None
