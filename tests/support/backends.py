"""Run a function on a named backend, and make sure that this backend is what ran."""

import dataclasses
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.pallas.launch import hopper_refusal
from jaxops._core.backend import backends_for
from jaxops._core.devices import GPUS
from jaxops._tools.explain import sites, target_of, trace

# Relative to the largest expected magnitude: a few roundings of each dtype.
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "complex64": 1e-5}
# The backends that serve every operation, every dense contraction, and whatever is aligned and wide.
GENERAL = ("xla", "triton", "llvm")
DENSE = GENERAL
ALIGNED = (*GENERAL, "pallas")
_CALLS = {"triton": "triton_kernel_call", "pallas": "mosaic_gpu", "llvm": "jaxops_llvm"}


def has_gpu(capability=80):
    gpu = target_of(None).gpu
    return gpu is not None and gpu.compute_capability >= capability


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str

    @classmethod
    def or_skip(cls, name):
        if name == "triton" and not importlib.util.find_spec("triton"):
            pytest.skip("needs triton")
        if name == "pallas" and (
            refusal := hopper_refusal(target_of(None).gpu if has_gpu() else GPUS["H100"])
        ):
            pytest.skip(refusal)
        if name == "llvm" and has_gpu(0):
            pytest.skip("the default device is a GPU")
        return cls(name)

    @property
    def interpreted(self):
        return self.name in ("triton", "pallas") and not has_gpu()

    def options(self, **more):
        return jaxops.options(backend=self.name, interpret=self.interpreted, **more)

    def _serves(self, step):
        is_empty = 0 in step.decision.problem.sizes.values()  # an array, or the window that is written
        return self.name in ("xla", *backends_for(step.operation)) and not is_empty

    def run(self, fn, *args, precision="highest", reaches_kernel=True, **options):
        """Every step that this backend has a kernel for must use it, unless an array of that step is empty.

        `reaches_kernel` is False where that leaves no step. That is checked too.
        """
        with self.options(**options), jax.default_matmul_precision(precision):
            jitted = jax.jit(fn)
            steps = list(sites(*trace(jitted, args), target_of(None)))
            used = {step.decision.choice.backend for step in steps}
            assert self.name in used if reaches_kernel else used <= {"xla"}
            for step in filter(self._serves, steps):
                choice, problem = step.decision.choice, step.decision.problem
                assert choice.backend == self.name, f"{problem} ran on {choice.backend}: {choice.reason}"
            lowered = jitted.lower(*args)
            marker = "callback" if self.interpreted else _CALLS.get(self.name)
            assert marker is None or not reaches_kernel or marker in lowered.as_text()
            return jax.block_until_ready(lowered.compile()(*args))


def widened(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def assert_close(found, expected, tolerance=None, *, scale=None):
    """Compare pytrees, each leaf to the accuracy of its own dtype, relative to its largest expected value.

    Where terms cancel, rounding is relative to them and not to their sum: pass their magnitude as `scale`.
    """
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected):
        assert ours.shape == np.shape(theirs)
        if not jnp.issubdtype(ours.dtype, jnp.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        theirs = widened(theirs)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if scale is None else scale
        allowed = tolerance or TOLERANCES.get(ours.dtype.name, 1e-13)
        np.testing.assert_allclose(widened(ours), theirs, rtol=0, atol=allowed * largest)


def normal(rng, shape, dtype="float32"):
    values = rng.standard_normal(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    elif not jnp.issubdtype(dtype, jnp.floating):
        values = rng.integers(0, 4, shape) - jnp.issubdtype(dtype, jnp.signedinteger)
    return np.asarray(values).astype(jnp.dtype(dtype))


def shapes_of(equation, sizes):
    return [tuple(sizes[label] for label in term) for term in equation.split("->")[0].split(",")]


def operands_of(rng, equation, sizes, dtype="float32"):
    return [normal(rng, shape, dtype) for shape in shapes_of(equation, sizes)]


def abstract(shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)
