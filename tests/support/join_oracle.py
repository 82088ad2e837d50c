"""Einsums of sparse arrays, by listing every term in NumPy."""

import numpy as np

import jaxops
from tests.support.backends import normal, widened


class Example:
    """Upper-case terms are sparse: in no order, with repeats, and with padding whose values are NaN."""

    def __init__(self, rng, equation, sizes, entries=100, dtype="float32", spread=1):
        """Coordinates are multiples of `spread`, so that they still meet along a long axis."""
        written, self.output = equation.split("->")
        self.equation, self.terms = equation.lower(), written.lower().split(",")
        self.sizes = {label: size * spread for label, size in sizes.items()}
        self.shape = tuple(self.sizes[label] for label in self.output)
        self.values, self.coordinates = [], []
        for at, term in enumerate(written.split(",")):
            shape, count = [sizes[label] for label in term.lower()], entries + at
            self.values.append(normal(rng, (count,) if term.isupper() else shape, dtype))
            self.coordinates.append(None)
            if term.isupper():
                # Squares crowd the low rows, and leave the others short or empty.
                arrays = [(rng.random(count) ** 2 * size).astype("int32") * spread for size in shape]
                arrays[0][3], arrays[-1][5] = -1, shape[-1] * spread
                if self.values[-1].dtype.kind in "fc":
                    self.values[-1][[3, 5]] = np.nan
                self.coordinates[-1] = tuple(arrays)

    def operands(self, values, coordinates=None):
        return [
            array if own is None else jaxops.coo(array, own, [self.sizes[label] for label in term])
            for array, own, term in zip(values, coordinates or self.coordinates, self.terms)
        ]

    def listed(self):
        """For every term: its position along each label, and its element of each operand's flat values."""
        positions, elements = {}, []
        for term, own, values in zip(self.terms, self.coordinates, self.values):
            own = np.indices(values.shape).reshape(values.ndim, -1) if own is None else own
            meets, first = np.ones((len(elements[0]) if elements else 1, values.size), bool), {}
            for label, array in zip(term, own):
                meets &= (
                    (array >= 0) & (array < self.sizes[label]) & (array == first.setdefault(label, array))
                )
                if label in positions:
                    meets &= positions[label][:, None] == array
            old, new = np.nonzero(meets)
            positions = {x: at[old] for x, at in positions.items()} | {x: at[new] for x, at in first.items()}
            elements = [*(at[old] for at in elements), new]
        return positions, elements

    def places(self):
        """Those that have a term, sorted and distinct, a row for each axis."""
        positions, _ = self.listed()
        return np.unique([positions[label] for label in self.output], axis=1)

    def evaluate(self, reduction="add", cotangent=None):
        """The dense result, with 0 where there is no term. With a cotangent, also each operand's gradient."""
        positions, elements = self.listed()
        factors = [widened(values).ravel()[at] for values, at in zip(self.values, elements)]
        terms, size = np.prod(factors, 0), int(np.prod(self.shape))
        places = np.zeros(len(terms), int)
        for label in self.output:
            places = places * self.sizes[label] + positions[label]

        def totals(weights, at=places, size=size):
            np.add.at(found := np.zeros(size, weights.dtype), at, weights)
            return found

        counts = totals(np.ones(len(terms)))
        if reduction in ("add", "mean"):
            shares = 1 / counts[places] if reduction == "mean" else 1
            result = totals(terms * shares)
        elif reduction == "logsumexp":
            result = np.log(totals(np.exp(terms)) + (counts == 0))
            shares = np.exp(terms - result[places])
        else:
            sign = 1 if reduction == "max" else -1
            np.maximum.at(best := np.full(size, -np.inf), places, sign * terms)
            result, ties = np.where(counts, sign * best, 0), sign * terms == best[places]
            shares = ties / totals(1.0 * ties)[places]
        if cotangent is None:
            return result.reshape(self.shape)
        weights = shares * np.ravel(cotangent)[places]
        others = (np.prod([weights, *factors[:at], *factors[at + 1 :]], 0) for at in range(len(factors)))
        gradients = [
            totals(x, at, y.size).reshape(y.shape) for x, at, y in zip(others, elements, self.values)
        ]
        return result.reshape(self.shape), gradients
