"""All that a grouped kernel is generated from. It is plain data, so that a compiled program can carry it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

# What the result is, for each form of the work.
RIGHT, MATRIX, SCORE = "right", "matrix", "score"


class GroupedWork(NamedTuple):
    """Each row r has the terms scale[r] left[left_row[r], i] matrix[group[r], i, o] right[right_row[r], o].

    One of the tensors is missing, and the result is the sum of the terms in its shape: a score takes the
    place of the scale. A row whose group is out of range has no terms.
    """

    form: str
    rows: int
    lefts: int
    groups: int
    rights: int
    depth: int
    width: int
    dtypes: dict[str, str]  # of "left", "matrix", "right", and "total", in which the arithmetic is done
    is_scaled: bool  # there is a scale, whose dtype is "total"
    is_transposed: bool  # the matrices lie as [group, o, i]
    # If every target has this many rows, and they are in its order. Otherwise 0, and a table has the order.
    pooled: int

    @property
    def operands(self) -> list[str]:
        factors = [name for name in ("left", MATRIX, RIGHT) if name != self.form]
        optional = ["scale"] * self.is_scaled + ["table"] * (not self.pooled)
        return [*factors, "left_row", "group", "right_row", *optional]

    @property
    def targets(self) -> int:
        """How many things the rows are ordered by."""
        return self.rights if self.form == RIGHT else self.groups

    @property
    def products(self) -> int:
        return self.rows * self.depth * self.width

    @property
    def total(self) -> np.dtype:
        return self.dtype("total")

    def dtype(self, name: str) -> np.dtype:
        return jnp.dtype(self.dtypes[name])

    def __str__(self) -> str:
        return f"{self.rows:,} rows on {self.groups:,} matrices of {self.depth:,} by {self.width:,}"
