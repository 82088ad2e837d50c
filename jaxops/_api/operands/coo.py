"""`COO`: a sparse array as its stored values, times a one-hot for each sparse axis."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops._api.operands.one_hot import OneHot
from jaxops._api.operands.operand import Expansion, Multiplies, summed
from jaxops._core.arrays import Labelled
from jaxops._core.sharding import is_sharded
from jaxops._ir.labels import Label, Term
from jaxops._ir.types import accumulator_dtype


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "one_hots"],
    meta_fields=["dense_rank", "reversed_rank"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class COO(Multiplies):
    """What `coo` returns: a pytree to hand to `einsum`, `matmul` and `tensordot`.

    The axes of `values` are any batch axes, the entries, and the dense axes. Those of the coordinates stop
    at the entries. Stacking the leaves, as `vmap` and `scan` do, adds a batch axis.
    """

    values: Any
    one_hots: tuple[OneHot, ...]
    dense_rank: int = 0
    reversed_rank: int = 0  # `.T` has reversed so many of the last axes

    def _reordered(self, axes: Sequence[Any]) -> tuple[Any, ...]:
        """From the order in which axes are stored to that in which they are shown, or back."""
        kept = max(len(axes) - self.reversed_rank, 0)
        return (*axes[:kept], *axes[kept:][::-1])

    @property
    def _batch_rank(self) -> int:
        return self.values.ndim - 1 - self.dense_rank

    @property
    def _entries_shape(self) -> tuple[int, ...]:
        return self.values.shape[: self._batch_rank + 1]

    @property
    def coordinates(self) -> tuple[jax.Array, ...]:
        return tuple(hot.indices for hot in self.one_hots)

    @property
    def shape(self) -> tuple[int, ...]:
        stored, batch = self.values.shape, self._batch_rank
        return self._reordered(
            (*stored[:batch], *(hot.num_classes for hot in self.one_hots), *stored[batch + 1 :])
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def T(self) -> "COO":
        """With all axes reversed. Beside batch or dense axes, `coordinates` keep their order."""
        if not (self.reversed_rank or self.dense_rank or self._batch_rank):
            return dataclasses.replace(self, one_hots=self.one_hots[::-1])
        if 0 < self.reversed_rank < self.ndim:
            raise ValueError("a stack of transposed sparse arrays has no .T; swap its labels in the einsum")
        return dataclasses.replace(self, reversed_rank=0 if self.reversed_rank else self.ndim)

    def prepare(self) -> "COO":
        """An equal array that carries the order of its entries along each axis, as `OneHot.prepare`."""
        return dataclasses.replace(self, one_hots=tuple(hot.prepare() for hot in self.one_hots))

    def todense(self) -> jax.Array:
        """The array that this stands for."""
        return Multiplies._einsum("...->...", self)

    def _live(self) -> jax.Array:
        """Which entries are not padding."""
        inside = ((hot.indices >= 0) & (hot.indices <= hot.num_classes - 1) for hot in self.one_hots)
        return functools.reduce(jnp.logical_and, inside, jnp.ones(self._entries_shape, bool))

    def _live_values(self) -> jax.Array:
        """With 0 for the padding."""
        if is_sharded([is_live := self._live()]):  # the values keep their sharding
            spec = jax.P(*tuple(jax.typeof(self.values).sharding.spec)[: is_live.ndim])
            is_live = jax.reshard(is_live, jax.typeof(is_live).sharding.update(spec=spec))
        is_live = lax.expand_dims(is_live, range(is_live.ndim, self.values.ndim))
        return jnp.where(is_live, self.values, jnp.zeros_like(self.values, shape=()))

    def _with_values(self, values: Any) -> "COO":
        return dataclasses.replace(self, values=values)

    def _own_coordinates(self) -> list[jax.Array]:
        """For each member of a batch, even where they share them."""
        return [jnp.broadcast_to(array, self._entries_shape) for array in self.coordinates]

    def _flat(self) -> "COO":
        """An equal array whose axes are all sparse, and in the order in which they are shown."""
        shape, batch = self.values.shape, self._batch_rank
        own = [lax.broadcast_in_dim(array, shape, range(batch + 1)) for array in self.coordinates]
        positions = [lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape))]
        arrays = self._reordered([*positions[:batch], *own, *positions[batch + 1 :]])
        return COO(self.values.ravel(), tuple(OneHot(x.ravel(), size) for x, size in zip(arrays, self.shape)))

    def __neg__(self) -> "COO":
        return self._with_values(-self.values)

    def __add__(self, other: Any) -> "COO":
        """It keeps the entries of both."""
        if type(other) is int and other == 0:  # as the built-in `sum` starts with
            return self
        if self.shape != (other := _checked_term(other)).shape:
            raise ValueError(f"sparse arrays of the shapes {self.shape} and {other.shape} cannot be added")
        if len({(x._batch_rank, x.dense_rank, x.reversed_rank) for x in (self, other)}) > 1:
            return self._flat() + other._flat()
        both = functools.partial(jnp.concatenate, axis=self._batch_rank)
        arrays = map(both, zip(self._own_coordinates(), other._own_coordinates()))
        hots = tuple(OneHot(array, hot.num_classes) for array, hot in zip(arrays, self.one_hots))
        return dataclasses.replace(self, values=both([self.values, other.values]), one_hots=hots)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "COO":
        other = _checked_term(other)
        return self + -other.astype(jnp.result_type(self.values, other.values))

    def __rsub__(self, other: Any) -> "COO":
        return -self + other

    def __mul__(self, scalar: Any) -> "COO":
        # A NaN in the padding would reach the scalar's gradient.
        return self._with_values(self._live_values() * _checked_scalar(scalar, "multiplied"))

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> "COO":
        return self._with_values(self._live_values() / _checked_scalar(scalar, "divided"))

    def astype(self, dtype: DTypeLike) -> "COO":
        """Each entry is converted on its own, before any repeated ones add."""
        return self._with_values(self.values.astype(dtype))

    def sum(self, axis: Any = None) -> jax.Array:
        """The dense sum over an axis, several, or all. As in `jnp.sum`, bools and short integers widen."""
        is_exact = not jnp.issubdtype(self.dtype, jnp.inexact)
        return summed(self, axis, jax.eval_shape(jnp.sum, self.values).dtype if is_exact else None)

    def sum_duplicates(self, nse: int | str | None = None) -> "COO":
        """An equal array whose entries are sorted and distinct, and then padding.

        `nse` is as in `einsum`, for each member of a batch; "exact" is then the most that any needs.
        By default it is the number of entries now.
        """
        nse, stored = (
            self._entries_shape[-1] if nse is None else nse,
            dataclasses.replace(self, reversed_rank=0),
        )
        if self._batch_rank:
            if isinstance(nse, str) and nse == "exact":
                most = self.sum_duplicates()._live().sum(-1).max(initial=0)
                nse = nse if isinstance(most, jax.core.Tracer) else int(most)
            hots = (OneHot(x, hot.num_classes) for x, hot in zip(self._own_coordinates(), self.one_hots))
            merged = jax.vmap(lambda x: x.sum_duplicates(nse))(dataclasses.replace(stored, one_hots=(*hots,)))
        elif self.dense_rank:
            places = COO(jnp.zeros(self._entries_shape), self.one_hots).sum_duplicates(nse)
            rows = jnp.zeros((len(places.values), *self.values.shape[1:]), bool)
            merged = Multiplies._einsum(
                "...->...", stored, sparse_like=COO(rows, places.one_hots, self.dense_rank)
            )
        else:
            merged = Multiplies._einsum("...->...", stored, nse=nse)
        return dataclasses.replace(merged, reversed_rank=self.reversed_rank)

    def to_bcoo(self) -> Any:
        """JAX's `BCOO`, in which padding has the value 0 and the shape for coordinates."""
        from jax.experimental.sparse import BCOO

        if self.reversed_rank:
            return self._flat().to_bcoo()
        is_live, nothing = self._live(), jnp.zeros((*self._entries_shape, 0), jnp.int32)
        columns = [jnp.where(is_live, hot.indices, hot.num_classes)[..., None] for hot in self.one_hots]
        return BCOO((self._live_values(), jnp.concatenate([nothing, *columns], -1)), shape=self.shape)

    def to_scipy(self) -> Any:
        """SciPy's `coo_array`, without the padding. It has no floats under 32 bits, so those widen."""
        import scipy.sparse  # type: ignore[import-untyped]

        flat = self._flat()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(flat)):
            raise TypeError("to_scipy needs the entries on the host; call it outside jit, vmap and grad")
        is_live = np.asarray(flat._live())
        values, *coordinates = (np.asarray(array)[is_live] for array in (flat.values, *flat.coordinates))
        return scipy.sparse.coo_array(
            (values.astype(accumulator_dtype(self.dtype)), (*coordinates,)), self.shape
        )

    def expand(self, term: Term, entry: Label) -> Expansion:
        term, batch = self._reordered(term), self._batch_rank
        entries, sparse = (*term[:batch], entry), term[batch : batch + len(self.one_hots)]
        values = Labelled(self.values, (*entries, *term[batch + len(sparse) :]))
        return Expansion([values], [(*entries, label) for label in sparse])

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a jaxops.coo is never made dense unasked; for an array, call its .todense()")

    def __repr__(self) -> str:
        if not hasattr(self.values, "shape"):  # anything may stand for a leaf
            return f"COO({self.values!r}, {self.one_hots!r})"
        return f"COO({self.dtype}{list(self.shape)}, {self.values.shape[self._batch_rank]} entries)"


def _checked_term(other: Any) -> COO:
    if not isinstance(other, COO):
        raise TypeError(
            f"a jaxops.coo adds only to another, not to {type(other).__name__}. Convert a sparse array with "
            "jaxops.coo(matrix), or for a dense sum call .todense()"
        )
    return other


def _checked_scalar(value: Any, verb: str) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex) or np.shape(value):
        found = f"{type(value).__name__}{list(getattr(value, 'shape', [])) or ''}"
        raise TypeError(
            f"a jaxops.coo is {verb} only by a scalar, not by {found}. For an elementwise product, "
            'write einsum("ij,ij->ij", a, b, sparse_like=a)'
        )
    return value
