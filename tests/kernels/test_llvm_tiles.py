"""The CPU's kernels for dense steps that compare their terms, between guard pages at each vector width."""

import functools
import operator
import types

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._backends.llvm.rows import backend, describe, tiling
from jaxops._core.operation import Problem
from jaxops._ir.body import Body
from jaxops._ir.nest import Nest
from jaxops._ir.reductions import ADD, EXP, MAX, MIN, MUL
from jaxops._ir.types import types_of
from jaxops._ops.scores import exponentials, score, ties
from jaxops._ops.tracing import composed
from tests.support.backends import Backend, assert_close, normal, widened
from tests.support.cpu_kernels import each_width, guarded_launcher

pytestmark = pytest.mark.values
EQUATIONS = [
    "bik,bkj->bij",
    "ik,jk->ji",
    "ij,j->i",
    "ij,i->j",
    "ikb,bkj,ij->jb",
    "ijk,k->",
    "i,j->ij",
    "kib,jk->ibj",
]


@each_width
@pytest.mark.sample(9)
@pytest.mark.parametrize("seed", range(48))
def test_random_steps(monkeypatch, vectors, seed):
    Backend.or_skip("llvm")
    monkeypatch.setattr(
        describe, "processor", lambda: types.SimpleNamespace(vectors=vectors, converts_float16=False)
    )
    monkeypatch.setattr(tiling, "FEWEST_FLAGGED", 0)
    monkeypatch.setattr(describe, "LONGEST_FLOAT32_SUM", 30)
    random = np.random.default_rng(seed)
    inputs, output = EQUATIONS[seed % len(EQUATIONS)].split("->")
    terms, sizes = inputs.split(","), dict(zip("bijk", (2, *random.choice([1, 3, 7, 19, 37], 3).tolist())))
    labels = sorted(set(inputs) - {","})

    def spread(array, term):
        own = np.einsum(f"{term}->{''.join(sorted(term))}", widened(array))
        return own.reshape([sizes[label] if label in term else 1 for label in labels])

    def reduced(values, reduce, term):
        kept = reduce(values, tuple(axis for axis, label in enumerate(labels) if label not in term))
        return np.einsum(f"{''.join(sorted(term))}->{term}", kept)

    def run(spec, *operands):
        problem = Problem(spec, types_of(operands), platform="cpu")
        work = backend.tilings(problem)[0]
        return backend.run(problem, work, guarded_launcher(vectors, random), *map(jnp.asarray, operands))

    # Whole numbers, so that scores tie and do not round. Some lie so far apart that they have no weight.
    dtype, scale = ["float32", "bfloat16"][seed % 5 == 0], random.choice([1, 32])
    arrays = [(normal(random, [sizes[x] for x in term]).round() * scale).astype(dtype) for term in terms]
    arrays[0].flat[0] = [0, -np.inf, np.nan][seed % 3]
    combine, judge = [ADD, ADD, MUL][random.integers(3)], [MAX, MIN, EXP][random.integers(3)]
    with np.errstate(invalid="ignore"):
        scores = functools.reduce(np.add if combine is ADD else np.multiply, map(spread, arrays, terms))
    count, extreme, single = len(terms), judge.leader or judge, np.dtype("float32")
    spec = Nest(
        tuple(map(tuple, terms)),
        (),
        tuple(output),
        single,
        score(combine, extreme, count, single),
        extreme,
    )
    assert_close(best := run(spec, *arrays), reduced(scores, np.min if judge is MIN else np.max, output))

    cotangent, own = normal(random, best.shape), terms[random.integers(len(terms))]
    with np.errstate(invalid="ignore"):
        gaps = np.where(scores == spread(best, output), 0, scores - spread(best, output))
    weights = np.exp(gaps) if judge is EXP else (gaps == 0) | np.isnan(scores)
    if judge is EXP:
        weight = exponentials(spec.body, count)
    else:
        weight = Body.product(0, single).where(ties(spec.body, count))
    condition, value = weight.guarded()
    body = composed(operator.mul, count + 2, value, Body.product((count + 1,), single)).where(condition)
    back = Nest((*spec.factors, spec.output, spec.output), (), tuple(own), single, body)
    assert_close(
        run(back, *arrays, best, cotangent), reduced(weights * spread(cotangent, output), np.sum, own)
    )
