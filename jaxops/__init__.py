"""einsum, gather and scatter as JAX primitives that lower to GPU kernels."""

from jaxops._autotune.api import autotune
from jaxops._checkpoint import dots_saveable
from jaxops._einsum.api import einsum, matmul
from jaxops._einsum.one_hot import OneHot, one_hot
from jaxops._explain import ExplainedOperation, Explanation, explain
from jaxops._index.api import gather, gather_elements, gather_nd, scatter, scatter_elements, scatter_nd
from jaxops._index.numpy_style import at, getitem, setitem
from jaxops._index.segment import (
    segment_argmax,
    segment_argmin,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_sum,
)
from jaxops._runtime.options import options

__version__ = "0.1.0"

__all__ = [
    "ExplainedOperation",
    "Explanation",
    "OneHot",
    "at",
    "autotune",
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
    "setitem",
]
