"""An application as one equation: from its labels' sizes come its inputs, and a case for each size."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, with_gradient
from benchmarks.index_patterns import scaled

# The kinds of operand. The others are one-hots, by the pattern of their indices.
DENSE, MAPPED = "-", "v"  # `vmap` runs over the first axis of one that is mapped
UNIFORM, SORTED = "u", "s"
WINDOW = "w"  # neighbouring classes along the last label of the entries, as around a particle
MESH = "m"  # classes near a point that moves on with the first label, as in a well numbered mesh


def summed(values: Any, ids: Any, count: int, is_sorted: bool = False) -> Any:
    rows = values.reshape(ids.size, *values.shape[ids.ndim :])
    return jax.ops.segment_sum(rows, ids.ravel(), count, indices_are_sorted=is_sorted)


def _written_out(values: Any, axis: int) -> Any:
    return functools.reduce(operator.add, jnp.unstack(values, axis=axis))


def with_either_sum(spelling: Callable[..., Any]) -> list[Callable[..., Any]]:
    """XLA may be far quicker on a short sum that is written out. `spelling` takes the sum first."""
    return [functools.partial(spelling, add_up) for add_up in (jnp.sum, _written_out)]


def _indices(kind: str, shape: Sequence[int], classes: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if kind == WINDOW:
        return rng.integers(classes - shape[-1] + 1, size=(*shape[:-1], 1)) + np.arange(shape[-1])
    if kind == MESH:
        centres = np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1)) * classes // shape[0]
        return (
            centres + np.random.default_rng(0).integers(2 * int(classes ** (2 / 3)), size=shape)
        ) % classes
    ids = rng.integers(classes, size=shape)
    return np.sort(ids, axis=None).reshape(shape) if kind == SORTED else ids


class Application(NamedTuple):
    """`sizes` takes a number of the `sweep`, and gives the size of each group of labels.

    A plain spelling takes the labels' sizes and then the operands, with indices for the one-hots.
    `jnp.einsum` is one more for a dense equation.
    """

    name: str
    equation: str
    kinds: str
    sizes: Callable[[int], Mapping[str, int]]
    sweep: Sequence[int]
    plain: Sequence[Callable[..., Any]] = ()

    @property
    def terms(self) -> list[str]:
        return self.equation.partition("->")[0].split(",")

    def ours(self, sizes: Mapping[str, int], *arrays: Any, **settings: Any) -> Any:
        if MAPPED in self.kinds:
            equation = self.equation.replace(self.terms[self.kinds.index(MAPPED)][0], "")
            axes = tuple(0 if kind == MAPPED else None for kind in self.kinds)
            return jax.vmap(functools.partial(jaxops.einsum, equation, **settings), axes)(*arrays)
        operands = (
            x if kind == DENSE else jaxops.one_hot(x, sizes[term[-1]], indices_are_sorted=kind == SORTED)
            for x, kind, term in zip(arrays, self.kinds, self.terms)
        )
        return jaxops.einsum(self.equation, *operands, **settings)

    def _input(self, at: int, sizes: Mapping[str, int]) -> Input:
        kind, shape = self.kinds[at], tuple(sizes[label] for label in self.terms[at])
        if kind in (DENSE, MAPPED):
            return Input(shape)
        return Input(shape[:-1], "int32", functools.partial(_indices, kind, shape[:-1], shape[-1], at))

    def case(self, suite: str, number: int, scale: float) -> Case:
        sizes = {x: size for labels, size in self.sizes(scaled(number, scale)).items() for x in labels}
        plain = [functools.partial(spelling, sizes) for spelling in self.plain]
        if set(self.kinds) <= {DENSE, MAPPED}:
            plain.append(functools.partial(jnp.einsum, self.equation))
        return Case(
            suite,
            f"{self.name}_{number}",
            tuple(self._input(at, sizes) for at in range(len(self.kinds))),
            Implementation(functools.partial(self.ours, sizes)),
            {
                f"spelling_{at}" if plain[1:] else "jax": Implementation(run)
                for at, run in enumerate(plain, 1)
            },
            description=f"{self.equation} with {', '.join(f'{x}={size}' for x, size in sizes.items())}",
        )


def swept(suite: str, applications: Sequence[Application], setting: Setting) -> Iterator[Case]:
    for application in applications:
        floats = [at for at, kind in enumerate(application.kinds) if kind in (DENSE, MAPPED)]
        for number in application.sweep:
            case = application.case(suite, number, setting.scale)
            yield from (case, with_gradient(case, floats))
