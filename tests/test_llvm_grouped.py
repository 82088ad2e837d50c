"""The CPU's kernels for rows that share matrices: their values, and their reach between guard pages."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.llvm.cpus import FAMILIES
from jaxops._backends.llvm.grouped import kernel
from jaxops._backends.llvm.grouped.blocks import Cut, blocks_of
from jaxops._backends.llvm.grouped.work import MATRIX, RIGHT, SCORE, Work
from tests.backends import Backend, abstract, assert_close, normal, widened
from tests.guarded import run_guarded
from tests.one_hot_oracle import EXAMPLES, Example
from tests.test_llvm_kernels import processor_for

SIZES = dict(zip("esdrtkiohjpv", (70, 9, 7, 3, 35, 2, 11, 19, 2, 3, 3, 2)))
EQUATIONS = {
    "edge_types": (*EXAMPLES["edge_types"], "float32"),
    "experts": ("tk,tkr,ti,rio->to", "-1--", "bfloat16"),
    "unpooled": ("tkr,ti,roi->kto", "1--", "float64"),
    "heads_with_gathered_scales": ("es,er,ed,s,eh,shi,rhio->dho", "111----", "complex64"),
    "scattered_features": ("er,es,jsi,iproj->poe", "11--", "float32"),
}


@pytest.fixture(autouse=True)
def llvm():
    return Backend.or_skip("llvm")


def in_one_step(example):
    return {"optimize": [tuple(range(len(example.classes)))]}


def is_grouped(operation):
    return operation.backend == "llvm" and "matrices" in operation.tiles


def run_grouped(llvm, fn, *arguments):
    with llvm.options():
        operations = jaxops.explain(fn, *arguments).operations
    assert all(is_grouped(operation) for operation in operations if operation.name == "sparse_einsum")
    return llvm.run(fn, *arguments)


@pytest.mark.parametrize("name", EQUATIONS)
def test_values_and_gradients(llvm, x64, rng, name):
    equation, kinds, dtype = EQUATIONS[name]
    example = Example.make(rng, equation, kinds, SIZES, dtype)
    expected = example.expected(example.indices, example.data)
    cotangent = normal(rng, expected.shape, dtype)
    both = functools.partial(example.value_and_gradients, **in_one_step(example))
    found = run_grouped(llvm, both, example.indices, example.data, cotangent)
    assert_close(found, (expected, example.expected_gradients(cotangent)))
