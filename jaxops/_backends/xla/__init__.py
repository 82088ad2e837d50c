"""Every operation in jax.lax: the lowering that always works."""

from jaxops._backends.xla import dense, pointers, rows, softmax, sparse

LOWERINGS = {
    "einsum": dense.contract,
    "unary_einsum": dense.unary,
    "gather": rows.gather,
    "row_ids": pointers.row_ids,
    "scatter": rows.scatter,
    "softmax": softmax.softmax,
    "sparse_einsum": sparse.contract,
}
