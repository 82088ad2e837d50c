"""Equations with one-hots: random ones, the six of the manual, and their values with dense one-hots."""

import dataclasses

import jax
import numpy as np

import jaxops
from tests.support.backends import abstract, normal, shapes_of, widened

# An equation, and for each operand whether it is a one-hot.
EXAMPLES = {
    "sparse_times_dense": ("e,ed,es,sf->df", "-11-"),
    "edge_scores": ("es,ed,shf,dhf->eh", "11--"),
    "edge_types": ("es,er,ed,si,rio->do", "111--"),
    "experts": ("tk,tke,ti,eio->to", "-1--"),
    "embedding_bag": ("blv,vd->bd", "1-"),
    "finite_elements": ("ein,eij,ejm,m->n", "1-1-"),
}


@dataclasses.dataclass
class Example:
    equation: str
    classes: list  # for each operand, None if it is dense
    indices: list
    data: list

    @classmethod
    def make(cls, rng, equation, kinds, sizes, dtype="float32", padding=1):
        shapes = shapes_of(equation, sizes)
        classes = [shape[-1] if kind == "1" else None for shape, kind in zip(shapes, kinds)]
        hot = [shape for shape, kind in zip(shapes, kinds) if kind == "1"]
        indices = [rng.integers(-padding, shape[-1] + padding, shape[:-1], "int32") for shape in hot]
        data = [normal(rng, shape, dtype) for shape, kind in zip(shapes, kinds) if kind != "1"]
        return cls(equation, classes, indices, data)

    def operands(self, one_hot, indices, data):
        indices, data = iter(indices), iter(data)
        return [next(data) if count is None else one_hot(next(indices), count) for count in self.classes]

    def ours(self, indices, data, one_hot=jaxops.one_hot, **keywords):
        return jaxops.einsum(self.equation, *self.operands(one_hot, indices, data), **keywords)

    def dense(self, indices, data):
        def one_hot(array, count):
            return np.float64(np.asarray(array)[..., None] == np.arange(count))

        return self.operands(one_hot, indices, map(widened, data))

    def expected(self, indices, data):
        return np.einsum(self.equation, *self.dense(indices, data), optimize="greedy")

    def value_and_gradients(self, indices, data, cotangent, **keywords):
        value, pull_back = jax.vjp(lambda data: self.ours(indices, data, **keywords), data)
        return value, *pull_back(cotangent)

    def expected_gradients(self, cotangent):
        """Each from the equation in which the output and that operand have changed places."""
        inputs, output = self.equation.split("->")
        terms, operands, gradients = inputs.split(","), self.dense(self.indices, self.data), []
        for at, term in enumerate(terms):
            if self.classes[at] is None:
                others = [
                    *operands[:at],
                    np.ones(operands[at].shape),
                    *operands[at + 1 :],
                    widened(cotangent),
                ]
                gradients.append(np.einsum(f"{inputs},{output}->{term}", *others, optimize="greedy"))
        return gradients


def random_example(seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcdefg", map(int, rng.choice([1, 2, 3, 5, 9], 7, p=[0.1, 0.2, 0.3, 0.2, 0.2]))))
    labels = list(sizes)[: rng.integers(3, 8)]
    kinds = rng.permutation(["1"] * rng.integers(1, 4) + ["-"] * rng.integers(1, 4))
    # Only one-hots repeat a label, so that the oracle's gradients stay einsums.
    terms = [
        "".join(rng.choice(labels, rng.integers(kind == "1", 4), replace=kind == "1" and rng.random() < 0.2))
        for kind in kinds
    ]
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(0, 4)])
    return Example.make(rng, f"{','.join(terms)}->{output}", kinds, sizes, dtype)


def abstract_example(equation, kinds, sizes, dtype="float32"):
    shapes = list(zip(shapes_of(equation, sizes), kinds))
    return Example(
        equation,
        [shape[-1] if kind == "1" else None for shape, kind in shapes],
        [abstract(shape[:-1], "int32") for shape, kind in shapes if kind == "1"],
        [abstract(shape, dtype) for shape, kind in shapes if kind != "1"],
    )
