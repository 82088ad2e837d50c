"""An equivariant convolution as in interatomic potentials: energy, forces, and a force loss's gradient."""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting
from benchmarks.index_patterns import pattern_ids, scaled

DEGREES, CHANNELS, RADIAL = range(4), 64, 8
ATOMS, EDGES = 1_000, 30_000
PATHS = [x for x in itertools.product(DEGREES, repeat=3) if sum(x) % 2 == 0 and 2 * max(x) <= sum(x)]


def _part(degree: int) -> slice:
    return slice(degree**2, (degree + 1) ** 2)


def _unscaled_harmonics(x: Any, y: Any, z: Any) -> list[Any]:
    waves = [(x**0, 0 * x)]
    for _ in DEGREES[1:]:
        cosine, sine = waves[-1]
        waves.append((x * cosine - y * sine, x * sine + y * cosine))

    def height(degree: int, order: int) -> Any:
        coefficients = legendre.leg2poly(legendre.legder([0] * degree + [1], order))
        return sum(float(c) * z**power for power, c in enumerate(coefficients) if c)

    return [height(n, abs(m)) * waves[abs(m)][m < 0] for n in DEGREES for m in range(-n, n + 1)]


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """The harmonics' norms and the means of their triple products, by an exact rule on the sphere."""
    (z, weights), angle = legendre.leggauss(8), np.linspace(0, 2 * np.pi, 16, endpoint=False)[:, None]
    ring = np.sqrt(1 - z**2)
    values = np.array(_unscaled_harmonics(ring * np.cos(angle), ring * np.sin(angle), z + 0 * angle))
    norms = np.einsum("iaz,z->i", values**2, weights / 32) ** 0.5
    values /= norms[:, None, None]
    return norms, np.einsum("iaz,jaz,kaz,z->ijk", values, values, values, weights / 32).round(12)


def _block(path: tuple[int, ...]) -> np.ndarray:
    return _tables()[1][tuple(map(_part, path))].astype("float32")


def _ours(x: Any, harmonics: Any, radial: Any, w: Any, src: Any, dst: Any) -> Any:
    i, j, k = coordinates = np.nonzero(products := _tables()[1])
    paths = [PATHS.index(degrees) for degrees in map(tuple, np.sqrt(coordinates).astype(int).T.tolist())]
    hots = [jaxops.one_hot(at, size) for at, size in zip((i, j, k, paths), (*products.shape, len(PATHS)))]
    ends = jaxops.one_hot(src, len(x)), jaxops.one_hot(dst, len(x), indices_are_sorted=True)
    values, weights = products[coordinates].astype("float32"), jaxops.einsum("eb,bpu->epu", radial, w)
    return jaxops.einsum("z,zi,zj,zk,zp,es,ed,siu,ej,epu->dku", values, *hots, *ends, x, harmonics, weights)


def _by_paths(product: Any, x: Any, harmonics: Any, radial: Any, w: Any, src: Any, dst: Any) -> Any:
    sent, messages = [x[:, _part(degree)][src] for degree in DEGREES], [0.0] * len(DEGREES)
    for number, path in enumerate(PATHS):
        weights = (radial @ w[:, number])[:, None]
        messages[path[2]] += weights * product(path, sent[path[0]], harmonics[:, _part(path[1])])
    return jnp.concatenate(
        [jax.ops.segment_sum(m, dst, len(x), indices_are_sorted=True) for m in messages], 1
    )


def _plain_product(path: tuple[int, ...], sent: Any, harmonics: Any) -> Any:
    return jnp.einsum("ej,ijk->eki", harmonics, _block(path)) @ sent


def _e3nn_product(path: tuple[int, ...], sent: Any, harmonics: Any) -> Any:
    """Its coefficients are ours, but for a factor on each path."""
    import e3nn_jax as e3nn

    first, second, third = (e3nn.Irrep(degree, (-1) ** degree) for degree in path)
    operands = e3nn.IrrepsArray(first, sent.mT), e3nn.IrrepsArray(second, harmonics[:, None])
    factor = float((_block(path) * e3nn.clebsch_gordan(*path)).sum() / third.dim**0.5)
    return factor * e3nn.tensor_product(*operands, filter_ir_out=[third]).array.mT


def _energy(convolve: Callable[..., Any], positions: Any, x: Any, w: Any, src: Any, dst: Any) -> Any:
    vectors = positions[dst] - positions[src] + 1e-2  # a random edge may be a loop
    length = jnp.linalg.norm(vectors, axis=1, keepdims=True)
    harmonics = jnp.stack(_unscaled_harmonics(*(vectors / length).T), 1) / _tables()[0].astype("float32")
    radial = jnp.sin(length * np.arange(1, RADIAL + 1, dtype="float32")) * length / (1 + length**2)
    return (convolve(x, harmonics, radial, w, src, dst) ** 2).mean()


def _forces(*arguments: Any) -> Any:
    return -jax.grad(_energy, 1)(*arguments)


def _force_loss_gradient(*arguments: Any) -> Any:
    return jax.grad(lambda *arguments: (_forces(*arguments) ** 2).sum(), (2, 3))(*arguments)


def cases(setting: Setting) -> Iterator[Case]:
    atoms, edges, dimension = scaled(ATOMS, setting.scale), scaled(EDGES, setting.scale), len(DEGREES) ** 2
    shapes = (atoms, 3), (atoms, dimension, CHANNELS), (RADIAL, len(PATHS), CHANNELS)
    ends = pattern_ids("uniform", (edges,), atoms, 1).input, pattern_ids("sorted", (edges,), atoms).input
    products = {"by_paths": _plain_product} | (
        {"e3nn": _e3nn_product} if importlib.util.find_spec("e3nn_jax") else {}
    )
    for function in (_energy, _forces, _force_loss_gradient):
        yield Case(
            "equivariant",
            function.__name__.lstrip("_"),
            (*map(Input, shapes), *ends),
            Implementation(functools.partial(function, _ours)),
            {
                name: Implementation(functools.partial(function, functools.partial(_by_paths, product)))
                for name, product in products.items()
            },
            description=f"{edges:,} edges among {atoms:,} atoms, {len(PATHS)} paths, {CHANNELS} channels",
        )
