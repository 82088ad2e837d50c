"""einsum, gather and scatter as JAX primitives that lower to GPU kernels."""

from jaxops._einsum.api import einsum, matmul
from jaxops._explain import ExplainedOperation, Explanation, explain
from jaxops._runtime.options import options

__version__ = "0.1.0"

__all__ = ["ExplainedOperation", "Explanation", "einsum", "explain", "matmul", "options"]
