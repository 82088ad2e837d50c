"""How the CPU kernels and jnp.einsum scale with the number of cores."""

import argparse
import dataclasses
import hashlib
import json
import os
import pathlib
import subprocess
import sys
from typing import Any

# ruff: noqa: C408 (sizes read best as dict(i=3))
CASES = {
    "transposing": ("aebd,ce->dcba", dict(a=48, b=42, c=24, d=96, e=96)),
    "large result": ("badg,cgfe->fedcba", dict(a=24, b=20, c=20, d=10, e=24, f=10, g=24)),
    "long sum": ("ni,nj->ij", dict(n=2**19, i=32, j=32)),
    "batch innermost": ("biw,iow->bow", dict(b=32, i=32, o=32, w=4096)),
    "labels of 2": ("abcdefg,xyfb->axcdeyg", dict(a=128, b=2, c=64, d=2, e=128, f=2, g=2, x=2, y=2)),
    "1 ms": ("abcd,cm->abmd", dict(a=16, b=24, c=64, d=64, m=32)),
    "0.1 ms": ("acd,db->cba", dict(a=64, b=24, c=48, d=64)),
    "matmul": ("ik,kj->ij", dict(i=1536, j=1536, k=1536)),
}


def _measure_here() -> dict[str, Any]:
    """JAX sizes its thread pool when it is loaded, so it is imported only once the affinity is set."""
    import numpy as np

    from benchmarks.backends import on_backend
    from benchmarks.einsum_case import einsum_case
    from benchmarks.measure import Measurement
    from benchmarks.results import cpu_name
    from benchmarks.timing import device_schedule

    rows = {}
    for name, (equation, sizes) in CASES.items():
        case = einsum_case("scaling", name, equation, sizes)
        case = dataclasses.replace(case, jaxops=on_backend(case, "llvm")).without(list(case.baselines))
        rows[name] = row = Measurement(case).run(device_schedule(rounds=3))
        if row["failed"]:
            sys.exit(f"{name}: {row['failed']}")
        result = np.asarray(case.jaxops.run(*case.arguments()))
        row["bits"] = hashlib.sha1(result.data).hexdigest()[:8]
    return {"cpu": cpu_name(), "cases": rows}


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("out", type=pathlib.Path, metavar="FILE", help="the JSON file to write")
    parser.add_argument("--cores", type=int, nargs="+", help="by default 1, 4 and all")
    given = parser.parse_args()
    counts = given.cores or sorted({1, min(4, len(available)), len(available)}, reverse=True)
    if not all(0 < count <= len(available) for count in counts):
        parser.error(f"--cores must be from 1 to {len(available)}")
    if len(counts) == 1:
        os.sched_setaffinity(0, available[: counts[0]])
        os.environ["JAX_PLATFORMS"] = "cpu"
        given.out.write_text(json.dumps({counts[0]: (found := _measure_here())}, indent=1))
        for name, row in found["cases"].items():
            ours, theirs = row["ms"]["jaxops"], row["ms"]["jax"]
            print(f"{counts[0]:3} cores  {name:16}{ours:9} ms  jnp.einsum{theirs:9} ms  bits {row['bits']}")
        return
    results = {}
    for count in counts:
        subprocess.run([sys.executable, "-m", __spec__.name, given.out, "--cores", str(count)], check=True)
        results |= json.loads(given.out.read_text())
        given.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
