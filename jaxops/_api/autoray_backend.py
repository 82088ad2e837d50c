"""What autoray, and so cotengra, finds as the backend "jaxops": our contractions, and else its "jax".

autoray takes every module name that begins with "jax" for a part of jax.numpy, so it cannot import jaxops
by itself. It has no hook for plugins either, so jaxops imports it where it is installed.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

from jaxops._api.einsum.api import einsum, matmul
from jaxops._api.einsum.by_axes import tensordot, transpose


def _register(autoray: Any) -> None:
    look_up = autoray.import_lib_fn

    # autoray has no public way for one backend to fall back on another.
    def look_up_or_fall_back(backend: str, name: str) -> Callable[..., Any]:
        try:
            return look_up(backend, name)
        except ImportError:
            if backend != "jaxops":
                raise
        autoray.register_function(backend, name, function := autoray.get_lib_fn("jax", name))
        return function

    autoray.import_lib_fn = look_up_or_fall_back
    for function in (einsum, matmul, tensordot, transpose):
        autoray.register_function("jaxops", function.__name__, function)
    # A generic version of these would be found first, and it does not know JAX's devices or keys.
    for name in ("from_numpy", "to_device", "random.array"):
        autoray.register_function("jaxops", name, functools.partial(autoray.do, name, like="jax"))


# A missing or incompatible autoray must not stop jaxops from loading.
with contextlib.suppress(ImportError, AttributeError):
    _register(importlib.import_module("autoray.autoray"))
