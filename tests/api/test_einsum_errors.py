import re

import numpy as np
import pytest

import jaxops

A, B = np.ones((3, 4), "float32"), np.ones((5, 6), "float32")


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        (("ij,jk", A, B), {}, ValueError, 'einsum("ij,jk"): j is 4 in operand 0 but 5 in operand 1'),
        (("ij,jk", A), {}, ValueError, "names 2 operands but 1 was given, of shapes (3, 4)"),
        (("ijk", A), {}, ValueError, 'operand 0 has 3 labels, "ijk", but its shape is (3, 4)'),
        (("ii", A), {}, ValueError, "i is both 3 and 4 in operand 0"),
        (("ij->k", A), {}, ValueError, "k is in the output but in no operand"),
        (("...j,...k", A, B), {}, ValueError, 'axis -1 of "..." is 3 in operand 0 but 5 in operand 1'),
        (("i..j", A), {}, ValueError, 'operand 0 has a stray "."'),
        (("ij-ji", A), {}, ValueError, "'-' in operand 0 is not a label; the arrow is"),
        (("ij->j->i", A), {}, ValueError, "'-' in the output is not a label"),
        (("ij,j%", A, A), {}, ValueError, "'%' in operand 1 is not a label"),
        ((A, [0, 1], B, [1, 2]), {}, ValueError, "1 is 4 in operand 0 but 5 in operand 1"),
        ((A, B), {}, TypeError, "the first argument must be an equation"),
        ((A, [0, 1.5]), {}, TypeError, "must be integers, strings, tuples or ..., not 1.5"),
        (("i", [1, 2]), {}, TypeError, "operand 0 must be an array or a scalar, not list"),
        (("ij", A), {"alpha": A}, ValueError, "alpha must be a scalar, but its shape is (3, 4)"),
        (
            ("ij", A),
            {"addend": B},
            ValueError,
            "addend of shape (5, 6) does not broadcast to the result's, (3, 4)",
        ),
        (("ij", A), {"conj": [True, False]}, ValueError, "conj has 2 flags for 1 operands"),
        (("ij", A), {"precision": "best"}, ValueError, "precision must be None"),
        (("ij", A), {"optimize": "fast"}, ValueError, "optimize='fast' is unknown"),
        (("ij,ij,ij", A, A, A), {"optimize": [(0, 1)]}, ValueError, "leaves 2 operands uncontracted"),
        (("ij,ij", A, A), {"optimize": [(0, 2)]}, ValueError, "(0, 2) does not fit the 2 operands left"),
        (("ij", A), {"deterministic": "yes"}, TypeError, "deterministic must be True or False"),
    ],
)
def test_einsum_errors(args, kwargs, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jaxops.einsum(*args, **kwargs)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (A, B, "the summed axis is 4 in a but 5 in b"),
        (A[:, :1], B, "is 1 in a but 5 in b"),
        (2.0, B, "a is a scalar"),
        (np.ones((2, 3, 5)), np.ones((4, 5, 6)), r"batch axes of a and b .* \(2, 3, 5\) and \(4, 5, 6\)"),
    ],
)
def test_matmul_errors(a, b, message):
    with pytest.raises(ValueError, match=message):
        jaxops.matmul(a, b)
