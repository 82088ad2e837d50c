"""Hand arrays to each library that a baseline may use, wait for its work, and take its results back."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Library:
    copy_from_jax: Callable[[jax.Array], Any]
    to_jax: Callable[[Any], jax.Array]
    # Takes the result of the latest call, and returns once all calls are done.
    wait: Callable[[Any], Any]


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def share_the_gpu() -> None:
    """Call before JAX starts: it would take most of the memory, and leave none for the others."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _torch() -> Library | None:
    # By default its idle threads spin for 200 ms, which would slow down whatever is timed next.
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    import torch

    if not (torch.cuda.is_available() if on_gpu() else jax.default_backend() == "cpu"):
        return None
    if on_gpu():
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default

    def wait(_result: Any) -> None:
        if on_gpu():
            torch.cuda.synchronize()

    return Library(
        lambda array: torch.from_dlpack(array).clone(),
        lambda tensor: jnp.from_dlpack(tensor.detach().contiguous()),
        wait,
    )


def _cupy() -> Library | None:
    if not on_gpu():
        return None
    os.environ["CUPY_TF32"] = "1"  # read on import
    import cupy

    return Library(
        lambda array: cupy.from_dlpack(array).copy(),
        jnp.from_dlpack,
        lambda _result: cupy.cuda.runtime.deviceSynchronize(),
    )


def _numpy() -> Library | None:
    return Library(np.array, jnp.asarray, lambda _result: None) if jax.default_backend() == "cpu" else None


def _pytblis() -> Library | None:
    importlib.import_module("pytblis")  # here, so that no timed call pays for it
    return _numpy()


def _jax() -> Library:
    return Library(functools.partial(jax.device_put, may_alias=False), jnp.asarray, jax.block_until_ready)


_LOADERS = {"jax": _jax, "torch": _torch, "cupy": _cupy, "numpy": _numpy, "pytblis": _pytblis}


@functools.cache
def load_library(name: str) -> Library | None:
    """None where the library is not installed, or cannot run on JAX's device."""
    return _LOADERS[name]() if importlib.util.find_spec(name) else None
