"""Each operation of a body, in each kernel. One body holds many, and an operand chooses among them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from benchmarks.cross_compile import cross_compile
from jaxops._backends.llvm import launch
from jaxops._backends.llvm.cpus import BITS128
from jaxops._backends.llvm.rows import operations
from jaxops._backends.triton import operations as triton_operations
from jaxops._backends.triton import source
from jaxops._ir.body import CAST, OPERAND, Body, Op
from tests.support.backends import Backend, abstract
from tests.support.cpu_kernels import processor_for
from tests.support.exact import erf, erfc, units_in_the_last_place

each_float = pytest.mark.parametrize("dtype", ["float32", "float64"])
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]

# The function in extended precision, and the error allowed on a CPU, in units in the last place.
APPROXIMATE = {
    "exp": (np.exp, 1.6),
    "exp2": (np.exp2, 1.6),
    "expm1": (np.expm1, 2),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "tanh": (np.tanh, 4.5),
    "log": (np.log, 1),
    "log1p": (np.log1p, 1),
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
    "cbrt": (np.cbrt, 1),
    "erf": (erf, 6),
    "erfc": (erfc, 8),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "tan": (np.tan, 2.5),
    "pow": (np.power, 1.5),
    "atan2": (np.arctan2, 2),
}
ON_A_GPU = 5  # where that is more: libdevice's errors, and those of a division that is not rounded exactly
BINARY = ("pow", "atan2")
COMPARISONS = {name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
EXACT = COMPARISONS | {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "rem", "max", "min")},
    "neg": lambda x, y: -x,
    "abs": lambda x, y: abs(x),
    "sign": lambda x, y: lax.sign(x),
    "clamp": lambda x, y: lax.clamp(y, x, x.dtype.type(3)),
    "logic": lambda x, y: ((x < 1) ^ (y < 1)) | (~(x < 2) & (y < 2)),
}
OF_INTEGERS = EXACT | {"div": lax.div, "bits": lambda x, y: (x ^ y) & ~(x | 5)}
OF_FLOATS = EXACT | {
    "floor": lambda x, y: lax.floor(x),
    "ceil": lambda x, y: lax.ceil(x),
    "round_away": lambda x, y: lax.round(x),
    "round_to_even": lambda x, y: jnp.round(x),
    "is_finite": lambda x, y: lax.is_finite(x),
    "-0": lambda x, y: x * -0.0,
    **{
        f"{extreme.__name__} with {limit}": lambda x, y, f=extreme, limit=limit: f(x, x.dtype.type(limit))
        for extreme in (lax.max, lax.min)
        for limit in (0.0, -0.0, 2.0, np.nan)
    },
}


@pytest.fixture(params=["llvm", "llvm with only SSE2", "triton"])
def kernels(request, monkeypatch, x64):
    if "SSE2" in request.param:
        processor = processor_for(BITS128)
        monkeypatch.setattr(launch, "host", lambda: processor)
        monkeypatch.setattr(launch, "_key", lambda text, key=launch._key: key(f"SSE2 {text}"))
    with np.errstate(all="ignore"):
        yield Backend.or_skip(request.param.split()[0])


def chosen(functions, dtype, which, x, y):
    result = jnp.zeros((), dtype)
    for number, function in enumerate(functions):
        result = jnp.where(which == number, function(x, y).astype(dtype), result)
    return result


def applied(functions, dtype):
    combine = functools.partial(chosen, functions, dtype)
    return lambda *operands: jaxops.einsum("i,i,i->i", *operands, combine=combine)


def results_of(kernels, functions, pairs, dtype=None):
    """Each function at its own pair of arrays. They are shuffled, so that rare lanes meet ordinary ones."""
    x, y = map(np.concatenate, zip(*pairs))
    which = np.repeat(np.arange(len(pairs)), [len(pair[0]) for pair in pairs]).astype(x.dtype)
    order, results = np.random.default_rng(0).permutation(len(x)), np.empty(len(x), dtype or x.dtype)
    results[order] = kernels.run(applied(functions, results.dtype), which[order], x[order], y[order])
    return [results[which == number] for number in range(len(pairs))]


def special_floats(dtype):
    info = np.finfo(dtype)
    halves = [0.5, np.nextafter(info.dtype.type(0.5), 0), 1.5, 2.5, 2.0**info.nmant - 0.5]
    sizes = [0, 1, 2, 3, *halves, 2.0**info.nmant + 1, info.smallest_normal, info.max, np.inf]
    return np.array([np.nan, *sizes, *np.negative(sizes)], dtype)


def floats(rng, dtype, count):
    """Of every size, and more of them where some function changes its method or leaves the range."""
    info = np.finfo(dtype)
    top = np.log(info.max)
    spans = [rng.uniform(-end, end, count) for end in (1, 5, 28, top + 2)]
    sizes = np.exp(rng.uniform(2 - top, top, count)) * rng.choice([-1, 1], count)
    quarter_turns = np.round(np.exp(rng.uniform(0, 15, count))) * (np.pi / 2)
    edges = np.array([top, np.log(info.smallest_normal), info.maxexp, info.minexp, 2**20, 1, -1], dtype)
    near_edges = edges[:, None] + np.spacing(edges)[:, None] * np.arange(-2, 3)
    return np.concatenate([*spans, sizes, quarter_turns, near_edges.ravel()]).astype(dtype)


def with_all_pairs(specials, x, y):
    return tuple(
        np.concatenate([grid.ravel(), z]) for grid, z in zip(np.meshgrid(specials, specials), (x, y))
    )


def arguments_of(name, rng, dtype, count):
    x, specials = floats(rng, dtype, count), special_floats(dtype)
    if name not in BINARY:
        return (np.concatenate([specials, x]),) * 2
    y = rng.permutation(floats(rng, dtype, count))
    if name == "pow":  # half of the powers are within the range, and some exponents are whole
        y[::2] = (rng.uniform(-1, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x)))[::2]
        y[::6] = np.round(y[::6])
    return with_all_pairs(specials, x, y)


def from_lax(name):
    function = getattr(lax, name)
    return function if name in BINARY else lambda x, y: function(x)


@each_float
@pytest.mark.sample(2)
def test_functions_are_accurate_over_their_whole_range(kernels, rng, dtype):
    pairs = [arguments_of(name, rng, dtype, 60 if kernels.interpreted else 2000) for name in APPROXIMATE]
    results, faults = results_of(kernels, list(map(from_lax, APPROXIMATE)), pairs), {}
    for (name, (exact, allowed)), pair, found in zip(APPROXIMATE.items(), pairs, results):
        wide = [x.astype(np.longdouble) for x in pair[: 1 + (name in BINARY)]]
        errors = units_in_the_last_place(found, expected := exact(*wide))
        if name.startswith("exp"):  # they fit a longer interval there, less closely
            errors[expected > np.finfo(dtype).max / 2**0.5] /= 2.5
        if errors.max() > max(allowed, ON_A_GPU * (kernels.name == "triton" and not kernels.interpreted)):
            faults[name] = float(errors.max()), [x[errors.argmax()] for x in pair]
    assert not faults


def assert_as_in_lax(kernels, functions, pair, dtype=None):
    """Bit for bit, except that any NaN stands for any other."""
    results, faults = results_of(kernels, list(functions.values()), [pair] * len(functions), dtype), {}
    references = jax.jit(lambda x, y: [f(x, y) for f in functions.values()])(*pair)
    for name, found, reference in zip(functions, results, references):
        expected = np.asarray(reference).astype(found.dtype)
        is_same = (found == expected) & (np.signbit(found) == np.signbit(expected))
        if found.dtype.kind == "f":
            is_same |= np.isnan(found) & np.isnan(expected)
            is_same |= (np.maximum(abs(found), abs(expected)) < np.finfo(found.dtype).tiny) & (
                found != expected
            )
        if not is_same.all():
            faults[name] = [x[is_same.argmin()] for x in (*pair, found, expected)]
    assert not faults


@pytest.mark.sample(2)
@each_float
def test_exact_operations_on_floats(kernels, rng, dtype):
    x, y = (rng.permutation(floats(rng, dtype, 1 if kernels.interpreted else 300)) for _ in range(2))
    specials = special_floats(dtype)
    x = np.concatenate([specials, x[len(specials) :]])
    few = np.array([np.nan, 0, -0.0, 1, -1, np.inf, -np.inf], dtype)
    assert_as_in_lax(kernels, OF_FLOATS, with_all_pairs(few if kernels.interpreted else specials, x, y))


def special_integers(dtype):
    limits = np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 7, limits.max // 2 + 1, limits.max]
    return np.array([number for number in numbers if number >= limits.min], dtype)


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_operations_on_integers_never_trap(kernels, dtype):
    specials = special_integers(dtype)
    assert_as_in_lax(kernels, OF_INTEGERS, with_all_pairs(specials, specials, specials))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint32", "int64", "uint64"])
@pytest.mark.sample(1)
def test_casts_saturate_and_round_as_in_xla(kernels, rng, dtype):
    targets = ["bool", "float32", "float64", *INTEGERS, *["bfloat16", "float16"] * (dtype == "float32")]
    if dtype in INTEGERS:
        x = special_integers(dtype)
    else:
        limits = [
            sign * 2.0**bits + step
            for bits in (7, 8, 16, 31, 32, 63, 64)
            for sign in (-1, 1)
            for step in (-1, 0)
        ]
        ties = [
            1 + 2.0**-8,
            1 + 3 * 2.0**-8,
            1 + 2.0**-11,
            1 + 3 * 2.0**-11,
            2.0**-25,
            3 * 2.0**-25,
            65519,
            65520,
        ]
        x = np.concatenate([special_floats(dtype), limits, ties, floats(rng, dtype, 10)]).astype(dtype)
    casts = {name: lambda x, y, name=name: x.astype(name) for name in targets}
    # A float64 cannot tell the largest 64-bit integers apart, so these go back through a small remainder.
    casts |= {f"{name} % 7": lambda x, y, name=name: x.astype(name) % 7 for name in ("int64", "uint64")}
    assert_as_in_lax(kernels, casts, (x, x), "float64")


def test_complex_numbers_are_selected_whole(rng):
    z, x = (rng.normal(size=37) + 1j * rng.normal(size=37)).astype("complex64"), rng.normal(size=37)

    def term(z, x):
        return jnp.where(x > 0, -z, z * z - z)

    einsum = functools.partial(jaxops.einsum, "i,i->i", combine=term)
    found = Backend.or_skip("llvm").run(einsum, z, x.astype("float32"))
    np.testing.assert_allclose(found, np.where(x > 0, -z, z * z - z), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "taken", "dtype", "on_cpu", "on_gpu"),
    [
        ("tanh", ["float32"], "float32", None, None),
        ("lgamma", ["float32"], "float32", "lgamma", "lgamma"),
        ("mul", ["complex64"] * 2, "complex64", None, "operand of complex64"),
        ("eq", ["complex64"] * 2, "bool", "eq of complex64", "operand of complex64"),
        (CAST, ["float32"], "complex64", *["cast from float32 to complex64"] * 2),
        (CAST, ["float32"], "int4", *["cast from float32 to int4"] * 2),
        ("neg", ["float8_e5m2"], "float8_e5m2", *["operand of float8_e5m2"] * 2),
        ("pow", ["int32"] * 2, "int32", *["pow of int32"] * 2),
        ("select_n", ["int32"] * 3, "int32", *["select_n by an integer"] * 2),
    ],
)
def test_what_the_kernels_lack_is_named(name, taken, dtype, on_cpu, on_gpu):
    operands = [Op(OPERAND, each, value=at) for at, each in enumerate(taken)]
    body = Body((*operands, Op(name, dtype, tuple(range(len(taken))))))
    assert (operations.lacking(body), triton_operations.lacking(body)) == (on_cpu, on_gpu)


def test_the_kernels_have_the_same_operations():
    assert set(operations.OPERATIONS) == set(triton_operations.OPERATIONS)


def test_the_name_of_generated_code_covers_the_functions_that_it_calls(triton, monkeypatch, tmp_path):
    def name():
        return repr(source._module.__wrapped__(""))

    before = name()
    assert name() == before
    (edited := tmp_path / "arithmetic.py").write_text("# an edit")
    monkeypatch.setattr("jaxops._backends.triton.arithmetic.__file__", str(edited))
    assert name() != before


@pytest.mark.sample(1)
@pytest.mark.compiled
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
def test_every_operation_compiles_for_the_h100(x64, dtype):
    functions = (
        OF_INTEGERS.values() if dtype in INTEGERS else [*map(from_lax, APPROXIMATE), *OF_FLOATS.values()]
    )
    casts = [lambda x, y, name=name: x.astype(name) for name in ("bool", "bfloat16", "float16", *INTEGERS)]
    with jaxops.options(backend="triton"):
        (kernel,) = cross_compile(
            applied([*functions, *casts], dtype), *[abstract((4096,), dtype)] * 3
        ).kernels
    assert kernel.spilled_bytes == 0
