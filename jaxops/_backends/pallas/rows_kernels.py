"""Gather and scatter for Hopper. The copy engine moves each row, with all of a program's rows in flight."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


class CopyPlan(NamedTuple):
    rows: int  # to a program
    row_shape: tuple[int, int]
    dtype: np.dtype  # of the rows that arrive
    widens: bool = False  # to float32, before they leave
    reduction: Any = None


def _own_rows(plan: CopyPlan) -> Any:
    return pl.ds(lax.axis_index("program") * plan.rows, plan.rows)


def _own_numbers(plan: CopyPlan, numbers: Any) -> list[Any]:
    """Each row's place in x, negative for padding. All are read before any copy, so that they overlap."""
    return [numbers[lax.axis_index("program"), row] for row in range(plan.rows)]


def gather_scratch(plan: CopyPlan) -> dict[str, Any]:
    return {
        "rows": plgpu.SMEM((plan.rows, *plan.row_shape), plan.dtype),
        "arrived": plgpu.Barrier(num_arrivals=plan.rows),
    }


def jaxops_gather_hopper(
    plan: CopyPlan, numbers: Any, fill: Any, x: Any, out: Any, rows: Any, arrived: Any
) -> None:
    def fetch(row: int, number: Any) -> None:
        lax.cond(
            number >= 0,
            lambda: plgpu.copy_gmem_to_smem(x.at[number], rows.at[row], arrived),
            lambda: plgpu.copy_gmem_to_smem(fill, rows.at[row], arrived),
        )

    for row, number in enumerate(_own_numbers(plan, numbers)):
        fetch(row, number)
    plgpu.barrier_wait(arrived)
    # A contiguous copy is not cut off at the array's end, so the last program sends only what it has.
    full, rest = divmod(out.shape[0], plan.rows)
    is_full = lax.axis_index("program") < full
    if full:
        pl.when(is_full)(lambda: plgpu.copy_smem_to_gmem(rows, out.at[_own_rows(plan)]))
    if rest:
        pl.when(~is_full)(lambda: plgpu.copy_smem_to_gmem(rows.at[:rest], out.at[full * plan.rows :]))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def scatter_scratch(plan: CopyPlan) -> dict[str, Any]:
    shape = (plan.rows, *plan.row_shape)
    return {
        "rows": plgpu.SMEM(shape, plan.dtype),
        "widened": plgpu.SMEM(shape, jnp.float32) if plan.widens else None,
        "arrived": plgpu.Barrier(),
    }


def jaxops_scatter_hopper(
    plan: CopyPlan, numbers: Any, updates: Any, x: Any, rows: Any, widened: Any, arrived: Any
) -> None:
    plgpu.copy_gmem_to_smem(updates.at[_own_rows(plan)], rows, arrived, oob_mode=plgpu.OOBFillMode.ZEROS)
    own = _own_numbers(plan, numbers)
    plgpu.barrier_wait(arrived)
    if widened is not None:
        widened[...] = rows[...].astype(jnp.float32)
        plgpu.commit_smem()
        rows = widened

    def send(row: int, number: Any) -> None:
        @pl.when(number >= 0)
        def _() -> None:
            plgpu.copy_smem_to_gmem(rows.at[row], x.at[number], reduction_op=plan.reduction)

    for row, number in enumerate(own):
        send(row, number)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
