import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.backends import DENSE, assert_close, normal, operands_of

pytestmark = pytest.mark.backends(*DENSE)


def scaled_by_jnp(equation, a, b, alpha, addend, beta):
    return alpha * jnp.einsum(equation, a, b, precision="highest") + beta * addend


def scaled_by_jaxops(equation, a, b, alpha, addend, beta):
    return jaxops.einsum(equation, a, b, alpha=alpha, addend=addend, beta=beta, precision="highest")


def loss(f):
    return lambda *args: jnp.sum(jnp.abs(f(*args) + 1) ** 2)


def scanned(f):
    def run(a, *rest):
        return jax.lax.scan(lambda total, x: (total + f(x, *rest), None), f(a, *rest), jnp.stack([a, 2 * a]))[
            0
        ]

    return run


ALL = (0, 1, 2, 3, 4)
TRANSFORMS = {
    "grad": lambda f: jax.grad(loss(f), ALL),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, tuple(x + 1 for x in args)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 2, 3)),
    "jacrev": lambda f: jax.jacrev(f, (1, 2, 4)),
    "hessian": lambda f: jax.hessian(loss(f), (1, 2)),
    "scan": lambda f: jax.grad(loss(scanned(f)), (0, 1)),
    "checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f)), (0, 1)),
    "transpose in a and addend": lambda f: (
        lambda a, b, s, c, t: jax.linear_transpose(lambda a, c: f(a, b, s, c, t), a, c)(f(a, b, s, c, t))
    ),
    "transpose in alpha and beta": lambda f: (
        lambda a, b, s, c, t: jax.linear_transpose(lambda s, t: f(a, b, s, c, t), s, t)(f(a, b, s, c, t))
    ),
}
EQUATION, SHAPES = "bji,jkb->kbi", [(2, 3, 4), (3, 5, 2), (), (2, 1), ()]
OURS, THEIRS = (functools.partial(f, EQUATION) for f in (scaled_by_jaxops, scaled_by_jnp))


@pytest.mark.sample(xla=5, triton=2, llvm=3)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_agree_with_jnp(backend, rng, name):
    args = [normal(rng, shape) for shape in SHAPES]
    assert_close(backend.run(TRANSFORMS[name](OURS), *args), jax.jit(TRANSFORMS[name](THEIRS))(*args))


@pytest.mark.sample(2)
@pytest.mark.parametrize("complex_at", [ALL, (0,), (1,), (2,), (3,)])
@pytest.mark.parametrize("conj", [False, True])
def test_complex_gradients(rng, complex_at, conj):
    args = [
        normal(rng, shape, "complex64" if i in complex_at else "float32") for i, shape in enumerate(SHAPES)
    ]

    def ours(a, b, alpha, addend, beta):
        extras = {"alpha": alpha, "addend": addend, "beta": beta}
        return jaxops.einsum(EQUATION, a, b, conj=[conj, False], precision="highest", **extras)

    def theirs(a, *rest):
        return THEIRS(a.conj() if conj else a, *rest)

    assert_close(*(jax.jit(jax.grad(loss(f), ALL))(*args) for f in (ours, theirs)))


@pytest.mark.sample(3, triton=2)
@pytest.mark.parametrize(
    "axes",
    [(0, None, None, None, None), (None, 3, None, None, None), (2, 1, None, 2, None),
     (None, None, None, 0, None), (1, None, 0, None, 0), (None, None, 0, None, None)],
)  # fmt: skip
def test_nested_vmap(backend, rng, axes):
    def mapped(shape, axis):
        return shape if axis is None else (*shape[:axis], 3, *shape[axis:])

    args = [normal(rng, mapped(shape, axis)) for shape, axis in zip(SHAPES, axes)]
    args[1] = normal(rng, (*args[1].shape, 2))
    ours, theirs = (jax.vmap(jax.vmap(f, axes, 1), (None, -1, None, None, None)) for f in (OURS, THEIRS))
    assert_close(backend.run(ours, *args), jax.jit(theirs)(*args))


@pytest.mark.sample(triton=2, llvm=2)
@pytest.mark.parametrize("equation", ["iij,jk->k", "ab,bc,ca->", "ij->ji", "ab,c->ca"])
def test_gradients_through_every_kind_of_step(backend, rng, equation):
    operands = operands_of(rng, equation, dict.fromkeys("abcijk", 3))
    ours, theirs = (
        jax.grad(loss(lambda xs, m=m: m.einsum(equation, *xs, precision="highest"))) for m in (jaxops, jnp)
    )
    reaches_kernel = len(operands) > 1 or backend.name == "llvm"
    assert_close(backend.run(ours, operands, reaches_kernel=reaches_kernel), theirs(operands))


def test_gradients_keep_their_operands_dtypes(backend, rng):
    a, b = normal(rng, (9, 10), "bfloat16"), normal(rng, (10, 11))
    gradients = backend.run(jax.grad(lambda a, b: jaxops.einsum("ij,jk", a, b).sum(), (0, 1)), a, b)
    assert [g.dtype for g in gradients] == [a.dtype, b.dtype]
    assert_close(gradients, jax.grad(lambda a, b: jnp.dot(a, b, precision="highest").sum(), (0, 1))(a, b))


def test_derivatives_and_batches_are_the_same_primitive(rng):
    square = loss(functools.partial(jaxops.einsum, "ij,jk"))
    text = str(jax.make_jaxpr(jax.vmap(jax.hessian(square)))(normal(rng, (2, 3, 4)), normal(rng, (2, 4, 5))))
    assert "jaxops_einsum" in text
    assert not any(other in text for other in ("dot_general", "while", "scan"))


@pytest.mark.parametrize(
    ("lhs", "rhs"), [("float16", "float16"), ("float16", "bfloat16"), ("bfloat16", "bfloat16")]
)
def test_a_wide_cotangent_is_not_rounded_to_the_operand(backend, lhs, rhs):
    a, b = jnp.ones((1, 1), lhs), jnp.ones((1, 2), rhs)
    product = functools.partial(jaxops.matmul, b=b, preferred_element_type="float32")

    def pullback(cotangent):
        return jax.vjp(product, a)[1](cotangent)

    assert_close(backend.run(pullback, jnp.array([[1e6 + 3, -1e6]])), [3 * a])


def test_a_gradient_keeps_a_weak_type():
    assert jax.typeof(jax.grad(lambda x: jaxops.einsum(",", x, 2.0))(1.0)).weak_type


def test_an_integer_product_has_an_empty_transpose():
    x = jnp.ones((2, 2), "int32")
    assert jax.linear_transpose(lambda a: jaxops.einsum("ij,jk", a, x), x)(x)[0].dtype == jax.dtypes.float0


def test_derivatives_at_python_numbers():
    x = np.float32([[1, 2], [3, 4]])

    def total(t):
        scaled = jaxops.einsum("ij,kj->ik", x, x, alpha=t, addend=t, beta=t)
        return scaled.sum() + jaxops.einsum(",->", t, t, combine=lambda a, b: a * jnp.sin(b))

    found = jax.jit(lambda: jax.jvp(total, [0.5], [1.0])[1])()
    assert_close(found, (x @ x.T).sum() + 4 + np.sin(0.5) + np.cos(0.5) / 2)
