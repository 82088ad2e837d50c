"""Read an einsum equation and check it against its operands' shapes. No JAX here."""

import collections
import dataclasses
import numbers
from collections.abc import Collection, Sequence
from typing import Any

from jaxops._ir.labels import Term

ELLIPSIS = "..."


@dataclasses.dataclass(frozen=True)
class Equation:
    """An equation as written, with its output filled in where implicit. Terms may hold ELLIPSIS."""

    text: str
    inputs: tuple[Term, ...]
    output: Term
    caller: str = "einsum"

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 80 else f"{self.text[:40]} [cut] {self.text[-30:]}"
        return f'{self.caller}("{text}")'

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self}: {message}")


@dataclasses.dataclass(frozen=True)
class SizedEquation:
    """An equation with a label on every axis. An axis of size 1 may broadcast to its label's size."""

    inputs: tuple[Term, ...]
    output: Term
    sizes: dict[str, Any]


def _read_term(text: str, where: str, equation: Equation) -> Term:
    before, dots, after = text.partition(ELLIPSIS)
    for character in before + after:
        if character == ".":
            raise equation.error(
                f'{where} has a stray "."; an ellipsis is three dots, at most once in a term'
            )
        if character.isascii() and not character.isalnum():
            advice = '; the arrow is "->", and comes once' if character in "->" else ""
            raise equation.error(f"{character!r} in {where} is not a label{advice}")
    return (*before, *[dots] * bool(dots), *after)


def _implicit_output(inputs: Sequence[Sequence[Any]], ellipsis: Any) -> tuple[Any, ...]:
    """The labels that come once, in their own order: 9 before 10, but "10" before "9"."""
    counts = collections.Counter(label for term in inputs for label in term if label != ellipsis)
    once = (label for label in counts if counts[label] == 1)
    return (ellipsis, *sorted(once, key=lambda label: (type(label).__name__, label)))


def parse_text(text: str) -> Equation:
    written = Equation(text, (), ())
    # Editors and papers turn the arrow and the dots into single characters.
    plain = (
        "".join(text.split())
        .replace("\N{RIGHTWARDS ARROW}", "->")
        .replace("\N{HORIZONTAL ELLIPSIS}", ELLIPSIS)
    )
    left, arrow, right = plain.partition("->")
    inputs = tuple(_read_term(term, f"operand {i}", written) for i, term in enumerate(left.split(",")))
    output = _read_term(right, "the output", written) if arrow else _implicit_output(inputs, ELLIPSIS)
    return Equation(text, inputs, output)


def _read_sublist(sublist: Any, where: str) -> list[Any]:
    if not isinstance(sublist, Sequence) and getattr(sublist, "ndim", None) != 1:
        raise TypeError(
            f'einsum: the first argument must be an equation such as "ij,jk->ik", or each operand must be '
            f"followed by a list of labels; for {where} that is a {type(sublist).__name__}"
        )
    labels = [label.item() if hasattr(label, "item") else label for label in sublist]
    for label in labels:
        if label is not Ellipsis and not isinstance(label, numbers.Integral | str | tuple):
            raise TypeError(
                f"einsum: the labels of {where} must be integers, strings, tuples or ..., not {label!r}"
            )
    if labels.count(Ellipsis) > 1:
        raise ValueError(f"einsum: the labels of {where} hold more than one ellipsis")
    return labels


def _name(label: Any) -> str:
    """Quote a string that might be taken for another kind of label."""
    if label is Ellipsis:
        return ELLIPSIS
    return label if isinstance(label, str) and label.isidentifier() else repr(label)


def parse_interleaved(arguments: Sequence[Any]) -> tuple[Equation, list[Any]]:
    """The form `a, [0, 1], b, [1, 2], [0, 2]`."""
    if len(arguments) < 2:
        raise ValueError('einsum needs an equation and its operands, as in einsum("ij,jk->ik", a, b)')
    sublists = [_read_sublist(labels, f"operand {i}") for i, labels in enumerate(arguments[1::2])]
    explicit = len(arguments) % 2 == 1
    last = _read_sublist(arguments[-1], "the output") if explicit else _implicit_output(sublists, Ellipsis)
    inputs, output = tuple(tuple(map(_name, labels)) for labels in sublists), tuple(map(_name, last))
    text = ", ".join(map(" ".join, inputs)) + (f" -> {' '.join(output)}" if explicit else "")
    return Equation(text, inputs, output), list(arguments[: 2 * len(inputs) : 2])


def _expand(term: Term, rank: int) -> Term:
    """Label the `rank` axes of an ellipsis from the right, so that they line up as in broadcasting."""
    if ELLIPSIS not in term:
        return term
    at = term.index(ELLIPSIS)
    return (*term[:at], *(f"{ELLIPSIS}{-axis}" for axis in range(rank, 0, -1)), *term[at + 1 :])


def _sizes(
    equation: Equation, inputs: Sequence[Term], shapes: Sequence[tuple[Any, ...]], one_hots: Collection[int]
) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    for position, (term, shape) in enumerate(zip(inputs, shapes)):
        own: dict[str, Any] = {}
        for axis, (label, size) in enumerate(zip(term, shape)):
            is_count = position in one_hots and axis == len(term) - 1
            where = f"operand {position}{' (its num_classes)' * is_count}"
            name = f'axis {label.removeprefix(ELLIPSIS)} of "..."' if label.startswith(ELLIPSIS) else label
            if own.setdefault(label, size) != size:
                raise equation.error(f"{name} is both {own[label]} and {size} in operand {position}")
            if sizes.get(label, 1) == 1:
                sizes[label], set_by[label] = size, where
            elif size not in (1, sizes[label]):
                raise equation.error(f"{name} is {sizes[label]} in {set_by[label]} but {size} in {where}")
    return sizes


def apply_shapes(
    equation: Equation, shapes: Sequence[tuple[Any, ...]], one_hots: Collection[int] = ()
) -> SizedEquation:
    if len(shapes) != len(equation.inputs):
        given = f"{len(shapes)} {'was' if len(shapes) == 1 else 'were'} given"
        listed = f", of shapes {', '.join(map(str, shapes[:8]))}" if shapes else ""
        raise equation.error(f"the equation names {len(equation.inputs)} operands but {given}{listed}")
    inputs, broadcast_rank = [], 0
    for position, (term, shape) in enumerate(zip(equation.inputs, shapes)):
        named = len(term) - term.count(ELLIPSIS)
        if len(shape) < named or (len(shape) > named and ELLIPSIS not in term):
            labels = f'{named} label{"s" * (named != 1)}, "{"".join(term)}"'
            raise equation.error(f"operand {position} has {labels}, but its shape is {shape}")
        inputs.append(_expand(term, len(shape) - named))
        broadcast_rank = max(broadcast_rank, len(shape) - named)

    output, known = equation.output, {ELLIPSIS}.union(*equation.inputs)
    for label in output:
        if label not in known:
            raise equation.error(f"{label} is in the output but in no operand")
    return SizedEquation(
        tuple(inputs), _expand(output, broadcast_rank), _sizes(equation, inputs, shapes, one_hots)
    )
