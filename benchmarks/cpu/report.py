"""What `python -m benchmarks.cpu` measured."""

from collections.abc import Mapping
from typing import Any

from benchmarks.overview import Comparison

Row = Mapping[str, Any]
LIBRARIES = ("jax", "tblis", "numpy", "torch")
# The cases of the TCCG benchmark, by what limits them.
TCCG_GROUPS = {
    "TCCG 1-11 and 31-48": [*range(1, 12), *range(31, 49)],
    "TCCG 13-19": range(13, 20),
    "TCCG 12 and 20-30": [12, *range(20, 31)],
}


def share_of_ceiling(row: Row, ceilings: Row) -> tuple[float, str]:
    """The least time that the bytes or the arithmetic could take, over the time of jaxops."""
    floors = {
        "copy": row["bytes"] / ceilings["bandwidth"],
        "peak": row["float32_operations"] / ceilings["peak"],
    }
    bound = max(floors, key=floors.__getitem__)
    return 1e3 * floors[bound] / row["ms"]["jaxops"], bound


def _group(row: Row) -> str:
    groups = (
        name
        for name, numbers in TCCG_GROUPS.items()
        if row["suite"] == "tccg" and int(row["name"][4:6]) in numbers
    )
    return next(groups, row["suite"])


def comparisons(results: Row) -> list[Comparison]:
    return [
        Comparison(
            _group(row),
            row["name"],
            {name: ms / row["ms"]["jaxops"] for name, ms in row["ms"].items() if name != "jaxops"},
            share_of_ceiling(row, results["ceilings"])[0],
            row["compile_s"]["jaxops"] / row["compile_s"]["jax"],
        )
        for row in results["rows"]
    ]


def case_line(row: Row, ceilings: Row) -> list[Any]:
    share, bound = share_of_ceiling(row, ceilings)
    times = [row["ms"].get(name, "") for name in ("jaxops", *LIBRARIES)]
    return [f"`{row['name']}`", f"{row['kernels']} of {row['steps']}", *times, f"{share:.0%} of {bound}"]
