"""Axis labels, the common language of every primitive's spec."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Label = str
Term = tuple[Label, ...]


def show(term: Iterable[Label]) -> str:
    return "".join(label if len(label) == 1 else f"[{label}]" for label in term)


def show_equation(inputs: Iterable[Term], output: Term) -> str:
    return f"{','.join(map(show, inputs))}->{show(output)}"


def distinct(*terms: Iterable[Label]) -> Term:
    """Each label once, in order of first appearance."""
    return tuple(dict.fromkeys(itertools.chain(*terms)))


def fresh_label(stem: str, *terms: Iterable[Label]) -> Label:
    taken = set(itertools.chain(*terms))
    return next(label for number in itertools.count() if (label := f"{stem}{number}") not in taken)


def label_sizes(terms: Iterable[Term], arrays: Iterable[Any]) -> dict[Label, Any]:
    return {label: size for term, array in zip(terms, arrays) for label, size in zip(term, array.shape)}


def volume(labels: Iterable[Label], sizes: Mapping[Label, Any]) -> Any:
    return math.prod(sizes[label] for label in labels)


def with_label(term: Term, axis: int | None, label: Label) -> Term:
    """The term of an operand that vmap maps over `axis`."""
    return term if axis is None else (*term[:axis], label, *term[axis:])


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def innermost(term: Term, sizes: Mapping[Label, int]) -> Term:
    """The label that lies along memory, or none if the array has one element."""
    return tuple(label for label in term if sizes[label] > 1)[-1:]
