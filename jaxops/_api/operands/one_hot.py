"""`one_hot`: index arrays that stand in an einsum for the matrices they describe."""

import dataclasses
import functools
import operator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._api.indices import as_indices, narrowed
from jaxops._core.options import check_flag
from jaxops._core.sharding import is_sharded
from jaxops._ops.index.keys import sort_keys


@jax.jit
def _sorting_order(indices: jax.Array) -> jax.Array:
    return sort_keys(indices.ravel())[1].reshape(indices.shape)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["indices", "order"],
    meta_fields=["num_classes", "sorted_rank", "prepared_shape"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OneHot:
    """What `one_hot` returns: a pytree to hand to `einsum`."""

    indices: Any
    num_classes: Any
    order: Any = None
    # Stacking or slicing the leaves, as vmap and scan do, may void an order. These tell when.
    sorted_rank: int | None = None
    prepared_shape: tuple[int, ...] | None = None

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
        return self.prepared_shape == self.indices.shape

    def todense(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The array that this stands for, by default of floats."""
        return jax.nn.one_hot(self.indices, self.num_classes, dtype=float if dtype is None else dtype)

    def prepare(self) -> "OneHot":
        """An equal one-hot that carries its sort order, so that no call or gradient sorts it again.

        One that is sorted already, or split over an explicit mesh, has no use for an order and gets none.
        """
        if self.is_sorted or self.is_prepared or is_sharded([self.indices]):
            return self
        return OneHot(self.indices, self.num_classes, _sorting_order(self.indices), None, self.indices.shape)

    def __jax_array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a jaxops.one_hot is only an operand of jaxops.einsum; for an array, call its .todense()"
        )

    __array__ = __getitem__ = __matmul__ = __rmatmul__ = __jax_array__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __jax_array__

    def __repr__(self) -> str:
        state = ", prepared" * (self.order is not None) + ", sorted" * (self.sorted_rank is not None)
        return f"one_hot({self.indices!r}, {self.num_classes}{state})"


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
    count = _class_count(num_classes)
    indices = jnp.asarray(narrowed(as_indices(indices, "one_hot: indices"), count, "one_hot"))
    is_sorted = check_flag("indices_are_sorted", indices_are_sorted)
    return OneHot(indices, count, sorted_rank=indices.ndim if is_sorted else None)
