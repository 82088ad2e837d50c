"""One case of each kernel, for the stages that check repeatability, 64-bit offsets and memory accesses."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks.case import Case
from benchmarks.einsum_case import einsum_case
from benchmarks.index_patterns import pattern_ids
from benchmarks.workloads.indexing import gather_case, scatter_case, segment_case


class KernelCase(NamedTuple):
    backend: str
    # Takes a count, and returns a case whose largest array has at least that many elements.
    build: Callable[[int], Case]
    # Whether this kernel is the one that runs under deterministic=True.
    deterministic: bool = True


def _einsum(equation: str, long_label: str, sizes: Mapping[str, int], dtype: str) -> Callable[[int], Case]:
    terms = [term for term in equation.replace("->", ",").split(",") if long_label in term]
    row = max(math.prod(sizes[label] for label in term if label != long_label) for term in terms)
    return lambda elements: einsum_case(
        "kernels", equation, equation, {**sizes, long_label: elements // row + 1}, dtype
    )


def _rows(build: Callable[..., Case], pattern: str, rows_per_target: int = 1) -> Callable[[int], Case]:
    """With one row for each target, the offsets on both sides grow with the count."""

    def of_size(elements: int) -> Case:
        count = elements // 100 + 1
        return build(pattern, pattern_ids(pattern, (count,), -(-count // rows_per_target)), 100, "bfloat16")

    return of_size


_add, _max = (functools.partial(scatter_case, reduction) for reduction in ("add", "max"))

# Extents that no tile divides, so that the masks are at work.
KERNEL_CASES = {
    "contract_tensor_cores": KernelCase(
        "triton", _einsum("abc,bd->adc", "a", {"b": 40, "c": 72, "d": 40}, "bfloat16")
    ),
    "contract_multiply_add": KernelCase(
        "triton", _einsum("bij,bjk->bik", "b", {"i": 3, "j": 3, "k": 3}, "float16")
    ),
    "contract_split_sum": KernelCase("triton", _einsum("ki,kj->ij", "k", {"i": 40, "j": 24}, "float32")),
    "gather": KernelCase("triton", _rows(gather_case, "uniform")),
    "scatter_unique": KernelCase("triton", _rows(_add, "unique")),
    "scatter_last_write": KernelCase("triton", _rows(functools.partial(scatter_case, "update"), "zipf")),
    "scatter_atomic_add": KernelCase("triton", _rows(_add, "zipf"), deterministic=False),
    "scatter_atomic_max": KernelCase("triton", _rows(_max, "zipf")),
    "scatter_sorted": KernelCase("triton", _rows(_add, "sorted_zipf")),
    "scatter_through_a_sort": KernelCase("triton", _rows(_add, "zipf")),
    "scatter_sorted_pairs": KernelCase(
        "triton", _rows(functools.partial(segment_case, "softmax"), "sorted_zipf", rows_per_target=16)
    ),
}
