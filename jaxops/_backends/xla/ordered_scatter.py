"""A scatter in jax.lax whose rounding is the same on every run, even where XLA would use atomics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.arrays import cast
from jaxops._ir.reductions import ADD, MAX, MIN, MUL, UPDATE, Reduction

CHUNK_ELEMENTS = 1 << 22
SCATTERS: dict[Reduction, Any] = {
    UPDATE: lax.scatter,
    ADD: lax.scatter_add,
    MUL: lax.scatter_mul,
    MIN: lax.scatter_min,
    MAX: lax.scatter_max,
}


def _scan_by_doubling(combine: Any, parts: tuple[jax.Array, jax.Array]) -> Any:
    """For a symbolic length, which `associative_scan` refuses. What wraps round stops at the first run."""

    def double(state: Any) -> Any:
        reach, parts = state
        return 2 * reach, combine([jnp.roll(part, reach, 0) for part in parts], parts)

    return lax.while_loop(lambda state: state[0] < parts[0].shape[0], double, (1, parts))[1]


def ordered_scatter(
    x: jax.Array,
    starts: jax.Array,
    rows: jax.Array,
    numbers: lax.ScatterDimensionNumbers,
    reduction: Reduction,
) -> jax.Array:
    """Add or multiply each of `rows` into x at its row of `starts`, dropping those that fall outside.

    The starts are sorted once. Chunk after chunk, a scan combines each run of equal starts, and only
    the end of a run is written, so no two writes meet.
    """
    combine, scatter = reduction.combine, SCATTERS[reduction]
    assert combine is not None
    count, columns = starts.shape
    is_fixed = isinstance(rows.size, int)
    chunk = min(count, max(CHUNK_ELEMENTS * count // rows.size, 1)) if is_fixed else count
    padding = -count % chunk
    *ordered, origin = lax.sort((*starts.T, lax.iota(jnp.int32, count)), is_stable=True, num_keys=columns)
    starts = jnp.pad(jnp.stack(ordered, -1), ((0, padding), (0, 0)), constant_values=-1)
    origin = jnp.pad(origin, (0, padding))

    def within_runs(earlier: Any, later: Any) -> Any:
        return earlier[0] | later[0], jnp.where(later[0], later[1], combine(earlier[1], later[1]))

    def step(x: jax.Array, entries: Any) -> tuple[jax.Array, None]:
        starts, origin = entries
        changes = (starts[1:] != starts[:-1]).any(-1)
        begins = jnp.append(True, changes).reshape(-1, *[1] * (rows.ndim - 1))
        scan: Any = lax.associative_scan if is_fixed else _scan_by_doubling
        _, totals = scan(within_runs, (begins, cast(rows[origin], x.dtype)))
        ends = jnp.where(jnp.append(changes, True)[:, None], starts, -1)
        return scatter(x, ends, totals, numbers, unique_indices=True, mode="drop"), None

    return lax.scan(step, x, (starts.reshape(-1, chunk, columns), origin.reshape(-1, chunk)))[0]
