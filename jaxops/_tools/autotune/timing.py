"""Time the candidates for one operation, alone and within the caller's function."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxops._core.dispatch import first_line, tilings_by_backend
from jaxops._core.primitive import OPERATIONS, bind
from jaxops._core.recording import Sighting
from jaxops._core.tuning_cache import Tuned, tuning_cache
from jaxops._tools.autotune.check import fault_of, operands_for, tolerance_of
from jaxops._tools.autotune.report import Candidate, TunedOperation, time_of
from jaxops._tools.measure import time_in_turn

TILINGS_TRIED = 8  # for each backend
ROUNDS = 5
MARGIN = 1.03  # a smaller lead over XLA is noise


def microseconds(calls: dict[Any, Callable[[], Any]]) -> dict[Any, float]:
    timings = time_in_turn(calls, ROUNDS)
    return {name: 1e3 * timing.median_ms for name, timing in timings.items()}


def candidates_of(sighting: Sighting) -> Iterator[Candidate]:
    """XLA first. A kernel offers only tiles that keep the problem's precision and determinism."""
    yield Candidate("xla")
    for backend, tilings in tilings_by_backend(sighting.operation, sighting.problem, sighting.device).items():
        if not isinstance(tilings, str):
            printed = list(dict.fromkeys(map(str, tilings)))
            yield from (Candidate(backend, tiles) for tiles in printed[:TILINGS_TRIED])


def _compiled(sighting: Sighting, candidate: Candidate, operands: Sequence[Any]) -> Callable[[], Any]:
    (primitive,) = (primitive for primitive, each in OPERATIONS.items() if each is sighting.operation)
    options = dataclasses.replace(sighting.options, backend=candidate.backend, tiles=candidate.tiles)
    run = jax.jit(lambda *operands: bind(primitive, operands, sighting.problem.spec, options))
    return functools.partial(run.lower(*operands).compile(), *operands)


def _why_untimeable(sighting: Sighting) -> str | None:
    return "interpret=True would time the interpreter" if sighting.options.interpret else None


def race(sighting: Sighting, advance: Callable[[], Any]) -> TunedOperation:
    problem, candidates = sighting.problem, list(candidates_of(sighting))
    untuned = TunedOperation(sighting.operation.name, str(problem))
    if len(candidates) == 1:
        return dataclasses.replace(untuned, note="not tuned: no kernel serves it, and explain says why")
    if len(sighting.values) < len(sighting.needed):
        return dataclasses.replace(untuned, note="not tuned: its speed depends on indices, and it met none")
    if reason := _why_untimeable(sighting):
        return dataclasses.replace(untuned, note=f"not tuned: {reason}")
    try:
        operands = operands_for(sighting)
        calls = {candidates[0]: _compiled(sighting, candidates[0], operands)}
        expected = jax.block_until_ready(calls[candidates[0]]())
    except Exception as error:  # most often for lack of memory
        note = f"not tuned: XLA gave nothing to check against ({first_line(error)})"
        return dataclasses.replace(untuned, note=note)
    rejected = []
    for candidate in candidates[1:]:
        advance()
        try:
            call = _compiled(sighting, candidate, operands)
            fault = fault_of(call, expected, tolerance_of(problem))
        except Exception as error:  # compilers fail in every way
            fault = first_line(error)
        if fault:
            rejected.append(candidate._replace(fault=fault))
        else:
            calls[candidate] = call
    timed = [each._replace(microseconds=time) for each, time in microseconds(calls).items()]
    winner = min(timed, key=lambda each: time_of(each) * (1 if each.backend == "xla" else MARGIN))
    return dataclasses.replace(untuned, candidates=(*timed, *rejected), winner=winner)


def cache_entry(operation: TunedOperation) -> Tuned:
    assert operation.winner is not None
    best = sorted(operation.best().values(), key=time_of)
    tiles = {each.backend: each.tiles for each in best if each.tiles}
    return Tuned(operation.winner.backend, tiles, {each.backend: round(time_of(each), 2) for each in best})


def checked_in_place(key: str, operation: TunedOperation, compile_whole: Callable[[], Any]) -> TunedOperation:
    """XLA fuses its own lowering with the neighbours, so the whole function has the last word."""
    best = operation.best()
    kernel = min((each for each in best.values() if each.backend != "xla"), key=time_of)
    outcomes = {
        "kernel": dataclasses.replace(operation, winner=kernel),
        "xla": dataclasses.replace(operation, winner=best["xla"]),
    }
    calls = {}
    try:
        with tuning_cache().on_trial(key) as choose:
            for name, outcome in outcomes.items():
                choose(cache_entry(outcome))
                calls[name] = compile_whole()
        times = microseconds(calls)
    except Exception as error:
        note = f"the function failed with {kernel} ({first_line(error)})"
        return dataclasses.replace(outcomes["xla"], note=note)
    slowdown = times["kernel"] / times["xla"]
    if operation.winner == kernel and slowdown > 1:
        note = f"{kernel} is faster alone, but the function takes {slowdown:.2f} times as long with it"
        return dataclasses.replace(outcomes["xla"], note=note)
    if operation.winner != kernel and slowdown * MARGIN < 1:
        note = f"xla does as well alone, but the function takes {1 / slowdown:.2f} times as long with it"
        return dataclasses.replace(outcomes["kernel"], note=note)
    return operation
