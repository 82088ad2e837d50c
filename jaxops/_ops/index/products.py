"""The lowering of a scatter by products, whose result must not depend on the order of multiplication.

A backend multiplies in any order. Unless it can be shown that no partial product leaves the range, the places
that are touched are multiplied with extended exponents instead. At lowering, `vmap` has become a label, so
that choice stays a branch.

Where subnormals are flushed, the result itself shows it: an overflow leaves an infinity or a NaN for good,
and an underflow leaves 0.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from jaxops._core.arrays import align, cast
from jaxops._core.backend import FALLBACK, FALLBACKS
from jaxops._core.operation import NEST, Problem
from jaxops._core.options import Options
from jaxops._core.primitive import OPERATIONS, lower_operation, lower_with_xla
from jaxops._ir.addressing import Addressing
from jaxops._ir.labels import volume
from jaxops._ir.nest import Nest, Old
from jaxops._ir.reductions import ADD, MAX, MUL, UPDATE, Reduction
from jaxops._ir.types import accumulator_dtype, types_of
from jaxops._ops.index.factors import Extended, is_normal
from jaxops._ops.index.primitive import Places, scatter_p
from jaxops._ops.index.runs import Runs, key_space

_STEPS_PER_BIT = 1024
# With fewer updates, `_by_parts` saves microseconds and takes half a second to compile.
FEWEST_BY_PARTS = 1 << 14


def _steps_from_one(values: jax.Array) -> jax.Array:
    """|log2| rounded up to whole steps, so that its sums are the same in any order. A zero takes none."""
    return jnp.ceil(abs(jnp.log2(jnp.where(values == 0, 1, abs(values)))) * _STEPS_PER_BIT)


def _is_sparse(addressing: Addressing, x: Any, indices: Sequence[Any]) -> bool:
    """Whether x may be larger than what is read of it."""
    excess = x.size - volume(addressing.read, addressing.sizes(x, indices))
    return not isinstance(excess, int) or excess > 0


def _touched(places: Places, x: jax.Array) -> jax.Array:
    """What each entry reads of x, and 1 for padding."""
    return jnp.where(places.inside(x), places.clamped(x).read(x), 1)


def _covering(places: Places, x: jax.Array) -> jax.Array:
    """The smaller of x and what is touched of it."""
    return _touched(places, x) if _is_sparse(places.addressing, x, places.indices) else x


def _spread(spec: Nest, places: Places, x: Any, updates: Any) -> jax.Array:
    """The updates in the shape of what is read, and in a dtype that holds x too."""
    wide = jnp.promote_types(accumulator_dtype(x.dtype), accumulator_dtype(updates.dtype))
    return places.spread(x, cast(updates, wide), spec.factors[0])


def _only_shrinks(old: Any, updates: Any) -> jax.Array:
    """Then a product that has underflowed would never have come back."""
    return (abs(updates) <= 1).all() & (abs(old) <= 1).all()


def _stays_in_range(spec: Nest, places: Places, x: jax.Array, updates: jax.Array) -> jax.Array:
    """Whether it is certain that the order of multiplication changes only the rounding."""
    addressing, updates = spec.addressing, _spread(spec, places, x, updates)
    old = cast(_covering(places, x) if spec.reads_old else jnp.ones(()), updates.dtype)
    space = key_space(places, x)
    keys = space.keys(places.indices, space.entries)
    steps = align(_steps_from_one(updates), addressing.read, (*space.entries, *addressing.window))
    steps = steps.reshape(keys.size, *steps.shape[len(space.entries) :])
    # Where places outnumber entries, several share a sum. That only loosens the bound.
    rows = jax.core.min_dim(space.count, keys.size)
    keys = jnp.where((keys >= 0) & (keys < space.count), keys % rows, rows)
    sums = jnp.zeros((rows, *steps.shape[1:]), steps.dtype).at[keys].add(steps, mode="drop")
    limit = (-jnp.finfo(accumulator_dtype(x.dtype)).minexp - 2) * _STEPS_PER_BIT
    return _only_shrinks(old, updates) | ((sums + _steps_from_one(old).max()) < limit).all()


def _products(spec: Nest, places: Places, x: jax.Array, updates: jax.Array) -> jax.Array:
    """For each entry, the product so far at its place. Under UPDATE the last, which is whole, wins."""
    runs, updates = Runs.of(places, x), _spread(spec, places, x, updates)
    (totals,) = runs.products([Extended.of(runs.sort(updates))], -1)
    if spec.reads_old:
        totals = totals.times(Extended.of(runs.sort(cast(_touched(places, x), updates.dtype))))
    return cast(runs.unsort(totals.rounded()), x.dtype)


def _places(spec: Nest, indices: Sequence[Any]) -> Places:
    return Places.of(spec, (None, None, *indices), Options(FALLBACK))


def _mended_unless(is_right: jax.Array, mend: Callable[..., jax.Array], array: Any, *rest: Any) -> jax.Array:
    """A loop of one step or none: for a `cond`, XLA would copy the array."""

    def step(number: jax.Array, array: jax.Array) -> jax.Array:
        # Tied to the step, or XLA would move the work out of the loop, where it always runs.
        return mend(array, *lax.optimization_barrier((number, rest))[1])

    return lax.fori_loop(is_right.astype(jnp.int32), 1, step, array)


def _before_backend(spec: Nest, x: Any, updates: Any, *indices: Any) -> list[jax.Array]:
    """An x and updates with the same product, which any order gets right."""
    places = _places(spec, indices)
    is_right = _stays_in_range(spec, places, x, updates)

    def mend(x: Any, updates: Any, *indices: Any) -> jax.Array:
        return _by_sorting(spec, _places(spec, indices), x, x, updates)

    return [_mended_unless(is_right, mend, x, updates, *indices), jnp.where(is_right, updates, 1)]


def _by_sorting(spec: Nest, places: Places, result: Any, x: Any, updates: Any) -> jax.Array:
    return places.write(result, _products(spec, places, x, updates), spec.addressing.read, UPDATE)


def _by_parts(spec: Nest, places: Places, result: Any, x: Any, updates: Any) -> jax.Array:
    """Several times quicker than sorting: keep the zeros that a factor explains, and else multiply the
    mantissas apart from the exponents. Only in a long segment can those leave the range too."""

    def reduced(values: jax.Array, reduction: Reduction) -> jax.Array:
        blank = jnp.full(x.shape, reduction.identity(values.dtype))
        nest, operands = places.scatter(blank, values, spec.factors[0], reduction, Old.BLANK)
        # The primitive would check a product in its turn.
        problem = Problem(nest, types_of(operands), platform="cpu/tpu")
        return FALLBACKS[FALLBACK].lowerings[NEST](problem, *operands)

    landed = reduced(jnp.where(updates == 0, jnp.uint8(2), jnp.uint8(1)), MAX)  # 0 where nothing lands
    has_zero = (landed == 2) | (spec.reads_old & (x == 0))

    def is_right(product: jax.Array) -> jax.Array:
        return is_normal(product) | (landed == 0) | (has_zero & (product == 0))

    def mend() -> jax.Array:
        wide = jnp.promote_types(accumulator_dtype(x.dtype), accumulator_dtype(updates.dtype))
        mantissas, exponents = Extended.of(cast(updates, wide)).centred()
        product = reduced(mantissas, MUL)
        whole = Extended.of(product, reduced(jnp.where(updates == 0, 0, exponents), ADD))
        whole = whole.times(Extended.of(cast(x, wide))) if spec.reads_old else whole
        return lax.cond(
            is_right(product).all(),
            lambda: jnp.where(is_right(result), result, cast(whole.rounded(), x.dtype)),
            lambda: _by_sorting(spec, places, result, x, updates),
        )

    def unless_it_shrinks() -> jax.Array:
        return lax.cond(_only_shrinks(x if spec.reads_old else jnp.ones(()), updates), lambda: result, mend)

    return lax.cond(is_right(result).all(), lambda: result, unless_it_shrinks)


def _by_bounds(spec: Nest, places: Places, result: Any, x: Any, updates: Any) -> jax.Array:
    by_sorting = functools.partial(_by_sorting, spec, places, result, x, updates)
    return lax.cond(_stays_in_range(spec, places, x, updates), lambda: result, by_sorting)


def _after_backend(spec: Nest, flushes: bool, result: Any, x: Any, updates: Any, *indices: Any) -> Any:
    places, addressing = _places(spec, indices), spec.addressing
    if not flushes:
        return [_by_bounds(spec, places, result, x, updates)]
    count = volume(addressing.read, sizes := places.sizes(x))
    # The sum of a place's exponents must fit int32.
    most = volume(addressing.meeting, sizes) * jnp.finfo(updates.dtype).maxexp
    has_the_size = isinstance(count, int) and count >= FEWEST_BY_PARTS and most < 2**31
    may_pass_over_x = spec.is_blank or not _is_sparse(addressing, x, indices)
    method = _by_parts if has_the_size and may_pass_over_x else _by_bounds

    def mend(result: Any, x: Any, updates: Any, *indices: Any) -> jax.Array:
        return method(spec, _places(spec, indices), result, result if x is None else x, updates)

    is_plain = is_normal(_covering(places, result)).all()
    # An x that is not read need not be stored, and the result has its type.
    return [_mended_unless(is_plain, mend, result, x if spec.reads_old else None, updates, *indices)]


def _lower_scatter(ctx: Any, *operands: Any, spec: Nest, **params: Any) -> Any:
    by_backend = functools.partial(lower_operation, OPERATIONS[scatter_p], ctx, spec=spec, **params)
    (x, updates, *indices), addressing = ctx.avals_in, spec.addressing
    is_one_step = addressing.is_unique or 0 in addressing.sizes(x, indices).values()
    if spec.reduction is not MUL or is_one_step or not jnp.issubdtype(x.dtype, jnp.inexact):
        return by_backend(*operands)
    if spec.reads_old and _is_sparse(addressing, x, indices):  # keeping x for afterwards would copy all of it
        before = functools.partial(_before_backend, spec)
        safe = lower_with_xla(ctx.replace(avals_out=[x, updates]), before, operands)
        return by_backend(*safe, *operands[2:])
    flushes = (
        set(ctx.platforms or ctx.module_context.platforms) <= {"cpu", "tpu"}
        and not params["options"].interpret
        and jnp.issubdtype(x.dtype, jnp.floating)  # a complex number can lose one part alone
    )
    after = functools.partial(_after_backend, spec, flushes)
    ctx_after = ctx.replace(avals_in=[*ctx.avals_out, *ctx.avals_in])
    return lower_with_xla(ctx_after, after, [*by_backend(*operands), *operands])


mlir.register_lowering(scatter_p, _lower_scatter, cacheable=False)
