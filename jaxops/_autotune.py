"""`autotune`: time every backend on the operations of a function, and remember the winners."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._explain import target_of, with_static_arguments
from jaxops._runtime.device import default_device
from jaxops._runtime.dispatch import device_obstacle
from jaxops._runtime.measure import Timed, time_in_turn
from jaxops._runtime.operation import Problem
from jaxops._runtime.precision import Arithmetic, kernel_arithmetic
from jaxops._runtime.primitive import OPERATIONS, bind
from jaxops._runtime.recording import Sighting, recording
from jaxops._runtime.tuning_cache import Tuned, tuning_cache

TILINGS_TRIED = 8  # for each backend
ROUNDS = 5
MARGIN = 1.03  # a smaller lead over XLA is noise
SUM_TOLERANCE = 1e-3  # what a long float32 sum's order can change


class Candidate(NamedTuple):
    """One backend with one set of tiles: its time, or why it has none."""

    backend: str
    tiles: str | None = None
    microseconds: float | None = None
    fault: str | None = None

    def __str__(self) -> str:
        return self.backend if self.tiles is None else f"{self.backend} [{self.tiles}]"


@dataclasses.dataclass(frozen=True)
class TunedOperation:
    """`winner` is None where the operation was not tuned, and `note` then says why."""

    name: str
    plan: str
    candidates: tuple[Candidate, ...] = ()
    winner: Candidate | None = None
    note: str = ""

    def best(self) -> dict[str, Candidate]:
        """Each backend's fastest right candidate."""
        timed = sorted((each for each in self.candidates if each.microseconds), key=_time)
        return {each.backend: each for each in reversed(timed)}

    def __str__(self) -> str:
        lines = [f"{self.name} {self.plan}"]
        best = self.best()
        for each in sorted(best.values(), key=_time):
            verdict, speed = "chosen" if each == self.winner else "", _time(best["xla"]) / _time(each)
            row = f"{verdict:6}  {each.backend:6} {_time(each):9.1f} us  {speed:5.2f}x XLA's speed"
            lines.append(f"{row}  {each.tiles}" if each.tiles else row)
        lines += [self.note] * bool(self.note)
        lines += [f"rejected {each}: {each.fault}" for each in self.candidates if each.fault]
        return "\n   ".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    summary: str
    operations: tuple[TunedOperation, ...] = ()

    def __str__(self) -> str:
        return "\n".join([*(f"{n}. {each}" for n, each in enumerate(self.operations, 1)), self.summary])

    def __repr__(self) -> str:
        # A notebook shows a cell's last value, and the report has been printed already.
        return f"<Tuning of {len(self.operations)} operations>"


def _time(candidate: Candidate) -> float:
    assert candidate.microseconds is not None
    return candidate.microseconds


def _microseconds(calls: dict[Any, Callable[[], Any]]) -> dict[Any, float]:
    timings = time_in_turn({name: Timed(call, jax.block_until_ready) for name, call in calls.items()}, ROUNDS)
    return {name: 1e3 * timing.median_ms for name, timing in timings.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _random(shape: tuple[int, ...], dtype: np.dtype, seed: int, in_eighths: bool = False) -> jax.Array:
    values = jax.random.normal(jax.random.key(seed), shape)
    return (jnp.round(8 * values) / 8 if in_eighths else values).astype(dtype)


def _stand_in(array: Any, seed: int) -> Any:
    """An argument of `fn` on its device. Abstract floats become random; other abstract arrays stay."""
    if not _is_abstract(array):
        return jnp.asarray(array) if isinstance(array, np.ndarray) else array
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    values = _random(array.shape, array.dtype, seed)
    return values if array.sharding is None else jax.device_put(values, array.sharding)


def _operands(sighting: Sighting) -> list[jax.Array]:
    """The real indices, and random floats.

    Skewed indices make a few sums far longer than the rest, and their rounding would pass for a fault.
    Eighths add up exactly. Factors that must be multiplied in full keep every bit, so that a loss shows.
    """
    problem = sighting.problem
    if hasattr(problem.spec, "precision"):
        in_eighths = bool(sighting.values) and _tolerance(problem) > SUM_TOLERANCE
    else:
        in_eighths = getattr(problem.spec, "reduction", None) == "add"
    return [
        jnp.asarray(sighting.values[at]) if at in sighting.values else _random(*array, at, in_eighths)
        for at, array in enumerate(problem.operands)
    ]


def _tolerance(problem: Problem) -> float:
    """Eight roundings of a 16-bit result or of TF32 factors; else what a long sum's order can change."""
    spec, dtype = problem.spec, problem.result.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        return 0
    roundings = [float(jnp.finfo(dtype).eps)]
    if precision := getattr(spec, "precision", None):
        floats = [each for each in problem.dtypes[:-1] if jnp.issubdtype(each, jnp.floating)]
        if isinstance(arithmetic := kernel_arithmetic(precision, floats, dtype), Arithmetic):
            roundings.append(
                float(jnp.finfo("float16" if arithmetic.mode == "tf32" else arithmetic.dtype).eps)
            )
    elif getattr(spec, "reduction", "update") in ("update", "min", "max"):
        return 0
    return max(8 * max(roundings), 1e-9 if max(roundings) < 1e-15 else SUM_TOLERANCE)


@functools.partial(jax.jit, static_argnums=2)
def _disagreements(found: jax.Array, expected: jax.Array, tolerance: float) -> jax.Array:
    if not tolerance:
        return jnp.sum((found != expected) & ((found == found) | (expected == expected)))
    found, expected = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (found, expected))
    counted = jnp.isfinite(expected) & (expected != 0)
    typical = jnp.nan_to_num(jnp.mean(jnp.abs(expected), where=counted))
    return jnp.sum(~jnp.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True))


def _candidates(sighting: Sighting) -> Iterator[Candidate]:
    """XLA first. A kernel offers only tiles that keep the problem's precision and determinism."""
    yield Candidate("xla")
    for backend, kernel in sighting.operation.kernels.items():
        if not kernel.declines(sighting.problem, sighting.gpu):
            tilings = dict.fromkeys(map(str, kernel.tilings(sighting.problem, sighting.gpu)))
            yield from (Candidate(backend, tiles) for tiles in list(tilings)[:TILINGS_TRIED])


def _compiled(sighting: Sighting, candidate: Candidate, operands: Sequence[Any]) -> Callable[[], Any]:
    (primitive,) = (primitive for primitive, each in OPERATIONS.items() if each is sighting.operation)
    options = dataclasses.replace(sighting.options, backend=candidate.backend, tiles=candidate.tiles)
    run = jax.jit(lambda *operands: bind(primitive, operands, sighting.problem.spec, options))
    return functools.partial(run.lower(*operands).compile(), *operands)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _fault(call: Callable[[], Any], expected: jax.Array, tolerance: float) -> str | None:
    # The result may get the memory of the last right one, which would hide what a kernel leaves unwritten.
    jax.block_until_ready(jnp.full_like(expected, 113))
    wrong = int(_disagreements(call(), expected, tolerance))
    return f"{wrong:,} of its {expected.size:,} values disagree with XLA's" if wrong else None


def _why_untimeable(sighting: Sighting) -> str | None:
    return "interpret=True would time the interpreter" if sighting.options.interpret else None


def _race(sighting: Sighting, advance: Callable[[], Any]) -> TunedOperation:
    problem, candidates = sighting.problem, list(_candidates(sighting))
    untuned = TunedOperation(sighting.operation.name, str(problem))
    if len(candidates) == 1:
        return dataclasses.replace(untuned, note="not tuned: no kernel serves it, and explain says why")
    if len(sighting.values) < len(sighting.needed):
        return dataclasses.replace(untuned, note="not tuned: its speed depends on indices, and it met none")
    if reason := _why_untimeable(sighting):
        return dataclasses.replace(untuned, note=f"not tuned: {reason}")
    try:
        operands = _operands(sighting)
        calls = {candidates[0]: _compiled(sighting, candidates[0], operands)}
        expected = jax.block_until_ready(calls[candidates[0]]())
    except Exception as error:  # most often for lack of memory
        note = f"not tuned: XLA gave nothing to check against ({_first_line(error)})"
        return dataclasses.replace(untuned, note=note)
    rejected = []
    for candidate in candidates[1:]:
        advance()
        try:
            call = _compiled(sighting, candidate, operands)
            fault = _fault(call, expected, _tolerance(problem))
        except Exception as error:  # compilers fail in every way
            fault = _first_line(error)
        if fault:
            rejected.append(candidate._replace(fault=fault))
        else:
            calls[candidate] = call
    timed = [each._replace(microseconds=time) for each, time in _microseconds(calls).items()]
    winner = min(timed, key=lambda each: _time(each) * (1 if each.backend == "xla" else MARGIN))
    return dataclasses.replace(untuned, candidates=(*timed, *rejected), winner=winner)


def _entry(operation: TunedOperation) -> Tuned:
    assert operation.winner is not None
    best = sorted(operation.best().values(), key=_time)
    tiles = {each.backend: each.tiles for each in best if each.tiles}
    return Tuned(operation.winner.backend, tiles, {each.backend: round(_time(each), 2) for each in best})


def _checked_in_place(
    key: str, operation: TunedOperation, compile_whole: Callable[[], Any]
) -> TunedOperation:
    """XLA can fuse its own lowering with the neighbours, so a kernel that displaces it must win there too."""
    fused = dataclasses.replace(operation, winner=operation.best()["xla"])
    entries, calls = tuning_cache().entries, {}
    earlier = entries.get(key)
    try:
        for name, outcome in {"kernel": operation, "xla": fused}.items():
            entries[key] = _entry(outcome)
            calls[name] = compile_whole()
        times = _microseconds(calls)
    except Exception as error:
        note = f"{operation.winner} is faster alone, but the function failed with it ({_first_line(error)})"
        return dataclasses.replace(fused, note=note)
    finally:  # an interrupt must not leave a trial in force
        del entries[key]
        entries |= {key: earlier} if earlier else {}
    if times["kernel"] <= times["xla"]:
        return operation
    slowdown = times["kernel"] / times["xla"]
    note = f"{operation.winner} is faster alone, but the function takes {slowdown:.2f} times as long with it"
    return dataclasses.replace(fused, note=note)


def autotune(fn: Callable[..., Any], *args: Any) -> Tuning:
    """Time XLA and each backend's likeliest tiles on every operation in `fn(*args)`, and keep the winners.

    `fn` runs, so that the operations are timed on its real indices. A candidate that fails to compile, or
    disagrees with XLA, is reported and never chosen. Later compilations on this kind of GPU use the
    winners, in any process. Prints its report and returns it. Arguments are as for `explain`.

    >>> x = jnp.ones((256, 256), "bfloat16")
    >>> report = jaxops.autotune(jax.grad(lambda x: jaxops.matmul(x, x).sum()), x)
    There is nothing to tune: jaxops uses XLA on cpu.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        raise TypeError("autotune runs fn, so call it outside jit, vmap and grad, and put those inside fn")
    target = target_of(default_device())  # an abstract mesh may name a GPU that is not here
    if target.platform != "cuda" or target.gpu is None:
        tuning = Tuning(f"There is nothing to tune: jaxops uses XLA on {target.kind}.")
    elif obstacle := device_obstacle(target):
        tuning = Tuning(f"There is nothing to tune: {obstacle}.")
    else:
        tuning = _tune(*with_static_arguments(fn, args), target.kind)
    print(tuning)
    return tuning


def _tune(fn: Callable[..., Any], arrays: list[Any], device: str) -> Tuning:
    from tqdm import tqdm

    def lowered() -> Any:
        return jax.jit(lambda *arrays: fn(*arrays)).lower(*arrays)  # a new function has no cached lowering

    def compile_whole() -> Callable[[], Any]:
        return functools.partial(lowered().compile(), *arrays)

    arrays = [_stand_in(array, seed) for seed, array in enumerate(arrays)]
    can_run = not any(map(_is_abstract, arrays))
    with recording() as sightings:
        watched = lowered()
    if not sightings:
        return Tuning("There is nothing to tune: no operation in fn can reach a kernel. explain says why.")
    if can_run:
        jax.block_until_ready(watched.compile()(*arrays))

    cache, operations, saved = tuning_cache(), [], True
    counts = [len(list(_candidates(sighting))) for sighting in sightings.values()]
    try:
        with tqdm(
            total=sum(counts), desc="tuning", unit="candidate", leave=False, file=sys.stderr
        ) as progress:
            for key, sighting in sightings.items():
                # The caller's mesh and promotion rules are for fn, not for the tuner's own arrays.
                with jax.set_mesh(None), jax.numpy_dtype_promotion("standard"):
                    operation = _race(sighting, progress.update)
                if can_run and operation.winner and sighting.backend == "xla" != operation.winner.backend:
                    operation = _checked_in_place(key, operation, compile_whole)
                if operation.winner:
                    saved &= cache.store({key: _entry(operation)})
                operations.append(operation)
                progress.update(sum(counts[: len(operations)]) - progress.n)
    finally:
        jax.clear_caches()  # functions that were jitted already choose again
    count = sum(operation.winner is not None for operation in operations)
    summary = f"Operations tuned on {device}: {count} of {len(operations)}."
    if count:
        summary += f" Saved in {cache.path}" if saved else " The results last until this process ends."
    return Tuning(summary, tuple(operations))


def _is_abstract(array: Any) -> bool:
    return isinstance(array, jax.ShapeDtypeStruct)
