"""Gathers, scatters and segment reductions, over patterns of ids, widths of rows and graphs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting, total_bytes, with_gradient
from benchmarks.index_patterns import Ids, graphs, pattern_ids, scaled

# Rows for each width: 1 GiB of float32, except that narrow rows stop at 2^24.
ROWS = {1: 2**24, 3: 2**24, 100: 2**21, 128: 2**21, 4096: 2**16}
ROWS_PER_TARGET = 16
SKEWS = ("uniform", "sorted", "zipf", "single")


def _in_float32(run: Callable[..., Any]) -> Callable[..., Any]:
    """As jaxops accumulates. JAX's own 16-bit sums stop counting, in a gather's gradient too."""

    def widened(first: Any, ids: Any, *others: Any) -> Any:
        wide = [array.astype(jnp.float32) for array in (first, *others)]
        return run(wide[0], ids, *wide[1:]).astype(first.dtype)

    return widened


def _torch(run: Callable[..., Any]) -> Implementation:
    return Implementation(run, "torch", lambda first, ids, *others: (first, ids.long(), *others))


def _case(suite: str, name: str, ids: Ids, inputs: tuple[Input, ...], ours: Any, **baselines: Any) -> Case:
    rows = inputs[0]
    description = f"{ids.input.shape[0]:,} ids among {ids.targets:,}, rows of {rows.shape[1]:,} {rows.dtype}"
    name = f"{name}_{rows.shape[1]}_{rows.dtype}"
    return Case(suite, name, inputs, Implementation(ours), baselines, description=description)


def _torch_gather(x: Any, ids: Any) -> Any:
    import torch

    return torch.nn.functional.embedding(ids, x)


def gather_case(name: str, ids: Ids, width: int, dtype: str = "float32") -> Case:
    def take(x: Any, indices: Any) -> Any:
        return jnp.take(x, indices, axis=0, indices_are_sorted=ids.is_sorted)

    inputs = Input((ids.targets, width), dtype), ids.input
    ours = functools.partial(jaxops.gather, indices_are_sorted=ids.is_sorted)
    case = _case(
        "gather", name, ids, inputs, ours, jax=Implementation(_in_float32(take)), torch=_torch(_torch_gather)
    )
    # A table may have more rows than are read.
    table, indices, result = map(total_bytes, (*case.types, case.result))
    return dataclasses.replace(case, touched_bytes=min(table, result) + indices + result)


def _last_write_wins(x: Any, ids: Any, updates: Any) -> Any:
    last = jnp.full(len(x), -1).at[ids].max(jnp.arange(len(ids)))
    return jnp.where((last >= 0)[:, None], updates[last], x)


def _torch_scatter(reduction: str, x: Any, ids: Any, updates: Any) -> Any:
    if reduction == "add":
        return x.float().index_add(0, ids, updates.float()).to(x.dtype)
    if reduction == "update":
        return x.index_copy(0, ids, updates)
    return x.scatter_reduce(0, ids[:, None].expand_as(updates), updates, "amax")


def scatter_case(reduction: str, name: str, ids: Ids, width: int, dtype: str = "float32") -> Case:
    promises: dict[str, Any] = {"indices_are_sorted": ids.is_sorted, "unique_indices": ids.is_unique}

    def plain(x: Any, indices: Any, updates: Any) -> Any:
        return getattr(x.at[indices], reduction.replace("update", "set"))(updates, **promises)

    baselines = {
        "jax": Implementation(_in_float32(plain) if reduction == "add" else plain),
        "torch": _torch(functools.partial(_torch_scatter, reduction)),
    }
    if reduction == "update" and not ids.is_unique:  # neither library's own call says which write wins
        baselines = {"jax": Implementation(_last_write_wins)}
    inputs = Input((ids.targets, width), dtype), ids.input, Input((*ids.input.shape, width), dtype)
    ours = functools.partial(jaxops.scatter, reduction=reduction, **promises)
    return _case("scatter", f"{reduction}_{name}", ids, inputs, ours, **baselines)


def _jax_segments(reduction: str, count: int, is_sorted: bool, data: Any, ids: Any) -> Any:
    settings: dict[str, Any] = {"segment_ids": ids, "num_segments": count, "indices_are_sorted": is_sorted}
    if reduction == "mean":
        sizes = jax.ops.segment_sum(jnp.ones((len(data), 1), jnp.int32), **settings)
        return jax.ops.segment_sum(data, **settings) / jnp.maximum(sizes, 1)
    if reduction == "softmax":
        weights = jnp.exp(data - jax.ops.segment_max(jax.lax.stop_gradient(data), **settings)[ids])
        return weights / jax.ops.segment_sum(weights, **settings)[ids]
    if reduction == "argmax":
        leads = data == jax.ops.segment_max(data, **settings)[ids]
        rows = jnp.where(leads, jnp.arange(len(data), dtype=jnp.int32)[:, None], len(data))
        return jnp.minimum(jax.ops.segment_min(rows, **settings), len(data))
    return getattr(jax.ops, f"segment_{reduction}")(data, **settings)


def _torch_segments(reduction: str, count: int, data: Any, ids: Any) -> Any:
    def total(rows: Any) -> Any:
        return rows.new_zeros(count, rows.shape[1]).index_add_(0, ids, rows)

    def highest(rows: Any) -> Any:
        start = rows.new_full((count, rows.shape[1]), -float("inf"))
        return start.scatter_reduce_(0, ids[:, None].expand_as(rows), rows, "amax")

    if reduction == "max":
        return highest(data)
    wide = data.float()
    if reduction == "softmax":
        weights = (wide - highest(wide.detach()).index_select(0, ids)).exp()
        return (weights / total(weights).index_select(0, ids)).to(data.dtype)
    if reduction == "mean":
        return (total(wide) / total(wide.new_ones(len(wide), 1)).clamp(min=1)).to(data.dtype)
    return total(wide).to(data.dtype)


def segment_case(reduction: str, name: str, ids: Ids, width: int, dtype: str = "float32") -> Case:
    function = getattr(jaxops, f"segment_{reduction}")
    plain = functools.partial(_jax_segments, reduction, ids.targets, ids.is_sorted)
    return _case(
        "segments",
        f"{reduction}_{name}",
        ids,
        (Input((*ids.input.shape, width), dtype), ids.input),
        functools.partial(function, num_segments=ids.targets, indices_are_sorted=ids.is_sorted),
        jax=Implementation(plain if reduction in ("max", "argmax") else _in_float32(plain)),
        torch=_torch(functools.partial(_torch_segments, reduction, ids.targets)),
    )


def _deterministic(case: Case) -> Case:
    atomics = case.oracle
    flagged = dataclasses.replace(atomics, compiler_options={"xla_gpu_deterministic_ops": True})
    return dataclasses.replace(
        case,
        name=f"deterministic_{case.name}",
        jaxops=Implementation(functools.partial(case.jaxops.run, deterministic=True)),
        baselines={"flag": flagged, "atomics": dataclasses.replace(atomics, is_equivalent=False)},
    )


def _under_vmap(case: Case, members: int) -> Case:
    """Every member has ids of its own: the same ones, rotated."""

    def batched(argument: Input) -> Input:
        def rotations() -> Any:
            return np.stack([np.roll(argument.values(), member) for member in range(members)])

        return Input((members, *argument.shape), argument.dtype, rotations if argument.values else None)

    return Case(
        case.suite,
        f"vmap_{case.name}",
        tuple(map(batched, case.inputs)),
        Implementation(jax.vmap(case.jaxops.run)),
        {"jax": Implementation(jax.vmap(case.oracle.run))},
        description=f"{members} times {case.description}",
    )


def _gradient(case: Case) -> Case:
    return with_gradient(case, [at for at, argument in enumerate(case.inputs) if argument.values is None])


def _pattern_cases(scale: float) -> Iterator[Case]:
    def rows(pattern: str, width: int = 128, share: float = 1) -> tuple[str, Ids, int]:
        count = scaled(ROWS[width], scale * share)
        targets = count if pattern == "unique" else scaled(count, 1 / ROWS_PER_TARGET)
        return pattern, pattern_ids(pattern, (count,), targets), width

    for width in ROWS:
        yield gather_case(*rows("uniform", width))
        yield segment_case("sum", *rows("sorted", width))
        yield _deterministic(segment_case("sum", *rows("uniform", width)))
    for pattern in SKEWS:
        yield _gradient(gather_case(*rows(pattern)))
        yield scatter_case("add", *rows(pattern))
        yield segment_case("sum", *rows(pattern), "bfloat16")
    for pattern in ("zipf", "single"):
        yield scatter_case("add", *rows(pattern, 1))
        yield scatter_case("max", *rows(pattern))
        yield _deterministic(segment_case("sum", *rows(pattern)))
    yield _gradient(_deterministic(gather_case(*rows("uniform"))))
    yield segment_case("sum", *rows("sorted_zipf"))
    yield scatter_case("update", *rows("unique"))
    yield scatter_case("update", *rows("zipf", 100))
    yield _gradient(scatter_case("add", *rows("uniform", 3)))
    for reduction in ("mean", "max", "softmax"):
        yield segment_case(reduction, *rows("uniform"))
        yield segment_case(reduction, *rows("sorted_zipf", 3))
        yield _gradient(segment_case(reduction, *rows("sorted")))
    yield _under_vmap(_gradient(gather_case(*rows("uniform", share=1 / 16))), 16)
    yield _under_vmap(segment_case("sum", *rows("zipf", 3, share=1 / 16)), 16)


def _model_cases(setting: Setting) -> Iterator[Case]:
    for graph in graphs(setting):
        yield segment_case("sum", graph.name, graph.src, 128)
        yield _gradient(gather_case(graph.name, graph.dst, 128))
        yield segment_case("softmax", graph.name, graph.dst, 8)  # attention with 8 heads

    def ids(pattern: str, count: int, targets: int) -> Ids:
        return pattern_ids(pattern, (scaled(count, setting.scale),), scaled(targets, setting.scale))

    embedding = gather_case("llama_embedding", ids("zipf", 32_768, 128_256), 4096, "bfloat16")
    yield from (embedding, _gradient(embedding))
    # Each of 8,192 tokens goes to its experts, and their answers are summed back.
    yield gather_case("mixtral_dispatch", ids("uniform", 2 * 8192, 8192), 4096, "bfloat16")
    yield segment_case("sum", "deepseek_combine", ids("uniform", 8 * 8192, 8192), 7168, "bfloat16")


def cases(setting: Setting) -> Iterator[Case]:
    yield from _pattern_cases(setting.scale)
    yield from _model_cases(setting)
