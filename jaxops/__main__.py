"""`python -m jaxops`: check the installation, or try one equation."""

import argparse
import sys
from collections.abc import Sequence

from jaxops._core.options import backend_names
from jaxops._tools.cli.compare import compare
from jaxops._tools.cli.self_check import self_check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jaxops",
        description="Check jaxops against NumPy or, given an equation, set it beside jnp.einsum.",
        epilog='example: python -m jaxops "abcd,cm->dmba" a=64 b=64 c=32 d=64 m=16',
    )
    parser.add_argument("equation", nargs="?", help="an einsum equation, in quotes")
    parser.add_argument("sizes", nargs="*", metavar="LABEL=SIZE", help="one for each label")
    parser.add_argument("--dtype", default="float32", choices=("float16", "bfloat16", "float32", "float64"))
    parser.add_argument("--backend", default="auto", choices=backend_names())
    parser.add_argument("--device", help="also show the plan for this device, such as H100")
    given = parser.parse_intermixed_args(arguments)
    if given.equation is None:
        return 0 if self_check() else 1
    try:
        compare(given.equation, given.sizes, given.dtype, given.backend, given.device)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
