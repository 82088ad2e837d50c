"""`one_hot`: index arrays that stand in an einsum for the matrices they describe."""

import dataclasses
import operator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._api.indices import as_indices, narrowed
from jaxops._api.operands.operand import Expansion, Multiplies, summed
from jaxops._api.operands.order import sorting_order, true_order
from jaxops._core.options import check_flag
from jaxops._core.sharding import is_sharded
from jaxops._ir.labels import Label, Term
from jaxops._ir.patterns import MOST_KNOWN

_LEAVES, _STATIC = ("indices", "order"), ("num_classes", "sorted_rank", "prepared_shape")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OneHot(Multiplies):
    """What `one_hot` returns: a pytree to hand to `einsum`, or to use as indices or segment ids."""

    indices: Any
    num_classes: Any
    order: Any = None
    # The rank and shape of which an order was claimed. No claim is made of a larger stack, or of a slice.
    sorted_rank: int | None = None
    prepared_shape: tuple[int, ...] | None = None

    # Only `one_hot` and `prepare` vouch for an order. One that is rebuilt from leaves may have had anything
    # done to them, and jit's rebuilding cannot be told from tree.map's.
    is_vouched_for = False
    # Under jit, `indices` are traced even if they were given as constants. These are such constants.
    _given = None
    # The row pointers from which a compressed matrix has just made these indices.
    pointers = None

    def __post_init__(self) -> None:
        vars(self).update(num_classes=_class_count(self.num_classes))
        # Anything else stands for a leaf: its type, its sharding, its axis under vmap, or its tangent.
        is_array = isinstance(self.indices, jax.Array | np.ndarray | list | tuple | range)
        if is_array and getattr(self.indices, "dtype", None) != jax.dtypes.float0:
            vars(self).update(indices=_wide_enough(self.indices, self.num_classes))

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "OneHot":
        hot = object.__new__(cls)  # the leaves need not be arrays
        vars(hot).update(zip((*_LEAVES, *_STATIC), (*leaves, *static)))
        return hot

    def _vouched_for(self) -> "OneHot":
        vars(self).update(is_vouched_for=True)
        return self

    def constant(self) -> tuple[int, ...] | None:
        """The indices, if they are a short list that is known while tracing."""
        indices = self.indices if self._given is None else self._given
        return tuple(np.asarray(indices).tolist()) if _is_short_constant(indices) else None

    def checked(self, trusts_order: bool) -> "OneHot":
        """An equal one-hot whose indices are wide enough, and whose claims of order are all true."""
        plain = OneHot(_wide_enough(self.indices, self.num_classes), self.num_classes)
        if trusts_order:
            return dataclasses.replace(self, indices=plain.indices)
        if not (self.is_sorted or self.is_prepared) or is_sharded([self.indices]):
            return plain
        order = true_order(plain.indices, self.num_classes, self.order if self.is_prepared else None)
        return dataclasses.replace(plain, order=order, prepared_shape=order.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.indices.shape, self.num_classes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_sorted(self) -> bool:
        return self.sorted_rank is not None and self.indices.ndim <= self.sorted_rank

    @property
    def is_prepared(self) -> bool:
        return self.order is not None and self.prepared_shape == self.indices.shape == self.order.shape

    @property
    def one_hots(self) -> tuple["OneHot"]:
        return (self,)

    def expand(self, term: Term, entry: Label) -> Expansion:
        return Expansion((), [term])

    def todense(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The array that this stands for, by default of floats."""
        indices = _wide_enough(self.indices, self.num_classes)
        return jax.nn.one_hot(indices, self.num_classes, dtype=float if dtype is None else dtype)

    @property
    def T(self) -> "TransposedOneHot":
        """With all axes reversed, so that the classes lead. No data moves."""
        return TransposedOneHot(self)

    def sum(self, axis: Any = None) -> jax.Array:
        """As `todense().sum(axis)`. Over the entries, that is the count of each class."""
        return summed(self, axis)

    def prepare(self) -> "OneHot":
        """An equal one-hot that carries its sort order, so that no call or gradient sorts it again.

        One that is sorted already, or split over an explicit mesh, has no use for an order and gets none.
        """
        if self.is_sorted:  # even if rebuilt from its leaves, so that a loop's carry keeps its structure
            return self
        hot = self.checked(self.is_vouched_for)
        if not (hot.is_prepared or is_sharded([hot.indices])):
            hot = OneHot(hot.indices, hot.num_classes, sorting_order(hot.indices), None, hot.indices.shape)
        return hot._vouched_for()

    def __jax_array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a jaxops.one_hot is only an operand of jaxops.einsum, matmul and tensordot, or the indices of "
            "gather, scatter and the segment functions; for an array, call its .todense()"
        )

    __array__ = __getitem__ = __jax_array__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __jax_array__

    def __repr__(self) -> str:
        state = ", prepared" * (self.order is not None) + ", sorted" * (self.sorted_rank is not None)
        return f"one_hot({self.indices!r}, {self.num_classes}{state})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TransposedOneHot(Multiplies):
    """What `OneHot.T` gives: an operand of `einsum`, `matmul` and `tensordot`."""

    T: OneHot

    @property
    def shape(self) -> tuple[int, ...]:
        return self.T.shape[::-1]

    @property
    def ndim(self) -> int:
        return self.T.ndim

    @property
    def one_hots(self) -> tuple[OneHot]:
        return (self.T,)

    def expand(self, term: Term, entry: Label) -> Expansion:
        return Expansion((), [term[::-1]])

    def todense(self, dtype: DTypeLike | None = None) -> jax.Array:
        return self.T.todense(dtype).T

    def sum(self, axis: Any = None) -> jax.Array:
        return summed(self, axis)

    __array__ = OneHot.__jax_array__


def _is_short_constant(indices: Any) -> bool:
    return not isinstance(indices, jax.core.Tracer) and indices.ndim == 1 and indices.size <= MOST_KNOWN


def _wide_enough(indices: Any, count: Any) -> jax.Array:
    return jnp.asarray(narrowed(as_indices(indices, "one_hot: indices"), count, "one_hot"))


def _class_count(num_classes: Any) -> Any:
    if jax.export.is_symbolic_dim(num_classes):
        return num_classes
    if isinstance(num_classes, jax.core.Tracer):
        raise TypeError("one_hot: num_classes sets a shape, so it cannot be traced; mark it static in jit")
    try:
        count = operator.index(num_classes)
    except TypeError:
        raise TypeError(f"one_hot: num_classes must be an integer, not {num_classes!r}") from None
    if count < 0:
        raise ValueError(f"one_hot: num_classes must be 0 or more, not {count}")
    return count


def one_hot(indices: Any, num_classes: int, *, indices_are_sorted: bool = False) -> OneHot:
    """A lazy `jax.nn.one_hot(indices, num_classes)`, for use as an operand of `einsum`.

    It is never materialised and takes no part in dtype promotion. An index outside `[0, num_classes)` is
    padding: that entry adds nothing to any value or gradient, even where its data is NaN.
    `indices_are_sorted` promises that the indices ascend in row-major order, padding at either end apart.
    Sums over colliding indices repeat bit for bit on a GPU only under `deterministic=True`.

    >>> tokens, table = jnp.array([[0, 2], [1, -1]]), jnp.array([1.0, 10.0, 100.0])
    >>> print(jaxops.einsum("blv,v->b", jaxops.one_hot(tokens, 3), table))
    [101.  10.]
    """
    count, indices = _class_count(num_classes), as_indices(indices, "one_hot: indices")
    hot = OneHot(_wide_enough(indices, count), count)
    if check_flag("indices_are_sorted", indices_are_sorted):
        hot = dataclasses.replace(hot, sorted_rank=hot.indices.ndim)
    if isinstance(hot.indices, jax.core.Tracer) and _is_short_constant(indices):
        vars(hot).update(_given=np.array(indices))
    return hot._vouched_for()
