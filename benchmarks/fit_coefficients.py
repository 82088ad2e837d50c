"""Derive the coefficients of the CPU kernels' functions, and write them to their module. Needs mpmath.

python -m benchmarks.fit_coefficients
"""

import pathlib
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

MODULE = pathlib.Path(__file__).parents[1] / "jaxops/_backends/llvm/maths/coefficients.py"
HEADER = '''"""Minimax fits, lowest power first. benchmarks/fit_coefficients.py writes this file.

A fit is a numerator and a denominator. Its comment gives its relative error, before any rounding.
"""

Fits = dict[str, tuple[tuple[float, ...], tuple[float, ...]]]

# fmt: off
'''
POINTS, ROUNDS = 90, 20


class Fit(NamedTuple):
    function: Callable[[Any], Any]
    low: float
    high: float
    degrees: tuple[int, int]
    exact: tuple[float, ...] = (1,)  # the numerator's first coefficients
    weight: Callable[[Any], float] = lambda x: 1


def minimax(fit: Fit) -> tuple[list[Any], list[Any], Any]:
    """Lawson's method: least squares, in which each point's weight is multiplied by its error every round.

    A quotient P / Q is made linear by fitting P - f Q, divided by the Q of the round before.
    """
    nodes = (mp.sin(mp.pi * (at + 0.5) / (2 * POINTS)) ** 2 for at in range(POINTS))
    # Over a long interval, a function that flattens out needs most points near the start.
    xs = [fit.low + (fit.high - fit.low) * node ** (2 if fit.high > 5 else 1) for node in nodes]
    ys, emphasis, below = [fit.function(x) for x in xs], [mp.mpf(1)] * POINTS, [mp.mpf(1)]
    free, fits = range(len(fit.exact), fit.degrees[0] + 1), []

    def value(coefficients: Any, x: Any) -> Any:
        return mp.fsum(coefficient * x**n for n, coefficient in enumerate(coefficients))

    for number in range(ROUNDS):
        rows, goals = [], []
        for x, y, share in zip(xs, ys, emphasis):
            scale = mp.sqrt(share) * fit.weight(x) / (y * value(below, x))
            powers = [*(x**n for n in free), *(-y * x ** (n + 1) for n in range(fit.degrees[1]))]
            rows.append([scale * power for power in powers])
            goals.append(scale * (y - value(fit.exact, x)))
        matrix = mp.matrix(rows)
        found = list(mp.lu_solve(matrix.T * matrix, matrix.T * mp.matrix(goals)))
        above, below = [*fit.exact, *found[: len(free)]], [1, *found[len(free) :]]
        errors = [abs(value(above, x) / value(below, x) / y - 1) * fit.weight(x) for x, y in zip(xs, ys)]
        fits.append((above, below, max(errors)))
        if number >= 3:  # the denominator has settled
            emphasis = [share * error / max(errors) for share, error in zip(emphasis, errors)]
    return min(fits, key=lambda found: found[2])


def of_square(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda square: function(mp.sqrt(square))


def over_x(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) / x


def both(function: Callable[[Any], Any], low: float, high: float, *degrees: int, **more: Any) -> list[Fit]:
    return [Fit(function, low, high, (degree, 0), **more) for degree in degrees]


def central(x: Any) -> float:
    """Only results in the highest half of the highest binade have a rest above log(2) / 2."""
    return 1 if x < 0.35 else 1 / 8


def scaled_erfc(x: Any) -> Any:
    return mp.erfc(x) * mp.exp(x * x)


SINE, ERF = of_square(over_x(mp.sin)), of_square(over_x(mp.erf))
# For float32 and for float64.
FITS: dict[tuple[str, str], list[Any]] = {
    ("EXP", "exp(x)"): both(mp.exp, -0.347, 0.694, 6, 12, exact=(1, 1), weight=central),
    ("EXPM1", "expm1(x) / x"): both(over_x(mp.expm1), -0.347, 0.694, 6, 12, weight=central),
    ("COTH", "x / tanh(x), in x^2"): both(of_square(lambda x: x / mp.tanh(x)), 0, 0.0301, 2, 5),
    ("ATANH", "2 atanh(x) / x, in x^2"): both(
        of_square(lambda x: 2 * mp.atanh(x) / x), 0, 0.0295, 3, 7, exact=(2,)
    ),
    ("SIN", "sin(x) / x, in x^2"): [Fit(SINE, 0, 2.468, (4, 0)), Fit(SINE, 0, 0.617, (6, 0))],
    ("COS", "cos(x), in x^2"): [None, Fit(of_square(mp.cos), 0, 0.617, (7, 0), (1, -0.5))],
    ("ATAN", "atan(x) / x, in x^2"): both(of_square(over_x(mp.atan)), 0, 1, 8, 20),
    ("ERF", "erf(x) / x, in x^2"): [Fit(ERF, 0, 16, (5, 5), ()), Fit(ERF, 0, 1, (11, 0), ())],
    ("ERFC", "erfc(x) exp(x^2)"): [Fit(scaled_erfc, 0, 9.5, (4, 5)), Fit(scaled_erfc, 0, 27, (9, 10))],
}


def main() -> None:
    mp.mp.dps, lines = 100, [HEADER.rstrip()]
    for (name, meaning), fits in FITS.items():
        lines.append(f"{name}: Fits = {{  # {meaning}")
        for dtype, fit in zip((np.float32, np.float64), fits):
            if fit:
                *parts, error = minimax(fit)
                rounded = tuple(tuple(float(str(dtype(float(x)))) for x in part) for part in parts)
                lines.append(f"    # {float(error):.1e} from {fit.low} to {fit.high}")
                entry = f'"{dtype.__name__}": {rounded},'
                lines += textwrap.wrap(entry, 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
        lines.append("}")
    MODULE.write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()
