"""Every operation in jax.lax: the lowering that always works."""

from jaxops._backends.xla import dense, rows, sparse

LOWERINGS = {
    "einsum": dense.contract,
    "unary_einsum": dense.unary,
    "gather": rows.gather,
    "scatter": rows.scatter,
    "sparse_einsum": sparse.contract,
}
