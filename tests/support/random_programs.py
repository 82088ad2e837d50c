"""Seeded programs in plain JAX, made of the parts that `accelerate` recognises."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np

NODES, EDGES, WIDTH = 5, 24, 12
MODES = ("clip", "fill", "promise_in_bounds")
# Before 0.12, JAX's own derivative of a minimum ignores the mode, and is NaN for a clipped index.
EXTREME_MODE = "clip" if jax.__version_info__ >= (0, 12) else None
UNARY = (
    jnp.tanh,
    jnp.square,
    jax.nn.relu,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jax.nn.leaky_relu,
    lambda x: x * jax.lax.stop_gradient(x),
    lambda x: jnp.where(x > 0.3, 2 * x, -x) / 3,
    lambda x: jnp.clip(x, -1, 1) ** 3,
    lambda x: x[:, ::-1],
    lambda x: x.reshape(-1, 3, 4).transpose(0, 2, 1).reshape(x.shape),
    lambda x: jnp.concatenate([x[:, 8:], 2 * x[:, :8]], 1),
    lambda x: jnp.stack(jnp.split(x, 2, 1), -1).reshape(x.shape),
    lambda x: jnp.repeat((x.reshape(-1, 4, 3) ** 2).sum(-1), 3, 1),
)
BINARY = (jnp.add, jnp.subtract, jnp.multiply, jnp.multiply, lambda a, b: a / (2 + b * b))


@dataclasses.dataclass
class Program:
    """Each part takes the floats and the indices, and draws its choices while it is built."""

    seed: int
    # XLA may compute a score twice with different rounding, and JAX's gradient then finds no best term.
    stores_scores: bool = False

    def __post_init__(self):
        self.draw, rng = random.Random(self.seed), np.random.default_rng(self.seed)
        shapes = {"x": (NODES, WIDTH), "y": (NODES, WIDTH), "e": (EDGES, WIDTH), "w": (2 * WIDTH, WIDTH)}
        shapes |= {"gate": (EDGES,), "scale": (), "experts": (2, WIDTH, WIDTH)}
        self.floats = {name: np.asarray(rng.normal(size=shape) / 2) for name, shape in shapes.items()}
        stray = 3 * (self.draw.random() < 0.7)
        self.indices = [
            rng.integers(-NODES * bool(stray) - stray, NODES + stray, EDGES, "int32") for _ in range(2)
        ]
        self.has_nan = self.draw.random() < 0.3
        if self.has_nan:
            self.floats[self.draw.choice("xye")][self.draw.randrange(NODES), 0] = np.nan
        self.function = self._controlled(self._sink(self._rows(self.draw.randint(1, 3))))

    def _gathered(self):
        table, which, mode = self.draw.choice("xy"), self.draw.randrange(2), self.draw.choice((*MODES, None))
        settings = {"mode": mode, "wrap_negative_indices": self.draw.random() < 0.7}
        if mode == "fill" and self.draw.random() < 0.8:
            settings["fill_value"] = 0.5
        return lambda f, i: f[table].at[i[which]].get(**settings)

    def _rows(self, depth):
        """An array with a row for each edge."""
        if not depth:
            return self._gathered()
        first, second = self._rows(depth - 1), self._rows(self.draw.randrange(depth))
        unary, binary = self.draw.choice(UNARY), self.draw.choice(BINARY)
        sparse = np.eye(WIDTH, k=self.draw.randrange(3))
        return self.draw.choice(
            [
                *[lambda f, i: unary(first(f, i))] * 4,
                *[lambda f, i: unary(binary(first(f, i), second(f, i)))] * 4,
                lambda f, i: binary(first(f, i), f["e"]),
                lambda f, i: binary(f["gate"][:, None], first(f, i)),
                lambda f, i: binary(first(f, i), f["scale"]),
                lambda f, i: (lambda v: v * jnp.tanh(v))(first(f, i)),
                lambda f, i: first(f, i) @ f["w"][:WIDTH],
                lambda f, i: first(f, i) @ sparse,
                lambda f, i: jnp.concatenate([first(f, i), second(f, i)], 1) @ f["w"],
                lambda f, i: jnp.einsum("ei,eio->eo", first(f, i), f["experts"][i[0]]),
                lambda f, i: binary(first(f, i), jax.nn.one_hot(i[1], NODES) @ f["y"]),
                lambda f, i: _softmax(f["gate"], i[1])[:, None] * first(f, i),
            ]
        )

    def _sink(self, rows):
        mode, which = self.draw.choice(MODES), self.draw.randrange(2)

        def scores(f, i):
            return jax.lax.optimization_barrier(rows(f, i)) if self.stores_scores else rows(f, i)

        extreme = [
            lambda f, i: jnp.maximum(jax.ops.segment_max(scores(f, i), i[which], NODES), -9),
            lambda f, i: jnp.minimum(
                jax.ops.segment_min(scores(f, i), i[which], NODES, mode=EXTREME_MODE), 9
            ),
            lambda f, i: scores(f, i).reshape(4, -1, WIDTH).max(1),
        ]
        sums = [
            lambda f, i: jax.ops.segment_sum(rows(f, i), i[which], NODES),
            lambda f, i: f["y"].at[i[which]].add(rows(f, i), mode=mode),
            lambda f, i: f["x"].T.at[:, i[which]].add(rows(f, i).T, mode=mode),
            lambda f, i: jax.vmap(lambda r: jax.ops.segment_sum(r, i[which], NODES), 1)(rows(f, i)),
            lambda f, i: rows(f, i).reshape(4, -1, WIDTH).sum(1),
            lambda f, i: rows(f, i).sum(),
            lambda f, i: rows(f, i) @ f["x"][0],
            lambda f, i: jnp.einsum("ef,eg->gf", rows(f, i), f["e"]),
            lambda f, i: jnp.tanh(rows(f, i)[:, :1] - f["gate"]).sum(1),
        ]
        return self.draw.choice([*extreme, *sums])

    def _controlled(self, inner):
        def scanned(f, i):
            return jax.lax.scan(
                lambda scale, _: (scale / 2, inner(f | {"scale": scale}, i)), f["scale"], length=2
            )[1]

        return self.draw.choice(
            [
                *[inner] * 4,
                jax.jit(inner),
                jax.checkpoint(inner),
                scanned,
                lambda f, i: jax.lax.cond(i[0][0] > 0, inner, lambda f, i: 2 * inner(f, i), f, i),
                lambda f, i: jax.vmap(lambda x: inner(f | {"x": x}, i))(jnp.stack([f["x"], f["y"]])),
            ]
        )


def _softmax(scores, ids):
    # Every segment gets an entry, so that one out of range reads finite numbers.
    ids = ids.at[:NODES].set(np.arange(NODES, dtype="int32"))
    weights = jnp.exp(scores - jax.ops.segment_max(scores, ids, NODES)[ids])
    return weights / jax.ops.segment_sum(weights, ids, NODES)[ids]
