"""The backends. Importing one loads no compiler but LLVM, whose handler a serialised executable needs."""

from jaxops._backends import llvm, pallas, triton, xla
from jaxops._core.backend import BACKENDS, FALLBACK, FALLBACKS

FALLBACKS[FALLBACK] = xla.BACKEND
BACKENDS.update(triton=triton.BACKEND, pallas=pallas.BACKEND, llvm=llvm.BACKEND)
