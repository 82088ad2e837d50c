"""einsum, gather and scatter as JAX primitives that lower to GPU and CPU kernels."""

import jaxops._backends as _backends  # noqa: F401  (registers them)
from jaxops._api import autoray_backend as _autoray_backend  # noqa: F401  (registers itself)
from jaxops._api.einsum.api import einsum, matmul
from jaxops._api.einsum.by_axes import dot_general, tensordot, transpose
from jaxops._api.indexing.api import gather, gather_elements, gather_nd, scatter, scatter_elements, scatter_nd
from jaxops._api.indexing.at import at
from jaxops._api.indexing.numpy_style import getitem, setitem
from jaxops._api.operands.coo import COO
from jaxops._api.operands.one_hot import OneHot, one_hot
from jaxops._api.operands.sparse import coo
from jaxops._api.segments.api import (
    segment_argmax,
    segment_argmin,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_sum,
    segment_var,
)
from jaxops._core.options import options
from jaxops._ops import taylor as _taylor  # noqa: F401  (registers the rules for jet)
from jaxops._ops.index import derivatives as _derivatives  # noqa: F401  (registers the scatter's JVP)
from jaxops._ops.index import products as _products  # noqa: F401  (registers the scatter's lowering)
from jaxops._rewrite.api import accelerate
from jaxops._tools import trials as _trials  # noqa: F401  (registers itself)
from jaxops._tools.autotune.api import autotune
from jaxops._tools.checkpoint import dots_saveable
from jaxops._tools.explain import ExplainedOperation, ExplainedRewrite, Explanation, explain

__version__ = "0.3.0"


__all__ = [
    "COO",
    "ExplainedOperation",
    "ExplainedRewrite",
    "Explanation",
    "OneHot",
    "accelerate",
    "at",
    "autotune",
    "coo",
    "dot_general",
    "dots_saveable",
    "einsum",
    "explain",
    "gather",
    "gather_elements",
    "gather_nd",
    "getitem",
    "matmul",
    "one_hot",
    "options",
    "scatter",
    "scatter_elements",
    "scatter_nd",
    "segment_argmax",
    "segment_argmin",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_sum",
    "segment_var",
    "setitem",
    "tensordot",
    "transpose",
]
