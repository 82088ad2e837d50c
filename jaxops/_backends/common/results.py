"""Take a body's several results one at a time, for a kernel that gives only one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.operation import Problem
from jaxops._ir.nest import PART, Nest


def each_result(problem: Problem[Nest]) -> list[Problem[Nest]]:
    nest = problem.spec
    return [dataclasses.replace(problem, spec=x) for x in nest.apart] if PART in nest.output else [problem]


def run_apart(run: Callable[..., jax.Array], problem: Problem[Nest], *arguments: Any) -> jax.Array:
    """`run` takes the problem of one result, and `arguments`."""
    results, output = [run(part, *arguments) for part in each_result(problem)], problem.spec.output
    return jnp.stack(results, output.index(PART)) if PART in output else results[0]
