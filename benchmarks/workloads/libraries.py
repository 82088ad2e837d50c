"""Other libraries' programs, with only the argument changed that brings jaxops in.

A library is imported when its case runs, so that listing the cases stays quick.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

import jaxops
from benchmarks.case import Case, Implementation, Input, Setting
from benchmarks.index_patterns import scaled

SIDE, OPEN = 4, 4
WIDTH, HEADS, HIDDEN = 512, 8, 2048
_PROJECTIONS = {
    **dict.fromkeys(("query", "key", "value"), (WIDTH, HEADS, WIDTH // HEADS)),
    "out": (HEADS, WIDTH // HEADS, WIDTH),
}


def _lattice(bond: int) -> list[dict[Any, int]]:
    """The legs of each tensor of a square grid. Two corners have an open one."""
    sites = list(itertools.product(range(SIDE), repeat=2))
    edges = [((r, c), to) for r, c in sites for to in ((r + 1, c), (r, c + 1)) if max(to) < SIDE]
    tensors: list[dict[Any, int]] = [{edge: bond for edge in edges if site in edge} for site in sites]
    tensors[0]["first"] = tensors[-1]["last"] = OPEN
    return tensors


@functools.cache
def _tree(bond: int) -> Any:
    import cotengra

    tensors = _lattice(bond)
    sizes = {leg: size for tensor in tensors for leg, size in tensor.items()}
    return cotengra.array_contract_tree(
        list(map(tuple, tensors)), ("first", "last"), sizes, optimize="optimal"
    )


def _contract(backend: str, bond: int, *tensors: jax.Array) -> jax.Array:
    return _tree(bond).contract([x / x.size**0.25 for x in tensors], backend=backend)


def _transformer_block(dot_general: Callable[..., Any], x: jax.Array, *weights: jax.Array) -> jax.Array:
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            norm = nn.LayerNorm(use_bias=False, use_scale=False)
            dense = functools.partial(nn.Dense, use_bias=False, dot_general=dot_general)
            dots = {"qkv_dot_general": dot_general, "out_dot_general": dot_general}
            x += nn.MultiHeadDotProductAttention(HEADS, use_bias=False, name="attention", **dots)(norm(x))
            return x + dense(WIDTH, name="down")(nn.gelu(dense(HIDDEN, name="up")(norm(x))))

    *attention, up, down = ({"kernel": weight / WIDTH**0.5} for weight in weights)
    parameters = {"attention": dict(zip(_PROJECTIONS, attention)), "up": up, "down": down}
    return Block().apply({"params": parameters}, x)


def _with_gradients(run: Callable[..., jax.Array], *arguments: jax.Array) -> Any:
    """Of half the squared result. A cotangent among the inputs would take a trace to list."""
    value, pull_back = jax.vjp(run, *arguments)
    return value, *pull_back(value)


def _both(name: str, description: str, shapes: Any, *ways: Callable[..., jax.Array]) -> Iterator[Case]:
    for suffix, runs in (("", ways), ("_grad", [functools.partial(_with_gradients, way) for way in ways])):
        ours, plain = map(Implementation, runs)
        inputs = tuple(map(Input, shapes))
        yield Case("libraries", name + suffix, inputs, ours, {"jax": plain}, description=description)


def cases(setting: Setting) -> Iterator[Case]:
    if importlib.util.find_spec("cotengra"):
        bond = max(round(32 * setting.scale**0.25), 2)
        shapes = [tuple(tensor.values()) for tensor in _lattice(bond)]
        ways = (functools.partial(_contract, backend, bond) for backend in ("jaxops", "jax"))
        yield from _both("cotengra_lattice", f"{SIDE} by {SIDE} tensors with bonds of {bond}", shapes, *ways)
    if importlib.util.find_spec("flax"):
        x = (scaled(16, setting.scale), 256, WIDTH)
        shapes = [x, *_PROJECTIONS.values(), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        ways = (functools.partial(_transformer_block, ops.dot_general) for ops in (jaxops, jax.lax))
        yield from _both("flax_transformer", f"one block on float32{list(x)}", shapes, *ways)
