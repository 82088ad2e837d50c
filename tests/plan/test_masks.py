"""What is absent is no term, whatever the plan: an infinity or a NaN reaches only the terms that hold it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.xla import masks
from tests.support.backends import Backend, abstract, assert_close, normal

SIZES = {"e": 7, "f": 6, "i": 4, "j": 5, "k": 3, "l": 4}
# The equation, which of its operands are one-hots, and a path that leaves some step blind to them.
PLANS = {
    "made_dense": ("ei,ej,e,jk->ik", "11--", [(0, 1, 2), (0, 1)]),
    "sampled": ("ei,ej,ik,jk->e", "11--", [(2, 3), (0, 1, 2)]),
    "scattered_first": ("ei,ej,jk,kl->il", "11--", [(0, 1, 2), (0, 1)]),
    "multiplied_first": ("ei,ej,jk,kl->il", "11--", [(2, 3), (0, 1, 2)]),
    "two_hops": ("fl,fi,f,ei,ej,jk,k->l", "11-11--", [(5, 6), (3, 4, 5), (0, 1, 2, 3)]),
    "dense_beside_a_one_hot": ("ei,ej,e,fj,fk->ik", "11-1-", [(0, 1, 2), (0, 1, 2)]),
    "both_made_dense": ("ei,ej,e,fj,fl,f,il->", "11-11--", [(0, 1, 2), (0, 1, 2), (1, 2), (0, 1)]),
}


def by_terms(terms, output, indices, dense):
    """A plain loop. `terms` has those of the one-hots first."""
    labels, total = sorted(set("".join(terms))), np.zeros([SIZES[x] for x in output])
    for position in itertools.product(*(range(SIZES[x]) for x in labels)):
        at = dict(zip(labels, position))
        if all(array[at[term[0]]] == at[term[1]] for array, term in zip(indices, terms)):
            factors = (float(x[tuple(map(at.get, term))]) for x, term in zip(dense, terms[len(indices) :]))
            total[tuple(map(at.get, output))] += np.prod(list(factors))
    return total


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.sample(3, triton=1)
def test_values_and_gradients_hold_only_their_own_terms(backend, rng, monkeypatch, name, in_a_branch):
    monkeypatch.setattr(masks, "CACHED_ELEMENTS", 1 if in_a_branch else 2**30)
    jax.clear_caches()
    equation, kinds, path = PLANS[name]
    *terms, output = equation.replace("->", ",").split(",")
    hot_terms, dense_terms = ([x for x, own in zip(terms, kinds) if own == kind] for kind in "1-")
    indices = [rng.integers(-1, SIZES[term[1]] - 1, SIZES[term[0]]) for term in hot_terms]

    def with_gradients(dense, cotangent):
        def contract(*dense):
            hots, dense = (jaxops.one_hot(x, SIZES[t[1]]) for x, t in zip(indices, hot_terms)), iter(dense)
            return jaxops.einsum(
                equation, *(next(hots if kind == "1" else dense) for kind in kinds), optimize=path
            )

        value, pull_back = jax.vjp(contract, *dense)
        return value, *pull_back(cotangent)

    def expected(dense, cotangent):
        tensors, arrays = [*dense_terms, output], [*dense, cotangent]
        found = [
            by_terms(
                [*hot_terms, *tensors[:at], *tensors[at + 1 :]], term, indices, arrays[:at] + arrays[at + 1 :]
            )
            for at, term in enumerate(tensors)
        ]
        return found[-1], *found[:-1]

    # Positive data, so that the order of a sum cannot turn an infinity into a NaN.
    clean = [1 + rng.random([SIZES[x] for x in term], np.float32) for term in (*dense_terms, output)]
    cases = [clean]
    for at, value in itertools.product(range(len(clean)), (np.nan, np.inf)):
        cases.append([np.array(x) for x in clean])
        cases[-1][at].flat[0 if np.isnan(value) else -1] = value

    def each(*stacked):
        return jax.lax.map(lambda arrays: with_gradients(arrays[:-1], arrays[-1]), stacked)

    found = backend.run(each, *map(np.stack, zip(*cases)))
    assert_close(found, list(map(np.stack, zip(*(expected(case[:-1], case[-1]) for case in cases)))))


@pytest.mark.parametrize("width", [1, 16, 1024])
def test_a_nan_stays_in_its_row_at_any_width(width):
    x = np.ones((8, width), np.float32)
    x[0, 0] = np.nan
    identity = jaxops.coo(jnp.ones(8), (np.arange(8),) * 2, (8, 8))
    value, pull_back = jax.vjp(identity.__matmul__, x)
    assert_close((value, *pull_back(x)), (x, x))


def layer(x, w, src):
    return jaxops.einsum("es,si,io->eo", jaxops.one_hot(src, len(x)), x, w, optimize=[(1, 2), (0, 1)])


def test_each_member_of_a_batch_has_its_own_masks(rng):
    x, w, src = normal(rng, (3, 4)), normal(rng, (4, 2)), np.array([[0, 0], [1, 0]])
    x[1:] = np.nan
    gradient = jax.grad(lambda w, src: layer(x, w, src).sum())
    expected = np.repeat(x[src].sum(1)[..., None], 2, -1)
    assert_close(jax.vmap(gradient, (None, 0))(w, src), expected)
    together = jax.grad(lambda w: jax.vmap(layer, (None, None, 0))(x, w, src[[0, 0]]).sum())
    assert_close(together(w), 2 * expected[0])


def test_a_logsumexp_passes_over_the_nan_of_an_unused_pair(rng):
    x, y, ids = normal(rng, (2, 3)), normal(rng, (2, 3)), jaxops.one_hot([0], 2)
    x[1], y[1] = np.nan, np.inf

    def total(x, y):
        settings = {"combine": "add", "reduction": "logsumexp", "optimize": [(2, 3), (0, 1, 2)]}
        return jaxops.einsum("ei,ej,ik,jk->", ids, ids, x, y, **settings)

    weights = np.exp(x[0] + y[0]) / np.exp(x[0] + y[0]).sum()
    assert_close(jax.grad(total, (0, 1))(x, y), [np.stack([weights, 0 * weights])] * 2)


def test_the_masked_copy_is_made_only_in_a_branch():
    Backend.or_skip("llvm")
    types = abstract((1024, 512)), abstract((512, 8)), abstract((64,), "int32")
    entry = jax.jit(layer).lower(*types).compile().as_text().partition("ENTRY")[2]
    made = [line for line in entry.splitlines() if "= f32[1024,512]" in line and "parameter(" not in line]
    assert "conditional(" in entry and not made


def test_no_step_only_makes_a_mask():
    types = abstract((1024, 512)), abstract((512, 8)), abstract((9000,), "int32")
    gradient = jax.value_and_grad(lambda *xs: (layer(*xs) ** 2).sum(), (0, 1))
    assert all("float32" in step.plan for step in jaxops.explain(gradient, *types, device="cpu").operations)
