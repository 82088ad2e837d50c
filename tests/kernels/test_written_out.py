"""Kernels that are written out for constant indices and shared cotangents, and those for narrow rows."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._backends.common.unrolling import unrolled
from jaxops._backends.llvm.rows import backend as row_backend
from jaxops._backends.llvm.rows import describe
from jaxops._ir import patterns
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import Backend, assert_close
from tests.support.cpu_kernels import each_width, guarded_launcher, hostile
from tests.support.function_oracle import Layer, in_float64, padded_ids, with_gradients

pytestmark = pytest.mark.values
_rng = np.random.default_rng(0)
# The last two entries are padding, two others repeat, and nothing reads i = 1 or writes k = 2.
TABLE = tuple(
    np.array(x, np.int32) for x in ([0, 2, 2, 0, 2, -1, 0], [1, 0, 0, 0, 1, 1, 1], [0, 1, 1, 3, 0, 0, 4])
)
ENDS = padded_ids(_rng, 19, 5), padded_ids(_rng, 19, 5)
SIZES = {"p": 7, "i": 3, "j": 2, "k": 4, "n": 11, "e": 19, "s": 5, "d": 5, "c": 9}
TABLES = {
    "narrow": Layer("pi,pj,pk,p,ni,nj->nk", SIZES, None, TABLE),
    "with channels": Layer("pi,pj,pk,p,nic,nj->nkc", SIZES, None, TABLE),
    "channels first": Layer("pi,pj,pk,p,nci,ncj->nck", SIZES, None, TABLE),
    "summed": Layer("pi,pj,pk,p,nic,njk->c", SIZES, None, TABLE),
    "a result for each entry": Layer("pi,pj,pk,k,ni,nj->np", SIZES, None, TABLE),
    "a convolution": Layer("pi,pj,pk,es,ed,p,sic,ej->dkc", SIZES, None, (*TABLE, *ENDS)),
    "a narrow convolution": Layer("pi,pj,pk,es,ed,p,si,ej->dk", SIZES, None, (*TABLE, *ENDS)),
}


def problems_of(function, *data):
    return [site.decision.problem for site in sites(*trace(function, data), target_of("cpu"))]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(patterns, "FEWEST_USES", 0)
    unrolled.cache_clear()


@pytest.mark.sample(0, llvm=2)
@pytest.mark.parametrize(("is_product", "reduction"), [(1, "add"), (0, "add"), (0, "max"), (1, "logsumexp")])
@pytest.mark.parametrize("name", TABLES)
def test_constant_tables(any_size, backend, rng, name, is_product, reduction):
    function = (lambda w, x, y: w * x * y) if is_product else (lambda w, x, y: jnp.sin(w * x + y))
    layer = TABLES[name].but(function=function, reduction=reduction)
    data, keywords = layer.data(rng), {"combine": "mul"} if is_product else {}
    if is_product and reduction == "add":  # one step, as larger sizes would have
        keywords["optimize"] = [tuple(range(len(layer.terms) - 1))]
    ours = with_gradients(lambda *data: layer.ours(*data, **keywords))
    assert any(index.known for x in problems_of(ours, *data) for index in x.spec.indices)
    assert_close(backend.run(ours, *data), in_float64(with_gradients(layer.plain), *data))


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "complex64"])
def test_constant_tables_of_other_dtypes(any_size, rng, dtype):
    layer = TABLES["with channels"].but(function=lambda w, x, y: w * x * y)
    data = layer.data(rng, dtype, unused=0)
    found = Backend.or_skip("llvm").run(
        lambda *x: layer.ours(*x, combine="mul", optimize=[(*range(6),)]), *data
    )
    assert_close(found, in_float64(layer.plain, *data))


NARROW = {
    "scalars": "es,ed,s,d,e->d",
    "coordinates": "es,ed,sf,df,e->df",
    "a sum within the row": "es,ed,sf,df,e->d",
    "coordinates first": "es,ed,fs,fd,e->fd",
    "stored": "es,ed,sf,df,e->ef",
    "stored sums": "es,ed,sf,df,e->e",
}


@each_width
@pytest.mark.sample(4)
@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize(("edges", "copies"), [(17, 0), (53, 0), (17, 1), (53, 2)])
@pytest.mark.parametrize("name", NARROW)
def test_narrow_rows_touch_nothing_outside(monkeypatch, rng, vectors, name, edges, copies, reduction):
    Backend.or_skip("llvm")
    processor = types.SimpleNamespace(vectors=vectors, converts_float16=False)
    monkeypatch.setattr(describe, "processor", lambda: processor)
    ends = hostile(rng, edges, 41), rng.permutation(hostile(rng, edges, 43))
    sizes = {"e": edges, "s": 41, "d": 43, "f": 3}
    layer = Layer(NARROW[name], sizes, lambda a, b, w: jnp.tanh(a * w - b), ends, reduction)
    data = layer.data(rng)
    problems = problems_of(lambda ends, *data: layer.ours(*data, indices=ends), ends, *data)
    (problem,) = (x for x in problems if len(x.spec.factors) == 3)
    (work,) = (work for work in row_backend.tilings(problem) if not work.schedule.copies)
    assert work.schedule.across_rows and (work.targets is None) == name.startswith("stored")
    work = work if work.targets is None else work.scheduled(copies=copies)
    found = row_backend.run(problem, work, guarded_launcher(vectors, rng), *map(jnp.asarray, (*data, *ends)))
    assert_close(np.where(found == -np.inf, 0, found), in_float64(layer.plain, *data))


@pytest.mark.sample(0, llvm=1)
@pytest.mark.parametrize("name", ["scalars", "coordinates", "stored sums"])
def test_narrow_rows_share_their_cotangents(backend, rng, name):
    sizes = {"e": 203, "s": 50, "d": 7, "f": 3}
    ends = padded_ids(rng, 203, 50), padded_ids(rng, 203, 7)
    equation = NARROW[name].replace(",e->", ",{}->").format(NARROW[name].split(",")[2])
    layer = Layer(equation, sizes, lambda a, b, h: jax.nn.sigmoid(a + b + h), ends)
    data, ours = layer.data(rng), with_gradients(layer.ours)
    assert any(unrolled(problem).places for problem in problems_of(ours, *data))
    assert_close(backend.run(ours, *data), in_float64(with_gradients(layer.plain), *data))
