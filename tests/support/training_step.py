"""A small model that uses every primitive, in jaxops and in plain JAX, and two ways to shard it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxops

TOKENS, WORDS, WIDTH, HIDDEN, EXPERTS, SEGMENTS = 32, 10, 8, 16, 3, 5
AXIS = "devices"


def arguments():
    rng = np.random.default_rng(0)
    shapes = {"table": (WORDS, WIDTH), "up": (WIDTH, HIDDEN), "experts": (EXPERTS, HIDDEN, WIDTH)}
    counts = {"word": WORDS, "expert": EXPERTS, "segment": SEGMENTS}
    return (
        {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()},
        {name: rng.integers(0, count, TOKENS, np.int32) for name, count in counts.items()},
    )


def pooled(weights, batch):
    hidden = jnp.tanh(
        jaxops.einsum("tw,wh->th", jaxops.gather(weights["table"], batch["word"]), weights["up"])
    )
    mixed = jaxops.einsum(
        "te,th,ehw->tw", jaxops.one_hot(batch["expert"], EXPERTS), hidden, weights["experts"]
    )
    return jaxops.segment_sum(mixed, batch["segment"], SEGMENTS)


def loss(weights, batch):
    return (pooled(weights, batch) ** 2).sum()


def plain_loss(weights, batch):
    hidden = jnp.tanh(weights["table"][batch["word"]] @ weights["up"])
    mixed = jnp.einsum("te,th,ehw->tw", jax.nn.one_hot(batch["expert"], EXPERTS), hidden, weights["experts"])
    return (jax.ops.segment_sum(mixed, batch["segment"], SEGMENTS) ** 2).sum()


def manual_loss(mesh, specs):
    """Under either plan each device pools a part of the sum."""
    total = jax.shard_map(lambda *x: jax.lax.psum(pooled(*x), AXIS), mesh=mesh, in_specs=specs, out_specs=P())
    return lambda *x: (total(*x) ** 2).sum()


PLANS = {
    "data": (
        dict.fromkeys(("table", "up", "experts"), P()),
        dict.fromkeys(("word", "expert", "segment"), P(AXIS)),
    ),
    "tensor": (
        {"table": P(), "up": P(None, AXIS), "experts": P(None, AXIS)},
        dict.fromkeys(("word", "expert", "segment"), P()),
    ),
}


def sharded_gradient(plan, mode, devices):
    """The jitted gradient, its arguments and their mesh. Every process holds the same whole arrays."""
    kind = jax.sharding.AxisType.Auto if mode == "automatic" else jax.sharding.AxisType.Explicit
    mesh = jax.sharding.Mesh(np.array(devices), (AXIS,), axis_types=(kind,))

    def place(array, spec):
        return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, spec), array.__getitem__)

    gradient = jax.grad(manual_loss(mesh, PLANS[plan]) if mode == "manual" else loss)
    return jax.jit(gradient), jax.tree.map(place, arguments(), PLANS[plan]), mesh
