"""A family of GPU kernels must pass a small case on the device before "auto" takes it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import dispatch
from jaxops._core.backend import BACKENDS, Family
from jaxops._tools import trials
from jaxops._tools.explain import sites, target_of, trace
from tests.support.backends import Backend, abstract, assert_close, normal

ON_PALLAS = (Family.CONTRACTION, Family.GATHER, Family.STORES, Family.ATOMICS)
CASES = [*(("triton", family) for family in Family), *(("pallas", family) for family in ON_PALLAS)]


@pytest.fixture(autouse=True)
def nothing_tried_yet():
    yield
    trials.trial_fault.cache_clear()
    dispatch.warn_of_fallback.cache_clear()
    jax.clear_caches()


@pytest.mark.values
@pytest.mark.parametrize(("name", "family"), CASES)
@pytest.mark.sample(2)
def test_each_trial_reaches_its_family_and_passes(name, family):
    backend, trial = Backend.or_skip(name), trials.TRIALS[family]
    with backend.options(deterministic=trial.deterministic):
        (site,) = sites(*trace(trial.run, trials.arguments_of(trial)), target_of(None))
    kernel = BACKENDS[name].kernels[site.operation.work]
    assert kernel.family(site.decision.problem, site.decision.choice.tiles) is family
    assert trials.trial_fault(name, family, jax.devices()[0], backend.interpreted) is None


def crash(*arguments):
    raise RuntimeError("an illegal instruction")


@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda x: x.at[2, 3].add(1), "1 of 448 values disagree"), (crash, "an illegal")]
)
def test_a_broken_family_warns_once_and_leaves_its_work_to_xla(triton, rng, monkeypatch, spoil, message):
    kernels, runs = BACKENDS["triton"].kernels, []

    def broken(run, *arguments):
        runs.append(arguments)
        return spoil(run(*arguments))

    for name, kernel in kernels.items():
        monkeypatch.setitem(
            kernels, name, dataclasses.replace(kernel, run=functools.partial(broken, kernel.run))
        )
    with (
        jaxops.options(interpret=triton.interpreted, deterministic=True),
        pytest.warns(
            RuntimeWarning, match=f"triton kernels for scatters in sorted runs.*{message}"
        ) as caught,
    ):
        for count in (20, 30):
            rows, ids = normal(rng, (count, 8)), rng.integers(5, size=count)
            assert_close(jaxops.segment_sum(rows, ids, 5), np.eye(5)[ids].T @ rows)
        (step,) = jaxops.explain(lambda rows: jaxops.segment_sum(rows, ids, 5), rows).operations
    assert len(caught) == len(runs) == 1 and step.backend == "xla" and message in step.reason


def test_a_sound_family_is_tried_once_and_only_where_it_can_run(triton):
    def backend_for(count, **target):
        arguments = abstract((count, 8)), jnp.zeros(count, int)
        return jaxops.explain(jaxops.segment_sum, *arguments, 5, **target).operations[0].backend

    trials.trial_fault.cache_clear()
    with jaxops.options(interpret=triton.interpreted, deterministic=True):
        assert backend_for(20, device="H100") == "triton" and trials.trial_fault.cache_info().misses == 0
        assert backend_for(20) == backend_for(30) == "triton" and trials.trial_fault.cache_info().misses == 1
