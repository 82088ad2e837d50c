"""An einsum under any reduction, by a plain loop over its terms."""

import collections
import itertools
import math

import numpy as np

from tests.support.backends import widened

EMPTY = {"add": 0, "mean": 0, "max": -np.inf, "min": np.inf, "logsumexp": -np.inf}


def _logsumexp(values):
    highest = np.max(values)
    return highest + np.log(np.exp(values - highest).sum()) if np.isfinite(highest) else highest


_REDUCE = {"add": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "logsumexp": _logsumexp}


def terms_by_element(example, data):
    """The result's shape, and for each of its elements each term's position in every dense operand."""
    inputs, output = example.equation.split("->")
    terms, operands = inputs.split(","), example.dense(example.indices, data)
    sizes = {label: size for term, x in zip(terms, operands) for label, size in zip(term, x.shape)}
    found = collections.defaultdict(list)
    for position in itertools.product(*map(range, sizes.values())):
        at = dict(zip(sizes, position))
        places = [tuple(at[label] for label in term) for term in terms]
        if all(x[place] for x, place, count in zip(operands, places, example.classes) if count is not None):
            dense = [place for place, count in zip(places, example.classes) if count is None]
            found[tuple(at[label] for label in output)].append(dense)
    return [sizes[label] for label in output], found


def _factors(data, places):
    return [x[place] for x, place in zip(data, places)]


def _values(data, terms, combine):
    return np.array([{"add": sum, "mul": math.prod}[combine](_factors(data, x)) for x in terms], np.float64)


@np.errstate(all="ignore")
def reduced(example, combine, reduction, fill=None):
    data = list(map(widened, example.data))
    shape, found = terms_by_element(example, data)
    result = np.full(shape, EMPTY[reduction] if fill is None else fill, np.float64)
    for element, terms in found.items():
        result[element] = _REDUCE[reduction](_values(data, terms, combine))
    return result


@np.errstate(all="ignore")
def gradients(example, combine, reduction, cotangent):
    """Terms that tie share equally."""
    data = list(map(widened, example.data))
    totals = [np.zeros(x.shape) for x in data]
    for element, terms in terms_by_element(example, data)[1].items():
        values = _values(data, terms, combine)
        result = _REDUCE[reduction](values)
        weights = np.exp(values - result) if reduction == "logsumexp" else np.ones(len(values))
        if reduction in ("max", "min"):
            weights = np.float64(values == result)
        if reduction == "logsumexp" and result == -np.inf:
            continue
        weights *= cotangent[element] / (1 if reduction == "add" else weights.sum())
        for weight, places in zip(weights, terms):
            factors = _factors(data, places)
            for at, place in enumerate(places if weight else ()):
                others = math.prod(factors[:at] + factors[at + 1 :]) if combine == "mul" else 1
                totals[at][place] += weight * others
    return totals
