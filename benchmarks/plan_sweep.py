"""Plan seeded random sparse equations at realistic sizes: check their memory, or time other plans."""

import argparse
import dataclasses
import functools
import math
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.cross_compile import cross_compile
from benchmarks.selection import positive_count
from jaxops._plan.limits import DEFAULT_BYTES, Limit, best_plan
from jaxops._plan.loops import Hot, Network
from jaxops._tools.measure import time_in_turn

LARGEST_ARRAY = 1 << 24
# In the planner's unit, about a second on a CPU. Longer equations are compiled, but not timed.
LONGEST_TIMED = 2e9
DRAWN_PATHS, TIMED_PATHS = 200, 5


@dataclasses.dataclass(frozen=True)
class SparseEquation:
    hots: list[str]
    dense: list[str]
    output: str
    sizes: dict[str, int]

    def __str__(self) -> str:
        return f"{self.text} " + " ".join(f"{x}={size}" for x, size in self.sizes.items() if x in self.text)

    @property
    def text(self) -> str:
        return f"{','.join([*self.hots, *self.dense])}->{self.output}"

    def shape(self, term: str) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in term)

    def value(self, indices: Sequence[Any], data: Sequence[Any], **keywords: Any) -> Any:
        hots = (jaxops.one_hot(array, self.sizes[term[-1]]) for array, term in zip(indices, self.hots))
        return jaxops.einsum(self.text, *hots, *data, **keywords)

    def with_gradients(self, indices: Sequence[Any], data: Sequence[Any]) -> Any:
        value, pull_back = jax.vjp(functools.partial(self.value, indices), data)
        return value, pull_back(value)

    @property
    def types(self) -> tuple[list[Any], list[Any]]:
        indices = [jax.ShapeDtypeStruct(self.shape(term[:-1]), "int32") for term in self.hots]
        return indices, [jax.ShapeDtypeStruct(self.shape(term), "float32") for term in self.dense]

    def modelled_time(self, optimize: Any) -> float:
        terms = [tuple(term) for term in (*self.hots, *self.dense)]
        hots = {at: Hot(x[:-1], x[-1], self.sizes[x[-1]]) for at, x in enumerate(terms[: len(self.hots)])}
        plan = best_plan(
            Network(terms, hots, tuple(self.output), self.sizes), optimize, Limit(DEFAULT_BYTES, 4)
        )
        return plan.time if plan.fits(Limit(DEFAULT_BYTES, 4)) else math.inf


def _drawn(random: np.random.Generator) -> SparseEquation:
    """One to three lists of entries, over classes that are few or many, and features."""

    def size(low: float, high: float) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    def some(labels: Sequence[str], least: int, most: int) -> list[str]:
        return list(random.permutation(list(labels))[: random.integers(least, most + 1)])

    sizes = {x: size(4, 64) if random.random() < 0.4 else size(1e3, 1e6) for x in "ijkl"}
    sizes |= {x: size(50, 500) if random.random() < 0.2 else size(1e4, 1e6) for x in "efg"}
    sizes |= {x: size(4, 128) for x in "uvw"}
    lists = "efg"[: random.choice([1, 2, 3], p=[0.45, 0.4, 0.15])]
    hots = [entries + label for entries in lists for label in some("ijkl", 1, 3)]
    classes = sorted({term[1] for term in hots})
    dense = [entries + "".join(some("uvw", 0, 1)) for entries in lists if random.random() < 0.7]
    dense += [label + "".join(sorted(some("uvw", 0, 2))) for label in some(classes, 1, 3)]
    dense += ["".join(some("uvw", 2, 2))] * (random.random() < 0.3)
    features = sorted(set("".join(dense)) & set("uvw"))
    return SparseEquation(
        hots, dense, "".join(some([*lists, *classes], 0, 2) + sorted(some(features, 0, 2))), sizes
    )


def random_equation(seed: int) -> SparseEquation:
    """No operand or result has more than 64 MiB, and every label of an array is used by another."""
    random = np.random.default_rng(seed)
    while True:
        equation = _drawn(random)
        arrays = (*equation.dense, equation.output)
        is_modest = all(math.prod(equation.shape(term)) <= LARGEST_ARRAY for term in arrays)
        if is_modest and all(equation.text.count(label) > 1 for label in "".join(arrays)):
            return equation


def largest_array(hlo: str) -> int:
    """The bytes of the largest array that a compiled program makes, outside its fusions."""
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo))
    bodies = (
        body for body in hlo.split("\n}\n") if not fused & set(re.findall(r"^(%[\w.-]+) \(", body, re.M))
    )
    shapes = (shape for body in bodies for shape in re.findall(r"[ (][fsu](\d+)\[([\d,]+)\]", body))
    return max(int(bits) // 8 * math.prod(map(int, sizes.split(","))) for bits, sizes in shapes)


def _check_memory(equations: Sequence[SparseEquation]) -> int:
    largest: dict[str, list[int]] = {"cpu": [], "H100": []}
    for equation in equations:
        function, types = equation.with_gradients, equation.types
        largest["cpu"].append(largest_array(jax.jit(function).lower(*types).compile().as_text()))
        largest["H100"].append(largest_array(cross_compile(function, *types).hlo))
        print(
            equation, *(f"{name} {found[-1] / 2**20:.0f} MiB" for name, found in largest.items()), flush=True
        )
        jax.clear_caches()
    over = sum(nbytes > DEFAULT_BYTES for found in largest.values() for nbytes in found)
    print(f"{over} of {2 * len(equations)} programs, with gradients, hold an array over the limit.")
    return int(over > 0)


def _random_paths(count: int, random: np.random.Generator) -> Iterator[tuple[tuple[int, ...], ...]]:
    yield (tuple(range(count)),)
    for _ in range(DRAWN_PATHS):
        path, left = [], count
        while left > 1:
            taken = 2 if random.random() < 0.5 else random.integers(2, left + 1)
            path.append(tuple(sorted(random.permutation(left)[:taken].tolist())))
            left -= taken - 1
        yield tuple(path)


def _time_others(equations: Sequence[SparseEquation]) -> int:
    ratios, random = [], np.random.default_rng(0)
    for equation in (x for x in equations if x.modelled_time("auto") <= LONGEST_TIMED):
        count = len(equation.hots) + len(equation.dense)
        by_time = {equation.modelled_time(path): path for path in _random_paths(count, random)}
        others = [by_time[time] for time in sorted(by_time)[:TIMED_PATHS] if time <= 4 * LONGEST_TIMED]
        indices = [
            jnp.asarray(random.integers(equation.sizes[x[-1]], size=equation.shape(x[:-1])))
            for x in equation.hots
        ]
        data = [jnp.asarray(random.random(equation.shape(term), "float32")) for term in equation.dense]
        calls = {
            path: functools.partial(jax.jit(functools.partial(equation.value, optimize=path)), indices, data)
            for path in ("auto", *others)
        }
        times = time_in_turn(calls, 2, 0.01)
        best = min(times, key=lambda path: times[path].least_ms)
        ratios.append(times["auto"].least_ms / times[best].least_ms)
        print(
            f"{equation}: {times['auto'].least_ms:.3g} ms, {ratios[-1]:.2f} times that of {best}", flush=True
        )
    mean = statistics.geometric_mean(ratios)
    print(f"Of {len(ratios)}, the default takes {mean:.2f} times the best time, at worst {max(ratios):.2f}.")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan_sweep", description=__doc__)
    parser.add_argument("--count", type=positive_count, default=300)
    parser.add_argument("--seed", type=int, default=0, help="that of the first equation")
    parser.add_argument("--time", action="store_true", help="time the default beside other plans")
    given = parser.parse_args(arguments)
    equations = [random_equation(given.seed + number) for number in range(given.count)]
    return (_time_others if given.time else _check_memory)(equations)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
