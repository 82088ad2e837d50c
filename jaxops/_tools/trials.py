"""A small case of each family of GPU kernels, which must agree with XLA before "auto" takes that family.

Users have GPUs and versions of Triton that were never tested together.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._api.einsum.api import einsum
from jaxops._api.indexing.api import gather, scatter
from jaxops._api.operands.one_hot import one_hot
from jaxops._api.segments.api import segment_logsumexp, segment_sum
from jaxops._core import dispatch
from jaxops._core.backend import FALLBACK, Family
from jaxops._core.options import options

ENTRIES, PLACES, WIDTH = 300, 7, 64


class Trial(NamedTuple):
    """`run` takes indices among `PLACES`, and then an array of each of `shapes`."""

    run: Callable[..., jax.Array]
    shapes: tuple[tuple[int, ...], ...]
    deterministic: bool = False


def _one_step(equation: str, ids: Any, *arrays: Any) -> jax.Array:
    return einsum(equation, one_hot(ids, PLACES), *arrays, optimize=[tuple(range(1 + len(arrays)))])


def _step(equation: str, *shapes: tuple[int, ...], deterministic: bool = False) -> Trial:
    return Trial(functools.partial(_one_step, equation), shapes, deterministic)


def _with_table(equation: str, ids: Any, *arrays: Any) -> jax.Array:
    """After the one-hot of `ids` come two whose indices are constants."""
    hots = one_hot(ids, PLACES), one_hot(np.array([0, 1, 1]), 2), one_hot(np.array([1, 0, 1]), 2)
    return einsum(equation, *hots, *arrays, optimize=[tuple(range(len(hots) + len(arrays)))])


def _straight(equation: str, *shapes: tuple[int, ...], deterministic: bool = False) -> Trial:
    return Trial(functools.partial(_with_table, equation), ((3,), (ENTRIES, 2, 16), *shapes), deterministic)


_ROWS, _TABLE, _MATRICES = (ENTRIES, WIDTH), (PLACES, WIDTH), (PLACES, WIDTH, 16)
TRIALS = {
    Family.CONTRACTION: Trial(lambda _, x, y: einsum("abc,bd->adc", x, y), ((3, 40, 72), (40, 24))),
    Family.GATHER: Trial(lambda ids, x: gather(x, ids), (_TABLE,)),
    Family.STORES: Trial(lambda ids, x, rows: scatter(x, ids, rows), (_TABLE, _ROWS)),
    Family.ATOMICS: Trial(lambda ids, rows: segment_sum(rows, ids, PLACES), (_ROWS,)),
    Family.RUNS: Trial(lambda ids, rows: segment_sum(rows, ids, PLACES), (_ROWS,), deterministic=True),
    Family.RUNS_OF_PAIRS: Trial(lambda ids, rows: segment_logsumexp(rows, ids, PLACES), (_ROWS,)),
    Family.TERMS_STORED: _step("es,sf,ef->e", _TABLE, _ROWS),
    Family.TERMS_BY_ATOMICS: _step("ed,e,ef->df", (ENTRIES,), _ROWS),
    Family.TERMS_IN_RUNS: _step("ed,e,ef->df", (ENTRIES,), _ROWS, deterministic=True),
    Family.STRAIGHT_STORED: _straight("es,zi,zj,z,eif,sf->ej", (PLACES, 16)),
    Family.STRAIGHT_BY_ATOMICS: _straight("ed,zi,zj,z,eif->djf"),
    Family.STRAIGHT_IN_RUNS: _straight("ed,zi,zj,z,eif->djf", deterministic=True),
    Family.GROUPED_ROWS: _step("er,ei,rio->eo", _ROWS, _MATRICES),
    Family.GROUPED_MATRICES: _step("er,ei,eo->rio", _ROWS, (ENTRIES, 16)),
}


def arguments_of(trial: Trial) -> list[np.ndarray]:
    """Small integers, which add up exactly in any order and at any precision."""
    random = np.random.default_rng(0)
    arrays = (random.integers(-3, 4, shape).astype(np.float32) for shape in trial.shapes)
    return [random.integers(PLACES, size=ENTRIES, dtype=np.int32), *arrays]


def _compare(backend: str, trial: Trial, device: Any, interpret: bool) -> None:
    def result(backend: str, interpret: bool = False) -> np.ndarray:
        with options(backend, interpret, trial.deterministic), jax.default_matmul_precision("default"):
            return np.asarray(jax.jit(trial.run)(*jax.device_put(arguments_of(trial), device)))

    with jax.default_device(device):
        found, expected = result(backend, interpret), result(FALLBACK)
    if wrong := np.sum(~np.isclose(found, expected, rtol=1e-4, atol=1e-4)):
        raise ValueError(f"{wrong:,} of {expected.size:,} values disagree with XLA's")


@functools.cache
def trial_fault(backend: str, family: Family, device: Any, interpret: bool) -> str | None:
    try:
        # A new thread has none of the caller's meshes, options and traces in force.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(_compare, backend, TRIALS[family], device, interpret).result()
    except Exception as error:  # compilers and drivers fail in every way
        cause = dispatch.first_line(error)
        return f"a small case of the {backend} kernels for {family} failed on {device.device_kind} ({cause})"
    return None


dispatch.trials.append(trial_fault)
