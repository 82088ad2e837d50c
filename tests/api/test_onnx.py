"""ONNX's own node tests for the operators that jaxops spells."""

import functools
import importlib
import warnings

import pytest

import jaxops
from tests.support.backends import assert_close

onnx = pytest.importorskip("onnx")


def scatter_with(function):
    return lambda *args, reduction="none", **rest: function(
        *args, reduction=reduction.replace("none", "update"), **rest
    )


OPERATORS = {
    "Gather": jaxops.gather,
    "GatherElements": jaxops.gather_elements,
    "GatherND": jaxops.gather_nd,
    "ScatterElements": scatter_with(jaxops.scatter_elements),
    "ScatterND": scatter_with(jaxops.scatter_nd),
    "Einsum": lambda *operands, equation: jaxops.einsum(equation, *operands),
    "MatMul": jaxops.matmul,
}


@functools.cache
def node_cases():
    """Importing a generator runs it. `collect_testcases` would run those of every operator, for 10 s."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):  # ONNX's generators overflow on purpose
        for operator in OPERATORS:
            importlib.import_module(f"{node.__name__}.{operator.lower()}")
    return [case for case in node._NodeTestCases if len(case.model.graph.node) == 1]


@pytest.mark.sample(triton=2, llvm=3)
@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(backend, x64, operator):
    cases = [case for case in node_cases() if case.model.graph.node[0].op_type == operator]
    assert cases
    for case in cases:
        values = {
            item.name: onnx.helper.get_attribute_value(item) for item in case.model.graph.node[0].attribute
        }
        attributes = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()
        }
        ((inputs, (expected,)),) = case.data_sets
        call = functools.partial(OPERATORS[operator], **attributes)
        is_unary_kernel = backend.name == "llvm" and inputs[0].ndim > 0
        found = backend.run(call, *inputs, reaches_kernel=len(inputs) > 1 or is_unary_kernel)
        assert found.dtype == expected.dtype, case.name
        assert_close(found, expected)
