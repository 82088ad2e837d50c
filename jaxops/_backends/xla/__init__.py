"""Every operation in jax.lax: the lowering that always works."""

from jaxops._backends.xla import dense, rows, sparse

LOWERINGS = {
    "einsum": dense.contract,
    "gather": rows.gather,
    "scatter": rows.scatter,
    "sparse_einsum": sparse.contract,
}
