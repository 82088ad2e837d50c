"""Tables, in Markdown, of what `python -m benchmarks.cpu` measured."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
LIBRARIES = {"jax": "jnp.einsum", "tblis": "TBLIS", "numpy": "NumPy", "torch": "PyTorch"}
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


def _table(heading: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    rows = [heading, ["---"] * len(heading), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _groups(suites: Mapping[str, Mapping[str, Row]]) -> Iterator[tuple[str, list[Row]]]:
    for suite, rows in suites.items():
        if suite != "tccg":
            yield suite, list(rows.values())
            continue
        for name, numbers in TCCG_GROUPS.items():
            if chosen := [row for row in rows.values() if int(row["name"][4:6]) in numbers]:
                yield name, chosen


def summary(results: Row) -> str:
    """How many times faster jaxops is: the geometric mean, and the worst case."""

    def ratio(ratios: Sequence[float]) -> str:
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""

    def line(name: str, rows: Sequence[Row]) -> list[Any]:
        times = [row["ms"] for row in rows]
        each = [ratio([ms[other] / ms["jaxops"] for ms in times if other in ms]) for other in LIBRARIES]
        best = ratio([min(ms[other] for other in LIBRARIES if other in ms) / ms["jaxops"] for ms in times])
        share = statistics.geometric_mean(share_of_ceiling(row, results["ceilings"])[0] for row in rows)
        return [name, len(rows), *each, best, f"{share:.0%}"]

    heading = ["Work", "Cases", *LIBRARIES.values(), "The best of them", "Share of the ceiling"]
    return _table(heading, (line(*group) for group in _groups(results["suites"])))


def case_line(row: Row, ceilings: Row) -> list[Any]:
    share, bound = share_of_ceiling(row, ceilings)
    times = [row["ms"].get(name, "") for name in ("jaxops", *LIBRARIES)]
    return [f"`{row['name']}`", f"{row['kernels']} of {row['steps']}", *times, f"{share:.0%} of {bound}"]


def every_case(results: Row) -> str:
    heading = ["Case", "Steps on kernels", "jaxops, ms", *LIBRARIES.values(), "Share of the ceiling"]
    return "\n\n".join(
        f"## {suite}\n\n{_table(heading, (case_line(row, results['ceilings']) for row in rows.values()))}"
        for suite, rows in results["suites"].items()
    )
