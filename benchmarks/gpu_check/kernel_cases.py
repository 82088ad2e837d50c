"""One case of each kernel, for the stages that check repeatability, 64-bit offsets and memory accesses."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks.case import Case, Implementation, with_gradient
from benchmarks.einsum_case import einsum_case
from benchmarks.gpu_check import einsum_cases
from benchmarks.index_patterns import Ids, pattern_ids
from benchmarks.workloads.indexing import gather_case, scatter_case, segment_case
from benchmarks.workloads.one_hot import embedding_bag_case, experts_case, sparse_dense_case


class KernelCase(NamedTuple):
    backend: str
    # Takes a count, and returns a case whose largest array has at least that many elements.
    build: Callable[[int], Case]
    # Whether this kernel is the one that runs under deterministic=True.
    deterministic: bool = True
    # A limit on the count in a rehearsal, for the kernels whose work far exceeds their largest array.
    most_rehearsed: int = 1 << 31


def _einsum(equation: str, long_label: str, sizes: Mapping[str, int], dtype: str) -> Callable[[int], Case]:
    terms = [term for term in equation.replace("->", ",").split(",") if long_label in term]
    row = max(math.prod(sizes[label] for label in term if label != long_label) for term in terms)
    return lambda elements: einsum_case(
        "kernels", equation, equation, {**sizes, long_label: elements // row + 1}, dtype
    )


def _rows(
    build: Callable[..., Case], pattern: str, rows_per_target: int = 1, width: int = 100
) -> Callable[[int], Case]:
    """With one row for each target, the offsets on both sides grow with the count."""

    def of_size(elements: int) -> Case:
        count = elements // width + 1
        return build(pattern, pattern_ids(pattern, (count,), -(-count // rows_per_target)), width, "bfloat16")

    return of_size


def _bags(elements: int) -> Case:
    rows = elements // 100 + 1
    return embedding_bag_case("bags", pattern_ids("uniform", (rows // 6 + 1, 3), rows), 100, "bfloat16")


def _edges(name: str, targets: Ids, width: int, dtype: str) -> Case:
    sources = pattern_ids("uniform", targets.input.shape, targets.targets, seed=1)
    return _in_one_step(sparse_dense_case(name, targets, sources, width, dtype))


def _experts(elements: int) -> Case:
    return _in_one_step(experts_case("few", pattern_ids("zipf", (elements // 72 + 1, 2), 3), 72, 24))


def _gradient(build: Callable[[int], Case], argument: int) -> Callable[[int], Case]:
    """The gradient alone, for one argument."""

    def alone(way: Implementation) -> Implementation:
        return dataclasses.replace(way, run=lambda *arguments: way.run(*arguments)[1])

    def of_size(elements: int) -> Case:
        case = with_gradient(build(elements), [argument])
        return dataclasses.replace(case, jaxops=alone(case.jaxops), baselines={"jax": alone(case.oracle)})

    return of_size


def _in_one_step(case: Case) -> Case:
    """At some sizes the planner would go round the kernel."""
    path = [tuple(range(len(case.inputs)))]
    return dataclasses.replace(case, jaxops=Implementation(functools.partial(case.jaxops.run, optimize=path)))


_add, _max = (functools.partial(scatter_case, reduction) for reduction in ("add", "max"))
_dense = functools.partial(functools.partial, einsum_cases.dense_product)
_pooling = functools.partial(functools.partial, einsum_cases.pooling)
_gated = functools.partial(functools.partial, einsum_cases.gated)
_coupled = functools.partial(functools.partial, einsum_cases.coupled)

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
    "scatter_sorted_positions": KernelCase(
        "triton", _rows(functools.partial(segment_case, "argmax"), "zipf", rows_per_target=16)
    ),
    "products": KernelCase("triton", _bags),
    "products_atomic": KernelCase("triton", _rows(_edges, "zipf"), deterministic=False),
    "products_sorted": KernelCase("triton", _rows(_edges, "sorted_zipf")),
    "products_through_a_sort": KernelCase("triton", _rows(_edges, "zipf")),
    "grouped_rows_atomic": KernelCase("triton", _experts, deterministic=False),
    "grouped_rows_sorted": KernelCase("triton", _experts),
    "grouped_rows_scores": KernelCase("triton", _gradient(_experts, 0)),
    "grouped_matrices": KernelCase("triton", _gradient(_experts, 3)),
    "many_arrays_stores": KernelCase("triton", einsum_cases.many_stored),
    "many_arrays_atomic": KernelCase("triton", einsum_cases.many_scattered, deterministic=False),
    "many_arrays_sorted": KernelCase("triton", einsum_cases.many_scattered),
    "many_arrays_grouped": KernelCase("triton", einsum_cases.many_grouped),
    "scored_tiles": KernelCase("triton", _dense("add", "max", 24), most_rehearsed=1 << 12),
    "scored_tiles_ties": KernelCase("triton", _gradient(_dense("add", "min", 21), 0), most_rehearsed=1),
    "scored_tiles_exponentials": KernelCase(
        "triton", _gradient(_dense("mul", "logsumexp", 24), 0), most_rehearsed=1
    ),
    "scored_bags": KernelCase("triton", einsum_cases.highest_of_bags),
    "scored_atomic": KernelCase("triton", _pooling("max", "zipf")),
    "scored_sorted": KernelCase("triton", _pooling("max", "sorted_zipf")),
    "scored_atomic_ties": KernelCase("triton", _gradient(_pooling("max", "zipf"), 2), deterministic=False),
    "scored_sorted_exponentials": KernelCase("triton", _gradient(_pooling("logsumexp", "sorted_zipf"), 2)),
    "join_atomic": KernelCase("triton", einsum_cases.two_hops, deterministic=False, most_rehearsed=1),
    "join_sorted": KernelCase("triton", einsum_cases.two_hops, most_rehearsed=1),
    "function_atomic": KernelCase("triton", _gated("zipf"), deterministic=False),
    "function_sorted": KernelCase("triton", _gated("sorted_zipf")),
    "function_stores": KernelCase("triton", _gradient(_gated("zipf"), 3)),
    "shared_cotangents_atomic": KernelCase("triton", _gradient(_gated("zipf"), 2), deterministic=False),
    "shared_cotangents_sorted": KernelCase("triton", _gradient(_gated("zipf"), 2)),
    "table_atomic": KernelCase("triton", _coupled("zipf"), deterministic=False),
    "table_runs_atomic": KernelCase("triton", _coupled("sorted_zipf"), deterministic=False),
    "table_sorted": KernelCase("triton", _coupled("sorted_zipf")),
    "table_through_a_sort": KernelCase("triton", _gradient(_coupled("zipf"), 3)),
    "table_coefficients": KernelCase("triton", _gradient(_coupled("zipf"), 2)),
    "table_sums_of_lanes": KernelCase("triton", _gradient(_coupled("zipf"), 4)),
    "table_stores": KernelCase("triton", _gradient(_coupled("zipf"), 5)),
    "hopper_contract": KernelCase(
        "pallas", _einsum("abc,bd->adc", "a", {"b": 80, "c": 80, "d": 80}, "bfloat16")
    ),
    "hopper_contract_tf32": KernelCase(
        "pallas", _einsum("abc,bd->adc", "a", {"b": 40, "c": 72, "d": 40}, "float32")
    ),
    "hopper_gather": KernelCase("pallas", _rows(gather_case, "uniform", width=192)),
    "hopper_scatter": KernelCase(
        "pallas", _rows(functools.partial(scatter_case, "update"), "zipf", width=192)
    ),
    "hopper_scatter_add": KernelCase("pallas", _rows(_add, "zipf", width=192), deterministic=False),
}
