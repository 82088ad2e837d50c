"""`autotune`: time every backend on the operations of a function, and remember the winners."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.backend import BACKENDS
from jaxops._core.devices import default_device
from jaxops._core.dispatch import device_for
from jaxops._core.recording import recording
from jaxops._core.tuned_plans import collecting_plans
from jaxops._core.tuning_cache import tuning_cache
from jaxops._tools.autotune import plans
from jaxops._tools.autotune.check import random_array
from jaxops._tools.autotune.report import TunedPlan, Tuning
from jaxops._tools.autotune.timing import cache_entry, candidates_of, checked_in_place, race
from jaxops._tools.explain import target_of, with_static_arguments


def _is_abstract(array: Any) -> bool:
    return isinstance(array, jax.ShapeDtypeStruct)


def _stand_in(array: Any, seed: int) -> Any:
    """An argument of `fn` on its device. Abstract floats become random; other abstract arrays stay."""
    if not _is_abstract(array):
        return jnp.asarray(array) if isinstance(array, np.ndarray) else array
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    values = random_array(array.shape, array.dtype, seed)
    return values if array.sharding is None else jax.device_put(values, array.sharding)


def _tune_plans(lowered: Callable[[], Any], compile_whole: Callable[[], Any]) -> dict[str, TunedPlan]:
    jax.clear_caches()  # an einsum that was traced before would not be planned again
    with collecting_plans() as offered:
        lowered()
    try:
        return {
            key: plans.race_plans(key, x, compile_whole) for key, x in offered.items() if len(x.plans) > 1
        }
    finally:
        jax.clear_caches()  # or the last plan on trial would stay


def _tune(fn: Callable[..., Any], arrays: list[Any], device: str) -> Tuning:
    from tqdm import tqdm

    def lowered() -> Any:
        return jax.jit(lambda *arrays: fn(*arrays)).lower(*arrays)  # a new function has no cached lowering

    def compile_whole() -> Callable[[], Any]:
        return functools.partial(lowered().compile(), *arrays)

    arrays = [_stand_in(array, seed) for seed, array in enumerate(arrays)]
    can_run = not any(map(_is_abstract, arrays))
    cache, operations, saved = tuning_cache(), [], True
    tuned_plans = _tune_plans(lowered, compile_whole) if can_run else {}
    if tuned_plans:
        saved = cache.store({key: plans.cache_entry(plan) for key, plan in tuned_plans.items()})
        jax.clear_caches()
    with recording() as sightings:
        watched = lowered()
    if not sightings:
        summary = "There is nothing to tune: no operation in fn can reach a kernel. explain says why."
        return Tuning(
            f"Plans tuned on {device}: {len(tuned_plans)}." if tuned_plans else summary,
            (),
            (*tuned_plans.values(),),
        )
    if can_run:
        jax.block_until_ready(watched.compile()(*arrays))

    counts = [len(list(candidates_of(sighting))) for sighting in sightings.values()]
    try:
        with tqdm(
            total=sum(counts), desc="tuning", unit="candidate", leave=False, file=sys.stderr
        ) as progress:
            for key, sighting in sightings.items():
                # The caller's mesh and promotion rules are for fn, not for the tuner's own arrays.
                with jax.set_mesh(None), jax.numpy_dtype_promotion("standard"):
                    operation = race(sighting, progress.update)
                in_question = operation.winner and {sighting.backend, operation.winner.backend} != {"xla"}
                if can_run and in_question and len(operation.best()) > 1:
                    operation = checked_in_place(key, operation, compile_whole)
                if operation.winner:
                    saved &= cache.store({key: cache_entry(operation)})
                operations.append(operation)
                progress.update(sum(counts[: len(operations)]) - progress.n)
    finally:
        jax.clear_caches()  # functions that were jitted already choose again
    count = sum(operation.winner is not None for operation in operations)
    summary = f"Operations tuned on {device}: {count} of {len(operations)}."
    if count or tuned_plans:
        summary += f" Saved in {cache.path}" if saved else " The results last until this process ends."
    return Tuning(summary, tuple(operations), tuple(tuned_plans.values()))


def autotune(fn: Callable[..., Any], *args: Any) -> Tuning:
    """Time XLA and each backend's likeliest tiles on every operation in `fn(*args)`, and keep the winners.

    Before that, `fn` is timed under the planner's best few plans for each einsum of three or more operands.
    `fn` runs, so that the operations are timed on its real indices. A candidate that fails to compile, or
    disagrees with XLA, is reported and never chosen. Later compilations on this kind of device use the
    winners, in any process. Prints its report and returns it. Arguments are as for `explain`.

    >>> x, ids = jnp.ones((256, 256)), jnp.arange(8)
    >>> report = jaxops.autotune(jaxops.gather, x, ids)
    1. gather ...
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        raise TypeError("autotune runs fn, so call it outside jit, vmap and grad, and put those inside fn")
    target = target_of(default_device())  # an abstract mesh may name a GPU that is not here
    if isinstance(device := device_for(BACKENDS.values(), target), str):
        reason = device if target.gpu else f"jaxops uses XLA on {target.kind}"
        tuning = Tuning(f"There is nothing to tune: {reason}.")
    else:
        tuning = _tune(*with_static_arguments(fn, args), device.kind)
    print(tuning)
    return tuning
