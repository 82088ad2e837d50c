"""The axes that `vmap` adds to an einsum. A plan counts each as one more label, which its steps then lack."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxops._compat.versions import producer_of, vmaps_over
from jaxops._ir.labels import Label, Term, distinct
from jaxops._plan.indexed_steps import arrays_of


class Mapped(NamedTuple):
    """What `jit` hides from the function that it traces: the size of each vmap, and those over each leaf."""

    sizes: tuple[Any, ...] = ()
    leaves: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, operands: Any) -> "Mapped":
        if not any(found := list(map(vmaps_over, jax.tree.leaves(operands)))):
            return cls()
        sizes = {vmap: size for each in found for vmap, size in each.items()}
        return cls(tuple(sizes.values()), tuple(tuple(map(list(sizes).index, each)) for each in found))


@dataclasses.dataclass(frozen=True)
class Batches:
    sizes: dict[Label, Any] = dataclasses.field(default_factory=dict)
    given: Sequence[tuple[Any, Term]] = ()  # each operand's leaves, with their labels

    @classmethod
    def of(cls, mapped: Mapped, operands: Any) -> "Batches":
        labels = [f"mapped {at}" for at in range(len(mapped.sizes))]
        terms = (tuple(labels[at] for at in each) for each in mapped.leaves)
        return cls(dict(zip(labels, mapped.sizes)), list(zip(jax.tree.leaves(operands), terms)))

    def of_array(self, array: Any) -> Term:
        """As vmap has it: those of all that the array is computed from. One not made yet may have any."""
        if array is None or not self.sizes:
            return tuple(self.sizes)
        waiting, sources = [array], set()
        while waiting:
            if id(value := waiting.pop()) not in sources:
                sources.add(id(value))
                waiting += (producer_of(value) or ("", ()))[1]
        return distinct(*(term for leaf, term in self.given if id(leaf) in sources))

    def of_value(self, value: Any) -> Term:
        return distinct(*(self.of_array(array) for array, _ in arrays_of([value])))
