"""Every operation in jax.lax: the lowering that always works."""

from jaxops._backends.xla import dense, pointers, rows, softmax, sparse
from jaxops._backends.xla.masks import with_masks

__all__ = ["LOWERINGS", "with_masks"]

LOWERINGS = {
    "einsum": dense.contract,
    "unary_einsum": dense.unary,
    "gather": rows.gather,
    "row_ids": pointers.row_ids,
    "scatter": rows.scatter,
    "softmax": softmax.softmax,
    "sparse_einsum": sparse.contract,
}
