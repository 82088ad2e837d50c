"""An einsum with a function gives the same in any order of steps."""

import numpy as np
import pytest

from jaxops._plan import steps
from tests.support.backends import GENERAL
from tests.support.function_layers import FEW, FEW_ENDS, LAYERS, check


@pytest.mark.sample(0, xla=1)
@pytest.mark.parametrize("seed", range(40))
def test_any_plan_gives_the_same(backend, monkeypatch, seed):
    def random_path(network, *_):
        terms = network.terms
        return [tuple(rng.choice(count, 2, replace=False).tolist()) for count in range(len(terms), 1, -1)]

    rng, names = (
        np.random.default_rng(seed),
        ["few edges", "a result for each edge", "weighted edges", "then a matrix"],
    )
    monkeypatch.setattr(steps, "cheapest_path", random_path)
    reduction = ["add", "max", "mean", "logsumexp", "add"][seed % 5]
    # No other test has these sizes, so jit holds no plan for them.
    sizes = FEW | {"f": 2, "s": 7 + seed + 40 * GENERAL.index(backend.name)}
    layer = LAYERS[names[seed % 4]].but(sizes=sizes, indices=FEW_ENDS, reduction=reduction)
    check(backend, layer, layer.data(rng))
