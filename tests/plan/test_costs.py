"""Plans see vmap's axes, dense equations are planned for memory too, and fused steps are priced fairly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._plan import choice
from tests.support.backends import Backend, abstract, assert_close, normal
from tests.support.one_hot_oracle import abstract_example

CHAIN = functools.partial(jaxops.einsum, "i,ij,jk,kl,lm->m")
SHARED = (0, None, None, None, None)


def steps(fn, *arguments):
    return jaxops.explain(fn, *arguments, device="cpu").operations


def largest(fn, *arguments):
    return max(step.intermediate_bytes for step in steps(fn, *arguments))


def of_example(*problem):
    example = abstract_example(*problem)
    return steps(example.ours, example.indices, example.data)


@pytest.mark.parametrize(
    ("mapped", "batch", "passes"),
    [
        (CHAIN, (), 0),
        (jax.vmap(CHAIN, SHARED), (8192,), 1),
        (jax.vmap(jax.vmap(CHAIN, SHARED), SHARED), (90, 91), 1),
        (jax.vmap(jax.grad(lambda *xs: (CHAIN(*xs) ** 2).sum()), SHARED), (8192,), 2),
        (jax.vmap(jax.jit(CHAIN), SHARED), (8192,), 1),
        (jax.vmap(jax.checkpoint(jax.vmap(CHAIN, SHARED)), SHARED), (4096, 2), 1),
        (jax.vmap(lambda x, *ms: jax.lax.fori_loop(0, 2, lambda _, x: CHAIN(x, *ms), x), SHARED), (8192,), 1),
    ],
    ids=["alone", "vmap", "twice", "of_grad", "of_jit", "inside_and_outside", "of_a_loop"],
)
def test_shared_matrices_are_multiplied_first_only_for_a_batch(mapped, batch, passes):
    found = steps(mapped, abstract((*batch, 96)), *[abstract((96, 96))] * 4)
    assert sum("vmap" in step.plan for step in found) == passes
    assert any(step.intermediate_bytes == 4 * 96 * 96 for step in found) == bool(batch)


def test_the_plan_of_a_batch_gives_each_member_its_value(rng):
    x, matrices = normal(rng, (5, 40)), normal(rng, (4, 5, 5))
    expected = np.einsum("ib,ij,jk,kl,lm->bm", np.float64(x), *np.float64(matrices))
    assert_close(jax.vmap(CHAIN, (1, *SHARED[1:]))(x, *matrices), expected)


def test_a_plan_that_is_made_anew_keeps_every_argument(rng):
    x, matrices, addend = normal(rng, (3, 5, 40)), normal(rng, (4, 5, 5)), normal(rng, (40, 5))

    def member(x, addend):
        return CHAIN(x, *matrices, alpha=x[0], addend=addend)

    mapped = jax.vmap(jax.jit(jax.vmap(jax.jit(member), (1, 0), 1)), (0, None))
    expected = np.einsum("aib,ij,jk,kl,lm,ab->amb", np.float64(x), *np.float64(matrices), x[:, 0]) + addend.T
    assert_close(mapped(x, addend), expected)
    assert_close(jax.grad(lambda addend: mapped(x, addend).sum())(addend), np.full(addend.shape, 3))


def test_a_chain_can_be_transposed(rng):
    x, matrices = normal(rng, (5,)), normal(rng, (4, 5, 5))
    (found,) = jax.linear_transpose(jax.jit(lambda x: CHAIN(x, *matrices)), x)(x)
    assert_close(found, np.einsum("m,ij,jk,kl,lm->i", np.float64(x), *np.float64(matrices)))


@pytest.mark.backends("xla", "llvm", "triton")
def test_a_long_batch_of_tiny_products_is_one_step(backend, rng):
    rotations, tensors = normal(rng, (2, 700, 3, 3))
    tensors[5, 1, 1] = np.nan

    def rotated(r, t):
        return jaxops.einsum("nij,njk,nlk->nil", r, t, r, alpha=2.0, addend=r)

    assert len(steps(rotated, rotations, tensors)) == 1
    value, (_, moved) = backend.run(
        lambda *xs: (lambda y, back: (y, back(xs[0])))(*jax.vjp(rotated, *xs)), rotations, tensors
    )
    wide = np.float64(rotations)
    assert_close((value, moved), (2 * wide @ tensors @ wide.mT + wide, 2 * wide.mT @ wide @ wide))


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_limit_holds_for_the_whole_batch(rng, around):
    ids, x, w = rng.integers(-1, 9, (6, 20), "int32"), normal(rng, (9, 8)), normal(rng, (8, 2))

    def layer(ids, limit):
        hot = jaxops.one_hot(ids, 9)
        return jaxops.einsum("es,si,io->eo", hot, x, w, optimize=[(0, 1), (0, 1)], memory_limit=limit)

    limited = jax.vmap(around(functools.partial(layer, limit=4 * 20 * 8)))
    assert largest(limited, ids) <= 4 * 20 * 8
    assert_close(jax.jit(limited)(ids), (ids[..., None] == np.arange(9)) @ np.float64(x) @ w)
    with pytest.raises(ValueError, match="mapped by vmap"):
        jax.eval_shape(jax.vmap(functools.partial(layer, limit=16)), ids)


def test_only_the_rows_that_are_read_are_summed(rng):
    ids, table, weights = np.array([3, -1, 3, 99]), normal(rng, (100, 4, 5)), normal(rng, (100,))
    table[4] = weights[4] = np.nan

    def scores(table, weights):
        return jaxops.einsum("et,tij,t->ei", jaxops.one_hot(ids, 100), table, weights)

    value, back = jax.vjp(scores, table, weights)
    assert_close(value, (ids >= 0)[:, None] * np.float64(table[ids]).sum(-1) * weights[ids, None])
    counts = (ids[:, None] == np.arange(100)).sum(0)
    assert_close(back(np.ones((4, 4), "float32"))[1], counts * np.nan_to_num(np.float64(table)).sum((1, 2)))
    assert steps(scores, table, weights)[0].name == "gather"


@pytest.mark.parametrize("extra", ["", ",cd"])
def test_a_dense_plan_does_not_store_every_term(extra):
    terms = f"ab,ac,ad,bc,bd,cd{extra}"
    arrays = [abstract((200,) * len(term)) for term in terms.split(",")]
    assert largest(functools.partial(jaxops.einsum, f"{terms}->ab"), *arrays) <= 4 * 200**3


def test_a_dense_equation_is_sliced_to_the_default_limit_with_its_epilogue(rng, monkeypatch):
    monkeypatch.setattr(choice, "DEFAULT_BYTES", 1 << 18)
    arrays, equation = normal(rng, (6, 47, 47)), "ab,ac,ad,bc,bd,cd->ab"
    ours = functools.partial(jaxops.einsum, equation, alpha=2.0, addend=100.0)
    assert largest(ours, *arrays) <= 1 << 18 < largest(functools.partial(ours, optimize="greedy"), *arrays)
    assert_close(
        jax.jit(ours)(*arrays), 2 * np.einsum(equation, *np.float64(arrays), optimize="greedy") + 100
    )


@pytest.mark.parametrize(
    ("equation", "kinds", "sizes"),
    [
        ("ein,eij,ejm,m->n", "1-1-", {"e": 200_000, "ij": 8, "nm": 200_000}),
        ("pax,pby,pcz,pa,pb,pc,p->xyz", "111----", {"p": 500_000, "abc": 2, "xyz": 64}),
        ("pax,pby,pcz,pa,pb,pc,xyz->p", "111----", {"p": 500_000, "abc": 2, "xyz": 64}),
    ],
)
def test_small_cells_take_one_step(equation, kinds, sizes):
    assert len(of_example(equation, kinds, {x: size for labels, size in sizes.items() for x in labels})) == 1


@pytest.mark.parametrize(("width", "chosen"), [(3, "xla"), (12, "llvm"), (4096, "xla")])
def test_short_dot_products_take_the_kernel_unless_they_are_written_out(width, chosen):
    Backend.or_skip("llvm")
    x = abstract((2**21 // width, width))
    assert [step.backend for step in steps(functools.partial(jaxops.einsum, "ni,ni->n"), x, x)] == [chosen]


def test_the_cpu_kernels_need_no_check_of_a_prepared_argument(rng):
    Backend.or_skip("llvm")
    ids, x = rng.integers(0, 50, (2, 300), "int32"), normal(rng, (50, 64))
    src, dst = (jaxops.one_hot(each, 50).prepare() for each in ids)
    stale = jax.tree.unflatten(jax.tree.structure(dst), [dst.indices, src.order])
    layer = functools.partial(jaxops.einsum, "es,ed,sf->df", optimize=[(0, 1, 2)])
    with jaxops.options(backend="llvm"):
        compiled = jax.jit(layer).lower(src, stale, jnp.asarray(x)).compile()
    assert " sort(" not in compiled.as_text()
    assert_close(compiled(src, stale, x), np.eye(50)[ids[1]].T @ x[ids[0]])
